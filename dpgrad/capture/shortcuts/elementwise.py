"""Shortcuts for elementwise calls: activations, dropout and arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.capture.shortcuts.constants import on_constants
from dpgrad.capture.shortcuts.operands import (
    NotAWeight,
    PlainRows,
    Shortcut,
    are_options,
    can_overwrite,
    is_constant,
    overwritten,
    plain_rows,
    source_of,
    terms_in,
    treats_records_alike,
    was_read,
    with_rows,
)
from dpgrad.capture.taps import spread
from dpgrad.tracing.factors import UNSCALED, Terms, merged, multiplied, scaled
from dpgrad.tracing.scales import note_scale
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Batch

_SUMS = frozenset({torch.add, Tensor.add, Tensor.add_, torch.sub, Tensor.sub, Tensor.sub_, Tensor.__rsub__})
_PRODUCTS = frozenset({torch.mul, Tensor.mul, Tensor.mul_})
_QUOTIENTS = frozenset({torch.div, Tensor.div, Tensor.div_})
_IN_PLACE = frozenset({Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.relu_, torch.relu_})
_NEGATIONS = frozenset({torch.neg, Tensor.neg})


def _try_on_constants(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Try a call without rows as one on constants. A write is left to the tracer, since it may change an origin."""
    if func in _IN_PLACE or kwargs.get("inplace") or "out" in kwargs:
        return None
    result: Tensor | None = on_constants(batch, func, args, kwargs)
    return result


# --- One tensor ---


