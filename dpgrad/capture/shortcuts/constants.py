"""The shortcut for the calls with which models make their positions and masks, in which no record takes part."""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad.capture.shortcuts.operands import Shortcut, are_options, is_constant
from dpgrad.tracing.origins import origin_of
from dpgrad.tracing.tags import Batch


def _is_plain_constant(value: Any) -> bool:
    """Return whether `value` is a constant without an origin, which the tracer would have to pass on."""
    return is_constant(value) and origin_of(value) is None and value.numel() > 0


def on_constants(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call on constants that draws no random numbers. The tracer would leave no note on its result."""
    for value in (*args, *kwargs.values()):
        is_list_of_tensors = type(value) in (list, tuple) and tensors_in(value)
        if is_list_of_tensors:
            is_accepted = all(map(_is_plain_constant, value))
        else:
            is_accepted = are_options((value,)) or _is_plain_constant(value)
        if not is_accepted:
            return None
    return func(*args, **kwargs)


_NAMES = ("cumsum", "diff", "all", "any", "tril", "triu", "outer")

#: The calls that have no other shortcut. Those on rows try `on_constants` themselves.
CONSTANT_SHORTCUTS: dict[Any, Shortcut] = {
    **{getattr(owner, name): on_constants for owner in (torch, Tensor) for name in _NAMES},
    **dict.fromkeys((torch.arange, torch.ones, torch.zeros, torch.full, Tensor.__bool__), on_constants),
}
