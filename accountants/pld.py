"""The default accountant, which composes privacy loss distributions (PLD) numerically."""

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

GDP_SLACK = 1e-10


class PLDAccountant(Accountant):
    """A tight upper bound on the privacy loss of adding or removing one record. It is never above the RDP bound."""

    mechanism = "pld"

    def get_delta(self, epsilon: float) -> float:
        """Return a δ such that the history is (ε, δ)-DP."""
        return _delta(coarsen(self._rows), check_epsilon(epsilon))

    def get_epsilon_lower_bound(self, delta: float) -> float:
        """Return an ε that the true one is at least. This is no guarantee: it shows how tight `get_epsilon` is."""
        delta = check_delta(delta)
        # Leaving steps out can only lower ε.
        rows = [row for row in coarsen(self._rows, optimistic=True) if row[0]]
        if any(sigma == 0 and rate > delta for sigma, rate, _ in self._rows):
            return math.inf
        exact_part = gaussian_epsilon(unamplified_mu(row for row in rows if row[1] == 1), delta, side=-1)
        if _is_gaussian(rows) or not in_range(rows, delta):
            return exact_part
        start = Bound.known(_simple_epsilon(rows, delta), delta, rows)
        upper = refine(rows, start, adding=False, keep_delta=True)
        return max(exact_part, attack_epsilon(rows, upper)) if upper.epsilon else 0.0

    def get_tradeoff(self, false_positive_rates: ArrayLike) -> np.ndarray:
        """Return, for each false-positive rate, a false-negative rate that no membership attack can go below."""
        try:
            rates = np.asarray(false_positive_rates, dtype=float)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"Pass numbers from 0 to 1, not {false_positive_rates!r:.60}.") from None
        sizes = [
            check_number("A false-positive rate", x, "from 0 to 1", lambda x: 0 <= x <= 1)
            for x in rates.ravel().tolist()
        ]
        curve = privacy_curve(tuple(coarsen(self._rows)), GDP_SLACK)
        return 1 - np.reshape([curve.true_positive_rate(size) for size in sizes], rates.shape)

    def get_mu(self, slack: float = GDP_SLACK) -> float:
        """Return a μ for which the history is μ-GDP up to `slack`: at every ε, δ <= the Gaussian's δ + `slack`.

        Without slack, subsampling would count for nothing: with a tiny probability, a record is in every batch.
        """
        return fitted_mu(coarsen(self._rows), check_delta(slack, "slack"))

    def _bound(self, rows: list[Row], delta: float) -> float:
        epsilon = _simple_epsilon(rows, delta)
        if not epsilon or _is_gaussian(rows) or not in_range(rows, delta):
            return epsilon
        start = Bound.known(epsilon, delta, rows)
        removing = refine(rows, start, adding=False, keep_delta=True).epsilon
        return max(removing, refine(rows, start, adding=True, keep_delta=True, enough=removing).epsilon)


def fitted_mu(rows: list[Row], slack: float) -> float:
    return unamplified_mu(rows) if _is_gaussian(rows) else privacy_curve(tuple(rows), slack).fit_mu(slack)


@lru_cache(maxsize=4)
def privacy_curve(distinct: tuple[Row, ...], least_delta: float) -> Curve:
    """Return the whole privacy profile, down to `least_delta`."""
    rows, mu = list(distinct), unamplified_mu(distinct)
    top = _simple_epsilon(rows, least_delta) if rows and rows[0][0] else 0.0
    if not 0 < top < math.inf:
        return Curve(np.zeros(1), np.array([_delta(rows, 0.0)]), mu)
    if _is_gaussian(rows) or not in_range(rows, least_delta):
        epsilons = _epsilon_grid(top)
        return Curve(epsilons, gaussian_delta(mu, epsilons), mu)

    # One lattice and tilt is tight over only a few decades of δ, so take the least of several.
    at_zero = Bound.known(0.0, rdp_delta(rows, 0.0), rows)
    largest = refine(coarsen(rows, 4), at_zero, adding=False, keep_delta=False, tolerance=0.03).delta / 8
    levels = np.geomspace(least_delta, max(largest, least_delta), 3).tolist()
    starts = [Bound.known(_simple_epsilon(rows, level), level, rows) for level in levels]
    epsilons = _epsilon_grid(top)
    deltas = np.zeros(len(epsilons))
    for adding in (False, True):
        least = gaussian_delta(mu, epsilons)
        for start in starts:
            # Adding a record rarely leaks more than removing one, so a rough pass mostly settles it.
            enough = epsilons[np.argmax(deltas <= start.delta)] if adding else 0.0
            bound = refine(rows, start, adding=adding, keep_delta=True, enough=enough, tolerance=1e-3)
            if bound.profile:
                least = np.minimum(least, bound.profile.delta_at(epsilons))
            least = np.where(epsilons >= bound.epsilon, np.minimum(least, bound.delta), least)
        deltas = np.maximum(deltas, np.minimum.accumulate(least))
    return Curve(epsilons, deltas, mu)


def _epsilon_grid(top: float) -> np.ndarray:
    return np.unique(np.concatenate([np.linspace(0, top, 4000), top * np.geomspace(1e-7, 1, 16_000)]))


def _delta(rows: list[Row], epsilon: float) -> float:
    if not rows:
        return 0.0
    if rows[0][0] == 0:
        return 1.0
    delta = float(gaussian_delta(unamplified_mu(rows), epsilon))
    if _is_gaussian(rows):
        return delta
    delta = min(delta, rdp_delta(rows, epsilon))
    if not in_range(rows, delta):
        return delta
    start = Bound.known(epsilon, delta, rows)
    removing = refine(rows, start, adding=False, keep_delta=False).delta
    return max(removing, refine(rows, start, adding=True, keep_delta=False, enough=max(removing, MIN_DELTA)).delta)


def _simple_epsilon(rows: list[Row], delta: float) -> float:
    """Bound ε without a lattice. The bound is exact if every q is 1."""
    unamplified = gaussian_epsilon(unamplified_mu(rows), delta)
    return min(unamplified, rdp_epsilon(rows, delta))


def _is_gaussian(rows: list[Row]) -> bool:
    return all(rate == 1 for _, rate, _ in rows)
