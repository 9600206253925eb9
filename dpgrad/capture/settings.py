"""A model's buffers and plain attributes, by which values that have left torch could come back into it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from dpgrad.tracing.escapes import may_have_come_back
from dpgrad.tracing.scope import drawn_batch
from dpgrad.tracing.storage import is_tagged


def _named_settings(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, layer in root.named_modules():
        for name, value in (*layer._buffers.items(), *vars(layer).items()):
            if type(value) is float or isinstance(value, Tensor):
                yield f"{path}.{name}" if path else name, value


def _fingerprint(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return id(value), None if value.is_inference() else value._version


class Settings:
    """What one model's buffers and attributes were when it was wrapped."""

    def __init__(self, root: nn.Module) -> None:
        self._first = {name: _fingerprint(value) for name, value in _named_settings(root)}

    def doubt(self, root: nn.Module) -> str | None:
        """Return a doubt if the batch has left torch, and a setting that has been changed may hold its values."""
        batch = drawn_batch(None)
        if batch is None or not (batch.left or batch.number_left):
            return None
        for name, value in _named_settings(root):
            is_as_it_was = self._first.get(name) == _fingerprint(value)
            if is_as_it_was or (isinstance(value, Tensor) and is_tagged(value)):
                continue
            if exit_ := may_have_come_back(batch, value):
                return f"{exit_}, and the model's {name!r} has been given a value that dpgrad has not followed"
        return None
