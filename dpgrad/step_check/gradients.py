"""Each record's gradient in a form that stays small, and how two batches' gradients differ."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import row_squared_norms, widen

# A prime, so that no row of a weight lines up with it. Distances come out within about 1%.
_WIDTH = 16381
# A gradient that is zero but for rounding is measured against this share of the batch's largest.
_FLOOR = 0.01


class Projection:
    """A fixed linear map from a model's gradient to at most `_WIDTH` numbers. A small model's is kept whole."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._starts, self._size = {}, 0
        for parameter in parameters:
            self._starts[parameter] = self._size
            self._size += parameter.numel()
        self.width = min(self._size, _WIDTH)

    def __call__(self, parameter: Tensor, grads: Tensor) -> Tensor:
        """Return the [B, width] share of the [B, *shape] gradients of `parameter`."""
        flat, start = widen(grads).reshape(len(grads), -1), self._starts[parameter]
        out = flat.new_zeros(len(flat), self.width)
        if self._size == self.width:
            out[:, start : start + flat.shape[1]] = flat
            return out.cpu().double()
        # Blocks of `width` numbers are added up with random signs, which keeps lengths and angles on average.
        blocks, rest = divmod(flat.shape[1], self.width)
        generator = torch.Generator().manual_seed(start)
        signs = (torch.randint(2, (self.width + blocks,), generator=generator, device="cpu") * 2 - 1).to(flat)
        with full_precision(flat.device):
            for row, total in zip(flat, out, strict=True):
                total += signs[self.width :] @ row[: blocks * self.width].view(blocks, self.width)
        out[:, :rest] += flat[:, blocks * self.width :]
        return (out * signs[: self.width]).roll(start, 1).cpu().double()


class Gradients:
    """The projected gradients of a batch's records, added up parameter by parameter."""

    def __init__(self, records: int, projection: Projection) -> None:
        self._projection = projection
        self._rows = torch.zeros(records, projection.width, dtype=torch.float64, device="cpu")
        self._squares = self._rows.new_zeros(records)
        self._claimed_squares = self._rows.new_zeros(records)

    def add(self, parameter: Tensor, records: slice, grads: Tensor, claimed: Tensor | None = None) -> None:
        """Add one parameter's gradients for `records`. `claimed` are the squared norms that clipping would use."""
        squares = row_squared_norms(widen(grads))
        self._rows[records] += self._projection(parameter, grads)
        self._squares[records] += squares.cpu()
        self._claimed_squares[records] += (squares if claimed is None else claimed).cpu()

    @property
    def rows(self) -> Tensor:
        """The [B, width] gradients, each at its exact length."""
        lengths = self._rows.norm(dim=1).clamp(min=1e-300)
        return self._rows * (self._squares.sqrt() / lengths)[:, None]

    @property
    def norms(self) -> Tensor:
        """The norms that the records are clipped by."""
        return self._claimed_squares.clamp(min=0).sqrt()

    def is_finite(self) -> bool:
        return bool(self._rows.isfinite().all() and self._squares.isfinite().all() and self.norms.isfinite().all())

    def clipped(self, bound: float) -> Tensor:
        """Return `rows`, clipped to a norm of `bound`."""
        return self.rows * (bound / self.norms).clamp(max=1)[:, None]


@dataclass
class Difference:
    """How the records that two batches share have changed from `before` to `after`."""

    before: Gradients
    after: Gradients
    #: The rows of those records in each batch.
    rows_before: Tensor
    rows_after: Tensor
    #: How far each one's gradient has moved, as a share of its norm.
    changes: Tensor

    @classmethod
    def between(cls, before: Gradients, after: Gradients, replaced: int = 0) -> "Difference":
        """Pair the rows by likeness, since a collate function may sort them. `replaced` rows have no partner."""
        old, new = before.rows, after.rows
        largest = float(before.norms.max()) or float(after.norms.max()) or 1.0
        scales = before.norms.clamp(min=_FLOOR * largest)
        costs = torch.nn.functional.pad(torch.cdist(old, new) / scales[:, None], (0, replaced, 0, replaced))
        if replaced:
            costs[-1, -1] = torch.inf
        first, second = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
        paired = (first < len(old)) & (second < len(new))
        first, second = first[paired], second[paired]
        moved = torch.maximum((old[first] - new[second]).norm(dim=1), (before.norms[first] - after.norms[second]).abs())
        return cls(before, after, first, second, moved / scales[first])

    @property
    def largest(self) -> float:
        return float(self.changes.max()) if len(self.changes) else 0.0

    @property
    def overall(self) -> float:
        return float(self.changes.norm())

    @property
    def growth(self) -> float:
        """The typical factor by which those records' norms have grown."""
        return float((self.after.norms[self.rows_after] / self.before.norms[self.rows_before]).nanmedian())

    def bounds(self) -> list[float]:
        """Return clipping norms worth trying: a small one shows changes of direction, a large one of length."""
        norms = self.before.norms[self.before.norms > 0]
        if not len(norms):
            return [float(self.after.norms.max()) or 1.0]
        added = self.after.norms.index_fill(0, self.rows_after, 0).max()
        bounds = (norms.median(), norms.median() / 10, norms.max(), added.clamp(norms.min(), 4 * norms.max()))
        return [float(bound) for bound in bounds]

    def multiple(self, bound: float) -> float:
        """Return how far the clipped sum has moved, in units of the clipping norm `bound`."""
        return float((self.after.clipped(bound).sum(0) - self.before.clipped(bound).sum(0)).norm()) / bound

    def own_multiple(self, bound: float) -> float:
        """Return how far the rows that are new in `after` move the clipped sum, in units of `bound`."""
        new = self.after.clipped(bound).index_fill(0, self.rows_after, 0)
        return float(new.sum(0).norm()) / bound
