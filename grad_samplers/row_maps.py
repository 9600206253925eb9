"""Per-record gradients of a weight that is normalised row by row, as in weight standardisation and weight norm.

A *row* here is one index of the weight's first axis, such as one filter. In shapes, the weight has F rows of N values,
and B is the number of records.

Such a layer computes `a * row + b`, where the numbers a and b depend only on the row's mean and spread. So its backward
pass multiplies a row's gradient by a, except in one plane: the one that holds the row itself and the row of ones. A
record's norm then follows from its gradient of the weight, which may stay in factors, and from two coordinates
for each row.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import row_squared_norms

#: The forms of gradients that `RowMappedGrads` accepts.
RowFactors = GhostGrads | OuterGrads


@dataclass(frozen=True)
class RowPlanes:
    """The plane of each row. Its two axes are the row of ones and the centred row, each scaled to length 1."""

    #: [F, N]: the second axes. A constant row has zeros here.
    centred: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "RowPlanes":
        """Return the planes of the rows of `weight`, whose first axis has the rows."""
        rows = weight.flatten(1).contiguous()
        centred = rows - rows.mean(1, keepdim=True)
        centred -= centred.mean(1, keepdim=True)  # Rounding leaves a mean behind, which matters if the spread is small.
        # A norm's subtraction magnifies any error in these lengths, so they are summed in blocks.
        lengths = row_squared_norms(centred).sqrt()[:, None]
        return cls(centred.div_(torch.where(lengths > 0, lengths, 1)))

    @property
    def level(self) -> float:
        """Every value of a first axis."""
        return self.centred.shape[1] ** -0.5

    def coordinates(self, rows: Tensor) -> Tensor:
        """Return the [n, F, 2] coordinates of [n, F, N] `rows` along the two axes."""
        with full_precision(rows.device):
            along_centred = torch.bmm(self.centred[:, None], rows.permute(1, 2, 0))[:, 0].T
        return torch.stack([rows.sum(2) * self.level, along_centred], 2)

    def add(self, rows: Tensor, coordinates: Tensor) -> Tensor:
        """Add the vectors that have [n, F, 2] `coordinates` to [n, F, N] `rows`, in place."""
        return rows.add_(coordinates[..., :1] * self.level).addcmul_(coordinates[..., 1:], self.centred)

    def coordinates_of(self, grads: RowFactors) -> Tensor:
        """Return the [B, F, 2] `coordinates` of `grads`, without materialising them."""
        if isinstance(grads, GhostGrads):
            sums, along_centred = grads.filter_sums_and_products(self.centred)
        else:
            with full_precision(self.centred.device):
                sums = torch.bmm(grads.right.sum(2)[:, None], grads.left)[:, 0]
                along_centred = (grads.right @ self.centred.T).mul_(grads.left).sum(1)
        return torch.stack([sums * self.level, along_centred], 2)


def copy_of(grads: RowFactors) -> RowFactors:
    """Return `grads` with factors that nothing else can write to."""
    if isinstance(grads, GhostGrads):
        factors = grads.factors
        return GhostGrads(replace(factors, image=factors.image.clone(), signal=factors.signal.clone()))
    return OuterGrads(grads.left.clone(), grads.right.clone())


def _scaled_estimate(grads: RowFactors, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return `FactoredGrads.estimate` for `grads` with each row multiplied by its entry in [F] `scale`."""
    if isinstance(grads, GhostGrads):
        return grads.estimate(filter_scale=scale)
    return OuterGrads(grads.left * scale, grads.right).estimate()


@dataclass(frozen=True)
class RowMap:
    """A linear map from the gradient of a normalised weight to the gradient of its parameter."""

    planes: RowPlanes
    #: [F]: what each row's gradient is multiplied by, outside its plane.
    scale: Tensor
    #: [F, 2, 2]: `in_plane[f, i]` has the coordinates of what axis i of row f is mapped to.
    in_plane: Tensor
    #: The parameter's shape.
    shape: torch.Size

    def map_coordinates(self, coordinates: Tensor) -> Tensor:
        """Return the [n, F, 2] coordinates of the mapped gradients, given those of the gradients."""
        return (coordinates[..., None] * self.in_plane).sum(2)

    def apply(self, grads: Tensor, coordinates: Tensor | None = None) -> Tensor:
        """Return the parameter's [n, *shape] gradients, given the weight's `grads` and perhaps their `coordinates`."""
        rows = grads.flatten(2)
        if coordinates is None:
            coordinates = self.planes.coordinates(rows)
        scale = self.scale[:, None]
        correction = self.map_coordinates(coordinates) - scale * coordinates
        return self.planes.add(rows * scale, correction).reshape(len(grads), *self.shape)


class RowMappedGrads(FactoredGrads):
    """The gradients `grads`, which have these [B, F, 2] `coordinates`, each taken through `row_map`.

    The norms and the sum both come from that one map. It must not stretch any row's plane by much more than that row's
    scale, because the magnitudes allow for rounding errors of that size only.
    """

    def __init__(self, grads: RowFactors, coordinates: Tensor, row_map: RowMap) -> None:
        self.grads = grads
        self.coordinates = coordinates
        self.row_map = row_map

    @property
    def record_count(self) -> int:
        return self.grads.record_count

    def estimate(self) -> tuple[Tensor, Tensor]:
        scale = self.row_map.scale
        scaled_squared, scaled_magnitude = _scaled_estimate(self.grads, scale)
        # That treats the planes like everything else. Take their share out, and put in what the map makes of them.
        taken_out = (scale[:, None] * self.coordinates).square().sum((1, 2))
        put_in = self.row_map.map_coordinates(self.coordinates).square().sum((1, 2))
        # A gradient that lies almost wholly in the planes cancels in this subtraction.
        magnitude = torch.maximum(scaled_magnitude, scaled_squared)
        return scaled_squared - taken_out + put_in, magnitude

    def contract(self, weights: Tensor) -> Tensor:
        return self.row_map.apply(self.grads.contract(weights)[None])[0]

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.row_map.apply(self.grads.materialize(records))
