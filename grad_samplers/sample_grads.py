"""`SampleGrads`, the per-record gradients of one parameter, and the forms of it that suit any layer.

Gradients are *dense* when they are held as one [B, *shape] tensor, where B is the number of records and `shape` is the
parameter's. They are *factored* when only the smaller tensors that they are computed from are held, such as a layer's
input and output gradient. To *materialise* them is to compute the dense form.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.devices import multiplies_into_float32
from dpgrad.grad_samplers.precision import full_precision_products

# Against a vector below this squared length, a value whose square underflows gives a product below 2⁻³⁶.
_HUGE_SQUARED_LENGTH = 2.0**54
#: The number of values in each partial sum of a norm.
NORM_BLOCK = 1 << 10
# The number of values that one chunk of records may take.
_CHUNK_ELEMENTS = 1 << 22
# A CPU matrix of at least this many values is allocated by NumPy.
_HUGE_ELEMENTS = 1 << 20


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in float32 if it is in a narrower floating type."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def wide_type(tensor: Tensor) -> torch.dtype:
    """Return the dtype of `widen(tensor)`."""
    return torch.float32 if tensor.element_size() < 4 else tensor.dtype


def new_matrix(template: Tensor, rows: int, columns: int) -> Tensor:
    """Return an uninitialised matrix with the dtype and device of `template`, which is float32 or float64."""
    if template.is_cpu and rows * columns >= _HUGE_ELEMENTS:
        # NumPy asks the operating system for huge pages, which are several times faster to touch for the first time.
        dtype = f"f{template.element_size()}"  # "f4" is float32, and "f8" is float64
        return torch.from_numpy(np.empty((rows, columns), dtype))
    return template.new_empty(rows, columns)


def _memory_order(rows: Tensor) -> list[int]:
    """Return the axes of `rows` after the first, from the largest stride to the smallest.

    Flattening the axes in this order needs no copy of a tensor with a permuted layout, such as channels-last.
    """
    return sorted(range(1, rows.ndim), key=rows.stride, reverse=True)


def distrust_huge(squared_lengths: Tensor) -> None:
    """Set the huge `squared_lengths` of a factor's vectors to inf, so that `FactoredGrads` materialises their records.

    The other factor's squares may have underflowed to zero. Against a huge vector, that hides a large gradient.
    """
    squared_lengths.masked_fill_(squared_lengths > _HUGE_SQUARED_LENGTH, torch.inf)


def row_norm_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the [B] products of the squared norms of two [B, 1, n] tensors, or inf where either norm is huge."""
    if max(first.shape[2], second.shape[2]) > NORM_BLOCK:
        first_squared, second_squared = row_squared_norms(first), row_squared_norms(second)
        is_huge = torch.maximum(first_squared, second_squared) > _HUGE_SQUARED_LENGTH
        return first_squared.mul_(second_squared).masked_fill_(is_huge, torch.inf)
    first_norms = torch.linalg.vector_norm(first, dim=(1, 2))
    second_norms = torch.linalg.vector_norm(second, dim=(1, 2))
    is_huge = torch.maximum(first_norms, second_norms) > _HUGE_SQUARED_LENGTH**0.5
    return first_norms.mul_(second_norms).square_().masked_fill_(is_huge, torch.inf)


def row_squared_norms(rows: Tensor) -> Tensor:
    """Return the [B] squared norms of [B, ...] `rows`, summed in blocks so that long rows lose no accuracy."""
    if rows.ndim != 2:
        in_memory_order = rows if rows.is_contiguous() else rows.permute(0, *_memory_order(rows))
        rows = in_memory_order.flatten(1) if rows.ndim > 1 else rows[:, None]
    records, length = rows.shape
    dtype = torch.float32 if rows.element_size() < 4 else None
    if length <= NORM_BLOCK:
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=dtype)
        return norms * norms
    block_count, leftover = divmod(length, NORM_BLOCK)
    blocks, remainder = rows.split_with_sizes((length - leftover, leftover), 1)
    block_norms = torch.linalg.vector_norm(blocks.view(records, block_count, NORM_BLOCK), dim=2, dtype=dtype)
    squared = (block_norms * block_norms).sum(1)
    if leftover:
        remainder_norms = torch.linalg.vector_norm(remainder, dim=1, dtype=dtype)
        squared.addcmul_(remainder_norms, remainder_norms)
    return squared


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    """Return [B] `values` as [B, 1, ..., 1], to broadcast against [B, ...] `rows`."""
    ones = [1] * (rows.ndim - 1)
    return values.view(-1, *ones)


