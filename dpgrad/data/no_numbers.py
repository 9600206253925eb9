"""An empty draw's list of labels. From an ordinary empty list `torch.tensor` makes floats, which a loss refuses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.data.no_tensors import NoTensors


class _TypedSequence:
    """Tells `torch.tensor` the type of its items. DLPack is the one protocol that torch asks a sequence for."""

    #: Has the items' type.
    _like: Tensor

    def _as_tensor(self: Any) -> Tensor:
        # The loop may have added items, or made a list of this class itself.
        if len(self) or not hasattr(self, "_like"):
            return torch.tensor(list(self))
        return torch.empty(0, dtype=self._like.dtype, device="cpu")

    def __dlpack__(self, **options: Any) -> Any:
        return self._as_tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._as_tensor().__dlpack_device__()


class NoScalarTensors(_TypedSequence, NoTensors):
    """An empty list of tensors that have one number each."""


class _List(_TypedSequence, list[Any]):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


class _Tuple(_TypedSequence, tuple[Any, ...]):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def no_numbers(empty: list[Any] | tuple[Any, ...], like: Any) -> Any:
    """Return the list or tuple `empty` as one of integers, or of truth values if `like` is one."""
    typed = _List() if isinstance(empty, list) else _Tuple()
    typed._like = torch.empty(0, dtype=torch.bool if isinstance(like, (bool, np.bool_)) else torch.long, device="cpu")
    return typed
