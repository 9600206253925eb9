"""The extra calls of a collate function that its check makes for one batch."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from dpgrad._base.containers import SCALARS, children, copied
from dpgrad.data.batch_parts import Path, is_array, is_dense, is_nested
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.state import Snapshot
from dpgrad.data.collation import BatchLayout

# How often a batch must come out the same, before a refusal rests on it.
_REPEATS = 4


class Trials:
    """Collates other selections of a batch's records, each time with the random state that the real call had.

    Args:
        collate: The collate function.
        records: The records of the real batch, as they were before the real call.
        before: The function's state before the real call.
        after: Its state after the real call.
        unrepeatable: The parts that have come out differently for the same records. The caller keeps this set from
            batch to batch, and `repeats` adds to it.
        shared: The `id` of each large table that the records refer to. These are not copied.
    """

    def __init__(
        self,
        collate: Callable[[list[Any]], Any],
        records: list[Any],
        before: Snapshot,
        after: Snapshot,
        *,
        unrepeatable: set[Path],
        shared: Container[int],
    ) -> None:
        self._collate = collate
        self.records = records
        self._before = before
        self._after = after
        self._unrepeatable = unrepeatable
        self._shared = shared
        changes = before.changes_until(after)
        #: Whether the real call drew random numbers.
        self.draws_randomly = changes.drew_random_numbers
        #: Whether it changed any other state.
        self.keeps_state = changes.changed_other_state
        #: The layout of the function's batches. The caller sets it before asking for any `Columns`.
        self.layout: BatchLayout | None = None
        #: Whether each result is copied. The caller sets it if the function writes each batch over the previous one.
        self.copies_results = False
        #: Whether the replays have found a record in another row than its place.
        self.moves_rows = False
        self._beside_cache: dict[tuple[int, int], Columns | None] = {}

    def with_records(self, records: list[Any]) -> "Trials":
        """Return the trials that the real call would have had with these `records`."""
        trials = Trials(
            self._collate, records, self._before, self._after, unrepeatable=self._unrepeatable, shared=self._shared
        )
        trials.layout = self.layout
        trials.copies_results = self.copies_results
        return trials

    def call(self, records: list[Any], rewind: bool = True) -> Any:
        """Collate copies of `records`. Without `rewind`, the call draws new random numbers."""
        if rewind:
            self._rewind()
        value = self._collate([copied(record, self._shared) for record in records])
        return copied(value, self._shared) if self.copies_results else value

    def _rewind(self) -> None:
        """Give the function the random numbers of the real call.

        Its other state is as the real call left it, so a part that depends on an earlier batch comes out differently.
        """
        if self.keeps_state:
            self._after.restore()
        if self.draws_randomly or self.keeps_state:
            self._before.restore_generators_and_counters()

    def writes_over(self, value: Any) -> bool:
        """Return whether another call returns the same memory as the one that returned `value`."""
        try:
            next_value = self.call(self.records[:2])
        except Exception:
            return False
        common_addresses = _addresses(value, self._shared) & _addresses(next_value, self._shared)
        return bool(common_addresses)

    def finish(self) -> None:
        """Leave everything as the real call left it."""
        self._after.restore()

    def state(self) -> Snapshot:
        """Return the state that the last call has left."""
        return self._after.again()

    def drew_as_much(self, expected: Snapshot | None = None) -> bool:
        """Return whether the last call left the random generators as in `expected`, by default as the real call did."""
        if expected is None:
            expected = self._after
        return not expected.changes_until(self.state()).drew_random_numbers

    def columns(self, records: list[Any], rewind: bool = True, size: int | None = None) -> Columns | None:
        """Return the batch of `records`, or None if the collate function fails on them. `size` is as for `Columns`."""
        assert self.layout is not None
        try:
            return Columns(self.layout, self.call(records, rewind), records, size)
        except Exception:
            return None

    def alone(self, place: int, rewind: bool = True) -> Columns | None:
        """Return a batch of only the record at `place`. It has copies, as many functions squeeze or refuse one row."""
        # A value that counts rows could look right by chance with any one number of copies, so that number varies.
        copies = 2 if place % 2 == 0 else 3
        return self.columns([self.records[place]] * copies, rewind)

    def repeats(self, batch: Columns, path: Path, times: int = _REPEATS) -> bool:
        """Return whether the part at `path` comes out the same each time that `batch` is collated again.

        If not, the function has state or randomness that cannot be put back, which may explain any difference.
        """
        if path in self._unrepeatable:
            return False
        for _ in range(times):
            again = self.columns(batch.records)
            if again is None or not same(again.whole(path), batch.whole(path)):
                self._unrepeatable.add(path)
                return False
        return True

    def beside(self, place: int, companion: int) -> Columns | None:
        """Return a batch of the real size in which all records but the one at `place` are the one at `companion`."""
        key = (place, companion)
        if key not in self._beside_cache:
            records = [self.records[companion]] * len(self.records)
            records[place] = self.records[place]
            self._beside_cache[key] = self.columns(records)
        return self._beside_cache[key]

    def in_company(self, place: int) -> Iterator[Columns]:
        """Yield smaller batches with the record at `place`, of which one is likely to have the real one's padding."""
        even_places = range(0, len(self.records), 2)
        odd_places = range(1, len(self.records), 2)
        for companions in (self.widest, even_places, odd_places):
            trial = self.columns([self.records[index] for index in (place, *companions)])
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
        return [_extents(record, self._shared) for record in self.records]

    def _extremes(self, pick: Callable[[tuple[int, ...]], int]) -> list[int]:
        """Return the place of the first record with the `min` or `max` length, for each length that varies."""
        places = []
        for lengths in zip(*self.extents, strict=False):
            if len(set(lengths)) > 1:
                place = lengths.index(pick(lengths))
                if place not in places:
                    places.append(place)
        return places


def _addresses(value: Any, shared: Container[int]) -> set[int]:
    """Return the memory address at which each dense tensor and each array in `value` starts."""
    if id(value) in shared:
        return set()
    if isinstance(value, Tensor):
        has_memory = is_dense(value) and value.data_ptr() != 0
        return {value.data_ptr()} if has_memory else set()
    if is_array(value):
        return {value.ctypes.data}
    addresses = set()
    for item in (children(value) or {}).values():
        addresses |= _addresses(item, shared)
    return addresses


def _extents(value: Any, shared: Container[int]) -> tuple[int, ...]:
    """Return the sizes of all the arrays, strings and flat lists in `value`, in order."""
    if id(value) in shared:
        return ()
    if is_array(value):
        return () if is_nested(value) else tuple(value.shape)
    is_flat_list = isinstance(value, list) and SCALARS.issuperset(map(type, value))
    if isinstance(value, (str, bytes)) or is_flat_list:
        return (len(value),)
    extents: list[int] = []
    for item in (children(value) or {}).values():
        extents += _extents(item, shared)
    return tuple(extents)
