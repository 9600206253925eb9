"""Filling a collated batch up to a multiple of `pad_to_multiple_of` rows, with copies of its last record.

The copies are made after the collate function has run. So it sees just the records that it would see without padding,
and the padding is at the end even if it sorts the records or leaves some out.

A copy of a drawn record is valid input for any model. It brings in no record that was not drawn, it makes no sequence
longer, and it has as many tokens as its original, which a mean cross-entropy relies on. Repeating the last record also
keeps a sorted batch sorted.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from dpgrad._base.containers import copied, shared_tables
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.data.batch_parts import Kind, Part, as_checked, count_records, is_irregular
from dpgrad.data.collation import BatchLayout
from dpgrad.errors import DpgradError

#: The error for a step whose rows may include padding that no tag points out.
UNTRACED_PADDING = (
    "pad_to_multiple_of fills batches up with copies of a record, but dpgrad could not follow the model's input from "
    "the loader, so it cannot tell which rows are copies. Tokenise and convert in the dataset or the collate function, "
    "and pass the model the loader's tensors or tensors that torch computes from them. Or remove pad_to_multiple_of."
)
#: What the report adds to its line on an unchecked step, if the loader pads.
UNCHECKED_PADDING = (
    "With pad_to_multiple_of, ε also needs every row that left torch to come back in its own place, or copies of a "
    "record count as records. verify_step does not check that."
)
_JOINED = "joins the records end to end, or holds their offsets"


class Filled(NamedTuple):
    """A collated batch with its padding."""

    #: The batch, as `BatchLayout.tagged` takes it.
    value: Any
    #: How many rows it has.
    size: int
    #: How many of the last rows are copies.
    padding: int


def filled(layout: BatchLayout, collated: Any, drawn: int, multiple: int) -> Filled:
    """Return a batch of `drawn` records, filled up to a `multiple` of rows. An empty one stays empty."""
    if not drawn:
        return Filled(collated, size=0, padding=0)
    checked = as_checked(collated)
    value = checked.value
    if checked.ownership is not None:
        _refuse_joined(layout, value)
    with disable_torch_function():
        parts = layout.parts(value)
        records = count_records(parts, drawn)
        # Also if this batch needs no padding, so that training fails at its first step and not at a random one.
        _check_fillable(parts, records)
        padding = -records % multiple
        if padding:
            value = layout.map(value, lambda part: _filled_part(part, padding))
            value = layout.with_size(value, records, records + padding)
    return Filled(checked._replace(value=value), records + padding, padding)


def _refuse_joined(layout: BatchLayout, value: Any) -> None:
    """Raise for a batch whose records may have several rows, naming the part that shows it if there is one."""
    for part in layout.parts(value):
        if part.kind is Kind.JOINED:
            place = "".join(f"[{key!r}]" for key in part.path)
            raise _cannot_fill(f"batch{place} {_JOINED}")
    raise _cannot_fill(f"the collate function {_JOINED}")


def _check_fillable(parts: list[Part], records: int) -> None:
    """Raise unless the batch's last record can be found in each of its `parts`."""
    for part in parts:
        obstacle = _obstacle(part, records)
        if obstacle is not None:
            place = "".join(f"[{key!r}]" for key in part.path)
            raise _cannot_fill(f"batch{place} {obstacle}")
    if all(part.records is None for part in parts):
        raise _cannot_fill("nothing in the batch has a row for each record")


def _obstacle(part: Part, records: int) -> str | None:
    """Return a clause that says why `part` cannot be filled up, or None if it can."""
    if part.kind is Kind.FIXED or part.value is None:
        return None
    if part.kind is Kind.UNKNOWN:
        return "differs in structure from batch to batch"
    if part.kind in (Kind.JOINED, Kind.BOUNDS):
        return _JOINED
    if is_irregular(part.value):
        return "is a sparse or nested tensor"
    if isinstance(part.value, Mapping):
        return "has a key for each record"
    if part.records != records:
        return "does not have one row for each record"
    return None


def _cannot_fill(reason: str) -> DpgradError:
    return DpgradError(
        f"pad_to_multiple_of repeats the last record of a batch, but {reason}. Have the collate function return dense "
        "tensors with one row for each record, as dpgrad.PadCollate does, or remove pad_to_multiple_of."
    )


def _filled_part(part: Part, padding: int) -> Any:
    """Return the value of `part` with `padding` copies of its last record."""
    value = part.value
    if part.kind is Kind.PACKED:
        return _filled_packed(value, padding)
    if part.kind is Kind.ITEMS:
        return _filled_items(value, padding)
    if part.kind is not Kind.ROWS:
        return value
    if isinstance(value, Tensor):
        return _filled_tensor(value, part.axis, padding)
    last = value.take([-1] * padding, axis=part.axis)
    return np.concatenate([value, last], axis=part.axis)


def _filled_tensor(tensor: Tensor, axis: int, padding: int) -> Tensor:
    rows = tensor.detach()
    last = rows.narrow(axis, -1, 1)
    result = torch.cat([rows, *[last] * padding], axis)
    if tensor.is_pinned():
        result = result.pin_memory()
    is_custom_subclass = type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter)
    if is_custom_subclass:
        result.__class__ = type(tensor)
        result.__dict__ = dict(vars(tensor))
    return result.requires_grad_(tensor.requires_grad)


def _filled_packed(packed: PackedSequence, padding: int) -> PackedSequence:
    sequences = unpack_sequence(packed)
    sequences += [sequences[-1]] * padding
    return pack_sequence(sequences, enforce_sorted=packed.sorted_indices is None)


def _filled_items(items: Any, padding: int) -> Any:
    """Fill up a list, a tuple, a deque or an array with an item for each record."""
    # Real copies, because a tensor that several items refer to may be taken for a table, which gets no tag.
    tables = shared_tables(items)
    copies = [copied(items[-1], tables) for _ in range(padding)]
    if isinstance(items, np.ndarray):
        result = items.take([*range(len(items)), *[-1] * padding], axis=0)
        for place, item in enumerate(copies, len(items)):
            result[place] = item
        return result
    if isinstance(items, deque):
        return deque([*items, *copies])
    return type(items)([*items, *copies])
