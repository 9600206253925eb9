"""Sources: parameters, and tensors that are computed from parameters and constants alone.

A tap yields a source's per-record gradients. For a computed source, these are then *pulled back* through its autograd
graph to the parameters.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpgrad._base.torch_private import (
    autograd_vmap,
    disable_subclass_torch_function,
    enable_torch_function,
)
from dpgrad.capture.autograd_graph import (
    Lookup,
    history,
    noted_lookup,
    sole_lookup_behind,
    transposes_leaf,
    zero_leaves,
)
from dpgrad.capture.holding import is_too_large, is_worth_probing
from dpgrad.capture.normalised_weights import NormalisedWeight, find_normalised
from dpgrad.capture.parameters import TrackedParameter, diverting, find_tracked
from dpgrad.capture.table_walk import Reached, TableWalk, empty_at
from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers.embedding import LookupGrads, lookup_grads
from dpgrad.grad_samplers.linear import transposed
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.row_maps import RowFactors, RowMappedGrads
from dpgrad.grad_samplers.sample_grads import (
    ChunkedGrads,
    DenseGrads,
    MovedGrads,
    SampleGrads,
    record_chunks,
    wide_type,
    widen,
)
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch

#: The start of the key under which `Source._normalised` writes in a node's metadata.
_NORMALISED = "dpgrad normalised weight"
# Each chunk of records takes a whole backward pass through a weight's graph. To save launches, a GPU's chunks have this
# many times as many records.
_GPU_CHUNK_FACTOR = 8

#: A parameter with per-record gradients of its own. A parameter may have several shares, which add up.
_Share = tuple[TrackedParameter, SampleGrads]
#: Returns these parameters' gradients, given a source's for some records: see `Source._pull`.
_Pull = Callable[[Tensor, list[TrackedParameter]], Sequence[Tensor]]


class UntraceableError(Exception):
    """A tensor without a tag turns out to have been computed from records."""


@dataclass(eq=False)
class Source:
    """A tensor that all records share, with the parameters that it comes from."""

    tensor: Tensor
    tracked_parameters: list[TrackedParameter]
    #: False if the tensor is its only parameter or a copy of it, True if it is that one's transpose, and None if it
    #: is computed in any other way.
    flipped: bool | None
    #: Whether its history has taps, which cannot be differentiated for many records at once.
    tapped: bool = False
    #: The leaf of the autograd graph for each parameter. Under FSDP2 that is not the parameter itself.
    stand_ins: dict[TrackedParameter, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._node = self.tensor.grad_fn
        self._lookup = noted_lookup(self._node) if self.flipped is None else None

    @property
    def name(self) -> str:
        """The name of its first parameter, for messages."""
        return self.tracked_parameters[0].name

    def leaves(self, tracked_parameters: list[TrackedParameter]) -> list[Tensor]:
        """Return the tensors through which autograd reaches `tracked_parameters`."""
        return [self.stand_ins.get(tracked, tracked.parameter) for tracked in tracked_parameters]

    def deliver(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Hand each parameter its share of the tensor's per-record `grads`, which may go on reading `inputs`."""
        if self.flipped is not None:
            if self.flipped:
                grads = transposed(grads)
            self.tracked_parameters[0].deliver(batch, grads, inputs)
            return
        if self.tensor.grad_fn is not self._node:
            self.tracked_parameters[0].refuse(
                f"A tensor computed from {self.name} was changed in place after it had been used. "
                "Write that change out of place."
            )
        source = self
        lookup = self._lookup
        if lookup is None and batch.size and self._node is not None:
            lookup, grads = self._pull_to_lookup(grads)
        if lookup is not None:
            # The tensor is some rows of a table, so the pull-back starts at that table, with only those rows.
            grads = _table_grads(lookup, grads, batch.size)
            source = self._at(lookup.table)
            inputs = []
        for tracked, share in source._shares(grads, batch.size):
            tracked.deliver(batch, share, [] if isinstance(share, RowMappedGrads) else inputs)  # That has copies.

    def _pull_to_lookup(self, grads: SampleGrads) -> tuple[Lookup | None, SampleGrads]:
        """Return the lookup that the tensor is computed from alone, as normalised negatives are, and its gradients.

        Return None and `grads` if there is none, or if its gradients would take more room than the table's.
        """
        node = sole_lookup_behind(self._node)
        lookup = noted_lookup(node)
        if lookup is None or lookup.indices.numel() >= len(empty_at(lookup.table)):
            return None, grads
        looked_up = GradientEdge(node, 0)

        def pull(grad: Tensor) -> Tensor:
            with diverting(self.tracked_parameters), enable_torch_function():
                return torch.autograd.grad([self._edge], [looked_up], [grad], retain_graph=True)[0]

        dense = grads.materialize().to(empty_at(self._edge).dtype)
        try:
            return lookup, DenseGrads(autograd_vmap(pull)(dense))
        except RuntimeError:  # Some backward functions cannot be batched.
            return lookup, DenseGrads(torch.stack([pull(grad) for grad in dense]))

    def note_looked_up(self) -> None:
        """Remember that the tensor is a table, so that its parameters are not copied for each record."""
        for tracked in self.tracked_parameters:
            tracked.looked_up = True

    @cached_property
    def _edge(self) -> GradientEdge:
        """The place in autograd's graph from which gradients are pulled back."""
        with disable_subclass_torch_function():
            return get_gradient_edge(self.tensor)

    def keep_history(self) -> GradientEdge:
        """Return the place from which gradients are pulled back. A later write to the tensor does not move it."""
        return self._edge

    def _at(self, edge: GradientEdge) -> "Source":
        """Return a source that pulls gradients back from `edge`, an earlier place in the tensor's history."""
        if edge == self._edge:
            return self
        reachable = {id(node.variable) for node in history(edge.node) if hasattr(node, "variable")}
        earlier = copy.copy(self)
        earlier._edge = edge
        earlier.tracked_parameters = []
        for tracked, leaf in zip(self.tracked_parameters, self.leaves(self.tracked_parameters), strict=True):
            if id(leaf) in reachable:
                earlier.tracked_parameters.append(tracked)
        return earlier

    def _shares(self, grads: SampleGrads, records: int) -> list[_Share]:
        """Return the parameters' gradients, given the tensor's `grads` for this many `records`."""
        return self._shares_from(self._walk(grads), records)

    def _walk(self, grads: SampleGrads) -> list[Reached]:
        """Take `grads` as far back as a `TableWalk` can, if they touch few rows of a computed table."""
        unmoved = [(self._edge, grads)]
        if not isinstance(grads, LookupGrads) or hasattr(self._edge.node, "variable") or self.tapped:
            return unmoved
        lookups_per_record = grads.ids.shape[1]
        if grads.table_size <= lookups_per_record or not grads.rows.numel() or grads.rows.is_complex():
            return unmoved
        self.note_looked_up()
        walk = TableWalk(self._edge)
        # As in `_differentiate`, a checkpoint may recompute inside.
        with enable_torch_function(), full_precision(grads.rows.device):
            ends = walk.ends(grads)
            has_moved = any(edge != self._edge for edge, _ in ends)
            if has_moved and self._matches_autograd(walk):
                return ends
        return unmoved

    def _matches_autograd(self, walk: TableWalk) -> bool:
        """Return whether the walk agrees with autograd on a made-up gradient.

        It may not, because only autograd runs the hooks on the tensors along the way.
        """
        probe = walk.probe()
        shares = self._shares_from(walk.ends(probe), records=1)
        # A small parameter's gradient is a sum over all rows, and may be nothing but rounding error. So if any of the
        # parameters are tables, only those are compared.
        compared = [tracked for tracked, share in shares if isinstance(share, (LookupGrads, MovedGrads))]
        if not compared:
            compared = [tracked for tracked, _ in shares]
        compared = list(dict.fromkeys(compared))
        with diverting(self.tracked_parameters):
            table_grad = probe.rows.view(empty_at(self._edge).shape)
            expected_grads = self._differentiate(compared, table_grad)
        for tracked, expected in zip(compared, expected_grads, strict=True):
            own_shares = [share for owner, share in shares if owner is tracked]
            if expected is None or not walk.agrees(own_shares, expected.to_dense()):
                return False
        return True

    def _shares_from(self, reached: list[Reached], records: int) -> list[_Share]:
        """Return the parameters' gradients, given gradients at some places in the tensor's history."""
        shares = []
        for edge, grads in reached:
            shares += self._at(edge)._pull_all(grads, records)
        return shares

    def _pull_all(self, grads: SampleGrads, records: int) -> list[_Share]:
        """Pull `grads` back to all parameters."""
        if hasattr(self._edge.node, "variable"):
            return [(tracked, grads) for tracked in self.tracked_parameters]
        normalised = self._normalised() if records else None
        if normalised is not None and isinstance(grads, RowFactors) and normalised.suits(grads):
            return list(zip(self.tracked_parameters, normalised.pull_factors(grads), strict=True))
        return self._pull_by_records(grads, records, normalised)

    def _normalised(self) -> NormalisedWeight | None:
        """Return the tensor's backward pass if it is a weight that is normalised row by row, and worth treating so."""
        weight = empty_at(self._edge)
        if self.tapped or not is_worth_probing(weight, self.tracked_parameters):
            return None
        # Every use of the tensor has a source of its own, so the result is kept in the graph, where all find it.
        metadata: Any = self._edge.node.metadata
        key = (_NORMALISED, self._edge.output_nr, *map(id, self.tracked_parameters))
        if key not in metadata:
            pull_back = partial(self._pull, tracked_parameters=self.tracked_parameters)
            metadata[key] = find_normalised(weight, self.leaves(self.tracked_parameters), pull_back)
        return metadata[key]

    def _pull_by_records(self, grads: SampleGrads, records: int, normalised: NormalisedWeight | None) -> list[_Share]:
        """Pull each record's gradient back: now, or for a large parameter during the step."""
        parameter_values = sum(tracked.parameter.numel() for tracked in self.tracked_parameters)
        values_per_record = max(parameter_values, empty_at(self._edge).numel())
        if not empty_at(self._edge).is_cpu:
            values_per_record //= _GPU_CHUNK_FACTOR
        pull = self._pull if normalised is None else partial(self._pull_normalised, normalised)
        shares: list[_Share] = []
        dense = []
        for tracked in self.tracked_parameters:
            if is_too_large(tracked, self.tracked_parameters, records):
                pull_chunk = partial(_pull_chunk, pull, grads, tracked)
                shares.append((tracked, ChunkedGrads(pull_chunk, records, values_per_record)))
            else:
                dense.append(tracked)

        # These are allocated first. A separate result for each chunk would keep the heap from reusing the chunks' room.
        buffers = [leaf.new_empty(records, *leaf.shape, dtype=wide_type(leaf)) for leaf in self.leaves(dense)]
        if dense and records:
            for chunk in record_chunks(records, values_per_record):
                for buffer, part in zip(buffers, pull(grads.materialize(chunk), dense), strict=True):
                    buffer[chunk] = part
        for tracked, buffer in zip(dense, buffers, strict=True):
            shares.append((tracked, DenseGrads(buffer)))
        return shares

    def _pull_normalised(
        self, normalised: NormalisedWeight, grads: Tensor, tracked_parameters: list[TrackedParameter]
    ) -> Sequence[Tensor]:
        """Do `_pull` by the maps of `normalised`, so that a record's gradient does not depend on its layer's route."""
        return normalised.pull_dense(grads, [self.tracked_parameters.index(tracked) for tracked in tracked_parameters])

    def _pull(self, grads: Tensor, tracked_parameters: list[TrackedParameter]) -> Sequence[Tensor]:
        """Return each parameter's [n, *shape] gradients, given the tensor's `grads` for n records."""
        if not len(grads):
            return [leaf.new_zeros(0, *leaf.shape) for leaf in self.leaves(tracked_parameters)]
        if not self.tapped and len(grads) > 1:
            # This is what `autograd.grad(is_grads_batched=True)` does, which does not accept an edge.
            batched = autograd_vmap(partial(self._differentiate, tracked_parameters), allow_none_pass_through=True)
            try:
                with diverting(self.tracked_parameters):
                    pulled = batched(grads)
                if all(grad is not None for grad in pulled):
                    return pulled
            except RuntimeError:
                pass  # Some backward functions cannot be batched. A real failure recurs below.
        by_record = [self.pull_back(grad, tracked_parameters) for grad in grads]
        by_parameter = zip(*by_record, strict=True)
        return [torch.stack(record_grads) for record_grads in by_parameter]

    def pull_back(self, grad: Tensor, tracked_parameters: list[TrackedParameter]) -> list[Tensor]:
        """Return each parameter's gradient, given one gradient of the tensor."""
        # A gradient reaches a parameter directly through autograd, or through taps in the tensor's history.
        with diverting(self.tracked_parameters) as from_taps:
            direct_grads = self._differentiate(tracked_parameters, grad)
        leaves = self.leaves(tracked_parameters)
        totals = []
        for tracked, leaf, direct in zip(tracked_parameters, leaves, direct_grads, strict=True):
            total = widen(torch.zeros_like(leaf) if direct is None else direct.to_dense())
            for part in from_taps[self.tracked_parameters.index(tracked)]:
                total = total + total_of(part)
            totals.append(total)
        return totals

    def _differentiate(self, tracked_parameters: list[TrackedParameter], grad: Tensor) -> tuple[Any, ...]:
        """Return what autograd gives each parameter for one `grad` of the tensor. None stands for no gradient."""
        with disable_subclass_torch_function():
            grad = grad.to(empty_at(self._edge).dtype)
        # A checkpoint may recompute inside, and must be captured as it was the first time.
        with enable_torch_function():
            return torch.autograd.grad(
                [self._edge], self.leaves(tracked_parameters), [grad], retain_graph=True, allow_unused=True
            )


