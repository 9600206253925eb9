"""Ghost norms: a record's squared norm is the inner product of its patches' and its signal's Gram matrices."""

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import prod

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.groups import HAS_AVX512, has_onednn, weight_gradient
from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, chunk_elements
from dpgrad.grad_samplers.conv.unfold import Patches, plan_unfold, unfolded_grads
from dpgrad.grad_samplers.geometry import Geometry
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import FactoredGrads, drop_unweighted, per_row
from dpgrad.grad_samplers.windows import as_slice, crop

# What one element of a pointwise pass and one call into torch cost, in multiply-adds of a matrix product.
_POINTWISE = 25
_CALL = 10_000


@dataclass(frozen=True)
class Phase:
    """The pixels of one axis that are a whole number of strides apart, and the taps that read them."""

    pixels: range
    taps: tuple[tuple[slice, slice], ...]  # each tap's windows, and its run within `pixels`


@dataclass(frozen=True)
class GramPlan:
    """How to get the patches' Gram matrix, and what that takes for one group of one record."""

    phases: tuple[tuple[Phase, ...], ...] | None  # for each axis; None unfolds the patches instead
    products: int  # multiply-adds
    pointwise: int  # elements
    calls: int
    peak: int  # elements

    @property
    def cost(self) -> int:
        return self.products + _POINTWISE * self.pointwise + _CALL * self.calls


@lru_cache(maxsize=4096)
def plan_gram(shape: ConvShape) -> GramPlan:
    """Return the cheaper of two ways to the patches' Gram matrix.

    Patches overlap, so it is also a sum of shifted blocks of the pixels' Gram matrix, which takes a factor
    of `taps` less arithmetic at stride 1. Under a stride, a tap pairs only pixels of one phase.
    """
    geometry, positions = shape.geometry, shape.positions
    unfolded = GramPlan(None, positions**2 * shape.patch, positions * shape.patch, 4, positions * shape.patch)
    phases = tuple(_phases(geometry, axis) for axis in range(geometry.ndim))
    products = pointwise = calls = peak = 0
    for combination in product(*phases):
        pixels = shape.rows * prod(len(phase.pixels) for phase in combination)
        passes = sum(len(phase.taps) + 1 for phase in combination)
        products += pixels**2 * shape.channels
        pointwise += passes * pixels * max(pixels, positions) + (max(geometry.stride) > 1) * pixels * shape.channels
        calls += 2 + passes
        peak = max(peak, pixels**2)
    shifted = GramPlan(phases, products, pointwise, calls, peak)
    return shifted if calls and shifted.cost < unfolded.cost else unfolded


def _phases(geometry: Geometry, axis: int) -> tuple[Phase, ...]:
    stride = geometry.stride[axis]
    taps = defaultdict(list)
    for tap in range(geometry.kernel[axis]):
        windows, pixels = geometry.reach(axis, tap)
        if windows:
            first, phase = divmod(pixels.start, stride)
            taps[phase].append((as_slice(windows), slice(first, first + len(windows))))
    return tuple(Phase(range(phase, geometry.image[axis], stride), tuple(found)) for phase, found in taps.items())


