"""The calls by which a traced tensor is shown, copied or taken out of torch."""

from typing import Any

import torch
from torch import Tensor

from dpgrad.tracing.escapes import note_escape
from dpgrad.tracing.lent_memory import note_lent
from dpgrad.tracing.tracer import untraced

_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__reduce_ex__)
#: These look at the class of their argument.
PLAIN_CALLS = frozenset({*_ESCAPES, Tensor.__repr__, Tensor.__format__})
#: These let other code read or write a tensor's memory.
POINTER_CALLS = frozenset(
    {
        Tensor.data_ptr,
        Tensor.__dlpack__,
        Tensor.storage,
        Tensor.untyped_storage,
        Tensor.apply_,
        Tensor.map_,
        Tensor.map2_,
    }
    | {Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]
)


def call_on_plain_alias(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one of `PLAIN_CALLS` as if its tensor had never been traced."""
    tensor = args[0]
    with torch._C.DisableTorchFunction(), untraced():
        if func in _ESCAPES:
            note_escape(tensor)
        if func in (Tensor.numpy, Tensor.__array__):
            note_lent(tensor)
        if not getattr(tensor, "only_reports", False):
            return func(*args, **kwargs)
        if tensor.grad_fn is None:
            plain = tensor.detach().requires_grad_(tensor.requires_grad)
        else:
            with torch.enable_grad():
                plain = tensor.clone()
        vars(plain).update((name, value) for name, value in vars(tensor).items() if not name.startswith("_dpgrad"))
        return func(plain, *args[1:], **kwargs)


def copy_of(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Return a deep copy of `tensor`, made with operators that the tracer can follow."""
    if not tensor.is_leaf or not getattr(tensor, "only_reports", False):
        return Tensor.__deepcopy__(tensor, memo)  # For a tensor with a history, this raises torch's own error.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
