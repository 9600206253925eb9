"""A model's result for an empty batch, which many models cannot take, as with `x.view(len(x), -1)`."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, find_tensors, replaced
from dpgrad._base.torch_private import BATCH_SHAPE, disable_torch_function
from dpgrad.capture.stand_ins import RECORDS, filled_arguments
from dpgrad.capture.traced_tensors import watch
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, is_private, leading_rows

_UNKNOWN = object()


def run_empty(forward: Forward, scope: Scope, arguments: Any, once: bool) -> Any:
    """Run the model on two records that stand in, and cut its result down to none.

    With `once`, the model may not be called a second time.
    """
    assert scope.batch is not None
    attributes = {layer: dict(vars(layer)) for layer in scope.root.modules()}
    stood_in = _run_on_stand_ins(forward, scope, arguments, once)
    if stood_in is None:
        return forward(scope, arguments)
    result, escaped = stood_in
    cutter, plain = _Cutter(scope.batch, escaped), _UNKNOWN
    with disable_torch_function():
        is_in_doubt = cutter.has_doubts(result)
    if is_in_doubt and not once:
        with suppress(Exception):  # The model need not take an empty batch.
            plain = forward(Scope(scope.root, scope.batch, traced=True), arguments)
    with disable_torch_function():
        for layer, before in attributes.items():
            _cut_attributes(layer, before, scope.batch)
        return cutter.cut(result, plain)


def _run_on_stand_ins(forward: Forward, scope: Scope, arguments: Any, once: bool) -> tuple[Any, bool] | None:
    """Return the model's result, and whether values of the records escaped torch. None if it takes no stand-ins."""
    filler = Batch(RECORDS, fills=scope.batch)
    attempts = filled_arguments(scope.root, arguments, filler)
    while True:
        with disable_torch_function():
            filled = next(attempts, None)
        if filled is None:
            return None
        own_scope = Scope(scope.root, filler, traced=True)
        try:
            return forward(own_scope, filled), bool(own_scope.escapes)
        except Exception as error:
            if once or isinstance(error, DpgradError):
                raise


def _cut_attributes(layer: nn.Module, before: dict[str, Any], empty: Batch) -> None:
    """Cut the tensors that a layer has kept for the loop, such as its features or an auxiliary loss."""
    for name, value in list(vars(layer).items()):
        if isinstance(value, Tensor) and value is not before.get(name) and is_private(tag_of(value)):
            vars(layer)[name] = watch(_cut_tagged(value, empty))


def _cut_tagged(tensor: Tensor, empty: Batch) -> Tensor:
    tag = tag_of(tensor)
    if tensor.layout is not torch.strided:
        return torch.zeros_like(tensor)
    if isinstance(tag, Rows) and tag.axis is not None:
        nothing = tensor.narrow(tag.axis, 0, 0).clone()
    else:
        nothing = tensor.masked_fill(torch.tensor(True, device=tensor.device), 0)
    set_tag(nothing, leading_rows(empty))
    return nothing


class _Cutter:
    """Takes the records that stood in out of a result. If their values `escaped` torch, it may hold some untagged."""

    def __init__(self, empty: Batch, escaped: bool) -> None:
        self._empty, self._escaped = empty, escaped

    def _is_in_doubt(self, value: Any) -> bool:
        """Return whether `value` has no tag, and may yet have rows or values of the records.

        The noise that a diffusion model draws for each record looks just like a constant with two rows.
        """
        if isinstance(value, Tensor):
            is_plain = tag_of(value) is None and not value.requires_grad and not value.is_nested
            return is_plain and (self._escaped or RECORDS in value.shape)
        are_numbers = isinstance(value, (list, np.ndarray, np.number, int, float)) and not find_tensors(value)
        return self._escaped and are_numbers

    def has_doubts(self, value: Any) -> bool:
        """Return whether anything in `value` is in doubt."""
        if isinstance(value, PackedSequence):
            return False
        return self._is_in_doubt(value) or any(map(self.has_doubts, (children(value) or {}).values()))

    def cut(self, value: Any, plain: Any = _UNKNOWN) -> Any:
        """Return `value` without the records. What is in doubt is taken from `plain`, the model's result on none."""
        if isinstance(value, PackedSequence):
            rest = (None if tensor is None else tensor[:0].clone() for tensor in value[1:])
            return PackedSequence._make((self.cut(value.data), *rest))
        if self._is_in_doubt(value) and plain is not _UNKNOWN:
            return plain
        if self._is_in_doubt(value) and self._escaped:
            return self._blank(value)
        if isinstance(value, Tensor):
            return value if tag_of(value) is None else _cut_tagged(value, self._empty)
        if isinstance(value, list) and _has_an_item_each(value):
            return value[:0]
        items, others = children(value) or {}, children(plain) or {}
        cut = {key: self.cut(item, others.get(key, _UNKNOWN)) for key, item in items.items()}
        changes = {key: item for key, item in cut.items() if item is not items[key]}
        if changes and isinstance(value, Distribution) and value.batch_shape[:1] == (RECORDS,):
            changes[BATCH_SHAPE] = torch.Size([0, *value.batch_shape[1:]])
        return replaced(value, changes)

    def _blank(self, value: Any) -> Any:
        """Return `value` with no rows if it has two, and else with zeros."""
        if isinstance(value, list):
            return [] if len(value) == RECORDS else [self.cut(item) for item in value]
        if isinstance(value, Tensor):
            if value.shape[:1] != (RECORDS,) or value.layout is not torch.strided:
                return torch.zeros_like(value)
            nothing = value[:0].clone()
            set_tag(nothing, leading_rows(self._empty))
            return nothing
        if isinstance(value, np.ndarray):
            return value[:0].copy() if value.shape[:1] == (RECORDS,) else np.zeros_like(value)
        return 0.0 if isinstance(value, (float, np.floating)) else 0


def _has_an_item_each(items: list[Any]) -> bool:
    """Return whether `items` has the tensors of one record in each item, as a detector's boxes are."""
    tags = [tag_of(tensor) for tensor in find_tensors(items)]
    return len(items) == RECORDS and bool(tags) and all(isinstance(tag, Rows) and tag.axis is None for tag in tags)
