"""Calls that torch refuses for a tensor without elements, though an empty draw or selection must not stop a run."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _ctc_loss(func: Any, log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return log_probs.sum((0, 2)) if kwargs.get("reduction") == "none" else log_probs.sum()


def _reshape(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Work out the -1 in `x.view(len(x), -1)` as it would be for one record."""
    shape = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
    if kwargs or 0 not in shape or -1 not in shape:
        return func(tensor, *args, **kwargs)
    per_record = math.prod(filter(None, tensor.shape))
    known = math.prod(size for size in shape if size > 0)
    return func(tensor, [per_record // known if size == -1 else size for size in shape])


#: Each takes the function, and then its arguments, of which the first is empty.
EMPTY_RULES: dict[Any, Callable[..., Tensor]] = {
    F.ctc_loss: _ctc_loss,
    Tensor.view: _reshape,
    Tensor.reshape: _reshape,
    torch.reshape: _reshape,
}
