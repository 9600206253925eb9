"""Calls that line a source up with the records' rows. Giving each row its own copy is all that they need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.capture.call import CapturedCall, is_in_place, rows_of
from dpgrad.capture.sources import Source
from dpgrad.capture.taps import spread
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, is_private, leading_rows
from dpgrad.tracing.tracer import untraced

_JOINING = ("cat", "concat", "concatenate", "stack")
# By name, how many of the last axes do not broadcast.
_BROADCASTING = {
    **dict.fromkeys(
        """add radd iadd sub subtract rsub isub mul multiply rmul imul div divide true_divide truediv rdiv rtruediv
        idiv itruediv pow rpow ipow where lerp addcmul addcdiv maximum minimum max min fmax fmin clamp clip clamp_min
        clamp_max atan2 hypot logaddexp xlogy copy remainder fmod cosine_similarity""".split(),  # noqa: SIM905
        0,
    ),
    **dict.fromkeys(_JOINING, 0),
    "pairwise_distance": 1,
    "scaled_dot_product_attention": 2,
    "cdist": 2,
}
_EXPANDING = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "broadcast_tensors")
_TABLE_ROWS = 1 << 12


def _name(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


def row_leader(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return the tensor whose rows a call's result will have, or None if that tensor has no row axis.

    Guessed rows give way to the records' own, as they do in the tracer.
    """
    tagged = [tensor for tensor in tensors if is_private(tag_of(tensor))] or tensors
    return next((tensor for tensor in tagged if rows_of(tensor)), None)


def _spread_all(call: CapturedCall, like: Tensor, rows: Rows) -> Any:
    assert rows.axis is not None
    from_end, length = like.ndim - rows.axis, like.shape[rows.axis]

    def replace(source: Source) -> Tensor:
        value = spread(source, rows, from_end, length)
        # A scalar does not widen the result's type, and may be on the CPU.
        if source.tensor.ndim == 0 and like.is_floating_point():
            return value.to(like.device, like.dtype)
        return value

    return call.run(replace)


def broadcast(call: CapturedCall) -> Any:
    """Capture an elementwise call, a concatenation or an assignment. Return NotImplemented for any other call."""
    name = _name(call.func)
    if is_in_place(call.func) and call.among(call.args[0]):
        return NotImplemented
    if name == "setitem":
        region = call.args[0][call.args[1]]
        rows = rows_of(region)
        return _spread_all(call, region, rows) if rows and call.among(call.args[2]) else NotImplemented
    like = row_leader(call.tensors)
    rows = rows_of(like)
    if like is None or rows is None or rows.axis is None or rows.axis >= like.ndim - _BROADCASTING.get(name, like.ndim):
        return NotImplemented
    from_end, length = like.ndim - rows.axis, like.shape[rows.axis]
    sizes = {(1, *source.tensor.shape)[-min(from_end, source.tensor.ndim + 1)] for source in call.sources.values()}
    if not sizes <= ({length} if name in _JOINING else {1, length}):
        return NotImplemented
    return _spread_all(call, like, rows)


def broadcasts(func: Any) -> bool:
    """Return whether `broadcast` knows `func`."""
    return _name(func) in _BROADCASTING


def expands(func: Any) -> bool:
    """Return whether `func` makes copies of a tensor along new or stretched axes."""
    return _name(func) in _EXPANDING


def guess_expansion(source: Source, out: Tensor, batch: Batch) -> Tensor:
    """Return `out`, an expansion of `source`, with a row for each record if it looks as if it is meant to have one."""
    before = (1,) * (out.ndim - source.tensor.ndim) + tuple(source.tensor.shape)
    grown = [axis for axis, size in enumerate(out.shape) if before[axis] == 1 < size]
    axis = next((axis for axis in grown if out.shape[axis] == batch.size), None)
    if axis is None and 0 in grown and len(out) % batch.size == 0:
        axis = 0
    if out.ndim > 1 and len(out) == before[0] * batch.size > batch.size and out.shape[1:] == before[1:]:
        # One copy after another, as for [B * heads, ...].
        rows = leading_rows(batch, inner=before[0], guess=True)
        with untraced():
            copies = spread(source, leading_rows(batch, guess=True), out.ndim + 1, batch.size)
            copy = copies.clone(memory_format=torch.contiguous_format).view(out.shape)
        set_tag(copy, rows)
        return copy
    if axis is None or any(size not in (1, out.shape[other]) for other, size in enumerate(before)):
        return out
    if axis == out.ndim - 1 and before[0] > _TABLE_ROWS:
        return (
            out  # A table's norms, as in F.normalize. A wrong guess would cost a pass over the table for each record.
        )
    rows = leading_rows(batch, axis, inner=out.shape[axis] // batch.size, guess=True)
    with untraced():
        copy = spread(source, rows, out.ndim - axis, out.shape[axis]).expand(out.shape)
        copy = copy.clone(memory_format=torch.contiguous_format)
    set_tag(copy, rows)
    return copy
