"""Comparing the rows that a record gets in two collated batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence

from dpgrad._base.containers import SCALARS, children
from dpgrad.data.batch_parts import Kind, Part, Path, count_records, is_array, is_collection
from dpgrad.data.collation import BatchLayout

# Arithmetic on a whole batch may round differently. By the size of a float, in bytes:
_TOLERANCE = {2: 1e-2, 4: 1e-5}
_FINEST_TOLERANCE = 1e-10


class Columns:
    """The batch `value` that `records` were collated to, as a sequence of rows for each of its parts."""

    def __init__(self, layout: BatchLayout, value: Any, records: list[Any]) -> None:
        parts = layout.parts(value)
        self.records = records
        self.size = count_records(parts, len(records))
        #: The parts that have a row or an item for each record.
        self.rows: dict[Path, Any] = {}
        #: The parts that hold the records' entries end to end, along their first axis.
        self.joined: dict[Path, Any] = {}
        #: The vectors that could say where each record's entries start, each with the last one's end or None added.
        self.offsets: dict[Path, list[Any]] = {}
        #: The parts that are the same size for any number of records.
        self.fixed: dict[Path, Any] = {}
        for part in parts:
            self._add(part)
        for path, rows in self.rows.items() if self.joined else ():
            if are_integers(rows) and not rows[:1].any():
                self.offsets.setdefault(path, [*rows.tolist(), None])

    def _add(self, part: Part) -> None:
        value = part.value
        is_irregular = isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided)
        if part.kind is Kind.UNKNOWN or is_irregular:  # The loader does not vouch for these.
            return
        if part.kind is Kind.FIXED:
            if type(value) in SCALARS or is_array(_plain(value)):
                self.fixed[part.path] = _plain(value)
        elif part.kind is Kind.PACKED:
            self.rows[part.path] = _plain(pad_packed_sequence(value, batch_first=True)[0])
        elif is_collection(value):
            if part.records == self.size:
                self._add_items(part.path, list(value.values() if isinstance(value, Mapping) else value))
        elif part.kind is Kind.BOUNDS:
            self.rows[part.path] = _plain(value)[:-1]
            self.offsets[part.path] = value.tolist()
        else:
            array = np.moveaxis(_plain(value), part.axis, 0) if part.axis else _plain(value)
            (self.rows if part.records == self.size else self.joined)[part.path] = array

    def _add_items(self, path: Path, items: list[Any]) -> None:
        """Add a list of records, with a column for each field if they have fields."""
        first = items[0] if items else None
        if isinstance(first, (tuple, Mapping)) and all(type(item) is type(first) for item in items):
            keys = list(first) if isinstance(first, Mapping) else range(len(first))
            if all(len(item) == len(first) for item in items):
                for key in keys:
                    column = [item.get(key) if isinstance(item, Mapping) else item[key] for item in items]
                    self.rows[(*path, key)] = column
                return
        self.rows[path] = items

    def row_shape(self, path: Path) -> Any:
        """Return the shape that the rows at `path` are padded to. It is None for a list, or a missing part."""
        rows = self.rows.get(path, self.joined.get(path))
        if isinstance(rows, list) and rows:
            return getattr(_plain(rows[0]), "shape", None) if _all_as_long(rows) else None
        return None if rows is None else getattr(rows, "shape", ())[1:]

    def padding(self) -> dict[Path, Any]:
        """Return the shape of a row in each part that is an array."""
        return {path: rows.shape[1:] for path, rows in self.rows.items() if isinstance(rows, np.ndarray)}

    def whole(self, path: Path) -> Any:
        """Return all of the part at `path`, or None if it is missing."""
        return next((parts[path] for parts in (self.rows, self.joined, self.fixed) if path in parts), None)

    def entries(self, path: Path) -> Any:
        """Return the first record's share of a part, in a batch that holds copies of that record."""
        rows = self.joined.get(path, self.rows.get(path))
        return None if rows is None else rows[: len(rows) // max(self.size, 1)]

    def holds(self, path: Path, row: int, alone: "Columns") -> bool:
        """Return whether `row` of the part at `path` is, up to padding, the first row of `alone`."""
        if path in self.offsets:
            start, end = self.offsets[path][row : row + 2]
            if any(same(joined[start:end], alone.entries(name)) for name, joined in self.joined.items()):
                return True
        own = alone.rows.get(path)
        return own is not None and len(own) > 0 and same(self.rows[path][row], own[0], padded=True)

    def is_constant(self, path: Path, other: "Columns") -> bool:
        """Return whether a part without rows tells no more about this batch than its shapes do."""
        value, others = self.fixed[path], other.fixed.get(path, ())
        if same(value, others) or in_a_corner(value, others):  # As a causal mask is.
            return True
        is_number = all(is_array(each) and not each.ndim and each.dtype.kind in "iuf" for each in (value, others))
        return is_number and value.item() in self._sizes() and others.item() in other._sizes()

    def _sizes(self) -> set[int]:
        return {self.size, *(size for path in self.rows for size in self.row_shape(path) or ())}

    def contains(self, path: Path, alone: "Columns") -> bool:
        """Return whether the entries of the record in `alone` lie in one run in the joined part at `path`."""
        joined, entries = self.joined[path], alone.entries(path)
        if not isinstance(entries, np.ndarray) or entries.shape[1:] != joined.shape[1:]:
            return False
        return entries.astype(joined.dtype).tobytes() in joined.tobytes()


def are_integers(rows: Any) -> bool:
    """Return whether `rows` has a single integer for each record, such as a label, a length or a place."""
    return isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind == "i"


def _all_as_long(rows: list[Any]) -> bool:
    """Return whether `rows` are arrays or lists that could have been padded to one length."""
    if all(is_array(row) and not getattr(row, "is_nested", False) for row in rows):
        return len({row.shape for row in rows}) == 1
    return all(isinstance(row, list) for row in rows) and len(set(map(len, rows))) == 1


def _plain(value: Any) -> Any:
    """Return a tensor, a number or a list of numbers as a NumPy array, and anything else as it is."""
    if isinstance(value, Tensor):
        if value.is_nested or value.is_quantized:
            return None
        dense = value if value.layout is torch.strided else value.to_dense()
        if dense.is_floating_point() and dense.dtype not in (torch.float16, torch.float32, torch.float64):
            dense = dense.float()
        return dense.numpy(force=True)
    if isinstance(value, (int, float, np.generic)):
        return np.asarray(value)
    if isinstance(value, list) and value and {int, float, bool}.issuperset(map(type, value)):
        return np.asarray(value)
    return value


def same(found: Any, expected: Any, padded: bool = False, depth: int = 6) -> bool:
    """Return whether two values are equal but for rounding. With `padded`, `found` may have more padding."""
    if found is expected:
        return True
    found, expected = _plain(found), _plain(expected)
    if is_array(found) and is_array(expected):
        if found.shape == expected.shape:
            return _close(found, expected)
        return padded and _same_without_padding(found, expected)
    if type(found) is not type(expected):
        return False
    if type(found) in SCALARS:
        return found == expected
    items, others = children(found) or {}, children(expected) or {}
    if not depth:
        return True
    # An object with nothing to compare is not tagged either, so the loader does not vouch for it.
    return items.keys() == others.keys() and all(same(items[key], others[key], padded, depth - 1) for key in items)


def _close(found: np.ndarray, expected: np.ndarray) -> bool:
    if (found == expected).all():
        return True
    sizes = [_precision(array) for array in (found, expected) if array.dtype.kind in "fc"]
    if not sizes or not {found.dtype.kind, expected.dtype.kind} <= set("fciub"):
        return False
    tolerance = _TOLERANCE.get(min(sizes), _FINEST_TOLERANCE)
    # The median, since a mask's huge or infinite values must not set the scale.
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    scale = float(np.median(magnitudes)) if magnitudes.size else 0.0
    return np.allclose(found, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _precision(array: np.ndarray) -> int:
    """Return the size in bytes of the floats that `array` was computed in. It may have been widened afterwards."""
    is_widened = array.dtype == np.float64 and np.array_equal(array, array.astype(np.float32), equal_nan=True)
    return 4 if is_widened else array.real.itemsize


def _same_without_padding(found: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `found` is `expected` with one value added any number of times, on any side."""
    if found.ndim != expected.ndim or found.size <= expected.size:
        return False
    for fill in (found.flat[-1], found.flat[0]):
        own, other = (array[array != fill] if fill == fill else array[array == array] for array in (found, expected))
        if own.shape == other.shape and _close(own, other):
            return True
    return False


def in_a_corner(found: Any, expected: Any) -> bool:
    """Return whether `expected` is the start, the end or the middle of `found`, whatever lies around it."""
    found, expected = _plain(found), _plain(expected)
    if not is_array(found) or not is_array(expected) or found.ndim != expected.ndim:
        return False
    spare = [whole - own for whole, own in zip(found.shape, expected.shape, strict=True)]
    if min(spare, default=0) < 0:
        return False
    starts: list[Sequence[int]] = [[0] * len(spare), spare, [n // 2 for n in spare], [n - n // 2 for n in spare]]
    windows = (tuple(slice(at, at + own) for at, own in zip(start, expected.shape, strict=True)) for start in starts)
    return any(_close(found[window], expected) for window in windows)
