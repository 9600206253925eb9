"""The `ghost` route: the norm of each record's gradient, without computing that gradient.

The *Gram matrix* of some vectors holds their inner products with each other. For one group of one record, take the
Gram matrix of the patches at all its positions, and that of the signal at the same positions. Multiply the two
elementwise. The sum of the result is the squared norm of that group's gradient. Both matrices are
[positions, positions], so this suits layers with many channels and few positions.

`shape.py` defines image, signal, row, position and patch. In shapes, n is the number of records in a chunk.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.groups import HAS_AVX512, convolve, has_onednn, weight_gradient
from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, chunk_elements
from dpgrad.grad_samplers.conv.unfold import Patches, plan_unfold, unfolded_grads
from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.geometry import Geometry
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import distrust_huge, drop_unweighted, per_row
from dpgrad.grad_samplers.windows import as_slice, crop

# The cost of one value in an elementwise operation, and of one call into torch, in multiply-adds of a matrix product.
_POINTWISE_COST = 25
_CALL_COST = 10_000

#: The sum unfolds its patches into buffers of this many times the usual budget.
SUM_BUDGET_FACTOR = 8


class PhaseTap(NamedTuple):
    """Where one tap of one axis falls inside the image."""

    #: The windows in which it does.
    windows: slice
    #: The pixel that it reads in each of them, as indices into its phase's `pixels`.
    pixels: slice


@dataclass(frozen=True)
class Phase:
    """The pixels of one axis that are a whole number of strides apart, and the taps that read them.

    From one window to the next, a tap moves by one stride, so all the pixels that it reads belong to one phase.
    """

    pixels: range
    taps: tuple[PhaseTap, ...]


@dataclass(frozen=True)
class GramPlan:
    """How to compute the patches' Gram matrix, and what that takes for one group of one record."""

    #: The phases of each spatial axis, for `_shifted_gram`. None means that the patches are unfolded instead.
    phases: tuple[tuple[Phase, ...], ...] | None
    #: The number of multiply-adds in matrix products.
    products: int
    #: The number of values that are copied or added elementwise.
    pointwise: int
    #: The number of calls into torch.
    calls: int
    #: The number of values in the largest temporary tensor.
    peak: int

    @property
    def cost(self) -> int:
        return self.products + _POINTWISE_COST * self.pointwise + _CALL_COST * self.calls


@lru_cache(maxsize=4096)
def plan_gram(shape: ConvShape) -> GramPlan:
    """Return the cheaper of two ways to compute the patches' Gram matrix.

    One is to unfold the patches and multiply them. The other, `_shifted_gram`, makes use of their overlap, and at
    stride 1 takes `taps` times fewer multiply-adds.
    """
    unfolded = _plan_unfolded_gram(shape)
    shifted = _plan_shifted_gram(shape)
    reads_only_padding = shifted.calls == 0
    if reads_only_padding or unfolded.cost <= shifted.cost:
        return unfolded
    return shifted


def _plan_unfolded_gram(shape: ConvShape) -> GramPlan:
    patch_values = shape.positions * shape.patch
    return GramPlan(None, products=shape.positions * patch_values, pointwise=patch_values, calls=4, peak=patch_values)


def _plan_shifted_gram(shape: ConvShape) -> GramPlan:
    """Count the work that `_shifted_gram` does."""
    geometry = shape.geometry
    phases = tuple(_phases(geometry, axis) for axis in range(geometry.ndim))
    products = pointwise = calls = peak = 0
    for phase_of_each_axis in product(*phases):
        pixels = shape.rows * prod(len(phase.pixels) for phase in phase_of_each_axis)
        # Each axis takes one pass to fill its sum with zeros, and one more for each tap.
        passes = sum(1 + len(phase.taps) for phase in phase_of_each_axis)
        products += pixels**2 * shape.channels
        pointwise += passes * pixels * max(pixels, shape.positions)
        if max(geometry.stride) > 1:  # the phase's pixels are not adjacent, so they are copied first
            pointwise += pixels * shape.channels
        calls += 2 + passes
        peak = max(peak, pixels**2)
    return GramPlan(phases, products, pointwise, calls, peak)


def _phases(geometry: Geometry, axis: int) -> tuple[Phase, ...]:
    """Return the phases of `axis` that some tap reads."""
    stride = geometry.stride[axis]
    taps_by_first_pixel = defaultdict(list)  # a phase is known by its first pixel, which is below the stride
    for tap in range(geometry.kernel[axis]):
        windows, pixels = geometry.reach(axis, tap)
        if not windows:
            continue
        start_in_phase, first_pixel = divmod(pixels.start, stride)
        pixels_in_phase = slice(start_in_phase, start_in_phase + len(pixels))
        taps_by_first_pixel[first_pixel].append(PhaseTap(as_slice(windows), pixels_in_phase))
    return tuple(
        Phase(pixels=range(first_pixel, geometry.image[axis], stride), taps=tuple(taps))
        for first_pixel, taps in taps_by_first_pixel.items()
    )


