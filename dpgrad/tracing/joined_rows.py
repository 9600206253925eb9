"""What the tracer knows of a *joined* batch, whose records have any number of rows each, laid end to end.

Such a batch often has indices, such as a graph's edges, to which the collate function has added the number of rows
that come before each record's. Their values depend on the other records, so they carry a doubt: `Offsets`. The rules in
joined_rules.py drop it where an index only leads each record to its own rows.
"""

import torch
from torch import Tensor

from dpgrad.tracing.tags import Batch, Rows, leading_rows, rows_with_owners

_OFFSETS = (
    "the collate function numbers the records' rows through the whole batch, as in a graph's edge_index, and those "
    "numbers are used as values and not only as indices, so they may depend on the other records"
)
#: The doubt about a value that was computed from such indices.
FROM_OFFSETS = _OFFSETS


class Offsets(str):
    """The doubt about an index that has been shifted by the rows of the records before its own."""

    #: For each tensor that the index may point into, the number of rows that each record has there.
    targets: tuple[Tensor, ...]
    #: Whether all of a record's entries are shifted by the same amount, so that two of them can be compared.
    are_comparable: bool


def offsets_into(targets: tuple[Tensor, ...], are_comparable: bool = True) -> Offsets:
    """Return the doubt about an index into rows that the records have one of `targets` of."""
    offsets = Offsets(_OFFSETS)
    offsets.targets = targets
    offsets.are_comparable = are_comparable
    return offsets


def owners_of_counts(counts: Tensor) -> Tensor:
    """Return the record of each row, if the records have `counts` rows, end to end."""
    return torch.repeat_interleave(counts)


def joined_rows(batch: Batch, axis: int, owners: Tensor) -> Rows | None:
    """Return the rows for which index i along `axis` comes from record `owners[i]`; None if there are none."""
    if batch.size <= 1:
        return leading_rows(batch)
    rows = rows_with_owners(batch, axis, owners)
    if rows is None or rows.owners is None or len(owners) % 2 != 0:
        return rows
    # Two blocks with the same owners, such as chosen and rejected answers, must keep their rows when they are split.
    first_half, second_half = owners.chunk(2)
    return rows._replace(owners=first_half) if torch.equal(first_half, second_half) else rows
