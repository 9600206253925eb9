"""Per-record gradients of a matrix that multiplies each of a record's vectors, and of a broadcast tensor.

The gradient of an [M, N] matrix for one record is a sum of T outer products. For a linear layer, they are those of
the output gradient (M values) with the input (N values), at each of the record's T positions. The two *factors* are
`left`, [B, T, M], and `right`, [B, T, N], where B is the number of records.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from dpgrad.grad_samplers.bounded import BoundedGrads, takes_bounds
from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.precision import full_precision_products
from dpgrad.grad_samplers.sample_grads import (
    DenseGrads,
    MovedGrads,
    SampleGrads,
    distrust_huge,
    drop_unweighted,
    new_matrix,
    record_chunks,
    row_norm_products,
    row_squared_norms,
    wide_type,
    widen,
)
from dpgrad.grad_samplers.tensor_cores import product

# The least and the greatest number of rows of a Gram matrix that are computed at once.
_MIN_GRAM_BLOCK = 32
_MAX_GRAM_BLOCK = 128


def _gram_rows(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner products of [B, t, M] `first` with [B, T, M] `second`, which starts with the same vectors."""
    grams = torch.bmm(first, second.mT)
    distrust_huge(grams.diagonal(0, 1, 2))
    return grams


def _gram_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [B] squared norms and magnitudes of `FactoredGrads.estimate`, without computing the gradients.

    These are known as ghost norms. Each factor has a [T, T] Gram matrix for each record: the inner products of its T
    vectors with each other. Multiply the two elementwise. The sum of the result is the squared norm, and its trace is
    the magnitude. The result is symmetric, so only the blocks on and above its diagonal are computed.
    """
    terms = left.shape[1]
    block = min(max(terms // 2, _MIN_GRAM_BLOCK), _MAX_GRAM_BLOCK)
    with full_precision_products(left):
        if terms <= block:
            products = _gram_rows(left, left).mul_(_gram_rows(right, right))
            return products.sum((1, 2)), products.diagonal(0, 1, 2).sum(1)
        total, trace = left.new_zeros(2, left.shape[0])
        for start in range(0, terms, block):
            rows = slice(start, start + block)
            columns = slice(start, None)
            products = _gram_rows(left[:, rows], left[:, columns])
            products.mul_(_gram_rows(right[:, rows], right[:, columns]))
            # The blocks to the right of the diagonal count twice: once more for their mirror images below it.
            total += products.sum((1, 2)) + products[:, :, block:].sum((1, 2))
            trace += products.diagonal(dim1=1, dim2=2).sum(1)
    return total, trace


def _outer_sums(left: Tensor, right: Tensor) -> Tensor:
    """Return the dense [B, M, N] gradients of two factors."""
    if left.shape[1] == 1:  # There is nothing to add up, and `bmm` is several times slower.
        return left.mT * widen(right)
    if not left.is_cpu or left.element_size() < 4:
        return product(left.mT, right)
    with full_precision_products(left):
        return torch.bmm(left.mT, right)


def _dense_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `_gram_norms` does, from the dense gradients."""
    term_norms = left.norm(dim=2) * right.norm(dim=2)
    return row_squared_norms(_outer_sums(left, right)), term_norms.square().sum(1)


def in_one_type(left: Tensor, right: Tensor, *, keep_narrow: bool) -> tuple[Tensor, Tensor]:
    """Return two factors in one dtype, which is float32 or wider unless `keep_narrow` is set."""
    if left.dtype is right.dtype is torch.float32:
        return left, right
    dtype = torch.promote_types(left.dtype, right.dtype)
    if not keep_narrow or dtype not in (torch.bfloat16, torch.float16):
        dtype = torch.promote_types(dtype, torch.float32)
    return left.to(dtype), right.to(dtype)


