"""Values of the records that leave torch, as with `.item()`, where no tag can follow them. This is called an escape.

Inside a model, the *probe* checks an escape: it runs the model again with other records and compares the results. In
the training loop, any untagged value that could have brought the escaped values back gets a doubt.
"""

from collections.abc import Iterable
from fractions import Fraction
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import disable_torch_dispatch, disable_torch_function
from dpgrad.tracing.joined_rows import is_size
from dpgrad.tracing.loader_memory import LoaderMemory
from dpgrad.tracing.origins import Origin, is_imported, is_public, note_public, origin_of
from dpgrad.tracing.readings import note_flag
from dpgrad.tracing.scope import Read, current, drawn_batch, where
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, Tag, is_private

# How many of the numbers that were read from a whole batch are remembered.
_REMEMBERED = 8
# A fraction with a denominator up to this may turn up twice by chance. Any other number is taken not to.
_SIMPLE_DENOMINATOR = 4096
# People type constants with at most this many digits, or as fractions with at most this denominator.
_TYPED_DIGITS = 5
_TYPED_DENOMINATOR = 256
# People add up to this much to a statistic, to keep it from being zero.
_LARGEST_EPSILON = 1.01e-3
# These turn up both as the largest value in a batch and as constants.
_ROUND_NUMBERS = (-1, 0, 1, 2, 3, 4, 255)
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
_DIVIDED = (
    "The loss was divided by a number that .item() read from the whole batch, such as its count of tokens. Each record "
    "then rescales the others, which ε does not cover. Divide within each record, as "
    "dpgrad.per_record_cross_entropy does."
)


def _loader_memory() -> LoaderMemory | None:
    """Return the memory of the loader whose batch was last worked on, even if that has had its step."""
    draw = None if current.drawn is None else current.drawn.draw
    return None if draw is None else draw.memory


def _remember_exit(how: str, in_bulk: bool, as_reals: bool) -> None:
    """Remember for later steps that values have left torch, unless they look like the logged loss of one record."""
    memory = _loader_memory()
    if memory is None or (memory.left_as_reals if as_reals else memory.left):
        return
    # Beside other records, one record's integer is no total. It may be an id that comes back as an index.
    is_id = not as_reals and current.drawn is not None and current.drawn.size > 1
    if in_bulk or is_id or current.scope is not None or not _has_model_run(current.drawn):
        memory.note_exit(f"{where()} {how}", as_reals)


def _remember_row_size(tensor: Tensor, tag: Tag | None) -> None:
    """Remember for later steps how many values each row of `tensor` has, which has just left torch."""
    memory = _loader_memory()
    if memory is None or tensor.is_nested:
        return
    with disable_torch_function():
        shape = tensor.shape
    has_many_records = isinstance(tag, Rows) and tag.axis is not None
    sizes = [shape[1:].numel()] if has_many_records else [shape[1:].numel(), shape.numel()]
    for size in sizes:
        if size > 1 and size not in memory.left_rows:
            memory.note_rows(size, f"{where()} takes values of the records out of torch")


def _has_model_run(batch: Batch | None) -> bool:
    """Return whether a model has last been called on `batch`, or on public rows beside it."""
    if batch is None or current.last_batch is None:
        return False
    return current.last_batch.whole is batch or bool(batch.public_calls)


def note_out_of_sight(tag: Tag | None, how: str, in_bulk: bool = True, as_reals: bool = True) -> None:
    """Note that values with `tag` may now be where the tracer cannot follow them.

    `how` completes a clause that starts with the place, as in "takes values of the records out of torch". `in_bulk`
    is False for a single number, and `as_reals` is False for integers and booleans.
    """
    scope = current.scope
    _remember_exit(how, in_bulk, as_reals)
    if scope is not None:
        scope.escapes[where()] = None
        scope.left_in_bulk |= in_bulk
        scope.left_as_reals |= in_bulk and as_reals
        return
    batch = drawn_batch(tag)
    if batch is not None and batch.left is None:
        batch.left = f"{where()} {how}"


