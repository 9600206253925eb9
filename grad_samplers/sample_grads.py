"""One parameter's per-record gradients, held dense or in factors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dpgrad.grad_samplers.precision import full_precision

# A factored norm is trusted while it keeps this share of the terms that it was summed from.
_CANCELLATION = 1e-2
_NORM_BLOCK = 1 << 10
_CHUNK_ELEMENTS = 1 << 22
_HUGE_ELEMENTS = 1 << 20


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in float32 if it is in a narrower floating type."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def wide_type(tensor: Tensor) -> torch.dtype:
    """Return the type that `widen` gives."""
    return torch.float32 if tensor.element_size() < 4 else tensor.dtype


def new_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """Return an uninitialised matrix of the type and device of `like`, which is float32 or float64."""
    if like.is_cpu and rows * columns >= _HUGE_ELEMENTS:
        # NumPy asks the kernel for huge pages, which are several times faster to touch for the first time.
        return torch.from_numpy(np.empty((rows, columns), f"f{like.element_size()}"))
    return like.new_empty(rows, columns)


def row_squared_norms(rows: Tensor) -> Tensor:
    """Return the [B] squared norms of [B, ...] `rows`, summed in blocks so that long rows lose no accuracy."""
    order = sorted(range(1, rows.ndim), key=rows.stride, reverse=True)
    flat = rows.permute(0, *order).reshape(len(rows), rows.shape[1:].numel())
    whole = flat.shape[1] - flat.shape[1] % _NORM_BLOCK
    squared = torch.linalg.vector_norm(flat[:, whole:], dim=1).square()
    if whole:
        blocks = flat[:, :whole].unflatten(1, (-1, _NORM_BLOCK))
        squared += torch.linalg.vector_norm(blocks, dim=2).square().sum(1)
    return squared


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    """Shape [B] `values` to broadcast against [B, ...] `rows`."""
    return values.view(-1, *[1] * (rows.ndim - 1))


def drop_unweighted(rows: Tensor, weights: Tensor) -> Tensor:
    """Return [B, ...] `rows` with zeros for each record of weight 0, whose values may not be finite."""
    # Looking at the weights is free on the CPU, and would stall any other device.
    if weights.device.type == "cpu" and bool(weights.all()):
        return rows
    return torch.where(per_row(weights != 0, rows), rows, 0)


def record_chunks(records: int, elements: int) -> list[slice]:
    """Split `records` into runs that stay small when each record takes `elements` numbers."""
    size = max(_CHUNK_ELEMENTS // max(elements, 1), 1)
    return [slice(start, min(start + size, records)) for start in range(0, max(records, 1), size)]


class SampleGrads(ABC):
    """The gradients of one tensor for each of B records. Every result is float32 or wider."""

    @abstractmethod
    def squared_norms(self) -> Tensor:
        """Return the [B] squared norms of exactly the gradients that `weighted_sum` adds."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return a new tensor, the sum of weights[b] times record b's gradient.

        A record of weight 0 adds nothing, even if its gradient is not finite.
        """

    @abstractmethod
    def materialize(self, records: slice = slice(None)) -> Tensor:
        """Return the gradients of `records` as [n, *shape]. The caller must not write to the result."""


class DenseGrads(SampleGrads):
    """Gradients held as one [B, *shape] tensor."""

    def __init__(self, grads: Tensor) -> None:
        self.grads = widen(grads)

    def squared_norms(self) -> Tensor:
        return row_squared_norms(self.grads)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        grads = drop_unweighted(self.grads, weights)
        # Flattening in memory order keeps a permuted layout from being copied.
        order = sorted(range(1, grads.ndim), key=grads.stride, reverse=True)
        stored = grads.permute(0, *order)
        with full_precision(grads.device):
            total = weights.to(grads.dtype) @ stored.reshape(len(grads), stored.shape[1:].numel())
        return total.view(stored.shape[1:]).permute([order.index(axis) for axis in range(1, grads.ndim)])

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.grads[records]


class MovedGrads(SampleGrads):
    """The gradients `grads` with their first axis moved to `axis`."""

    def __init__(self, grads: SampleGrads, axis: int) -> None:
        self.grads, self.axis = grads, axis

    def squared_norms(self) -> Tensor:
        return self.grads.squared_norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.grads.weighted_sum(weights).movedim(0, self.axis)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.grads.materialize(records).movedim(1, self.axis + 1)


class FactoredGrads(SampleGrads):
    """Gradients whose norms and sum come from separate computations on their factors.

    Where a record's terms nearly cancel, rounding could make its norm too small for what the sum
    adds. Such a record is materialised, and that one tensor serves for both.
    """

    @abstractmethod
    def estimate(self) -> tuple[Tensor, Tensor]:
        """Return the [B] squared norms, and the [B] sums of the squared norms of each record's terms."""

    @abstractmethod
    def contract(self, weights: Tensor) -> Tensor:
        """Return `weighted_sum(weights)` from the factors, with no regard for cancellation."""

    @cached_property
    def _checked_norms(self) -> tuple[Tensor, list[int]]:
        squared, magnitude = self.estimate()
        trusted = (squared >= _CANCELLATION * magnitude) & squared.isfinite()
        doubtful = (~trusted).nonzero().flatten().tolist()
        for record in doubtful:
            squared[record] = row_squared_norms(self.materialize(slice(record, record + 1)))[0]
        return squared, doubtful

    def squared_norms(self) -> Tensor:
        return self._checked_norms[0]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        doubtful = self._checked_norms[1]
        if not doubtful:
            return self.contract(weights)
        others = weights.clone()
        others[doubtful] = 0
        total = self.contract(others)
        for record in doubtful:
            one = slice(record, record + 1)
            total += DenseGrads(self.materialize(one)).weighted_sum(weights[one])
        return total


class ChunkedGrads(SampleGrads):
    """Gradients too large to hold for all records, which `compute` makes again a few records at a time."""

    def __init__(self, compute: Callable[[slice], Tensor], records: int, elements: int) -> None:
        self._compute = compute
        self._records = records
        self._chunks = record_chunks(records, elements)

    def squared_norms(self) -> Tensor:
        # One small result for each chunk would lie between the chunks on the heap, and keep their room from reuse.
        first, *others = self._chunks
        start = row_squared_norms(self.materialize(first))
        squared = torch.cat([start, start.new_empty(self._records - len(start))])
        for chunk in others:
            squared[chunk] = row_squared_norms(self.materialize(chunk))
        return squared

    def weighted_sum(self, weights: Tensor) -> Tensor:
        sums = (DenseGrads(self.materialize(chunk)).weighted_sum(weights[chunk]) for chunk in self._chunks)
        total = next(sums)
        for part in sums:
            total += part
        return total

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return widen(self._compute(slice(*records.indices(self._records)[:2])))
