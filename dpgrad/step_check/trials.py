"""The pairs of neighbouring batches that `verify_step` compares."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

from dpgrad.step_check.records import Pick, Records

#: The size of most batches, with the record that is added.
USUAL_SIZE = 9
# Neither enlargement overflows float32 when it is squared, and the smaller one fits float16.
_LARGE, _HUGE = 100.0, 1e4
_SHRINKAGES = (0.2, 0.02, 1e-3)
_MOST_FIELDS = 3
_MOST_AXES = 4
# A branch that is taken at random, as mixup often is, needs several seeds to show.
_SEEDS = 12


@dataclass(frozen=True)
class Trial:
    """Two batches. If records are independent, those that are in both have the same gradients in both."""

    #: What turns `before` into `after`, as the subject of a sentence.
    change: str
    before: tuple[Pick, ...]
    after: tuple[Pick, ...]
    seed: int = 0
    #: Whether torch's random draws are replaced by constants.
    fixed: bool = True
    #: Whether each record of `before` goes through plain autograd in a batch of its own.
    alone: bool = False

    @property
    def replaced(self) -> int:
        """How many records of `before` are not in `after`."""
        return int(len(self.before) == len(self.after) and not self.alone)


def typical(records: Records, count: int) -> tuple[Pick, ...]:
    """Return `count` records. They repeat if the dataset has too few."""
    return tuple(map(Pick, islice(cycle(records.indices), count)))


def _adding(name: str, record: Pick, others: tuple[Pick, ...], place: int, seed: int = 0) -> Trial:
    change = f"Adding {name} at index {place} of a batch of {len(others)}"
    return Trial(change, others, (*others[:place], record, *others[place:]), seed)


def _usual_size(records: Records) -> int:
    return max(min(USUAL_SIZE, len(records.indices), records.limit or USUAL_SIZE, max(records.batch_size, 4)), 2)


def first_trial(records: Records) -> Trial:
    """Return the plainest trial. A loop that fails on it is at fault itself."""
    *others, record = typical(records, _usual_size(records))
    return _adding("one record", record, tuple(others), 0)


def of_size(records: Records, size: int) -> Trial:
    """Return a trial in which an ordinary record brings the batch to `size`."""
    extra, *rest = reversed(typical(records, size))
    return _adding("one record", extra, tuple(rest), 0)


def _outlier(record: Pick, scale: float) -> tuple[str, Pick]:
    return f"an outlier (a record times {scale:g})", Pick(record.index, scale)


def _other_sizes(records: Records, largest: int) -> list[int]:
    """Return sizes that training will meet, and those at which another axis could be mistaken for the batch's."""
    largest = min(largest, records.limit or largest)
    large_draw = records.batch_size + math.ceil(3 * math.sqrt(records.batch_size))
    axes = [size for size in records.axis_sizes() if 2 <= size <= min(largest, max(large_draw, 32))]
    sizes = {2, *axes[:_MOST_AXES], min(records.batch_size, largest), min(large_draw, largest)}
    usual = _usual_size(records)
    return sorted(size for size in sizes - {usual} if size >= 2)


def trials(records: Records, largest: int, is_random: bool) -> Iterator[Trial]:
    """Yield the trials, with no batch above `largest` records. `is_random` says whether the loop draws numbers."""
    first = first_trial(records)
    others, record = first.before, first.after[0]
    places = dict.fromkeys((0, len(others) // 2, len(others)))
    for place in places:
        if records.measurements:
            yield _adding(*_outlier(record, _LARGE), others, place)
        yield _adding("one record", record, others, place)
    for index, name in records.extremes.items():
        yield _adding(name, Pick(index), others, 0)
    if records.measurements:
        yield _adding(*_outlier(record, _HUGE), others, 0, seed=int(is_random))
        # The typical records may all be on the far side of a threshold already.
        for scale in _SHRINKAGES:
            trial = _adding(*_outlier(record, _LARGE), tuple(Pick(pick.index, scale) for pick in others), 0)
            yield replace(trial, change=f"{trial.change} records times {scale:g}")
    for field in islice(records.measurements, _MOST_FIELDS):
        # One field at a time, since the loop may accept only some of them out of range.
        for scale in (_HUGE, -_HUGE) if len(records.measurements) > 1 else (-_HUGE,):
            name = f"an outlier (a record with its field {list(field)} times {scale:g})"
            yield _adding(name, Pick(record.index, scale, field), others, 0)
    for size in _other_sizes(records, largest):
        trial = of_size(records, size)
        yield trial
        if size > USUAL_SIZE and records.measurements:
            yield _adding(*_outlier(trial.after[0], _LARGE), trial.before, 0)
    if is_random:
        yield _adding("one record", record, others, 0, seed=1)
        yield from _replacements(records, first.after)
    yield Trial("", first.after, first.after, alone=True)


def _replacements(records: Records, batch: tuple[Pick, ...]) -> Iterator[Trial]:
    """Yield trials that keep every shape, so that each record gets the same real random draws in both batches."""
    for seed in range(_SEEDS):
        # The last record is the one replaced, since the number of draws that it takes may depend on its values.
        turn = seed % len(batch)
        *others, last = *batch[turn:], *batch[:turn]
        name, record = "another", Pick(records.twin(last.index))
        if records.measurements and seed % 3:
            name, record = _outlier(last, _LARGE)
        change = f"Replacing the last record of a batch of {len(batch)} by {name}"
        yield Trial(change, (*others, last), (*others, record), seed, fixed=False)


def amplified(records: Records, fault: Trial) -> Iterator[Trial]:
    """Yield trials on copies of one record. These all change in the same direction, so weak mixing adds up."""
    first = first_trial(records)
    culprit = next((pick for pick in fault.after if pick not in fault.before), first.after[0])
    extremes = [Pick(index) for index in records.extremes]
    added = {culprit: "one record" if culprit.scale == 1 else _outlier(culprit, culprit.scale)[0]}
    if culprit.scale != 1:
        added[replace(culprit, scale=culprit.scale * _LARGE)] = _outlier(culprit, culprit.scale * _LARGE)[0]
    else:
        added |= {pick: records.extremes[pick.index] for pick in extremes[:2]}
    # A fault that was found in a small batch may show in no other.
    sizes = dict.fromkeys((len(first.before), min(len(first.before), len(fault.before))))
    for size, record in product(sizes, dict.fromkeys((*fault.before[:2], *extremes[:2]))):
        copies = (record,) * size
        for pick, name in (added | {record: "one more copy"}).items():
            trial = _adding(name, pick, copies, 0, fault.seed)
            yield replace(trial, change=f"{trial.change} copies of a record")
