"""Checking a collate function that draws random numbers, which gives a record other values alone than in its batch.

The batch is collated again from the same random state, with some records kept and the others replaced. Each record
is kept in one replay, and its row must come out there as it was.
"""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.containers import SCALARS, children, replaced
from dpgrad.data.batch_parts import Finding, Findings, Path, is_array, is_nested
from dpgrad.data.collate_check.columns import Columns, in_a_corner, same
from dpgrad.data.collate_check.trials import Trials

# In a batch up to this size, a half is too likely to hold both records of each mixed pair.
_KEPT_SINGLY = 8
_FRESH_DRAWS = 16


class Replays:
    """The replays of one batch. `random_parts` remembers, from batch to batch, the parts that depend on chance."""

    def __init__(self, trials: Trials, real: Columns, name: str, random_parts: set[Path]) -> None:
        self._trials, self._real, self._name, self._random_parts = trials, real, name, random_parts
        self._groups = _groups(len(trials.records))
        self._replays: list[Columns] = []

    def findings(self, unmatched: dict[Path, int]) -> Findings:
        """Return what is wrong. `unmatched` has the parts that were not a record's own, each with such a record."""
        findings = self._suspicions(unmatched)
        return {path: findings[path] for path in self._not_one_at_a_time(set(findings))}

    def _suspicions(self, unmatched: dict[Path, int]) -> Findings:
        unsure = Finding(f"{self._name} draws random numbers in a way that cannot be checked")
        mixes = Finding(f"{self._name} makes one record's values depend on the other records of its batch", True)
        # Real records are the better test. But those of another shape change the padding, and who gets which draws.
        is_ragged = len(set(self._trials.extents)) > 1
        changed, comparable = self._changed_parts(_shaped_like if is_ragged else lambda record, donor: donor)
        if changed is None:
            return dict.fromkeys(unmatched, unsure)
        findings = dict.fromkeys(changed, mixes if changed and comparable and self._is_certain(changed) else unsure)
        for path, place in unmatched.items():
            if path in self._real.joined:
                findings[path] = unsure
            elif path not in findings and not self._is_random(path, place):
                findings[path] = Finding(f"{self._name} gives a record values that depend on its place in the batch")
        return findings

    def _not_one_at_a_time(self, paths: set[Path]) -> set[Path]:
        """Return those `paths` that do not come out the same when the records are collated one after the other.

        This clears a loop over the records in which each draws as many random numbers as its values call for.
        """
        real, records = self._real, self._trials.records
        alike = paths - real.fixed.keys() if real.size == len(records) else set()
        for place, record in enumerate(records):
            single = self._trials.columns([record], rewind=place == 0) if alike else None
            if single is None:
                return paths
            alike = {
                path
                for path in alike
                if (real.contains(path, single) if path in real.joined else real.holds(path, place, single))
            }
        return paths - alike

    def _is_certain(self, changed: set[Path]) -> bool:
        """Return whether the kept records got the same draws in the replays, so that only mixing can change them."""
        trials = self._trials
        if not all(trials.repeats(batch, path) for batch in (self._real, *self._replays[:2]) for path in changed):
            return False
        trials.alone(0)
        after_first = trials.state()
        return all(
            trials.columns([_shaped_like(trials.records[0], donor)] * 2) and trials.drew_as_much(after_first)
            for donor in trials.records[1:]
        )

    def _changed_parts(self, substitute: Callable[[Any, Any], Any]) -> tuple[set[Path] | None, bool]:
        """Return the parts in which a kept record's row changed, and whether all replays drew and padded alike.

        The parts are None if the records could not be replaced.
        """
        real, records = self._real, self._trials.records
        replays, comparable = self._replays, True
        for kept in self._groups:
            donors = sorted(kept)
            batch = [
                record if place in kept else substitute(record, records[donors[place % len(donors)]])
                for place, record in enumerate(records)
            ]
            replay = self._trials.columns(batch)
            if replay is None or replay.size != real.size:
                return None, False
            comparable &= self._trials.drew_as_much()
            comparable &= all(replay.row_shape(path) == real.row_shape(path) for path in real.rows)
            replays.append(replay)
        changed = {path for path in real.fixed if not all(real.is_constant(path, replay) for replay in replays)}
        return changed | self._changed_rows(replays), comparable

    def _changed_rows(self, replays: list[Columns]) -> set[Path]:
        real, changed = self._real, set()
        differences = [
            {path: _differing(real.rows[path], each.rows.get(path)) for path in real.rows} for each in replays
        ]
        explained: Counter[int] = Counter()
        for row in range(real.size):
            misses = [[path for path, differs in each.items() if differs[row]] for each in differences]
            # If the function sorts or shuffles, the row's record was kept in another replay than its place says.
            best = min(range(len(replays)), key=lambda replay: (len(misses[replay]), row not in self._groups[replay]))
            changed.update(misses[best])
            explained[best] += sum(not each for each in misses) == 1
        has_repeats = any(count > len(self._groups[replay]) for replay, count in explained.items())
        return set(real.rows) if has_repeats else changed

    def _is_random(self, path: Path, place: int) -> bool:
        """Return whether chance can explain that the record at `place` has other values at `path` when it is alone."""
        if path in self._random_parts:
            return True
        alone = self._trials.alone(place)
        if alone is not None and self._is_elsewhere(path, alone):
            return True
        for _ in range(_FRESH_DRAWS):
            whole, single = self._trials.columns(self._trials.records, False), self._trials.alone(place, False)
            if whole is None or single is None or alone is None:
                return False
            same_alone = same(alone.rows.get(path), single.rows.get(path))
            if not (same_alone and same(self._real.whole(path), whole.whole(path))):
                self._random_parts.add(path)
                return True
        return False

    def _is_elsewhere(self, path: Path, alone: Columns) -> bool:
        """Return whether the record's values are in another row, as after sorting, or only padded in an unusual way."""
        real = self._real
        if path not in real.rows or path not in alone.rows:
            return False
        is_padded = real.row_shape(path) != alone.row_shape(path)
        own = alone.rows[path]
        # Two copies of a record that differ from each other were told apart by their places.
        return same(own[0], own[-1]) and any(
            real.holds(path, row, alone) or (is_padded and in_a_corner(real.rows[path][row], own[0]))
            for row in range(real.size)
        )


