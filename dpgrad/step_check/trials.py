"""The pairs of neighbouring batches that `verify_step` compares."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from typing import TypeVar

from dpgrad.step_check.records import Pick, Records

Item = TypeVar("Item")

#: The size of most batches, with the record that is added.
USUAL_SIZE = 9
# What an outlier is multiplied by. Neither overflows float32 when it is squared, and the smaller one fits float16.
_LARGE = 100.0
_HUGE = 1e4
# What the records beside an outlier are multiplied by.
_SHRINKAGES = (0.2, 0.02, 1e-3)
# How many of a record's fields are rescaled on their own, and how many of its axes' lengths are tried as batch sizes.
_MOST_FIELDS = 3
_MOST_AXES = 4
# A branch that is taken at random, as mixup often is, needs several seeds to show.
_SEEDS = 12


@dataclass(frozen=True)
class Trial:
    """Two batches. If records are independent, those that are in both have the same gradients in both.

    There are three kinds: `after` has one more record, or it has one record replaced, or it is the same batch and
    `one_at_a_time` is set.
    """

    #: What turns `before` into `after`, as the subject of a sentence.
    description: str
    before: tuple[Pick, ...]
    after: tuple[Pick, ...]
    seed: int = 0
    #: Whether torch's random draws are replaced by constants.
    constant_draws: bool = True
    #: Whether each record of `before` goes through plain autograd in a batch of its own.
    one_at_a_time: bool = False

    @property
    def replaced(self) -> int:
        """How many records of `before` are not in `after`."""
        is_replacement = len(self.before) == len(self.after) and not self.one_at_a_time
        return 1 if is_replacement else 0

    @property
    def adds_a_record(self) -> bool:
        """Whether `after` is `before` with one more record."""
        return not self.one_at_a_time and not self.replaced


def trials(records: Records, largest: int, is_random: bool) -> Iterator[Trial]:
    """Yield the trials, with no batch above `largest` records. `is_random` says whether the loop draws numbers."""
    first = first_trial(records)
    others = first.before
    record = first.after[0]
    yield from _at_each_place(records, record, others)
    for index, name in records.extremes.items():
        yield _adding(name, Pick(index), others)
    if records.scalable_fields:
        yield _adding_outlier(record, _HUGE, others, seed=1 if is_random else 0)
        yield from _among_shrunken_records(record, others)
        yield from _one_field_at_a_time(records, record, others)
    yield from _at_other_sizes(records, largest)
    if is_random:
        # Under an odd seed, other constants replace the random draws.
        yield _adding("one record", record, others, seed=1)
        yield from _replacements(records, first.after)
    yield Trial("", first.after, first.after, one_at_a_time=True)


def first_trial(records: Records) -> Trial:
    """Return the plainest trial: an ordinary record joins an ordinary batch. Any working loop can run it."""
    *others, record = _typical_records(records, _usual_size(records))
    return _adding("one record", record, tuple(others))


def trial_of_size(records: Records, size: int) -> Trial:
    """Return a trial in which an ordinary record brings the batch to `size`."""
    record, *others = reversed(_typical_records(records, size))
    return _adding("one record", record, tuple(others))


def amplified_trials(records: Records, fault: Trial) -> Iterator[Trial]:
    """Yield trials that may show a weak `fault` better, in which a record joins copies of one record.

    The copies' gradients all change in the same direction, so weak mixing adds up.
    """
    first = first_trial(records)
    culprit = next((pick for pick in fault.after if pick not in fault.before), first.after[0])
    extremes = [Pick(index) for index in islice(records.extremes, 2)]

    # The records to add, each with its name in a message.
    if culprit.scale == 1:
        additions = {culprit: "one record"}
        for extreme in extremes:
            additions[extreme] = records.extremes[extreme.index]
    else:
        larger = replace(culprit, scale=culprit.scale * _LARGE)
        additions = {culprit: _outlier_name(culprit.scale), larger: _outlier_name(larger.scale)}

    # A fault that was found in a small batch may show in no other.
    usual_count = len(first.before)
    counts = _without_repeats([usual_count, min(usual_count, len(fault.before))])
    originals = _without_repeats([*fault.before[:2], *extremes])
    for count, original in product(counts, originals):
        copies = (original,) * count
        for added, name in (additions | {original: "one more copy"}).items():
            trial = _adding(name, added, copies, seed=fault.seed)
            yield replace(trial, description=f"{trial.description} copies of a record")


def _at_each_place(records: Records, record: Pick, others: tuple[Pick, ...]) -> Iterator[Trial]:
    """Yield trials that add `record`, enlarged and as it is, at the first, the middle and the last place."""
    for place in _without_repeats([0, len(others) // 2, len(others)]):
        if records.scalable_fields:
            yield _adding_outlier(record, _LARGE, others, place=place)
        yield _adding("one record", record, others, place=place)


def _among_shrunken_records(record: Pick, others: tuple[Pick, ...]) -> Iterator[Trial]:
    """Yield trials that add an outlier to small records. Typical ones may all be above a threshold already."""
    for scale in _SHRINKAGES:
        shrunken = tuple(Pick(pick.index, scale) for pick in others)
        trial = _adding_outlier(record, _LARGE, shrunken)
        yield replace(trial, description=f"{trial.description} records times {scale:g}")


def _one_field_at_a_time(records: Records, record: Pick, others: tuple[Pick, ...]) -> Iterator[Trial]:
    """Yield trials that enlarge one field of `record`, since the loop may accept only some fields out of range."""
    # If there is only one field, another trial has multiplied it by `_HUGE` already.
    scales = (_HUGE, -_HUGE) if len(records.scalable_fields) > 1 else (-_HUGE,)
    for field in islice(records.scalable_fields, _MOST_FIELDS):
        for scale in scales:
            name = f"an outlier (a record with its field {list(field)} times {scale:g})"
            yield _adding(name, Pick(record.index, scale, field), others)


def _at_other_sizes(records: Records, largest: int) -> Iterator[Trial]:
    for size in _other_sizes(records, largest):
        trial = trial_of_size(records, size)
        yield trial
        if size > USUAL_SIZE and records.scalable_fields:
            yield _adding_outlier(trial.after[0], _LARGE, trial.before)


def _other_sizes(records: Records, largest: int) -> list[int]:
    """Return sizes that training will meet, and those at which another axis could be mistaken for the batch's."""
    if records.max_piece_size:
        largest = min(largest, records.max_piece_size)
    # About three standard deviations above the mean size of a Poisson draw.
    large_draw = records.batch_size + math.ceil(3 * math.sqrt(records.batch_size))
    longest_axis = min(largest, max(large_draw, 32))
    axis_sizes = [size for size in records.axis_sizes() if 2 <= size <= longest_axis]
    sizes = {2, *axis_sizes[:_MOST_AXES], min(records.batch_size, largest), min(large_draw, largest)}
    sizes.discard(_usual_size(records))
    return sorted(size for size in sizes if size >= 2)


