"""Factored gradients on a device that the host must not wait for. Their norms carry a bound on rounding errors.

L layers of one shape are *stacked*, so that they share their launches. The factors are then `left`, [L, B, T, M], and
`right`, [L, B, T, N], for B records with T terms each.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dpgrad.grad_samplers import backend, outer_kernels, tensor_cores
from dpgrad.grad_samplers.norm_bounds import Measures, Rounding
from dpgrad.grad_samplers.sample_grads import SampleGrads, largest_temporary, wide_type

# While Gram matrices are reduced, they exist about this many times over.
_GRAM_COPIES = 2


def takes_bounds(factor: Tensor) -> bool:
    """Return whether gradients with this `factor` are `BoundedGrads`. On a CPU, that is only to try the kernels."""
    return not factor.is_cpu or backend.selected_backend() == "triton"


class BoundedGrads(SampleGrads):
    """The gradients of an [L, M, N] stack of matrices, given each one's [B, T, M] and [B, T, N] factors."""

    is_bounded = True

    def __init__(self, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> None:
        self.tf32 = tensor_cores.uses_tf32(lefts[0])
        self.left = self._stacked(lefts)
        self.right = self._stacked(rights)
        self._has_own_factors = len(lefts) > 1 or self.tf32
        self.rounding = Rounding.of(self.left, self.right, self.tf32)
        #: [4, L, B], as `tensor_cores.gram_sums` returns them.
        self._gram_sums: Tensor | None = None
        self._extra_roundings = 0

    def with_factors(self, left: Tensor, right: Tensor, rows_each: int) -> "BoundedGrads":
        """Return gradients whose stacked factors are these ones', with `rows_each` records joined into one.

        Their bounds hold for this stack's `weighted_sum` too, if the records that were joined have equal weights.
        """
        joined = copy.copy(self)
        joined.left, joined.right = left, right
        joined._gram_sums = None
        # A kernel multiplies each record by its weight. That rounds once for each, no more than adding a term does.
        joined._extra_roundings = rows_each - 1
        rounding = Rounding.of(left, right, self.tf32)
        joined.rounding = rounding._replace(most_terms=rounding.most_terms + joined._extra_roundings)
        return joined

    def _stacked(self, factors: Sequence[Tensor]) -> Tensor:
        stack = factors[0][None] if len(factors) == 1 else torch.stack(list(factors))
        # From here on, the rounded factors are the gradient. The norm and the sum both see them as they are.
        return tensor_cores.rounded_to_tf32(stack) if self.tf32 else stack

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def measures(self) -> Measures:
        """Return the [L, B] measures of each layer's gradient for each record."""
        if self._gram_sums is None:
            self.measure_together([self], max(self.nbytes, least_room()))
        assert self._gram_sums is not None
        squared, left_size, right_size, term_count = self._gram_sums
        if self._extra_roundings:
            term_count = term_count + self._extra_roundings
        return Measures(squared, left_size * right_size, term_count)

    def squared_norms(self) -> Tensor:
        bounds = self.rounding.squared_bound(self.measures())
        return bounds[0] if len(bounds) == 1 else bounds.sum(0)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = weights.to(wide_type(self.left))
        total = outer_kernels.weighted_sums(self.left, self.right, weights, self.tf32)
        if total is not None:
            return total
        return tensor_cores.weighted_sums(self.left, self.right, weights, self.tf32, may_write=self._has_own_factors)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        left, right = self.left[:, records], self.right[:, records]
        grads = tensor_cores.product(left.flatten(0, 1).mT, right.flatten(0, 1))
        return grads.unflatten(0, left.shape[:2]).transpose(0, 1)

    @staticmethod
    def measure_together(stacks: Iterable["BoundedGrads"], room: int) -> None:
        """Compute what the norms of all `stacks` need, in temporaries of about `room` bytes.

        Without a kernel, the Gram matrices go to memory. They are [T, T] whatever a layer's shape is, so those of
        different stacks share the later launches.
        """
        alike: dict[object, list[BoundedGrads]] = {}
        for stack in stacks:
            stack._gram_sums = outer_kernels.gram_sums(stack.left, stack.right, stack.tf32)
            if stack._gram_sums is None:
                terms = stack.left.shape[2]
                alike.setdefault((terms, wide_type(stack.left), stack.left.device), []).append(stack)
        for members in alike.values():
            chunks = list(_gram_sums_in_chunks(members, room))
            all_sums = chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
            row_counts = [stack.left.shape[:2].numel() for stack in members]
            for stack, own_sums in zip(members, all_sums.split(row_counts, 1), strict=True):
                stack._gram_sums = own_sums.unflatten(1, stack.left.shape[:2])


def least_room() -> int:
    """Return how many bytes a temporary may always take. A GPU copies about that many in the time of one launch."""
    return 4 * largest_temporary()


def _gram_sums_in_chunks(stacks: list[BoundedGrads], room: int) -> Iterator[Tensor]:
    """Yield [4, n] `sums_of_grams` for all rows of `stacks` in order. A row is one layer's factors for one record."""
    template = stacks[0].left
    bytes_per_row = 2 * template.shape[2] ** 2 * wide_type(template).itemsize
    most_rows = max(room // max(_GRAM_COPIES * bytes_per_row, 1), 1)
    left_grams: list[Tensor] = []
    right_grams: list[Tensor] = []
    for stack in stacks:
        lefts = stack.left.flatten(0, 1).split(most_rows)
        rights = stack.right.flatten(0, 1).split(most_rows)
        for left, right in zip(lefts, rights, strict=True):
            if sum(map(len, left_grams)) + len(left) > most_rows:
                yield _reduce(left_grams, right_grams)
            left_grams.append(tensor_cores.gram_matrices(left, stack.tf32))
            right_grams.append(tensor_cores.gram_matrices(right, stack.tf32))
    yield _reduce(left_grams, right_grams)


def _reduce(left_grams: list[Tensor], right_grams: list[Tensor]) -> Tensor:
    """Return `sums_of_grams` for the [n, T, T] matrices in two lists, which are emptied to free them."""
    grams = torch.cat(left_grams + right_grams)
    left_grams.clear()
    right_grams.clear()
    return tensor_cores.sums_of_grams(grams.unflatten(0, (2, len(grams) // 2)))
