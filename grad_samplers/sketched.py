"""Per-record gradients that are measured once and then dropped, because their sum can be had in a cheaper way.

A large computed weight's gradients come in factors, but pulling them back to a parameter makes them dense. Pulling back
is linear, so the clipped sum is the pull-back of one sum of the factors. That holds only up to rounding, and not at
all if a hook or a custom backward function is not linear. So each record leaves a *sketch* beside its norm: its
gradient times a few fixed random vectors. The cheap sum is used only if its sketch is the sum of the records' sketches.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, record_chunks, row_squared_norms

# The number of random vectors. With 8, a sketch understates an error tenfold about once in ten million times.
_VECTORS = 8
# A sketch is worth holding only if it is this many times smaller than the gradient.
_LEAST_SAVING = 8
# The cheap sum may be off by this many units in the last place.
_TOLERANCE_ULPS = 64


def can_sketch(parameter: Tensor) -> bool:
    """Return whether `SketchedGrads` suits the gradients of `parameter`."""
    has_long_rows = parameter.shape[1:].numel() >= _VECTORS * _LEAST_SAVING
    return has_long_rows and parameter.dtype in (torch.float32, torch.float64)


class SketchedGrads(SampleGrads):
    """The gradients of `parameter` for `records` records. Each record must be given to `measure` before any other use.

    `compute(chunk)` returns the [n, *shape] gradients of the n records in the slice `chunk`. `cheap_sum(weights)`
    should return their weighted sum, and is not trusted.
    """

    def __init__(
        self, parameter: Tensor, records: int, compute: Callable[[slice], Tensor], cheap_sum: Callable[[Tensor], Tensor]
    ) -> None:
        self._compute = compute
        self._cheap_sum = cheap_sum
        self._shape = parameter.shape
        self._squared = parameter.new_empty(records)
        self._sketches = parameter.new_empty(records, len(parameter), _VECTORS)

    def measure(self, chunk: slice, grads: Tensor) -> None:
        """Keep the norms and the sketches of `grads`, which are those of the records in `chunk`."""
        self._squared[chunk] = row_squared_norms(grads)
        self._sketches[chunk] = _sketch(grads)

    def squared_norms(self) -> Tensor:
        return self._squared

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self._cheap_sum(weights)
        if self._is_weighted_sum(total, weights):
            return total
        return self._sum_by_records(weights)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        start, stop, _ = records.indices(len(self._squared))
        return self._compute(slice(start, stop))

    def _is_weighted_sum(self, total: Tensor, weights: Tensor) -> bool:
        """Return whether `total` is the sum of the measured gradients, but for what rounding does to any such sum."""
        expected = DenseGrads(self._sketches).weighted_sum(weights)
        error = torch.linalg.vector_norm(_sketch(total[None])[0] - expected)
        # Rounding errors grow with the sum, or with its terms if those point in different directions.
        size_of_terms = DenseGrads(self._squared[:, None]).weighted_sum(weights.square())[0].sqrt()
        size = torch.maximum(size_of_terms, torch.linalg.vector_norm(expected))
        return bool(error <= _TOLERANCE_ULPS * torch.finfo(total.dtype).eps * size)

    def _sum_by_records(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the gradients, each computed again."""
        total = self._squared.new_zeros(self._shape)
        for chunk in record_chunks(len(self._squared), self._shape.numel()):
            grads = self._compute(chunk)
            # A backward function may be random. Even so, no record may add more than the norm that it was clipped by.
            measured, now = self._squared[chunk], row_squared_norms(grads)
            shrink = torch.where(now <= measured, 1, (measured / now).sqrt().nan_to_num(0))
            total += DenseGrads(grads).weighted_sum(weights[chunk] * shrink)
        return total


def _sketch(grads: Tensor) -> Tensor:
    """Return [n, rows, vectors] sketches of [n, rows, ...] `grads`. Each has about the norm of its gradient."""
    rows = grads.flatten(2)
    with full_precision(rows.device):
        return rows @ _random_vectors(rows.shape[2], rows.dtype, rows.device)


@lru_cache(maxsize=64)
def _random_vectors(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(48_151_623)  # Not one that may have made the weights or the data.
    vectors = torch.randn(length, _VECTORS, generator=generator, dtype=dtype, device="cpu")
    return (vectors / _VECTORS**0.5).to(device)
