"""The default accountant, which composes privacy loss distributions (PLD) numerically.

Each query starts from a bound in closed form, and refinement.py tightens it, once for removing a record and once for
adding one. The worse of the two is the answer.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dpgrad.accountants.accountant import Accountant
from dpgrad.accountants.checks import check_delta, check_epsilon, check_number
from dpgrad.accountants.gaussian import gaussian_delta, gaussian_epsilon
from dpgrad.accountants.history import Row, coarsen, unamplified_mu
from dpgrad.accountants.rdp import rdp_delta, rdp_epsilon
from dpgrad.accountants.refinement import MIN_DELTA, Bound, attack_epsilon, in_range, refine
from dpgrad.accountants.tradeoff import Curve
from dpgrad.errors import InvalidArgumentError

#: The δ up to which μ-GDP is claimed by default.
GDP_SLACK = 1e-10


class PLDAccountant(Accountant):
    """A tight upper bound on the privacy loss of adding or removing one record. It is never above the RDP bound."""

    mechanism = "pld"

    def get_delta(self, epsilon: float) -> float:
        """Return a δ such that the history is (ε, δ)-DP.

        Args:
            epsilon: ε, a finite number of 0 or more.
        """
        return _delta(coarsen(self.history), check_epsilon(epsilon))

    def get_epsilon_lower_bound(self, delta: float) -> float:
        """Return an ε that the true one is at least. This is no guarantee: it shows how tight `get_epsilon` is.

        Args:
            delta: δ, above 0 and below 1.
        """
        delta = check_delta(delta)
        history = self.history
        if any(sigma == 0 and rate > delta for sigma, rate, _ in history):
            return math.inf
        # Leaving steps out can only lower ε. So leave out those without noise, and for a closed form all with q < 1.
        rows = [(sigma, rate, steps) for sigma, rate, steps in coarsen(history, optimistic=True) if sigma]
        gaussian_rows = [(sigma, rate, steps) for sigma, rate, steps in rows if rate == 1]
        closed_form = gaussian_epsilon(unamplified_mu(gaussian_rows), delta, upper=False)
        if _is_gaussian(rows) or not in_range(rows, delta):
            return closed_form
        start = Bound.known(_simple_epsilon(rows, delta), delta, rows)
        upper = refine(rows, start, adding=False, keep_delta=True)
        if upper.epsilon == 0:
            return 0.0
        return max(closed_form, attack_epsilon(rows, upper))

    def get_tradeoff(self, false_positive_rates: ArrayLike) -> np.ndarray:
        """Return, for each false-positive rate, a false-negative rate that no membership attack can go below.

        Args:
            false_positive_rates: A number or an array of numbers from 0 to 1. The result has its shape.
        """
        try:
            rates = np.asarray(false_positive_rates, dtype=float)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"Pass numbers from 0 to 1, not {false_positive_rates!r:.60}.") from None
        flat_rates = rates.ravel().tolist()
        for rate in flat_rates:
            check_number("A false-positive rate", rate, "from 0 to 1", lambda x: 0 <= x <= 1)
        curve = privacy_curve(tuple(coarsen(self.history)), GDP_SLACK)
        true_positive_rates = [curve.true_positive_rate(rate) for rate in flat_rates]
        return 1 - np.reshape(true_positive_rates, rates.shape)

    def get_mu(self, slack: float = GDP_SLACK) -> float:
        """Return a μ for which the history is μ-GDP up to `slack`: at every ε, δ <= the Gaussian's δ + `slack`.

        Args:
            slack: Above 0 and below 1. Without any, subsampling would count for nothing, because with a tiny
                probability a record is in every draw.
        """
        return fitted_mu(coarsen(self.history), check_delta(slack, "slack"))

    def _bound(self, rows: list[Row], delta: float) -> float:
        epsilon = _simple_epsilon(rows, delta)
        if epsilon == 0 or _is_gaussian(rows) or not in_range(rows, delta):
            return epsilon
        start = Bound.known(epsilon, delta, rows)
        removing = refine(rows, start, adding=False, keep_delta=True)
        adding = refine(rows, start, adding=True, keep_delta=True, enough=removing.epsilon)
        return max(removing.epsilon, adding.epsilon)


def fitted_mu(rows: list[Row], slack: float) -> float:
    """Return what `get_mu` does, for `rows`."""
    if _is_gaussian(rows):
        return unamplified_mu(rows)
    return privacy_curve(tuple(rows), slack).fit_mu(slack)


@lru_cache(maxsize=4)
def privacy_curve(distinct: tuple[Row, ...], least_delta: float) -> Curve:
    """Return the whole privacy profile, down to `least_delta`."""
    rows = list(distinct)
    mu = unamplified_mu(rows)
    largest_epsilon = 0.0
    if rows and not _has_noiseless_step(rows):
        largest_epsilon = _simple_epsilon(rows, least_delta)
    if not 0 < largest_epsilon < math.inf:
        return Curve(np.zeros(1), np.array([_delta(rows, 0.0)]), mu)
    epsilons = _epsilon_grid(largest_epsilon)
    if _is_gaussian(rows) or not in_range(rows, least_delta):
        return Curve(epsilons, gaussian_delta(mu, epsilons), mu)
    return Curve(epsilons, _refined_deltas(rows, epsilons, least_delta), mu)


def _refined_deltas(rows: list[Row], epsilons: np.ndarray, least_delta: float) -> np.ndarray:
    """Bound δ at each of `epsilons`.

    One lattice and tilt is tight over only a few decades of δ, so this aims at three levels and takes the least.
    """
    at_zero = Bound.known(0.0, rdp_delta(rows, 0.0), rows)
    at_zero = refine(coarsen(rows, 4), at_zero, adding=False, keep_delta=False, tolerance=0.03)
    highest_level = max(at_zero.delta / 8, least_delta)
    levels = np.geomspace(least_delta, highest_level, 3).tolist()
    starts = [Bound.known(_simple_epsilon(rows, level), level, rows) for level in levels]

    deltas = np.zeros(len(epsilons))  # the worse of the directions so far
    for adding in (False, True):
        tightest = gaussian_delta(unamplified_mu(rows), epsilons)
        for start in starts:
            # Adding a record rarely leaks more than removing one, so a rough pass mostly settles it.
            enough = epsilons[np.argmax(deltas <= start.delta)] if adding else 0.0
            bound = refine(rows, start, adding=adding, keep_delta=True, enough=enough, tolerance=1e-3)
            if bound.profile:
                tightest = np.minimum(tightest, bound.profile.delta_at(epsilons))
            tightest = np.where(epsilons >= bound.epsilon, np.minimum(tightest, bound.delta), tightest)
        # A δ that holds at one ε holds at every larger one.
        deltas = np.maximum(deltas, np.minimum.accumulate(tightest))
    return deltas


def _epsilon_grid(largest: float) -> np.ndarray:
    evenly_spaced = np.linspace(0, largest, 4000)
    dense_near_zero = largest * np.geomspace(1e-7, 1, 16_000)
    return np.unique(np.concatenate([evenly_spaced, dense_near_zero]))


def _delta(rows: list[Row], epsilon: float) -> float:
    """Return what `get_delta` does, for `rows`."""
    if not rows:
        return 0.0
    if _has_noiseless_step(rows):
        return 1.0
    delta = float(gaussian_delta(unamplified_mu(rows), epsilon))
    if _is_gaussian(rows):
        return delta
    delta = min(delta, rdp_delta(rows, epsilon))
    if not in_range(rows, delta):
        return delta
    start = Bound.known(epsilon, delta, rows)
    removing = refine(rows, start, adding=False, keep_delta=False)
    adding = refine(rows, start, adding=True, keep_delta=False, enough=max(removing.delta, MIN_DELTA))
    return max(removing.delta, adding.delta)


def _simple_epsilon(rows: list[Row], delta: float) -> float:
    """Bound ε without a lattice. The bound is exact if every q is 1."""
    unamplified = gaussian_epsilon(unamplified_mu(rows), delta)
    return min(unamplified, rdp_epsilon(rows, delta))


def _has_noiseless_step(rows: list[Row]) -> bool:
    return any(sigma == 0 for sigma, _, _ in rows)


def _is_gaussian(rows: list[Row]) -> bool:
    """Return whether no step is subsampled, so that all compose to one Gaussian mechanism."""
    return all(rate == 1 for _, rate, _ in rows)
