"""A hard limit on ε, checked before every step.

Asking the accountant takes far longer than a small step. So a budget asks about many steps ahead at once, and keeps
the answer as a *permit*, against which the next steps are checked with a few comparisons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpgrad.accountants.accountant import Accountant, epsilon_of, require_support, stored_rows
from dpgrad.accountants.checks import MAX_COUNT, check_delta, check_positive
from dpgrad.accountants.events import Event, PoissonGaussian, require_poisson_gaussian
from dpgrad.accountants.forecast import Forecast, total_cost
from dpgrad.accountants.history import MAX_KINDS, Row, coarsen
from dpgrad.errors import BudgetExceededError

_ROUGH_KINDS = (12, 32, 96)  # A schedule rounded to so few kinds is quicker to query, and gives a higher ε.
_GROWTH = 0.6  # ε grows about like the total cost to this power.


class Allowance(NamedTuple):
    """So many more steps are known to fit the budget, if each has at least this σ and at most this q."""

    steps: int
    sigma: float
    rate: float

    def admits(self, sigma: float, rate: float) -> bool:
        return sigma >= self.sigma and rate <= self.rate


UNLIMITED = Allowance(MAX_COUNT, 0.0, 1.0)


@dataclass
class _Permit:
    """Proof that steps with σ >= `sigma` and q <= `rate` fit the budget until the accountant has `until` steps."""

    #: The accountant's own list. The proof is void once the accountant has another.
    rows: Sequence[Row]
    #: How many of the accountant's steps are known to be within the proof.
    seen_steps: int
    until: int
    sigma: float
    rate: float

    def covers(self, accountant: Accountant, sigma: float, rate: float) -> bool:
        """Return whether the proof holds for the accountant's steps so far, and one more with this σ and q."""
        if stored_rows(accountant) is not self.rows or accountant.steps >= self.until:
            return False
        # Steps can be recorded without a check, so look at what was really added.
        unseen = accountant.steps - self.seen_steps
        for past_sigma, past_rate, steps in reversed(self.rows):
            if unseen <= 0:
                break
            if past_sigma < self.sigma or past_rate > self.rate:
                return False
            unseen -= steps
        self.seen_steps = accountant.steps
        return sigma >= self.sigma and rate <= self.rate


