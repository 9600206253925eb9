"""Steps that a ledger's file counts before they are taken, so that most steps need no write."""

import math
import statistics
import time
from collections import deque
from dataclasses import replace
from itertools import pairwise

from dpgrad.accountants.budget import Allowance
from dpgrad.accountants.settings import Setting

_REMEMBERED_STEPS = 4096
_TIMED_STEPS = 32
_TRAINING_PER_WRITE = 400  # Train for at least this many times as long as a write takes, before the next one.
_SIMILAR_NOISE = 1.1  # Steps whose σ are within this factor may share a reservation.
_SCHEDULE_MARGIN = 0.95  # Under a schedule, reserve at this share of σ.


class Reservations:
    """Decides how many steps to reserve, and counts them off.

    A crash leaves the unused ones spent. So there are never more than half as many as the similar steps that this
    engine has really taken, and no more than it takes to make writing cheap.
    """

    def __init__(self) -> None:
        #: The reservations in the file. Each has one σ, the least that it covers.
        self.held: list[Setting] = []
        #: How many steps of each are still unused.
        self._left: list[int] = []
        self._taken: deque[Setting] = deque(maxlen=_REMEMBERED_STEPS)
        self._times: deque[float] = deque(maxlen=_TIMED_STEPS)

    def hold(self, reserved: list[Setting]) -> None:
        """Note that the file now counts `reserved`, and no other steps that have not been taken."""
        self.held, self._left = reserved, [setting.steps for setting in reserved]

    def use(self, step: Setting) -> bool:
        """Count `step` off a reservation that covers it, and return whether there was one."""
        for index, reserved in enumerate(self.held):
            if self._left[index] and _similar(reserved, step) and _sigma(step) >= _sigma(reserved):
                self._left[index] -= 1
                return True
        return False

    def note_taken(self, step: Setting) -> None:
        self._taken.append(step)
        self._times.append(time.perf_counter())

    def plan(self, step: Setting, write_seconds: float, allowance: Allowance) -> list[Setting]:
        """Return the steps to write down ahead, together with `step`. All of them fit in `allowance`."""
        room = allowance.steps - 1
        planned = []
        for kept in self._others_in_use(step):
            if kept.steps <= room // 2 and allowance.admits(_sigma(kept), kept.sample_rate[0]):
                planned.append(kept)
                room -= kept.steps
        sigmas = [_sigma(taken) for taken in self._taken if _similar(taken, step)]
        count = min(len(sigmas) // 2, self._enough_for(write_seconds), room)
        if count > 0:
            floor = _sigma(step)
            if any(sigma != floor for sigma in sigmas[-2 * count :]):
                floor = max(floor * _SCHEDULE_MARGIN, allowance.sigma)
            planned.append(replace(step, steps=count, noise_multiplier=(floor, floor)))
        return planned

    def _others_in_use(self, step: Setting) -> list[Setting]:
        """Return what is left of the reservations for steps that take turns with `step`, as two optimizers' do."""
        latest = [self._taken[-back] for back in range(1, min(len(self._taken), _TIMED_STEPS) + 1)]
        return [
            replace(reserved, steps=left)
            for reserved, left in zip(self.held, self._left, strict=True)
            if left and not _similar(reserved, step) and any(_similar(reserved, taken) for taken in latest)
        ]

    def _enough_for(self, write_seconds: float) -> int:
        """Return a number of steps beside which one write is cheap."""
        if len(self._times) < 2:
            return 0
        step_seconds = statistics.median(later - earlier for earlier, later in pairwise(self._times))
        steps = int(_TRAINING_PER_WRITE * write_seconds / max(step_seconds, 1e-9))
        # A power of two, so that the file says next to nothing about how long the steps took.
        return 2 ** math.ceil(math.log2(steps)) if steps else 0


def _sigma(setting: Setting) -> float:
    return setting.noise_multiplier[0]


def _similar(first: Setting, second: Setting) -> bool:
    ours, theirs = _sigma(first), _sigma(second)
    close = ours <= theirs * _SIMILAR_NOISE and theirs <= ours * _SIMILAR_NOISE
    return close and first.sample_rate == second.sample_rate and first.key == second.key
