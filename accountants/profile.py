"""Privacy profiles: upper bounds on δ as a function of ε, read from a composed privacy loss."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpgrad.accountants.composition import Composition, log_tail_sums, tail_sums


@dataclass(frozen=True)
class Profile:
    """δ at evenly spaced ε. Between nodes a lattice loss's δ is exactly linear in exp(ε)."""

    #: The ε of the first node.
    first: float
    spacing: float
    deltas: np.ndarray

    @classmethod
    def of(cls, composition: Composition) -> "Profile":
        """Return the profile of a total loss L, which is δ(ε) = E[max(0, 1 - exp(ε - L))]."""
        spacing = composition.spacing
        discounted = _discounted_tails(composition.log_upper(), spacing)
        # δ falls by (1 - exp(-spacing)) * discounted[j] on the way to node j. Summing that way never subtracts.
        falls = np.append(discounted[1:] * -math.expm1(-spacing), 0)
        deltas = tail_sums(falls) + _mass_above_window(composition)
        return cls(float(composition.losses[0]), spacing, deltas)

    def delta_at(self, epsilon: ArrayLike) -> np.ndarray:
        """Bound δ at each ε. Below the first node nothing is known, so it is 1."""
        position = (np.asarray(epsilon, dtype=float) - self.first) / self.spacing
        inside = np.clip(position, 0, len(self.deltas) - 1)
        above = np.maximum(np.ceil(inside), 1).astype(int)
        # How far ε is from the node above towards the node below, measured in exp(ε).
        share = np.expm1((inside - above) * self.spacing) / math.expm1(-self.spacing)
        deltas = self.deltas[above] + share * (self.deltas[above - 1] - self.deltas[above])
        return np.where(position < 0, 1.0, np.minimum(deltas, 1))

    def epsilon_at(self, delta: float) -> float:
        """Return the least ε, which can be negative, whose bound is at most `delta`."""
        if not self.deltas[-1] <= delta:
            return math.inf
        above = int(np.argmax(self.deltas <= delta))
        if above == 0:
            return self.first
        # This inverts the interpolation in `delta_at`.
        share = (delta - self.deltas[above]) / (self.deltas[above - 1] - self.deltas[above])
        offset_from_node = math.log1p(max(share * math.expm1(-self.spacing), 1e-16 - 1))
        return self.first + above * self.spacing + offset_from_node


def _discounted_tails(log_masses: np.ndarray, spacing: float) -> np.ndarray:
    """Return, for each node j, the sum over the nodes i >= j of mass[i] * exp(loss[j] - loss[i])."""
    offsets = np.arange(len(log_masses)) * spacing
    if offsets[-1] < 200:  # The exponentials stay within float64, and a plain sum is faster.
        return tail_sums(np.exp(np.maximum(log_masses, -400) - offsets)) * np.exp(offsets)
    round_off = 2.0**-50 * offsets[-1] * (1 + 1 / spacing)
    return np.exp(log_tail_sums(log_masses - offsets) + offsets + round_off)


def _mass_above_window(composition: Composition) -> float:
    """Bound the probability that the loss is infinite or above the window. All of that is added to every δ."""
    log_all_finite = sum(steps * math.log1p(-min(step.infinite, 1 - 1e-16)) for step, steps in composition.parts)
    infinite = -math.expm1(log_all_finite) * (1 + 1e-9)
    return infinite + math.exp(composition.log_beyond()) + 1e-150
