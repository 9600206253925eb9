"""Mean cross-entropy, whose divisor counts tokens or class weights over the whole batch."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.torch_private import dual_level, in_backward, in_function_transform
from dpgrad.grad_samplers.sample_grads import widen
from dpgrad.tracing.factors import MEAN, pooled_from, set_terms
from dpgrad.tracing.known_values import known_values
from dpgrad.tracing.late_checks import EvenDivisors
from dpgrad.tracing.lone import is_lone
from dpgrad.tracing.propagation import divisors_of, uneven_divisors
from dpgrad.tracing.recipes import note_pooling
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.shares import Share, part_of, set_shares
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, Tag, by_record
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.treatments import set_treatment, treatment_of

#: The losses that `class_loss` computes, with their signatures.
CLASS_LOSSES = {func: inspect.signature(func) for func in (F.cross_entropy, F.nll_loss)}
#: None in a torch that lacks it.
LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)
_CANCELLED = (
    "A mean cross-entropy outside the model divides by the total of its class weights, so they cancel for a batch of "
    "one record. Use dpgrad.per_record_cross_entropy, in which they count."
)


def class_loss(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Compute one of `CLASS_LOSSES`, and tag the result.

    Inside a model, whose code the user cannot change, its mean is taken within each record and then over the
    records. Elsewhere it is left as the user wrote it, and mixes records unless all have the same divisor.
    """
    arguments = unreduced_arguments(func, args, kwargs)
    if arguments is None:
        return func(*args, **kwargs)
    input_rows = tag_of(arguments["input"])
    if not isinstance(input_rows, Rows) or not input_rows.batch.size:
        return func(*args, **kwargs)
    if current.scope is not None:
        input_rows.batch.has_own_loss = True
    in_model = _is_in_model(input_rows.batch)
    if input_rows.batch.whole.size == 1 and not in_model:
        _note_cancelled_weights(input_rows.batch, arguments)
        return func(*args, **kwargs)

    losses = func(**arguments)
    rows = tag_of(losses)
    if not isinstance(rows, Rows):
        return losses.mean()
    with untraced():
        return mean_of_losses(func, losses, rows, arguments, in_model)


def mean_of_losses(func: Any, losses: Tensor, rows: Rows, arguments: dict[str, Any], in_model: bool) -> Tensor:
    """Return the tagged mean of the tokens' `losses`, which `func(**arguments)` gave. The tracer must be off."""
    tag = _tag_of_mean(rows, f"`{func.__name__}` in {where()}")
    has_one_token_each = rows.axis is not None and rows.owners is None and losses.numel() == rows.batch.size
    # In a joined batch, the user has no way to tell the records' rows apart. Class weights would cancel, though.
    is_joined = rows.batch.row_counts is not None and arguments["weight"] is None and losses.requires_grad
    if in_model or is_joined:
        # A token that is not counted has a loss of 0, so dividing by a count of one or none changes nothing.
        loss = _mean(losses) if has_one_token_each else _mean_within_records(losses, rows, arguments)
    else:
        loss, tag = _outside_mean(func.__name__, losses, rows, arguments, tag, has_one_token_each)
    set_tag(loss, None if rows.guess else tag)
    if part_of(tag) is not None:
        set_treatment(loss, treatment_of(losses))
    if isinstance(tag, Pooled):
        set_terms(loss, pooled_from(MEAN, rows))
        # The scores are left out, since this would keep them in memory.
        counting = (arguments["target"], None if in_model else arguments["weight"], arguments["ignore_index"])
        note_pooling(loss, rows, partial(_portions_of_mean, losses, rows, *counting), [arguments["target"]])
        if part_of(rows) is not None:
            set_shares(loss, (Share(rows.batch, treatment_of(losses), MEAN),))
    return loss