def note_escape(tensor: Tensor, number: Any = None) -> None:
    """Note that `tensor` becomes Python or NumPy values. `number` is its value, if it has just one."""
    tag = tag_of(tensor)
    if isinstance(tag, Rows):
        tag.batch.used = True
    is_one_number = tensor.numel() == 1
    is_one_flag = is_one_number and tensor.dtype is torch.bool
    if is_one_flag and number is not None:
        note_flag(tensor, number)
        if is_private(tag) and current.drawn is not None:
            current.drawn.has_read_flags = True
    if not is_private(tag) or is_one_flag or is_size(tensor, tag):
        return

    is_whole_batch_number = is_one_number and not isinstance(tag, Rows)
    if is_whole_batch_number and current.scope is None:
        # Most loops read such a number for a log, so it is noted apart from other escapes.
        batch = drawn_batch(tag)
        if batch is not None and batch.number_left is None and _is_statistic(tensor, tag, batch):
            batch.number_left = f"{where()} reads a number from the whole batch"
            if (memory := _loader_memory()) is not None:
                memory.note_exit(batch.number_left, as_reals=True)
    else:
        note_out_of_sight(
            tag, "takes values of the records out of torch", in_bulk=number is None, as_reals=tensor.is_floating_point()
        )
        _remember_row_size(tensor, tag)

    if isinstance(number, (int, float)) and isfinite(number) and not isinstance(tag, Rows):
        _remember_read(number, tag)


def _remember_read(number: float, tag: Tag | None) -> None:
    """Remember a number that was read from a whole batch, so that it is recognised if an operator is given it."""
    terms = tag.terms if isinstance(tag, Pooled) else None
    read = Read(number, where(), is_mixed=isinstance(tag, Mixed), terms=terms)
    current.numbers = [*current.numbers, read][-_REMEMBERED:]
    if (memory := _loader_memory()) is not None:
        memory.note_number(number, read.reader)


def note_coming_back(tensors: Iterable[Tensor]) -> None:
    """Note it if a model that has taken the records out of torch uses one of `tensors`, made outside torch."""
    scope = current.scope
    if scope is None or not scope.left_in_bulk or scope.came_back is not None:
        return
    if any(tensor.numel() and is_imported(tensor) for tensor in tensors):
        scope.came_back = where()


def note_unseen_fill() -> None:
    """Note that a call uses a tensor which no operator has filled, and which may hold any values of the records."""
    note_out_of_sight(None, "reads a tensor that was filled outside of torch's operators")
    scope = current.scope
    if scope is not None and scope.came_back is None:
        scope.came_back = where()


def _is_statistic(number: Tensor, tag: Tag | None, batch: Batch) -> bool:
    """Return whether a number looks as if it is read to compute with, and not for a log.

    Logs read counts, and sums or means once the model has run, such as losses and accuracies.
    """
    if not number.is_floating_point():
        return False
    return isinstance(tag, Mixed) or not _has_model_run(batch)


def _is_simple_fraction(number: float) -> bool:
    """Return whether `number` equals a fraction with a small denominator, as an integer or an accuracy does."""
    return float(Fraction(number).limit_denominator(_SIMPLE_DENOMINATOR)) == number


def looks_computed(number: float, rounding: float = 1e-15) -> bool:
    """Return whether `number` is unlike those that a person types, such as 0.1307 or 1 / 6.

    `rounding` is the relative error with which it is stored.
    """
    if not isfinite(number):
        return False
    has_double_precision = rounding < 1e-12
    if has_double_precision and _is_simple_fraction(number):
        return False
    nearest_decimal = float(f"{number:.{_TYPED_DIGITS}g}")
    nearest_fraction = float(Fraction(number).limit_denominator(_TYPED_DENOMINATOR))
    tolerance = rounding * abs(number)
    return abs(number - nearest_decimal) > tolerance and abs(number - nearest_fraction) > tolerance


