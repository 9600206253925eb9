"""The law of a sum of lattice losses, by an exponentially tilted FFT with its errors bounded.

An FFT's round-off is about 1e-16 of the peak, times the number of steps, which would swamp a tail of 1e-12. Weighting
each loss x by exp(λx) commutes with convolution and moves the peak towards the tail that matters. λ is the *tilt*.
planning.py chooses it, and the window of losses to compute.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import fft

from dpgrad.accountants.lattice import ULP, Part
from dpgrad.accountants.planning import Plan

_LOG_DROPPED = -70.0  # Frequencies this faint are added to the error instead of being computed.


@dataclass(frozen=True)
class Composition:
    """Two-sided bounds on the law of the sum within a window."""

    parts: Sequence[Part]
    plan: Plan
    #: The window's nodes.
    losses: np.ndarray
    #: Each node's probability times exp(-log_scale), plus the mass that wrapped around onto it, to within `error`.
    tilted: np.ndarray
    error: float
    log_scale: np.ndarray
    #: Covers all relative round-off, that of the lattices included.
    log_slack: float

    @property
    def spacing(self) -> float:
        return self.parts[0].step.spacing

    def log_upper(self) -> np.ndarray:
        """Bound each node's log probability from above. Wrapped mass only adds to it."""
        most_tilted = np.maximum(self.tilted, 0) + self.error
        return np.minimum(np.log(most_tilted) + self.log_scale, 0) + self.log_slack

    def log_beyond(self) -> float:
        """Bound the log probability of a finite sum above the window."""
        tilt = self.plan.tilt_above
        chernoff = _cumulant(self.parts, tilt) - tilt * self.losses[-1]
        return min(chernoff, 0) + self.log_slack

    def lower_tails(self) -> np.ndarray:
        """Bound P(sum >= loss) from below at each node. The plan's base tilt must be 0."""
        least_tilted = np.maximum(self.tilted - self.error, 0)
        masses = least_tilted * np.exp(np.minimum(self.log_scale, 300))
        return tail_sums(masses) * math.exp(-self.log_slack) - self._wrapped_tails()

    def _wrapped_tails(self) -> np.ndarray:
        """Bound the mass that wrapped around onto each node and those above it.

        Undoing the tilt inflates wrapped mass, so this is not a probability and can be far above 1.
        """
        plan = self.plan
        width = len(self.losses) * self.spacing
        log_from_above = _cumulant(self.parts, plan.tilt_wrapped) - (plan.tilt_wrapped - plan.tilt) * width
        log_from_below = _cumulant(self.parts, plan.tilt_below) - plan.tilt_below * self.losses[0] - plan.tilt * width
        log_wrapped = np.logaddexp(log_from_above - plan.tilt_wrapped * self.losses, log_from_below)
        return np.exp(np.minimum(log_wrapped + self.log_slack, 600))


class _Convolution(NamedTuple):
    """The circular convolution of tilted parts."""

    #: Sums to 1, and starts at the sum of the steps' first nodes.
    masses: np.ndarray
    #: A bound on each mass's error.
    error: float
    #: The log of what the masses summed to before they were scaled.
    cumulant: float


def compose(parts: Sequence[Part], plan: Plan) -> Composition:
    """Convolve the parts within the planned window."""
    size = _fft_size(plan.size)
    convolution = _convolve(parts, plan.tilt, size)
    losses = (plan.start + np.arange(size, dtype=float)) * parts[0].step.spacing
    first_node = sum(steps * step.start for step, steps in parts)

    # The round-off of an exponential grows with its exponent.
    largest_loss = max(abs(losses[0]), abs(losses[-1]))
    largest_exponent = abs(convolution.cumulant) + (1 + plan.tilt_above + plan.tilt) * largest_loss
    total_steps = sum(part.steps for part in parts)
    return Composition(
        parts=parts,
        plan=plan,
        losses=losses,
        tilted=np.roll(convolution.masses, (first_node - plan.start) % size),
        error=convolution.error,
        log_scale=convolution.cumulant - plan.tilt * losses,
        log_slack=2e-9 + 1e-14 * total_steps + 64 * ULP * largest_exponent,
    )


def mean_loss(parts: Sequence[Part]) -> float:
    """Return the mean of the finite part of the sum."""
    return sum(steps * float(step.losses @ step.masses) / max(step.masses.sum(), 1e-300) for step, steps in parts)


def tail_sums(values: np.ndarray) -> np.ndarray:
    """Return, at each index, the sum of the values from there to the end."""
    return np.cumsum(values[::-1])[::-1]


def log_tail_sums(logs: np.ndarray) -> np.ndarray:
    """Return `tail_sums` with both the values and the sums as logarithms."""
    return np.logaddexp.accumulate(logs[::-1])[::-1]


def _convolve(parts: Sequence[Part], tilt: float, size: int) -> _Convolution:
    """Multiply the steps' spectra, as a sum of logarithms, and transform the product back."""
    fft_error = 2 * ULP * (math.log2(size) + 8)  # per coefficient, for an input that sums to 1
    # The frequencies that are still strong enough to compute. For each: the product so far, a bound on its
    # magnitude, and its error relative to that bound.
    frequencies = np.arange(size // 2 + 1)
    log_product = np.zeros(len(frequencies), dtype=complex)
    log_ceiling = np.zeros(len(frequencies))
    relative_error = np.full(len(frequencies), fft_error)
    cumulant = 0.0
    for step, steps in parts:
        weights, log_total = step.tilted(tilt)
        if len(weights) > size:  # Wrap it around the window. rfft would cut it off.
            weights = np.bincount(np.arange(len(weights)) % size, weights)
        factor = fft.rfft(weights, size)[frequencies]
        ceiling = np.abs(factor) + fft_error
        log_ceiling += steps * np.log(ceiling)
        relative_error += steps * fft_error / ceiling

        strong = log_ceiling > _LOG_DROPPED
        frequencies = frequencies[strong]
        log_ceiling = log_ceiling[strong]
        relative_error = relative_error[strong]
        log_product = log_product[strong] + steps * np.log(factor[strong] + 1e-300)
        cumulant += steps * log_total

    spectrum = np.zeros(size // 2 + 1, dtype=complex)
    spectrum[frequencies] = np.exp(log_product)
    round_off = 2 * float(np.exp(log_ceiling) @ relative_error) / size
    dropped = 2 * math.exp(_LOG_DROPPED)
    return _Convolution(fft.irfft(spectrum, size), round_off + dropped, cumulant)


def _fft_size(least: int) -> int:
    """Return a size of at least `least` at which an FFT is fast."""
    if least <= 2**17:
        return fft.next_fast_len(least, real=True)
    # SciPy keeps tables for recent sizes, each as large as the input, so use few distinct large ones.
    power_of_two = 2 ** (least - 1).bit_length()
    for size in (power_of_two * 5 // 8, power_of_two * 6 // 8):
        if size >= least:
            return size
    return power_of_two


def _cumulant(parts: Sequence[Part], tilt: float) -> float:
    """Return log E[exp(tilt * sum)], over the finite losses."""
    log_totals = []
    for step, steps in parts:
        _, log_total = step.tilted(tilt)
        log_totals.append(steps * log_total)
    return sum(log_totals)
