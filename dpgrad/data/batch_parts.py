"""The parts of a collated batch, and what can be found wrong with them."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.containers import is_sequence

#: The keys that lead from a batch to one of its parts.
Path = tuple[Any, ...]


class Kind(Enum):
    """How a part of a batch holds the records."""

    #: It does not grow with their number.
    FIXED = auto()
    #: A tensor or an array with a row for each.
    ROWS = auto()
    #: Each adds any number of rows or items, as to the flat ids of an EmbeddingBag.
    JOINED = auto()
    #: A vector with one entry more than there are records, as offsets that include the end.
    BOUNDS = auto()
    #: A list or another container with an item for each.
    ITEMS = auto()
    #: A `PackedSequence`.
    PACKED = auto()
    #: It was not in the batches that the layout was learnt from.
    UNKNOWN = auto()


class Part(NamedTuple):
    """A part of a batch that has no smaller ones, apart from its records."""

    path: Path
    kind: Kind
    axis: int
    value: Any

    @property
    def records(self) -> int | None:
        """How many records it has room for, if that can be told."""
        if self.kind is Kind.PACKED:
            return int(self.value.batch_sizes[:1].sum())
        if self.kind is Kind.ITEMS:
            return len(self.value)
        if self.kind is Kind.ROWS:
            return self.value.size(0) if is_nested(self.value) else self.value.shape[self.axis]
        return None


def count_records(parts: list[Part], drawn: int) -> int:
    """Return how many of the `drawn` records a batch holds. A collate function may leave out those that failed."""
    sizes = {part.records for part in parts if part.records is not None}
    return drawn if drawn in sizes or not sizes else min(*sizes, drawn)


@dataclass(frozen=True)
class Finding:
    """What is wrong with a part of a batch."""

    #: A clause that names the collate function, and holds no value of the records.
    reason: str
    #: Whether a record was seen to change another's values.
    certain: bool = False


#: By the path of a part, to which a list of records adds the key of a field.
Findings = dict[Path, Finding]
#: The path of a finding that casts doubt on the whole batch. No part has it.
EVERY_PART: Path = (..., ...)


class Checked(NamedTuple):
    """A batch on its way from the collate function, with what the check of that function found."""

    value: Any
    findings: Findings


def is_nested(value: Any) -> bool:
    """Return whether `value` is a nested tensor."""
    return isinstance(value, Tensor) and value.is_nested


def is_array(value: Any) -> bool:
    """Return whether `value` is a tensor, or a NumPy array of anything but objects."""
    return isinstance(value, (Tensor, np.ndarray)) and not is_sequence(value)


def is_collection(value: Any) -> bool:
    """Return whether `value` is a list, a dict or the like."""
    return is_sequence(value) or isinstance(value, Mapping)


def emptied(part: Part) -> Any:
    """Return `part` with no records in it."""
    value = part.value
    if part.kind in (Kind.FIXED, Kind.UNKNOWN):
        return value
    if part.kind is Kind.PACKED:
        return value._make(None if tensor is None else tensor[:0].clone() for tensor in value)
    if isinstance(value, Mapping):
        return {}
    if isinstance(value, deque):
        return deque(maxlen=value.maxlen)
    if not is_array(value):
        return value[:0]
    if isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided):
        return _emptied_irregular(value, part.axis)
    kept = slice(1 if part.kind is Kind.BOUNDS else 0)
    cut = value[(slice(None),) * part.axis + (kept,)]
    # A view would keep the record in reach.
    return cut.clone() if isinstance(cut, Tensor) else cut.copy()


def _emptied_irregular(tensor: Tensor, axis: int) -> Tensor:
    if tensor.layout is torch.jagged:
        values, offsets = tensor.values(), tensor.offsets()  # type: ignore[attr-defined]
        return torch.nested.nested_tensor_from_jagged(values[:0].clone(), offsets[:1].clone())
    if tensor.is_nested:
        return torch.nested.nested_tensor([], dtype=tensor.dtype, device=tensor.device)
    nothing = tensor.to_sparse().narrow_copy(axis, 0, 0)
    return nothing.to_sparse(layout=tensor.layout)
