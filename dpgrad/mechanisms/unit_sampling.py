"""Drawing privacy units that own several rows each, and choosing the rows that stand for each unit in a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpgrad.mechanisms.randomness import Randomness
from dpgrad.mechanisms.sampling import Epoch, Sampler

# About this many rows are chosen in one call into NumPy. Seeded runs depend on this value.
_ROWS_PER_CALL = 1 << 13


@dataclass(frozen=True, eq=False)
class DatasetUnits:
    """Which rows of a dataset each privacy unit owns. The units are numbered from 0."""

    name: str
    #: The unit of each row of the dataset, or -1 for a row that is never drawn.
    owners: NDArray[np.int64]
    #: The rows of unit 0, then those of unit 1, and so on.
    rows: NDArray[np.int64]
    #: For each unit: where its rows begin in `rows`, how many it owns, and how many of them a step takes.
    starts: NDArray[np.int64]
    owned: NDArray[np.int64]
    taken: NDArray[np.int64]

    @classmethod
    def of(cls, name: str, ids: NDArray[np.int64], pool: NDArray[np.int64], max_rows: int | None) -> "DatasetUnits":
        """Return the units of the rows in `pool`, given the `ids` of all rows. The order of `pool` does not matter."""
        rows = np.sort(pool)
        _, units, owned = np.unique(ids[rows], return_inverse=True, return_counts=True)
        owners = np.full(len(ids), -1, dtype=np.int64)
        owners[rows] = units
        rows_by_unit = rows[np.argsort(units, kind="stable")]
        taken = owned if max_rows is None else np.minimum(owned, max_rows)
        return cls(name, owners, rows_by_unit, starts=np.cumsum(owned) - owned, owned=owned, taken=taken)

    def __len__(self) -> int:
        return len(self.owned)

    @property
    def most_taken(self) -> int:
        """The most rows that one unit has in a step."""
        return int(self.taken.max())

    def choose_rows(self, draws: list[list[int]], randomness: Randomness) -> list[list[int]]:
        """Return the rows for each of `draws` of units. A unit's rows are adjacent, and the largest units are first."""
        units = np.fromiter(chain.from_iterable(draws), dtype=np.int64)
        units_per_draw = [len(draw) for draw in draws]
        draw_of_unit = np.repeat(np.arange(len(draws)), units_per_draw)
        # Units of one size are clipped together faster if they are adjacent.
        units = units[np.lexsort((-self.taken[units], draw_of_unit))]
        rows = self._rows_of(units, randomness).tolist()
        first_row_of_unit = np.concatenate([[0], np.cumsum(self.taken[units])])
        cuts = first_row_of_unit[np.cumsum([0, *units_per_draw])].tolist()
        return [rows[start:end] for start, end in pairwise(cuts)]

    def _rows_of(self, units: NDArray[np.int64], randomness: Randomness) -> NDArray[np.int64]:
        """Return the rows that stand for `units`, end to end.

        A unit that owns more rows than a step takes gets a uniformly random subset. Each has random numbers of its
        own, so the choice does not depend on the other units.
        """
        owned = self.owned[units]
        taken = self.taken[units]
        # Each row's place among its unit's rows. To begin with, every unit gets its first rows.
        places = np.arange(taken.sum()) - np.repeat(np.cumsum(taken) - taken, taken)
        must_choose = owned > taken
        if must_choose.any():
            max_rows = int(taken.max())
            places[np.repeat(must_choose, taken)] = _random_subsets(owned[must_choose], max_rows, randomness).ravel()
        return self.rows[np.repeat(self.starts[units], taken) + places]


def _random_subsets(sizes: NDArray[np.int64], count: int, randomness: Randomness) -> NDArray[np.int64]:
    """Return, for each of `sizes`, a row of `count` different numbers below it. Every such subset is equally likely.

    This is Floyd's algorithm. Its cost does not grow with the sizes, and one user may own a million rows.
    """
    # Each pick is from a range that is one longer than the one before. If it is taken, the range's last number is free.
    lasts = sizes[:, None] - count + np.arange(count)
    below_one = 1 - randomness.uniforms(lasts.size).reshape(lasts.shape)
    picks = (below_one * (lasts + 1)).astype(np.int64)
    for column in range(1, count):
        is_taken = (picks[:, :column] == picks[:, column, None]).any(axis=1)
        picks[:, column] = np.where(is_taken, lasts[:, column], picks[:, column])
    return np.sort(picks, axis=1)


class UnitSampler:
    """Has `inner` draw the numbers of units, and yields the rows that stand for them.

    It also serves as a torch batch sampler, and then draws from `randomness`.
    """

    def __init__(self, inner: Sampler, units: DatasetUnits, randomness: Randomness) -> None:
        self.inner = inner
        self.units = units
        self.randomness = randomness

    @property
    def sample_rate(self) -> float | None:
        """Each unit's independent chance of being in a draw, or None if the draws earn no amplification."""
        return self.inner.sample_rate

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[list[int]]:
        return self.epoch(self.randomness.spawn(), resume={}).draws

    def epoch(self, stream: Randomness, resume: Mapping[str, Any]) -> Epoch:
        # A source of its own, so that how many rows there are to choose never changes which units a seed draws.
        for_rows = stream.spawn()
        epoch = self.inner.epoch(stream, resume)
        return epoch._replace(draws=self._as_rows(epoch.draws, for_rows))

    def _as_rows(self, draws: Iterator[list[int]], randomness: Randomness) -> Iterator[list[int]]:
        # A call into NumPy costs more than a small draw, so several draws share one.
        rows_per_draw = self.units.taken.sum() / len(self)
        draws_per_call = max(int(_ROWS_PER_CALL / rows_per_draw), 1)
        while some_draws := list(islice(draws, draws_per_call)):
            yield from self.units.choose_rows(some_draws, randomness)
