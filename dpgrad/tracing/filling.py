"""A buffer that is filled one record at a time, as by `pad_sequence` or `out[i, : len(x)] = x`."""

from typing import NamedTuple

import torch

from dpgrad.tracing.periodic_rows import Periodic, View, locate
from dpgrad.tracing.tags import Batch, Mixed, Rows, rows_with_owners


class _Write(NamedTuple):
    view: View
    rows: Rows
    treatment: int


class Filling:
    """The writes so far. Which axis holds the records is worked out when the buffer is read."""

    def __init__(self, batch: Batch, buffer: View, writer: str) -> None:
        self.batch, self._writer = batch, writer
        self._steps = [
            stride * buffer.item
            for size, stride in zip(buffer.shape, buffer.strides, strict=True)
            if size == batch.size
        ]
        self._writes: list[_Write] = []
        self._resolved: Periodic | Rows | Mixed | None = None

    def add(self, view: View, rows: Rows, treatment: int) -> None:
        """Note that `view` now holds `rows`, which are of a part of the batch."""
        self._writes.append(_Write(view, rows, treatment))
        self._resolved = None

    def resolve(self) -> Periodic | Rows | Mixed:
        """Return the tag of the whole buffer."""
        if self._resolved is None:
            self._resolved = self._resolve()
        return self._resolved

    def _resolve(self) -> Periodic | Rows | Mixed:
        first = self._writes[0].rows
        doubt = next((write.rows.doubt for write in self._writes if write.rows.doubt), None)
        if first.axis is None and all(write.rows.batch is first.batch for write in self._writes):
            return first._replace(doubt=doubt)
        for step in filter(None, self._steps):
            if (slots := self._slots(step)) is None:
                continue
            owners, writes = slots
            rows = rows_with_owners(self.batch, 0, torch.tensor(owners, device="cpu"))
            assert rows is not None
            return Periodic(rows._replace(doubt=doubt), step, tuple(writes) if len(set(writes)) > 1 else None)
        return Mixed(f"an in-place write in {self._writer} puts values of some records among the rows of others")

    def _slots(self, step: int) -> tuple[list[int], list[int]] | None:
        """Return each slot's record and the digest of its writes, or None unless each record has a slot to itself."""
        size = self.batch.size
        owners: dict[int, int] = {}
        writes = [0] * size
        for view, rows, treatment in self._writes:
            axis, inner, held = locate(*view, step, size) or (None, 1, None)
            records = rows.batch.positions
            if held is None or len(held) != len(records) or rows.owners is not None:
                return None
            if len(held) > 1 and (axis, inner) != (rows.axis, rows.inner):
                return None
            for slot, record in zip(held, records, strict=True):
                if owners.setdefault(slot, record) != record:
                    return None
                writes[slot] = hash((writes[slot], treatment))
        if len(set(owners.values())) < len(owners):
            return None
        unwritten = iter(sorted(set(range(size)) - set(owners.values())))
        return [owners[slot] if slot in owners else next(unwritten) for slot in range(size)], writes
