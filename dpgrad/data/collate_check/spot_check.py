"""Checking one batch, by comparing some records' rows in it with the rows that they get alone.

A difference does not yet prove that records are mixed. It can also come from padding, from the record's place, from the
size of the batch, or from state that cannot be put back. Further trials tell these apart.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpgrad.data.batch_parts import EVERY_PART, Finding, Findings, Path
from dpgrad.data.collate_check.columns import Columns, are_integers, in_a_corner, same
from dpgrad.data.collate_check.replays import Replays
from dpgrad.data.collate_check.trials import Trials


class _Match(NamedTuple):
    """Where a record is in the real batch."""

    #: The rows that are likeliest to be the record's.
    rows: list[int]
    #: The parts in which they differ from what the record gets alone.
    differing: list[Path]


class _Distance(NamedTuple):
    """How unlike a record a row is, as a key to sort by. Single integers count last, as they can match by chance."""

    other_parts: int
    integer_parts: int


class SpotCheck:
    """The check of the `real` batch. `name` is what a finding calls the function, and `Replays` uses `random_parts`."""

    def __init__(self, trials: Trials, real: Columns, name: str, random_parts: set[Path]) -> None:
        self._trials = trials
        self._real = real
        self._name = name
        self._random_parts = random_parts
        self._unrepeatable = Finding(f"{name} gives other results when it is called again, so it cannot be checked")
        #: The parts that came out the same when the batch was collated once more.
        self._repeated: set[Path] = set()

    def findings(self, spots: list[int]) -> Findings:
        """Return what is wrong with the batch, judging by the records at the places `spots`."""
        real = self._real
        trials = self._trials
        if real.size == 0:
            spots = []
        findings: Findings = {}
        # For a function that draws random numbers: each part that differs, with the first place at which it did.
        unmatched: dict[Path, int] = {}
        left_out = len(trials.records) - real.size
        failed_alone = 0
        for place in spots:
            alone = trials.alone(place)
            if alone is None or self._has_no_record(alone):
                # That is expected only of as many records as the real batch leaves out.
                failed_alone += 1
                if failed_alone > left_out:
                    reason = f"{self._name} fails on a record alone, or fills its place with another"
                    return {EVERY_PART: Finding(reason)}
                continue

            suspects = self._differing_parts_without_rows(alone)
            match = self._locate(place, alone)
            for path in suspects + match.differing:
                is_settled = path in findings and findings[path].certain
                if trials.draws_randomly:
                    unmatched.setdefault(path, place)
                elif not is_settled:
                    finding = self._judge(path, place, match.rows, alone)
                    if finding is not None:
                        findings[path] = finding

        if trials.draws_randomly:
            return Replays(trials, real, self._name, self._random_parts).findings(unmatched)
        return findings

    def _has_no_record(self, alone: Columns) -> bool:
        """Return whether the function left the record out when it was collated `alone`."""
        lost_all_rows = bool(self._real.rows) and not alone.rows
        return alone.size == 0 or lost_all_rows

    # --- Finding a record in the real batch ---

    def _differing_parts_without_rows(self, alone: Columns) -> list[Path]:
        """Return the joined parts that lack the entries of the record in `alone`, and the fixed parts that differ."""
        real = self._real
        joined = [path for path in real.joined if not real.contains(path, alone)]
        fixed = [path for path in real.fixed if not real.is_constant(path, alone)]
        return joined + fixed

    def _locate(self, place: int, alone: Columns) -> _Match:
        """Find the record at `place` in the real batch, given what it gets `alone`."""
        expected_row = min(place, self._real.size - 1)
        differing = list(self._differing_parts(expected_row, alone))
        if not differing or self._trials.draws_randomly:
            return _Match([expected_row], differing)
        # The function may have sorted the records, or left some out.
        for row in self._likely_rows(alone):
            if row != expected_row and self._is_row_of(row, alone):
                return _Match([row], [])
        return self._closest_rows(alone, expected_row, differing)

    def _closest_rows(self, alone: Columns, expected_row: int, differing: list[Path]) -> _Match:
        """Return the rows most like a record that matches none. In `expected_row`, the parts `differing` differ."""
        real = self._real
        differing_by_row = {row: list(self._differing_parts(row, alone)) for row in range(real.size)}
        distances = {row: self._distance(paths) for row, paths in differing_by_row.items()}
        smallest = min(distances.values())
        matches_in_some_part = len(differing) < len(real.rows)
        if self._distance(differing) == smallest and matches_in_some_part:
            as_close = [row for row, paths in differing_by_row.items() if paths == differing and row != expected_row]
            return _Match([expected_row, *as_close], differing)
        closest = [row for row, distance in distances.items() if distance == smallest]
        return _Match(closest, differing_by_row[closest[0]])

    def _differing_parts(self, row: int, alone: Columns) -> Iterator[Path]:
        """Yield the parts in which `row` of the real batch differs from the record in `alone`."""
        for path in self._parts_by_size:
            if not self._real.holds(path, row, alone):
                yield path

    def _is_row_of(self, row: int, alone: Columns) -> bool:
        return all(self._real.holds(path, row, alone) for path in self._parts_by_size)

    @cached_property
    def _parts_by_size(self) -> list[Path]:
        """The parts that have rows, the cheapest to compare first. Lists have no `size`, and come last."""
        rows = self._real.rows
        return sorted(rows, key=lambda path: getattr(rows[path], "size", np.inf))

    def _distance(self, differing: list[Path]) -> _Distance:
        integer_parts = [path for path in differing if are_integers(self._real.rows[path])]
        return _Distance(other_parts=len(differing) - len(integer_parts), integer_parts=len(integer_parts))

    def _likely_rows(self, alone: Columns) -> list[int]:
        """Return the rows whose integers, such as labels and lengths, are those of the record in `alone`."""
        real = self._real
        is_likely = np.ones(real.size, bool)
        for path, rows in real.rows.items():
            if are_integers(rows) and are_integers(alone.rows.get(path)) and path not in real.offsets:
                is_likely &= rows == alone.rows[path][0]
        return np.flatnonzero(is_likely).tolist()

    # --- Explaining a difference ---

    def _judge(self, path: Path, place: int, rows: list[int], alone: Columns) -> Finding | None:
        """Say why the record at `place` has other values in the part at `path` than it has `alone`.

        `rows` are the likeliest to be the record's. The result is None if the difference is only padding.
        """
        real = self._real
        if path in real.rows and self._is_only_padded(path, place, rows, alone):
            return None
        if path not in self._repeated and not self._trials.repeats(real, path, times=1):
            return self._unrepeatable
        self._repeated.add(path)
        if path in real.joined:
            return self._confirm_mixing(path, alone)
        if path in real.fixed:
            return self._judge_fixed_part(path, place)
        return self._judge_rows(path, place, rows)

    def _judge_fixed_part(self, path: Path, place: int) -> Finding:
        """Judge a part without rows, by a batch of the real size that has only copies of the record at `place`."""
        value = self._real.fixed[path]
        copies = self._trials.beside(place, place)
        if copies is None or same(value, copies.fixed.get(path)):
            return Finding(f"{self._name} returns a value that depends on the size of the batch")
        if np.shape(value) != np.shape(copies.fixed.get(path, ())):
            return Finding(f"{self._name} returns a value that depends on the padding")
        return self._confirm_mixing(path, copies)

    def _judge_rows(self, path: Path, place: int, rows: list[int]) -> Finding:
        """Judge a part with rows, by a batch that has the real size and padding but other records.

        If the record's row differs there too, only the other records' values can have made the difference.
        """
        real = self._real
        trials = self._trials
        companions = dict.fromkeys([place, *trials.widest, *trials.narrowest])
        for companion in companions:
            trial = trials.beside(place, companion)
            if trial is None or not self._is_padded_alike(trial, path):
                continue
            rows_in_trial = trial.rows[path]
            if companion != place:
                rows_in_trial = _odd_one_out(rows_in_trial)
            if not any(same(real.rows[path][row], in_trial) for row in rows for in_trial in rows_in_trial):
                return self._confirm_mixing(path, trial)
            break
        reason = f"{self._name} gives a record values that depend on its place, or on the batch's size or padding"
        return Finding(reason)

    def _is_padded_alike(self, trial: Columns, path: Path) -> bool:
        """Return whether `trial` has rows at `path`, and the padding of the real batch."""
        real = self._real
        # All parts are compared, as one may depend on another's padding: a length relative to the longest does.
        if path not in trial.rows or trial.padding() != real.padding():
            return False
        return trial.row_shape(path) == real.row_shape(path)

    def _confirm_mixing(self, path: Path, trial: Columns) -> Finding:
        """Return the finding for a part that differs between the real batch and a `trial` with other records.

        That proves mixing only if both batches come out the same whenever they are collated again.
        """
        if self._trials.repeats(trial, path) and self._trials.repeats(self._real, path):
            reason = f"{self._name} makes one record's values depend on the other records of its batch"
            return Finding(reason, certain=True)
        return self._unrepeatable

    def _is_only_padded(self, path: Path, place: int, rows: list[int], alone: Columns) -> bool:
        """Return whether the record's row only has padding added, though not of one value, as with position ids."""
        real = self._real
        rows_alone = alone.rows.get(path)
        if rows_alone is None or real.row_shape(path) == alone.row_shape(path):
            return False
        candidates = [real.rows[path][row] for row in rows]
        padded_rows = [candidate for candidate in candidates if _has_values_of(candidate, rows_alone[0])]
        if not padded_rows:
            return False
        # What was added is padding if it is the same beside other records.
        for trial in self._trials.in_company(place):
            if trial.row_shape(path) == real.row_shape(path):
                return any(same(padded, in_trial) for padded in padded_rows for in_trial in trial.rows[path])
        return False


def _odd_one_out(rows: Any) -> Any:
    """Return the `rows` that may be one record's, in a batch whose other records are all copies of a second one.

    That is the only row that differs from the rest, or all the rows if there is no such row.
    """
    if len(rows) < 3:
        return rows
    usual = rows[0] if same(rows[0], rows[1]) else rows[2]
    unusual = [row for row in rows if not same(row, usual)]
    return unusual if len(unusual) == 1 else rows


def _has_values_of(padded: Any, unpadded: Any) -> bool:
    """Return whether `padded` holds the values of `unpadded`: in one block or, for a vector, in order with gaps."""
    if in_a_corner(padded, unpadded):
        return True
    are_vectors = all(isinstance(row, np.ndarray) and row.ndim == 1 for row in (padded, unpadded))
    if not are_vectors:
        return False
    # `in` consumes the iterator up to the match, so each value is looked for after the previous one.
    remaining = iter(padded.tolist())
    return all(value in remaining for value in unpadded.tolist())
