"""Where a collate function puts the records, learnt by collating two and then three copies of one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, members, replaced
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.data.batch_parts import Checked, Kind, Part, Path, count_records, is_array, is_collection, is_nested
from dpgrad.data.batch_tags import Tagger
from dpgrad.tracing.tags import Batch

PROBE_SIZES = (2, 3)
_DEEPEST = 8


@dataclass
class BatchLayout:
    """How a batch, or something in it, changes with the number of records."""

    kind: Kind = Kind.FIXED
    #: The axis of a tensor or an array that grows.
    axis: int = 0
    #: For a container, the layouts of what it holds.
    inner: dict[Any, "BatchLayout"] = field(default_factory=dict)

    @classmethod
    def between(cls, two: Any, three: Any) -> "BatchLayout":
        """Return the layout that explains batches of two and of three records."""
        two, three = (batch.value if isinstance(batch, Checked) else batch for batch in (two, three))
        layout = cls._between(two, three, ())
        # Copies of one record all have the same key.
        if isinstance(two, Mapping) and len(two) == 1 and layout.is_fixed():
            return cls(Kind.ITEMS)
        return layout

    @classmethod
    def _between(cls, two: Any, three: Any, outer: tuple[int, ...]) -> "BatchLayout":
        if isinstance(two, PackedSequence):
            return cls(Kind.PACKED)
        if is_nested(two):
            return cls(Kind.ROWS)
        if is_array(two):
            return cls._between_shapes(two.shape, three.shape) if is_array(three) else cls(Kind.UNKNOWN)
        if is_collection(two) and is_collection(three) and len(two) != len(three):
            return cls(Kind.ITEMS if (len(two), len(three)) == PROBE_SIZES else Kind.JOINED)
        if id(two) in outer or len(outer) > _DEEPEST:
            return cls()
        small, large, outer = _contents(two), _contents(three), (*outer, id(two))
        return cls(inner={key: cls._between(small[key], large[key], outer) for key in small if key in large})

    @classmethod
    def _between_shapes(cls, two: tuple[int, ...], three: tuple[int, ...]) -> "BatchLayout":
        if len(two) != len(three):
            return cls(Kind.UNKNOWN)
        sizes = list(zip(two, three, strict=True))
        if PROBE_SIZES in sizes:
            return cls(Kind.ROWS, sizes.index(PROBE_SIZES))
        if sizes == [(3, 4)]:
            return cls(Kind.BOUNDS)
        # An axis that stays empty belongs to a record without entries.
        growing = [axis for axis, (small, large) in enumerate(sizes) if small != large or not small]
        return cls(Kind.JOINED, growing[0]) if growing else cls()

    def is_fixed(self) -> bool:
        """Return whether nothing in it grows with the number of records."""
        return self.kind is Kind.FIXED and all(layout.is_fixed() for layout in self.inner.values())

    def _kind_of(self, value: Any) -> Kind:
        """Return the kind of `value`, which may not be what stood in its place in the probes."""
        if self.kind is Kind.FIXED and not self.inner:
            return Kind.FIXED
        if self.kind is Kind.FIXED:
            is_keyed = isinstance(value, Mapping) and len(self.inner) == 1 and self.is_fixed()
            return Kind.ITEMS if is_keyed and value.keys() != self.inner.keys() else Kind.UNKNOWN
        if isinstance(value, PackedSequence):
            fits = self.kind is Kind.PACKED
        elif is_array(value):
            fits = self.kind not in (Kind.ITEMS, Kind.PACKED) and self.axis < value.ndim
        else:
            fits = self.kind in (Kind.ITEMS, Kind.JOINED) and is_collection(value)
        return self.kind if fits else Kind.UNKNOWN

    def map(self, value: Any, change: Callable[[Part], Any], path: Path = ()) -> Any:
        """Return `value` with what `change` returns for each part in place of that part."""
        kind = self._kind_of(value)
        items = _contents(value) if self.inner and kind is not Kind.ITEMS else None
        if not items:
            return change(Part(path, kind, self.axis, value))
        changed = {key: self.inner.get(key, _UNKNOWN).map(item, change, (*path, key)) for key, item in items.items()}
        return replaced(value, {key: item for key, item in changed.items() if item is not items[key]})

    def parts(self, value: Any) -> list[Part]:
        """Return the parts of the batch `value`."""
        found = []

        def note(part: Part) -> Any:
            found.append(part)
            return part.value

        self.map(value, note)
        return found

    def tagged(self, value: Any, drawn: int) -> tuple[Any, Batch, bool]:
        """Return the batch with its tensors tagged, their records, and whether it has values that are not tagged.

        If no record was `drawn`, `value` holds two copies of one, which are cut out.
        """
        value, findings = value if isinstance(value, Checked) else (value, {})
        with disable_torch_function():
            parts = self.parts(value)
            batch = Batch(count_records(parts, drawn) if drawn else 0)
            tagger = Tagger(batch, parts, findings if drawn else {})
            value = self.map(value, tagger.tagged if drawn else tagger.emptied)
        return value, batch, tagger.opaque


_UNKNOWN = BatchLayout(Kind.UNKNOWN)


def _contents(value: Any) -> dict[Any, Any]:
    """Return all that a container holds. An ordinary object counts as one if it has tensors or arrays."""
    items = members(value) or {}
    if is_collection(value) or is_dataclass(value) or any(map(is_array, items.values())) or children(value):
        return items
    return {}
