"""The extra calls of a collate function that its check makes for one batch."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import SCALARS, children, copied
from dpgrad.data.batch_parts import Path, is_array, is_nested
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.state import Snapshot
from dpgrad.data.collation import BatchLayout

# How often a batch must come out the same, before a refusal rests on it.
_REPEATS = 4


class Trials:
    """Collates other selections of a batch's `records`, each time with the random state that the real call had.

    `unrepeatable` remembers, from batch to batch, the parts that have come out differently for the same records.
    """

    layout: BatchLayout | None = None
    copies_results = False
    #: The tables that the records refer to, by `id`. They are not copied.
    shared: Container[int] = ()

    def __init__(
        self,
        collate: Callable[[list[Any]], Any],
        records: list[Any],
        before: Snapshot,
        after: Snapshot,
        unrepeatable: set[Path],
    ) -> None:
        self._unrepeatable = unrepeatable
        self._collate, self.records, self._before, self._after = collate, records, before, after
        self.draws_randomly, self.keeps_state = before.compared(after)
        self._beside: dict[tuple[int, int], Columns | None] = {}

    def call(self, records: list[Any], rewind: bool = True) -> Any:
        """Collate copies of `records`. Without `rewind`, the call draws new random numbers."""
        if rewind and self.keeps_state:
            self._after.restore()
        if rewind and (self.draws_randomly or self.keeps_state):
            self._before.restore_chance()
        value = self._collate([copied(record, self.shared) for record in records])
        return copied(value, self.shared) if self.copies_results else value

    def writes_over(self, value: Any) -> bool:
        """Return whether another call returns the same memory as the one that returned `value`."""
        try:
            again = self.call(self.records[:2])
        except Exception:
            return False
        return not _addresses(value, self.shared).isdisjoint(_addresses(again, self.shared))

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
            return Columns(self.layout, self.call(records, rewind), records)
        except Exception:
            return None

    def alone(self, place: int, rewind: bool = True) -> Columns | None:
        """Return a batch of copies of one record, because many functions squeeze or refuse a single row."""
        # A value that counts rows could look right by chance with any one number of copies.
        copies = 2 + place % 2
        return self.columns([self.records[place]] * copies, rewind)

    def repeats(self, batch: Columns, path: Path, times: int = _REPEATS) -> bool:
        """Return whether the part at `path` comes out the same each time that `batch` is collated again.

        If not, the function has state or chance that cannot be put back, which may explain any difference.
        """
        for _ in range(times):
            again = None if path in self._unrepeatable else self.columns(batch.records)
            if again is None or not same(again.whole(path), batch.whole(path)):
                self._unrepeatable.add(path)
                return False
        return True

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

    @cached_property
    def extents(self) -> list[tuple[int, ...]]:
        """For each record, the lengths of all its arrays, lists and strings."""
        return [_extents(record, self.shared) for record in self.records]

    def _extremes(self, pick: Any) -> list[int]:
        places = range(len(self.records))
        axes = [axis for axis in zip(*self.extents, strict=False) if len(set(axis)) > 1]
        return list(dict.fromkeys(pick(places, key=axis.__getitem__) for axis in axes))


def _addresses(value: Any, shared: Container[int]) -> set[int]:
    """Return where the values of each tensor and array in `value` start."""
    if id(value) in shared:
        return set()
    if isinstance(value, Tensor):
        return {value.data_ptr()} - {0} if value.layout is torch.strided and not value.is_nested else set()
    if is_array(value):
        return {value.ctypes.data}
    return {address for item in (children(value) or {}).values() for address in _addresses(item, shared)}


def _extents(record: Any, shared: Container[int]) -> tuple[int, ...]:
    if id(record) in shared:
        return ()
    if is_array(record):
        return () if is_nested(record) else tuple(record.shape)
    if isinstance(record, (str, bytes)) or (isinstance(record, list) and SCALARS.issuperset(map(type, record))):
        return (len(record),)
    return tuple(size for item in (children(record) or {}).values() for size in _extents(item, shared))
