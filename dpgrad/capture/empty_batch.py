"""A model's result for an empty batch.

Many models cannot take an empty batch, as with `x.view(len(x), -1)`. So the model runs on two records that stand in
(see `stand_ins.py`), and those records are then cut out of its result.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, find_tensors, replaced
from dpgrad._base.torch_private import BATCH_SHAPE, disable_torch_function
from dpgrad.capture.fill_gaps import filled_arguments
from dpgrad.capture.recomputation import outside_checkpoint
from dpgrad.capture.stand_ins import RECORDS
from dpgrad.capture.traced_tensors import watch
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, is_private, leading_rows

# In place of the model's result on the empty batch itself, where there is none.
_UNKNOWN = object()


def run_empty(forward: Forward, scope: Scope, arguments: Any, once: bool) -> Any:
    """Run the model on two records that stand in, and return its result with those records cut out.

    With `once`, the model may not be called a second time.
    """
    with outside_checkpoint():
        return _run_and_cut(forward, scope, arguments, once)


def _run_and_cut(forward: Forward, scope: Scope, arguments: Any, once: bool) -> Any:
    assert scope.batch is not None
    attributes_before = {layer: dict(vars(layer)) for layer in scope.root.modules()}
    outcome = _run_on_stand_ins(forward, scope, arguments, once)
    if outcome is None:
        return forward(scope, arguments)
    result, escaped = outcome
    cutter = _Cutter(scope.batch, escaped)
    with disable_torch_function():
        is_ambiguous = cutter.has_ambiguous_parts(result)
    direct_result = _UNKNOWN
    if is_ambiguous and not once:
        with suppress(Exception):  # The model need not take an empty batch.
            direct_result = forward(Scope(scope.root, scope.batch, traced=True), arguments)
    with disable_torch_function():
        for layer, before in attributes_before.items():
            _cut_attributes(layer, before, scope.batch)
        return cutter.cut(result, direct_result)


def _run_on_stand_ins(forward: Forward, scope: Scope, arguments: Any, once: bool) -> tuple[Any, bool] | None:
    """Return the model's result, and whether values of the records left torch.

    Return None if the model fails on every way of filling its arguments.
    """
    assert scope.batch is not None
    filler = Batch(RECORDS, fills=scope.batch, row_counts=scope.batch.row_counts)
    attempts = filled_arguments(scope.root, arguments, filler)
    while True:
        with disable_torch_function():  # The generator computes with tagged tensors, which must not be traced.
            filled = next(attempts, None)
        if filled is None:
            return None
        filler_scope = Scope(scope.root, filler, traced=True)
        try:
            result = forward(filler_scope, filled)
        except Exception as error:
            if once or isinstance(error, DpgradError):
                raise
        else:
            return result, bool(filler_scope.escapes)


def _cut_attributes(layer: nn.Module, before: dict[str, Any], empty: Batch) -> None:
    """Cut the records out of the tensors that a layer has kept for the loop, such as features or an auxiliary loss."""
    for name, value in list(vars(layer).items()):
        is_new_tensor = isinstance(value, Tensor) and value is not before.get(name)
        if is_new_tensor and is_private(tag_of(value)):
            vars(layer)[name] = watch(_cut_tagged(value, empty))


def _cut_tagged(tensor: Tensor, empty: Batch) -> Tensor:
    """Return a tagged tensor with no rows if it has a row axis, and otherwise with zeros."""
    tag = tag_of(tensor)
    if tensor.layout is not torch.strided:
        return torch.zeros_like(tensor)
    if isinstance(tag, Rows) and tag.axis is not None:
        cut = tensor.narrow(tag.axis, 0, 0).clone()
    else:
        # Unlike `zeros_like`, this stays in autograd's graph, so that backward() still works on a loss.
        cut = tensor.masked_fill(torch.tensor(True, device=tensor.device), 0)
    set_tag(cut, leading_rows(empty))
    return cut


class _Cutter:
    """Cuts the records that stood in out of a result. If their values `escaped` torch, it may hold some untagged."""

    def __init__(self, empty: Batch, escaped: bool) -> None:
        self._empty = empty
        self._escaped = escaped

    def _is_ambiguous(self, value: Any) -> bool:
        """Return whether `value` has no tag, and may still have rows or values of the records.

        For example, the noise that a diffusion model draws for each record looks just like a constant with two rows.
        """
        if isinstance(value, Tensor):
            looks_constant = tag_of(value) is None and not value.requires_grad and not value.is_nested
            return looks_constant and (self._escaped or RECORDS in value.shape)
        are_numbers = isinstance(value, (list, np.ndarray, np.number, int, float)) and not find_tensors(value)
        return self._escaped and are_numbers

    def has_ambiguous_parts(self, value: Any) -> bool:
        """Return whether `value`, or anything in it, is ambiguous."""
        if isinstance(value, PackedSequence):
            return False
        if self._is_ambiguous(value):
            return True
        items = children(value) or {}
        return any(self.has_ambiguous_parts(item) for item in items.values())

    def cut(self, value: Any, direct: Any = _UNKNOWN) -> Any:
        """Return `value` without the records.

        `direct` is the same part of the model's result on the empty batch itself. Ambiguous values are taken from it.
        """
        if isinstance(value, PackedSequence):
            return self._cut_packed(value)
        if self._is_ambiguous(value):
            if direct is not _UNKNOWN:
                return direct
            if self._escaped:
                return self._blank(value)
        if isinstance(value, Tensor):
            return value if tag_of(value) is None else _cut_tagged(value, self._empty)
        if isinstance(value, list) and _has_an_item_per_record(value):
            return value[:0]
        return self._cut_items(value, direct)

    def _cut_packed(self, packed: PackedSequence) -> PackedSequence:
        data = self.cut(packed.data)
        # These are `batch_sizes`, `sorted_indices` and `unsorted_indices`.
        other_fields = [None if tensor is None else tensor[:0].clone() for tensor in packed[1:]]
        return PackedSequence._make((data, *other_fields))

    def _cut_items(self, container: Any, direct: Any) -> Any:
        items = children(container) or {}
        direct_items = children(direct) or {}
        changes = {}
        for key, item in items.items():
            cut_item = self.cut(item, direct_items.get(key, _UNKNOWN))
            if cut_item is not item:
                changes[key] = cut_item
        if changes and isinstance(container, Distribution) and container.batch_shape[:1] == (RECORDS,):
            changes[BATCH_SHAPE] = torch.Size([0, *container.batch_shape[1:]])
        return replaced(container, changes)

    def _blank(self, value: Any) -> Any:
        """Return an ambiguous `value` with no rows if it has two, and otherwise with zeros."""
        if isinstance(value, list):
            return [] if len(value) == RECORDS else [self.cut(item) for item in value]
        if isinstance(value, Tensor):
            if value.shape[:1] != (RECORDS,) or value.layout is not torch.strided:
                return torch.zeros_like(value)
            no_rows = value[:0].clone()
            set_tag(no_rows, leading_rows(self._empty))
            return no_rows
        if isinstance(value, np.ndarray):
            return value[:0].copy() if value.shape[:1] == (RECORDS,) else np.zeros_like(value)
        return 0.0 if isinstance(value, (float, np.floating)) else 0


def _has_an_item_per_record(items: list[Any]) -> bool:
    """Return whether `items` has the tensors of one record in each item, as a detector's list of boxes does."""
    tags = [tag_of(tensor) for tensor in find_tensors(items)]
    if len(items) != RECORDS or not tags:
        return False
    return all(isinstance(tag, Rows) and tag.axis is None for tag in tags)
