"""Losses that are averaged within each record, so that no record can rescale another's gradient."""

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
    """Return a cross-entropy that has one term for each record, which does not depend on the other records.

    A record's term is the sum of its tokens' losses, each times its class's `weight`, divided by its number of tokens
    that are not `ignore_index`. With no such tokens, it is 0. `F.cross_entropy` divides by a total over the whole batch
    instead, so there each record changes the size of the others' gradients.

    Args:
        input: [B, C, ...] logits, for B records and C classes. For [B, T, C] logits, pass `logits.transpose(1, 2)`.
        target: [B, ...] class indices. Class probabilities are not accepted.
        weight: [C] weights of the classes, or None for equal ones. They stay out of the divisor, where they would
            cancel for a record with one label.
        ignore_index: The target of tokens that add no loss and are not counted, such as padding.
        reduction: "mean" or "sum" of the records' terms, or "none" for the terms themselves.
        label_smoothing: The share of each target's probability that is spread over all classes, from 0 to 1.

    Returns:
        A scalar, or a [B] tensor if `reduction` is "none".

    Raises:
        InvalidArgumentError: If `reduction` is none of the three, if the shapes of `input` and `target` do not match,
            or if `target` has a floating-point type.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if input.ndim < 2 or target.shape != input.shape[:1] + input.shape[2:] or target.is_floating_point():
        raise InvalidArgumentError(
            f"per_record_cross_entropy takes [B, C, ...] logits and [B, ...] class indices, not {tuple(input.shape)} "
            f"and {tuple(target.shape)} of {target.dtype}. For [B, T, C] logits, pass logits.transpose(1, 2)."
        )
    records = len(target)
    tokens_per_record = target.shape[1:].numel()
    token_logits = input.movedim(1, -1).flatten(0, -2)  # [B * tokens, C]
    token_losses = F.cross_entropy(
        token_logits,
        target.flatten(),
        weight,
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    totals = token_losses.view(records, tokens_per_record).sum(1)
    token_counts = (target != ignore_index).reshape(records, tokens_per_record).sum(1)
    terms = totals / token_counts.clamp(min=1)
    if reduction == "mean":
        return terms.mean()
    if reduction == "sum":
        return terms.sum()
    return terms
