"""Telling, over several batches, whether a number in a shared term depends on what was drawn.

Python computes such a number unseen. But neither a constant nor a schedule moves as a count does.
"""

from collections import deque
from itertools import pairwise

from dpgrad.tracing.tags import Batch

_WINDOW = 32
# Two values may be a switch, as for a penalty in every other step.
_LEAST_VALUES = 3
# Independent draws turn at two changes in three. A cyclic schedule does so only twice in a cycle.
_LEAST_SHARE_OF_TURNS = 0.4


class SizeTrend:
    """Whether a number changes whenever the size of the batch does."""

    def __init__(self) -> None:
        self._last: tuple[int, int] | None = None
        #: How often it has changed when the size did, less how often it has stayed.
        self._changes = 0

    def add(self, number: int, size: int) -> None:
        """Record the `number` for one more batch."""
        if self._last is not None and self._last[1] != size:
            self._changes += -1 if number == self._last[0] else 1
            self._changes = max(self._changes, -_WINDOW)  # A long calm must not hide what starts after it.
        self._last = number, size

    @property
    def follows_size(self) -> bool:
        """Whether it has mostly changed when the size did. A rare change, as at the end of an epoch, does not count."""
        return self._changes > 0


class UseTrend:
    """Whether one place in the loop gives a term to a batch more often if the batch is larger."""

    def __init__(self) -> None:
        self._trend = SizeTrend()
        #: The `moment` and the size of the latest batch.
        self._batch: tuple[int, int] | None = None
        self._uses = 0

    def add(self, batch: Batch) -> None:
        """Record one more use. A batch's uses are compared with the others' only once the next batch has come."""
        if self._batch != (batch.moment, batch.size):
            if self._batch is not None and self._batch[1]:
                self._trend.add(self._uses, size=self._batch[1])
            self._batch = batch.moment, batch.size
            self._uses = 0
        self._uses += 1

    @property
    def follows_size(self) -> bool:
        """Whether the number of uses has mostly changed when the size did."""
        return self._trend.follows_size


class Wavering:
    """Whether a number moves as any function of a count does: often up and down, and back to the very same values.

    A schedule seldom turns, and a learned or a random number does not come back.
    """

    def __init__(self) -> None:
        #: Its latest values. Each differs from the one before.
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self.wavers = False

    def add(self, number: float) -> None:
        """Record the `number` for one more batch."""
        number = float(f"{number:.12g}")  # Factors that cancel leave a rounding error.
        if self._values and number == self._values[-1]:
            return
        self._values.append(number)
        rises = [after > before for before, after in pairwise(self._values)]
        turns = sum(first != second for first, second in pairwise(rises))
        comes_back = _LEAST_VALUES <= len(set(self._values)) < len(self._values)
        self.wavers = comes_back and turns >= _LEAST_SHARE_OF_TURNS * (len(rises) - 1)
