"""Checking a collate function that draws random numbers, which gives a record other values alone than in its batch.

A *replay* collates the batch again from the same random state, with one group of the records kept and the others
replaced. The replacements take their values from kept records, their *donors*. Each record is kept in one replay, and
its row must come out there as it was.
"""

import random
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.containers import SCALARS, children, replaced
from dpgrad.data.batch_parts import Finding, Findings, Path, is_array, is_nested
from dpgrad.data.collate_check.columns import Columns, in_a_corner, same
from dpgrad.data.collate_check.trials import Trials

# Up to this size of batch, each record gets a replay of its own. A half would too often hold both records of each pair
# that the function mixes.
_KEPT_SINGLY = 8
# How often new random numbers are tried, to see whether a part depends on them.
_FRESH_DRAWS = 16


class _Replayed(NamedTuple):
    """The results of the replays."""

    #: One batch for each group of kept records.
    batches: list[Columns]
    #: Whether each drew as many random numbers as the real batch, and was padded to the same shapes.
    comparable: bool


class Replays:
    """The replays of one batch. `random_parts` remembers, from batch to batch, the parts that depend on chance."""

    def __init__(self, trials: Trials, real: Columns, name: str, random_parts: set[Path]) -> None:
        self._trials = trials
        self._real = real
        self._name = name
        self._random_parts = random_parts
        self._groups = groups_of(len(trials.records))

    def findings(self, unmatched: dict[Path, int]) -> Findings:
        """Return what is wrong with the batch.

        `unmatched` has the parts in which a record's row differed from its row alone, each with that record's place.
        """
        suspicions = self._suspicions(unmatched)
        if self._trials.moves_rows:  # Unless it only seemed so, because the replays got other random numbers.
            self._trials.moves_rows = bool(self._not_reproduced_one_at_a_time(set(self._real.rows)))
        remaining = self._not_reproduced_one_at_a_time(set(suspicions))
        return {path: suspicions[path] for path in remaining}

    def _suspicions(self, unmatched: dict[Path, int]) -> Findings:
        """Return a finding for each part that changes in a replay, or is unmatched for another reason than chance."""
        unsure = Finding(f"{self._name} draws random numbers in a way that cannot be checked")
        replayed = self._replay_each_group()
        if replayed is None:
            return dict.fromkeys(unmatched, unsure)

        changed = self._changed_parts(replayed.batches)
        if changed and replayed.comparable and self._only_mixing_explains(changed, replayed.batches):
            reason = f"{self._name} makes one record's values depend on the other records of its batch"
            findings = dict.fromkeys(changed, Finding(reason, certain=True))
        else:
            findings = dict.fromkeys(changed, unsure)

        for path, place in unmatched.items():
            if path in self._real.joined:
                findings[path] = unsure
            elif path not in findings and not self._chance_explains(path, place):
                findings[path] = Finding(f"{self._name} gives a record values that depend on its place in the batch")
        return findings

    def _replay_each_group(self) -> _Replayed | None:
        """Make the replays. Return None if the function fails on one, or returns another number of records."""
        real = self._real
        trials = self._trials
        # Real records are the better replacements. But those of another shape would change the padding, and which
        # record gets which random numbers.
        keep_shapes = len(set(trials.extents)) > 1
        batches = []
        comparable = True
        for kept in self._groups:
            replay = trials.columns(with_others_replaced(trials.records, kept, keep_shapes))
            if replay is None or replay.size != real.size:
                return None
            if not trials.drew_as_much():
                comparable = False
            if any(replay.row_shape(path) != real.row_shape(path) for path in real.rows):
                comparable = False
            batches.append(replay)
        return _Replayed(batches, comparable)

    def _changed_parts(self, replays: list[Columns]) -> set[Path]:
        """Return the parts without rows that differ in a replay, and those in which a kept record's row does."""
        real = self._real
        changed_fixed = set()
        for path in real.fixed:
            if not all(real.is_constant(path, replay) for replay in replays):
                changed_fixed.add(path)
        return changed_fixed | self._parts_with_changed_rows(replays)

    def _parts_with_changed_rows(self, replays: list[Columns]) -> set[Path]:
        """Return the parts in which a row of the real batch differs from the replay that kept its record."""
        real = self._real
        # For each replay and each part, whether each row differs.
        differences = []
        for replay in replays:
            differences.append({path: _differing_rows(real.rows[path], replay.rows.get(path)) for path in real.rows})

        changed = set()
        # For each replay, how many rows come out the same there and in no other.
        sole_matches: Counter[int] = Counter()
        for row in range(real.size):
            differing_by_replay = []
            for by_part in differences:
                differing_by_replay.append([path for path, differs in by_part.items() if differs[row]])
            closest = self._closest_replay(row, differing_by_replay)
            changed.update(differing_by_replay[closest])
            self._trials.moves_rows |= row not in self._groups[closest]
            if differing_by_replay.count([]) == 1:
                sole_matches[closest] += 1

        # If a replay reproduces more rows than it kept records, the function puts a record in several rows.
        repeats_records = any(count > len(self._groups[index]) for index, count in sole_matches.items())
        return set(real.rows) if repeats_records else changed

    def _closest_replay(self, row: int, differing_by_replay: list[list[Path]]) -> int:
        """Return the index of the replay that most likely kept the record in `row`.

        If the function sorts or shuffles, that need not be the one that kept this place. So it is the replay in which
        the fewest parts differ, and the place only breaks a tie.
        """

        def distance(index: int) -> tuple[int, bool]:
            was_replaced = row not in self._groups[index]
            return len(differing_by_replay[index]), was_replaced

        return min(range(len(differing_by_replay)), key=distance)

    def _only_mixing_explains(self, changed: set[Path], replays: list[Columns]) -> bool:
        """Return whether the kept records got the same random numbers in the replays as in the real batch."""
        trials = self._trials
        for batch in (self._real, *replays[:2]):
            if not all(trials.repeats(batch, path) for path in changed):
                return False
        # How many numbers a record draws must not depend on its values, or a replacement would shift the later ones.
        trials.alone(0)
        after_first_record = trials.state()
        for donor in trials.records[1:]:
            replacement = _shaped_like(trials.records[0], donor)
            trial = trials.columns([replacement, replacement])
            if trial is None or not trials.drew_as_much(after_first_record):
                return False
        return True

    def _chance_explains(self, path: Path, place: int) -> bool:
        """Return whether chance can explain that the record at `place` has other values at `path` when it is alone."""
        trials = self._trials
        if path in self._random_parts:
            return True
        alone = trials.alone(place)
        if alone is not None and self._is_elsewhere(path, alone):
            return True
        for _ in range(_FRESH_DRAWS):
            fresh_batch = trials.columns(trials.records, rewind=False)
            fresh_alone = trials.alone(place, rewind=False)
            if fresh_batch is None or fresh_alone is None or alone is None:
                return False
            is_same_alone = same(alone.rows.get(path), fresh_alone.rows.get(path))
            if not is_same_alone or not same(self._real.whole(path), fresh_batch.whole(path)):
                self._random_parts.add(path)
                return True
        return False

    def _is_elsewhere(self, path: Path, alone: Columns) -> bool:
        """Return whether the record's values are in another row, as after sorting, or only padded in an unusual way."""
        real = self._real
        if path not in real.rows or path not in alone.rows:
            return False
        is_padded = real.row_shape(path) != alone.row_shape(path)
        copies = alone.rows[path]
        # If two copies of a record differ from each other, their values depend on their places.
        if not same(copies[0], copies[-1]):
            return False
        for row in range(real.size):
            if real.holds(path, row, alone):
                return True
            if is_padded and in_a_corner(real.rows[path][row], copies[0]):
                return True
        return False

    def _not_reproduced_one_at_a_time(self, paths: set[Path]) -> set[Path]:
        """Return those `paths` that do not come out the same when the records are collated one after the other.

        This clears a function that loops over the records, and draws for each as many numbers as its values call for.
        """
        real = self._real
        records = self._trials.records
        if real.size != len(records):
            return paths
        reproduced = paths - real.fixed.keys()
        for place, record in enumerate(records):
            if not reproduced:
                return paths
            # Each record goes on from the random state that the previous one left.
            single = self._trials.columns([record], rewind=place == 0)
            if single is None:
                return paths
            reproduced = {path for path in reproduced if self._is_in_real_batch(path, place, single)}
        return paths - reproduced

    def _is_in_real_batch(self, path: Path, place: int, single: Columns) -> bool:
        """Return whether the real batch has, for the record at `place`, the values that `single` has at `path`."""
        if path in self._real.joined:
            return self._real.contains(path, single)
        return self._real.holds(path, place, single)