def total_of(grads: SampleGrads) -> Tensor:
    """Return the sum of `grads` over their records, which is not finite if one of them is not."""
    # This is NaN for a gradient that is not finite. A device's sum would otherwise take that for zero.
    one_for_each_record = grads.squared_norms() * 0 + 1
    return grads.weighted_sum(one_for_each_record)


def _pull_chunk(pull: _Pull, grads: SampleGrads, tracked: TrackedParameter, chunk: slice) -> Tensor:
    """Return one parameter's gradients for the records in `chunk`."""
    return pull(grads.materialize(chunk), [tracked])[0]


def _table_grads(lookup: Lookup, grads: SampleGrads, records: int) -> SampleGrads:
    """Return the per-record gradients of a table, given the `grads` of the rows that `lookup` took from it."""
    table_size, width = empty_at(lookup.table).shape
    rows = grads.materialize().reshape(records, lookup.indices.numel(), width)
    ids = lookup.indices.reshape(1, -1).expand(records, -1)
    return lookup_grads(ids, rows, table_size, lookup.padding_idx, lookup.scale_grad_by_freq)


def reaches_records(tensor: Tensor) -> bool:
    """Return whether a gradient of `tensor` could bring a tap anything but zeros."""
    if tensor.grad_fn is None:
        return False
    return any(hasattr(node, "tapped_rows") for node in history(tensor.grad_fn, through_empty=False))