def _replacements(records: Records, batch: tuple[Pick, ...]) -> Iterator[Trial]:
    """Yield trials that keep every shape, so that each record gets the same real random draws in both batches."""
    for seed in range(_SEEDS):
        # The last record is the one replaced, since the number of draws that it takes may depend on its values.
        # The batch is rotated so that each record has its turn there.
        shift = seed % len(batch)
        *others, last = batch[shift:] + batch[:shift]
        # Two of every three replacements are outliers.
        if records.scalable_fields and seed % 3 != 0:
            name = _outlier_name(_LARGE)
            replacement = Pick(last.index, _LARGE)
        else:
            name = "another"
            replacement = Pick(records.other_of_same_shape(last.index))
        description = f"Replacing the last record of a batch of {len(batch)} by {name}"
        yield Trial(description, (*others, last), (*others, replacement), seed, constant_draws=False)


def _adding(name: str, record: Pick, others: tuple[Pick, ...], place: int = 0, seed: int = 0) -> Trial:
    """Return the trial that inserts `record` into `others` at `place`. `name` is what a message calls the record."""
    description = f"Adding {name} at index {place} of a batch of {len(others)}"
    return Trial(description, before=others, after=(*others[:place], record, *others[place:]), seed=seed)


def _adding_outlier(record: Pick, scale: float, others: tuple[Pick, ...], place: int = 0, seed: int = 0) -> Trial:
    """Return the trial that inserts `record`, multiplied by `scale`, into `others` at `place`."""
    return _adding(_outlier_name(scale), Pick(record.index, scale), others, place, seed)


def _outlier_name(scale: float) -> str:
    return f"an outlier (a record times {scale:g})"


def _typical_records(records: Records, count: int) -> tuple[Pick, ...]:
    """Return `count` records. They repeat if the dataset has too few."""
    return tuple(Pick(index) for index in islice(cycle(records.indices), count))


def _usual_size(records: Records) -> int:
    """Return `USUAL_SIZE`, or less if the dataset or the loader's batches are smaller, but at least 2."""
    limits = [USUAL_SIZE, len(records.indices), max(records.batch_size, 4)]
    if records.max_piece_size:
        limits.append(records.max_piece_size)
    return max(min(limits), 2)


def _without_repeats(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
