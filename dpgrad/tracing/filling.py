"""A buffer that is filled one record at a time, as by `pad_sequence` or `out[i, : len(x)] = x`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dpgrad.tracing.periodic_rows import Periodic, View, locate
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Batch, Mixed, Rows, rows_with_owners

# As in [B, C, H, W]. Padded sequences have fewer.
_IMAGE_BATCH_AXES = 4


class _Write(NamedTuple):
    """One write into the buffer: where it went, whose values it wrote, and a digest of how they were computed."""

    view: View
    rows: Rows
    treatment: int


class Filling:
    """The writes of parts of `batch` into a buffer so far. Which axis holds the records is found when it is read.

    `writer` names the place of the first write, for a message.
    """

    def __init__(self, batch: Batch, buffer: View, writer: str) -> None:
        self.batch = batch
        self._writer = writer
        self._buffer = buffer
        if current.scope is not None and len(buffer.shape) >= _IMAGE_BATCH_AXES:
            current.scope.canvases.append(self)
        self._writes: list[_Write] = []
        self._resolved: Periodic | Rows | Mixed | None = None

    def add(self, view: View, rows: Rows, treatment: int) -> None:
        """Note that `view` now holds `rows`, which are of a part of the batch."""
        self._writes.append(_Write(view, rows, treatment))
        self._resolved = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._buffer.shape)

    def smallest_record(self) -> int | None:
        """Return the position of the record that takes the least room, or None if all have the same shape."""
        if len({write.view.shape for write in self._writes}) <= 1:
            return None
        return min(self._writes, key=lambda write: math.prod(write.view.shape)).rows.batch.positions[0]

    def resolve(self) -> Periodic | Rows | Mixed:
        """Return the tag of the whole buffer."""
        if self._resolved is None:
            self._resolved = self._find_tag()
        return self._resolved

    def _find_tag(self) -> Periodic | Rows | Mixed:
        """Return the tag for the first axis along which each record has a slot to itself, or `Mixed` if none has."""
        first = self._writes[0].rows
        doubt = next((write.rows.doubt for write in self._writes if write.rows.doubt), None)
        holds_one_record = first.axis is None and all(write.rows.batch is first.batch for write in self._writes)
        if holds_one_record:
            return first._replace(doubt=doubt)

        for batch, step in self._possible_layouts():
            assignment = self._assign_slots(batch, step)
            if assignment is None:
                continue
            owners, digests = assignment
            rows = rows_with_owners(batch, 0, torch.tensor(owners, device="cpu"))
            assert rows is not None
            are_treated_alike = len(set(digests)) <= 1
            writes = None if are_treated_alike else tuple(digests)
            return Periodic(rows._replace(doubt=doubt), step, writes)
        return Mixed(f"an in-place write in {self._writer} puts values of some records among the rows of others")

    def _possible_layouts(self) -> Iterator[tuple[Batch, int]]:
        """Yield the records that the buffer may be for, with the size of a slot in bytes.

        They are the whole batch, or else just the chunk of it that has been written. Any axis with as many entries may
        hold them.
        """
        written = dict.fromkeys(position for write in self._writes for position in write.rows.batch.positions)
        for count in dict.fromkeys((self.batch.size, len(written))):
            for size, stride in zip(self._buffer.shape, self._buffer.strides, strict=True):
                if size == count and stride != 0:
                    batch = self.batch if count == self.batch.size else self.batch.part(list(written))
                    yield batch, stride * self._buffer.element_size

    def _assign_slots(self, batch: Batch, step: int) -> tuple[list[int], list[int]] | None:
        """Return each slot's record and the digest of its writes, or None unless each record has a slot to itself."""
        size = batch.size
        place_of = {position: place for place, position in enumerate(batch.positions)}
        record_of_slot: dict[int, int] = {}
        digests = [0] * size
        for view, rows, treatment in self._writes:
            location = locate(*view, step, size)
            if location is None or location.held is None:
                return None
            records = [place_of[position] for position in rows.batch.positions]
            if len(location.held) != len(records) or rows.owners is not None:
                return None
            if len(records) > 1 and (location.axis != rows.axis or location.inner != rows.inner):
                return None
            for slot, record in zip(location.held, records, strict=True):
                if record_of_slot.setdefault(slot, record) != record:
                    return None  # Two records share a slot.
                digests[slot] = hash((digests[slot], treatment))

        written_records = set(record_of_slot.values())
        if len(written_records) < len(record_of_slot):
            return None  # A record has two slots.

        # The records that have not been written get the free slots, in order.
        free_slots = [slot for slot in range(size) if slot not in record_of_slot]
        other_records = [record for record in range(size) if record not in written_records]
        record_of_slot.update(zip(free_slots, other_records, strict=False))
        return [record_of_slot[slot] for slot in range(size)], digests
