"""Finding rows that are in several of a loader's records, through `ConcatDataset`, `StackDataset` and `Subset`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

REPEATED = (
    "The dataset holds some rows more than once, through a ConcatDataset or a StackDataset. ε covers one copy of a "
    "row, so a row that is there k times is protected only as a group of k. Remove the repeats, and weight each "
    "record's loss instead."
)

Indices = NDArray[np.int64]


class _Use(NamedTuple):
    """Record `records[i]` reads row `rows[i]` of something, whose row r is at `start + r * stride` in `space`."""

    space: Hashable
    start: int
    stride: int
    length: int
    rows: Indices
    records: Indices

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and the highest place that a row can have."""
        end = self.start + (self.length - 1) * self.stride
        return min(self.start, end), max(self.start, end)


def _is_constant(values: Any) -> bool:
    """Return whether `values` is an array with one value for all rows, such as a label that two parts can share."""
    return isinstance(values, (Tensor, np.ndarray)) and values.ndim == 1 and bool((values == values[0]).all())


def _memory(values: Any, column: int, rows: Indices, records: Indices) -> Iterator[_Use]:
    """Yield the use of a tensor's or an array's memory, which its slices and other views share."""
    if isinstance(values, np.ndarray):
        device, start, stride = torch.device("cpu"), values.ctypes.data, values.strides[0]
    elif type(values) is Tensor and values.layout is torch.strided and not values.is_nested:
        device, start, stride = values.device, values.data_ptr(), values.stride(0) * values.element_size()
    else:
        return
    # Columns are kept apart, because a series' inputs and targets are rightly slices of one tensor.
    if start and stride:
        yield _Use((device, column), start, stride, len(values), rows, records)


def _parts(dataset: ConcatDataset[Any], rows: Indices, records: Indices) -> Iterator[_Use]:
    if (rows[1:] < rows[:-1]).any():
        order = np.argsort(rows)
        rows, records = rows[order], records[order]
    firsts = [0, *dataset.cumulative_sizes]
    cuts = np.searchsorted(rows, firsts)
    for part, first, start, end in zip(dataset.datasets, firsts, cuts, cuts[1:], strict=False):
        yield from _uses(part, rows[start:end] - first, records[start:end])


def _is_built_by(kind: type, dataset: Any) -> bool:
    """Return whether `dataset` is a `kind`. A subclass with a length of its own must number its rows otherwise."""
    return isinstance(dataset, kind) and type(dataset).__len__ is kind.__len__  # type: ignore[attr-defined]


def _uses(dataset: Any, rows: Indices, records: Indices) -> Iterator[_Use]:
    """Yield what each of `records` reads, when it reads the matching one of the dataset's `rows`."""
    if not len(rows):
        return
    if rows.min() < 0 and hasattr(dataset, "__len__"):
        rows = rows % len(dataset)
    if _is_built_by(Subset, dataset):
        yield from _uses(dataset.dataset, as_indices(dataset.indices)[rows], records)
    elif _is_built_by(ConcatDataset, dataset):
        yield from _parts(dataset, rows, records)
    elif _is_built_by(StackDataset, dataset):
        parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        for column, part in enumerate(parts):
            if not column or not _is_constant(part):
                yield from _uses(part, rows, records)
    else:
        yield _Use(id(dataset), 0, 1, int(rows.max()) + 1, rows, records)
        for column, values in enumerate(dataset.tensors if _is_built_by(TensorDataset, dataset) else [dataset]):
            if not column or not _is_constant(values):
                yield from _memory(values, column, rows, records)


def as_indices(indices: Any) -> Indices:
    """Return a sequence of integers as an array."""
    if isinstance(indices, range):  # NumPy would read it one number at a time.
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return np.asarray(indices, dtype=np.int64)


def _overlapping(uses: list[_Use]) -> Iterator[list[_Use]]:
    """Split uses of one space into groups that cannot share a row with each other."""
    group: list[_Use] = []
    end = 0
    for use in sorted(uses, key=lambda use: use.span):
        if group and use.span[0] > end:
            yield group
            group = []
        end = max(end, use.span[1]) if group else use.span[1]
        group.append(use)
    yield group


def _shares_a_row(uses: list[_Use]) -> bool:
    """Return whether two records read the same row. One record may read a row twice, as two views of it."""
    places = np.concatenate([use.start + use.rows * use.stride for use in uses])
    if (places[1:] > places[:-1]).all() or np.diff(np.sort(places)).all():
        return False
    order = np.argsort(places)
    records = np.concatenate([use.records for use in uses])[order]
    return bool(((np.diff(places[order]) == 0) & (np.diff(records) != 0)).any())


def has_repeats(dataset: Any, pool: range | Indices) -> bool:
    """Return whether two of the records at the indices `pool` are known to hold the same row.

    Rows are the same if they come from one dataset object, or from the same memory. Copies go unseen.
    """
    inner = dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    if not isinstance(inner, (ConcatDataset, StackDataset)):
        return False  # Repeats in a sampler or a Subset have been refused.
    spaces = defaultdict(list)
    for use in _uses(dataset, as_indices(pool), np.arange(len(pool), dtype=np.int64)):
        spaces[use.space].append(use)
    return any(_shares_a_row(group) for uses in spaces.values() for group in _overlapping(uses))