def drop_unweighted(rows: Tensor, weights: Tensor) -> Tensor:
    """Return [B, ...] `rows` with zeros for each record whose weight in [B] `weights` is 0.

    Multiplying by the weight is not enough: such a record may hold inf or NaN, and 0 times either is NaN. Off the CPU,
    only those values become zeros, so the caller must still multiply.
    """
    # Reading the weights is free on the CPU. On any other device it would wait for all the work that is queued there.
    if not weights.is_cpu:
        return rows.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    if bool(weights.all()):
        return rows
    return torch.where(per_row(weights != 0, rows), rows, 0)


def largest_temporary() -> int:
    """Return how many values a tensor may have that exists only to save calls, such as a chunk of records."""
    return _CHUNK_ELEMENTS


def record_chunks(records: int, elements: int) -> list[slice]:
    """Split a batch of `records` records into chunks of bounded size, given that each takes `elements` values.

    A chunk has at least one record, except that an empty batch gives one empty chunk.
    """
    if records == 0:
        return [slice(0, 0)]
    size = max(_CHUNK_ELEMENTS // max(elements, 1), 1)
    return [slice(start, min(start + size, records)) for start in range(0, records, size)]


class SampleGrads(ABC):
    """The gradients of one tensor for each of B records. Every result is float32 or wider."""

    #: Whether `squared_norms` are raised by a bound on rounding errors. If terms cancel, that may be by far.
    is_bounded = False

    @property
    def record_count(self) -> int:
        """B. The usual forms know it without computing anything."""
        return len(self.squared_norms())

    @abstractmethod
    def squared_norms(self) -> Tensor:
        """Return the [B] squared norms of exactly the gradients that `weighted_sum` adds, or upper bounds on them."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return a new tensor of the parameter's shape: the sum over b of `weights[b]` times record b's gradient.

        A record of weight 0 adds nothing, even if its gradient is not finite. Such a record must have that weight:
        with any other, a GPU adds a finite part of it.
        """

    @abstractmethod
    def materialize(self, records: slice = slice(None)) -> Tensor:
        """Return the gradients of the n chosen `records` as [n, *shape]. The caller must not write to the result."""


class DenseGrads(SampleGrads):
    """Gradients held as one [B, *shape] tensor."""

    def __init__(self, grads: Tensor) -> None:
        #: Off the CPU, half precision is kept. Norms and sums read it as it is, and add up in float32.
        self.stored = grads
        if grads.dtype is torch.float32:
            self.grads = grads
        elif grads.is_cpu:
            self.grads = self.stored = widen(grads)

    @cached_property
    def grads(self) -> Tensor:
        """The gradients, in float32 or wider."""
        self.stored = widen(self.stored)
        return self.stored

    @property
    def record_count(self) -> int:
        return self.stored.shape[0]

    def squared_norms(self) -> Tensor:
        return row_squared_norms(self.stored)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        grads = drop_unweighted(self.stored, weights)
        if grads.ndim == 2:
            return _weighted_rows(weights, grads)
        order = _memory_order(grads)
        in_memory_order = grads.permute(0, *order)
        permuted_shape = in_memory_order.shape[1:]
        total = _weighted_rows(weights, in_memory_order.reshape(grads.shape[0], permuted_shape.numel()))
        inverse_order = [order.index(axis) for axis in range(1, grads.ndim)]
        return total.view(permuted_shape).permute(inverse_order)

    def add_weighted_sum(self, total: Tensor, weights: Tensor) -> None:
        """Add `weighted_sum(weights)` in place to `total`. For a few large gradients, that saves most of the time."""
        grads = self.stored
        if not (grads.is_contiguous() and total.is_contiguous() and grads.dtype is total.dtype):
            total += self.weighted_sum(weights)
            return
        rows = drop_unweighted(grads, weights).view(len(grads), total.numel())
        with full_precision_products(rows):
            total.view(-1).addmv_(rows.T, weights.to(rows.dtype))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.grads[records]


class JoinedGrads(DenseGrads):
    """Several [B, n] dense gradients side by side, in memory of their own."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        super().__init__(torch.cat(list(matrices), 1))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if self.stored.is_cpu:
            return super().weighted_sum(weights)
        # This is `drop_unweighted` without its copy.
        return _weighted_rows(weights, self.stored.nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0))


def _weighted_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """Return [B] `weights` times [B, n] `rows`, in float32 or wider."""
    with full_precision_products(rows):
        is_large_bf16 = rows.dtype is torch.bfloat16 and rows.numel() > _CHUNK_ELEMENTS
        if is_large_bf16 and multiplies_into_float32(rows.device, torch.bfloat16):
            # A widened copy would cost more than the launches that split the weights.
            return torch.bmm(_bf16_parts(weights.float())[None], rows[None], out_dtype=torch.float32).sum((0, 1))
        rows = widen(rows)
        return (weights if weights.dtype is rows.dtype else weights.to(rows.dtype)) @ rows


def _bf16_parts(values: Tensor) -> Tensor:
    """Return [3, B] bf16 numbers that add up to exactly the [B] float32 `values`. Each holds 8 of their 24 bits."""
    parts = values.new_empty(3, len(values), dtype=torch.bfloat16)
    high, middle, low = parts
    high.copy_(values)
    rest = values - high
    middle.copy_(rest)
    torch.sub(rest, middle, out=low)
    return parts


class MovedGrads(SampleGrads):
    """The gradients `grads`, with the first axis of each record's gradient moved to `axis`."""

    def __init__(self, grads: SampleGrads, axis: int) -> None:
        self.grads = grads
        self.axis = axis
        self.is_bounded = grads.is_bounded

    @property
    def record_count(self) -> int:
        return self.grads.record_count

    def squared_norms(self) -> Tensor:
        return self.grads.squared_norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.grads.weighted_sum(weights).movedim(0, self.axis)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.grads.materialize(records).movedim(1, self.axis + 1)


class ChunkedGrads(SampleGrads):
    """Gradients that are too large to hold for all records, and so are recomputed a chunk of records at a time.

    `compute(chunk)` returns the [n, *shape] gradients of the n records in the slice `chunk`. The batch has `records`
    records, and each record's gradient has `elements` values.
    """

    def __init__(self, compute: Callable[[slice], Tensor], records: int, elements: int) -> None:
        self._compute = compute
        self._records = records
        self.elements = elements
        self._chunks = record_chunks(records, elements)

    @property
    def record_count(self) -> int:
        return self._records

    def squared_norms(self) -> Tensor:
        # All norms go into one tensor, allocated early. If a small result were kept for each chunk, those would lie
        # between the chunks on the heap, and stop the allocator from reusing the chunks' memory.
        first_chunk, *later_chunks = self._chunks
        first_norms = row_squared_norms(self.materialize(first_chunk))
        later_norms = first_norms.new_empty(self._records - len(first_norms))
        squared = torch.cat([first_norms, later_norms])
        for chunk in later_chunks:
            squared[chunk] = row_squared_norms(self.materialize(chunk))
        return squared

    def weighted_sum(self, weights: Tensor) -> Tensor:
        def sum_of(chunk: slice) -> Tensor:
            return DenseGrads(self.materialize(chunk)).weighted_sum(weights[chunk])

        first_chunk, *later_chunks = self._chunks
        total = sum_of(first_chunk)
        for chunk in later_chunks:
            total += sum_of(chunk)
        return total

    def materialize(self, records: slice = slice(None)) -> Tensor:
        start, stop, _ = records.indices(self._records)
        return widen(self._compute(slice(start, stop)))
