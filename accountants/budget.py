"""A hard limit on ε, checked before every step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpgrad.accountants.accountant import Accountant, epsilon_of, require_support
from dpgrad.accountants.checks import MAX_COUNT, check_delta, check_positive
from dpgrad.accountants.events import Event, PoissonGaussian, require_poisson_gaussian
from dpgrad.accountants.history import MAX_KINDS, Row, coarsen
from dpgrad.errors import BudgetExceededError

_FIRST_HORIZON = 256
_ROUGH_KINDS = (12, 32, 96)  # a schedule rounded to so few kinds is cheaper to query, and pessimistic
_MAX_SWING = 0.25  # how far, in logarithms, a permit expects σ or q to move
_GROWTH = 0.6  # ε grows about like the total cost to this power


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
    """Proof that any steps with σ >= `sigma` and q <= `rate` are affordable until the accountant has `until`."""

    rows: list[Row]  # the accountant's own list, by identity
    seen_steps: int  # steps so far that are known to be within the proof
    until: int
    sigma: float
    rate: float

    def covers(self, accountant: Accountant, sigma: float, rate: float) -> bool:
        if accountant._rows is not self.rows or accountant.steps >= self.until:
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

    One query proves many steps affordable at once, so a whole run needs few. Estimates choose what to ask the
    accountant; only its answers allow or refuse a step.
    """

    def __init__(self, max_epsilon: float, delta: float) -> None:
        self._max_epsilon, self._delta = check_positive("max_epsilon", max_epsilon), check_delta(delta)
        self._permit: _Permit | None = None
        self._affordable = math.inf  # an estimate of the total cost at which ε reaches the budget

    @property
    def max_epsilon(self) -> float:
        return self._max_epsilon

    @property
    def delta(self) -> float:
        return self._delta

    def check(self, accountant: Accountant, *, noise_multiplier: float, sample_rate: float) -> None:
        """Raise `BudgetExceededError` if one more such step would exceed the budget. The accountant is only read."""
        self.check_event(accountant, PoissonGaussian(noise_multiplier, sample_rate))

    def check_event(self, accountant: Accountant, event: Event) -> None:
        """Raise `BudgetExceededError` if one more `event` would exceed the budget. The accountant is only read."""
        require_support(accountant, event)
        require_poisson_gaussian(event, "Budget")
        sigma, rate = event.sigma, event.q
        if self._permit and self._permit.covers(accountant, sigma, rate):
            return
        self._permit = self._new_permit(accountant, sigma, rate) if sigma else None
        if self._permit:
            return
        epsilon = self._query(accountant, coarsen([*accountant._rows, (sigma, rate, 1)]))
        if not epsilon <= self._max_epsilon:
            raise BudgetExceededError(
                f"Step {accountant.steps + 1} (σ = {sigma:g}, q = {rate:g}) would bring ε to {epsilon:.8g} at "
                f"δ = {self._delta:g}, above the budget of {self._max_epsilon:g}, so it was not taken. "
                "Stop training here, or raise the budget."
            )

    def _allowance(self, accountant: Accountant, sigma: float, rate: float) -> Allowance:
        """Return what earlier checks have proved about steps like this one, without a new query."""
        if self._permit is None or not self._permit.covers(accountant, sigma, rate):
            return Allowance(0, sigma, rate)
        return Allowance(self._permit.until - accountant.steps, self._permit.sigma, self._permit.rate)

    def __repr__(self) -> str:
        return f"Budget(max_epsilon={self._max_epsilon!r}, delta={self._delta!r})"

    def _new_permit(self, accountant: Accountant, sigma: float, rate: float) -> _Permit | None:
        """Look for a permit that covers this step and at least one more."""
        rows, now = accountant._rows, accountant.steps
        horizons = np.unique(np.geomspace(2, max(4 * now, _FIRST_HORIZON), 400).round())
        floors, ceilings = _outlook(rows, sigma, rate, horizons)
        costs = horizons * _step_cost(floors, ceilings)
        spent = coarsen(rows)
        tiers = [coarsen(spent, limit) for limit in _ROUGH_KINDS if 2 * limit < len(spent)]

        def longest(base: list[Row]) -> int:
            """Return the index of the longest horizon that leaves a tenth of what seems to remain, or -1."""
            return int(np.flatnonzero(costs <= 0.9 * (self._affordable - _cost(base))).max(initial=-1))

        most, failures = len(horizons) - 1, 0
        while (index := min(longest(spent), most)) >= 0:
            # Take the roughest history whose rounding gives up less than half of the horizon.
            rough = next((t for t in tiers if (i := longest(t)) >= 0 and 2 * horizons[i] > horizons[index]), None)
            index = index if rough is None else min(index, longest(rough))
            floor, ceiling, horizon = ahead = float(floors[index]), float(ceilings[index]), int(horizons[index])
            # New kinds can push the accountant to a coarser rounding, so leave room for them.
            room = MAX_KINDS - min(horizon, MAX_KINDS // 2)
            if self._query(accountant, coarsen([*(rough or rows), ahead], room)) <= self._max_epsilon:
                return _Permit(rows, now, now + horizon, floor, ceiling)
            if rough:  # the rounding may be to blame
                tiers = [tier for tier in tiers if len(tier) > len(rough)]
            failures += 1
            most = int(np.searchsorted(horizons, horizon * 0.7**failures)) - 1
        return None

    def _query(self, accountant: Accountant, rows: list[Row]) -> float:
        """Return the accountant's ε for `rows`, and learn from it what is affordable."""
        epsilon = epsilon_of(accountant, rows, self._delta)
        if epsilon == 0:
            self._affordable = math.inf
        elif epsilon <= self._max_epsilon:  # a refusal may be due to one low σ, which says little about the rest
            self._affordable = _cost(rows) * min(self._max_epsilon / epsilon, 1e6) ** (1 / _GROWTH)
        return epsilon


def _step_cost(sigmas: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return each step's Rényi divergence of order 2, a cheap measure of leakage that adds up."""
    with np.errstate(divide="ignore"):
        exponents = np.clip(sigmas, 1e-50, 1e50) ** -2.0
        return np.logaddexp(0, 2 * np.log(rates) + exponents + np.log(-np.expm1(-exponents)))


def _cost(rows: list[Row]) -> float:
    sigmas, rates, steps = np.array(rows, dtype=float).reshape(-1, 3).T
    return float(steps @ _step_cost(sigmas, rates))


def _outlook(rows: list[Row], sigma: float, rate: float, horizons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least σ and greatest q to expect within each horizon, from as many steps back.

    The worst of those steps may recur, and a trend for the worse may go on.
    """
    sigmas, rates, steps = np.array([(sigma, rate, 0), *reversed(rows)], dtype=float).T
    ages = np.cumsum(steps)
    back = np.minimum(np.searchsorted(ages, horizons), len(rows))
    reach = np.where(back > 3, 1.2 * horizons / np.clip(ages[back], 1, horizons), 0)  # one or two changes are no trend

    def swing(larger: np.ndarray | float, smaller: np.ndarray | float) -> np.ndarray:
        trend = np.log(np.maximum(larger, 1e-300)) - np.log(np.maximum(smaller, 1e-300))
        return np.exp(np.clip(reach * trend, 0, _MAX_SWING))

    # A history much shorter than the horizon says little about the schedule, and so early there is room to be wary.
    unknown = np.where(16 * ages[-1] < horizons, math.exp(_MAX_SWING), 1.0)
    floors = np.minimum(np.minimum.accumulate(sigmas)[back], sigma / np.maximum(swing(sigmas[back], sigma), unknown))
    ceilings = np.maximum(np.maximum.accumulate(rates)[back], rate * swing(rate, rates[back]))
    return floors, np.minimum(ceilings, 1)
