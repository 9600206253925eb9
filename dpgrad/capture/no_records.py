"""Replacements for calls that torch refuses on a tensor without elements, so that an empty draw or selection runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _ctc_loss(func: Any, log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the loss of no sequences, still connected to `log_probs`, which is [time, batch, classes]."""
    if kwargs.get("reduction") == "none":
        return log_probs.sum((0, 2))
    return log_probs.sum()


def _reshape(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Reshape an empty tensor, with the -1 in `x.view(len(x), -1)` worked out as it would be for one record."""
    is_one_sequence = len(args) == 1 and isinstance(args[0], (list, tuple))
    shape = args[0] if is_one_sequence else args
    if kwargs or 0 not in shape or -1 not in shape:
        return func(tensor, *args, **kwargs)
    elements_per_record = math.prod(size for size in tensor.shape if size != 0)
    known_elements = math.prod(size for size in shape if size > 0)
    missing_size = elements_per_record // known_elements
    return func(tensor, [missing_size if size == -1 else size for size in shape])


#: Each takes the function, and then its arguments, of which the first is empty.
EMPTY_RULES: dict[Any, Callable[..., Tensor]] = {
    F.ctc_loss: _ctc_loss,
    Tensor.view: _reshape,
    Tensor.reshape: _reshape,
    torch.reshape: _reshape,
}
