"""Values of the records that leave torch, as with `.item()`, where no tag can follow them.

Inside a model, the probe judges them by their results. In the training loop, whatever could have brought them back
gets a doubt.
"""

from collections.abc import Iterable
from fractions import Fraction
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import disable_torch_dispatch
from dpgrad.tracing.origins import Origin, is_imported, is_public, note_public, origin_of
from dpgrad.tracing.scope import Read, current, drawn_batch, where
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, Tag, is_private

_REMEMBERED = 8
# A number that no fraction with a denominator up to this equals does not turn up twice by chance.
_SIMPLE = 4096
# People type constants with at most this many digits, or as fractions with at most this denominator.
_TYPED_DIGITS, _TYPED_DENOMINATOR = 5, 256
# People add up to this much to a statistic, to keep it from being zero.
_EPSILON = 1.01e-3
# These turn up both as the largest value in a batch and as constants.
_ROUND = (-1, 0, 1, 2, 3, 4, 255)
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
_DIVIDED = (
    "The loss was divided by a number that .item() read from the whole batch, such as its count of tokens. Each record "
    "then rescales the others, which ε does not cover. Divide within each record, as "
    "dpgrad.per_record_cross_entropy does."
)


def note_out_of_sight(tag: Tag | None, how: str, in_bulk: bool = True, as_reals: bool = True) -> None:
    """Note that values with `tag` may be where the tracer cannot see. `how` follows the place in a clause."""
    if (scope := current.scope) is not None:
        scope.escapes[where()] = None
        scope.left_in_bulk |= in_bulk
        scope.left_as_reals |= in_bulk and as_reals
    elif (batch := drawn_batch(tag)) is not None and batch.left is None:
        batch.left = f"{where()} {how}"


def note_escape(tensor: Tensor, number: Any = None) -> None:
    """Note that `tensor` becomes Python or NumPy values. `number` is its value, if it has just one."""
    tag = tag_of(tensor)
    if isinstance(tag, Rows):
        tag.batch.used = True
    is_one_number = tensor.numel() == 1
    if not is_private(tag) or (is_one_number and tensor.dtype is torch.bool):
        return
    if current.scope is not None or isinstance(tag, Rows) or not is_one_number:
        in_bulk, as_reals = number is None, tensor.is_floating_point()
        note_out_of_sight(tag, "takes values of the records out of torch", in_bulk, as_reals)
    elif (batch := drawn_batch(tag)) is not None and batch.number_left is None and _is_statistic(tensor, tag, batch):
        batch.number_left = f"{where()} reads a number from the whole batch"
    if isinstance(number, (int, float)) and isfinite(number) and not isinstance(tag, Rows):
        terms = tag.terms if isinstance(tag, Pooled) else None
        is_even = terms is None or bool((terms == terms[0]).all())
        read = Read(number, where(), is_mixed=isinstance(tag, Mixed), is_even=is_even)
        current.numbers = [*current.numbers[1 - _REMEMBERED :], read]


def note_coming_back(tensors: Iterable[Tensor]) -> None:
    """Note it if a model that has taken the records out of torch uses one of `tensors`, made outside torch."""
    scope = current.scope
    if scope is not None and scope.left_in_bulk and scope.came_back is None and any(map(is_imported, tensors)):
        scope.came_back = where()


def _is_statistic(number: Tensor, tag: Tag | None, batch: Batch) -> bool:
    """Return whether a number looks as if it is read to compute with, and not for a log.

    Logs read counts, and sums or means once the model has run, such as losses and accuracies.
    """
    return number.is_floating_point() and (isinstance(tag, Mixed) or current.last_batch is not batch)


def _is_simple_fraction(number: float) -> bool:
    return float(Fraction(number).limit_denominator(_SIMPLE)) == number


def _looks_computed(number: float, rounding: float = 1e-15) -> bool:
    """Return whether `number` is none that a person would type, such as 0.1307 or 1 / 6, to within `rounding`."""
    if not isfinite(number) or (rounding < 1e-12 and _is_simple_fraction(number)):
        return False
    typed = float(f"{number:.{_TYPED_DIGITS}g}"), float(Fraction(number).limit_denominator(_TYPED_DENOMINATOR))
    return all(abs(number - near) > rounding * abs(number) for near in typed)


def _is_pattern(tensor: Tensor) -> bool:
    """Return whether `tensor` is one number repeated, as from `ones`, or counts up from 0, as from `arange`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    with disable_torch_dispatch():
        values = tensor.flatten()
        return bool((values == values[0]).all() or (values == torch.arange(len(values), device=values.device)).all())


def _may_hold_read_numbers(tensor: Tensor) -> bool:
    """Return whether `tensor` could have been made from the numbers that were read.

    It could if it looks computed and has no more values than were read, or if it has a value next to one of them.
    """
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return False
    rounding = torch.finfo(tensor.dtype).eps / 2
    with disable_torch_dispatch():
        if _is_pattern(tensor):
            return _looks_computed(tensor.flatten()[0].item(), rounding)
        numbers = [read.number for read in current.numbers if _looks_computed(read.number)]
        if min(tensor.numel(), _REMEMBERED) <= len(numbers):
            return any(_looks_computed(value, rounding) for value in tensor.flatten()[:_REMEMBERED].tolist())
        return any(bool(((tensor - number).abs() <= _EPSILON).any()) for number in numbers)


def may_have_come_back(batch: Batch, value: Any) -> str | None:
    """Return where values left `batch`, if `value`, which has no tag, could have been computed from them.

    A logged number, or a constant that was in use before, is no reason for doubt.
    """
    exit_ = batch.left or batch.number_left
    if not isinstance(value, Tensor):
        if batch.left and isinstance(value, np.number):
            return exit_
        return exit_ if exit_ and isinstance(value, float) and _looks_computed(value) else None
    if isinstance(value, nn.Parameter) or not value.numel():
        return None
    if origin_of(value) is Origin.BLANK:
        return exit_ or "a tensor is filled outside of torch's operators"
    is_suspect = exit_ is not None and not is_public(value)
    if is_suspect and ((batch.left and not _is_pattern(value)) or _may_hold_read_numbers(value)):
        return exit_
    note_public(value, batch)
    return None


def returning(operator: str, numbers: Iterable[float], learning: bool) -> Mixed | None:
    """Return the tag of a call that has, among its `numbers`, one that was read from the whole batch."""
    reads = {read.number: read for read in current.numbers}
    for number in filter(isfinite, numbers):
        if number in reads and not _is_simple_fraction(number):
            reader = reads[number].reader
            return Mixed(f"{reader} reads a number from the whole batch with .item(), and `{operator}` uses it")
        divisor = number if operator == "div" else round(1 / number, 6) if operator == "mul" and number else None
        batch = current.last_batch
        if not learning or divisor not in reads or batch is None or batch.draw is None:
            continue
        # This may be chance, so it is no ground for a refusal.
        if divisor > batch.size > 0 and (divisor % batch.size or not reads[divisor].is_even):
            batch.draw.note_broken(_DIVIDED)
    return None


def reader_of(operator: str, numbers: Iterable[float]) -> str | None:
    """Return who read from the whole batch a number that a call computes with, though it may be equal by chance."""
    if operator not in _ARITHMETIC:
        return None
    readers = {read.number: read.reader for read in current.numbers if read.is_mixed and read.number not in _ROUND}
    return next((readers[number] for number in numbers if number in readers), None)
