"""Histories: lists of (σ, q, steps) rows. A row stands for `steps` times the event PoissonGaussian(σ, q).

A *kind* of step is one pair of σ and q. A query's time grows with the number of kinds, so a long schedule is rounded
to fewer: σ down and q up, which can only raise ε.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dpgrad.accountants.checks import check_count, check_noise, check_rate
from dpgrad.errors import InvalidArgumentError

Row = tuple[float, float, int]

MAX_KINDS = 512  # distinct (σ, q) that a query composes; more are rounded together
MAX_ROWS = 20_000  # rows that an accountant stores
_MAX_BITS = 14  # the most bits of σ and q that rounding keeps


def check_history(history: Any) -> list[Row]:
    """Return `history` as checked rows, with equal neighbours merged."""
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise InvalidArgumentError(
            f"history must be a list of (noise_multiplier, sample_rate, steps) rows, not {history!r:.60}."
        )
    rows = []
    for index, row in enumerate(history):
        if not isinstance(row, list | tuple | np.ndarray) or len(row) != 3:
            raise InvalidArgumentError(
                f"history[{index}] must be (noise_multiplier, sample_rate, steps), not {row!r:.60}."
            )
        try:
            sigma = check_noise(row[0])
            rate = check_rate(row[1])
            steps = check_count("steps", row[2])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"history[{index}]: {error}") from None
        if steps:
            rows.append((sigma, rate, steps))
    return _merge_neighbours(rows)


def total_steps(rows: Iterable[Row]) -> int:
    """Return the number of steps in `rows`."""
    return sum(steps for _, _, steps in rows)


def continues(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Return whether the history `later` begins with all the steps of `earlier`."""
    if not earlier:
        return True
    if len(later) < len(earlier):
        return False
    last = len(earlier) - 1
    if list(later[:last]) != list(earlier[:last]):
        return False
    # The last row of `earlier` may have gained steps since.
    sigma, rate, steps = earlier[last]
    later_sigma, later_rate, later_steps = later[last]
    return later_sigma == sigma and later_rate == rate and later_steps >= steps


def covers(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Return whether `later` has a step for each one of `earlier`, with no more noise and no lower q."""
    if total_steps(later) < total_steps(earlier):
        return False
    if _covers_in_order(later, earlier):
        return True
    # Compacting can lose the order, and then only the totals are left to compare.
    return may_be_compacted(later) and unamplified_mu(later) >= unamplified_mu(earlier)


def _covers_in_order(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Compare the two histories step by step. `later` must have at least as many steps."""
    later_rows = iter(later)
    later_steps = 0  # not yet matched, in the current row of `later`
    for sigma, rate, steps in earlier:
        while steps:
            if not later_steps:
                later_sigma, later_rate, later_steps = next(later_rows)
            if later_sigma > sigma or later_rate < rate:
                return False
            matched = min(steps, later_steps)
            steps -= matched
            later_steps -= matched
    return True


def kinds(rows: Iterable[Row]) -> list[Row]:
    """Return one row for each kind, by rising σ, without those that release nothing. Order does not affect ε."""
    releasing = [(sigma, rate, steps) for sigma, rate, steps in rows if rate and steps]
    return _merge_neighbours(sorted(releasing))


def coarsen(rows: Iterable[Row], limit: int = MAX_KINDS, *, optimistic: bool = False) -> list[Row]:
    """Return at most `limit` kinds that leak at least as much as `rows` (at most as much, if `optimistic`)."""
    distinct = kinds(rows)
    if len(distinct) <= limit:
        return distinct
    return kinds(_rounded(distinct, limit, optimistic))


def compact(rows: Sequence[Row]) -> list[Row]:
    """Shorten an overlong history by the rounding that a query applies anyway. Keep its order if that fits."""
    rounded = _rounded(rows, MAX_KINDS, optimistic=False)
    in_order = _merge_neighbours(rounded)
    if len(in_order) <= MAX_ROWS // 2:
        return in_order
    return _merge_neighbours(sorted(rounded))


def may_be_compacted(rows: Sequence[Row]) -> bool:
    """Return whether `compact` can have rounded this history: it is long enough, and starts with a round σ or q."""
    if total_steps(rows) <= MAX_ROWS:
        return False
    first_sigma, first_rate, _ = rows[0]
    return _is_round(first_sigma) or _is_round(first_rate)


def unamplified_mu(rows: Iterable[Row]) -> float:
    """Return μ of the one Gaussian mechanism that the rows would compose to if every q were 1."""
    # Each step is μ-GDP with μ = 1/σ, and the μ of several steps add in squares.
    mus = [math.sqrt(steps) / sigma if sigma else math.inf for sigma, _, steps in rows]
    return math.hypot(*mus)


def _merge_neighbours(rows: Iterable[Row]) -> list[Row]:
    merged: list[Row] = []
    for sigma, rate, steps in rows:
        if merged:
            last_sigma, last_rate, last_steps = merged[-1]
            if last_sigma == sigma and last_rate == rate:
                merged[-1] = (last_sigma, last_rate, last_steps + steps)
                continue
        merged.append((sigma, rate, steps))
    return merged


def _rounded(rows: Sequence[Row], limit: int, optimistic: bool) -> list[Row]:
    """Round σ down and q up (the reverse if `optimistic`) until at most `limit` kinds are left, row for row."""
    sigmas = np.array([sigma for sigma, _, _ in rows])
    rates = np.array([rate for _, rate, _ in rows])
    counts = [steps for _, _, steps in rows]
    # Dropping mantissa bits gives nested grids, so a coarser rounding never gives a lower ε than a finer one.
    for bits in range(_MAX_BITS, 0, -1):
        new_sigmas = _keep_bits(sigmas, bits, up=optimistic)
        new_rates = _keep_bits(rates, bits, up=not optimistic)
        pairs = new_sigmas + 1j * new_rates  # As complex numbers, np.unique can count them.
        if len(np.unique(pairs)) <= limit:
            break
    else:
        # Even powers of two are too many. Make `limit` groups by σ, and give each group its extreme values.
        for group in np.array_split(np.argsort(sigmas), limit):
            new_sigmas[group] = sigmas[group].max() if optimistic else sigmas[group].min()
            new_rates[group] = rates[group].min() if optimistic else rates[group].max()
    return list(zip(new_sigmas.tolist(), new_rates.tolist(), counts, strict=True))


def _keep_bits(values: np.ndarray, bits: int, *, up: bool) -> np.ndarray:
    """Round each value up or down to `bits` significant bits."""
    if values.min() == values.max():  # A constant q stays exact under a σ schedule.
        return values.copy()
    mantissas, exponents = np.frexp(values)
    scaled = np.ldexp(mantissas, bits)
    whole = np.ceil(scaled) if up else np.floor(scaled)
    return np.ldexp(whole, exponents - bits)


def _is_round(value: float) -> bool:
    """Return whether `value` has no more significant bits than rounding keeps."""
    mantissa, _ = math.frexp(value)
    return math.ldexp(mantissa, _MAX_BITS).is_integer()
