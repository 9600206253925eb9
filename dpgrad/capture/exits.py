"""The calls by which a traced tensor is shown, copied or taken out of torch."""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.tracing.escapes import note_escape
from dpgrad.tracing.lent_memory import note_lent
from dpgrad.tracing.tracer import untraced

# These take a tensor's values out of torch.
_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__reduce_ex__)
#: These depend on the class of their argument, so they are made on a plain tensor.
PLAIN_CALLS = frozenset({*_ESCAPES, Tensor.__repr__, Tensor.__format__})
#: These let other code read or write a tensor's memory.
POINTER_CALLS = frozenset(
    {Tensor.data_ptr, Tensor.__dlpack__, Tensor.storage, Tensor.untyped_storage}
    | {Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]
)
#: These replace each element by the result of a Python function.
ELEMENT_CALLS = frozenset({Tensor.apply_, Tensor.map_, Tensor.map2_})
#: These convert a tensor to a Python number.
NUMBER_CALLS = frozenset({Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__})


def call_on_elements(func: Any, args: tuple[Any, ...]) -> Tensor:
    """Make one of `ELEMENT_CALLS`, which torch refuses for a `Watched` tensor."""
    with disable_torch_function(), untraced():
        for tensor in tensors_in(args):
            note_escape(tensor)
        note_lent(args[0])
        *tensors, element_function = args
        plain_aliases = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        func(*plain_aliases, element_function)
    return args[0]


def call_on_plain_alias(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one of `PLAIN_CALLS` as if its tensor had never been traced."""
    tensor = args[0]
    with disable_torch_function(), untraced():
        if func in _ESCAPES:
            note_escape(tensor)
        if func in (Tensor.numpy, Tensor.__array__):
            note_lent(tensor)
        if not getattr(tensor, "only_reports", False):
            return func(*args, **kwargs)
        if tensor.grad_fn is None:
            plain = tensor.detach().requires_grad_(tensor.requires_grad)
        else:
            with torch.enable_grad():  # The copy must have a history too, as `repr` shows it.
                plain = tensor.clone()
        for name, value in vars(tensor).items():
            if not name.startswith("_dpgrad"):  # The user's own attributes are kept.
                vars(plain)[name] = value
        return func(plain, *args[1:], **kwargs)


def copy_of(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Return a deep copy of `tensor`, made with operators that the tracer can follow."""
    if not tensor.is_leaf or not getattr(tensor, "only_reports", False):
        return Tensor.__deepcopy__(tensor, memo)  # For a tensor with a history, this raises torch's own error.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