def records_per_gram(shape: ConvShape, budget: int) -> int:
    """Return how many records' Gram matrices, with their temporary tensors, fit in `budget` values: at least one."""
    values_per_group = plan_gram(shape).peak + 2 * shape.positions**2
    return max(1, budget // (shape.groups * values_per_group))


def sums_by_unfolding(shape: ConvShape, dtype: torch.dtype) -> bool:
    """Return whether a CPU should take the weighted sum as a matrix product, and not as torch's weight gradient.

    It should in two cases. Without oneDNN, which has no float64, torch would unfold the whole batch at once. And
    oneDNN is slow on a narrow output with many filters.
    """
    many_filters = 512 if HAS_AVX512 else 64
    onednn_is_slow = shape.geometry.output[-1] <= 4 and shape.filters >= many_filters
    return onednn_is_slow or not has_onednn(dtype)


class GhostGrads(FactoredGrads):
    """Gradients that are kept as the image and the signal.

    The norms come from Gram matrices. The weighted sum is one ordinary weight gradient, of records that have first
    been multiplied by their weights.
    """

    def __init__(self, factors: ConvFactors) -> None:
        self.factors = factors

    @property
    def record_count(self) -> int:
        return self.factors.records

    def estimate(self, filter_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """If `filter_scale` is given, measure the gradients with each filter multiplied by its entry in that."""
        factors, shape = self.factors, self.factors.shape
        device = factors.image.device
        squared = factors.new(factors.records)
        magnitude = factors.new(factors.records)
        phases = plan_gram(shape).phases
        chunk_size = records_per_gram(shape, chunk_elements(device))
        if not phases:
            # A Gram matrix needs all of a record's positions at once. With no limit on the budget, there is one slab.
            one_slab = plan_unfold(shape, split=False, budget=sys.maxsize)
            patches = Patches(factors, replace(one_slab, records=chunk_size))
        with full_precision(device):
            for records, image, signal in factors.chunks(chunk_size):
                if phases:
                    products = _shifted_gram(image, shape, phases)
                else:
                    patches.load(image)
                    products = _gram(patches.take(slice(None)), groups=1)  # `take` has separated the groups
                if filter_scale is not None:
                    signal = signal * filter_scale.view(-1, *[1] * (signal.ndim - 2))
                signal_gram = _gram(signal, shape.groups)
                for gram in (products, signal_gram):
                    distrust_huge(gram.diagonal(dim1=1, dim2=2))
                products.mul_(signal_gram)
                products = products.unflatten(0, (-1, shape.groups))  # [n, groups, positions, positions]
                squared[records] = products.sum((1, 2, 3))
                magnitude[records] = products.diagonal(dim1=2, dim2=3).sum((1, 2))
        return squared, magnitude

    def contract(self, weights: Tensor) -> Tensor:
        factors, shape = self.factors, self.factors.shape
        device = factors.image.device
        budget = SUM_BUDGET_FACTOR * chunk_elements(device)
        by_unfolding = device.type == "cpu" and sums_by_unfolding(shape, factors.dtype)
        if by_unfolding:
            patch_values = shape.groups * shape.patch * shape.positions
            chunk_size = budget // patch_values
        else:
            chunk_size = factors.records

        total = None
        with full_precision(device):
            for image, signal in self._weighted_chunks(weights, max(1, chunk_size)):
                if by_unfolding:
                    # A record's gradient sums over its rows. So if one record owns them all, that is the chunk's sum.
                    as_one_record = ConvFactors(image, signal, replace(shape, rows=len(image)))
                    chunk_sum = unfolded_grads(as_one_record, budget=budget)[0]
                else:
                    chunk_sum = weight_gradient(image, signal, shape.geometry, shape.groups)
                total = chunk_sum if total is None else total.add_(chunk_sum)
        if total is None:  # there are no records
            return factors.new(*shape.weight).zero_()
        return total

    def _weighted_chunks(self, weights: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the image and the signal of each chunk, such that each record's gradient is multiplied by its weight.

        Both are [n * rows, all its channels, *spatial].
        """
        factors, shape = self.factors, self.factors.shape
        for records, image, signal in factors.chunks(size):
            scale = weights[records].to(factors.dtype)
            image = drop_unweighted(image, scale)
            signal = drop_unweighted(signal, scale)
            # Scaling either factor scales the gradient, so scale the smaller.
            if shape.signal_size <= shape.image_size:
                signal = signal * per_row(scale, signal)
            else:
                image = image * per_row(scale, image)
            yield image.transpose(1, 2).flatten(0, 1), signal.transpose(1, 2).flatten(0, 1)

    def filter_sums_and_products(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of each filter's gradient, and its inner product with the same filter of `weight`.

        `weight` has the values of one gradient. Both results are [B, all filters]. Such a product is the signal times
        the image convolved with `weight`, summed over the positions.
        """
        factors, shape = self.factors, self.factors.shape
        device = factors.image.device
        weight = weight.reshape(shape.weight)
        ones = weight.new_ones(shape.groups, 1, *shape.geometry.kernel)
        sums, products = factors.new(2, factors.records, shape.groups, shape.filters)
        # Without oneDNN, torch unfolds a whole chunk at once.
        values_per_record = shape.factors_size + shape.groups * shape.patch * shape.positions
        chunk_size = max(1, SUM_BUDGET_FACTOR * chunk_elements(device) // values_per_record)
        with full_precision(device):
            for records, image, signal in factors.chunks(chunk_size):
                image = image.transpose(1, 2).flatten(0, 1)
                by_filter = (len(signal), shape.rows, shape.groups, -1, shape.geometry.windows)
                signal = signal.transpose(1, 2).reshape(by_filter)
                channel_sums = image.unflatten(1, (shape.groups, -1)).sum(2)
                patch_sums = convolve(channel_sums, ones, shape.geometry, shape.groups).reshape(by_filter)
                sums[records] = (patch_sums * signal).sum((1, 4))
                convolved = convolve(image, weight, shape.geometry, shape.groups).reshape(by_filter)
                products[records] = convolved.mul_(signal).sum((1, 4))
        return sums.flatten(1), products.flatten(1)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        with full_precision(self.factors.image.device):
            return unfolded_grads(self.factors.select(records))


def _gram(values: Tensor, groups: int) -> Tensor:
    """Return the [n * groups, P, P] Gram matrices of [n, groups * C, ...] `values`, whose last axes hold P places.

    Each entry is the inner product of one group's C channels at two places.
    """
    flat = values.reshape(len(values) * groups, values.shape[1] // groups, -1)
    return torch.bmm(flat.mT, flat)


def _shifted_gram(image: Tensor, shape: ConvShape, phases: tuple[tuple[Phase, ...], ...]) -> Tensor:
    """Return the patches' Gram matrices, [n * groups, positions, positions], without unfolding the patches.

    The inner product of two patches is a sum over the taps. Each term is the inner product, over the channels, of the
    two pixels that the tap reads. So the patches' Gram matrix is a sum of blocks of the pixels' Gram matrix, one block
    for each tap. A tap only pairs pixels of the same phase, so each phase can have a small Gram matrix of its own.

    `image` is [n, groups * channels, rows, *spatial]. While they are added up, the Gram matrices keep those last axes
    on both of their sides, as [n * groups, rows, *spatial, rows, *spatial].
    """
    geometry = shape.geometry
    matrices = len(image) * shape.groups
    position_axes = (shape.rows, *geometry.output)
    total = image.new_zeros(matrices, *position_axes, *position_axes)
    for phase_of_each_axis in product(*phases):
        pixels = crop(image, [phase.pixels for phase in phase_of_each_axis])
        side = list(pixels.shape[2:])  # the sizes on one side of `gram`
        gram = _gram(pixels, shape.groups).view(-1, *side, *side)
        # The sum over the taps can be taken one axis at a time, so a 3x3 kernel needs 3 + 3 additions and not 9. Each
        # round turns one axis from pixels into windows, and the last round adds its result straight to the total.
        for axis, phase in enumerate(phase_of_each_axis):
            side[1 + axis] = geometry.output[axis]
            is_last_axis = axis == geometry.ndim - 1
            summed = total if is_last_axis else gram.new_zeros(matrices, *side, *side)
            for tap in phase.taps:
                target = _diagonal_block(summed, tap.windows, axis, geometry.ndim)
                target.add_(_diagonal_block(gram, tap.pixels, axis, geometry.ndim))
            gram = summed
    return total.view(-1, shape.positions, shape.positions)


def _diagonal_block(gram: Tensor, indices: slice, axis: int, ndim: int) -> Tensor:
    """Return the view of `gram` that keeps `indices` of one of its `ndim` spatial axes, on both of its sides."""
    side = [slice(None)] * (1 + ndim)  # the rows, then the spatial axes
    side[1 + axis] = indices
    return gram[(slice(None), *side, *side)]
