"""Where a collate function puts the records, learnt by collating two and then three copies of one."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad.capture.intercept import watch
from dpgrad.structures import children, replaced
from dpgrad.tracing.storage import fills_storage, set_tag
from dpgrad.tracing.tags import Batch, Mixed, leading_rows

PROBE_SIZES = (2, 3)

_CONCATENATED = Mixed(
    "the collate function joins the records end to end, as for graphs, and not along an axis with one row each",
    concatenated=True,
)


@dataclass
class Layout:
    """How one part of a batch changes with the number of records. With no field set, it does not."""

    #: The axis that grows with it; 0 for a list with an item for each record.
    axis: int | None = None
    #: The length of that axis for no records, as 1 for offsets that include the end.
    extra: int = 0
    #: Whether each record adds exactly one row.
    single: bool = True
    parts: dict[Any, "Layout"] = field(default_factory=dict)

    @classmethod
    def between(cls, two: Any, three: Any) -> "Layout":
        """Return the layout that explains batches of two and of three records."""
        if isinstance(two, (Tensor, np.ndarray)) and two.ndim == getattr(three, "ndim", None):
            sizes = list(zip(two.shape, three.shape, strict=True))
            if PROBE_SIZES in sizes:
                return cls(sizes.index(PROBE_SIZES))
            if sizes == [(3, 4)]:
                return cls(0, extra=1)
            return next((cls(axis, single=False) for axis, (a, b) in enumerate(sizes) if a != b), cls())
        if isinstance(two, (list, tuple)) and len(two) != len(three):
            return cls(0)
        small, large = children(two) or {}, children(three) or {}
        return cls(parts={key: cls.between(item, large[key]) for key, item in small.items() if key in large})

    def _map(self, value: Any, change: Any) -> Any:
        items = (children(value) or {}) if self.parts else {}
        if not items:
            return change(self, value)
        changed = {key: self.parts.get(key, _FIXED)._map(item, change) for key, item in items.items()}
        return replaced(value, {key: item for key, item in changed.items() if item is not items[key]})

    def _leaves(self, value: Any) -> list[tuple["Layout", Any]]:
        items = children(value) if self.parts else None
        if not items:
            return [(self, value)]
        return [leaf for key, item in items.items() for leaf in self.parts.get(key, _FIXED)._leaves(item)]

    def emptied(self, batch: Any) -> Any:
        """Return `batch` with no records in it."""

        def cut(layout: Layout, value: Any) -> Any:
            if layout.axis is None:
                return value
            index = (slice(None),) * layout.axis + (slice(layout.extra),)
            return value[index] if layout.axis else value[index[0]]

        return self._map(batch, cut)

    def tagged(self, value: Any, drawn: int) -> tuple[Any, Batch, bool]:
        """Return the batch with its tensors tagged, their records, and whether it has values that are not tagged."""
        value = value if drawn else self.emptied(value)
        leaves = self._leaves(value)
        traceable = [(layout, leaf) for layout, leaf in leaves if layout._has_rows(leaf)]
        sizes = {leaf.shape[layout.axis] for layout, leaf in traceable if layout.single}
        # A collate function may leave out records that failed to load.
        batch = Batch(min(sizes) if len(sizes) == 1 and min(sizes) < drawn else drawn)

        def tag(layout: Layout, leaf: Any) -> Any:
            if not layout._has_rows(leaf):
                return leaf
            assert layout.axis is not None
            # The tag covers the whole storage, which must therefore not be the dataset's.
            own = leaf.detach() if leaf._base is None and fills_storage(leaf) else leaf.detach().clone()
            if type(leaf) is not Tensor and not isinstance(leaf, nn.Parameter):
                own.__class__, own.__dict__ = type(leaf), dict(vars(leaf))
            has_rows = batch.size <= 1 or (layout.single and own.shape[layout.axis] == batch.size)
            set_tag(own, leading_rows(batch, layout.axis) if has_rows else _CONCATENATED)
            return watch(own.requires_grad_(leaf.requires_grad))

        with torch._C.DisableTorchFunction():
            return self._map(value, tag), batch, len(traceable) < len(leaves)

    def _has_rows(self, leaf: Any) -> bool:
        return self.axis is not None and not self.extra and isinstance(leaf, Tensor) and leaf.layout is torch.strided


_FIXED = Layout()
