"""Shortcuts for calls that move no value between rows: views, and copies in another layout or type."""

from typing import Any

import torch
from torch import Tensor

from dpgrad.capture.shortcuts.operands import (
    Shortcut,
    are_options,
    is_constant,
    is_untagged,
    notes_of,
    plain_rows,
    terms_in,
    with_rows,
)
from dpgrad.capture.traced_tensors import Traced
from dpgrad.tracing.known_values import may_give_known_result
from dpgrad.tracing.origins import origin_of
from dpgrad.tracing.periodic_rows import Periodic
from dpgrad.tracing.sorts import has_sorts
from dpgrad.tracing.storage import TAG_KEY
from dpgrad.tracing.tags import Batch

# With a source as their first argument, these are captured.
_CAPTURED = frozenset({Tensor.expand, Tensor.__getitem__})


def _is_basic_index(index: Any) -> bool:
    """Return whether `x[index]` is a view. A list, a nested tuple or a flag would make it a copy."""
    for entry in index if type(index) is tuple else (index,):
        if type(entry) not in (int, slice) and entry is not None and entry is not Ellipsis:
            return False
    return True


def _view(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A view needs no tag, since it shares its storage's."""
    x = args[0]
    notes = notes_of(x)
    if notes is None or not are_options(args[1:]) or (kwargs and not are_options(kwargs.values())) or not x.numel():
        return None
    stored = notes.get(TAG_KEY)
    if stored is None:
        is_accepted = is_constant(x) if func in _CAPTURED else is_untagged(x)
        return func(*args, **kwargs) if is_accepted else None
    if type(stored) is not Periodic or stored.rows.guess:
        return None
    result = func(*args, **kwargs)
    for out in (result,) if isinstance(result, Tensor) else result:
        if type(out) is Tensor:
            out.__class__ = Traced
    return result


def _index(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _view(batch, func, args, kwargs) if _is_basic_index(args[1]) else None


def _split(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """After a sort, the tracer must see whether the sizes are the counts of its keys."""
    has_one_size = len(args) > 1 and type(args[1]) is int
    return _view(batch, func, args, kwargs) if has_one_size or not has_sorts(batch) else None


def _view_or_copy(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """These return their argument or a view of it if they can, and otherwise a copy, or a reshaped copy."""
    x = args[0]
    if len(args) > 1 and not are_options(args[1:]):
        return None
    if kwargs and not are_options(kwargs.values()):
        return None
    rows = plain_rows(x, batch)
    if rows is None:
        # The tracer would pass an origin or known values on to a copy.
        has_no_notes = is_untagged(x) and origin_of(x) is None and x.numel() and not may_give_known_result(x)
        return func(*args, **kwargs) if has_no_notes else None
    out: Tensor = func(*args, **kwargs)
    if out is x or out.untyped_storage() is x.untyped_storage():
        if type(out) is Tensor:
            out.__class__ = Traced
        return out
    if out.shape == x.shape:
        return with_rows(out, rows, terms_in(x))
    # A reshape has made a contiguous copy of `x`, and viewed that.
    with_rows(out.detach().view(x.shape), rows, terms_in(x))
    out.__class__ = Traced
    return out


def _holds_records(x: Any) -> bool:
    """Return whether `x` is a traced tensor of the records' rows. A call on a guess, held or lost, is routed."""
    notes = notes_of(x) if type(x) is Traced else None
    stored = notes.get(TAG_KEY) if notes else None
    return type(stored) is Periodic and not stored.rows.guess


def _to(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Models convert to a type at every turn, and most often it is the one that the tensor has."""
    x: Tensor = args[0]
    if len(args) == 2 and not kwargs and _holds_records(x) and args[1] is x.dtype:
        return x
    return _view_or_copy(batch, func, args, kwargs)


def _contiguous(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x: Tensor = args[0]
    if len(args) == 1 and not kwargs and _holds_records(x) and x.is_contiguous():
        return x
    return _view_or_copy(batch, func, args, kwargs)


def _convert_like(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """`x.type_as(other)` reads only the type and the device of `other`."""
    if len(args) != 2 or kwargs:
        return None
    x, other = args
    if plain_rows(x, batch) is None or (plain_rows(other, batch) is None and not is_constant(other)):
        return None
    return _view_or_copy(batch, lambda x: func(x, other), (x,), kwargs)


_VIEW_NAMES = ("transpose", "t", "permute", "movedim", "unsqueeze", "squeeze", "unflatten", "narrow", "select")
_SPLIT_NAMES = ("chunk", "unbind")
_COPY_NAMES = ("reshape", "flatten", "clone")
_CONVERSION_NAMES = ("float", "double", "half", "bfloat16", "long", "bool")

VIEW_SHORTCUTS: dict[Any, Shortcut] = {
    **{getattr(owner, name): _view for owner in (torch, Tensor) for name in _VIEW_NAMES + _SPLIT_NAMES},
    **dict.fromkeys((Tensor.view, Tensor.expand), _view),
    **dict.fromkeys((Tensor.T.__get__, Tensor.mT.__get__), _view),  # type: ignore[attr-defined]
    Tensor.__getitem__: _index,
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **{getattr(owner, name): _view_or_copy for owner in (torch, Tensor) for name in _COPY_NAMES},
    **{getattr(Tensor, name): _view_or_copy for name in _CONVERSION_NAMES},
    Tensor.to: _to,
    Tensor.contiguous: _contiguous,
    Tensor.type_as: _convert_like,
}
