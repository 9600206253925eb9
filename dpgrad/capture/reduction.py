"""Checking that a loss is the mean or the sum that `loss_reduction` declares.

Otherwise each record's gradient is scaled by the size of its batch. A number that equals that size may do so by
chance, so losses are also compared between batches of different sizes.
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from dpgrad.tracing.factors import Factor, Term, Terms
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
# An annealed weight over the size can be the same at two sizes by chance, but hardly at three.
_ENOUGH_SIZES = 3
_REMEMBERED = 64
_ANY_LOSS = "any loss"


def _multiplier(factor: Factor) -> float:
    value = factor.value
    if isinstance(value, Tensor):
        value = float(value.max() if value.dtype is torch.bool else value.abs().max()) if value.numel() else 0
    if factor.power == 1:
        return abs(value)
    return 1 / abs(value) if value else math.inf


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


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
    if type(factor.value) is int or not batch.size_read:
        return True
    multiplier = _multiplier(factor)
    numerator = multiplier * batch.size**divisions
    if _digits(multiplier) != _digits(numerator):
        return _digits(multiplier) < _digits(numerator)
    # It reads both ways. Another size will tell, if one is to come.
    return not _sizes_vary(batch)


class ReductionCheck:
    """Remembers at which batch sizes one model's losses have looked wrong."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, set[int]] = {}

    def _count_sizes(self, finding: Hashable, size: int) -> int:
        """Note `finding` for a batch of `size`, and return at how many sizes it has been made."""
        if finding not in self._sizes and len(self._sizes) >= _REMEMBERED:
            del self._sizes[next(key for key in self._sizes if key != _ANY_LOSS)]
        sizes = self._sizes.setdefault(finding, set())
        if len(sizes) < _ENOUGH_SIZES:
            sizes.add(size)
        return len(sizes)

    def complaint(self, terms: Terms, batch: Batch, loss_reduction: str) -> str | None:
        """Return what to say about a loss with `terms`, on a drawn `batch`, if it is not reduced as declared."""
        if batch.size < 2:
            return None
        is_first_size = self._count_sizes(_ANY_LOSS, batch.size) == 1
        declared = int(loss_reduction == "mean")
        if any(self._is_wrong(term, declared - term.means, batch, is_first_size) for term in terms):
            return _NOT_A_MEAN if declared else _NOT_A_SUM
        return None

    def _is_wrong(self, term: Term, missing: int, batch: Batch, is_first_size: bool) -> bool:
        """Return whether the factors of `term` fail to divide it by the batch's size `missing` times."""
        size = batch.size
        # Reading a GradScaler's scale would make a GPU wait in every step.
        factors = [factor for factor in term.factors if missing or getattr(factor.value, "is_cpu", True)]
        multipliers = [_multiplier(factor) for factor in factors]
        if not all(0 < each < math.inf for each in multipliers):
            return False

        # A factor that is the size itself is no constant if it is so at two sizes, or if no other size is to come.
        divisions = tuple(_is_close(1 / each, size) - _is_close(each, size) for each in multipliers)
        is_stray = any(divisions) and sum(divisions) != missing
        is_last_word = batch.size_read and not _sizes_vary(batch) and not (missing and missing in divisions)
        if is_stray and (self._count_sizes(divisions, size) > 1 or is_last_word):
            others = [each for each, division in zip(multipliers, divisions, strict=True) if not division]
            return not _could_supply(others, size, missing - sum(divisions))

        if _could_supply(multipliers, size, missing):
            return False
        if not multipliers or self._count_sizes((missing, *multipliers), size) >= _ENOUGH_SIZES:
            return True
        return is_first_size and all(_is_plainly_constant(factor, batch, missing) for factor in factors)
