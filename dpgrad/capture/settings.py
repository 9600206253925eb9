"""Noticing values that have left torch and come back into a model as one of its settings.

A *setting* is a buffer, a frozen parameter, or an attribute that is a float, a NumPy scalar or a constant tensor.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import buffers_of, parameters_of, version_of
from dpgrad.tracing.escapes import may_have_come_back
from dpgrad.tracing.scope import drawn_batch
from dpgrad.tracing.storage import is_tagged
from dpgrad.tracing.tags import Batch

# A write through `.data` leaves a tensor's version as it is. So tensors up to this size are compared by value.
_SMALL = 4096


def _named_settings(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the full name and the value of each setting in a model."""
    for path, layer in root.named_modules():
        for name, value in (*buffers_of(layer).items(), *parameters_of(layer).items(), *vars(layer).items()):
            is_number = isinstance(value, (float, np.generic))
            is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta
            if is_number or (is_plain and not value.requires_grad):
                yield f"{path}.{name}" if path else name, value


def _snapshot(value: Any) -> Any:
    """Return what `_is_unchanged` compares `value` with later."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() <= _SMALL:
        return value.detach().clone()
    version = None if value.is_inference() else version_of(value)
    return id(value), version


def _is_unchanged(value: Any, snapshot: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(snapshot, Tensor):
        if value.shape != snapshot.shape:
            return False
        return torch.allclose(value, snapshot.to(value), rtol=0, atol=0, equal_nan=True)
    now = _snapshot(value)
    return type(now) is type(snapshot) and bool(now == snapshot)


class Settings:
    """What one model's settings were when it was wrapped."""

    def __init__(self, root: nn.Module) -> None:
        self._snapshots = {name: _snapshot(value) for name, value in _named_settings(root)}
        self._trainable = {name for name, parameter in root.named_parameters() if parameter.requires_grad}

    def doubt(self, root: nn.Module) -> str | None:
        """Return a doubt if the batch has left torch, and a setting that has been changed may hold its values."""
        batch = drawn_batch(None)
        if batch is None:
            return None
        where_values_left = batch.left or batch.number_left
        if not where_values_left:
            return None
        for name, value in _named_settings(root):
            if name in self._trainable or _is_unchanged(value, self._snapshots.get(name)):
                continue
            if _may_hold_values_of(batch, value):
                return (
                    f"{where_values_left}, and the model's {name!r} has been given a value that dpgrad has not followed"
                )
        return None

    def rewritten_state(self, root: nn.Module, expected: Collection[str]) -> str | None:
        """Return the name of a saved tensor, other than the `expected`, that has been given values without a tag."""
        for name, value in _named_settings(root):
            if not isinstance(value, Tensor) or name in self._trainable or name in expected or is_tagged(value):
                continue
            if not _is_unchanged(value, self._snapshots.get(name)) and name in root.state_dict(keep_vars=True):
                return name
        return None


def _may_hold_values_of(batch: Batch, changed_setting: Any) -> bool:
    if isinstance(changed_setting, Tensor):
        return not is_tagged(changed_setting)  # If it has a tag, the tracer follows it from here.
    return bool(may_have_come_back(batch, changed_setting))
