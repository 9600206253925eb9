"""Each record's gradient in a form that stays small, and how two batches' gradients differ."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import row_squared_norms, widen

# A gradient is projected to at most this many numbers, which keeps distances to within about 1%. It is a prime, so
# that no row of a weight lines up with it.
_WIDTH = 16381
# A gradient that is zero but for rounding is measured against this share of the batch's largest.
_FLOOR = 0.01


class Projection:
    """A fixed linear map from a model's gradient to at most `_WIDTH` numbers. A small model's is kept whole."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        #: Where each parameter begins if all are flattened and laid end to end.
        self._offsets: dict[Tensor, int] = {}
        self._total_size = 0
        for parameter in parameters:
            self._offsets[parameter] = self._total_size
            self._total_size += parameter.numel()
        self.width = min(self._total_size, _WIDTH)

    def __call__(self, parameter: Tensor, grads: Tensor) -> Tensor:
        """Return what the [B, *shape] gradients of `parameter` add to the [B, width] projections, on the CPU."""
        flat = widen(grads).reshape(len(grads), -1)
        offset = self._offsets[parameter]
        if self._total_size == self.width:
            projected = flat.new_zeros(len(flat), self.width)
            projected[:, offset : offset + flat.shape[1]] = flat
        else:
            projected = self._fold(flat, offset)
        return projected.cpu().double()

    def _fold(self, flat: Tensor, offset: int) -> Tensor:
        """Cut each row into blocks of `width` numbers, and add those up with random signs.

        On average, that keeps lengths and angles. The signs depend only on `offset`, so every run has the same ones.
        """
        block_count, leftover = divmod(flat.shape[1], self.width)
        blocks_end = block_count * self.width
        generator = torch.Generator().manual_seed(offset)
        bits = torch.randint(2, (self.width + block_count,), generator=generator, device="cpu")
        signs = (bits * 2 - 1).to(flat)
        column_signs = signs[: self.width]
        block_signs = signs[self.width :]

        folded = flat.new_zeros(len(flat), self.width)
        with full_precision(flat.device):
            for row, folded_row in zip(flat, folded, strict=True):
                folded_row += block_signs @ row[:blocks_end].view(block_count, self.width)
        folded[:, :leftover] += flat[:, blocks_end:]
        # Without the shift, all small parameters would land in the same first columns.
        return (folded * column_signs).roll(offset, 1)


class Gradients:
    """The projected gradients of a batch's records, added up parameter by parameter."""

    def __init__(self, records: int, projection: Projection) -> None:
        self._projection = projection
        self._projected = torch.zeros(records, projection.width, dtype=torch.float64, device="cpu")
        #: Each record's true squared norm, from before the projection.
        self._true_squares = self._projected.new_zeros(records)
        #: The squared norm that clipping would use. If a sampler is wrong, it may differ from the true one.
        self._claimed_squares = self._projected.new_zeros(records)

    def add(self, parameter: Tensor, records: slice, grads: Tensor, claimed: Tensor | None = None) -> None:
        """Add one parameter's gradients for `records`. `claimed` are the squared norms that clipping would use."""
        squares = row_squared_norms(widen(grads))
        self._projected[records] += self._projection(parameter, grads)
        self._true_squares[records] += squares.cpu()
        self._claimed_squares[records] += (squares if claimed is None else claimed).cpu()

    @property
    def rows(self) -> Tensor:
        """The [B, width] projected gradients, each rescaled to its true norm."""
        projected_norms = self._projected.norm(dim=1).clamp(min=1e-300)
        corrections = self._true_squares.sqrt() / projected_norms
        return self._projected * corrections[:, None]

    @property
    def norms(self) -> Tensor:
        """The norms that the records are clipped by."""
        return self._claimed_squares.clamp(min=0).sqrt()

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in (self._projected, self._true_squares, self.norms))

    def clipped(self, bound: float) -> Tensor:
        """Return `rows`, clipped to a norm of `bound`."""
        factors = (bound / self.norms).clamp(max=1)
        return self.rows * factors[:, None]


@dataclass
class Difference:
    """How the records that two batches share have changed from `before` to `after`."""

    before: Gradients
    after: Gradients
    #: The rows of the shared records in each batch, in matching order.
    rows_before: Tensor
    rows_after: Tensor
    #: How far each one's gradient has moved, as a share of its norm.
    changes: Tensor

    @classmethod
    def between(cls, before: Gradients, after: Gradients, replaced: int = 0) -> "Difference":
        """Compare two batches. `replaced`, 0 or 1, is how many records of `before` are missing from `after`."""
        old = before.rows
        new = after.rows
        largest_norm = float(before.norms.max()) or float(after.norms.max()) or 1.0
        scales = before.norms.clamp(min=_FLOOR * largest_norm)
        rows_before, rows_after = _match_rows(old, new, scales, replaced)
        gradient_changes = (old[rows_before] - new[rows_after]).norm(dim=1)
        norm_changes = (before.norms[rows_before] - after.norms[rows_after]).abs()
        changes = torch.maximum(gradient_changes, norm_changes) / scales[rows_before]
        return cls(before, after, rows_before, rows_after, changes)

    @property
    def largest_change(self) -> float:
        return float(self.changes.max()) if len(self.changes) else 0.0

    @property
    def overall_change(self) -> float:
        """The norm of all the shared records' changes."""
        return float(self.changes.norm())

    @property
    def growth(self) -> float:
        """The median factor by which the shared records' norms have grown."""
        factors = self.after.norms[self.rows_after] / self.before.norms[self.rows_before]
        return float(factors.nanmedian())

    def candidate_bounds(self) -> list[float]:
        """Return clipping norms worth trying: a small one shows changes of direction, a large one of length."""
        norms = self.before.norms[self.before.norms > 0]
        if not len(norms):
            return [float(self.after.norms.max()) or 1.0]
        added_norm = self.after.norms.index_fill(0, self.rows_after, 0).max()
        near_added_norm = added_norm.clamp(norms.min(), 4 * norms.max())
        bounds = (norms.median(), norms.median() / 10, norms.max(), near_added_norm)
        return [float(bound) for bound in bounds]

    def multiple(self, bound: float) -> float:
        """Return how far the clipped sum has moved, in units of the clipping norm `bound`."""
        move = self.after.clipped(bound).sum(0) - self.before.clipped(bound).sum(0)
        return float(move.norm()) / bound

    def own_multiple(self, bound: float) -> float:
        """Return how far the rows that are new in `after` move the clipped sum, in units of `bound`."""
        only_new_rows = self.after.clipped(bound).index_fill(0, self.rows_after, 0)
        return float(only_new_rows.sum(0).norm()) / bound


def _match_rows(old: Tensor, new: Tensor, scales: Tensor, replaced: int) -> tuple[Tensor, Tensor]:
    """Return the indices in `old` and in `new` of the rows that belong to the same records.

    A collate function may sort the records, so rows are matched by their distance, in units of `scales`, and not by
    their place.
    """
    costs = torch.cdist(old, new) / scales[:, None]
    if replaced:
        # Each side gets a dummy row that matches any real one for free. The two dummies may not match each other, so
        # one real row on each side is left without a partner.
        costs = F.pad(costs, (0, replaced, 0, replaced))
        costs[-1, -1] = torch.inf
    old_indices, new_indices = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
    are_both_real = (old_indices < len(old)) & (new_indices < len(new))
    return old_indices[are_both_real], new_indices[are_both_real]
