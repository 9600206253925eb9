"""The `unfold` route for a batch whose patches all fit in one buffer.

A small layer's time goes on calls into torch, and not on arithmetic. So this makes as few calls as it can: one batched
matrix product, after a padding and a copy if the layer needs them.

`shape.py` defines image, signal, row and patch. Here each record has one row.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvShape, chunk_elements
from dpgrad.grad_samplers.conv.unfold import plan_unfold, window_index
from dpgrad.grad_samplers.geometry import Geometry

# Beyond this many values in a gradient, the arithmetic outweighs the calls, and `unfold.py` lays that out better.
_LARGEST_WEIGHT = 1 << 14


class SmallLayer:
    """One layer on one device, with everything that does not depend on the batch worked out beforehand."""

    def __init__(self, shape: ConvShape, device: torch.device, budget: int) -> None:
        plan = plan_unfold(shape, False, budget)
        geometry = shape.geometry
        fits = shape.rows == 1 and shape.weight_size <= _LARGEST_WEIGHT and plan.slab == geometry.output[0]
        #: The most records for which `grads` may be used.
        self.most_records = plan.records if fits else 0
        self._groups = shape.groups
        self._filters = shape.filters
        self._patch = shape.patch
        self._windows = geometry.windows
        self._weight = shape.weight
        self._unfold: Callable[[Tensor], Tensor] | None = None
        if fits and plan.copies_image:
            self._unfold = _by_index(geometry, device) if plan.indexed else _by_strided_view(geometry)

    def grads(self, image: Tensor, signal: Tensor) -> Tensor:
        """Return the [B, *weight shape] gradients. Both factors have the dtype of the result."""
        records = image.shape[0]
        matrices = records * self._groups
        if self._unfold is not None:
            image = self._unfold(image)
        patches = image.reshape(matrices, self._patch, self._windows)
        signal = signal.reshape(matrices, self._filters, self._windows)
        out = image.new_empty(matrices, self._filters, self._patch)
        torch.bmm(signal, patches.mT, out=out)  # Autocast leaves a call with `out` alone.
        return out.view(records, *self._weight)


def small_layer(shape: ConvShape, device: torch.device) -> SmallLayer:
    """Return the `SmallLayer` for `shape` on `device`, which batches of all sizes share."""
    return _cached_layer(shape, device, chunk_elements(device))


_cached_layer = lru_cache(maxsize=256)(SmallLayer)


def _by_index(geometry: Geometry, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from [B, C, *spatial] images to their [B * C, taps * windows] patches."""
    index = window_index(geometry, 1, device)
    pixels = geometry.pixels

    def unfold(image: Tensor) -> Tensor:
        # Every tap that falls in the padding reads the zero that is put first.
        source = torch.constant_pad_nd(image.reshape(-1, pixels), (1, 0))
        return source.gather(1, index.expand(source.shape[0], -1))

    return unfold


def _by_strided_view(geometry: Geometry) -> Callable[[Tensor], Tensor]:
    """Return a function from [B, C, *spatial] images to a [B * C, *kernel, *output] view of their patches."""
    sides = [side for pair in reversed(geometry.padding) for side in pair]  # torch starts from the last axis
    is_padded = any(sides)
    pixel_strides = [prod(geometry.padded[axis + 1 :]) for axis in range(geometry.ndim)]
    tap_strides = [stride * dilation for stride, dilation in zip(pixel_strides, geometry.dilation, strict=True)]
    window_strides = [stride * step for stride, step in zip(pixel_strides, geometry.stride, strict=True)]
    sizes = (*geometry.kernel, *geometry.output)
    strides = (prod(geometry.padded), *tap_strides, *window_strides)

    def unfold(image: Tensor) -> Tensor:
        if is_padded:
            image = torch.constant_pad_nd(image, sides)
        records, channels = image.shape[:2]
        return image.contiguous().as_strided((records * channels, *sizes), strides)

    return unfold
