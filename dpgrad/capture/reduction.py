"""Checking that a loss is the mean or the sum that `loss_reduction` declares.

Otherwise each record's gradient is scaled by the size of its batch. A number that equals that size may do so by
chance, so losses are also compared between batches of different sizes.

Throughout, a number of *divisions* says how often a term is divided by the size of its batch: 1 for a mean, 0 for a
sum, and -1 for a sum that is multiplied by the size.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dpgrad.capture.chunk_count import ChunkCountCheck
from dpgrad.tracing.factors import Factor, Term, Terms
from dpgrad.tracing.late_checks import UnreadCheck
from dpgrad.tracing.readings import unequal_size_totals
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
_BY_ALL_ROWS = (
    "The loss, or a term of it, is divided or multiplied by the number of rows in the whole batch, such as its nodes "
    "or tokens. Each record's number of rows then rescales the others, which ε does not cover. Use .mean(), or the "
    "loss's own reduction, which dpgrad takes within each record, and weigh the terms with constants."
)
_BY_ALL_SIZES = (
    "The loss is divided by a total of the records' sizes, such as the number of tokens or boxes in the whole batch. "
    "Each record then rescales the others, which ε does not cover. Divide each record's loss by its own size."
)
# A factor may have been rounded to float32.
_ROUNDING = 2e-7
# Numbers that take this many digits to type, or more, are not told apart by their length.
_MANY_DIGITS = 6
# A term is judged by up to this many of the latest changes of the batch size. At least `_MIN_AGREEING` must agree.
_WINDOW = 16
_MIN_AGREEING = 3
# How far an estimated number of divisions may be from a whole number.
_DIVISIONS_TOLERANCE = 0.1
# The same for a half, as from the root of the size. It is tight, so that no schedule is taken for one.
_ROOT_TOLERANCE = 1e-4
# The most terms that are followed for one model.
_MAX_TRENDS = 256


class _Sizes(NamedTuple):
    """What this check needs of a `Batch`, whose fields have the same names. A late check keeps no more than this."""

    size: int
    records: int
    counts_read: frozenset[int]
    size_read: bool
    #: Whether the loader draws batches of different sizes.
    sizes_vary: bool


class ReductionCheck:
    """Follows the terms of one model's losses from batch to batch."""

    def __init__(self) -> None:
        self.chunk_count = ChunkCountCheck()
        self._trends: dict[Hashable, _Trend] = {}
        #: The terms that have not been divided by a batch's number of rows. A later match would be by chance.
        self._not_by_all_rows: set[Hashable] = set()

    def complaint(self, terms: Terms, batch: Batch, loss_reduction: str, wording: str | None = None) -> str | None:
        """Return the report's remark on a loss with `terms`, on a drawn `batch`, if it is not reduced as declared.

        `wording` replaces the usual remark, also in a check that is read late.
        """
        if batch.size == 1 and wording is None:
            return self.chunk_count.complaint_about_one_record(terms)
        if batch.size < 2:
            return None
        declared_divisions, remark = (1, _NOT_A_MEAN) if loss_reduction == "mean" else (0, _NOT_A_SUM)
        remark = wording or remark
        counts_read = frozenset(batch.counts_read)
        sizes = _Sizes(batch.size, batch.records, counts_read, batch.size_read, bool(batch.piece.draw.sizes_vary))
        totals = batch.unequal_totals or (unequal_size_totals(batch) if batch.parts else ())
        for index, term in enumerate(terms):
            if totals and self._divides_by_all_rows((len(terms), index), term, batch, totals):
                return _BY_ALL_ROWS if batch.unequal_totals else _BY_ALL_SIZES
            # The divisions that the term's means have not made are left to its factors.
            needed = declared_divisions - term.means
            # A term is recognised in later batches by its place in the loss and by its form.
            place = (len(terms), index, needed)
            on_host = [factor for factor in term.factors if _is_on_host(factor)]
            on_device = [factor for factor in term.factors if not _is_on_host(factor)]
            may_divide_on_device = bool(on_device) and needed != 0
            if batch.row_counts and not may_divide_on_device and self._follows_all_rows(place, on_host, needed, batch):
                return _BY_ALL_ROWS
            if not on_device:
                is_wrong = self._is_wrong(place, on_host, needed, sizes)
            else:
                check = self._check_of_all(place, on_host, on_device, needed, sizes, remark)
                # A factor on a device, such as a GradScaler's scale, is read late if the others seem to suffice.
                may_be_late = batch.late_checks is not None and batch.late_checks.may_read_late("factors")
                if may_be_late and self._seem_to_suffice(place, on_host, needed, sizes):
                    batch.unread_checks.append(check)
                    continue
                is_wrong = check.judge([number.item() for number in check.numbers]) is not None
            if is_wrong:
                return remark
        return None

    def _seem_to_suffice(self, place: Hashable, on_host: list[Factor], needed: int, sizes: _Sizes) -> bool:
        """Return whether a term would pass with only its factors `on_host`."""
        multipliers = [_multiplier(factor) for factor in on_host]
        if not 0 < math.prod(multipliers) < math.inf or not _could_supply(multipliers, sizes.size, needed):
            return False
        return not self._is_wrong(place, on_host, needed, sizes)

    def _check_of_all(
        self, place: Hashable, on_host: list[Factor], on_device: list[Factor], needed: int, sizes: _Sizes, remark: str
    ) -> UnreadCheck:
        """Return the check of a term by all its factors, with the values that those on a device have now."""
        powers = [factor.power for factor in on_device]
        host_values = [_as_number(factor) for factor in on_host]

        def judge(values: list[float]) -> str | None:
            read = [Factor(float(value), power) for value, power in zip(values, powers, strict=True)]
            return remark if self._is_wrong((place, "all"), host_values + read, needed, sizes) else None

        return UnreadCheck([_largest_magnitude(cast(Tensor, factor.value)) for factor in on_device], judge)

    def _is_wrong(self, place: Hashable, factors: list[Factor], needed: int, batch: _Sizes) -> bool:
        """Return whether `factors` on the host are seen not to divide by the size of the batch `needed` times."""
        multiplier = math.prod(_multiplier(factor) for factor in factors)
        if not 0 < multiplier < math.inf:
            return False
        form = (place, tuple(factor.power for factor in factors))
        trend = self._trend_of(form)
        trend.add(batch.size, multiplier)
        observed = trend.divisions()
        is_wrong_across_batches = observed is not None and observed != needed
        is_first_size = trend.has_one_size
        if batch.records != batch.size:
            # Padding can keep the size the same while the number of records changes. What is left of the factors
            # after the needed divisions must not follow that number either.
            by_records = self._trend_of((form, "records"))
            by_records.add(batch.records, multiplier * batch.size**needed)
            is_wrong_across_batches |= by_records.divisions() not in (None, 0)
            is_first_size = is_first_size and by_records.has_one_size
        return is_wrong_across_batches or _is_wrong_in_one_batch(factors, needed, batch, is_first_size)

    def _divides_by_all_rows(self, place: Hashable, term: Term, batch: Batch, totals: Collection[int]) -> bool:
        """Return whether `term` is a sum over records of unequal sizes, divided by one of the `totals` of those."""
        if term.means or place in self._not_by_all_rows:
            return False
        divisors = [1 / _multiplier(factor) for factor in term.factors if _is_on_host(factor) and _multiplier(factor)]
        if any(_is_close(divisor, batch.size) for divisor in divisors):
            return False
        if any(_is_close(divisor, total) for divisor in divisors for total in totals):
            return True
        self._not_by_all_rows.add(place)
        return False

    def _follows_all_rows(self, place: Hashable, factors: list[Factor], needed: int, batch: Batch) -> bool:
        """Return whether `factors` change from batch to batch with a joined batch's rows, as `1 / num_nodes` does."""
        left_over = math.prod(_multiplier(factor) for factor in factors) * batch.size**needed
        if not 0 < left_over < math.inf:
            return False
        unequal_counts = [counts for counts in batch.row_counts or () if (counts != counts[0]).any()]
        for part, counts in enumerate(unequal_counts):
            trend = self._trend_of((place, "rows", part))
            trend.add(int(counts.sum()), left_over)
            if trend.divisions() not in (None, 0):
                return True
        return False

    def _trend_of(self, term: Hashable) -> "_Trend":
        if term not in self._trends and len(self._trends) >= _MAX_TRENDS:
            self._trends.clear()
        return self._trends.setdefault(term, _Trend())


