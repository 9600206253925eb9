"""A model's result for an empty batch, which many models cannot take, as with `x.view(len(x), -1)`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dpgrad.capture.stand_ins import RECORDS, filled_arguments
from dpgrad.errors import DpgradError
from dpgrad.structures import children, find_tensors, replaced
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, leading_rows


def run_empty(forward: Forward, scope: Scope, arguments: Any, once: bool) -> Any:
    """Run the model on two records that stand in, and cut its result down to none.

    With `once`, the model may not be called a second time.
    """
    assert scope.batch is not None
    filler = Batch(RECORDS, fills=scope.batch)
    attempts = filled_arguments(scope.root, arguments, filler)
    while True:
        with torch._C.DisableTorchFunction():
            filled = next(attempts, None)
        if filled is None:
            return forward(scope, arguments)
        own_scope = Scope(scope.root, filler, traced=True)
        try:
            result = forward(own_scope, filled)
        except Exception as error:
            if once or isinstance(error, DpgradError):
                raise
            continue
        with torch._C.DisableTorchFunction():
            return _cut(result, scope.batch, escaped=bool(own_scope.escapes))


def _cut(value: Any, empty: Batch, escaped: bool) -> Any:
    """Return `value` without the records that stood in. If their values `escaped` torch, it may hold some untagged."""
    if isinstance(value, PackedSequence):
        rest = (None if tensor is None else tensor[:0].clone() for tensor in value[1:])
        return PackedSequence._make((_cut(value.data, empty, escaped), *rest))
    if isinstance(value, Tensor):
        return _cut_tensor(value, empty, escaped)
    if isinstance(value, (list, np.ndarray)) and _has_an_item_each(value, escaped):
        return value[:0].copy()
    items = children(value) or {}
    cut = {key: _cut(item, empty, escaped) for key, item in items.items()}
    return replaced(value, {key: item for key, item in cut.items() if item is not items[key]})


def _cut_tensor(tensor: Tensor, empty: Batch, escaped: bool) -> Tensor:
    tag = tag_of(tensor)
    if isinstance(tag, Rows) and tag.axis is not None:
        nothing = tensor.narrow(tag.axis, 0, 0).clone()
    elif tag is not None:
        nothing = tensor.masked_fill(torch.tensor(True, device=tensor.device), 0)
    elif escaped and not tensor.requires_grad and tensor.shape[:1] == (RECORDS,):
        nothing = tensor[:0].clone()
    else:
        return tensor
    set_tag(nothing, leading_rows(empty))
    return nothing


def _has_an_item_each(items: Any, escaped: bool) -> bool:
    """Return whether `items` has one item for each record, as a detector's boxes or a tagger's paths do."""
    if getattr(items, "ndim", 1) == 0 or len(items) != RECORDS:
        return False
    tags = [tag_of(tensor) for tensor in find_tensors(items)]
    if not tags:
        return escaped
    return all(isinstance(tag, Rows) and tag.axis is None for tag in tags)
