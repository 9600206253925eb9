"""Lists with an item for each record, as a detector's images and targets are, among a model's arguments or results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import children, find_tensors, map_tensors, replaced
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.shares import part_of
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, leading_rows


def is_record_list(value: Any, batch: Batch) -> bool:
    """Return whether `value` is a list or tuple whose item i has tensors of record i of `batch`, and of no other."""
    if not isinstance(value, (list, tuple)) or len(value) != batch.size or batch.size < 2:
        return False
    has_records = False
    for position, item in zip(batch.positions, value, strict=True):
        for tensor in find_tensors(item):
            tag = tag_of(tensor)
            if tag is None:
                continue
            part = part_of(tag)
            if part is None or part.whole is not batch.whole or list(part.positions) != [position]:
                return False
            has_records = True
    return has_records


def _map_lists(
    function: Callable[[Any], Any], value: Any, is_wanted: Callable[[Any], bool], ancestors: tuple[int, ...] = ()
) -> Any:
    """Return `value` with `function(items)` in place of each outermost container of `items` that `is_wanted`."""
    if isinstance(value, Tensor) or id(value) in ancestors:
        return value
    if is_wanted(value):
        return function(value)
    changes = {}
    for key, item in (children(value) or {}).items():
        changed = _map_lists(function, item, is_wanted, (*ancestors, id(value)))
        if changed is not item:
            changes[key] = changed
    return replaced(value, changes)


def record_lists(value: Any, batch: Batch) -> list[Sequence[Any]]:
    """Return the lists in `value` that have an item for each record of `batch`."""
    found = []

    def note(items: Sequence[Any]) -> Sequence[Any]:
        found.append(items)
        return items

    _map_lists(note, value, lambda each: is_record_list(each, batch))
    return found


def has_loose_records(arguments: Any, batch: Batch) -> bool:
    """Return whether `arguments` have tensors of single records that are in no list of all records in order."""
    if not batch.whole.parts:
        return False
    in_lists = {id(tensor) for items in record_lists(arguments, batch) for tensor in find_tensors(items)}
    loose = [tensor for tensor in find_tensors(arguments) if id(tensor) not in in_lists]
    return any(part_of(tag_of(tensor)) not in (None, batch) for tensor in loose)


def are_ragged(items: Sequence[Any]) -> bool:
    """Return whether the tensors in `items` differ in shape from record to record."""
    return len({tuple(tensor.shape for tensor in find_tensors(item)) for item in items}) > 1


def rearranged_lists(arguments: Any, batch: Batch, records: list[int], doubt: str) -> Any:
    """Return `arguments` with a copy of item `records[i]` as record i of each list. The copies get `doubt`."""
    if not batch.whole.parts or not record_lists(arguments, batch):
        return arguments

    def has_an_item_for_each(value: Any) -> bool:
        # Plain numbers beside such lists are taken to be the records' own, as their lengths are.
        are_numbers = isinstance(value, (list, tuple)) and all(type(item) in (int, float) for item in value)
        return (are_numbers and len(value) == batch.size) or is_record_list(value, batch)

    def copy_for(place: int, tensor: Tensor) -> Tensor:
        if tag_of(tensor) is None:
            return tensor
        copy = tensor.clone()
        set_tag(copy, leading_rows(batch.part([place])).doubted(doubt))
        return follow(copy)

    def rearranged(items: Any) -> Any:
        copies = [map_tensors(partial(copy_for, place), items[record]) for place, record in enumerate(records)]
        return replaced(items, dict(enumerate(copies)))

    # `args` itself is a tuple, but never one of records.
    args, kwargs = arguments
    args = tuple(_map_lists(rearranged, value, has_an_item_for_each) for value in args)
    return args, _map_lists(rearranged, kwargs, has_an_item_for_each)


def converted_lists(arguments: Any, batch: Batch, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return `arguments` with the copy `convert(tensor)` in place of each tensor in a list of records, tagged alike."""

    def converted(tensor: Tensor) -> Tensor:
        copy = convert(tensor)
        set_tag(copy, tag_of(tensor))
        return follow(copy)

    return _map_lists(partial(map_tensors, converted), arguments, lambda each: is_record_list(each, batch))


def summarised_lists(result: Any, batch: Batch) -> Any:
    """Return `result` with a [B, 2] tensor in place of each list of records, so that it can be compared row by row.

    A record's row has the sum of its finite floating-point values, and the sum of their magnitudes.
    """

    def summary_of(item: Any) -> Tensor:
        reals = [tensor.cpu().double().flatten() for tensor in find_tensors(item) if tensor.is_floating_point()]
        values = torch.cat([torch.zeros(0, dtype=torch.float64, device="cpu"), *reals]).nan_to_num(0, 0, 0)
        return torch.stack([values.sum(), values.abs().sum()])

    def summarised(items: Any) -> Tensor:
        summary = torch.stack([summary_of(item) for item in items])
        set_tag(summary, leading_rows(batch))
        return summary

    if not batch.whole.parts:
        return result
    return _map_lists(summarised, result, lambda each: is_record_list(each, batch))
