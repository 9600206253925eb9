"""Histories: rows of (σ, q, steps), each for repeats of one Poisson-subsampled Gaussian mechanism."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from dpgrad.accountants.checks import check_count, check_noise, check_rate
from dpgrad.errors import InvalidArgumentError

Row = tuple[float, float, int]

MAX_KINDS = 512  # distinct (σ, q) that a query composes; more are rounded together
MAX_ROWS = 20_000  # rows that an accountant stores
_MAX_BITS = 14  # of σ and q, that rounding keeps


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
            rows.append((check_noise(row[0]), check_rate(row[1]), check_count("steps", row[2])))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"history[{index}]: {error}") from None
    return _merge_neighbours(row for row in rows if row[2])


def total_steps(rows: Iterable[Row]) -> int:
    """Return the number of steps in `rows`."""
    return sum(steps for _, _, steps in rows)


def continues(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Return whether the history `later` begins with all the steps of `earlier`."""
    if not earlier or len(later) < len(earlier):
        return not earlier
    last, same = earlier[-1], later[len(earlier) - 1]
    return list(later[: len(earlier) - 1]) == list(earlier[:-1]) and same[:2] == last[:2] and same[2] >= last[2]


def covers(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Return whether `later` has a step for each one of `earlier`, with no more noise and no lower q."""
    if sum(row[2] for row in later) < sum(row[2] for row in earlier):
        return False
    if _covers_in_order(later, earlier):
        return True
    # Compacting can lose the order, and then only the totals are left to compare.
    return may_be_compacted(later) and unamplified_mu(later) >= unamplified_mu(earlier)


def _covers_in_order(later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    rows = iter(later)
    own_sigma, own_rate, left = 0.0, 0.0, 0
    for sigma, rate, steps in earlier:
        while steps:
            if not left:
                own_sigma, own_rate, left = next(rows)
            if own_sigma > sigma or own_rate < rate:
                return False
            matched = min(steps, left)
            steps, left = steps - matched, left - matched
    return True


def kinds(rows: Iterable[Row]) -> list[Row]:
    """Return one sorted row per distinct (σ, q), without those that release nothing. Order does not affect ε."""
    return _merge_neighbours(sorted(row for row in rows if row[1] and row[2]))


def coarsen(rows: Iterable[Row], limit: int = MAX_KINDS, *, optimistic: bool = False) -> list[Row]:
    """Return at most `limit` kinds that leak at least as much as `rows` (at most as much, if `optimistic`)."""
    distinct = kinds(rows)
    return distinct if len(distinct) <= limit else kinds(_rounded(distinct, limit, optimistic))


def compact(rows: Sequence[Row]) -> list[Row]:
    """Shorten an overlong history by the rounding that a query applies anyway. Keep its order if that fits."""
    rounded = _rounded(rows, MAX_KINDS, optimistic=False)
    ordered = _merge_neighbours(rounded)
    return ordered if len(ordered) <= MAX_ROWS // 2 else _merge_neighbours(sorted(rounded))


def may_be_compacted(rows: Sequence[Row]) -> bool:
    """Return whether `compact` can have rounded this history: it is long enough, and starts with a round σ or q."""
    if sum(row[2] for row in rows) <= MAX_ROWS:
        return False
    return any(math.ldexp(math.frexp(value)[0], _MAX_BITS).is_integer() for value in rows[0][:2])


def unamplified_mu(rows: Iterable[Row]) -> float:
    """Return μ of the one Gaussian mechanism that the rows would compose to if every q were 1."""
    return math.hypot(*(math.sqrt(steps) / sigma if sigma else math.inf for sigma, _, steps in rows))


def _merge_neighbours(rows: Iterable[Row]) -> list[Row]:
    runs = groupby(rows, key=lambda row: (row[0], row[1]))
    return [(sigma, rate, sum(row[2] for row in run)) for (sigma, rate), run in runs]


def _rounded(rows: Sequence[Row], limit: int, optimistic: bool) -> list[Row]:
    """Round σ down and q up (the reverse if `optimistic`) until at most `limit` kinds are left, row for row."""
    sigmas, rates = (np.array([row[column] for row in rows]) for column in (0, 1))
    # Dropping mantissa bits gives nested grids, so a coarser rounding never gives a lower ε than a finer one.
    for bits in range(_MAX_BITS, 0, -1):
        new_sigmas, new_rates = _keep_bits(sigmas, bits, up=optimistic), _keep_bits(rates, bits, up=not optimistic)
        if len(np.unique(new_sigmas + 1j * new_rates)) <= limit:
            break
    else:
        for group in np.array_split(np.argsort(sigmas), limit):
            new_sigmas[group] = sigmas[group].max() if optimistic else sigmas[group].min()
            new_rates[group] = rates[group].min() if optimistic else rates[group].max()
    return list(zip(new_sigmas.tolist(), new_rates.tolist(), (row[2] for row in rows), strict=True))


def _keep_bits(values: np.ndarray, bits: int, *, up: bool) -> np.ndarray:
    if values.min() == values.max():  # a constant q stays exact under a σ schedule
        return values.copy()
    mantissa, exponent = np.frexp(values)
    return np.ldexp((np.ceil if up else np.floor)(np.ldexp(mantissa, bits)), exponent - bits)
