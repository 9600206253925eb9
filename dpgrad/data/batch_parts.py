"""The parts of a collated batch, and what the check of a collate function can find wrong with them.

A batch is a nest of containers, such as `{"ids": tensor, "labels": list}`. Its *parts* are the leaves of that nest. A
list with an item for each record counts as one leaf.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.containers import is_sequence
from dpgrad.tracing.storage import is_sparse

#: The keys, positions or attribute names that lead from a batch to one of its parts.
Path = tuple[Any, ...]
_LARGEST_SPARSE_SQUARE = 2048


class Kind(Enum):
    """How a part of a batch holds the records. Pickles store these by number, so their order must stay."""

    #: Its size does not depend on the number of records.
    FIXED = auto()
    #: A tensor or an array with a row for each record.
    ROWS = auto()
    #: Each record adds any number of rows or items, as it does to the flat ids of an EmbeddingBag.
    JOINED = auto()
    #: A vector with one entry more than there are records, such as offsets that include the end.
    BOUNDS = auto()
    #: A list or another container with an item for each record.
    ITEMS = auto()
    #: A `PackedSequence`.
    PACKED = auto()
    #: It does not match the batches that the layout was learnt from.
    UNKNOWN = auto()


class Part(NamedTuple):
    """One part of a batch."""

    path: Path
    kind: Kind
    #: For a tensor or an array, the axis that grows with the number of records.
    axis: int
    value: Any

    @property
    def records(self) -> int | None:
        """How many records it holds, or None if its size does not tell."""
        if self.kind is Kind.PACKED:
            # Every sequence is in the first time step. An empty part has no time steps.
            first_step = self.value.batch_sizes[:1]
            return int(first_step.sum())
        if self.kind is Kind.ITEMS:
            return len(self.value)
        if self.kind is Kind.ROWS:
            return self.value.size(0) if is_nested(self.value) else self.value.shape[self.axis]
        return None


def count_records(parts: list[Part], drawn: int) -> int:
    """Return how many of the `drawn` records a batch holds. A collate function may leave out those that failed."""
    sizes = {part.records for part in parts if part.records is not None}
    if not sizes or drawn in sizes:
        return drawn
    return min(*sizes, drawn)


@dataclass(frozen=True)
class Finding:
    """What is wrong with a part of a batch."""

    #: A clause for an error or a warning. It names the collate function, and quotes no value of the records.
    reason: str
    #: Whether a record was seen to change another's values. If so, a gradient through the part is refused.
    #: Otherwise the step is reported as unchecked.
    certain: bool = False


#: The findings of one batch, by the path of their part. If the part is a list of records that have fields, the path
#: ends with the key of the field.
Findings = dict[Path, Finding]
#: The path of a finding that casts doubt on the whole batch. No real part has this path.
EVERY_PART: Path = (..., ...)


class PartRows(NamedTuple):
    """The rows of one array in a joined batch."""

    #: The record of each row.
    owners: np.ndarray
    #: If its values are indices that have been offset, each record's number of rows in what they may point into.
    targets: tuple[np.ndarray, ...] = ()
    #: Whether all of a record's values have the same offset.
    has_one_offset: bool = True


@dataclass(frozen=True)
class Ownership:
    """Which record each row comes from, in a *joined* batch: one whose records may have any number of rows."""

    #: For each record, its index in the list that the collate function was given. One without any rows is left out.
    places: tuple[int, ...]
    #: The arrays in which each record has been found with the rows that it gets alone.
    parts: dict[Path, PartRows]
    #: The vectors that say where the records' segments start and end, such as `cu_seqlens`.
    bounds: frozenset[Path]
    #: Each record's number of rows, for all the parts that differ in those.
    row_counts: tuple[np.ndarray, ...]


class Checked(NamedTuple):
    """What a collate function returned, together with what the check of that function found."""

    value: Any
    findings: Findings
    #: For each of the batch's records, its place among those that the function was given. It is empty if they could
    #: not be found, and None if nobody has asked, or if the function is not known to move or leave out any.
    places: list[int] | None = None
    #: None if each record has one row.
    ownership: Ownership | None = None


def as_checked(batch: Any) -> Checked:
    """Return `batch` as a `Checked`. It has no findings if its collate function is not one that gets checked."""
    return batch if isinstance(batch, Checked) else Checked(batch, {})


def is_nested(value: Any) -> bool:
    """Return whether `value` is a nested tensor."""
    return isinstance(value, Tensor) and value.is_nested


def is_dense(value: Any) -> bool:
    """Return whether `value` is an ordinary strided tensor."""
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def is_irregular(value: Any) -> bool:
    """Return whether `value` is a tensor of any other kind, such as a sparse or a nested one."""
    return isinstance(value, Tensor) and not is_dense(value)


def can_be_tagged(value: Any) -> bool:
    """Return whether `value` is a dense tensor, or a sparse one that the check of a collate function can make dense."""
    if not isinstance(value, Tensor) or not is_sparse(value):
        return is_dense(value)
    # The adjacency matrix of a batch of graphs grows along both axes.
    is_square = value.ndim == 2 and value.shape[0] == value.shape[1]
    return not is_square or len(value) <= _LARGEST_SPARSE_SQUARE


def is_array(value: Any) -> bool:
    """Return whether `value` is a tensor, or a NumPy array of anything but objects."""
    return isinstance(value, (Tensor, np.ndarray)) and not is_sequence(value)


def is_collection(value: Any) -> bool:
    """Return whether `value` is a mapping, a list, a tuple, a deque or an array of objects."""
    return is_sequence(value) or isinstance(value, Mapping)


def emptied(part: Part) -> Any:
    """Return the value of `part` with no records in it."""
    value = part.value
    if part.kind in (Kind.FIXED, Kind.UNKNOWN):
        return value
    if part.kind is Kind.PACKED:
        fields = [None if tensor is None else tensor[:0].clone() for tensor in value]
        return value._make(fields)
    if isinstance(value, Mapping):
        return {}
    if isinstance(value, deque):
        return deque(maxlen=value.maxlen)
    if not is_array(value):
        return value[:0]
    if is_irregular(value):
        return _emptied_irregular(value, part.axis)
    length = 1 if part.kind is Kind.BOUNDS else 0
    earlier_axes = [slice(None)] * part.axis
    cut = value[(*earlier_axes, slice(length))]
    # Through a view, the record's values could still be read.
    return cut.clone() if isinstance(cut, Tensor) else cut.copy()


def _emptied_irregular(tensor: Tensor, axis: int) -> Tensor:
    """Return a sparse or nested tensor of the same layout, with no records in it."""
    if tensor.layout is torch.jagged:
        values = tensor.values()
        offsets = tensor.offsets()  # type: ignore[attr-defined]
        return torch.nested.nested_tensor_from_jagged(values[:0].clone(), offsets[:1].clone())
    if tensor.is_nested:
        return torch.nested.nested_tensor([], dtype=tensor.dtype, device=tensor.device)
    empty = tensor.to_sparse().narrow_copy(axis, 0, 0)
    return empty.to_sparse(layout=tensor.layout)
