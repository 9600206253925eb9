"""The kernel of the `triton_depthwise` route, for convolutions whose groups are too small to fill a tile of `tl.dot`.

It uses plain multiply-adds, so one tile can hold the filters of several groups. `gemm.py` and `indexing.py` explain
its arguments.
"""

# Triton gives a meaning of its own to a kernel's annotations, so kernels cannot have the usual ones.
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
    """Return the gradients of the B records as [B, *weight shape]. A group may have any number of channels and filters.

    As in `gemm_grads`, each record's sum is split between several programs if the tiles alone would not fill the GPU.
    """
    shape, records = factors.shape, factors.records
    tile = tiling.depthwise_tile(shape)
    tiles = tiling.depthwise_tiles(shape, tile)
    steps = tiling.record_steps(shape, tile)
    splits, steps_per_split = tiling.split_work(steps, records * tiles, tiling.MIN_STEPS)
    parts = factors.new(records, splits, *shape.weight)
    launch(
        depthwise_kernel,
        records * splits * tiles,
        factors.image,
        factors.signal,
        parts,
        splits=splits,
        length=steps_per_split,
        **layer_arguments(factors, tile),
    )
    return parts.sum(1) if splits > 1 else parts[:, 0]


@triton.jit(do_not_specialize=["splits", "length"])
def depthwise_kernel(
    image,
    signal,
    parts,
    splits,
    length,
    image_strides,
    signal_strides,
    rows,
    groups,
    filters,
    size,
    output,
    windows,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    BEFORE: tl.constexpr,
    INDEX: tl.constexpr,
    FLAT: tl.constexpr,
    SUM: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write one tile of `parts`, [B, splits, *weight shape].

    Programs are numbered down the patch first, then across the filters of all groups, then by job. The job
    `record * splits + split` adds up that split's `length` steps of that record's windows.
    """
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    PATCH: tl.constexpr = CHANNELS * TAPS
    program = tl.program_id(0).to(INDEX)
    tiles_down, tiles_across, steps_per_row = (
        tl.cdiv(PATCH, TILE[0]),
        tl.cdiv(groups * filters, TILE[1]),
        tl.cdiv(windows, TILE[2]),
    )
    # The tile's axes are [column, entry, window]. A column is a filter of any group, and an entry of the patch is
    # `channel in the group * TAPS + tap`.
    entry = (program % tiles_down * TILE[0] + tl.arange(0, TILE[0]))[None, :, None]
    column = (program // tiles_down % tiles_across * TILE[1] + tl.arange(0, TILE[1]))[:, None, None]
    channel = column // filters * CHANNELS + entry // TAPS
    has_column = column < groups * filters
    has_weight = has_column & (entry < PATCH)
    job = (program // tiles_down // tiles_across).to(tl.int64)
    start = (job % splits).to(INDEX) * length
    # Each place on the window axis keeps its own sum, so threads combine their sums only once, after the loop.
    partial_sums = tl.full((TILE[1], TILE[0], TILE[2]), 0, SUM)
    for step in range(start, tl.minimum(start + length, rows * steps_per_row)):
        row = job // splits * rows + step // steps_per_row
        window = (step % steps_per_row * TILE[2] + tl.arange(0, TILE[2]).to(INDEX))[None, None, :]
        patches = load_taps(
            image + row * image_strides[0], image_strides, size, output, channel, entry % TAPS, window,
            has_weight & (window < windows), KERNEL, STRIDE, DILATION, BEFORE,
        )  # fmt: skip
        signal_values = load_signal(
            signal + row * signal_strides[0], signal_strides, output, column, window,
            has_column & (window < windows), FLAT,
        )  # fmt: skip
        partial_sums += patches.to(SUM) * signal_values.to(SUM)
    part = parts + job * groups * filters * PATCH
    tl.store(part + (column * PATCH + entry), tl.sum(partial_sums, axis=2, keep_dims=True), mask=has_weight)
