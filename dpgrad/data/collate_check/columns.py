"""Comparing the values that a record gets in two collated batches, allowing for rounding and padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence

from dpgrad._base.containers import SCALARS, children
from dpgrad.data.batch_parts import (
    Kind,
    Part,
    Path,
    can_be_tagged,
    count_records,
    is_array,
    is_collection,
    is_irregular,
)
from dpgrad.data.collation import BatchLayout

# Arithmetic on a whole batch may round differently. The relative tolerance, by the size of a float in bytes:
_TOLERANCE = {2: 1e-2, 4: 1e-5}
_FINEST_TOLERANCE = 1e-10
# What lies deeper than this in a container is not compared.
_MAX_DEPTH = 6
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Columns:
    """The batch `value` that `records` were collated to, taken apart for comparison.

    Tensors become NumPy arrays, with the records on the first axis. Where a method takes `alone`, that is a batch which
    holds only copies of one record. Without a `size`, the number of records is read from the shapes.
    """

    def __init__(self, layout: BatchLayout, value: Any, records: list[Any], size: int | None = None) -> None:
        parts = layout.parts(value)
        self.records = records
        #: How many of the records the batch holds.
        self.size = count_records(parts, len(records)) if size is None else size
        #: The parts that have a row or an item for each record.
        self.rows: dict[Path, Any] = {}
        #: The parts that hold the records' entries end to end, along their first axis.
        self.joined: dict[Path, Any] = {}
        #: The parts that could say where each record's entries start in a joined part. Each list ends with where the
        #: last record's entries end, or with None if the part does not say.
        self.offsets: dict[Path, list[Any]] = {}
        #: The parts that are the same size for any number of records.
        self.fixed: dict[Path, Any] = {}
        #: Those of `rows` that are offsets which include the end.
        self.bounds: set[Path] = set()
        for part in parts:
            self._add(part)
        if self.joined:
            self._guess_offsets()

    def _add(self, part: Part) -> None:
        value = part.value
        if (is_irregular(value) and not can_be_tagged(value)) or part.kind is Kind.UNKNOWN:
            return  # The loader does not tag these either, so a step that uses them is unchecked anyway.
        if part.kind is Kind.FIXED:
            if type(value) in SCALARS or is_array(_as_numpy(value)):
                self.fixed[part.path] = _as_numpy(value)
        elif part.kind is Kind.PACKED:
            padded, _ = pad_packed_sequence(value, batch_first=True)
            columns = self.rows if part.records == self.size else self.joined
            columns[part.path] = _as_numpy(padded)
        elif is_collection(value):
            if part.records == self.size:
                items = value.values() if isinstance(value, Mapping) else value
                self._add_items(part.path, list(items))
        elif part.kind is Kind.BOUNDS:
            self.rows[part.path] = _as_numpy(value)[:-1]
            self.offsets[part.path] = value.tolist()
            self.bounds.add(part.path)
        else:
            self._add_array(part)

    def _add_array(self, part: Part) -> None:
        array = _as_numpy(part.value)
        if part.axis != 0:
            array = np.moveaxis(array, part.axis, 0)
        if part.records == self.size:
            self.rows[part.path] = array
        else:
            self.joined[part.path] = array

    def _add_items(self, path: Path, items: list[Any]) -> None:
        """Add a list of records. If they have fields, each field becomes a column that is judged on its own."""
        if not _have_fields(items):
            self.rows[path] = items
        elif isinstance(items[0], Mapping):
            for key in list(items[0]):
                self.rows[(*path, key)] = [item.get(key) for item in items]
        else:
            for position in range(len(items[0])):
                self.rows[(*path, position)] = [item[position] for item in items]

    def _guess_offsets(self) -> None:
        """Note every vector of integers that starts at 0 as possible offsets."""
        for path, rows in self.rows.items():
            if not are_integers(rows):
                continue
            starts_at_zero = not rows[:1].any()
            if starts_at_zero:
                self.offsets.setdefault(path, [*rows.tolist(), None])

    def row_shape(self, path: Path) -> Any:
        """Return the shape that the rows at `path` are padded to, or None if they have no one shape or are missing."""
        rows = self.rows.get(path, self.joined.get(path))
        if rows is None:
            return None
        if isinstance(rows, list) and rows:
            if not _all_as_long(rows):
                return None
            return getattr(_as_numpy(rows[0]), "shape", None)
        shape = getattr(rows, "shape", ())
        return shape[1:]

    def padding(self) -> dict[Path, Any]:
        """Return the shape of a row in each part that is an array."""
        return {path: rows.shape[1:] for path, rows in self.rows.items() if isinstance(rows, np.ndarray)}

    def whole(self, path: Path) -> Any:
        """Return all of the part at `path`, or None if it is missing."""
        for parts in (self.rows, self.joined, self.fixed):
            if path in parts:
                return parts[path]
        return None

    @property
    def growing(self) -> list[Path]:
        """The parts that grow with the number of records."""
        return [*self.rows, *self.joined]

    def values_at(self, path: Path) -> Any:
        """Return `whole(path)`, but with the end if the part is a vector of offsets that includes it."""
        return np.array(self.offsets[path]) if path in self.bounds else self.whole(path)

    def first_half(self, path: Path) -> Any:
        """Return the first record's share of `values_at(path)`, in a batch of two copies of that record."""
        values = self.values_at(path)
        return values[: (len(values) + 1) // 2]

    def entries(self, path: Path) -> Any:
        """Return the first record's share of a part, in a batch that holds only copies of that record."""
        rows = self.joined.get(path, self.rows.get(path))
        if rows is None:
            return None
        entries_per_record = len(rows) // max(self.size, 1)
        return rows[:entries_per_record]

    def holds(self, path: Path, row: int, alone: "Columns") -> bool:
        """Return whether `row` of the part at `path` is, up to padding, the first row of `alone`."""
        # An offset depends on the records before it. It is right if it points to this record's entries.
        if path in self.offsets:
            start, end = self.offsets[path][row : row + 2]
            for joined_path, joined in self.joined.items():
                if same(joined[start:end], alone.entries(joined_path)):
                    return True
        rows_alone = alone.rows.get(path)
        if rows_alone is None or len(rows_alone) == 0:
            return False
        return same(self.rows[path][row], rows_alone[0], padded=True)

    def is_constant(self, path: Path, other: "Columns") -> bool:
        """Return whether a part without rows tells no more about this batch than its shapes do."""
        value = self.fixed[path]
        other_value = other.fixed.get(path, ())
        # A causal mask, for example, grows with the padding, and has the smaller one in its corner.
        if same(value, other_value) or in_a_corner(value, other_value):
            return True
        if not _is_real_number(value) or not _is_real_number(other_value):
            return False
        return value.item() in self._sizes() and other_value.item() in other._sizes()

    def _sizes(self) -> set[int]:
        """Return the number of records, and every size in the shape of a row."""
        sizes = {self.size}
        for path in self.rows:
            sizes.update(self.row_shape(path) or ())
        return sizes

    def contains(self, path: Path, alone: "Columns") -> bool:
        """Return whether the entries of the record in `alone` lie in one run in the joined part at `path`."""
        joined = self.joined[path]
        entries = alone.entries(path)
        if not isinstance(entries, np.ndarray) or entries.shape[1:] != joined.shape[1:]:
            return False
        return entries.astype(joined.dtype).tobytes() in joined.tobytes()


def are_integers(rows: Any) -> bool:
    """Return whether `rows` has a single integer for each record, such as a label, a length or a place."""
    return isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind == "i"


def _is_real_number(value: Any) -> bool:
    """Return whether `value` is an array with no axes, which holds an integer or a float."""
    return is_array(value) and value.ndim == 0 and value.dtype.kind in "iuf"


def _have_fields(items: list[Any]) -> bool:
    """Return whether `items` are tuples or mappings, all of one type and one length."""
    if not items or not isinstance(items[0], (tuple, Mapping)):
        return False
    first = items[0]
    return all(type(item) is type(first) for item in items) and all(len(item) == len(first) for item in items)


def _all_as_long(rows: list[Any]) -> bool:
    """Return whether `rows` are arrays or lists that could have been padded to one length."""
    if all(is_array(row) and not getattr(row, "is_nested", False) for row in rows):
        return len({row.shape for row in rows}) == 1
    if all(isinstance(row, list) for row in rows):
        return len({len(row) for row in rows}) == 1
    return False


def _as_numpy(value: Any) -> Any:
    """Return a tensor, a number or a list of numbers as a NumPy array, and anything else as it is.

    A nested or quantized tensor, which NumPy cannot hold, gives None.
    """
    if isinstance(value, Tensor):
        if value.is_nested or value.is_quantized:
            return None
        dense = value if value.layout is torch.strided else value.to_dense()
        if dense.is_floating_point() and dense.dtype not in _NUMPY_FLOATS:
            dense = dense.float()
        return dense.numpy(force=True)
    if isinstance(value, (int, float, np.generic)):
        return np.asarray(value)
    if isinstance(value, list) and value and {int, float, bool}.issuperset(map(type, value)):
        return np.asarray(value)
    return value


def same(actual: Any, expected: Any, padded: bool = False, depth: int = _MAX_DEPTH) -> bool:
    """Return whether two values are equal but for rounding. With `padded`, `actual` may have more padding."""
    if actual is expected:
        return True
    actual = _as_numpy(actual)
    expected = _as_numpy(expected)
    if is_array(actual) and is_array(expected):
        if actual.shape == expected.shape:
            return _close(actual, expected)
        return padded and _same_without_padding(actual, expected)
    if type(actual) is not type(expected):
        return False
    if type(actual) in SCALARS:
        return actual == expected

    # Objects with nothing to compare count as the same. They are not tagged, so a step that uses them is unchecked.
    actual_items = children(actual) or {}
    expected_items = children(expected) or {}
    if depth == 0:
        return True
    if actual_items.keys() != expected_items.keys():
        return False
    return all(same(item, expected_items[key], padded, depth - 1) for key, item in actual_items.items())


def _close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two arrays of one shape are equal, within the rounding of the less precise one."""
    if (actual == expected).all():
        return True
    # Only floats and complex numbers get a tolerance, and only against other numbers.
    float_sizes = [_precision(array) for array in (actual, expected) if array.dtype.kind in "fc"]
    are_numbers = actual.dtype.kind in "fciub" and expected.dtype.kind in "fciub"
    if not float_sizes or not are_numbers:
        return False
    tolerance = _TOLERANCE.get(min(float_sizes), _FINEST_TOLERANCE)
    # The scale is the median magnitude, which a mask's huge or infinite values do not affect.
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    scale = float(np.median(magnitudes)) if magnitudes.size else 0.0
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _precision(array: np.ndarray) -> int:
    """Return the size in bytes of the floats that `array` was computed in. It may have been widened afterwards."""
    was_float32 = array.dtype == np.float64 and np.array_equal(array, array.astype(np.float32), equal_nan=True)
    return 4 if was_float32 else array.real.itemsize


def _same_without_padding(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `actual` is `expected` with one value added any number of times, on any side."""
    if actual.ndim != expected.ndim or actual.size <= expected.size:
        return False
    # Padding is at the end or at the start, so the last or the first value is the fill.
    for fill in (actual.flat[-1], actual.flat[0]):
        actual_values = _without(actual, fill)
        expected_values = _without(expected, fill)
        if actual_values.shape == expected_values.shape and _close(actual_values, expected_values):
            return True
    return False


def _without(array: np.ndarray, fill: Any) -> np.ndarray:
    """Return the values of `array` that are not `fill`, as a vector."""
    # Every fill but NaN equals itself. `np.isnan` would refuse strings.
    if fill == fill:
        return array[array != fill]
    return array[array == array]


def in_a_corner(larger: Any, smaller: Any) -> bool:
    """Return whether `smaller` is the start, the end or the middle of `larger`, whatever lies around it."""
    larger = _as_numpy(larger)
    smaller = _as_numpy(smaller)
    if not is_array(larger) or not is_array(smaller) or larger.ndim != smaller.ndim:
        return False
    margins = [outer - inner for outer, inner in zip(larger.shape, smaller.shape, strict=True)]
    if any(margin < 0 for margin in margins):
        return False
    at_start = [0] * len(margins)
    at_end = margins
    centred_rounding_down = [margin // 2 for margin in margins]
    centred_rounding_up = [margin - margin // 2 for margin in margins]
    for starts in (at_start, at_end, centred_rounding_down, centred_rounding_up):
        window = tuple(slice(start, start + size) for start, size in zip(starts, smaller.shape, strict=True))
        if _close(larger[window], smaller):
            return True
    return False
