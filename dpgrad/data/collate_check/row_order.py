"""Finding which of the given records each row of a collated batch is.

That does not matter while each row is clipped on its own. But the rows of a privacy unit are clipped together, and are
known only by their places, so a function that sorts its records or leaves some out must be followed.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from dpgrad.data.batch_parts import Findings, Path, is_array
from dpgrad.data.collate_check.columns import Columns, in_a_corner, same
from dpgrad.data.collate_check.trials import Trials

# A part is taken not to depend on chance if it stays the same with new random numbers this many times.
_FRESH_DRAWS = 4


class RowOrder:
    """The order of the `real` batch's rows. A part with one of the `findings` is no evidence of it.

    `random_parts` remembers, from batch to batch, the parts that depend on chance.
    """

    def __init__(self, trials: Trials, real: Columns, findings: Findings, random_parts: set[Path]) -> None:
        self._trials = trials
        self._real = real
        self._random_parts = random_parts
        trusted = [path for path in real.rows if path not in findings]
        #: The parts to go by, the cheapest to compare first. Lists have no `size`, and come last.
        self.paths = sorted(trusted, key=lambda path: getattr(real.rows[path], "size", np.inf))

    def places(self, thorough: bool, has_moved: bool) -> list[int] | None:
        """Return the place of each row's record, as `Checked.places` has it.

        The result is None if no row has moved, as far as can be seen. `has_moved` is whether some in an earlier batch
        have. Without that or `thorough`, this misses a function that rotates every batch.
        """
        size = len(self._trials.records)
        if self._real.size != size:
            return self._search(may_keep_order=False)
        if self._trials.draws_randomly:
            # A record gets other values alone, so a search may fail. It is made only if there is a reason.
            may_have_moved = has_moved or self._trials.moves_rows or self._sorts_a_part_without_chance()
            if not may_have_moved:
                return None
            places = self._search(may_keep_order=False)
            return None if not places and self._is_reproduced_in_order() else places
        if self._ignoring_rotation(self.paths):
            return self._search(may_keep_order=False)
        if not thorough and not has_moved:
            return None
        places = self._search(may_keep_order=True)
        return None if places == list(range(size)) else places

    def _ignoring_rotation(self, paths: list[Path]) -> list[Path]:
        """Return those `paths` whose rows do not follow if the first record is moved to the end. Sorted rows don't."""
        records = self._trials.records
        rotated = self._trials.columns([*records[1:], records[0]])
        if rotated is None:
            return paths
        return [path for path in paths if not same(rotated.rows.get(path), _rotated(self._real.rows[path]))]

    def _sorts_a_part_without_chance(self) -> bool:
        """Return whether a part that does not depend on chance, such as a padding mask, shows that rows are sorted.

        The replays miss a move among records that they keep together.
        """
        not_known_random = [path for path in self.paths if path not in self._random_parts]
        if not not_known_random:
            return False
        suspects = set(self._ignoring_rotation(not_known_random))
        for _ in range(_FRESH_DRAWS):
            if not suspects:
                return False
            fresh = self._trials.columns(self._trials.records, rewind=False)
            if fresh is None:
                return False
            changed = {path for path in suspects if not same(fresh.rows.get(path), self._real.rows[path])}
            self._random_parts.update(changed)
            suspects -= changed
        return bool(suspects)

    def _is_reproduced_in_order(self) -> bool:
        """Return whether each record gets its row when they are collated one after the other, so none has moved."""
        for place, record in enumerate(self._trials.records):
            # Each record goes on from the random state that the previous one left.
            single = self._trials.columns([record], rewind=place == 0)
            if single is None or not all(self._fits(path, place, single) for path in self._real.rows):
                return False
        return True

    def _search(self, may_keep_order: bool) -> list[int]:
        """Find each record's row by the values that it gets alone. The result is empty if that fails.

        With `may_keep_order`, other evidence says that no row has moved, and settles a choice between several rows.
        """
        batches_alone = self._kept_records_alone()
        if len(batches_alone) != self._real.size:
            return []
        places = [0] * self._real.size
        free_rows = set(range(self._real.size))
        row = 0
        # The longest go first, because a short record may look like the start of a long one with padding.
        for place in sorted(batches_alone, key=lambda place: -self._length(place, batches_alone[place])):
            # Its own place is the likeliest. If the rows are sorted by length, it is beside the previous record's row.
            likely_first = chain([place], _outwards_from(row, self._real.size))
            best_rows = self._best_free_rows(batches_alone[place], likely_first, free_rows)
            if not best_rows:  # Two records fit one row best, so one of them has been mistaken.
                return []
            row = best_rows[0]
            if not (may_keep_order and row == place) and not self._are_alike(best_rows):
                return []
            places[row] = place
            free_rows.remove(row)
        return places

    def _length(self, place: int, alone: Columns) -> int:
        """Return a number that grows with the length of the record at `place`, as it is given and as it is collated."""
        return sum(self._trials.extents[place]) + sum(map(math.prod, alone.padding().values()))

    def _kept_records_alone(self) -> dict[int, Columns]:
        """Return, by its place, the batch that each record gets alone, unless the function leaves it out."""
        batches = {place: self._trials.alone(place) for place in range(len(self._trials.records))}
        return {place: alone for place, alone in batches.items() if alone is not None and alone.size and alone.rows}

    def _best_free_rows(self, alone: Columns, likely_first: Iterator[int], free_rows: set[int]) -> list[int]:
        """Return the likeliest free row that is the record in `alone`, or else those that fit it in most parts.

        A part fits no row if it is random, or is padded in an unusual way, as position ids are.
        """
        tried: dict[int, None] = {}  # an ordered set
        for row in likely_first:
            if row in free_rows and all(self._fits(path, row, alone) for path in self.paths):
                return [row]
            tried[row] = None
        fitting_parts = [sum(self._fits(path, row, alone) for path in self.paths) for row in range(self._real.size)]
        most = max(fitting_parts)
        return [row for row in tried if row in free_rows and fitting_parts[row] == most]

    def _fits(self, path: Path, row: int, alone: Columns) -> bool:
        """Return whether `row` of the part at `path` is the record's, with nothing but padding around it."""
        real = self._real
        if not real.holds(path, row, alone):
            return False
        if path in real.offsets or path not in alone.rows or not is_array(real.rows[path]):
            return True
        # `holds` ignores the padding's value wherever it stands, so it takes [0, 5] for [5, 0].
        return in_a_corner(real.rows[path][row], alone.rows[path][0])

    def _are_alike(self, rows: list[int]) -> bool:
        """Return whether the `rows` are all equal, so that it makes no difference which record is which."""
        first, *others = rows
        parts = [self._real.rows[path] for path in self.paths]
        return all(same(part[row], part[first]) for row in others for part in parts)


def _outwards_from(start: int, size: int) -> Iterator[int]:
    """Yield each of range(size), in order of distance from `start`."""
    for distance in range(size):
        for row in dict.fromkeys((start + distance, start - distance)):
            if 0 <= row < size:
                yield row


def _rotated(rows: Any) -> Any:
    """Return an array or a list with its first row moved to the end."""
    return np.roll(rows, -1, axis=0) if isinstance(rows, np.ndarray) else [*rows[1:], rows[0]]
