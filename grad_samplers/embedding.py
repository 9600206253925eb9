"""Per-record gradients of a table whose rows are looked up."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from dpgrad.grad_samplers.linear import as_terms
from dpgrad.grad_samplers.sample_grads import (
    SampleGrads,
    drop_unweighted,
    new_matrix,
    per_row,
    row_squared_norms,
    widen,
)


def _runs(ids: Tensor) -> Tensor:
    """Number the distinct ids within each record of [B, T] `ids`, from 0."""
    ordered, order = ids.sort(dim=1)
    starts = ordered != ordered.roll(1, dims=1)
    starts[:, :1] = False
    return torch.empty_like(order).scatter_(1, order, starts.cumsum(1))


def _add_rows(index: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return [B, count, D] in which `rows[b, t]` has been added to row `index[b, t]` of record b."""
    records, _, width = rows.shape
    flat = index + count * torch.arange(records, device=index.device)[:, None]
    return (
        rows.new_zeros(records * count, width)
        .index_add_(0, flat.flatten(), rows.flatten(0, 1))
        .view(records, count, width)
    )


class LookupGrads(SampleGrads):
    """Record b's [V, D] gradient has `rows[b, t]` added to row `ids[b, t]`.

    For a table that is no matrix, `row_shape` is the shape of each row's D numbers.
    """

    def __init__(self, ids: Tensor, rows: Tensor, table_size: int, row_shape: Sequence[int] | None = None) -> None:
        self.ids, self.rows, self.table_size = ids, widen(rows), table_size
        self.row_shape = rows.shape[2:] if row_shape is None else torch.Size(row_shape)

    @cached_property
    def _distinct(self) -> tuple[Tensor, Tensor]:
        # Repeats are added up first, so that the norm and the sum see the same cancellation.
        runs = _runs(self.ids)
        self.ids = torch.zeros_like(self.ids).scatter_(1, runs, self.ids)
        self.rows = _add_rows(runs, self.rows, runs.shape[1])
        return self.ids, self.rows

    def squared_norms(self) -> Tensor:
        return row_squared_norms(self._distinct[1])

    def add_weighted_sum(self, total: Tensor, weights: Tensor) -> Tensor:
        """Add `weighted_sum(weights)` to `total` in place, and return it."""
        ids, rows = self._distinct
        scaled = drop_unweighted(rows, weights) * per_row(weights.to(rows.dtype), rows)
        return total.index_add_(0, ids.flatten(), scaled.flatten(0, 1).to(total.dtype))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self.add_weighted_sum(new_matrix(self.rows, self.table_size, self.rows.shape[2]).zero_(), weights)
        return total.view(self.table_size, *self.row_shape)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        grads = _add_rows(self.ids[records], self.rows[records], self.table_size)
        return grads.view(len(grads), self.table_size, *self.row_shape)


def lookup_grads(ids: Tensor, grads: Tensor, table_size: int, padding_idx: int, by_frequency: bool) -> LookupGrads:
    """Return the gradients of an embedding table from [B, ...] `ids` and [B, ..., D] `grads`.

    Negative ids and `padding_idx` get none. Frequencies are counted within each record.
    """
    rows = widen(as_terms(grads))
    ids = ids.reshape(rows.shape[:2]).long()
    if by_frequency:
        runs = _runs(ids)
        rows = rows / torch.zeros_like(runs).scatter_add_(1, runs, torch.ones_like(runs)).gather(1, runs)[..., None]
    if padding_idx >= 0:
        rows = torch.where((ids != padding_idx)[..., None], rows, 0)
    return LookupGrads(ids.clamp(min=0), rows, table_size)
