"""Per-record gradients that are zero but for a few places along one axis, in a form that is easy to compute with."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.sample_grads import MovedGrads, SampleGrads


class Picked(NamedTuple):
    """Record b's gradient has index t of `values[b]` added at index `ids[b, t]`, both along `axis`."""

    #: [B, T]
    ids: Tensor
    #: [B, *shape], but with T for the length of `axis`.
    values: Tensor
    axis: int

    @classmethod
    def of(cls, grads: LookupGrads) -> "Picked":
        """Return the same gradients as `grads`."""
        return cls(grads.ids, grads.rows.reshape(*grads.ids.shape, *grads.row_shape), 0)

    @property
    def ndim(self) -> int:
        """The rank of the tensor whose gradients these are."""
        return self.values.ndim - 1

    def holding(self, values: Tensor) -> "Picked":
        """Return other values at the same places."""
        return Picked(self.ids, values, self.axis)

    def take(self, tensor: Tensor) -> Tensor:
        """Return the part of `tensor` that lines up with `values`. It may broadcast against the whole shape."""
        tensor = tensor.detach()[(None,) * (self.ndim - tensor.ndim)]
        if tensor.shape[self.axis] == 1:
            return tensor[None].to(self.values)
        rows = tensor.movedim(self.axis, 0)[self.ids.to(tensor.device)]
        return rows.movedim(1, self.axis + 1).to(self.values)

    def permuted(self, order: Sequence[int]) -> "Picked":
        """Return the gradients with their axes in `order`."""
        return Picked(self.ids, self.values.permute(0, *[axis + 1 for axis in order]), order.index(self.axis))

    def sent_to(self, axis: int, places: Tensor, length: int) -> "Picked":
        """Move index i of `axis` to `places[i]` on an axis of `length`. What falls outside is dropped."""
        places = places.to(self.ids.device)
        if axis == self.axis:
            ids = places[self.ids]
            inside = (ids >= 0) & (ids < length)
            mask = inside.view(len(ids), *[ids.shape[1] if other == axis else 1 for other in range(self.ndim)])
            return Picked(torch.where(inside, ids, 0), torch.where(mask, self.values, 0), axis)
        (kept,) = ((places >= 0) & (places < length)).nonzero(as_tuple=True)
        shape = list(self.values.shape)
        shape[axis + 1] = length
        values = self.values.index_select(axis + 1, kept)
        return self.holding(values.new_zeros(shape).index_add_(axis + 1, places[kept], values))

    def as_grads(self, length: int) -> SampleGrads:
        """Return the gradients of a tensor whose `axis` has `length`."""
        rows = self.values.movedim(self.axis + 1, 1)
        row_shape = rows.shape[2:]
        grads = LookupGrads(self.ids, rows.reshape(*self.ids.shape, row_shape.numel()), length, row_shape)
        return MovedGrads(grads, self.axis) if self.axis else grads
