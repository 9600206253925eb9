"""Gather an image's windows and add them back, in plain torch. The Triton kernels are checked against these functions.

An image is [N, C, *geometry.image], with N rows in the batch and C channels. `geometry.py` defines windows and taps.
"""

from collections.abc import Iterable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.grad_samplers.geometry import Geometry


def pad_image(image: Tensor, geometry: Geometry) -> Tensor:
    """Return `image` with its padding, as [N, C, *geometry.padded]. With no padding, that is `image` itself."""
    sides: list[int] = []
    for before, after in reversed(geometry.padding):  # F.pad starts from the last axis
        sides += [before, after]
    if not any(sides):
        return image
    return F.pad(image, sides)


def window_view(padded: Tensor, geometry: Geometry) -> Tensor:
    """Return the windows of a padded image as a view, [N, C, *geometry.output, *geometry.kernel]."""
    spans = padded
    for axis in range(geometry.ndim):
        spans = spans.unfold(2 + axis, geometry.span[axis], geometry.stride[axis])
    # Each span holds all the pixels from a window's first tap to its last. Skip those that lie between the taps.
    taps = [slice(None, None, dilation) for dilation in geometry.dilation]
    return crop(spans, taps)


def gather_windows(image: Tensor, geometry: Geometry) -> Tensor:
    """Return a new [N, C * taps, windows] tensor, in which each column holds one window of `image`."""
    rows, channels = image.shape[:2]
    columns = image.new_empty(rows, channels * geometry.taps, geometry.windows)
    windows = window_view(pad_image(image, geometry), geometry)
    window_axes = range(2, 2 + geometry.ndim)
    tap_axes = range(2 + geometry.ndim, windows.ndim)
    taps_first = windows.permute(0, 1, *tap_axes, *window_axes)
    columns.view(taps_first.shape).copy_(taps_first)
    return columns


def add_windows(columns: Tensor, geometry: Geometry) -> Tensor:
    """Return the image that results from adding each value of [N, C * taps, windows] `columns` to its pixel.

    A value's pixel is the one that `gather_windows` reads it from. Values that belong to the padding are dropped.
    """
    rows = len(columns)
    channels = columns.shape[1] // geometry.taps
    values = columns.reshape(rows, channels, geometry.taps, *geometry.output)
    sum_dtype = columns.dtype
    if columns.is_floating_point() and columns.element_size() < 4:
        sum_dtype = torch.float32  # overlapping windows add many values to one pixel, too many for half precision
    image = columns.new_zeros(rows, channels, *geometry.image, dtype=sum_dtype)
    taps = product(*[range(size) for size in geometry.kernel])
    for tap_number, tap in enumerate(taps):
        reaches = [geometry.reach(axis, tap[axis]) for axis in range(geometry.ndim)]
        windows, pixels = zip(*reaches, strict=True)
        if all(windows):  # otherwise, this tap falls in the padding in every window
            crop(image, pixels).add_(crop(values.select(2, tap_number), windows))
    return image.to(columns.dtype)


def crop(tensor: Tensor, ranges: Iterable[range | slice]) -> Tensor:
    """Return the view of `tensor` that keeps `ranges` of its last axes, one range for each, and all of its others."""
    last_axes = [slice(indices.start, indices.stop, indices.step) for indices in ranges]
    leading_axes = [slice(None)] * (tensor.ndim - len(last_axes))
    return tensor[tuple(leading_axes + last_axes)]


def as_slice(indices: range) -> slice:
    """Return the slice that selects `indices`. Indexing a tensor by it gives a view, where a range gives a copy."""
    return slice(indices.start, indices.stop, indices.step)