def is_pattern(tensor: Tensor) -> bool:
    """Return whether `tensor` is one number repeated, as from `ones`, or counts up from 0, as from `arange`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    with disable_torch_dispatch():
        values = tensor.flatten()
        if (values == values[0]).all():
            return True
        counting = torch.arange(len(values), device=values.device)
        return bool((values == counting).all())


def _may_hold_read_numbers(tensor: Tensor) -> bool:
    """Return whether `tensor` could have been made from the numbers that were read.

    It could if it looks computed and has no more values than were read, or if it has a value close to one of them.
    """
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return False
    rounding = torch.finfo(tensor.dtype).eps / 2
    with disable_torch_dispatch():
        if is_pattern(tensor):
            first_value = tensor.flatten()[0].item()
            return looks_computed(first_value, rounding)
        read_numbers = [read.number for read in current.numbers if looks_computed(read.number)]
        # If the list of reads is full, there may have been any number of them.
        if min(tensor.numel(), _REMEMBERED) <= len(read_numbers):
            first_values = tensor.flatten()[:_REMEMBERED].tolist()
            return any(looks_computed(value, rounding) for value in first_values)
        for number in read_numbers:
            is_close = (tensor - number).abs() <= _LARGEST_EPSILON
            if is_close.any():
                return True
        return False


def may_have_come_back(batch: Batch, value: Any) -> str | None:
    """Return where values left `batch`, if `value`, which has no tag, could have been computed from them.

    A logged number, or a constant that was in use before, is no reason for doubt. A tensor that raises no doubt is
    remembered as such a constant.
    """
    exit_ = batch.left or batch.number_left
    if not isinstance(value, Tensor):
        if batch.left and isinstance(value, np.number):
            return exit_
        if exit_ and isinstance(value, float) and looks_computed(value):
            return exit_
        return None

    if isinstance(value, nn.Parameter) or not value.numel():
        return None
    if origin_of(value) is Origin.BLANK:
        return exit_ or "a tensor is filled outside of torch's operators"
    if exit_ is not None and not is_public(value):
        # After whole tensors have left, any values could be theirs. After single numbers, only some could.
        if batch.left and not is_pattern(value):
            return exit_
        if _may_hold_read_numbers(value):
            return exit_
    note_public(value, batch)
    return None


def check_for_read_numbers(operator: str, numbers: Iterable[float], has_gradient: bool) -> Mixed | None:
    """Return the tag of a call that has, among its Python `numbers`, one that was read from the whole batch.

    A simple number, such as a count, may be equal by chance, so it gives no tag. If a value that has a gradient is
    divided by one, that is reported instead, but only if the count is larger than the batch. A smaller one too often
    equals a constant of the loss, as the number of right predictions in a log may.
    """
    reads = {read.number: read for read in current.numbers}
    for number in numbers:
        if not isfinite(number):
            continue
        if number in reads and not _is_simple_fraction(number):
            reader = reads[number].reader
            return Mixed(f"{reader} reads a number from the whole batch with .item(), and `{operator}` uses it")

        if operator == "div":
            divisor = number
        elif operator == "mul" and number != 0:
            divisor = round(1 / number, 6)
        else:
            continue
        batch = None if current.last_batch is None else current.last_batch.whole
        if not has_gradient or divisor not in reads or batch is None or batch.draw is None:
            continue
        if batch.size == 0 or divisor <= batch.size:
            continue
        is_same_for_each_record = divisor % batch.size == 0 and reads[divisor].is_even()
        if not is_same_for_each_record:
            batch.draw.note_broken(_DIVIDED)
    return None


def could_be_read_number(uses: Iterable[tuple[str, float]]) -> bool:
    """Return whether `check_for_read_numbers` might find fault with any of these (operator, number) pairs."""
    reads = {read.number for read in current.numbers}
    batch_size = 0 if current.last_batch is None else current.last_batch.whole.size
    for operator, number in uses:
        if number in reads and not _is_simple_fraction(number):
            return True
        divisor = round(1 / number, 6) if operator == "mul" and number != 0 else number
        if operator in ("mul", "div") and divisor in reads and divisor > batch_size:
            return True
    return False


def reader_of(operator: str, numbers: Iterable[float]) -> str | None:
    """Return where one of a call's Python `numbers` was read from the whole batch. It may be equal by chance."""
    if operator not in _ARITHMETIC:
        return None
    readers = {}
    for read in current.numbers:
        if read.is_mixed and read.number not in _ROUND_NUMBERS:
            readers[read.number] = read.reader
    for number in numbers:
        if number in readers:
            return readers[number]
    return None
