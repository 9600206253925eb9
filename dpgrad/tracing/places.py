"""Whatever treats a record by its place in the batch.

One more record moves the others to new places, so such a loss can change all of their gradients.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import INDEX_PUT_IMPL, TO_COPY, version_of
from dpgrad.tracing.axis_rules import axis_rule
from dpgrad.tracing.index_rules import SELECTION_RULES
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import Origin, origin_of, seems_random
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import is_tagged, notes_on, start_in_slot, writes_to
from dpgrad.tracing.tags import Batch, Rows, by_record, is_even

_TREATMENT, _ALIKE = "_dpgrad_treatment", "_dpgrad_alike"
# These leave a record's values as they are, so it does not matter which records they are applied to.
_NEUTRAL = frozenset({"clone", TO_COPY, "constant_pad_nd", "copy", "cat"})
_GATHERS = ("gather", "scatter")
_SAMPLED_VALUES = 16


def _differs(by_records: Tensor) -> bool:
    """Return whether the entries along axis 0 differ by more than rounding."""
    first = by_records[:1]
    if not by_records.is_floating_point():
        return not bool((by_records == first).all())
    tolerance = min(64 * torch.finfo(first.dtype).eps, 0.02)
    slack = tolerance * first.nan_to_num(0, 0, 0).abs().max()
    same = (by_records == first) | ((by_records - first).abs() <= slack) | (by_records.isnan() & first.isnan())
    return not bool(same.all())


def varies_by_record(tensor: Tensor, rows: Rows) -> bool:
    """Return whether an untagged tensor would give the records different values, if it had `rows`."""
    if rows.axis is None or tensor.layout is not torch.strided or not tensor.numel() or not tensor.stride(rows.axis):
        return False
    # A mask is often used by every layer, and reading it makes a GPU wait.
    version = None if tensor.is_inference() else version_of(tensor)
    key = tensor.shape, tensor.stride(), tensor.storage_offset(), version, rows.axis, rows.inner, rows.slots
    notes = notes_on(tensor)
    if notes.get(_ALIKE) == key:
        return False
    if _differs(by_record(tensor, rows) if is_even(rows) else tensor.movedim(rows.axis, 0)):
        return True
    if version is not None and rows.owners is None and current.scope is not None:
        notes[_ALIKE] = key
    return False


def is_by_place(tensor: Tensor, rows: Rows, batch: Batch, weighs: bool = False) -> bool:
    """Return whether an untagged tensor with `rows` sets records apart by nothing but their place.

    `weighs` says that a gradient flows through the call. One number for each record is then a weight, and is never
    taken on trust for a random draw.
    """
    if origin_of(tensor) is not None or (current.scope is not None and current.scope.escapes):
        return False  # What a model makes of values that it has read is for the probe to judge.
    if not varies_by_record(tensor, rows):
        return False
    assert rows.axis is not None
    numbers = [size for axis, size in enumerate(tensor.shape) if axis != rows.axis and size > 1 and tensor.stride(axis)]
    return (weighs and not numbers) or not seems_random(tensor, batch)


def _lined_up(call: Operation, constant: Constant, given: Input, rows: Rows, out: Tensor) -> Iterator[int]:
    """Yield the axes of `constant` that the operator lines up with the rows of `given`."""
    assert rows.axis is not None
    name, length = call.operator.name, given.tensor.shape[rows.axis]
    axes = [axis for axis, size in enumerate(constant.tensor.shape) if size == length]
    if name in ("cat", "stack") or name.startswith(_GATHERS):
        joined_along = name == "cat" and call.get("dim") % out.ndim == rows.axis
        yield from (axis for axis in axes if axis == rows.axis and not joined_along)
    elif name in ("index_put", INDEX_PUT_IMPL):
        # Values for indices that have a row for each record.
        is_by_row = given.name == "indices" or len(call.get("indices")) > 1
        yield from (axis for axis in axes if constant.name == "values" and axis == rows.axis == 0 and is_by_row)
    elif name in ("masked_select", "masked_scatter"):
        yield from (axis for axis in axes if constant.tensor.ndim - axis == given.tensor.ndim - rows.axis)
    elif axes and name not in SELECTION_RULES and (rule := axis_rule(name, call.operator.pointwise)):
        target = rule(call, given, rows.axis, out)
        as_input = Input(constant.name, constant.tensor, rows)
        yield from (axis for axis in axes if target is not None and rule(call, as_input, axis, out) == target)


def _indices(call: Operation) -> Iterator[tuple[int, Tensor]]:
    """Yield each index of a call that picks or puts rows, with the first axis that it indexes."""
    if "index" in call.values:
        yield call.get("dim") % max(call.get("self").ndim, 1), call.get("index")
        return
    axis = 0
    for index in call.values.get("indices") or ():
        if index is not None:
            yield axis, index
        axis += index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


def row_addresses(call: Operation, inputs: list[Input]) -> Tensor | None:
    """Return the index or mask that says which of the records' rows a call picks or puts, if it has one."""
    rows = next((given.tag for given in inputs if given.name == "self"), None)
    if call.operator.name not in SELECTION_RULES or not isinstance(rows, Rows) or rows.axis is None:
        return None
    earlier = [(axis, index) for axis, index in _indices(call) if axis <= rows.axis]
    if not earlier:
        return None
    axis, index = earlier[-1]
    width = index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
    return index if rows.axis < axis + width else None