def _unary(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = args[0]
    rows = plain_rows(x, batch)
    if rows is None:
        return _try_on_constants(batch, func, args, kwargs)
    if (len(args) > 1 and not are_options(args[1:])) or (kwargs and not are_options(kwargs.values())):
        return None
    # torch.nn.functional hands `inplace` on as a keyword, however it was given.
    if func in _IN_PLACE or kwargs.get("inplace"):
        return overwritten(func(*args, **kwargs), rows, UNSCALED) if can_overwrite(x) else None
    return with_rows(func(*args, **kwargs), rows, terms_in(x) if func in _NEGATIONS else UNSCALED)


def _python_operator(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """`x ** y` and `x == y` return NotImplemented for a `y` that is not a number, such as None."""
    return _unary(batch, func, args, kwargs) if len(args) == 2 and type(args[1]) in (int, float) else None


def _dropout(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Dropout multiplies by a random mask, which treats every place in the batch alike."""
    x = args[0]
    rows = plain_rows(x, batch)
    if rows is None or not are_options(kwargs.values()) or kwargs["inplace"]:
        return None
    kept_share = 1 - kwargs["p"]
    if kept_share == 0 or (current.numbers and _may_scale_by_read(kept_share)):
        return None
    out: Tensor = func(*args, **kwargs)
    return out if out is x else with_rows(out, rows, terms_in(x))


# --- Two operands ---


def _may_scale_by_read(number: float) -> bool:
    """Return whether `number`, or one over it, may have been read from a whole batch."""
    return was_read(number) or (number != 0 and was_read(round(1 / number, 6)))


def terms_of_sum(summands: list[Tensor]) -> Terms:
    """Return the terms in a sum of tensors with plain rows, as `factors.terms_after` does."""
    for tensor in summands:
        if terms_in(tensor) is not UNSCALED:
            break
    else:
        return UNSCALED
    with_gradient = [tensor for tensor in summands if tensor.requires_grad]
    return merged(*[terms_in(tensor) for tensor in with_gradient or summands])


def _finish(func: Any, first: Any, second: Any, rows: PlainRows, terms: Terms) -> Tensor | None:
    """Make the call, whose result will have `rows` and `terms`."""
    if func not in _IN_PLACE:
        out = func(first, second)
        return with_rows(out, rows, terms)
    return overwritten(func(first, second), rows, terms) if can_overwrite(first) else None


def _with_number(func: Any, x: Tensor, rows: PlainRows, number: float) -> Tensor | None:
    if current.numbers and _may_scale_by_read(number):
        return None
    terms = terms_in(x)
    if func not in _SUMS:
        terms = scaled(terms, number, power=-1 if func in _QUOTIENTS else 1)
        note_scale(x, None, number, divides=func in _QUOTIENTS)
    return _finish(func, x, number, rows, terms)


def _with_other_rows(
    func: Any, first: Tensor, rows: PlainRows, second: Tensor, second_rows: PlainRows
) -> Tensor | None:
    """Combine two tensors whose rows must be lined up."""
    from_end = first.ndim - rows.axis
    if second.ndim - second_rows.axis != from_end or rows.inner != second_rows.inner:
        return None
    if func in _SUMS:
        terms = terms_of_sum([first, second])
    elif func in _PRODUCTS:
        terms = multiplied(terms_in(first), terms_in(second))
    else:
        terms = terms_in(first)
    return _finish(func, first, second, rows if first.ndim >= second.ndim else second_rows, terms)


def _with_shared(func: Any, x: Tensor, rows: PlainRows, shared: Tensor, is_x_first: bool) -> Tensor | None:
    """Combine `x` with a constant or a source, which all records share."""
    try:
        source = source_of(shared)
    except NotAWeight:
        return None
    if func in _IN_PLACE and not (is_x_first and can_overwrite(x)):
        return None
    from_end = x.ndim - rows.axis
    if source is not None:
        is_broadcast = shared.ndim < from_end or shared.shape[-from_end] == 1
        if not is_broadcast or shared.ndim == 0:
            return None
        shared = spread(source, rows, from_end, x.shape[-from_end])
    elif not treats_records_alike(shared, rows, from_end, x.requires_grad):
        return None

    is_quotient = func in _QUOTIENTS
    terms = UNSCALED if is_quotient and not is_x_first else terms_in(x)
    if func not in _SUMS and shared.numel() == 1:
        terms = scaled(terms, shared.detach(), power=-1 if is_quotient and is_x_first else 1)
        note_scale(x, None, shared, divides=is_quotient and is_x_first)
    if shared.ndim > x.ndim:
        rows = rows.on(shared.ndim - from_end)
    first, second = (x, shared) if is_x_first else (shared, x)
    return _finish(func, first, second, rows, terms)


def _arithmetic(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if len(args) != 2 or kwargs:
        return None
    first, second = args
    rows = plain_rows(first, batch)
    if rows is not None and type(second) in (int, float):
        return _with_number(func, first, rows, second)
    second_rows = plain_rows(second, batch)
    if rows is not None and second_rows is not None:
        return _with_other_rows(func, first, rows, second, second_rows)
    if rows is not None:
        return _with_shared(func, first, rows, second, is_x_first=True)
    if second_rows is not None:
        return _with_shared(func, second, second_rows, first, is_x_first=False)
    if current.numbers and type(second) in (int, float) and _may_scale_by_read(second):
        return None
    return _try_on_constants(batch, func, args, kwargs)


def _masked_fill(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Put a number wherever a mask says, which is the records' own or is shared by them."""
    if len(args) != 3 or kwargs or not are_options(args[2:]):
        return None
    x, mask, _ = args
    rows = plain_rows(x, batch)
    if rows is None:
        return None
    if is_constant(mask):
        from_end = x.ndim - rows.axis
        if mask.ndim > x.ndim or not treats_records_alike(mask, rows, from_end, x.requires_grad):
            return None
        return with_rows(func(*args), rows, terms_in(x))
    if plain_rows(mask, batch) != rows or mask.ndim != x.ndim:
        return None
    return with_rows(func(*args), rows, terms_of_sum([x, mask]))


# With anything but options after their first argument, as in `x.pow(y)`, these are declined.
_UNARY_NAMES = (
    "relu", "relu_", "tanh", "sigmoid", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "pow", "abs", "neg",
    "sin", "cos", "erf", "clamp", "eq", "ne", "lt", "le", "gt", "ge",
)  # fmt: skip
_ACTIVATION_NAMES = (
    "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "hardtanh", "hardswish", "hardsigmoid",
)  # fmt: skip

ELEMENTWISE_SHORTCUTS: dict[Any, Shortcut] = {
    **{getattr(owner, name): _unary for owner in (torch, Tensor) for name in _UNARY_NAMES},
    **{getattr(F, name): _unary for name in _ACTIVATION_NAMES},
    Tensor.__invert__: _unary,
    **dict.fromkeys((Tensor.__pow__, Tensor.__eq__), _python_operator),
    **dict.fromkeys((torch.masked_fill, Tensor.masked_fill), _masked_fill),
    F.dropout: _dropout,
    **dict.fromkeys(_SUMS | _PRODUCTS | _QUOTIENTS, _arithmetic),
}
