"""Indexing that keeps every record's rows in place, whatever the sizes and the values.

The tracer reads an index to see where the rows go, and what it finds holds for that call alone. So a graph may index
the axis of the rows in only two ways: with `:`, and with `arange(B)`.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.graphs import argument, describe, example_of
from dpgrad.capture.compiled.sizes import Placed, are_equal, expression, shape_of
from dpgrad.tracing.index_rules import MASK_DTYPES

# These methods keep the values of `arange(B)` and their order.
_KEEPING_ORDER = ("unsqueeze", "view", "reshape", "contiguous", "long")


def check_index(node: fx.Node, indexed: Placed, tagged: set[fx.Node]) -> list[fx.Node]:
    """Raise unless `x[index]` or `x[index] = y` reaches every row of `x`, in order and in the same way.

    `tagged` has the node's arguments that come from the records. If the rows are indexed with `arange(B)`, return the
    nodes that compute it, which nothing may write to.
    """
    index = argument(node, 1)
    items = list(index) if isinstance(index, tuple) else [index]
    row_item = _item_for_axis(node, items, indexed.layout.axis, len(indexed.shape))
    if isinstance(row_item, slice) and _is_whole(row_item, indexed.length):
        return []
    chain = _counting_chain(row_item, indexed.length)
    if not chain or not are_equal(indexed.inner, 1):
        raise NotCompiled(f"{describe(node)} picks rows from the axis that holds the records")

    row_shape = shape_of(example_of(row_item))
    from_end = len(row_shape) - next(axis for axis, size in enumerate(row_shape) if size != 1)
    for item in items:
        if item is row_item or (isinstance(item, fx.Node) and item in tagged):
            continue
        shape = shape_of(example_of(item)) if _is_tensor(item) else ()
        if isinstance(item, list) or (len(shape) >= from_end and shape[-from_end] != 1):
            raise NotCompiled(f"{describe(node)} may pick other entries of each record, by its place")
    return chain


def _is_tensor(item: Any) -> bool:
    return isinstance(item, fx.Node) and isinstance(example_of(item), Tensor)


def _item_for_axis(node: fx.Node, items: list[Any], axis: int, ndim: int) -> Any:
    """Return the item of an index that applies to `axis`, of a tensor with `ndim` axes."""
    for item in items:
        is_mask = _is_tensor(item) and example_of(item).dtype in MASK_DTYPES
        is_odd_list = isinstance(item, list) and not all(type(entry) is int for entry in item)
        if is_mask or is_odd_list or isinstance(item, (bool, tuple)):
            raise NotCompiled(f"{describe(node)} has a mask or a nested list as its index")
    consuming = [item for item in items if item is not None]
    if not any(item is Ellipsis for item in consuming):
        consuming.append(Ellipsis)
    by_axis = []
    for item in consuming:
        by_axis += [slice(None)] * (ndim - len(consuming) + 1) if item is Ellipsis else [item]
    return by_axis[axis]


def _is_whole(item: slice, length: Any) -> bool:
    """Return whether a slice takes all of an axis of size `length`."""
    if item.start not in (None, 0) or item.step not in (None, 1):
        return False
    return item.stop is None or _is_number(item.stop, length)


def _is_number(item: Any, number: Any) -> bool:
    """Return whether an argument of a call is always equal to the expression `number`."""
    value = example_of(item) if isinstance(item, fx.Node) else item
    return isinstance(value, (int, torch.SymInt)) and are_equal(expression(value), number)


def _counting_chain(item: Any, length: Any) -> list[fx.Node]:
    """Return the nodes that compute `item` if it is `arange(length)`, perhaps with more axes of size 1."""
    if not _is_tensor(item) or [size for size in shape_of(example_of(item)) if size != 1] != [length]:
        return []
    if item.target is torch.arange:
        *start, end = item.args or (None,)
        has_only_options = item.kwargs.keys() <= {"device", "dtype"}
        return [item] if start in ([], [0]) and has_only_options and _is_number(end, length) else []
    if item.target is operator.getitem:
        index = item.args[1] if isinstance(item.args[1], tuple) else (item.args[1],)
        keeps_order = all(each is None or each is Ellipsis or each == slice(None) for each in index)
    elif item.target == "to":
        keeps_order = example_of(item).dtype in (torch.int32, torch.int64)
    else:
        keeps_order = item.target in _KEEPING_ORDER
    if not keeps_order:
        return []
    chain = _counting_chain(item.args[0], length)
    return [*chain, item] if chain and not example_of(item.args[0]).is_floating_point() else []
