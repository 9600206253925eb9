"""Losses that are averaged within each record, so that no record can rescale another's gradient."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dpgrad.errors import InvalidArgumentError


def per_record_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy of [B, C, ...] logits and [B, ...] class indices, as one term for each record.

    A record's term is the sum of its tokens' losses, each times its class's `weight`, over its number of tokens
    that are not `ignore_index`; with none, it is 0. Class weights stay out of the divisor, where they would
    cancel for a record with one label. `reduction` is "mean", "sum" or "none" over the records.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if input.ndim < 2 or target.shape != input.shape[:1] + input.shape[2:] or target.is_floating_point():
        raise InvalidArgumentError(
            f"per_record_cross_entropy takes [B, C, ...] logits and [B, ...] class indices, not {tuple(input.shape)} "
            f"and {tuple(target.shape)} of {target.dtype}. For [B, T, C] logits, pass logits.transpose(1, 2)."
        )
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    shape = (len(target), target.shape[1:].numel())
    losses = F.cross_entropy(input.movedim(1, -1).flatten(0, -2), target.flatten(), weight, reduction="none", **options)
    terms = losses.view(shape).sum(1) / (target != ignore_index).reshape(shape).sum(1).clamp(min=1)
    return terms if reduction == "none" else getattr(terms, reduction)()
