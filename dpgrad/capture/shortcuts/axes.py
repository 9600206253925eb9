"""Shortcuts for calls that work along other axes than the records': reductions, joins, pooling and attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.capture.shortcuts.elementwise import terms_of_sum
from dpgrad.capture.shortcuts.operands import (
    PlainRows,
    Shortcut,
    are_options,
    is_constant,
    plain_rows,
    terms_in,
    treats_records_alike,
    with_rows,
)
from dpgrad.tracing.factors import UNSCALED
from dpgrad.tracing.tags import Batch

_SUMS = (torch.sum, Tensor.sum, torch.mean, Tensor.mean)
_SOFTMAXES = (torch.softmax, Tensor.softmax, F.softmax, torch.log_softmax, Tensor.log_softmax, F.log_softmax)
# By function, how many of the last axes it works on.
_POOLS = {
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d), 2),
    **dict.fromkeys((F.max_pool3d, F.avg_pool3d), 3),
}


def _along_dims(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A sum, a mean or a softmax along the axes in `dim`."""
    x = args[0]
    rows = plain_rows(x, batch)
    if rows is None or not are_options(args[1:]) or not are_options(kwargs.values()):
        return None
    dims = args[1] if len(args) > 1 else kwargs.get("dim")
    if type(dims) is int:
        dims = (dims,)
    if not isinstance(dims, (tuple, list)) or not dims:  # No axis stands for all of them.
        return None
    ndim = x.ndim
    axis = rows.axis
    dims_before = 0
    for dim in dims:
        if type(dim) is not int or dim % ndim == axis:
            return None
        dims_before += dim % ndim < axis
    out = func(*args, **kwargs)
    if out.ndim != ndim:
        rows = rows.on(axis - dims_before)
    return with_rows(out, rows, terms_in(x) if func in _SUMS else UNSCALED)


def _join(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """`cat` or `stack` of tensors that all have the same rows."""
    tensors = args[0]
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if type(tensors) not in (tuple, list) or not tensors or type(dim) is not int or kwargs.keys() - {"dim"}:
        return None
    rows = plain_rows(tensors[0], batch)
    if rows is None:
        return None
    for tensor in tensors[1:]:
        if plain_rows(tensor, batch) != rows:
            return None
    axis = rows.axis
    ndim = tensors[0].ndim
    if func is torch.stack:
        if dim % (ndim + 1) <= axis:
            rows = rows.on(axis + 1)
    elif dim % ndim == axis:
        return None
    return with_rows(func(*args, **kwargs), rows, terms_of_sum(tensors))


def _pool(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = args[0]
    rows = plain_rows(x, batch)
    if rows is None or rows.axis >= x.ndim - _POOLS[func]:
        return None
    if not are_options(args[1:]) or not are_options(kwargs.values()) or kwargs.get("return_indices"):
        return None
    return with_rows(func(*args, **kwargs), rows)


def _adaptive_pool(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Pooling of a whole image to one value, which torch computes as a mean."""
    x, size = args
    rows = plain_rows(x, batch)
    if rows is None or rows.axis >= x.ndim - 2 or not are_options((size,)) or size not in (1, (1, 1), [1, 1]):
        return None
    return with_rows(func(x, size), rows, terms_in(x))


def _batched_product(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A product of two batches of matrices, with the records on the first axis of both."""
    if len(args) != 2 or kwargs:
        return None
    left, right = args
    rows = plain_rows(left, batch)
    if rows is None or rows.axis != 0 or plain_rows(right, batch) != rows:
        return None
    if left.ndim < 3 or left.shape[:-2] != right.shape[:-2]:
        return None
    return with_rows(func(left, right), rows)


def _fits_attention(mask: Any, rows: PlainRows, has_gradient: bool) -> bool:
    """Return whether an attention mask, which is broadcast to [B, heads, T, S], keeps `rows` on axis 0 apart."""
    if mask is None:
        return True
    if is_constant(mask):
        return mask.ndim <= 4 and treats_records_alike(mask, rows, 4, has_gradient)
    return plain_rows(mask, rows.batch) == rows and mask.ndim == 4


def _attention(batch: Batch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Attention on [B, heads, T, D] queries, keys and values."""
    if len(args) < 3:
        return None
    query = args[0]
    rows = plain_rows(query, batch)
    if rows is None or rows.axis != 0:
        return None
    has_gradient = False
    for tensor in args[:3]:
        if (tensor is not query and plain_rows(tensor, batch) != rows) or tensor.ndim != 4:
            return None
        has_gradient = has_gradient or tensor.requires_grad
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    options = [value for name, value in kwargs.items() if name != "attn_mask"]
    if not are_options(options) or not are_options(args[4:]) or not _fits_attention(mask, rows, has_gradient):
        return None
    return with_rows(func(*args, **kwargs), rows)


AXIS_SHORTCUTS: dict[Any, Shortcut] = {
    **dict.fromkeys(_SUMS + _SOFTMAXES, _along_dims),
    **dict.fromkeys((torch.cat, torch.stack), _join),
    **dict.fromkeys(_POOLS, _pool),
    F.adaptive_avg_pool2d: _adaptive_pool,
    **dict.fromkeys((torch.matmul, Tensor.matmul, torch.bmm, Tensor.bmm), _batched_product),
    F.scaled_dot_product_attention: _attention,
}