def _is_on_host(factor: Factor) -> bool:
    return not isinstance(factor.value, Tensor) or factor.value.is_cpu


def _multiplier(factor: Factor) -> float:
    """Return the magnitude of what `factor` multiplies a term by. A tensor counts as its largest magnitude."""
    value = factor.value
    # torch's `abs` leaves an integer type's lowest value negative.
    magnitude = abs(float(_largest_magnitude(value))) if isinstance(value, Tensor) else abs(value)
    if factor.power == 1:
        return magnitude
    return 1 / magnitude if magnitude else math.inf


def _largest_magnitude(tensor: Tensor) -> Tensor:
    """Return a new tensor without axes, on the same device."""
    if not tensor.numel():
        return tensor.new_zeros(())
    if tensor.dtype is torch.bool:
        return tensor.any()
    return tensor.abs().max() if tensor.ndim else tensor.abs()


def _as_number(factor: Factor) -> Factor:
    """Return a factor on the host with the value that it has now."""
    return Factor(_multiplier(factor), power=1) if isinstance(factor.value, Tensor) else factor


# --- Evidence from batches of different sizes ---


class _Trend:
    """How the product of one term's factors changes with the size of the batch."""

    def __init__(self) -> None:
        #: The latest batch's size, and the product for it.
        self._last: tuple[int, float] | None = None
        #: For each change of size, how often the factors seemed to divide by it. None if they fit no power.
        self._divisions: deque[float | None] = deque(maxlen=_WINDOW)

    @property
    def has_one_size(self) -> bool:
        """Whether all batches so far have had the same size."""
        return not self._divisions

    def add(self, size: int, multiplier: float) -> None:
        """Record the product of the factors for one more batch."""
        if self._last is not None:
            last_size, last_multiplier = self._last
            if size != last_size:
                # Solve multiplier = constant / size**divisions for the two batches.
                divisions = -math.log(multiplier / last_multiplier) / math.log(size / last_size)
                self._divisions.append(_nearest_power(divisions))
        self._last = size, multiplier

    def divisions(self) -> float | None:
        """Return how often the factors divide by the size, if most changes of size agree on that.

        Not all have to, because a weight that is being annealed distorts some.
        """
        if not self._divisions:
            return None
        divisions, count = Counter(self._divisions).most_common(1)[0]
        is_majority = 2 * count > len(self._divisions)
        return divisions if count >= _MIN_AGREEING and is_majority else None


