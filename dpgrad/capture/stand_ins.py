"""The records that a model runs on in place of an empty draw.

A *stand-in* is two copies of a real record, which the loader collates for each part of an empty draw. `gaps.py` matches
the stand-ins to a model's arguments, and `fill_gaps.py` puts them in.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad.tracing.tags import Batch, Rows, leading_rows, rows_with_owners

#: How many records stand in.
RECORDS = 2


class StandIn(NamedTuple):
    """One part of an empty draw."""

    #: Its key or attribute in the batch, if it has a name.
    name: str | None
    #: What the training loop got.
    empty: Any
    #: The same with two copies of a record, and without tags.
    full: Any
    #: The axis of `full` that holds the records.
    axis: int
    #: In a joined batch, the record of each row of `full`, and the doubt about those rows.
    owners: Tensor | None = None
    doubt: str | None = None


# The latest empty draw, if there has been one.
_offered: list["weakref.ref[Batch]"] = []


def offer(batch: Batch) -> None:
    """Remember `batch` as the latest empty draw, so that its stand-ins can fill arguments that have lost their tags."""
    _offered[:] = [weakref.ref(batch)]


def latest_empty_draw() -> Batch | None:
    """Return the batch that was last passed to `offer`, if it is still alive."""
    return _offered[0]() if _offered else None


def record_rows(batch: Batch, record: int) -> Rows:
    """Return the tag of a tensor that comes from one record of `batch`."""
    if batch.size == 1:
        return leading_rows(batch)
    return leading_rows(batch.part(range(record, record + 1)))


def packed_rows(packed: PackedSequence, batch: Batch, sequence_owners: Tensor | None = None) -> Rows | None:
    """Return the rows of the data of `packed`. Without `sequence_owners`, it has one sequence for each record."""
    if batch.size <= 1:
        return leading_rows(batch)
    places = torch.arange(int(packed.batch_sizes[0]), device="cpu")
    longest_first = places if packed.sorted_indices is None else packed.sorted_indices.cpu()
    if sequence_owners is not None:
        longest_first = sequence_owners[longest_first]
    # The data holds one time step after another, each with a row for every sequence that has not yet ended.
    has_not_ended = places < packed.batch_sizes[:, None]
    owners = longest_first.expand_as(has_not_ended)[has_not_ended]
    return rows_with_owners(batch, 0, owners)
