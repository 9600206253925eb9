"""Per-record gradients of a table whose rows are looked up, as an embedding's are.

The table is [V, D]: V rows of D values. Each of B records looks up T rows, so its gradient is zero but for those.
"""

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


def _number_distinct(ids: Tensor) -> Tensor:
    """Replace each of the [B, T] `ids` by its number, from 0, among the sorted distinct ids of its record.

    For example, the record [7, 3, 7, 9] becomes [1, 0, 1, 2].
    """
    sorted_ids, order = ids.sort(dim=1)
    differs_from_previous = sorted_ids != sorted_ids.roll(1, dims=1)
    differs_from_previous[:, :1] = False  # `roll` has compared the first id with the last
    sorted_numbers = differs_from_previous.cumsum(1)
    return torch.empty_like(order).scatter_(1, order, sorted_numbers)


def _add_rows(index: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return [B, count, D] zeros to which each `rows[b, t]` has been added, at row `index[b, t]` of record b."""
    records, _, width = rows.shape
    record_numbers = torch.arange(records, device=index.device).unsqueeze(1)
    flat_index = torch.add(index, record_numbers, alpha=count)
    sums = rows.new_zeros(records * count, width)
    sums.index_add_(0, flat_index.flatten(), rows.flatten(0, 1))
    return sums.view(records, count, width)


class LookupGrads(SampleGrads):
    """Record b's [V, D] gradient is zero, with `rows[b, t]` added to row `ids[b, t]` for each t.

    `ids` is [B, T], `rows` is [B, T, D] and `table_size` is V. If the table does not have exactly two axes,
    `row_shape` is the shape of one of its rows, which `rows` holds flattened to D values.
    """

    def __init__(self, ids: Tensor, rows: Tensor, table_size: int, row_shape: Sequence[int] | None = None) -> None:
        self.ids = ids
        self.rows = widen(rows)
        self.table_size = table_size
        self.row_shape = rows.shape[2:] if row_shape is None else torch.Size(row_shape)

    @property
    def record_count(self) -> int:
        return self.ids.shape[0]

    @cached_property
    def _distinct(self) -> tuple[Tensor, Tensor]:
        """`ids` and `rows`, after the rows of each id that repeats within a record have been added up.

        The norm and the sum both start from these, so they see the same cancellation. The shapes stay: the entries
        left over have id 0 and a row of zeros. The results also replace the attributes, and mean the same gradients.
        """
        numbers = _number_distinct(self.ids)
        self.ids = torch.zeros_like(self.ids).scatter_(1, numbers, self.ids)
        self.rows = _add_rows(numbers, self.rows, count=numbers.shape[1])
        return self.ids, self.rows

    def with_distinct(self, ids: Tensor, rows: Tensor) -> "LookupGrads":
        """Return gradients of the same table, in which a record has at most one row that is not zero for each id."""
        grads = LookupGrads(ids, rows, self.table_size, self.row_shape)
        grads._distinct = grads.ids, grads.rows
        return grads

    def without_repeats_in(self, owners: Tensor) -> "LookupGrads":
        """Return gradients in which no two records of one owner, and no two lookups of a record, add to the same id.

        [B] `owners` must be sorted. The lookups move between an owner's records, whose sum stays the same.
        """
        keys = torch.add(self.ids, owners[:, None], alpha=self.table_size).flatten()
        # Sorted by their keys, each owner's lookups still fill the places of that owner's records.
        sorted_keys = keys.sort().values
        first_places = torch.searchsorted(sorted_keys, keys)
        rows = self.rows.flatten(0, 1)
        sums = rows.new_zeros(rows.shape).index_add_(0, first_places, rows)
        ids = sorted_keys.remainder_(self.table_size)
        return self.with_distinct(ids.view(self.ids.shape), sums.view(self.rows.shape))

    def squared_norms(self) -> Tensor:
        _, rows = self._distinct
        return row_squared_norms(rows)

    def add_weighted_sum(self, total: Tensor, weights: Tensor) -> Tensor:
        """Add `weighted_sum(weights)` in place to `total`, which is contiguous and has V D values. Return it."""
        ids, rows = self._distinct
        scaled = drop_unweighted(rows, weights) * per_row(weights.to(rows.dtype), rows)
        matrix = total.view(self.table_size, rows.shape[2])
        matrix.index_add_(0, ids.flatten(), scaled.flatten(0, 1).to(total.dtype))
        return total

    def weighted_sum(self, weights: Tensor) -> Tensor:
        width = self.rows.shape[2]
        total = new_matrix(self.rows, self.table_size, width).zero_()
        self.add_weighted_sum(total, weights)
        return total.view(self.table_size, *self.row_shape)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        # A GPU adds repeated ids in no fixed order. A chunk's norm and sum each materialise it, and must agree.
        ids, rows = (self.ids, self.rows) if self.rows.is_cpu else self._distinct
        grads = _add_rows(ids[records], rows[records], self.table_size)
        return grads.view(grads.shape[0], self.table_size, *self.row_shape)


def _frequencies(ids: Tensor) -> Tensor:
    """Return [B, T]: how often each of the [B, T] `ids` occurs in its own record."""
    numbers = _number_distinct(ids)
    counts = torch.zeros_like(numbers).scatter_add_(1, numbers, torch.ones_like(numbers))
    return counts.gather(1, numbers)


def lookup_grads(ids: Tensor, grads: Tensor, table_size: int, padding_idx: int, by_frequency: bool) -> LookupGrads:
    """Return the gradients of an embedding table, from the [B, ...] `ids` and the [B, ..., D] output gradient `grads`.

    The row `padding_idx` gets no gradient; a negative value means that there is no such row. A negative id fills out a
    record that has fewer lookups than the others. It must have zeros in `grads`, and is not counted as any row's id.
    `by_frequency` is torch's `scale_grad_by_freq`, with an id's frequency counted in its record and not in the batch.
    """
    rows = widen(as_terms(grads))
    ids = ids.reshape(rows.shape[:2]).long()
    if by_frequency:
        rows = rows / _frequencies(ids)[..., None]
    if padding_idx >= 0:
        is_not_padding = ids != padding_idx
        rows = torch.where(is_not_padding[..., None], rows, 0)
    return LookupGrads(ids.clamp(min=0), rows, table_size)