def _portions_of_mean(losses: Tensor, rows: Rows, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return [B]: each record's portion of `mean_of_losses`. Outside a model, all have the same divisor."""
    divisors = _record_totals(divisors_of(target, weight, ignore_index), rows)
    portions = _record_totals(widen(losses), rows) / (divisors * rows.batch.size)
    return portions.masked_fill(divisors == 0, 0)


def _outside_mean(
    name: str, losses: Tensor, rows: Rows, arguments: dict[str, Any], tag: Tag, has_one_token_each: bool
) -> tuple[Tensor, Tag]:
    """Return torch's own mean of the `losses` of the call `name`, with `tag` unless the records' divisors differ."""
    weight = arguments["weight"]
    target = known_values(arguments["target"]) if weight is None else None
    if target is None:
        target = arguments["target"]
    token_divisors = divisors_of(target, weight, arguments["ignore_index"])
    if has_one_token_each and weight is None and target.is_cpu and bool(token_divisors.all()):
        return _mean(losses), tag

    divisors = _record_totals(token_divisors, rows)
    uneven = uneven_divisors(name, weight is not None)
    checks = rows.batch.late_checks
    # A custom Function would need rules of its own for torch.func and for forward-mode gradients.
    is_plain_pass = not in_function_transform() and dual_level() < 0 and not divisors.requires_grad
    if not divisors.is_cpu and checks is not None and is_plain_pass and isinstance(tag, Pooled):
        assumption = EvenDivisors((divisors != divisors[0]).any(), uneven.reason, checks)
        loss = _MeanIfEven.apply(_record_totals(widen(losses), rows), divisors, assumption, rows.batch.whole)
        return loss.to(losses.dtype), replace(tag, assumptions=(assumption,))
    loss = (widen(losses).sum() / divisors.sum()).to(losses.dtype)
    return loss, tag if bool((divisors == divisors[0]).all()) else uneven


class _MeanIfEven(torch.autograd.Function):
    """The sum of the records' `totals` over that of their `divisors`, in which no record rescales another's gradient.

    Each record gets the gradient of its own total over its own divisor. That is the true one if the divisors are even.
    """

    @staticmethod
    def forward(ctx: Any, totals: Tensor, divisors: Tensor, assumption: EvenDivisors, batch: Batch) -> Tensor:
        ctx.save_for_backward(divisors)
        ctx.unread_checks = batch.unread_checks
        ctx.assumption = assumption
        return totals.sum() / divisors.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (divisors,) = ctx.saved_tensors
        if ctx.assumption.has_failed:  # The pass is known to mix records, and trains no private model.
            return (grad / divisors.sum()).expand(len(divisors)), None, None, None
        if ctx.assumption.has_failed is None:
            ctx.unread_checks.append(ctx.assumption.as_unread())
        record_grads = grad / (divisors * len(divisors))
        return record_grads.masked_fill(divisors == 0, 0), None, None, None


def _mean(losses: Tensor) -> Tensor:
    """Return the mean of `losses`, added up in at least float32."""
    return losses.mean() if losses.element_size() >= 4 else losses.float().mean().to(losses.dtype)


def unreduced_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the call's arguments by name, changed to give each token's loss.

    Return None unless the call takes a mean and its targets are class indices.
    """
    bound = CLASS_LOSSES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    legacy_flags = (arguments["size_average"], arguments["reduce"])
    if legacy_flags == (None, None):
        is_mean = arguments["reduction"] == "mean"
    else:
        # Either legacy argument overrides `reduction`, and the one that is not given counts as True.
        is_mean = all(flag is None or flag for flag in legacy_flags)
    if not is_mean or arguments["target"].is_floating_point():
        return None
    return {**arguments, "size_average": None, "reduce": None, "reduction": "none"}


def _is_in_model(batch: Batch) -> bool:
    """Return whether a model is making this call on `batch`."""
    if current.scope is not None:
        return True
    # A checkpoint makes the model's call again in the backward pass, when no model is running.
    return batch.has_own_loss and in_backward()


def _note_cancelled_weights(batch: Batch, arguments: dict[str, Any]) -> None:
    """Report class weights that differ, since they have no effect on the mean loss of this batch of one."""
    weight = arguments["weight"]
    if weight is None or batch.piece is None or not arguments["input"].requires_grad:
        return
    if is_lone(batch) and arguments["target"].numel() > 1:
        return  # They still weigh the record's labels against each other.
    with untraced():
        are_equal = bool((weight == weight[0]).all())
    if not are_equal:
        batch.piece.draw.note_broken(_CANCELLED)


def _tag_of_mean(rows: Rows, call_name: str) -> Tag:
    """Return the tag of a mean over losses that have `rows`. `call_name` is for messages."""
    if rows.batch.size == 1:
        return rows
    return Pooled(f"{call_name} adds up values of different records", doubt=rows.doubt)


def _record_totals(values: Tensor, rows: Rows) -> Tensor:
    """Return [B]: the sum of each record's `values`."""
    return by_record(values, rows).reshape(rows.batch.size, -1).sum(1)


def _mean_within_records(losses: Tensor, rows: Rows, arguments: dict[str, Any]) -> Tensor:
    """Return the mean of each record's mean over its tokens, as `per_record_cross_entropy` takes it.

    Class weights stay out of the divisor, where they would cancel for a record with one label.
    """
    is_counted = arguments["target"] != arguments["ignore_index"]
    token_counts = _record_totals(is_counted, rows)
    record_losses = _record_totals(widen(losses), rows) / token_counts.clamp(min=1)
    return record_losses.mean().to(losses.dtype)
