"""A model's buffers, frozen parameters and attributes, by which values that have left torch could come back into it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import buffers_of, parameters_of, version_of
from dpgrad.tracing.escapes import may_have_come_back
from dpgrad.tracing.scope import drawn_batch
from dpgrad.tracing.storage import is_tagged

# A write through `.data` leaves a tensor's version as it is. So tensors up to this size are compared by value.
_SMALL = 4096


def _named_settings(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, layer in root.named_modules():
        for name, value in (*buffers_of(layer).items(), *parameters_of(layer).items(), *vars(layer).items()):
            is_number = isinstance(value, (float, np.generic))
            is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta
            if is_number or (is_plain and not value.requires_grad):
                yield f"{path}.{name}" if path else name, value


def _record_of(value: Any) -> Any:
    """Return what `_is_as_it_was` compares `value` with later."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() <= _SMALL:
        return value.detach().clone()
    return id(value), None if value.is_inference() else version_of(value)


def _is_as_it_was(value: Any, record: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(record, Tensor):
        return value.shape == record.shape and torch.allclose(value, record.to(value), 0, 0, equal_nan=True)
    now = _record_of(value)
    return type(now) is type(record) and bool(now == record)


class Settings:
    """What one model's settings were when it was wrapped."""

    def __init__(self, root: nn.Module) -> None:
        self._first = {name: _record_of(value) for name, value in _named_settings(root)}
        self._trainable = {name for name, parameter in root.named_parameters() if parameter.requires_grad}

    def doubt(self, root: nn.Module) -> str | None:
        """Return a doubt if the batch has left torch, and a setting that has been changed may hold its values."""
        batch = drawn_batch(None)
        exit_ = batch and (batch.left or batch.number_left)
        if batch is None or not exit_:
            return None
        for name, value in _named_settings(root):
            if name in self._trainable or _is_as_it_was(value, self._first.get(name)):
                continue
            is_suspect = not is_tagged(value) if isinstance(value, Tensor) else may_have_come_back(batch, value)
            if is_suspect:
                return f"{exit_}, and the model's {name!r} has been given a value that dpgrad has not followed"
        return None
