"""The `unfold` and `split` routes: a record's gradient is the matrix product of its signal and its patches.

To *unfold* an image is to copy each window's patch into a column of a matrix, which is about `taps` times as large as
the image. So the work is cut up to fit the cache: into *chunks* of a few records, and where one record is too large,
into *slabs*. A slab is a range of windows along the first spatial axis.

The `split` route unfolds only the other spatial axes. For the taps of the first axis, it makes shifted copies of the
signal instead. A 3x3x3 kernel then copies 3 signals and 9 images in place of 27 images, and the matrices that it
multiplies are closer to square.

`shape.py` defines image, signal, row, position and patch. In shapes, n is the number of records in a chunk.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, chunk_elements
from dpgrad.grad_samplers.geometry import Geometry, ceil_div
from dpgrad.grad_samplers.windows import as_slice, crop, gather_windows, window_view

# Copying from a strided view has a fixed cost for each run of adjacent values. If the runs are shorter than this,
# gathering the values through an index is faster.
_SHORT_RUN = 15
# The most entries that such an index may have.
_MAX_INDEX = 1 << 15


@dataclass(frozen=True)
class UnfoldPlan:
    """How the work for one layer is cut up."""

    #: The windows that are unfolded from the image. In a split plan, they have one tap along the first axis.
    geometry: Geometry
    #: The number of shifted copies of the signal: in a split plan, the taps of the first axis, and otherwise 1.
    shifts: int
    #: The number of records in a chunk.
    records: int
    #: The length of a slab.
    slab: int
    #: Whether the patches are gathered through an index, and not copied from a strided view.
    indexed: bool

    @cached_property
    def copies_image(self) -> bool:
        """Whether unfolding is needed at all. It is not if each window is just the pixel in the same place."""
        geometry = self.geometry
        return geometry.taps > 1 or geometry.output != geometry.image or any(geometry.before)

    def gradient_matrix(self, shape: ConvShape) -> tuple[int, int]:
        """Return the height and the width of the matrix that holds the gradient of one group for one record.

        It is [filters, patch], except that a split plan moves the taps of the first axis from the width to the height.
        """
        return shape.filters * self.shifts, shape.patch // self.shifts


def can_split(geometry: Geometry) -> bool:
    """Return whether the `split` route applies. Where it does not, it does the same as `unfold`."""
    return geometry.kernel[0] > 1 and geometry.stride[0] == 1


@lru_cache(maxsize=4096)
def plan_unfold(shape: ConvShape, split: bool, budget: int) -> UnfoldPlan:
    """Return a plan whose buffers hold about `budget` values, or one record's slab of length 1 if that is more."""
    geometry = shape.geometry
    shifts = 1
    if split and can_split(geometry):
        shifts = geometry.kernel[0]
        geometry = replace(
            geometry,
            kernel=(1, *geometry.kernel[1:]),
            before=(0, *geometry.before[1:]),
            after=(0, *geometry.after[1:]),
        )

    values_per_position = shape.groups * (shape.channels * geometry.taps + shape.filters * shifts)
    positions = shape.rows * geometry.windows
    values_per_record = values_per_position * positions
    records = max(1, budget // values_per_record)
    slabs = min(geometry.output[0], max(1, values_per_record // budget))
    slab = ceil_div(geometry.output[0], slabs)

    has_short_runs = geometry.output[-1] // geometry.stride[-1] < _SHORT_RUN
    has_small_index = geometry.taps * positions <= _MAX_INDEX
    indexed = slabs == 1 and geometry.taps > 1 and has_short_runs and has_small_index
    return UnfoldPlan(geometry, shifts, records, slab, indexed)


class Patches:
    """Unfolds one chunk of records after another, reusing its buffers. Call `load` on a chunk, then `take` its slabs.

    Unless the plan needs no copy, `load` writes the image to `inside`. That is the part of the tensor `source` that is
    not padding, and the rest of `source` stays zero. `take` then copies patches from `source` to `buffer`.
    """

    def __init__(self, factors: ConvFactors, plan: UnfoldPlan) -> None:
        self.shape = factors.shape
        self.plan = plan
        if not plan.copies_image:
            return
        shape, geometry = factors.shape, plan.geometry
        records = min(plan.records, factors.records)
        channels = shape.groups * shape.channels
        if plan.indexed:
            self._prepare_index(factors, records, channels)
        else:
            self._prepare_strided_view(factors, records, channels)
        windows_per_slab = plan.slab * (geometry.windows // geometry.output[0])
        self.buffer = factors.new(records * channels * geometry.taps * shape.rows * windows_per_slab)

    def _prepare_index(self, factors: ConvFactors, records: int, channels: int) -> None:
        """Make `source` [n, channels, 1 + rows * pixels], and `index` to gather patches along its last axis."""
        rows, geometry = self.shape.rows, self.plan.geometry
        # Entry 0 of the last axis stays zero, and every tap that falls in the padding reads it.
        self.source = factors.new(records, channels, 1 + rows * geometry.pixels).zero_()
        self.inside = self.source[..., 1:].view(records, channels, rows, *geometry.image)
        self.index = window_index(geometry, rows, factors.image.device)

    def _prepare_strided_view(self, factors: ConvFactors, records: int, channels: int) -> None:
        """Make `source` a padded image, and `windows` its view as [n, channels, *kernel, rows, *output]."""
        rows, geometry = self.shape.rows, self.plan.geometry
        image_ranges = [
            range(before, before + size) for before, size in zip(geometry.before, geometry.image, strict=True)
        ]
        # Where the padding after the image is negative, the image ends beyond the padded size, and must still fit.
        source_size = [max(pixels.stop, size) for pixels, size in zip(image_ranges, geometry.padded, strict=True)]
        self.source = factors.new(records, channels, rows, *source_size).zero_()
        self.inside = crop(self.source, image_ranges)

        padded = crop(self.source, [slice(size) for size in geometry.padded])
        # `window_view` takes two axes before the spatial ones, so the first two of three are merged for that call.
        windows = window_view(padded.flatten(0, 1), geometry).unflatten(0, (records, channels))
        position_axes = range(2, 3 + geometry.ndim)  # the rows, and the windows along each spatial axis
        tap_axes = range(3 + geometry.ndim, windows.ndim)
        self.windows = windows.permute(0, 1, *tap_axes, *position_axes)

    def load(self, image: Tensor) -> None:
        """Start on the next chunk, whose `image` is [n, groups * channels, rows, *spatial]."""
        self.image = image
        if self.plan.copies_image:
            self.inside[: len(image)].copy_(image)

    def take(self, slab: slice) -> Tensor:
        """Return the patches of `slab` as [n * groups, channels * taps, positions]. The next call overwrites them."""
        shape, geometry = self.shape, self.plan.geometry
        records = len(self.image)
        if not self.plan.copies_image:
            patches = self.image[:, :, :, slab]
        elif self.plan.indexed:  # such a plan has only one slab
            index = self.index.expand(records, self.source.shape[1], -1)
            patches = self.buffer[: index.numel()].view(index.shape)
            torch.gather(self.source[:records], 2, index, out=patches)
        else:
            channels_taps_and_rows = [slice(None)] * (2 + geometry.ndim)
            windows = self.windows[(slice(records), *channels_taps_and_rows, slab)]
            patches = self.buffer[: windows.numel()].view(windows.shape)
            patches.copy_(windows)
        return patches.reshape(records * shape.groups, shape.channels * geometry.taps, -1)


def unfolded_grads(factors: ConvFactors, split: bool = False, budget: int | None = None) -> Tensor:
    """Return the gradients of the B records as [B, *weight shape], by the `unfold` route or else the `split` route.

    The buffers hold about `budget` values. The default suits the factors' device.
    """
    shape = factors.shape
    plan = plan_unfold(shape, split, budget or chunk_elements(factors.image.device))
    matrices = _gradient_matrices(factors, plan)
    filters, channels, *kernel = shape.weight
    if plan.shifts == 1:
        return matrices.view(factors.records, filters, channels, *kernel)
    # The taps of the first axis came with the signal, so they lie before the channels. In the weight, they come after.
    return matrices.view(factors.records, filters, kernel[0], channels, *kernel[1:]).transpose(2, 3)


def _gradient_matrices(factors: ConvFactors, plan: UnfoldPlan) -> Tensor:
    """Return the gradients as [B, groups, height, width], in the sizes of `plan.gradient_matrix`."""
    shape = factors.shape
    height, width = plan.gradient_matrix(shape)
    # BLAS is faster if the result's longer side is its last, so a tall matrix is computed as its transpose. With
    # several groups, that could not be viewed in the weight's shape.
    as_transpose = height > width and shape.groups == 1
    matrix_shape = (width, height) if as_transpose else (height, width)
    matrices = factors.new(factors.records, shape.groups, *matrix_shape)

    patches = Patches(factors, plan)
    length = plan.geometry.output[0]
    for records, image, signal in factors.chunks(plan.records):
        patches.load(image)
        out = matrices[records].flatten(0, 1)
        for start in range(0, length, plan.slab):
            slab = slice(start, min(length, start + plan.slab))
            slab_signal = _shift_signal(signal, shape.geometry, slab) if plan.shifts > 1 else signal[:, :, :, slab]
            slab_signal = slab_signal.reshape(len(out), height, -1)
            slab_patches = patches.take(slab)
            beta = 0 if start == 0 else 1  # the first slab overwrites `out`, and the others add to it
            if as_transpose:
                out.baddbmm_(slab_patches, slab_signal.mT, beta=beta)
            else:
                out.baddbmm_(slab_signal, slab_patches.mT, beta=beta)
    return matrices.mT if as_transpose else matrices


def _shift_signal(signal: Tensor, geometry: Geometry, slab: slice) -> Tensor:
    """Return one shifted copy of [n, groups * filters, rows, *output] `signal` for each tap of the first axis.

    The result is [n, groups * filters, those taps, rows, slab length, *output[1:]]. In a split plan, `slab` is a range
    of the image's pixels along the first axis. At each of those pixels, a tap's copy holds the signal of the window in
    which that tap reads that pixel, or zero if there is no such window.
    """
    records, filters, rows, _, *other_sizes = signal.shape
    length = slab.stop - slab.start
    shifted = signal.new_empty(records, filters, geometry.kernel[0], rows, length, *other_sizes)
    for tap, target in enumerate(shifted.unbind(2)):
        windows, pixels = geometry.reach(0, tap)
        # Keep the part of both ranges whose pixels are in the slab. The stride is 1, so the pixels are adjacent.
        in_slab = slice(max(0, slab.start - pixels.start), max(0, slab.stop - pixels.start))
        windows, pixels = windows[in_slab], pixels[in_slab]
        start = pixels.start - slab.start if pixels else 0
        stop = start + len(pixels)
        if start > 0:
            target[:, :, :, :start].zero_()
        target[:, :, :, start:stop].copy_(signal[:, :, :, as_slice(windows)])
        if stop < length:
            target[:, :, :, stop:].zero_()
    return shifted


@lru_cache(maxsize=64)
def window_index(geometry: Geometry, rows: int, device: torch.device) -> Tensor:
    """Return, as a flat [taps * rows * windows] index, which pixel each tap reads in each window of each row.

    The pixels of all rows are numbered from 1, and 0 means padding. The index is an image of those numbers, unfolded.
    """
    pixel_numbers = torch.arange(1, rows * geometry.pixels + 1, device=device).view(rows, 1, *geometry.image)
    return gather_windows(pixel_numbers, geometry).transpose(0, 1).flatten()
