"""Running any model on the stand-ins for an empty draw of lone records.

`run_empty` gives a model two records, and cuts them out of its results by their tags. A model that needs no rules may
lose those tags, or may take only one record. No gradient of the stand-ins is used, so here sizes may serve as tags.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import children, find_tensors, map_tensors, replaced
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.stand_ins import RECORDS
from dpgrad.capture.traced_tensors import follow
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Rows, leading_rows


def run_on_stand_ins(forward: Forward, axis: int, once: bool, scope: Scope, arguments: Any) -> Any:
    """Return the model's result, with rows wherever it seems to have some for the stand-ins.

    `axis` is the one that `batch_first` declares. With `once`, the model may not be called a second time.
    """
    filler = scope.batch
    if filler is None or filler.fills is None:
        return forward(scope, arguments)
    try:
        result = forward(scope, arguments)
    except Exception as error:
        if once or isinstance(error, DpgradError):
            raise
        # The model may be written for one record, as with `x.item()` or `x.squeeze(0)`.
        result = _on_first_record(forward, scope, arguments)
        with disable_torch_function():
            return map_tensors(lambda out: _doubled(out, axis, filler), result)
    return _with_lost_rows(result, axis, filler, None if once else partial(_on_first_record, forward, scope, arguments))


def _on_first_record(forward: Forward, scope: Scope, arguments: Any) -> Any:
    """Return the model's result on only the first of the stand-ins."""
    assert scope.batch is not None
    with disable_torch_function():
        first_only = _first_record(arguments, scope.batch)
    return forward(scope, first_only)


def _first_record(value: Any, filler: Batch) -> Any:
    """Return a model's arguments with only the first of the stand-ins."""
    if isinstance(value, Tensor):
        rows = tag_of(value)
        if not isinstance(rows, Rows) or rows.axis is None:
            return value
        half = value.narrow(rows.axis, 0, value.shape[rows.axis] // RECORDS).clone()
        set_tag(half, Rows(filler, axis=None))
        return follow(half)
    if type(value) is list and not value:
        return _first_text(filler)
    if type(value) in (list, tuple) and _has_an_item_per_record(value):
        return value[:1]
    items = children(value) or {}
    firsts = {key: _first_record(item, filler) for key, item in items.items()}
    return replaced(value, {key: first for key, first in firsts.items() if first is not items[key]})


def _first_text(filler: Batch) -> list[str]:
    """Return one stand-in's text, for a model that tokenizes. No tag shows which empty list was made from the text."""
    assert filler.fills is not None
    for stand_in in filler.fills.stand_ins:
        if type(stand_in.full) in (list, tuple) and stand_in.full and isinstance(stand_in.full[0], str):
            return [stand_in.full[0]]
    return []


def _has_an_item_per_record(items: Any) -> bool:
    """Return whether each of `items` has the tensors of one stand-in, in order."""
    if len(items) != RECORDS:
        return False
    for record, item in enumerate(items):
        tags = [tag_of(tensor) for tensor in find_tensors(item)]
        own_place = range(record, record + 1)
        if not tags or not all(isinstance(tag, Rows) and tag.batch.positions == own_place for tag in tags):
            return False
    return True


def _record_axis(out: Tensor, axis: int) -> int | None:
    """Return the axis on which a result may have records, or None if it cannot have any."""
    if out.ndim == 0 or out.layout is not torch.strided or out.is_nested:
        return None
    return min(axis, out.ndim - 1)


def _as_rows(out: Tensor, axis: int, filler: Batch) -> Tensor:
    """Return a copy of `out` that is tagged with the stand-ins' rows on `axis`."""
    copy = out.clone(memory_format=torch.contiguous_format)
    set_tag(copy, leading_rows(filler, axis, inner=out.shape[axis] // RECORDS))
    return copy


def _has_lost_rows(out: Tensor, declared_axis: int) -> bool:
    """Return whether a result on the stand-ins may have rows for them that the tracer has not followed."""
    if _record_axis(out, declared_axis) is None or not out.numel():
        return False
    tag = tag_of(out)
    return isinstance(tag, Mixed) or (tag is None and out.grad_fn is not None)


def _with_lost_rows(result: Any, declared_axis: int, filler: Batch, on_one: Callable[[], Any] | None) -> Any:
    """Return a `result` on two stand-ins with the rows that it has lost. `on_one` returns the result on one of them."""
    with disable_torch_function():
        outputs = find_tensors(result)
        lost = {id(out) for out in outputs if _has_lost_rows(out, declared_axis)}
    if not lost:
        return result
    shapes_on_one: dict[int, torch.Size] = {}
    if on_one is not None:
        with suppress(Exception):  # The model need not take one record, nor return as many tensors for it.
            shapes_on_one = {id(out): one.shape for out, one in zip(outputs, find_tensors(on_one()), strict=True)}

    def with_rows(out: Tensor) -> Tensor:
        axis = _axis_of_stand_ins(out, shapes_on_one.get(id(out)), declared_axis) if id(out) in lost else None
        return out if axis is None else _as_rows(out, axis, filler)

    with disable_torch_function():
        return map_tensors(with_rows, result)


def _axis_of_stand_ins(out: Tensor, shape_on_one: torch.Size | None, declared_axis: int) -> int | None:
    """Return the axis that is twice as long as for one stand-in. Without that shape, go by the declared axis."""
    if shape_on_one is not None and len(shape_on_one) == out.ndim:
        return next((axis for axis, size in enumerate(shape_on_one) if out.shape[axis] == RECORDS * size), None)
    axis = _record_axis(out, declared_axis)
    return axis if axis is not None and out.shape[axis] % RECORDS == 0 else None


def _doubled(out: Tensor, declared_axis: int, filler: Batch) -> Tensor:
    """Return a result on one stand-in as it would be on two, if it has one row."""
    axis = _record_axis(out, declared_axis)
    is_constant = tag_of(out) is None and out.grad_fn is None
    if axis is None or out.shape[axis] != 1 or is_constant:
        return out
    return _as_rows(torch.cat([out] * RECORDS, axis), axis, filler)
