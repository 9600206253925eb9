"""Per-record gradients as signal x patches, with the patches unfolded a cache-sized piece at a time."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, chunk_elements
from dpgrad.grad_samplers.geometry import Geometry
from dpgrad.grad_samplers.windows import as_slice, crop, gather_windows, window_view

# A strided copy pays for every run of adjacent values. Below this run length, an index lookup is faster.
_SHORT_RUN = 15
_MAX_INDEX = 1 << 15


@dataclass(frozen=True)
class UnfoldPlan:
    """How a layer is cut up. A slab is a run of positions along the first spatial axis."""

    geometry: Geometry  # of the windows that are taken from the image
    shifts: int  # taps of the first axis that are taken from the signal instead
    records: int  # per piece
    slab: int
    indexed: bool

    @cached_property
    def copies_image(self) -> bool:
        return self.geometry.taps > 1 or self.geometry.output != self.geometry.image or any(self.geometry.before)


def can_split(geometry: Geometry) -> bool:
    return geometry.kernel[0] > 1 and geometry.stride[0] == 1


@lru_cache(maxsize=4096)
def plan_unfold(shape: ConvShape, split: bool, budget: int) -> UnfoldPlan:
    """Return a plan whose buffers hold about `budget` values, or one slice of one record if that is more."""
    geometry, shifts = shape.geometry, 1
    if split and can_split(geometry):
        shifts = geometry.kernel[0]
        geometry = replace(
            geometry,
            kernel=(1, *geometry.kernel[1:]),
            before=(0, *geometry.before[1:]),
            after=(0, *geometry.after[1:]),
        )
    buffered = shape.groups * (shape.channels * geometry.taps + shape.filters * shifts) * shape.rows * geometry.windows
    slabs = min(geometry.output[0], max(1, buffered // budget))
    run = geometry.output[-1] // geometry.stride[-1]
    entries = geometry.taps * geometry.windows * shape.rows
    indexed = slabs == 1 and geometry.taps > 1 and run < _SHORT_RUN and entries <= _MAX_INDEX
    return UnfoldPlan(geometry, shifts, max(1, budget // buffered), -(-geometry.output[0] // slabs), indexed)


class Patches:
    """Unfolds runs of records into one reused buffer, as [records * groups, channels * taps, positions]."""

    def __init__(self, factors: ConvFactors, plan: UnfoldPlan) -> None:
        self.shape, self.plan = factors.shape, plan
        shape, geometry = factors.shape, plan.geometry
        lead = (min(plan.records, factors.records), shape.groups * shape.channels, shape.rows)
        if not plan.copies_image:
            return
        if plan.indexed:
            # Column 0 stays zero, and stands for all the padding.
            self.source = factors.new(*lead[:2], 1 + shape.rows * geometry.pixels).zero_()
            self.inside = self.source[..., 1:].view(*lead, *geometry.image)
            self.index = _window_index(geometry, shape.rows, factors.image.device)
        else:
            ends = [before + n for before, n in zip(geometry.before, geometry.image, strict=True)]
            self.source = factors.new(*lead, *map(max, ends, geometry.padded)).zero_()
            self.inside = crop(self.source, map(slice, geometry.before, ends))
            padded = crop(self.source, map(slice, geometry.padded))
            windows = window_view(padded.flatten(0, 1), geometry).unflatten(0, lead[:2])
            ndim = geometry.ndim
            self.windows = windows.permute(0, 1, *range(3 + ndim, 3 + 2 * ndim), *range(2, 3 + ndim))
        per_slice = geometry.windows // geometry.output[0]
        self.buffer = factors.new(lead[0] * lead[1] * geometry.taps * shape.rows * plan.slab * per_slice)

    def load(self, image: Tensor) -> None:
        """Take the next [records, groups * channels, rows, *image] run."""
        self.image = image
        if self.plan.copies_image:
            self.inside[: len(image)].copy_(image)

    def take(self, slab: slice) -> Tensor:
        records, shape, geometry = len(self.image), self.shape, self.plan.geometry
        if not self.plan.copies_image:
            patches = self.image[:, :, :, slab]
        elif self.plan.indexed:
            index = self.index.expand(records, self.source.shape[1], -1)
            patches = torch.gather(self.source[:records], 2, index, out=self.buffer[: index.numel()].view(index.shape))
        else:
            windows = self.windows[(slice(records), *[slice(None)] * (2 + geometry.ndim), slab)]
            patches = self.buffer[: windows.numel()].view(windows.shape).copy_(windows)
        return patches.reshape(records * shape.groups, shape.channels * geometry.taps, -1)


def unfolded_grads(factors: ConvFactors, split: bool = False, budget: int | None = None) -> Tensor:
    """Return the [B, *weight] gradients.

    With `split`, the first axis's taps shift the signal and only the others unfold the image. For a 3x3x3
    kernel that copies 3 signals and 9 images in place of 27 images, and makes the product squarer.
    """
    shape = factors.shape
    plan = plan_unfold(shape, split, budget or chunk_elements(factors.image.device))
    height, width = shape.filters * plan.shifts, shape.patch // plan.shifts
    # BLAS is faster with the longer side last.
    flip = height > width and shape.groups == 1
    grads = factors.new(factors.records, shape.groups, *((width, height) if flip else (height, width)))
    patches = Patches(factors, plan)
    length = plan.geometry.output[0]
    for records, image, signal in factors.chunks(plan.records):
        patches.load(image)
        out = grads[records].flatten(0, 1)
        for start in range(0, length, plan.slab):
            slab = slice(start, min(length, start + plan.slab))
            left = _shift_signal(signal, shape.geometry, slab) if plan.shifts > 1 else signal[:, :, :, slab]
            left, right = left.reshape(len(out), height, -1), patches.take(slab)
            if flip:
                left, right = right, left
            out.baddbmm_(left, right.mT, beta=int(start > 0))
    grads = grads.mT if flip else grads
    lead, kernel = (factors.records, shape.weight[0]), shape.geometry.kernel
    if plan.shifts > 1:
        return grads.view(*lead, plan.shifts, shape.channels, *kernel[1:]).transpose(2, 3)
    return grads.view(*lead, shape.channels, *kernel)


def _shift_signal(signal: Tensor, geometry: Geometry, slab: slice) -> Tensor:
    """Return [records, filters, taps, rows, slab, ...]: what each tap of the first axis pairs with the image's slab."""
    length = slab.stop - slab.start
    shifted = signal.new_empty(*signal.shape[:2], geometry.kernel[0], signal.shape[2], length, *signal.shape[4:])
    for tap, target in enumerate(shifted.unbind(2)):
        windows, pixels = geometry.reach(0, tap)
        inside = slice(max(0, slab.start - pixels.start), max(0, slab.stop - pixels.start))
        source = windows[inside]
        first = pixels[inside].start - slab.start if source else 0
        if first:
            target[:, :, :, :first].zero_()
        target[:, :, :, first : first + len(source)].copy_(signal[:, :, :, as_slice(source)])
        if first + len(source) < length:
            target[:, :, :, first + len(source) :].zero_()
    return shifted


@lru_cache(maxsize=64)
def _window_index(geometry: Geometry, rows: int, device: torch.device) -> Tensor:
    """Return the [taps * rows * windows] numbers, from 1, of the pixels that the windows read, and 0 for padding."""
    numbers = torch.arange(1, rows * geometry.pixels + 1, device=device).view(rows, 1, *geometry.image)
    return gather_windows(numbers, geometry).transpose(0, 1).flatten()
