"""The shortcut for a mean cross-entropy, which is the one call that the training loop makes by a shortcut too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.capture.rules.class_losses import mean_of_losses
from dpgrad.capture.shortcuts.operands import Shortcut, are_options, has_only_rows, note_use, plain_rows
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Batch


def _cross_entropy(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The mean loss of [N, C] scores and [N] class indices, without class weights."""
    scores, target = args
    is_plain_mean = kwargs["reduction"] == "mean" and kwargs["size_average"] is None and kwargs["reduce"] is None
    if not is_plain_mean or not are_options(kwargs.values()):
        return None
    rows = plain_rows(scores, batch)
    if rows is None or rows.axis != 0 or scores.ndim != 2 or plain_rows(target, batch) != rows:
        return None
    if target.dtype is not torch.int64 or not has_only_rows(scores) or not has_only_rows(target):
        return None
    in_model = current.scope is not None
    if in_model:
        batch.has_own_loss = True
    note_use(batch)
    # Autograd saves the target, and a `Watched` one would report the backward pass's operators.
    arguments = {**kwargs, "target": target.detach(), "reduction": "none"}
    losses = func(scores, **arguments)
    return follow(mean_of_losses(func, losses, rows, arguments, in_model))


LOSS_SHORTCUTS: dict[Any, Shortcut] = {F.cross_entropy: _cross_entropy}