def _is_random_index(index: Tensor, batch: Batch, weighs: bool) -> bool:
    return origin_of(index) is Origin.RANDOM or (not weighs and seems_random(index, batch))


def _looks_up_by_place(call: Operation, inputs: list[Input], batch: Batch) -> bool:
    """Return whether each record looks its index up in its own place's row of a table, as in `table[arange(B), y]`."""
    given, table = inputs[0], call.get("self")
    if call.operator.name != "index" or given.name != "indices" or not isinstance(given.tag, Rows):
        return False
    if given.tag.axis is None or origin_of(table) is not None:
        return False
    for axis, index in _indices(call):
        own_axis = given.tag.axis + index.ndim - given.tensor.ndim
        if is_tagged(index) or own_axis < 0 or index.shape[own_axis] != given.tensor.shape[given.tag.axis]:
            continue
        if is_by_place(index, given.tag.on(own_axis), batch) and _differs(table.movedim(axis, 0)):
            return True
    return False


def _indexes_by_place(call: Operation, inputs: list[Input], constants: list[Constant], batch: Batch) -> bool:
    """Return whether untagged indices pick some records and not others, or other entries of each."""
    addresses = row_addresses(call, inputs)
    if addresses is None or not addresses.numel():
        return addresses is None and _looks_up_by_place(call, inputs, batch)
    weighs = any(given.tensor.requires_grad for given in inputs)
    source, rows = next((given.tensor, given.tag) for given in inputs if given.name == "self")
    assert isinstance(rows, Rows) and rows.axis is not None
    untagged = [constant.tensor for constant in constants if constant.name in ("index", "indices")]
    is_untagged = any(addresses is index for index in untagged)
    if addresses.dtype in (torch.bool, torch.uint8):
        start = next(axis for axis, index in _indices(call) if index is addresses)
        return is_untagged and is_by_place(addresses, rows.on(rows.axis - start), batch, weighs)
    if not is_untagged or _is_random_index(addresses, batch, weighs) or (current.scope and current.scope.escapes):
        return False
    owners = rows.row_owners(source.shape[rows.axis])[addresses.cpu()]
    if not is_even(Rows(rows.batch, 0, 1, owners.flatten())):
        return True
    for index in untagged:
        if index is addresses or index.dtype in (torch.bool, torch.uint8) or _is_random_index(index, batch, weighs):
            continue
        spread_owners, entries = torch.broadcast_tensors(owners, index.cpu())
        if _differs(by_record(entries.flatten(), Rows(rows.batch, 0, 1, spread_owners.flatten()))):
            return True
    return False


def uses_places(call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, batch: Batch) -> bool:
    """Return whether one of a call's untagged tensors sets the records apart by their place."""
    if call.operator.name in SELECTION_RULES and _indexes_by_place(call, inputs, constants, batch):
        return True
    given = next((given for given in inputs if isinstance(given.tag, Rows) and given.tag.axis is not None), None)
    if given is None:
        return False
    rows = given.tag
    assert isinstance(rows, Rows)
    weighs = any(each.tensor.requires_grad for each in inputs)
    return any(
        is_by_place(constant.tensor, rows.on(axis), batch, weighs)
        for constant in constants
        for axis in _lined_up(call, constant, given, rows, out)
    )


def _entries(tensor: Tensor) -> tuple[int, ...] | None:
    """Return which of its records' entries a view begins at, unless that is the first, or for the probe to judge."""
    start = None if current.scope is not None and current.scope.escapes else start_in_slot(tensor)
    return start if start and any(start) else None


def treatment_of(tensor: Tensor) -> int:
    """Return a digest of what has been done to some records since they were taken out of their batch."""
    own, writes, entries = notes_on(tensor).get(_TREATMENT, 0), writes_to(tensor), _entries(tensor)
    return hash((own, writes, entries)) if writes or entries else own


def treatment_by(call: Operation, inputs: list[Input], constants: list[Constant]) -> int:
    """Return the digest of a call's result on a part of a batch. Parts that were treated alike have the same."""
    earlier = tuple(treatment_of(given.tensor) for given in inputs)
    if call.operator.name in _NEUTRAL and inputs:
        return max(earlier)
    lists = [
        tuple(value) for value in call.values.values() if type(value) is list and all(type(x) is int for x in value)
    ]
    return hash((call.operator.name, *call.numbers, *lists, earlier, *map(_fingerprint, constants)))


def write_treatment(call: Operation, inputs: list[Input], constants: list[Constant], target: Tensor) -> int:
    """Return the digest of a call that writes to a view of some records."""
    return hash((treatment_by(call, inputs, constants), _entries(target)))


def _fingerprint(constant: Constant) -> Any:
    tensor = constant.tensor
    if origin_of(tensor) is not None or tensor.layout is not torch.strided:
        return None
    return tuple(tensor.flatten()[:_SAMPLED_VALUES].tolist())


def set_treatment(tensor: Tensor, treatment: int) -> None:
    """Give a digest to a tensor that has its storage to itself."""
    notes_on(tensor)[_TREATMENT] = treatment


def rejoins_unlike_parts(inputs: list[Input]) -> bool:
    """Return whether the parts of a batch that a call puts together were treated in different ways."""
    by_part: dict[Batch, list[tuple[int, bool]]] = {}
    for given in inputs:
        if isinstance(given.tag, Rows):
            by_part.setdefault(given.tag.batch, []).append((treatment_of(given.tensor), given.tensor.requires_grad))
    return len({tuple(treatments) for treatments in by_part.values()}) > 1
