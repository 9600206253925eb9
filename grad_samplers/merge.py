"""Add up the gradients from several uses of one parameter, record by record.

This comes before the norm is taken, because the norm of a sum does not follow from the norms of its parts.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv import cheaper_dense_route, take_route
from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.grad_samplers.conv.shape import ConvFactors
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.experts import ExpertGrads
from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.precision import full_precision_products
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, SampleGrads, record_chunks
from dpgrad.grad_samplers.tied_bounds import tied_squared_bounds


class TiedGrads(FactoredGrads):
    """The gradients of a [V, D] table that is both looked up and multiplied, as an embedding tied to an output head is.

    Each of B records has S lookups, with [B, S] ids and [B, S, D] rows. It also has T outer products, with the factors
    `left`, [B, T, V], and `right`, [B, T, D].
    """

    def __init__(self, lookup: LookupGrads, outer: OuterGrads) -> None:
        self.lookup = lookup
        self.outer = outer
        self.is_bounded = outer.is_bounded

    @property
    def record_count(self) -> int:
        return self.outer.record_count

    def squared_norms(self) -> Tensor:
        return tied_squared_bounds(self.lookup, self.outer.bounded) if self.is_bounded else super().squared_norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if not self.is_bounded:
            return super().weighted_sum(weights)
        return self.lookup.add_weighted_sum(self.outer.weighted_sum(weights), weights)

    def estimate(self) -> tuple[Tensor, Tensor]:
        outer_squared, outer_magnitude = self.outer.estimate()
        lookup_squared = self.lookup.squared_norms()
        # |a + b|² = |a|² + |b|² + 2 <a, b>
        squared = outer_squared + lookup_squared + 2 * self._inner_products()
        return squared, outer_magnitude + lookup_squared

    def _inner_products(self) -> Tensor:
        """Return the [B] inner products of each record's two gradients, without computing either gradient.

        For record b, that is the sum over t and s of `left[b, t, ids[b, s]]` times `right[b, t] · rows[b, s]`.
        """
        ids, rows = self.lookup.ids, self.lookup.rows
        left, right = self.outer.left, self.outer.right
        records, lookups = ids.shape
        terms = left.shape[1]
        inner_products = left.new_empty(records)
        for chunk in record_chunks(records, 2 * lookups * terms):
            ids_for_each_term = ids[chunk, None].expand(-1, terms, -1)
            left_at_ids = left[chunk].gather(2, ids_for_each_term)  # [n, T, S], for the chunk's n records
            with full_precision_products(right):
                inner_products[chunk] = (left_at_ids * (right[chunk] @ rows[chunk].to(right.dtype).mT)).sum((1, 2))
        return inner_products

    def contract(self, weights: Tensor) -> Tensor:
        total = self.outer.contract(weights)
        return self.lookup.add_weighted_sum(total, weights)

    def contract_finite(self, weights: Tensor) -> Tensor:
        total = self.outer.contract_finite(weights)
        return self.lookup.add_weighted_sum(total, weights)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.outer.materialize(records) + self.lookup.materialize(records)


def merge(parts: Sequence[SampleGrads], records: int, elements: int) -> SampleGrads:
    """Return the per-record sum of `parts`: gradients, for `records` records, of one tensor of `elements` values.

    Lookups, outer products and a convolution's like uses stay in factors if there is nothing else. Any other mixture
    has to be materialised.
    """
    experts = [part for part in parts if isinstance(part, ExpertGrads)]
    if experts and len(experts) == len(parts):
        return ExpertGrads.joined(experts)
    ghosts = [part.factors for part in parts if type(part) is GhostGrads]
    if len(ghosts) == len(parts) and len({factors.shape for factors in ghosts}) == 1:
        return _join_convolutions(ghosts)
    lookups = [part for part in parts if isinstance(part, LookupGrads)]
    outers = [part for part in parts if isinstance(part, OuterGrads)]
    summands = [part for part in parts if not isinstance(part, (LookupGrads, OuterGrads))]
    outer = _join_outers(outers) if outers else None
    # A CPU takes the norms of many terms from chunks of dense gradients. `BoundedGrads` has only Gram matrices.
    if outer is not None and outer.is_bounded and outer.prefers_dense():
        summands.append(DenseGrads(outer.materialize()))
        outer = None
    if lookups and outer is not None:
        summands.append(TiedGrads(_join_lookups(lookups), outer))
    elif lookups:
        summands.append(_join_lookups(lookups))
    elif outer is not None:
        summands.append(outer)
    if len(summands) == 1:
        return summands[0]

    fits_in_one_chunk = len(record_chunks(records, elements)) == 1
    # If one summand is dense already, a dense sum takes no more memory than is in use.
    if fits_in_one_chunk or any(isinstance(summand, DenseGrads) for summand in summands):
        return DenseGrads(_dense_sum(summands, slice(None)))
    return ChunkedGrads(lambda chunk: _dense_sum(summands, chunk), records, elements)


def _join_convolutions(uses: Sequence[ConvFactors]) -> SampleGrads:
    """Return the sum of a convolution's `uses` on inputs of one shape, as one use on all their rows."""
    for factors in uses:
        factors.check_unchanged()
    images, signals = zip(*[factors.by_record() for factors in uses], strict=True)
    image = torch.cat(images, dim=1).flatten(0, 1)
    signal = torch.cat(signals, dim=1).flatten(0, 1)
    shape = replace(uses[0].shape, rows=uses[0].shape.rows * len(uses))
    route = cheaper_dense_route(ConvFactors(image, signal, shape))
    return take_route(route or "ghost", image, signal, shape)


def _join_lookups(parts: Sequence[LookupGrads]) -> LookupGrads:
    """Return the sum of `parts`, in which each record has all of their lookups."""
    first = parts[0]
    if len(parts) == 1:
        return first
    ids = torch.cat([part.ids for part in parts], dim=1)
    rows = torch.cat([part.rows for part in parts], dim=1)
    return LookupGrads(ids, rows, first.table_size, first.row_shape)


def _join_outers(parts: Sequence[OuterGrads]) -> OuterGrads:
    """Return the sum of `parts`, in which each record has all of their terms."""
    if len(parts) == 1:
        return parts[0]
    left = torch.cat([part.left for part in parts], dim=1)
    right = torch.cat([part.right for part in parts], dim=1)
    return OuterGrads(left, right, parts[0].shape)


def _dense_sum(parts: Sequence[SampleGrads], records: slice) -> Tensor:
    """Return the sum of `parts` for the n chosen `records`, as [n, *shape]."""
    total = parts[0].materialize(records)
    for part in parts[1:]:
        total = total + part.materialize(records)  # not in place, since `materialize` may return a part's own tensor
    return total
