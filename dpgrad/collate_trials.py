"""The extra calls of a collate function that its check makes for one batch."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dpgrad.batch_parts import is_array, is_nested
from dpgrad.collate_columns import Columns
from dpgrad.collate_state import Snapshot
from dpgrad.collation import Layout
from dpgrad.structures import SCALARS, children, copied


class Trials:
    """Collates other selections of a batch's `records`, each time with the random state that the real call had."""

    layout: Layout | None = None
    copies_results = False

    def __init__(
        self, collate: Callable[[list[Any]], Any], records: list[Any], before: Snapshot, after: Snapshot
    ) -> None:
        self._collate, self.records, self._before, self._after = collate, records, before, after
        self.draws_randomly, self.keeps_state = before.compared(after)
        self._beside: dict[tuple[int, int], Columns | None] = {}

    def call(self, records: list[Any], rewind: bool = True) -> Any:
        """Collate copies of `records`. Without `rewind`, the call draws new random numbers."""
        if rewind and self.keeps_state:
            self._after.restore()
        if rewind and (self.draws_randomly or self.keeps_state):
            self._before.restore_chance()
        value = self._collate([copied(record) for record in records])
        return copied(value) if self.copies_results else value

    def writes_over(self, value: Any) -> bool:
        """Return whether another call returns the same memory as the one that returned `value`."""
        try:
            again = self.call(self.records[:2])
        except Exception:
            return False
        return not _addresses(value).isdisjoint(_addresses(again))

    def finish(self) -> None:
        """Leave everything as the real call left it."""
        self._after.restore()

    def state(self) -> Snapshot:
        """Return the state that the last call has left."""
        return self._after.again()

    def drew_as_much(self, other: Snapshot | None = None) -> bool:
        """Return whether the last call left the random generators as the real call did, or as in `other`."""
        return not (other or self._after).compared(self.state())[0]

    def columns(self, records: list[Any], rewind: bool = True) -> Columns | None:
        """Return the batch of `records`, or None if the collate function fails on them."""
        assert self.layout is not None
        try:
            return Columns(self.layout, self.call(records, rewind), len(records))
        except Exception:
            return None

    def alone(self, place: int, rewind: bool = True) -> Columns | None:
        """Return the batch of one record. It is there twice, because many functions squeeze or refuse a single row."""
        return self.columns([self.records[place]] * 2, rewind)

    @cached_property
    def again(self) -> Columns | None:
        """The whole batch, collated once more."""
        return self.columns(self.records)

    def beside(self, place: int, other: int) -> Columns | None:
        """Return a batch of the real size in which all records but the one at `place` are the one at `other`."""
        if (place, other) not in self._beside:
            records = [self.records[other]] * len(self.records)
            records[place] = self.records[place]
            self._beside[place, other] = self.columns(records)
        return self._beside[place, other]

    def in_company(self, place: int) -> Iterator[Columns]:
        """Yield smaller batches with the record at `place`, of which one is likely to have the real one's padding."""
        places = range(len(self.records))
        for company in (self.widest, places[::2], places[1::2]):
            trial = self.columns([self.records[other] for other in (place, *company)])
            if trial is not None:
                yield trial

    @cached_property
    def widest(self) -> list[int]:
        """The places of the records that are the longest in some field, along some axis."""
        return self._extremes(max)

    @cached_property
    def narrowest(self) -> list[int]:
        """The places of the records that are the shortest in some field, along some axis."""
        return self._extremes(min)

    def _extremes(self, pick: Any) -> list[int]:
        sizes = [extents(record) for record in self.records]
        places = range(len(sizes))
        axes = [axis for axis in zip(*sizes, strict=False) if len(set(axis)) > 1]
        return list(dict.fromkeys(pick(places, key=axis.__getitem__) for axis in axes))


def _addresses(value: Any) -> set[int]:
    """Return where the values of each tensor and array in `value` start."""
    if isinstance(value, Tensor):
        return {value.data_ptr()} - {0} if value.layout is torch.strided and not value.is_nested else set()
    if is_array(value):
        return {value.ctypes.data}
    return {address for item in (children(value) or {}).values() for address in _addresses(item)}


def extents(record: Any) -> tuple[int, ...]:
    """Return the lengths of all arrays, lists and strings in `record`."""
    if is_array(record):
        return () if is_nested(record) else tuple(record.shape)
    if isinstance(record, (str, bytes)) or (isinstance(record, list) and SCALARS.issuperset(map(type, record))):
        return (len(record),)
    return tuple(size for item in (children(record) or {}).values() for size in extents(item))
