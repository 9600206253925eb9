"""Mean cross-entropy, whose divisor counts tokens or class weights over the whole batch."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.torch_private import in_backward
from dpgrad.grad_samplers.sample_grads import widen
from dpgrad.tracing.doubts import some_records
from dpgrad.tracing.factors import MEAN, set_terms
from dpgrad.tracing.propagation import divisors_of, uneven_divisors
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, Tag, by_record
from dpgrad.tracing.tracer import untraced

CLASS_LOSSES = {func: inspect.signature(func) for func in (F.cross_entropy, F.nll_loss)}
_CANCELLED = (
    "A mean cross-entropy outside the model divides by the total of its class weights, so they cancel for a batch of "
    "one record. Use dpgrad.per_record_cross_entropy, in which they count."
)


def mean_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments, by name, that give the terms of a mean over class indices. None for any other loss."""
    bound = CLASS_LOSSES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    legacy = named["size_average"], named["reduce"]
    # Either legacy argument overrides `reduction`, and the one that is not given counts as True.
    is_mean = named["reduction"] == "mean" if legacy == (None, None) else all(flag is None or flag for flag in legacy)
    if not is_mean or named["target"].is_floating_point():
        return None
    return {**named, "size_average": None, "reduce": None, "reduction": "none"}


def _record_totals(values: Tensor, rows: Rows) -> Tensor:
    split = by_record(values, rows)
    return split.reshape(len(split), -1).sum(1)


def mean_within_records(losses: Tensor, rows: Rows, named: dict[str, Any]) -> Tensor:
    """Return the mean of each record's mean over its tokens, as `per_record_cross_entropy` takes it.

    Class weights stay out of the divisor, where they would cancel for a record with one label.
    """
    tokens = _record_totals(named["target"] != named["ignore_index"], rows)
    return (_record_totals(widen(losses), rows) / tokens.clamp(min=1)).mean().to(losses.dtype)


def _is_in_model(batch: Batch) -> bool:
    """Return whether this call is a model's. A checkpoint makes it again in the backward pass, outside the model."""
    batch.has_own_loss |= current.scope is not None
    return current.scope is not None or (batch.has_own_loss and in_backward())


def _note_cancelled_weights(batch: Batch, named: dict[str, Any]) -> None:
    weight = named["weight"]
    if weight is not None and batch.piece is not None and named["input"].requires_grad:
        with untraced():
            are_alike = bool((weight == weight[0]).all())
        if not are_alike:
            batch.piece.draw.note_broken(_CANCELLED)


def class_loss(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Compute one of `CLASS_LOSSES`.

    Inside a model, whose code the user cannot change, its mean is taken within each record and then over the
    records. Elsewhere it is left as the user wrote it, and mixes records unless all have the same divisor.
    """
    named = mean_arguments(func, args, kwargs)
    rows = None if named is None else tag_of(named["input"])
    if named is None or not isinstance(rows, Rows) or not rows.batch.size:
        return func(*args, **kwargs)
    in_model = _is_in_model(rows.batch)
    if rows.batch.size == 1 and not in_model:
        _note_cancelled_weights(rows.batch, named)
        return func(*args, **kwargs)
    losses = func(**named)
    rows = tag_of(losses)
    if not isinstance(rows, Rows):
        return losses.mean()
    name = f"`{func.__name__}` in {where()}"
    doubt = rows.doubt or (some_records(name) if rows.batch.part_of else None)
    tag: Tag = rows if rows.batch.size == 1 else Pooled(f"{name} adds up values of different records", doubt=doubt)
    with untraced():
        if in_model:
            loss = mean_within_records(losses, rows, named)
        else:
            divisors = _record_totals(divisors_of(named["target"], named["weight"], named["ignore_index"]), rows)
            loss = (widen(losses).sum() / divisors.sum()).to(losses.dtype)
            if not bool((divisors == divisors[0]).all()):
                tag = uneven_divisors(func.__name__, named["weight"] is not None)
    set_tag(loss, None if rows.guess else tag)
    if isinstance(tag, Pooled):
        set_terms(loss, MEAN)
    return loss
