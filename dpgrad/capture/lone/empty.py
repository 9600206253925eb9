"""Running any model on the stand-ins for an empty draw of lone records.

`run_empty` gives a model two records, and cuts them out of its results by their tags. A model that needs no rules may
lose those tags, or may take only one record. No gradient of the stand-ins is used, so here sizes may serve as tags.
"""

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
        with disable_torch_function():
            first_only = _first_record(arguments, filler)
        result = forward(scope, first_only)
        with disable_torch_function():
            return map_tensors(lambda out: _doubled(out, axis, filler), result)
    with disable_torch_function():
        return map_tensors(lambda out: _with_rows(out, axis, filler), result)


def _first_record(value: Any, filler: Batch) -> Any:
    """Return a model's arguments with only the first of the stand-ins."""
    if isinstance(value, Tensor):
        rows = tag_of(value)
        if not isinstance(rows, Rows) or rows.axis is None:
            return value
        half = value.narrow(rows.axis, 0, value.shape[rows.axis] // RECORDS).clone()
        set_tag(half, Rows(filler, axis=None))
        return follow(half)
    if type(value) in (list, tuple) and _has_an_item_per_record(value):
        return value[:1]
    items = children(value) or {}
    firsts = {key: _first_record(item, filler) for key, item in items.items()}
    return replaced(value, {key: first for key, first in firsts.items() if first is not items[key]})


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


def _with_rows(out: Tensor, declared_axis: int, filler: Batch) -> Tensor:
    """Return a result on two stand-ins with rows, if the tracer has lost those and its size allows them."""
    tag = tag_of(out)
    axis = _record_axis(out, declared_axis)
    if axis is None or not out.numel():
        return out
    is_mixed_rows = isinstance(tag, Mixed) and out.shape[axis] % RECORDS == 0
    # Without a tag, it may as well be computed from the weights alone, so its size must fit exactly.
    is_untraced_rows = tag is None and out.grad_fn is not None and out.shape[axis] == RECORDS
    return _as_rows(out, axis, filler) if is_mixed_rows or is_untraced_rows else out


def _doubled(out: Tensor, declared_axis: int, filler: Batch) -> Tensor:
    """Return a result on one stand-in as it would be on two, if it has one row."""
    axis = _record_axis(out, declared_axis)
    is_constant = tag_of(out) is None and out.grad_fn is None
    if axis is None or out.shape[axis] != 1 or is_constant:
        return out
    return _as_rows(torch.cat([out] * RECORDS, axis), axis, filler)
