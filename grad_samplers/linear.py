"""Per-record gradients of a matrix that multiplies each of a record's rows."""

import torch
from torch import Tensor

from dpgrad.grad_samplers.contraction import contract
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import (
    DenseGrads,
    FactoredGrads,
    MovedGrads,
    SampleGrads,
    drop_unweighted,
    new_matrix,
    per_row,
    record_chunks,
    row_squared_norms,
    wide_type,
)

_GRAM_BLOCK = 128


def _gram_norms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum and the trace of the product of two Gram matrices, from its upper triangle of blocks."""
    terms = left.shape[1]
    block = min(max(terms // 2, 32), _GRAM_BLOCK)
    total, trace = left.new_zeros(2, len(left))
    with full_precision(left.device):
        for start in range(0, terms, block):
            rows, onward = slice(start, start + block), slice(start, None)
            products = (left[:, rows] @ left[:, onward].mT).mul_(right[:, rows] @ right[:, onward].mT)
            total += products.sum((1, 2)) + products[:, :, block:].sum((1, 2))
            trace += products.diagonal(dim1=1, dim2=2).sum(1)
    return total, trace


class OuterGrads(FactoredGrads):
    """Record b's [M, N] gradient is the sum over t of `left[b, t]` (M) times `right[b, t]` (N)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        dtype = torch.promote_types(torch.promote_types(left.dtype, right.dtype), torch.float32)
        self.left, self.right = left.to(dtype), right.to(dtype)

    def estimate(self) -> tuple[Tensor, Tensor]:
        (records, terms, m), n = self.left.shape, self.right.shape[2]
        if terms == 1:
            squared = row_squared_norms(self.left) * row_squared_norms(self.right)
            return squared, squared.clone()
        squared, magnitude = self.left.new_zeros(2, records)
        use_grams = terms * (m + n) < 2 * m * n
        for chunk in record_chunks(records, 2 * terms * min(terms, _GRAM_BLOCK) if use_grams else m * n):
            left, right = self.left[chunk], self.right[chunk]
            if use_grams:
                squared[chunk], magnitude[chunk] = _gram_norms(left, right)
            else:
                squared[chunk] = row_squared_norms(self.materialize(chunk))
                magnitude[chunk] = (left.norm(dim=2) * right.norm(dim=2)).square().sum(1)
        return squared, magnitude

    def contract(self, weights: Tensor) -> Tensor:
        left, right = drop_unweighted(self.left, weights), drop_unweighted(self.right, weights)
        scale = per_row(weights.to(left.dtype), left)
        left, right = (left * scale, right) if left.shape[2] < right.shape[2] else (left, right * scale)
        if left.stride(0) < left.stride(1):  # Time-first factors are flattened as they lie.
            left, right = left.transpose(0, 1), right.transpose(0, 1)
        with full_precision(left.device):
            return torch.mm(
                left.flatten(0, 1).T, right.flatten(0, 1), out=new_matrix(left, left.shape[2], right.shape[2])
            )

    def materialize(self, records: slice = slice(None)) -> Tensor:
        with full_precision(self.left.device):
            return contract("btm,btn->bmn", self.left[records], self.right[records])


def as_terms(tensor: Tensor) -> Tensor:
    """Return [B, ..., N] as [B, T, N]."""
    return tensor.reshape(len(tensor), tensor.shape[1:-1].numel(), tensor.shape[-1])


def matrix_grads(left: Tensor, right: Tensor, *, factored: bool = False) -> SampleGrads:
    """Return the gradients that [B, ..., M] `left` and [B, ..., N] `right` make, in the cheaper form.

    Factors cost T²(M + N) for the norms and are kept until the step; dense gradients take M N per record.
    """
    grads = OuterGrads(as_terms(left), as_terms(right))
    (_, terms, m), n = grads.left.shape, grads.right.shape[2]
    room = terms * (m + n) * (2 if terms > 64 else 1)
    return DenseGrads(grads.materialize()) if m * n <= room and not factored else grads


def summed_to(grads: Tensor, shape: torch.Size) -> DenseGrads:
    """Return the gradients of a tensor of `shape` that was broadcast to each record's part of [B, ...] `grads`."""
    padded = (1,) * (grads.ndim - 1 - len(shape)) + tuple(shape)
    axes = [axis + 1 for axis, size in enumerate(padded) if size != grads.shape[axis + 1]]
    total = grads.sum(axes, dtype=wide_type(grads)) if axes else grads
    return DenseGrads(total.reshape(len(grads), *shape))


def transposed(grads: SampleGrads) -> SampleGrads:
    """Return the gradients of a matrix from those of its transpose."""
    if isinstance(grads, OuterGrads):
        return OuterGrads(grads.right, grads.left)
    return DenseGrads(grads.grads.mT) if isinstance(grads, DenseGrads) else MovedGrads(grads, 1)
