"""Drawing privacy units that own several rows each, and choosing the rows that stand for each unit in a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpgrad.mechanisms.randomness import Randomness
from dpgrad.mechanisms.sampling import Epoch, Sampler


@dataclass(frozen=True, eq=False)
class Units:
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
    def of(cls, name: str, ids: NDArray[np.int64], pool: NDArray[np.int64], max_rows: int | None) -> "Units":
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

    def choose_rows(self, drawn: list[int], randomness: Randomness) -> list[int]:
        """Return the rows of a step on the units `drawn`. Each unit's are adjacent, and the largest units come first.

        A unit that owns more rows than a step takes gets a uniformly random subset. Each has random numbers of its
        own, so the choice does not depend on the other units.
        """
        units = np.array(drawn, dtype=np.int64)
        units = units[np.argsort(-self.taken[units], kind="stable")]
        owned = self.owned[units]
        taken = self.taken[units]
        # Each row's place among its unit's rows. To begin with, every unit gets its first rows.
        places = np.arange(taken.sum()) - np.repeat(np.cumsum(taken) - taken, taken)
        must_choose = owned > taken
        if must_choose.any():
            count = int(taken[0])  # That is `max_rows`.
            uniforms = iter(randomness.uniforms(count * int(must_choose.sum())).tolist())
            subsets = [_random_subset(size, list(islice(uniforms, count))) for size in owned[must_choose].tolist()]
            places[np.repeat(must_choose, taken)] = list(chain.from_iterable(subsets))
        rows: list[int] = self.rows[np.repeat(self.starts[units], taken) + places].tolist()
        return rows


def _random_subset(size: int, uniforms: list[float]) -> list[int]:
    """Return as many of range(size) as there are `uniforms`, which are on (0, 1]. Every subset is equally likely.

    This is Floyd's algorithm. Its cost does not grow with `size`, and one user may own a million rows.
    """
    chosen: set[int] = set()
    for last, uniform in enumerate(uniforms, size - len(uniforms)):
        pick = int((1 - uniform) * (last + 1))
        chosen.add(last if pick in chosen else pick)
    return sorted(chosen)


class UnitSampler:
    """Has `inner` draw the numbers of units, and yields the rows that stand for them.

    It also serves as a torch batch sampler, and then draws from `randomness`.
    """

    def __init__(self, inner: Sampler, units: Units, randomness: Randomness) -> None:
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
        return epoch._replace(draws=(self.units.choose_rows(drawn, for_rows) for drawn in epoch.draws))
