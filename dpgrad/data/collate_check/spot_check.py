"""The check of one batch."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dpgrad.data.batch_parts import EVERY_PART, Finding, Findings, Path
from dpgrad.data.collate_check.columns import Columns, are_integers, in_a_corner, same
from dpgrad.data.collate_check.replays import Replays
from dpgrad.data.collate_check.trials import Trials


class SpotCheck:
    """The check of one batch."""

    def __init__(self, trials: Trials, real: Columns, name: str, random_parts: set[Path]) -> None:
        self._trials, self._real, self._name, self._random_parts = trials, real, name, random_parts
        self._unrepeatable = Finding(f"{name} gives other results when it is called again, so it cannot be checked")
        #: The parts that came out the same when the batch was collated once more.
        self._repeated: set[Path] = set()

    def findings(self, spots: list[int]) -> Findings:
        """Return what is wrong with the batch, judging by the records at `spots`."""
        real = self._real
        findings: Findings = {}
        left_out = len(self._trials.records) - real.size
        unmatched: dict[Path, int] = {}
        for place in spots if real.size else ():
            alone = self._trials.alone(place)
            if alone is None or not alone.size or (real.rows and not alone.rows):
                left_out -= 1
                if left_out < 0:
                    return {
                        EVERY_PART: Finding(f"{self._name} fails on a record alone, or fills its place with another")
                    }
                continue
            rows, suspects = self._locate(place, alone)
            for path in suspects:
                if self._trials.draws_randomly:
                    unmatched.setdefault(path, place)
                elif path not in findings or not findings[path].certain:
                    finding = self._judge(path, place, rows, alone)
                    findings |= {} if finding is None else {path: finding}
        if self._trials.draws_randomly:
            return Replays(self._trials, real, self._name, self._random_parts).findings(unmatched)
        return findings

    def _locate(self, place: int, alone: Columns) -> tuple[list[int], list[Path]]:
        """Return the rows that are likeliest to be a record's, and the parts that differ there from `alone`."""
        real = self._real
        suspects = [path for path in real.joined if not real.contains(path, alone)]
        suspects += [path for path in real.fixed if not real.is_constant(path, alone)]

        def differing(row: int) -> Iterator[Path]:
            return (path for path in self._cheapest_first if not real.holds(path, row, alone))

        own = min(place, real.size - 1)
        at_own = list(differing(own))
        if not at_own or self._trials.draws_randomly:
            return [own], suspects + at_own
        # The function may have sorted the records, or left some out.
        others = [row for row in self._likely_rows(alone) if row != own]
        for row in others:
            if next(differing(row), None) is None:
                return [row], suspects
        misses = {row: list(differing(row)) for row in range(real.size)}
        fewest = min(map(self._distance, misses.values()))
        if self._distance(at_own) == fewest and len(at_own) < len(real.rows):
            return [own, *(row for row in misses if misses[row] == at_own and row != own)], suspects + at_own
        best = [row for row in misses if self._distance(misses[row]) == fewest]
        return best, suspects + misses[best[0]]

    def _distance(self, missed: list[Path]) -> tuple[int, int]:
        """Return how unlike a record a row is, as a key to sort by. Integers count last, as they match by chance."""
        integers = sum(are_integers(self._real.rows[path]) for path in missed)
        return len(missed) - integers, integers

    @cached_property
    def _cheapest_first(self) -> list[Path]:
        return sorted(self._real.rows, key=lambda path: getattr(self._real.rows[path], "size", np.inf))

    def _likely_rows(self, alone: Columns) -> Iterable[int]:
        """Return the rows whose integers, such as labels and lengths, are those of the record in `alone`."""
        likely = np.ones(self._real.size, bool)
        for path, rows in self._real.rows.items():
            if are_integers(rows) and are_integers(alone.rows.get(path)) and path not in self._real.offsets:
                likely &= rows == alone.rows[path][0]
        return np.flatnonzero(likely).tolist()

    def _judge(self, path: Path, place: int, rows: list[int], alone: Columns) -> Finding | None:
        """Say why the record at `place` has other values in the part at `path` than it has alone."""
        real, trials = self._real, self._trials
        if path in real.rows and self._is_only_padded(path, place, rows, alone):
            return None
        if path not in self._repeated and not trials.repeats(real, path, times=1):
            return self._unrepeatable
        self._repeated.add(path)
        if path in real.joined:
            return self._mixes(path, alone)
        if path in real.fixed:
            beside_itself = trials.beside(place, place)
            if beside_itself is None or same(real.fixed[path], beside_itself.fixed.get(path)):
                return Finding(f"{self._name} returns a value that depends on the size of the batch")
            is_a_size = np.shape(real.fixed[path]) != np.shape(beside_itself.fixed.get(path, ()))
            if is_a_size:
                return Finding(f"{self._name} returns a value that depends on the padding")
            return self._mixes(path, beside_itself)
        # With the same size and padding, only the other records' values can make a difference.
        for other in dict.fromkeys([place, *trials.widest, *trials.narrowest]):
            trial = trials.beside(place, other)
            # A part may depend on another's padding, as a length relative to the longest does.
            if trial is None or path not in trial.rows or trial.padding() != real.padding():
                continue
            if trial.row_shape(path) == real.row_shape(path):
                own_rows = _odd_ones(trial.rows[path], has_copies=other != place)
                if not any(same(real.rows[path][row], own) for row in rows for own in own_rows):
                    return self._mixes(path, trial)
                break
        return Finding(
            f"{self._name} gives a record values that depend on its place, or on the batch's size or padding"
        )

    def _mixes(self, path: Path, trial: Columns) -> Finding:
        """Return the finding for a part that differs between the batch and a `trial` with other records."""
        if not (self._trials.repeats(trial, path) and self._trials.repeats(self._real, path)):
            return self._unrepeatable
        return Finding(f"{self._name} makes one record's values depend on the other records of its batch", True)

    def _is_only_padded(self, path: Path, place: int, rows: list[int], alone: Columns) -> bool:
        """Return whether the record's row only has padding added, though not of one value, as with position ids."""
        real, own = self._real, alone.rows.get(path)
        if own is None or real.row_shape(path) == alone.row_shape(path):
            return False
        padded = [real.rows[path][row] for row in rows if _is_around(real.rows[path][row], own[0])]
        if not padded:
            return False
        for trial in self._trials.in_company(place):
            if trial.row_shape(path) == real.row_shape(path):
                return any(same(row, other) for row in padded for other in trial.rows[path])
        return False


def _odd_ones(rows: Any, has_copies: bool) -> Any:
    """Return the `rows` that may be one record's, among the equal rows of copies of another if it `has_copies`."""
    if not has_copies or len(rows) < 3:
        return rows
    common = rows[0] if same(rows[0], rows[1]) else rows[2]
    odd = [row for row in rows if not same(row, common)]
    return odd if len(odd) == 1 else rows


def _is_around(row: Any, own: Any) -> bool:
    """Return whether `row` holds the values of `own`, in a corner or with a gap between their start and end."""
    if in_a_corner(row, own):
        return True
    if not all(isinstance(each, np.ndarray) and each.ndim == 1 for each in (row, own)):
        return False
    remaining = iter(row.tolist())
    return all(value in remaining for value in own.tolist())