def _nearest_power(divisions: float) -> float | None:
    """Return the whole or half number that an estimate of `divisions` stands for, if there is one."""
    if abs(divisions - round(divisions)) < _DIVISIONS_TOLERANCE:
        return round(divisions)
    half = round(2 * divisions) / 2
    return half if abs(divisions - half) < _ROOT_TOLERANCE else None


# --- Evidence from one batch ---


def _is_wrong_in_one_batch(factors: list[Factor], needed: int, batch: _Sizes, is_first_size: bool) -> bool:
    """Return whether one batch is enough to show that `factors` do not divide by its size `needed` times."""
    size = batch.size
    multipliers = [_multiplier(factor) for factor in factors]
    # A count of elements, as from `x.numel()`, grows with the batch just as its size does.
    counts = [count for count in batch.counts_read if count != 0 and count % size == 0]
    divisions = [_apparent_divisions(multiplier, [size, *counts]) for multiplier in multipliers]

    # If no other size is to come, a factor that equals a size which the loop has read is taken for that size.
    one_factor_suffices = needed != 0 and needed in divisions
    takes_factors_for_sizes = batch.size_read and not batch.sizes_vary and not one_factor_suffices
    if takes_factors_for_sizes and any(divisions):
        others = [multiplier for multiplier, count in zip(multipliers, divisions, strict=True) if count == 0]
        return not _could_supply(others, size, needed - sum(divisions))

    if _could_supply(multipliers, size, needed):
        return False
    # Only a real number that the loop has computed from the size can hide it, as `0.4 / len(x)` does.
    if all(type(factor.value) is int for factor in factors) or not batch.size_read:
        return True
    # Only at the first size: an annealed weight over the size would sooner or later look like a constant.
    return is_first_size and all(_looks_constant(factor, batch, needed) for factor in factors)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _apparent_divisions(multiplier: float, sizes: list[int]) -> int:
    """Return 1 if `multiplier` is one over one of `sizes`, -1 if it is one of them, and otherwise 0."""
    if any(_is_close(1 / multiplier, size) for size in sizes):
        return 1
    if any(_is_close(multiplier, size) for size in sizes):
        return -1
    return 0


def _is_multiple(number: float, size: int) -> bool:
    """Return whether `number` is `size` times a positive whole number, up to rounding."""
    times = number / size
    return 0.5 < times < math.inf and abs(times - round(times)) <= _ROUNDING * times


def _could_supply(multipliers: list[float], size: int, divisions: int) -> bool:
    """Return whether some of `multipliers` could amount to so many divisions by `size`."""
    candidates = [*multipliers, math.prod(multipliers)]
    could_divide = [each for each in candidates if _is_multiple(1 / each, size)]
    could_multiply = [each for each in candidates if _is_multiple(each, size)]
    return -len(could_multiply) <= divisions <= len(could_divide)


def _looks_constant(factor: Factor, batch: _Sizes, divisions: int) -> bool:
    """Return whether `factor` looks like a constant, as 0.5 does, and not like one over the size, as 0.4 / 6 does.

    The reading in which the user had fewer digits to type is taken.
    """
    if type(factor.value) is int:
        return True
    multiplier = _multiplier(factor)
    digits_as_constant = _digits_to_type(multiplier)
    digits_as_numerator = _digits_to_type(multiplier * batch.size**divisions)
    if digits_as_constant != digits_as_numerator:
        return digits_as_constant < digits_as_numerator
    # Both readings are as likely. A batch of another size will decide, if one is to come.
    return not batch.sizes_vary


def _digits_to_type(number: float) -> float:
    """Return how many digits it takes to type `number`. One over a number takes half a digit more than that number."""
    for digits in range(1, _MANY_DIGITS):
        if _fits_in_digits(number, digits):
            return digits
        if _fits_in_digits(1 / number, digits):
            return digits + 0.5
    return _MANY_DIGITS


def _fits_in_digits(number: float, digits: int) -> bool:
    rounded = float(f"{number:.{digits}g}")
    return _is_close(rounded, number)
