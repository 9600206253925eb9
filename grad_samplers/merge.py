"""Several uses of one parameter, added up per record before the norm is taken."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, FactoredGrads, SampleGrads, record_chunks


class TiedGrads(FactoredGrads):
    """The gradients of a table that is both looked up and multiplied, as a tied output head is."""

    def __init__(self, lookup: LookupGrads, outer: OuterGrads) -> None:
        self.lookup, self.outer = lookup, outer

    def estimate(self) -> tuple[Tensor, Tensor]:
        squared, magnitude = self.outer.estimate()
        looked_up = self.lookup.squared_norms()
        ids, left, right = self.lookup.ids, self.outer.left, self.outer.right
        cross = torch.empty_like(squared)
        for chunk in record_chunks(len(ids), 2 * ids.shape[1] * left.shape[1]):
            hit = left[chunk].gather(2, ids[chunk, None].expand(-1, left.shape[1], -1))
            with full_precision(right.device):
                cross[chunk] = (hit * (right[chunk] @ self.lookup.rows[chunk].to(right.dtype).mT)).sum((1, 2))
        return squared + looked_up + 2 * cross, magnitude + looked_up

    def contract(self, weights: Tensor) -> Tensor:
        return self.lookup.add_weighted_sum(self.outer.contract(weights), weights)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.outer.materialize(records) + self.lookup.materialize(records)


def _added(parts: Sequence[SampleGrads], records: slice) -> Tensor:
    total = parts[0].materialize(records)
    for part in parts[1:]:
        total = total + part.materialize(records)
    return total


def merge(parts: Sequence[SampleGrads], records: int, elements: int) -> SampleGrads:
    """Return the per-record sum of `parts`, which are gradients of one tensor of `elements` numbers."""
    lookups = [part for part in parts if isinstance(part, LookupGrads)]
    outers = [part for part in parts if isinstance(part, OuterGrads)]
    merged = [part for part in parts if not isinstance(part, (LookupGrads, OuterGrads))]
    if len(lookups) > 1:
        ids, rows = torch.cat([part.ids for part in lookups], 1), torch.cat([part.rows for part in lookups], 1)
        lookups = [LookupGrads(ids, rows, lookups[0].table_size, lookups[0].row_shape)]
    if len(outers) > 1:
        outers = [
            OuterGrads(torch.cat([part.left for part in outers], 1), torch.cat([part.right for part in outers], 1))
        ]
    merged += [TiedGrads(lookups[0], outers[0])] if lookups and outers else [*lookups, *outers]
    if len(merged) == 1:
        return merged[0]
    if len(record_chunks(records, elements)) == 1 or any(isinstance(part, DenseGrads) for part in merged):
        return DenseGrads(_added(merged, slice(None)))
    return ChunkedGrads(lambda chunk: _added(merged, chunk), records, elements)
