"""What the tracer knows of a *joined* batch, whose records have any number of rows each, laid end to end.

Such a batch often has indices, such as a graph's edges, to which the collate function has added the number of rows
that come before each record's. Their values depend on the other records, so they carry a doubt: `Offsets`. The rules in
joined_rules.py drop it where an index only leads each record to its own rows.
"""

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_torch_dispatch, disable_torch_function
from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.periodic_rows import Periodic
from dpgrad.tracing.storage import TAG_KEY, notes_on
from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag, leading_rows, rows_with_owners

_OFFSETS = (
    "the collate function numbers the records' rows through the whole batch, as in a graph's edge_index, and those "
    "numbers are used as values and not only as indices, so they may depend on the other records"
)
#: The tag of `index.max()`, and of what is computed from it and from constants. It may be read as a size.
LARGEST_INDEX = Mixed("the largest index of a joined batch depends on all its records, and is used as a value")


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


def are_row_counts(tensor: Tensor, batch: Batch) -> bool:
    """Return whether `tensor` holds nothing but the number of rows that each record has in some part of `batch`."""
    if batch.row_counts is None or batch.size < 2:
        return False
    if tensor.layout is not torch.strided or tensor.numel() != batch.size or tensor.shape[:1] != (batch.size,):
        return False
    with disable_torch_function(), disable_torch_dispatch():
        values = values_on_host(tensor).flatten()
        return any(bool((values == counts).all()) for counts in batch.row_counts if (counts != 1).any())


def is_size(tensor: Tensor, tag: Tag | None) -> bool:
    """Return whether `tensor`, which has `tag`, tells no more than the shapes of a joined batch do.

    That is so for each record's number of rows, and for the largest or last index, from which a size is computed.
    """
    if tensor.is_floating_point():
        return False
    if tensor.numel() == 1:
        stored = notes_on(tensor).get(TAG_KEY)
        rows = stored.rows if isinstance(stored, Periodic) else stored
        if isinstance(rows, Rows) and isinstance(rows.doubt, Offsets):
            return _is_last_in_storage(tensor)
        return tag == LARGEST_INDEX
    return isinstance(tag, Rows) and are_row_counts(tensor, tag.batch)


def _is_last_in_storage(element: Tensor) -> bool:
    with disable_torch_function():
        return (element.storage_offset() + 1) * element.element_size() == element.untyped_storage().nbytes()