class Budget:
    """Refuses the first step that would take an accountant's ε at `delta` above `max_epsilon`.

    One query proves that many steps fit, so a whole run needs few. Estimates choose what to ask the accountant, but
    only its answers allow or refuse a step.

    Args:
        max_epsilon: The most ε that may be spent, above 0.
        delta: The δ at which ε is measured, above 0 and below 1.
    """

    def __init__(self, max_epsilon: float, delta: float) -> None:
        self._max_epsilon = check_positive("max_epsilon", max_epsilon)
        self._delta = check_delta(delta)
        self._permit: _Permit | None = None
        #: An estimate of the total cost (see forecast.py) at which ε reaches the budget.
        self._affordable = math.inf

    @property
    def max_epsilon(self) -> float:
        return self._max_epsilon

    @property
    def delta(self) -> float:
        return self._delta

    def check(self, accountant: Accountant, *, noise_multiplier: float, sample_rate: float) -> None:
        """Raise if one more step of the Poisson-subsampled Gaussian mechanism would exceed the budget.

        Args:
            accountant: Holds the steps so far. It is only read.
            noise_multiplier: The next step's σ.
            sample_rate: The next step's q.

        Raises:
            BudgetExceededError: If the step does not fit.
        """
        self.check_event(accountant, PoissonGaussian(noise_multiplier, sample_rate))

    def check_event(self, accountant: Accountant, event: Event) -> None:
        """Raise if one more `event` would exceed the budget.

        Args:
            accountant: Holds the steps so far. It is only read.
            event: What the next step would release.

        Raises:
            BudgetExceededError: If the step does not fit.
            DpgradError: If the accountant or the budget does not support the event.
        """
        require_support(accountant, event)
        require_poisson_gaussian(event, "Budget")
        sigma = event.sigma
        rate = event.q
        if self._permit and self._permit.covers(accountant, sigma, rate):
            return
        self._permit = self._new_permit(accountant, sigma, rate)
        if self._permit:
            return
        # No stretch of steps could be shown to fit, so ask about this one alone.
        with_step = coarsen([*stored_rows(accountant), (sigma, rate, 1)])
        epsilon = self._query(accountant, with_step)
        if not epsilon <= self._max_epsilon:  # This refuses NaN too.
            raise BudgetExceededError(
                f"Step {accountant.steps + 1} (σ = {sigma:g}, q = {rate:g}) would bring ε to {epsilon:.8g} at "
                f"δ = {self._delta:g}, above the budget of {self._max_epsilon:g}, so it was not taken. "
                "Stop training here, or raise the budget."
            )

    def __repr__(self) -> str:
        return f"Budget(max_epsilon={self._max_epsilon!r}, delta={self._delta!r})"

    def _new_permit(self, accountant: Accountant, sigma: float, rate: float) -> _Permit | None:
        """Look for a permit that covers this step and at least one more. Try shorter horizons after each failure."""
        if sigma == 0:
            return None
        rows = stored_rows(accountant)
        steps_so_far = accountant.steps
        forecast = Forecast.after(rows, steps_so_far, sigma, rate)
        spent = coarsen(rows)
        rough_histories = [coarsen(spent, limit) for limit in _ROUGH_KINDS if 2 * limit < len(spent)]

        longest_to_try = len(forecast.horizons) - 1
        failures = 0
        while True:
            index = min(self._longest_affordable(forecast, spent), longest_to_try)
            if index < 0:
                return None
            rough = self._roughest_usable(rough_histories, forecast, index)
            if rough is not None:
                index = min(index, self._longest_affordable(forecast, rough))
            ahead = forecast.row(index)
            least_sigma, most_rate, horizon = ahead
            # New kinds of step can push the accountant to a coarser rounding, so leave room for them.
            kinds_limit = MAX_KINDS - min(horizon, MAX_KINDS // 2)
            past = rows if rough is None else rough
            if self._query(accountant, coarsen([*past, ahead], kinds_limit)) <= self._max_epsilon:
                return _Permit(rows, steps_so_far, until=steps_so_far + horizon, sigma=least_sigma, rate=most_rate)
            if rough is not None:  # The rounding may have caused the failure.
                rough_histories = [history for history in rough_histories if len(history) > len(rough)]
            failures += 1
            longest_to_try = forecast.longest_below(horizon * 0.7**failures)

    def _longest_affordable(self, forecast: Forecast, spent: list[Row]) -> int:
        """Return the index of the longest horizon that leaves a tenth of what seems to remain after `spent`, or -1."""
        remaining = self._affordable - total_cost(spent)
        return forecast.longest_within(0.9 * remaining)

    def _roughest_usable(self, rough_histories: list[list[Row]], forecast: Forecast, index: int) -> list[Row] | None:
        """Return the first of `rough_histories` whose rounding gives up less than half of the horizon at `index`."""
        for history in rough_histories:
            longest = self._longest_affordable(forecast, history)
            if longest >= 0 and 2 * forecast.horizons[longest] > forecast.horizons[index]:
                return history
        return None

    def _query(self, accountant: Accountant, rows: list[Row]) -> float:
        """Return the accountant's ε for `rows`, and update the estimate of what is affordable."""
        epsilon = epsilon_of(accountant, rows, self._delta)
        if epsilon == 0:
            self._affordable = math.inf
        elif epsilon <= self._max_epsilon:  # A refusal may be due to one low σ, which says little about the rest.
            headroom = min(self._max_epsilon / epsilon, 1e6)
            self._affordable = total_cost(rows) * headroom ** (1 / _GROWTH)
        return epsilon


def allowance_of(budget: Budget, accountant: Accountant, event: Event) -> Allowance:
    """Return what the budget's earlier checks have proved about steps like `event`, without a new query."""
    permit = budget._permit
    if permit is None or not permit.covers(accountant, event.sigma, event.q):
        return Allowance(0, event.sigma, event.q)
    return Allowance(permit.until - accountant.steps, permit.sigma, permit.rate)
