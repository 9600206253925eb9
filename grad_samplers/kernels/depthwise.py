"""Per-record weight gradients for groups too small to fill a matrix tile, by plain multiply-adds."""

# Triton reads annotations as part of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvFactors
from dpgrad.grad_samplers.kernels import tiling
from dpgrad.grad_samplers.kernels.gemm import layer_arguments
from dpgrad.grad_samplers.kernels.indexing import launch, load_signal, load_taps


def depthwise_grads(factors: ConvFactors) -> Tensor:
    """Return the [B, *weight] gradients, for any number of channels and filters in a group."""
    shape, records = factors.shape, factors.records
    tile = tiling.depthwise_tile(shape)
    tiles = tiling.depthwise_tiles(shape, tile)
    splits, length = tiling.share(tiling.record_steps(shape, tile), records * tiles, tiling.MIN_STEPS)
    parts = factors.new(records, splits, *shape.weight)
    launch(
        depthwise_kernel, records * splits * tiles, factors.image, factors.signal, parts,
        splits=splits, length=length, **layer_arguments(factors, tile),
    )  # fmt: skip
    return parts.sum(1) if splits > 1 else parts[:, 0]


@triton.jit(do_not_specialize=["splits", "length"])
def depthwise_kernel(
    image, signal, parts, splits, length, image_strides, signal_strides, rows, groups, filters, size, output, windows,
    CHANNELS: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, BEFORE: tl.constexpr,
    INDEX: tl.constexpr, FLAT: tl.constexpr, SUM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    PATCH: tl.constexpr = CHANNELS * TAPS
    program = tl.program_id(0).to(INDEX)
    down, across, blocks = tl.cdiv(PATCH, TILE[0]), tl.cdiv(groups * filters, TILE[1]), tl.cdiv(windows, TILE[2])
    # The tile is [filters of any groups, patch, windows].
    entry = (program % down * TILE[0] + tl.arange(0, TILE[0]))[None, :, None]
    column = (program // down % across * TILE[1] + tl.arange(0, TILE[1]))[:, None, None]
    channel = column // filters * CHANNELS + entry // TAPS
    has_column = column < groups * filters
    has_weight = has_column & (entry < PATCH)
    job = (program // down // across).to(tl.int64)
    start = (job % splits).to(INDEX) * length
    # Each lane keeps its own sum, so the lanes meet only once, after the loop.
    lanes = tl.full((TILE[1], TILE[0], TILE[2]), 0, SUM)
    for step in range(start, tl.minimum(start + length, rows * blocks)):
        row = job // splits * rows + step // blocks
        window = (step % blocks * TILE[2] + tl.arange(0, TILE[2]).to(INDEX))[None, None, :]
        patches = load_taps(
            image + row * image_strides[0], image_strides, size, output, channel, entry % TAPS, window,
            has_weight & (window < windows), KERNEL, STRIDE, DILATION, BEFORE,
        )  # fmt: skip
        values = load_signal(
            signal + row * signal_strides[0], signal_strides, output, column, window,
            has_column & (window < windows), FLAT,
        )  # fmt: skip
        lanes += patches.to(SUM) * values.to(SUM)
    part = parts + job * groups * filters * PATCH
    tl.store(part + (column * PATCH + entry), tl.sum(lanes, axis=2, keep_dims=True), mask=has_weight)