def records_per_gram(shape: ConvShape, budget: int) -> int:
    return max(1, budget // (shape.groups * (plan_gram(shape).peak + 2 * shape.positions**2)))


def sums_by_unfolding(shape: ConvShape, dtype: torch.dtype) -> bool:
    """Whether the CPU should take the sum as one matrix product in place of torch's weight gradient.

    Without oneDNN, which has no float64, torch unfolds the whole batch. And oneDNN is slow on narrow maps.
    """
    narrow = shape.geometry.output[-1] <= 4 and shape.filters >= (512 if HAS_AVX512 else 64)
    return narrow or not has_onednn(dtype)


class GhostGrads(FactoredGrads):
    """Keeps the image and the signal. The sum is one ordinary weight gradient, taken with rescaled records."""

    def __init__(self, factors: ConvFactors) -> None:
        self.factors = factors

    def estimate(self) -> tuple[Tensor, Tensor]:
        factors, shape = self.factors, self.factors.shape
        squared, magnitude = factors.new(factors.records), factors.new(factors.records)
        device, phases = factors.image.device, plan_gram(shape).phases
        size = records_per_gram(shape, chunk_elements(device))
        if not phases:
            patches = Patches(factors, replace(plan_unfold(shape, False, sys.maxsize), records=size))
        with full_precision(device):
            for records, image, signal in factors.chunks(size):
                if phases:
                    terms = _shifted_gram(image, shape, phases)
                else:
                    patches.load(image)
                    terms = _gram(patches.take(slice(None)), 1)
                terms = terms.mul_(_gram(signal, shape.groups)).unflatten(0, (-1, shape.groups))
                squared[records] = terms.sum((1, 2, 3))
                magnitude[records] = terms.diagonal(dim1=2, dim2=3).sum((1, 2))
        return squared, magnitude

    def contract(self, weights: Tensor) -> Tensor:
        factors, shape = self.factors, self.factors.shape
        device = factors.image.device
        unfolds = device.type == "cpu" and sums_by_unfolding(shape, factors.dtype)
        budget = 8 * chunk_elements(device)
        size = budget // (shape.groups * shape.patch * shape.positions) if unfolds else factors.records
        total = None
        with full_precision(device):
            for records, *pair in factors.chunks(max(1, size)):
                scale = weights[records].to(factors.dtype)
                pair = [drop_unweighted(each, scale) for each in pair]
                smaller = int(shape.signal_size <= shape.image_size)
                pair[smaller] = pair[smaller] * per_row(scale, pair[smaller])
                image, signal = (each.transpose(1, 2).flatten(0, 1) for each in pair)
                if unfolds:
                    as_one_record = ConvFactors(image, signal, replace(shape, rows=len(image)))
                    part = unfolded_grads(as_one_record, budget=budget)[0]
                else:
                    part = weight_gradient(image, signal, shape.geometry, shape.groups)
                total = part if total is None else total.add_(part)
        return factors.new(*shape.weight).zero_() if total is None else total

    def materialize(self, records: slice = slice(None)) -> Tensor:
        with full_precision(self.factors.image.device):
            return unfolded_grads(self.factors.select(records))


def _gram(values: Tensor, groups: int) -> Tensor:
    """Return [n * groups, positions, positions] for [n, groups * channels, *positions] `values`."""
    flat = values.reshape(len(values) * groups, values.shape[1] // groups, -1)
    return torch.bmm(flat.mT, flat)


def _shifted_gram(image: Tensor, shape: ConvShape, phases: tuple[tuple[Phase, ...], ...]) -> Tensor:
    """Return the patches' Gram matrix without unfolding them."""
    geometry = shape.geometry
    side = (shape.rows, *geometry.output)
    total = image.new_zeros(len(image) * shape.groups, *side, *side)
    for combination in product(*phases):
        pixels = crop(image, [phase.pixels for phase in combination])
        gram = _gram(pixels, shape.groups).view(-1, *pixels.shape[2:], *pixels.shape[2:])
        # The sum over taps separates, so a 3x3 kernel takes 3 + 3 passes.
        for axis, phase in enumerate(combination):
            sizes = (*side[: axis + 2], *pixels.shape[axis + 4 :])
            summed = total if axis == geometry.ndim - 1 else gram.new_zeros(len(gram), *sizes, *sizes)
            for windows, run in phase.taps:
                summed[_block(windows, axis, geometry.ndim)].add_(gram[_block(run, axis, geometry.ndim)])
            gram = summed
    return total.view(-1, shape.positions, shape.positions)


def _block(run: slice, axis: int, ndim: int) -> tuple[slice, ...]:
    """Index `run` along `axis` on both sides of a [n, rows, *spatial, rows, *spatial] Gram matrix."""
    return (*[slice(None)] * (2 + axis), run, *[slice(None)] * ndim, run)
