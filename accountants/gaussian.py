"""The exact privacy of the Gaussian mechanism with μ = sensitivity / noise (Balle and Wang, 2018)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtri


def gaussian_delta(mu: float, epsilon: Any, *, upper: bool = True) -> Any:
    """Return an upper (or else a lower) bound on δ at ε >= 0, which is a number or an array.

    The formula is δ = Φ(μ/2 - ε/μ) - exp(ε) Φ(-μ/2 - ε/μ). The two bounds differ only by its round-off.
    """
    if not 1e-100 < mu < 1e100:
        # Out of the formula's range. δ is at most μ and at most 1.
        bound = min(max(mu, 1e-100), 1.0) if upper else 0.0
        return bound + 0 * epsilon  # in the shape of `epsilon`
    with np.errstate(over="ignore", invalid="ignore"):
        ratio = np.minimum(epsilon / mu, mu / 2 + 1e3)  # δ underflows long before this limit.
        log_first = log_ndtr(mu / 2 - ratio)
        log_second = log_ndtr(-mu / 2 - ratio)
        round_off = 4e-15 * (1 - log_second)
        slack = round_off if upper else -round_off
        delta = np.exp(log_first + slack) * -np.expm1(ratio * mu + log_second - log_first - slack)
    if upper:
        return np.clip(np.nan_to_num(delta, nan=1.0), 1e-300, 1)
    return np.clip(np.nan_to_num(delta, nan=0.0), 0.0, 1)


def gaussian_epsilon(mu: float, delta: float, *, upper: bool = True) -> float:
    """Return an upper (or else a lower) bound on ε at δ."""

    def meets_delta(epsilon: float) -> bool:
        return gaussian_delta(mu, epsilon, upper=upper) <= delta

    if meets_delta(0.0):
        return 0.0
    if mu >= 1e100:
        return math.inf if upper else 0.0
    # The privacy loss itself exceeds this with probability δ, so it is always a valid ε.
    valid = (1 + 1e-14) * mu * (mu / 2 - float(ndtri(delta)))
    low, high = bisect(meets_delta, 0.0, max(valid, 0.0))
    return high if upper else low


def bisect(holds: Callable[[float], Any], low: float, high: float, tolerance: float = 1e-13) -> tuple[float, float]:
    """Narrow [low, high] around the point from which `holds` is true, to a width of `tolerance` times `high`."""
    for _ in range(200):
        if high - low <= tolerance * high:
            break
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return low, high
