"""What every accountant shares: the events that it has been charged, and their saved form.

The functions after the class are for the rest of this package. They are not methods, so that they stay out of the
public API.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from dpgrad.accountants.checks import check_count, check_delta
from dpgrad.accountants.events import Event, PoissonGaussian, require_poisson_gaussian
from dpgrad.accountants.history import MAX_ROWS, Row, check_history, coarsen, compact, total_steps
from dpgrad.accountants.migrations import Migration, upgrade
from dpgrad.errors import InvalidArgumentError

_VERSION = 1
_MIGRATIONS: dict[int, Migration] = {}
_MECHANISMS = ("pld", "prv", "rdp", "gdp")


class Accountant(ABC):
    """Keeps the events that training released, and bounds their total privacy loss from above."""

    #: The name under which `create_accountant` and saved states know this kind of accountant.
    mechanism: ClassVar[str]

    def __init__(self) -> None:
        # The row (σ, q, n) stands for n times the event PoissonGaussian(σ, q). Queries, files and pickles all take
        # rows, so a long schedule is never converted.
        # The list is only grown in place. Any other change binds a new list: see `stored_rows`.
        self._rows: list[Row] = []
        self._steps = 0

    @property
    def events(self) -> tuple[tuple[Event, int], ...]:
        """The (event, count) pairs so far, oldest first. Equal neighbours are merged."""
        return tuple((PoissonGaussian(sigma, rate), steps) for sigma, rate, steps in self.history)

    @property
    def history(self) -> list[Row]:
        """A copy of the events as (σ, q, steps) rows, oldest first. Assigning to it replaces them."""
        return list(self._rows)

    @history.setter
    def history(self, rows: Iterable[Row]) -> None:
        checked = check_history(rows)
        _replace_rows(self, checked, total_steps(checked))

    @property
    def steps(self) -> int:
        """The number of steps recorded."""
        return self._steps

    def supports(self, event: object) -> bool:
        """Return whether this accountant can bound the privacy loss of `event`."""
        return type(event) is PoissonGaussian

    def compose(self, event: Event, count: int = 1) -> None:
        """Record that `event` happened `count` more times.

        Args:
            event: What one step released.
            count: The number of such steps.

        Raises:
            DpgradError: If the event is not supported, or the count is not a whole number. Nothing is recorded.
        """
        require_support(self, event)
        require_poisson_gaussian(event, type(self).__name__)
        # Through `step`, so that a subclass that overrides it sees every step. Its override may not take `steps`.
        if type(count) is int and count == 1:
            self.step(noise_multiplier=event.sigma, sample_rate=event.q)
        else:
            self.step(noise_multiplier=event.sigma, sample_rate=event.q, steps=check_count("count", count))

    def step(self, *, noise_multiplier: float, sample_rate: float, steps: int = 1) -> None:
        """Record steps of the Poisson-subsampled Gaussian mechanism, in amortised constant time.

        Args:
            noise_multiplier: σ, the noise's standard deviation divided by the clipping norm.
            sample_rate: q, the probability that a record is in a draw.
            steps: The number of such steps.

        Raises:
            DpgradError: If an argument is out of range. Nothing is recorded.
        """
        event = PoissonGaussian(noise_multiplier, sample_rate)
        require_support(self, event)
        steps = check_count("steps", steps)
        if steps == 0:
            return
        try:
            self._append(event.sigma, event.q, steps)
            self._steps += steps
        except BaseException:
            # After Ctrl-C, the steps may be in the rows and not yet in the count.
            self._steps = total_steps(self._rows)
            raise

    def get_epsilon(self, delta: float) -> float:
        """Return an ε such that the history is (ε, δ)-DP: 0 before any step, infinity after one without noise.

        Args:
            delta: δ, above 0 and below 1. It should be well below 1 / dataset size.
        """
        return epsilon_of(self, self._rows, check_delta(delta))

    def state_dict(self) -> dict[str, Any]:
        """Return the history in plain types, for JSON or `torch.load(weights_only=True)`."""
        return {"version": _VERSION, "mechanism": self.mechanism, "history": [list(row) for row in self._rows]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the history by a saved one.

        Args:
            state_dict: The state of any dpgrad or Opacus accountant, of this kind or another.

        Raises:
            DpgradError: If the state is damaged, foreign or from a newer dpgrad. Nothing is changed.
        """
        self.history = current_state(state_dict)["history"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(steps={self._steps})"

    def _append(self, sigma: float, rate: float, steps: int) -> None:
        if self._rows:
            last_sigma, last_rate, last_steps = self._rows[-1]
            if last_sigma == sigma and last_rate == rate:
                self._rows[-1] = (sigma, rate, last_steps + steps)
                return
        if len(self._rows) >= MAX_ROWS:
            self._rows = compact(self._rows)
        self._rows.append((sigma, rate, steps))

    @abstractmethod
    def _bound(self, rows: list[Row], delta: float) -> float:
        """Bound ε for at least one row. Each has σ > 0 and q > 0. Subclasses implement this."""


def require_support(accountant: Accountant, event: object) -> None:
    """Refuse an event that `accountant` does not support."""
    if not accountant.supports(event):
        raise InvalidArgumentError(
            f"{type(accountant).__name__} does not support the event {event!r:.80}, and does not approximate one kind "
            "of event by another. Pass a PoissonGaussian, or use an accountant that supports this event."
        )


def epsilon_of(accountant: Accountant, rows: Iterable[Row], delta: float) -> float:
    """Return the ε that `accountant` would give if `rows` were its history."""
    distinct = coarsen(rows)
    if not distinct:
        return 0.0
    least_sigma = distinct[0][0]
    if least_sigma == 0:
        return math.inf
    return accountant._bound(distinct, delta)


def stored_rows(accountant: Accountant) -> Sequence[Row]:
    """Return the accountant's own rows, without a copy. Do not change them.

    As long as this returns the same object, steps have only been added at the end. That is how a budget and a
    durable ledger notice, in constant time, that the history has been replaced.
    """
    return accountant._rows


def copy_history(source: Accountant, target: Accountant) -> None:
    """Give `target` the history of `source`. Assigning to `history` would check each row of a long schedule again."""
    _replace_rows(target, source.history, source.steps)


def current_state(state_dict: Any) -> dict[str, Any]:
    """Return a dpgrad or Opacus accountant's state in the newest format. Its rows are not checked."""
    if not isinstance(state_dict, Mapping) or not {"history", "mechanism"} <= state_dict.keys():
        raise InvalidArgumentError(
            "This is not an accountant's state, which has the keys 'history' and 'mechanism'. "
            "Pass the result of state_dict() of a dpgrad or Opacus accountant."
        )
    # Opacus writes no version. Its states have the form of version 1.
    state = upgrade("accountant state", state_dict, newest=_VERSION, steps=_MIGRATIONS, unnumbered=1)
    if state["mechanism"] not in _MECHANISMS:
        raise InvalidArgumentError(
            f"The state is of the unknown mechanism {state['mechanism']!r:.60}, so its history may mean "
            "something else. Pass the state of a 'pld', 'prv', 'rdp' or 'gdp' accountant."
        )
    return state


def _replace_rows(accountant: Accountant, rows: list[Row], steps: int) -> None:
    # One call sets both, so Ctrl-C cannot come between them.
    vars(accountant).update(_rows=rows, _steps=steps)
