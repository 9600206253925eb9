"""What Python has seen of single records: the sizes of their tensors, and the truth of conditions on them.

Code may treat two records differently because of that, as in `loss / len(boxes)`. If it has seen the same in both, only
their places in the batch can have told them apart.
"""

from collections.abc import Iterable

from torch import Tensor

from dpgrad.tracing.operation import Input
from dpgrad.tracing.scope import Scope, current
from dpgrad.tracing.shares import part_of
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Readings

# So many of a record's sizes are kept in the order in which they were read.
_MOST_IN_ORDER = 256


def _readings_of(part: Batch | None) -> list[Readings]:
    """Return where to note a reading of `part`: with the part itself, and with the running call of a model."""
    if part is None:
        return []
    scope = current.scope
    if scope is None or scope.batch is part:
        return [part.readings]
    return [part.readings, scope.readings.setdefault(part, Readings())]


def _single_record_of(tensor: Tensor) -> Batch | None:
    part = part_of(tag_of(tensor))
    return part if part is not None and part.size == 1 else None


def note_sizes(tensor: Tensor, sizes: int | Iterable[int]) -> None:
    """Note that Python has read one or all `sizes` of `tensor`, if that is of a single record."""
    values = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
    if not all(type(value) is int for value in values):
        return
    for readings in _readings_of(_single_record_of(tensor)):
        readings.sizes.update(values)
        readings.digest = hash((readings.digest, values))
        if len(readings.first_sizes) < _MOST_IN_ORDER:
            readings.first_sizes += values


def unequal_size_totals(batch: Batch) -> set[int]:
    """Return what Python gets if it adds up a size that it has read of each record, and in which they differ."""
    read = [part.readings.first_sizes for part in batch.parts if part.size == 1]
    if len(read) != batch.size:
        return set()
    return {sum(sizes) for sizes in zip(*read, strict=False) if len(set(sizes)) > 1}


def note_flag(tensor: Tensor, value: object) -> None:
    """Note that Python has read the `value` of a condition, if that is on a single record."""
    for readings in _readings_of(_single_record_of(tensor)):
        readings.flags = hash((readings.flags, value))


def note_empty_selection(inputs: list[Input]) -> None:
    """Note that a call has picked nothing from its `inputs`, if they are of a part and have gradients."""
    scope = current.scope
    for given in inputs:
        part = part_of(given.tag)
        is_inside_its_call = scope is not None and scope.batch is part  # Such a call counts as one step.
        if given.tensor.requires_grad and not is_inside_its_call:
            for readings in _readings_of(part):
                readings.selected_nothing = True


def leave_to_probe(scope: Scope) -> bool:
    """Return whether the probe is to judge a difference in how a model's call has treated its records."""
    is_left = tells_records_apart(scope)
    scope.relies_on_probe |= is_left
    return is_left


def tells_records_apart(scope: Scope) -> bool:
    """Return whether a model's call has seen any difference between its records. If so, it will be probed."""
    if not scope.records_differ:
        seen = {(each.digest, each.flags) for each in scope.readings.values()}
        scope.records_differ = len(seen) > 1 or any(each.selected_nothing for each in scope.readings.values())
    return scope.records_differ or bool(scope.escapes)
