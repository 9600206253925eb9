"""Sorted rows that a model splits by each key's count, to loop over its experts: `rows.split(counts.tolist())`.

Any other slice of sorted rows holds those that the rest of the batch has pushed there. But if piece e has just the rows
whose key is e, it is what the mask `keys == e` would have picked.
"""

from itertools import accumulate

import torch
from torch import Tensor

from dpgrad.tracing.periodic_rows import Periodic, Pieces
from dpgrad.tracing.sorts import Sort, has_sorts, sorts_of
from dpgrad.tracing.storage import PIECES_KEY, TAG_KEY, fills_storage, notes_on, tag_of
from dpgrad.tracing.tags import Rows, rows_with_owners


def _are_counts_of(sizes: list[int], sort: Sort) -> bool:
    """Return whether `sizes[e]` of the sorted keys are e, for every e."""
    numbers = torch.arange(len(sizes), device="cpu")
    return bool((sort.keys == numbers.repeat_interleave(torch.tensor(sizes, device="cpu"))).all())


def note_split(source: Tensor, sizes: list[int], dim: int = 0) -> None:
    """Give rows to the pieces of `source.split(sizes, dim)`, if each has the sorted rows of one key."""
    rows = tag_of(source)
    if not isinstance(rows, Rows) or not has_sorts(rows.batch) or rows.guess or rows.axis != dim % source.ndim:
        return
    stored = notes_on(source)[TAG_KEY]
    if not isinstance(stored, Periodic) or stored.writes or not fills_storage(source):
        return
    length = source.shape[dim]
    for sort in sorts_of(rows.batch, length):
        if torch.equal(sort.owners, rows.row_owners(length)) and _are_counts_of(sizes, sort):
            row_bytes = source.stride(dim) * source.element_size()
            notes_on(source)[PIECES_KEY] = Pieces(stored, row_bytes, length, _rows_by_piece(rows, sizes, sort))
            return


def _rows_by_piece(rows: Rows, sizes: list[int], sort: Sort) -> dict[range, Rows]:
    """Return the rows of each piece that has any, by its places among the sorted `rows`."""
    rows_by_piece = {}
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        own_rows = rows_with_owners(rows.batch, 0, sort.owners[end - size : end])
        if own_rows is not None:
            rows_by_piece[range(end - size, end)] = own_rows.doubted(sort.doubt)
    return rows_by_piece
