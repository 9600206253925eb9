"""The plain numbers by which a model's call has multiplied or divided its records.

A count that Python has added up over the batch, as in `loss / sum(len(boxes) for boxes in targets)`, has no tag. Its
effect on a loss can be too small to measure. But the number itself changes if the model is run on other records.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.scope import Scale, Scope, current
from dpgrad.tracing.shares import part_of
from dpgrad.tracing.tags import Pooled, Tag, is_private

# People add up to this much to a count, to keep it from being zero.
_LARGEST_EPSILON = 1.01e-3


def note_scale(tensor: Tensor, tag: Tag | None, number: float | Tensor, divides: bool) -> None:
    """Note that `tensor`, which has `tag`, is scaled by `number`, if Python may have read from the records."""
    scope = current.scope
    if scope is None or scope.batch is None or not (scope.escapes or scope.batch.whole.parts):
        return
    if isinstance(number, Tensor):
        if not number.is_cpu or number.numel() != 1 or number.is_complex():  # Reading from a device would wait.
            return
        number = number.item()
    if not abs(number) > 0:  # A zero or a NaN.
        return
    part = part_of(tag)
    position = part.positions[0] if part is not None and part.size == 1 else None
    divisor = abs(number) if divides else 1 / abs(number)
    scope.scales.append(Scale(position, divisor, divides and isinstance(tag, Pooled), tensor.requires_grad))


def note_scales_of(call: Operation, inputs: list[Input], constants: list[Constant]) -> None:
    """Do `note_scale` for an operator that the tracer has seen."""
    name = call.operator.name
    if name not in ("mul", "div") or len(inputs) != 1 or not is_private(inputs[0].tag):
        return
    given = inputs[0]
    numbers: list[float | Tensor] = [*call.numbers, *(constant.tensor for constant in constants)]
    for number in numbers:
        note_scale(given.tensor, given.tag, number, divides=name == "div" and given.name == "self")


def _as_count(divisor: float) -> int | None:
    """Return the count above one that `divisor` may be."""
    if not 1.5 < divisor < 2**53:
        return None
    return round(divisor) if abs(divisor - round(divisor)) <= _LARGEST_EPSILON else None


def _divisors_by_position(scales: Iterable[Scale]) -> dict[int | None, set[float]]:
    divisors: dict[int | None, set[float]] = {}
    for scale in scales:
        divisors.setdefault(scale.position, set()).add(scale.divisor)
    return divisors


def common_counts(scales: Sequence[Scale]) -> set[int]:
    """Return the whole numbers that have divided the gradients of several records, at once or one after the other."""
    by_position = _divisors_by_position(scale for scale in scales if scale.has_gradient)
    divisors = by_position.pop(None, set())
    if len(by_position) > 1:
        divisors |= set.intersection(*by_position.values())
    return {count for count in map(_as_count, divisors) if count is not None}


def divisors_of_all(scope: Scope, size: int) -> set[float]:
    """Return what a call has divided all its `size` records by, without the numbers that may be each record's own."""
    by_position = _divisors_by_position(scope.scales)
    at_once = by_position.pop(None, set())
    if len(by_position) < size or scope.escapes:
        return at_once
    readings = scope.readings.values()
    sizes_read = [each.sizes for each in readings if each.sizes]
    if sizes_read and len({each.digest for each in readings}) == 1:
        return at_once  # Any function of a record's own sizes would be the same for all.
    sizes_of_all = set.intersection(*sizes_read) if sizes_read else set()
    return at_once | (set.intersection(*by_position.values()) - sizes_of_all)


def divides_total_by_count(scales: Sequence[Scale], size: int) -> bool:
    """Return whether a total over records is divided by a whole number other than `size`."""
    counts = {_as_count(scale.divisor) for scale in scales if scale.divides_total and scale.has_gradient}
    return bool(counts - {None, size})


def scales_follow_others(
    traced: Sequence[Scale], original: Sequence[Scale], changed: Sequence[Scale], kept: Iterable[int]
) -> bool:
    """Return whether the records at the `kept` positions got another scale once the others had been replaced.

    `traced` is from the real call, which shows what reaches a gradient. `original` is from a repeat of it. In the run
    that gave `changed`, the other records were copies from the same batch. So every constant that some record calls
    for is in `original`, and a new number can only have been computed from the batch as a whole.
    """
    with_gradient = _divisors_by_position(scale for scale in traced if scale.has_gradient)
    before, after = _divisors_by_position(original), _divisors_by_position(changed)
    for position in (None, *kept):
        old, new = before.get(position, set()), after.get(position, set())
        if new - old and (old - new) & with_gradient.get(position, set()):
            return True
    return False