def _groups(size: int) -> list[set[int]]:
    """Split the places of a batch so that no usual way of pairing records keeps every pair within a group."""
    if size <= _KEPT_SINGLY:
        return [{place} for place in range(size)]
    partners_of_first = {1, size // 2, size - 1}
    rest = [place for place in range(1, size) if place not in partners_of_first]
    first = {0, *random.Random(size).sample(rest, size // 2 - 1)}
    return [first, set(range(size)) - first]


def _differing(rows: Any, others: Any) -> list[bool]:
    """Return, for each row, whether it differs between two batches."""
    if others is None:
        return [True] * len(rows)
    if isinstance(rows, np.ndarray) and isinstance(others, np.ndarray) and rows.shape == others.shape:
        equal = (rows == others) | ((rows != rows) & (others != others))
        return (~equal.all(axis=tuple(range(1, rows.ndim)))).tolist()
    return [not same(row, other, padded=True) for row, other in zip(rows, others, strict=True)]


def _shaped_like(record: Any, donor: Any) -> Any:
    """Return a record with the shapes of `record` and the values of `donor`, cut off or repeated."""
    if isinstance(record, str):
        # Other words would be another number of tokens. A single word may be a file's name.
        return " ".join(reversed(record.split(" "))) if " " in record else donor
    if record is donor:
        return record
    if is_array(record) and is_array(donor):
        return _refilled(record, donor)
    if isinstance(record, list) and isinstance(donor, list) and donor and SCALARS.issuperset(map(type, record)):
        return (donor * (len(record) // len(donor) + 1))[: len(record)]
    items, others = children(record), children(donor) or {}
    if items is None:
        return donor
    return replaced(record, {key: _shaped_like(item, others[key]) for key, item in items.items() if key in others})


def _refilled(array: Any, donor: Any) -> Any:
    if is_nested(array) or 0 in donor.shape or type(array) is not type(donor):
        return array
    if not isinstance(array, Tensor):
        return np.resize(donor, array.shape)
    if array.layout is not torch.strided:
        return array
    return donor.flatten().repeat(array.numel() // donor.numel() + 1)[: array.numel()].view(array.shape)
