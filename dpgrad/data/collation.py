"""Learning where a collate function puts the records, and tagging its batches to match.

The loader first collates two and then three copies of one record. These two batches are the *probes*. Whatever has size
2 in the first and size 3 in the second has a place for each record. The result is a `BatchLayout`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, members, replaced
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.data.batch_parts import (
    Kind,
    Part,
    Path,
    as_checked,
    count_records,
    is_array,
    is_collection,
    is_dense,
    is_nested,
)
from dpgrad.data.batch_tags import Tagger
from dpgrad.tracing.tags import Batch

#: How many copies of the record each probe has.
PROBE_SIZES = (2, 3)
# The sizes that a vector of offsets has in the probes, if it includes the end of the last record.
_BOUNDS_SIZES = (3, 4)
# Containers that nest deeper than this are not looked into.
_MAX_DEPTH = 8
# The attribute in which a PyG batch keeps its size, out of sight of `members`.
_NUMBER_OF_GRAPHS = "_num_graphs"


@dataclass
class BatchLayout:
    """How a batch, or something in it, changes with the number of records.

    It is a tree of the same form as the batch. A container with a fixed set of keys has the kind `FIXED`, and a layout
    in `inner` for each key.
    """

    kind: Kind = Kind.FIXED
    #: The axis of a tensor or an array that grows.
    axis: int = 0
    #: For a container, the layouts of what it holds.
    inner: dict[Any, "BatchLayout"] = field(default_factory=dict)
    #: Whether it is a single number that says how many records the batch has.
    is_size: bool = False

    @classmethod
    def between(cls, two: Any, three: Any) -> "BatchLayout":
        """Return the layout that explains the probes, which are batches of `two` and of `three` records."""
        two = as_checked(two).value
        three = as_checked(three).value
        layout = cls._between(two, three, ancestors=())
        # A mapping with a key for each record does not grow in the probes, as copies of one record share their key.
        if isinstance(two, Mapping) and len(two) == 1 and layout.is_fixed():
            return cls(Kind.ITEMS)
        return layout

    @classmethod
    def _between(cls, two: Any, three: Any, ancestors: tuple[int, ...]) -> "BatchLayout":
        """Return the layout of one value in the probes. `ancestors` has the `id` of each container around `two`."""
        if isinstance(two, PackedSequence):
            return cls(Kind.PACKED)
        if (_as_number(two), _as_number(three)) == PROBE_SIZES:
            return cls(Kind.FIXED, is_size=True)
        if is_nested(two):
            return cls(Kind.ROWS)
        if is_array(two):
            if not is_array(three):
                return cls(Kind.UNKNOWN)
            return cls._between_shapes(two.shape, three.shape)
        if is_collection(two) and is_collection(three) and len(two) != len(three):
            has_item_per_record = (len(two), len(three)) == PROBE_SIZES
            return cls(Kind.ITEMS if has_item_per_record else Kind.JOINED)
        if id(two) in ancestors or len(ancestors) > _MAX_DEPTH:
            return cls(Kind.FIXED)

        in_two = _contents(two)
        in_three = _contents(three)
        inner = {}
        for key, item in in_two.items():
            if key in in_three:
                inner[key] = cls._between(item, in_three[key], (*ancestors, id(two)))
        return cls(Kind.FIXED, inner=inner)

    @classmethod
    def _between_shapes(cls, two: tuple[int, ...], three: tuple[int, ...]) -> "BatchLayout":
        """Return the layout of an array that has these shapes in the probes."""
        if len(two) != len(three):
            return cls(Kind.UNKNOWN)
        sizes_by_axis = list(zip(two, three, strict=True))
        if PROBE_SIZES in sizes_by_axis:
            return cls(Kind.ROWS, axis=sizes_by_axis.index(PROBE_SIZES))
        if sizes_by_axis == [_BOUNDS_SIZES]:
            return cls(Kind.BOUNDS)
        for axis, (size_in_two, size_in_three) in enumerate(sizes_by_axis):
            # An axis that stays empty counts as growing: the probed record happens to have no entries.
            if size_in_two != size_in_three or size_in_two == 0:
                return cls(Kind.JOINED, axis)
        return cls(Kind.FIXED)

    def is_fixed(self) -> bool:
        """Return whether nothing in it grows with the number of records."""
        return self.kind is Kind.FIXED and all(layout.is_fixed() for layout in self.inner.values())

    def _kind_of(self, value: Any) -> Kind:
        """Return the kind of `value` as a part. It may differ from what stood in its place in the probes."""
        if self.kind is not Kind.FIXED:
            return self.kind if self._fits(value) else Kind.UNKNOWN
        if not self.inner:
            return Kind.FIXED
        # The probes had a container here. As in `between`, its only key may have been the probed record's own.
        may_be_keyed_by_record = isinstance(value, Mapping) and len(self.inner) == 1 and self.is_fixed()
        if may_be_keyed_by_record and value.keys() != self.inner.keys():
            return Kind.ITEMS
        return Kind.UNKNOWN

    def _fits(self, value: Any) -> bool:
        """Return whether `value` can be a part of this layout's kind, which is not `FIXED`."""
        if isinstance(value, PackedSequence):
            return self.kind is Kind.PACKED
        if is_array(value):
            return self.kind not in (Kind.ITEMS, Kind.PACKED) and self.axis < value.ndim
        return self.kind in (Kind.ITEMS, Kind.JOINED) and is_collection(value)

    def map(self, value: Any, change: Callable[[Part], Any], path: Path = ()) -> Any:
        """Return the batch `value` with each part replaced by `change(part)`. Only changed containers are copied."""
        kind = self._kind_of(value)
        is_container = bool(self.inner) and kind is not Kind.ITEMS
        items = _contents(value) if is_container else None
        if not items:
            return change(Part(path, kind, self.axis, value))
        changes = {}
        for key, item in items.items():
            layout = self.inner.get(key, _UNKNOWN)
            mapped = layout.map(item, change, (*path, key))
            if mapped is not item:
                changes[key] = mapped
        return replaced(value, changes)

    def parts(self, value: Any) -> list[Part]:
        """Return the parts of the batch `value`."""
        parts = []

        def collect(part: Part) -> Any:
            parts.append(part)
            return part.value

        self.map(value, collect)
        return parts

    def with_size(self, value: Any, old_size: int, new_size: int) -> Any:
        """Return the batch `value` with `new_size` wherever the collate function has put its number of records."""
        if self.is_size and _as_number(value) == old_size:
            return value + (new_size - old_size)  # This keeps its type.
        if not self.inner:
            return value
        changes = {}
        for key, item in _contents(value).items():
            resized = self.inner.get(key, _UNKNOWN).with_size(item, old_size, new_size)
            if resized is not item:
                changes[key] = resized
        return replaced(value, changes)

    def tagged(self, value: Any, drawn: int, padding: int = 0) -> tuple[Any, Batch, bool]:
        """Tag a collated batch of `drawn` records. If there are none, `value` holds two copies of one, to be cut out.

        The last `padding` of those records are copies that count for nothing.

        Returns:
            What the training loop gets, the `Batch` that its tags refer to, and whether any of its values has no tag.
        """
        value, findings, _, ownership = as_checked(value)
        with disable_torch_function():
            parts = self.parts(value)
            if drawn:
                size = count_records(parts, drawn) if ownership is None else len(ownership.places)
                batch = Batch(size, padding=padding)
                tagger = Tagger(batch, parts, findings, ownership)
                value = self.map(value, tagger.tagged)
            else:
                batch = Batch(0)
                tagger = Tagger(batch, parts, {}, ownership)
                value = self.map(value, tagger.emptied)
                _forget_number_of_graphs(value)
        return value, batch, tagger.opaque


# The layout of whatever is under a key that the probes did not have.
_UNKNOWN = BatchLayout(Kind.UNKNOWN)


def _forget_number_of_graphs(batch: Any) -> None:
    """Have the PyG batches in an emptied `batch` count their graphs by `ptr`, so that their stand-ins do so too."""
    if hasattr(type(batch), "num_graphs") and hasattr(batch, _NUMBER_OF_GRAPHS) and hasattr(batch, "ptr"):
        delattr(batch, _NUMBER_OF_GRAPHS)
    elif is_collection(batch):
        for item in (members(batch) or {}).values():
            _forget_number_of_graphs(item)


def _as_number(value: Any) -> float | None:
    """Return the number in `value`, if it is a real number, or a dense tensor or an array with just one."""
    has_values = isinstance(value, np.ndarray) or (is_dense(value) and not value.is_meta)
    if has_values and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _contents(value: Any) -> dict[Any, Any]:
    """Return all that a container holds. An ordinary object counts as one if it has tensors or arrays."""
    items = members(value) or {}
    if is_collection(value) or is_dataclass(value):
        return items
    has_arrays = any(is_array(item) for item in items.values())
    if has_arrays or children(value):
        return items
    return {}
