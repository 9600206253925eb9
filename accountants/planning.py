"""Choosing the tilt and the window for the FFT in composition.py. They affect tightness and cost, never validity.

The *window* is the range of total losses that the FFT computes. Mass outside it wraps around, so it must be wide
enough to make that negligible. A *cumulant* is K(t) = log E[exp(t * loss)]. It adds up over steps, and gives the
Chernoff bound P(loss >= x) <= exp(K(t) - t x) for each t > 0, and the same for the lower tail with t < 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from dpgrad.accountants.lattice import Part

MAX_WINDOW = 2**21  # nodes

_LOG_NEGLIGIBLE = math.log(1e-6)  # the share of δ that each cut or wrapped tail may add


@dataclass(frozen=True)
class Plan:
    """A tilt and a window of lattice nodes."""

    tilt: float
    #: The tilts of the Chernoff bounds on the mass above the window, on what wraps around from there, and on the
    #: mass below the window.
    tilt_above: float
    tilt_wrapped: float
    tilt_below: float
    #: The index of the window's first node, and its number of nodes.
    start: int
    size: int
    #: An estimate of the total loss's mean, under the base tilt.
    mean: float


class _Blocks(NamedTuple):
    """A part with its nodes merged into a few hundred blocks, which is precise enough for planning."""

    losses: np.ndarray
    log_masses: np.ndarray
    steps: int


def plan(
    parts: Sequence[Part], anchor: float, log_delta: float, *, floor: float | None = None, base: float = 0.0
) -> Plan:
    """Plan for a δ of about exp(log_delta) at ε = `anchor`, with a tilt of at least `base`.

    The window reaches down to `floor`, or else to the bulk of the sum.
    """
    spacing = parts[0].step.spacing
    blocks = [_blocks_of(part, base) for part in parts]
    mean, variance = _mean_and_variance(blocks)
    spread = max(math.sqrt(variance), spacing)

    # From here on, tilts are on top of the base, and losses are in the law that the base gives.
    log_delta += base * anchor
    tilts = _candidate_tilts(parts, spread)
    cumulants = _cumulants(blocks, tilts)
    # By the Chernoff bound at tilt t, the mass beyond excess / t is negligible.
    excess = cumulants - log_delta - _LOG_NEGLIGIBLE

    # The window must reach at least from `floor` to `top`.
    tops = np.divide(excess, tilts, out=np.full(len(tilts), np.inf), where=tilts > 0)
    top = max(float(tops.min()), anchor) + spacing
    if floor is None:
        floor = min(anchor - spread, mean - 3 * spread, max(mean - 7 * spread, 0))

    # For each tilt that the FFT could use, find the narrowest window whose wrapped mass some Chernoff bound shows to
    # be negligible. That bound needs a steeper tilt, so the steepest few are not for the FFT.
    usable = np.flatnonzero(tilts >= 0)[:-6]
    gaps = tilts - tilts[usable, None]  # [the FFT's tilt, the bound's tilt]
    with np.errstate(divide="ignore", invalid="ignore"):
        widths_above = np.where(gaps > 0, (excess - tilts * anchor) / gaps, np.inf)
        widths_below = np.where((gaps < 0) & (tilts <= 0), (excess - tilts * top) / -gaps, np.inf)
    widths = np.maximum(widths_above.min(axis=1), widths_below.min(axis=1))
    widths = np.maximum(widths, max(top - floor, spacing))

    # A steeper tilt hides more round-off, but where the tail is heavy it needs a far wider window. Weigh the two.
    log_untilting = (cumulants - tilts * anchor)[usable] - log_delta
    log_round_off = log_untilting + _log_fft_round_off(parts, tilts[usable], widths, spread)
    best = _best_compromise(log_round_off, widths, spacing)

    size = math.ceil(widths[best] / spacing) + 2
    return Plan(
        tilt=float(base + tilts[usable[best]]),
        tilt_above=float(base + tilts[tops.argmin()]),
        tilt_wrapped=float(base + tilts[widths_above[best].argmin()]),
        tilt_below=float(base + tilts[widths_below[best].argmin()]),
        start=math.ceil(top / spacing) - size + 1,
        size=size,
        mean=mean,
    )


def _blocks_of(part: Part, tilt: float) -> _Blocks:
    """Summarise a tilted part by the means and masses of blocks that widen away from its mode."""
    step = part.step
    if tilt:
        weights, log_total = step.tilted(tilt)
    else:
        weights = step.masses + 1e-290  # so that every block has a mean
        log_total = 0.0
    starts = _block_offsets() + int(weights.argmax())
    starts = starts[(starts > 0) & (starts < len(weights))]
    # The end nodes hold whole tails, so each is a block.
    starts = np.union1d(starts, [0, 1, len(weights) - 1])
    masses = np.add.reduceat(weights, starts)
    means = np.add.reduceat(weights * step.losses, starts) / masses
    return _Blocks(means, np.log(masses) + log_total, part.steps)


@cache
def _block_offsets() -> np.ndarray:
    """Return where blocks start, counted in nodes from the mode."""
    outward = np.unique(np.geomspace(1, 2**22, 380).astype(int))
    return np.concatenate([-outward[::-1], [0], outward])


def _mean_and_variance(blocks: Sequence[_Blocks]) -> tuple[float, float]:
    """Return the mean and the variance of the total loss."""
    mean = 0.0
    variance = 0.0
    for losses, log_masses, steps in blocks:
        masses = np.exp(log_masses - log_masses.max())
        step_mean = float(np.average(losses, weights=masses))
        step_variance = float(np.average((losses - step_mean) ** 2, weights=masses))
        mean += steps * step_mean
        variance += steps * step_variance
    return mean, variance


def _candidate_tilts(parts: Sequence[Part], spread: float) -> np.ndarray:
    """Return rising tilts: a few negative ones, 0, and a geometric series from barely any effect to very steep."""
    widest_step = max(len(step.masses) * step.spacing for step, _ in parts)
    mildest = 0.1 / max(spread, widest_step)
    steepest = 300 / spread
    positive = np.exp(np.arange(math.log(mildest), math.log(steepest), 0.12))
    negative = -positive[::-5]  # Every fifth is enough for the lower tail.
    return np.concatenate([negative, [0.0], positive])


def _cumulants(blocks: Sequence[_Blocks], tilts: np.ndarray) -> np.ndarray:
    """Estimate the total loss's cumulant at each tilt."""
    cumulants = np.zeros(len(tilts))
    for losses, log_masses, steps in blocks:
        terms = log_masses + tilts[:, None] * losses
        peaks = terms.max(axis=1)
        scaled = np.exp(np.maximum(terms - peaks[:, None], -60))  # The floor avoids slow underflow.
        cumulants += steps * (peaks + np.log(scaled.sum(axis=1)))
    return cumulants


def _log_fft_round_off(parts: Sequence[Part], tilts: np.ndarray, widths: np.ndarray, spread: float) -> np.ndarray:
    """Estimate, for each tilt and its window's width, the log of the round-off in δ before the tilt is undone."""
    total_steps = sum(part.steps for part in parts)
    # The range of losses above ε whose errors count in δ. Undoing the tilt damps those further up.
    counted_range = 1 / ((tilts + 1 / widths) * (tilts + 1 + 1 / widths))
    return np.log(3e-14 * (total_steps + 10) * counted_range / spread)


def _best_compromise(log_round_off: np.ndarray, widths: np.ndarray, spacing: float) -> int:
    """Return the index of a tilt that has both little round-off, relative to δ, and a narrow window."""
    width_penalty = 1e-7 * (widths / widths.min()) ** 2 + 1e-3 * (widths / spacing / MAX_WINDOW) ** 2
    log_penalty = np.logaddexp(log_round_off, np.log(width_penalty))
    is_good = log_penalty <= log_penalty.min() + 0.3
    # Take the mildest of the good tilts, which stays precise furthest below the anchor.
    return int(np.argmax(is_good))
