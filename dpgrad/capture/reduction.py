"""Checking that a loss is the mean or the sum that `loss_reduction` declares.

Otherwise each record's gradient is scaled by the size of its batch. A number that equals that size may do so by
chance, so losses are also compared between batches of different sizes.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable

import torch
from torch import Tensor

from dpgrad.tracing.factors import Factor, Terms
from dpgrad.tracing.tags import Batch

_CONSEQUENCE = "Each record's gradient is then scaled by the number of records drawn, which ε does not cover."
_NOT_A_MEAN = (
    'The loss, or a term of it, is not the mean over the records that loss_reduction="mean" declares: it is a sum that '
    f"is not divided by the size of its own batch, or is divided by it twice. {_CONSEQUENCE} Take the mean, or pass "
    'loss_reduction="sum" for a sum.'
)
_NOT_A_SUM = (
    'The loss, or a term of it, is not the sum over the records that loss_reduction="sum" declares: it is divided or '
    f'multiplied by the size of the batch. {_CONSEQUENCE} Take the sum, or pass loss_reduction="mean" for a mean.'
)
# A factor may have been rounded to float32.
_ROUNDING = 2e-7
_MANY_DIGITS = 6
# A term is judged by how it changed with the size on up to this many occasions, and by at least `_ENOUGH` of them.
_WINDOW, _ENOUGH = 16, 3
_POWER_TOLERANCE = 0.1
_REMEMBERED = 256


def _multiplier(factor: Factor) -> float:
    value = factor.value
    if isinstance(value, Tensor):
        value = float(value.max() if value.dtype is torch.bool else value.abs().max()) if value.numel() else 0
    if factor.power == 1:
        return abs(value)
    return 1 / abs(value) if value else math.inf


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _is_among(number: float, sizes: list[int]) -> bool:
    return any(_is_close(number, size) for size in sizes)


def _is_multiple(number: float, size: int) -> bool:
    times = number / size
    return 0.5 < times < math.inf and abs(times - round(times)) <= _ROUNDING * times


def _digits(number: float) -> float:
    """Return how many digits it takes to type `number`. One over a number takes half a digit more than that number."""
    for digits in range(1, _MANY_DIGITS):
        if _is_close(float(f"{number:.{digits}g}"), number):
            return digits
        if _is_close(float(f"{1 / number:.{digits}g}"), 1 / number):
            return digits + 0.5
    return _MANY_DIGITS


def _could_supply(multipliers: list[float], size: int, divisions: int) -> bool:
    """Return whether some of `multipliers` could amount to so many divisions by `size`."""
    candidates = [*multipliers, math.prod(multipliers)]
    most = sum(_is_multiple(1 / each, size) for each in candidates)
    least = -sum(_is_multiple(each, size) for each in candidates)
    return least <= divisions <= most


def _sizes_vary(batch: Batch) -> bool:
    return batch.piece.draw.sample_rate not in (None, 1)


def _is_plainly_constant(factor: Factor, batch: Batch, divisions: int) -> bool:
    """Return whether `factor` reads as a constant, like 0.5, rather than as one over the size, like 0.4 / 6."""
    if type(factor.value) is int:
        return True
    multiplier = _multiplier(factor)
    numerator = multiplier * batch.size**divisions
    if _digits(multiplier) != _digits(numerator):
        return _digits(multiplier) < _digits(numerator)
    # It reads both ways. Another size will tell, if one is to come.
    return not _sizes_vary(batch)


class _Trend:
    """How the product of one term's factors changes with the size of the batch."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        #: For each change of size, how often the factors seemed to divide by it. None if that was no whole number.
        self._divisions: deque[int | None] = deque(maxlen=_WINDOW)

    @property
    def has_one_size(self) -> bool:
        return not self._divisions

    def add(self, size: int, multiplier: float) -> None:
        """Take in the product of the factors for one more batch."""
        if self._last is not None and self._last[0] != size:
            divisions = -math.log(multiplier / self._last[1]) / math.log(size / self._last[0])
            is_whole = abs(divisions - round(divisions)) < _POWER_TOLERANCE
            self._divisions.append(round(divisions) if is_whole else None)
        self._last = size, multiplier

    def divisions(self) -> int | None:
        """Return how often the factors divide by the size, if most changes agree. An annealed weight blurs some."""
        for divisions, count in Counter(self._divisions).most_common(1):
            if count >= _ENOUGH and 2 * count > len(self._divisions):
                return divisions
        return None


def _looks_wrong(factors: list[Factor], missing: int, batch: Batch, is_first_size: bool) -> bool:
    """Return whether one batch is enough to show that `factors` do not divide by its size `missing` times."""
    size, multipliers = batch.size, [_multiplier(factor) for factor in factors]
    # If no other size is to come, a factor that equals a size which the loop has read is taken for that size.
    sizes = [size, *(count for count in batch.counts_read if count and not count % size)]
    divisions = [_is_among(1 / each, sizes) - _is_among(each, sizes) for each in multipliers]
    is_last_word = batch.size_read and not _sizes_vary(batch) and not (missing and missing in divisions)
    if is_last_word and any(divisions):
        others = [each for each, division in zip(multipliers, divisions, strict=True) if not division]
        return not _could_supply(others, size, missing - sum(divisions))
    if _could_supply(multipliers, size, missing):
        return False
    if all(type(factor.value) is int for factor in factors) or not batch.size_read:
        return True
    # Later on, an annealed weight over the size would sooner or later read as a constant.
    return is_first_size and all(_is_plainly_constant(factor, batch, missing) for factor in factors)


class ReductionCheck:
    """Follows the terms of one model's losses from batch to batch."""

    def __init__(self) -> None:
        self._trends: dict[Hashable, _Trend] = {}

    def complaint(self, terms: Terms, batch: Batch, loss_reduction: str) -> str | None:
        """Return what to say about a loss with `terms`, on a drawn `batch`, if it is not reduced as declared."""
        if batch.size < 2:
            return None
        declared = int(loss_reduction == "mean")
        for place, term in enumerate(terms):
            missing = declared - term.means
            # Reading a GradScaler's scale would make a GPU wait in every step.
            factors = [factor for factor in term.factors if missing or getattr(factor.value, "is_cpu", True)]
            multiplier = math.prod(map(_multiplier, factors))
            if not 0 < multiplier < math.inf:
                continue
            trend = self._trend_of((len(terms), place, missing, tuple(factor.power for factor in factors)))
            trend.add(batch.size, multiplier)
            if trend.divisions() not in (None, missing) or _looks_wrong(factors, missing, batch, trend.has_one_size):
                return _NOT_A_MEAN if declared else _NOT_A_SUM
        return None

    def _trend_of(self, term: Hashable) -> _Trend:
        if term not in self._trends and len(self._trends) >= _REMEMBERED:
            self._trends.clear()
        return self._trends.setdefault(term, _Trend())
