"""Per-record gradients that are zero except at a few indices along one axis.

They arise where rows are looked up in a table that was itself computed from parameters. In this form the gradients can
be taken back through that computation without being materialised.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.sample_grads import MovedGrads, SampleGrads


class Picked(NamedTuple):
    """The gradients of a tensor for B records, each of which has picked T indices along `axis`.

    Record b's gradient is zero, with slice t of `values[b]` added at index `ids[b, t]` for each t. Both the slice and
    the index are along `axis`.
    """

    #: [B, T]
    ids: Tensor
    #: [B, *shape], where `shape` is the tensor's, but with T as the length of `axis`.
    values: Tensor
    #: An axis of the tensor. In `values`, which starts with B, it is `axis + 1`.
    axis: int

    @classmethod
    def of(cls, grads: LookupGrads) -> "Picked":
        """Return the same gradients as `grads`."""
        values = grads.rows.reshape(*grads.ids.shape, *grads.row_shape)
        return cls(grads.ids, values, axis=0)

    @property
    def ndim(self) -> int:
        """The number of axes of the tensor whose gradients these are."""
        return self.values.ndim - 1

    def holding(self, values: Tensor) -> "Picked":
        """Return gradients with other `values` at the same indices."""
        return Picked(self.ids, values, self.axis)

    def take(self, tensor: Tensor) -> Tensor:
        """Return the entries of `tensor` at the picked indices, in a shape that broadcasts against `values`.

        `tensor` has the shape of the tensor whose gradients these are, or one that broadcasts to it.
        """
        missing_axes = (None,) * (self.ndim - tensor.ndim)
        tensor = tensor.detach()[missing_axes]
        if tensor.shape[self.axis] == 1:  # all indices share one slice
            return tensor[None].to(self.values)
        slices = tensor.movedim(self.axis, 0)[self.ids.to(tensor.device)]  # [B, T, *other axes]
        return slices.movedim(1, self.axis + 1).to(self.values)

    def permuted(self, order: Sequence[int]) -> "Picked":
        """Return the gradients with the tensor's axes in `order`."""
        values = self.values.permute(0, *[axis + 1 for axis in order])
        return Picked(self.ids, values, order.index(self.axis))

    def sent_to(self, axis: int, places: Tensor, length: int) -> "Picked":
        """Return the gradients with each index i of `axis` moved to `places[i]`, on a new axis of `length`.

        Indices that are sent to the same place are added up. Those that are sent outside the new axis are dropped.
        """
        places = places.to(self.ids.device)
        if axis == self.axis:
            return self._send_ids(places, length)
        return self._send_values(axis, places, length)

    def _send_ids(self, places: Tensor, length: int) -> "Picked":
        """Do `sent_to` along the picked axis, where the ids change and the values stay in place."""
        ids = places[self.ids]
        inside = (ids >= 0) & (ids < length)
        records, picks = ids.shape
        mask_shape = [1] * self.ndim
        mask_shape[self.axis] = picks
        mask = inside.view(records, *mask_shape)
        # A dropped pick becomes zeros at index 0, so that every record still has T picks.
        return Picked(torch.where(inside, ids, 0), torch.where(mask, self.values, 0), self.axis)

    def _send_values(self, axis: int, places: Tensor, length: int) -> "Picked":
        """Do `sent_to` along any other axis, which `values` holds in full."""
        inside = (places >= 0) & (places < length)
        (kept,) = inside.nonzero(as_tuple=True)
        kept_values = self.values.index_select(axis + 1, kept)
        new_shape = list(self.values.shape)
        new_shape[axis + 1] = length
        values = kept_values.new_zeros(new_shape)
        values.index_add_(axis + 1, places[kept], kept_values)
        return self.holding(values)

    def as_grads(self, length: int) -> SampleGrads:
        """Return these gradients as `SampleGrads`, given the tensor's full `length` along `axis`."""
        rows = self.values.movedim(self.axis + 1, 1)  # [B, T, *other axes]
        row_shape = rows.shape[2:]
        flat_rows = rows.reshape(*self.ids.shape, row_shape.numel())
        grads = LookupGrads(self.ids, flat_rows, length, row_shape)
        if self.axis == 0:
            return grads
        return MovedGrads(grads, self.axis)
