"""What every accountant shares: the history, and its saved form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from dpgrad.accountants.checks import check_count, check_delta, check_noise, check_rate
from dpgrad.accountants.history import MAX_ROWS, Row, check_history, coarsen, compact
from dpgrad.errors import InvalidArgumentError

_VERSION = 1


class Accountant(ABC):
    """Records steps of the Poisson-subsampled Gaussian mechanism, and bounds their privacy loss from above."""

    mechanism: ClassVar[str]

    def __init__(self) -> None:
        # Only grown in place. Any other change binds a new list, which is how a Budget notices it.
        self._rows: list[Row] = []
        self._steps = 0

    @property
    def history(self) -> list[Row]:
        """A copy of the (σ, q, steps) rows, oldest first."""
        return list(self._rows)

    @history.setter
    def history(self, rows: Iterable[Row]) -> None:
        self._rows = check_history(rows)
        self._steps = sum(row[2] for row in self._rows)

    @property
    def steps(self) -> int:
        """The number of steps recorded."""
        return self._steps

    def step(self, *, noise_multiplier: float, sample_rate: float, steps: int = 1) -> None:
        """Record `steps` steps, in amortised constant time."""
        sigma, rate, steps = check_noise(noise_multiplier), check_rate(sample_rate), check_count("steps", steps)
        if self._rows and self._rows[-1][:2] == (sigma, rate):
            self._rows[-1] = (sigma, rate, self._rows[-1][2] + steps)
        elif steps:
            if len(self._rows) >= MAX_ROWS:
                self._rows = compact(self._rows)
            self._rows.append((sigma, rate, steps))
        self._steps += steps

    def get_epsilon(self, delta: float) -> float:
        """Return an ε such that the history is (ε, δ)-DP: 0 before any step, infinity after one without noise."""
        return self._epsilon_of(self._rows, check_delta(delta))

    def state_dict(self) -> dict[str, Any]:
        """Return the history in plain types, for JSON or `torch.load(weights_only=True)`."""
        return {"version": _VERSION, "mechanism": self.mechanism, "history": [list(row) for row in self._rows]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the history by that of any dpgrad or Opacus accountant's state. A bad state changes nothing."""
        if not isinstance(state_dict, Mapping) or not {"history", "mechanism"} <= state_dict.keys():
            raise InvalidArgumentError(
                "This is not an accountant's state, which has the keys 'history' and 'mechanism'. "
                "Pass the result of state_dict() of a dpgrad or Opacus accountant."
            )
        check_version("accountant state", state_dict.get("version", _VERSION), _VERSION)  # Opacus writes none
        if state_dict["mechanism"] not in ("pld", "prv", "rdp", "gdp"):
            raise InvalidArgumentError(
                f"The state is of the unknown mechanism {state_dict['mechanism']!r:.60}, so its history may mean "
                "something else. Pass the state of a 'pld', 'prv', 'rdp' or 'gdp' accountant."
            )
        self.history = state_dict["history"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(steps={self._steps})"

    def _epsilon_of(self, rows: Iterable[Row], delta: float) -> float:
        """Return the ε that `get_epsilon` would give if `rows` were the history."""
        rows = coarsen(rows)
        if not rows:
            return 0.0
        return math.inf if rows[0][0] == 0 else self._bound(rows, delta)

    @abstractmethod
    def _bound(self, rows: list[Row], delta: float) -> float:
        """Bound ε for at least one kind of step, all with σ > 0 and q > 0."""


def check_version(what: str, found: Any, newest: int) -> None:
    if check_count(f"The version of the {what}", found, least=1) > newest:
        raise InvalidArgumentError(
            f"The {what} has format version {found}, and this dpgrad reads up to {newest}. Upgrade dpgrad."
        )