def groups_of(size: int) -> list[set[int]]:
    """Split the places of a batch so that no usual way of pairing records keeps every pair within a group."""
    if size <= _KEPT_SINGLY:
        return [{place} for place in range(size)]
    # The first record's partner, if the batch is rolled by one either way, split in halves or reversed.
    partners_of_first = {1, size // 2, size - 1}
    candidates = [place for place in range(1, size) if place not in partners_of_first]
    first_half = {0, *random.Random(size).sample(candidates, size // 2 - 1)}
    second_half = set(range(size)) - first_half
    return [first_half, second_half]


def _differing_rows(rows: Any, other_rows: Any) -> list[bool]:
    """Return, for each row of a part, whether it differs between two batches."""
    if other_rows is None:
        return [True] * len(rows)
    if isinstance(rows, np.ndarray) and isinstance(other_rows, np.ndarray) and rows.shape == other_rows.shape:
        both_nan = (rows != rows) & (other_rows != other_rows)
        equal = (rows == other_rows) | both_nan
        is_row_equal = equal.all(axis=tuple(range(1, rows.ndim)))
        return (~is_row_equal).tolist()
    return [not same(row, other, padded=True) for row, other in zip(rows, other_rows, strict=True)]


def with_others_replaced(records: list[Any], kept: set[int], keep_shapes: bool) -> list[Any]:
    """Return the records of a replay. With `keep_shapes`, a replacement has the shapes of the record it replaces."""
    donors = [records[place] for place in sorted(kept)]
    batch = []
    for place, record in enumerate(records):
        donor = donors[place % len(donors)]
        if place in kept:
            batch.append(record)
        elif keep_shapes:
            batch.append(_shaped_like(record, donor))
        else:
            batch.append(donor)
    return batch


def _shaped_like(record: Any, donor: Any) -> Any:
    """Return a record with the shapes of `record` and the values of `donor`, cut off or repeated."""
    if isinstance(record, str):
        if " " not in record:
            return donor  # A single word may be a file's name, which has to stay valid.
        # Other words would give another number of tokens, so the record's own are put in another order.
        words = record.split(" ")
        return " ".join(reversed(words))
    if record is donor:
        return record
    if is_array(record) and is_array(donor):
        return _refilled(record, donor)
    if isinstance(record, list) and isinstance(donor, list) and donor and SCALARS.issuperset(map(type, record)):
        repeated = donor * (len(record) // len(donor) + 1)
        return repeated[: len(record)]

    items = children(record)
    donor_items = children(donor) or {}
    if items is None:
        return donor
    changes = {key: _shaped_like(item, donor_items[key]) for key, item in items.items() if key in donor_items}
    return replaced(record, changes)


def _refilled(array: Any, donor: Any) -> Any:
    """Return an array with the shape of `array` and the values of `donor`, or `array` itself if that cannot be made."""
    if is_nested(array) or 0 in donor.shape or type(array) is not type(donor):
        return array
    if not isinstance(array, Tensor):
        return np.resize(donor, array.shape)
    if array.layout is not torch.strided:
        return _refilled(array.to_dense(), donor.to_dense()).to_sparse(layout=array.layout)
    repeated = donor.flatten().repeat(array.numel() // donor.numel() + 1)
    return repeated[: array.numel()].view(array.shape)
