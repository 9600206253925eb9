"""Which records go into each step."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpgrad.mechanisms.randomness import Randomness

if TYPE_CHECKING:
    pass

_BLOCK = 1 << 13


class PoissonSampler:
    """A batch sampler that takes each of `pool` independently with probability `sample_rate`, `steps` times."""

    def __init__(self, pool: range | NDArray[np.int64], sample_rate: float, steps: int, randomness: Randomness) -> None:
        self.pool, self.sample_rate, self.steps, self.randomness = pool, sample_rate, steps, randomness

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        return self.draws(self.randomness.spawn())

    def draws(self, stream: Randomness) -> Iterator[list[int]]:
        """Yield one epoch's draws from `stream`."""
        records = len(self.pool)
        block = max(int(_BLOCK / max(records * self.sample_rate, 1)), 1)
        # Several steps are drawn as one long pool, because a call into NumPy costs more than a small draw.
        for first in range(0, self.steps, block):
            steps = min(block, self.steps - first)
            places = stream.poisson_indices(records * steps, self.sample_rate)
            ends = np.searchsorted(places, records * np.arange(steps + 1)).tolist()
            chosen = (places % records if isinstance(self.pool, range) else self.pool[places % records]).tolist()
            yield from (chosen[start:end] for start, end in pairwise(ends))
