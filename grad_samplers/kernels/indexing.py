"""The index arithmetic that the kernels share. They treat every image as 3D, by adding leading axes of size 1.

Arguments in capitals are compiled into a kernel, and the others arrive at run time. Those that depend on the batch size
are marked `do_not_specialize`, so that Poisson batches of all sizes share one compiled binary. The shared ones are:

- `size` and `output`: the number of pixels, and the number of windows, along the depth, height and width.
- `windows`: the number of windows in one row. A *row* is one index of the batch axis.
- `KERNEL`, `STRIDE`, `DILATION` and `BEFORE`: those fields of the `Geometry`, also along the three axes.
- `INDEX`: the integer type of offsets within a row.
- `SUM`: the floating type in which values are added up.

In local names, `win` stands for window, and the endings `_d`, `_h` and `_w` for the depth, the height and the width.
"""

# Triton gives a meaning of its own to a kernel's annotations, so kernels cannot have the usual ones.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
# ruff: noqa: ANN001, ANN201

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.grad_samplers.geometry import Geometry, Sizes

#: Whether Triton runs kernels in its interpreter, as TRITON_INTERPRET=1 asks, and does not compile them.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

#: Offsets within a row are 32-bit if the row spans fewer elements than this. That leaves room for a tile to reach past
#: the row's end. The offsets of the rows themselves are always 64-bit.
NARROW_LIMIT = 1 << 30


def as_3d(values: Sequence[int], fill: int) -> Sizes:
    """Return `values` with `fill` put before them, as often as it takes to make three."""
    leading = [fill] * (3 - len(values))
    return (*leading, *values)


def strides_3d(tensor: Tensor) -> Sizes:
    """Return the strides of `tensor` as if it were [row, channel, depth, height, width]."""
    row_stride, channel_stride, *spatial_strides = tensor.stride()
    return (row_stride, channel_stride, *as_3d(spatial_strides, fill=0))


def is_flat(tensor: Tensor) -> bool:
    """Return whether the stride of the last axis steps through all spatial positions of [N, C, *spatial] `tensor`."""
    sizes, strides = tensor.shape, tensor.stride()
    return all(strides[axis - 1] == strides[axis] * sizes[axis] for axis in range(3, tensor.ndim))


def _row_extent(tensor: Tensor) -> int:
    """Return a bound on any index or memory offset within one row of `tensor`."""
    sizes, strides = tensor.shape[1:], tensor.stride()[1:]
    memory_extent = sum(size * stride for size, stride in zip(sizes, strides, strict=True))
    return max(sizes.numel(), memory_extent)


def window_arguments(geometry: Geometry, *tensors: Tensor) -> dict[str, Any]:
    """Return the arguments that describe `geometry` to a kernel that reads or writes the rows of `tensors`."""
    row_extents = [_row_extent(tensor) for tensor in tensors]
    largest_index = max(*row_extents, *geometry.padded)
    return {
        "size": as_3d(geometry.image, fill=1),
        "output": as_3d(geometry.output, fill=1),
        "windows": geometry.windows,
        "KERNEL": as_3d(geometry.kernel, fill=1),
        "STRIDE": as_3d(geometry.stride, fill=1),
        "DILATION": as_3d(geometry.dilation, fill=1),
        "BEFORE": as_3d(geometry.before, fill=0),
        "INDEX": tl.int32 if largest_index < NARROW_LIMIT else tl.int64,
    }


def accumulator(*tensors: Tensor) -> Any:
    """Return the Triton type in which to add up values of `tensors`: float64 if any has it, and otherwise float32."""
    return tl.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else tl.float32


def launch(kernel: Any, programs: int, *tensors: Tensor, **arguments: Any) -> None:
    """Run `programs` instances of `kernel` on the tensors' device, which need not be the current one."""
    if programs:
        with torch.cuda.device_of(tensors[0]):
            kernel[(programs,)](*tensors, **arguments)


@triton.jit
def unravel(index, sizes):
    """Return the depth, height and width coordinates of a flat `index` into three axes of `sizes`."""
    return index // sizes[2] // sizes[1], index // sizes[2] % sizes[1], index % sizes[2]


@triton.jit
def load_taps(image, strides, size, output, channel, tap, window, mask, KERNEL, STRIDE, DILATION, BEFORE):
    """Load the value that each `tap` of each `window` reads in each `channel`, from the row at the pointer `image`.

    The three indices and `mask` broadcast to one tile. It holds zeros in the padding, and where `mask` is false.
    """
    tap_d, tap_h, tap_w = unravel(tap, KERNEL)
    win_d, win_h, win_w = unravel(window, output)
    # Turn both into distances in pixels. Along each axis, their sum is the pixel that the tap reads.
    tap_d, tap_h, tap_w = (
        tap_d * DILATION[0] - BEFORE[0],
        tap_h * DILATION[1] - BEFORE[1],
        tap_w * DILATION[2] - BEFORE[2],
    )
    win_d, win_h, win_w = win_d * STRIDE[0], win_h * STRIDE[1], win_w * STRIDE[2]
    # An address is a tap's offset plus a window's. Only the addition of those two has to be done for the whole tile.
    tap_offset = channel * strides[1] + tap_d * strides[2] + tap_h * strides[3] + tap_w * strides[4]
    window_offset = win_d * strides[2] + win_h * strides[3] + win_w * strides[4]
    # A pixel is inside the image if 0 <= window + tap < size along every axis.
    mask = mask & (win_d >= -tap_d) & (win_d < size[0] - tap_d) & (win_h >= -tap_h) & (win_h < size[1] - tap_h)
    mask = mask & (win_w >= -tap_w) & (win_w < size[2] - tap_w)
    return tl.load(image + (tap_offset + window_offset), mask=mask, other=0.0)


@triton.jit
def load_signal(signal, strides, output, channel, window, mask, FLAT):
    """Load the value of each `channel` at each `window`, from the row at the pointer `signal`.

    The two indices and `mask` broadcast to one tile. `FLAT` says whether `is_flat` holds for the signal.
    """
    if FLAT:  # this needs no divisions, and lets the compiler see which values are adjacent
        window_offset = window * strides[4]
    else:
        win_d, win_h, win_w = unravel(window, output)
        window_offset = win_d * strides[2] + win_h * strides[3] + win_w * strides[4]
    return tl.load(signal + (channel * strides[1] + window_offset), mask=mask, other=0.0)