def find_source(tensor: Tensor) -> Source | None:
    """Return the source that an untagged `tensor` is, or None unless all its gradient goes to wrapped parameters.

    Raise `UntraceableError` if its history shows that it was computed from records.
    """
    if tensor.grad_fn is None:
        tracked = find_tracked(tensor)
        if tracked is None:
            return None
        return Source(tensor, [tracked], flipped=False, stand_ins={tracked: tensor})
    with suppress(UntraceableError):
        source = _computed_source(tensor, through_empty=True)
        if source is not None and not source.tapped:
            return source
    if not tensor.numel():
        return None  # If it is one piece of a `split`, its history would lead through the other pieces.
    # The sum of an empty selection is a constant, whatever lies behind it. Looking for those takes longer, so it is
    # done only if the quick search met a tap or found no source.
    return _computed_source(tensor, through_empty=False)


def _computed_source(tensor: Tensor, through_empty: bool) -> Source | None:
    """Do `find_source` for a tensor that is not a leaf. `through_empty` is as for `history`."""
    leaves: dict[TrackedParameter, Tensor] = {}
    other_leaves = set()
    tapped = False
    for node in history(tensor.grad_fn, through_empty):
        if hasattr(node, "variable"):
            tracked = find_tracked(node.variable)
            # A second leaf for the same parameter counts as another leaf, since a source has one for each.
            if tracked is None or tracked in leaves:
                other_leaves.add(node)
            else:
                leaves[tracked] = node.variable
        elif hasattr(node, "tapped_rows"):
            public = node.tapped_rows.batch.public
            if not node.tapped_rows.guess and (public is None or not public.is_shared()):
                raise UntraceableError
            tapped = True
    # A source gets detached, which would cut off the other leaves. Left attached, it trips the parameters' guards.
    if not leaves or (other_leaves and not other_leaves <= zero_leaves(tensor)):
        return None
    return Source(tensor, list(leaves), flipped=transposes_leaf(tensor), tapped=tapped, stand_ins=leaves)


def penalty_grads(penalty: Tensor) -> dict[Tensor, Tensor]:
    """Return, by parameter, the gradients of a scalar that is computed from wrapped parameters and constants."""
    if not isinstance(penalty, Tensor) or penalty.numel() != 1 or not penalty.requires_grad:
        raise InvalidArgumentError("A penalty must be a tensor of one element that is computed from the parameters.")
    try:
        source = None if tag_of(penalty) else find_source(penalty)
    except UntraceableError:
        source = None
    if source is None:
        raise InvalidArgumentError(
            "This penalty depends on the records, or on tensors that need gradients and are not the private model's. "
            "Add a term that depends on records to each record's loss, and detach the other tensors."
        )
    grads = source.pull_back(torch.ones_like(penalty), source.tracked_parameters)
    return {tracked.parameter: grad for tracked, grad in zip(source.tracked_parameters, grads, strict=True)}