def weighted_factors(left: Tensor, right: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return factors of each record's gradient times its weight."""
    if weights.dtype is not left.dtype:
        weights = weights.to(left.dtype)
    # Scaling either factor scales the gradient, so scale the smaller.
    scale = weights.view(-1, 1, 1)
    if left.shape[2] < right.shape[2]:
        return left * scale, right
    return left, right * scale


class OuterGrads(FactoredGrads):
    """Record b's [M, N] gradient is the sum over t of the outer product of `left[b, t]` and `right[b, t]`.

    A `shape` with M N values gives the gradient that shape instead. On a CPU, the factors are widened and their norms
    are checked. On any other device they keep their type, and `BoundedGrads` does the arithmetic.
    """

    def __init__(self, left: Tensor, right: Tensor, shape: Sequence[int] | None = None) -> None:
        self.is_bounded = takes_bounds(left)
        self.left, self.right = in_one_type(left, right, keep_narrow=self.is_bounded)
        self.shape = shape

    @property
    def record_count(self) -> int:
        return self.left.shape[0]

    @cached_property
    def bounded(self) -> BoundedGrads:
        """These gradients as a stack of one layer."""
        return BoundedGrads([self.left], [self.right])

    def squared_norms(self) -> Tensor:
        return self.bounded.squared_norms() if self.is_bounded else super().squared_norms()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if not self.is_bounded:
            return super().weighted_sum(weights)
        return self._shaped(self.bounded.weighted_sum(weights).squeeze(0))

    def _shaped(self, matrices: Tensor) -> Tensor:
        """Return [..., M, N] `matrices` as [..., *shape]."""
        return matrices if self.shape is None else matrices.reshape(*matrices.shape[:-2], *self.shape)

    def estimate(self) -> tuple[Tensor, Tensor]:
        records, terms, m = self.left.shape
        n = self.right.shape[2]
        if terms == 1:
            # The norm of one outer product is the product of its vectors' norms, and nothing can cancel.
            squared = row_norm_products(self.left, self.right)
            return squared, squared

        # For one record, half of each Gram matrix takes T²(M + N) / 2 multiply-adds, and the gradient takes T M N.
        if terms * (m + n) < 2 * m * n:
            norms_of = _gram_norms
            chunks = record_chunks(records, 2 * terms * min(terms, _MAX_GRAM_BLOCK))
        else:
            norms_of = _dense_norms
            chunks = record_chunks(records, m * n)
        if len(chunks) == 1:
            return norms_of(self.left, self.right)
        squared, magnitude = self.left.new_zeros(2, records)
        for chunk in chunks:
            squared[chunk], magnitude[chunk] = norms_of(self.left[chunk], self.right[chunk])
        return squared, magnitude

    def without_unweighted(self, weights: Tensor) -> "OuterGrads":
        """Return these gradients with zeros in both factors for each record of weight 0."""
        return OuterGrads(drop_unweighted(self.left, weights), drop_unweighted(self.right, weights), self.shape)

    def contract(self, weights: Tensor) -> Tensor:
        return self.without_unweighted(weights).contract_finite(weights)

    def contract_finite(self, weights: Tensor) -> Tensor:
        # An inf or NaN in a factor would be in its record's magnitude too. So a weight of 0 gives zeros.
        left, right = weighted_factors(self.left, self.right, weights)
        m, n = left.shape[2], right.shape[2]
        # The sum runs over B and T alike. Factors that are stored as [T, B, ...] flatten without a copy in that order.
        if left.stride(0) < left.stride(1):
            left = left.transpose(0, 1)
            right = right.transpose(0, 1)
        with full_precision_products(left):
            total = torch.mm(left.flatten(0, 1).T, right.flatten(0, 1), out=new_matrix(left, m, n))
        return self._shaped(total)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        if records == slice(None):
            return self._shaped(_outer_sums(self.left, self.right))
        return self._shaped(_outer_sums(self.left[records], self.right[records]))

    def prefers_dense(self, rows_each: int = 1) -> bool:
        """Return whether the gradients, added up `rows_each` at a time, are cheaper dense than in factors.

        For each record, factors hold T(M + N) values until the step and take T²(M + N) operations for the norm. A dense
        gradient holds M N values.
        """
        _, terms, m = self.left.shape
        terms *= rows_each
        n = self.right.shape[2]
        if self.is_bounded:
            return is_dense_smaller(terms, m, n, self.left.element_size())
        largest_dense_size = terms * (m + n)
        if terms > 64:
            # With this many terms the norms of factors are slow, so a dense gradient may take twice their memory.
            largest_dense_size *= 2
        return m * n <= largest_dense_size


def is_dense_smaller(terms: int, m: int, n: int, itemsize: int) -> bool:
    """Return whether a dense [M, N] gradient takes no more bytes than factors whose values have `itemsize` bytes."""
    dense_itemsize = max(itemsize, 4)
    return m * n * dense_itemsize <= terms * (m + n) * itemsize


def as_terms(tensor: Tensor) -> Tensor:
    """Return [B, ..., N] `tensor` as [B, T, N], with all the axes in between flattened into T."""
    if tensor.ndim == 3:
        return tensor
    if tensor.ndim == 2:
        return tensor.unsqueeze(1)
    shape = tensor.shape
    return tensor.reshape(shape[0], shape[1:-1].numel(), shape[-1])


def matrix_grads(left: Tensor, right: Tensor, *, factored: bool = False) -> SampleGrads:
    """Return the gradients of an [M, N] matrix from its factors, [B, ..., M] `left` and [B, ..., N] `right`.

    They come in the cheaper form, or always in factors if `factored` is set.
    """
    grads = OuterGrads(as_terms(left), as_terms(right))
    if not factored and grads.prefers_dense():
        return DenseGrads(_outer_sums(grads.left, grads.right))
    return grads


def summed_to(grads: Tensor, shape: torch.Size) -> DenseGrads:
    """Return the per-record gradients of a tensor of `shape`, given the [B, ...] `grads` of its broadcast form."""
    sizes = grads.shape
    if len(shape) == 1 and 2 <= len(sizes) <= 3 and sizes[-1] == shape[0]:  # A bias or a gain, which most are.
        return DenseGrads(grads if len(sizes) == 2 else grads.sum(1, dtype=wide_type(grads)))
    record_shape = sizes[1:]
    added_axes = len(record_shape) - len(shape)
    aligned_shape = (1,) * added_axes + tuple(shape)
    broadcast_axes = [axis + 1 for axis, size in enumerate(aligned_shape) if size != record_shape[axis]]
    if broadcast_axes:  # with no axes, `sum` would add up everything
        grads = grads.sum(broadcast_axes, dtype=wide_type(grads))
    return DenseGrads(grads.reshape(sizes[0], *shape))


def transposed(grads: SampleGrads) -> SampleGrads:
    """Return the gradients of a matrix from those of its transpose."""
    if isinstance(grads, OuterGrads) and grads.shape is None:
        return OuterGrads(grads.right, grads.left)
    if isinstance(grads, DenseGrads):
        return DenseGrads(grads.grads.mT)
    return MovedGrads(grads, 1)
