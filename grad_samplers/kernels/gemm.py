"""The kernels of the `triton` and `triton_fused` routes: a convolution's weight gradients as an implicit GEMM.

A record's gradient is the matrix product (GEMM) of its patches and its signal. It is *implicit* because the patches
are never unfolded in memory: they go from the image straight into `tl.dot`. `conv/shape.py` defines these words.

Beside the arguments that `indexing.py` lists, the kernels take:

- `rows`, `groups`, `filters` and `CHANNELS`: those fields of the `ConvShape`.
- `TILE`: the `patch`, `filters` and `windows` of a `tiling.Tile`, in that order.
- `FLAT`: whether `is_flat` holds for the signal.
- `OPERAND` and `PRECISION`: the type of the operands of `tl.dot`, and whether it may round them to TF32.
- `CHANNELS_LAST`: whether the image's channels are adjacent in memory.
"""

# Triton gives a meaning of its own to a kernel's annotations, so kernels cannot have the usual ones.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
# ruff: noqa: ANN001, ANN201, ANN202

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvFactors
from dpgrad.grad_samplers.kernels import tiling
from dpgrad.grad_samplers.kernels.indexing import (
    INTERPRETED,
    accumulator,
    is_flat,
    launch,
    load_signal,
    load_taps,
    strides_3d,
    window_arguments,
)

_HALF_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def layer_arguments(factors: ConvFactors, tile: tiling.Tile) -> dict[str, Any]:
    """Return the arguments that every weight-gradient kernel takes."""
    shape, image, signal = factors.shape, factors.image, factors.signal
    # The offsets within one record's gradient must fit the index type too. A meta tensor has a size but no memory.
    gradient = torch.empty(1, shape.weight_size, device="meta")
    return {
        **window_arguments(shape.geometry, image, signal, gradient),
        "image_strides": strides_3d(image),
        "signal_strides": strides_3d(signal),
        "rows": shape.rows,
        "groups": shape.groups,
        "filters": shape.filters,
        "CHANNELS": shape.channels,
        "FLAT": is_flat(signal),
        "SUM": accumulator(image, signal),
        "TILE": (tile.patch, tile.filters, tile.windows),
        "num_warps": tile.warps,
    }


def _operand_type(image: Tensor, signal: Tensor) -> Any:
    """Return the Triton type in which to multiply the two: half precision only if both have the same half type."""
    # The interpreter has no bf16 product. Widening does not change the result, because the product of two
    # half-precision numbers is exact in float32.
    if image.dtype == signal.dtype and image.dtype in _HALF_TYPES and not INTERPRETED:
        return _HALF_TYPES[image.dtype]
    return accumulator(image, signal)


def _gemm_arguments(factors: ConvFactors, tile: tiling.Tile, tf32: bool) -> dict[str, Any]:
    """Return the arguments that both kernels of this module take."""
    operand = _operand_type(factors.image, factors.signal)
    return {
        **layer_arguments(factors, tile),
        "OPERAND": operand,
        "PRECISION": "tf32" if tf32 and operand == tl.float32 else "ieee",
        "CHANNELS_LAST": factors.image.stride(1) == 1,
        "num_stages": 2 if operand == tl.float64 else 3,
    }


def gemm_grads(factors: ConvFactors, tf32: bool) -> Tensor:
    """Return the gradients of the B records as [B, *weight shape]. `tf32` allows float32 products in TF32.

    If there are too few tiles to fill the GPU, each record's sum over its windows is split between several programs.
    Their parts are added in a fixed order, so the result is deterministic.
    """
    shape, records = factors.shape, factors.records
    tile = tiling.gemm_tile(shape)
    tiles = tiling.gemm_tiles(shape, tile)
    steps = tiling.record_steps(shape, tile)
    splits, steps_per_split = tiling.split_work(steps, records * tiles, tiling.MIN_STEPS)
    parts = factors.new(records, splits, *shape.weight)
    launch(
        grads_kernel,
        records * splits * tiles,
        factors.image,
        factors.signal,
        parts,
        splits=splits,
        length=steps_per_split,
        **_gemm_arguments(factors, tile, tf32),
    )
    return parts.sum(1) if splits > 1 else parts[:, 0]


def fused_squared_norms(factors: ConvFactors, tf32: bool) -> Tensor:
    """Return the squared norms of the B records' gradients as [B], without writing any gradient to memory."""
    squares, _ = _fused_pass(factors, None, tf32)
    return squares.sum(1)


def fused_weighted_sum(factors: ConvFactors, weights: Tensor, tf32: bool) -> Tensor:
    """Return the sum over b of `weights[b]` times record b's gradient, exactly as `fused_squared_norms` computed it."""
    _, parts = _fused_pass(factors, weights, tf32)
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _fused_pass(factors: ConvFactors, weights: Tensor | None, tf32: bool) -> tuple[Tensor, Tensor]:
    """Run the fused kernel, and return its two outputs, `squares` and `parts`. A pass fills in only one of them.

    - Without `weights`, it fills `squares`, [B, tiles]: the squared norm of each tile of each record's gradient.
    - With [B] `weights`, it fills `parts`, [splits, *weight shape]: the weighted sum of each part of the batch.

    Both passes run the same compiled binary, which applies a record's weight only after computing its gradient. So
    they round each record's gradient alike.
    """
    shape, records = factors.shape, factors.records
    tile = tiling.gemm_tile(shape)
    tiles = tiling.gemm_tiles(shape, tile)
    splits, records_per_split = tiling.split_work(records, tiles)
    squares = factors.new(records, tiles)
    if weights is None:
        summing = 0
        parts = factors.new(1)
        scales = factors.new(records).zero_()
    else:
        summing = 1
        parts = factors.new(splits, *shape.weight)
        # Triton compiles another binary for a pointer with another alignment, so pass a fresh copy of the weights.
        scales = factors.new(records).copy_(weights)
    launch(
        fused_kernel,
        splits * tiles,
        factors.image,
        factors.signal,
        scales,
        squares,
        parts,
        records=records,
        length=records_per_split,
        summing=summing,
        **_gemm_arguments(factors, tile, tf32),
    )
    return squares, parts


@triton.jit
def _place(groups, filters, CHANNELS, KERNEL, TILE, INDEX, CHANNELS_LAST):
    """Return what this program works on.

    Its tile is a [patch entries, filters] block of one group's gradient, so each `column` of the tile is a filter.
    Programs are numbered down the patch first, then across the filters, then by group, then by job. A *job* is one run
    through all the tiles of a gradient, and each kernel says what its jobs are. The results are, in order:

    - the job, and the number of tiles in a job;
    - the channel of the image and the tap for each entry, both [TILE[0], 1];
    - the channel of the signal for each column, [TILE[1]];
    - which entries, and which columns, exist: a tile may reach past the edge of the gradient;
    - the offset in the weight of each of the tile's values, [TILE[0], TILE[1]].
    """
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    program = tl.program_id(0).to(INDEX)
    tiles_down, tiles_across = tl.cdiv(CHANNELS * TAPS, TILE[0]), tl.cdiv(filters, TILE[1])
    entry = (program % tiles_down * TILE[0] + tl.arange(0, TILE[0]))[:, None]
    column = program // tiles_down % tiles_across * TILE[1] + tl.arange(0, TILE[1])
    group = program // tiles_down // tiles_across % groups
    # Order the entries so that neighbouring ones read neighbouring addresses in the image.
    if CHANNELS_LAST:
        channel, tap = entry % CHANNELS, entry // CHANNELS
    else:
        channel, tap = entry // TAPS, entry % TAPS
    tiles = tiles_down * tiles_across * groups
    offset = ((group * filters + column[None, :]) * CHANNELS + channel) * TAPS + tap
    return (
        (program // tiles).to(tl.int64), tiles, group * CHANNELS + channel, tap, group * filters + column,
        entry < CHANNELS * TAPS, column < filters, offset,
    )  # fmt: skip


@triton.jit
def _product(
    image,
    signal,
    first_row,
    start,
    stop,
    channel,
    tap,
    column,
    has_entry,
    has_column,
    image_strides,
    signal_strides,
    size,
    output,
    windows,
    KERNEL,
    STRIDE,
    DILATION,
    BEFORE,
    INDEX,
    FLAT,
    SUM,
    TILE,
    OPERAND,
    PRECISION,
):
    """Return one tile of a record's gradient, summed over the steps from `start` up to `stop`.

    The record's rows begin at `first_row`, and a step covers TILE[2] windows of one row. The arguments from `channel`
    to `has_column` are results of `_place`.
    """
    steps_per_row = tl.cdiv(windows, TILE[2])
    total = tl.full((TILE[0], TILE[1]), 0, SUM)
    for step in range(start, stop):
        row = first_row + step // steps_per_row
        # By default, neighbouring threads take neighbouring values of a tile's last axis. So both operands are loaded
        # with the windows on that axis, and the signal is transposed afterwards.
        window = (step % steps_per_row * TILE[2] + tl.arange(0, TILE[2]).to(INDEX))[None, :]
        patches = load_taps(
            image + row * image_strides[0], image_strides, size, output, channel, tap, window,
            has_entry & (window < windows), KERNEL, STRIDE, DILATION, BEFORE,
        )  # fmt: skip
        signal_values = load_signal(
            signal + row * signal_strides[0], signal_strides, output, column[:, None], window,
            has_column[:, None] & (window < windows), FLAT,
        )  # fmt: skip
        total = tl.dot(
            patches.to(OPERAND), tl.trans(signal_values.to(OPERAND)), total, input_precision=PRECISION, out_dtype=SUM
        )
    return total


@triton.jit(do_not_specialize=["splits", "length"])
def grads_kernel(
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
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
):
    """Write one tile of `parts`, [B, splits, *weight shape].

    The job `record * splits + split` adds up that split's `length` steps of that record's windows.
    """
    job, _, channel, tap, column, has_entry, has_column, offset = _place(
        groups, filters, CHANNELS, KERNEL, TILE, INDEX, CHANNELS_LAST
    )
    start = (job % splits).to(INDEX) * length
    stop = tl.minimum(start + length, rows * tl.cdiv(windows, TILE[2]))
    total = _product(
        image, signal, job // splits * rows, start, stop, channel, tap, column, has_entry, has_column,
        image_strides, signal_strides, size, output, windows,
        KERNEL, STRIDE, DILATION, BEFORE, INDEX, FLAT, SUM, TILE, OPERAND, PRECISION,
    )  # fmt: skip
    part = parts + job * groups * filters * (CHANNELS * KERNEL[0] * KERNEL[1] * KERNEL[2])
    tl.store(part + offset, total, mask=has_entry & has_column[None, :])


@triton.jit(do_not_specialize=["records", "length", "summing"])
def fused_kernel(
    image,
    signal,
    scales,
    squares,
    parts,
    records,
    length,
    summing,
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
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
):
    """Compute one tile of the gradient for each of `length` consecutive records, which are one job.

    If `summing` is 0, write the squared norm of each record's tile to `squares`. Otherwise, multiply each record's tile
    by its entry in `scales`, and write the sum to the job's entry in `parts`.
    """
    job, tiles, channel, tap, column, has_entry, has_column, offset = _place(
        groups, filters, CHANNELS, KERNEL, TILE, INDEX, CHANNELS_LAST
    )
    total = tl.full((TILE[0], TILE[1]), 0, SUM)
    for index in range(tl.minimum(length, records - job * length)):
        record = job * length + index
        gradient = _product(
            image, signal, record * rows, 0, rows * tl.cdiv(windows, TILE[2]), channel, tap, column,
            has_entry, has_column, image_strides, signal_strides, size, output, windows,
            KERNEL, STRIDE, DILATION, BEFORE, INDEX, FLAT, SUM, TILE, OPERAND, PRECISION,
        )  # fmt: skip
        if summing != 0:
            scale = tl.load(scales + record)
            # A record of weight 0 adds nothing, even if its gradient is not finite.
            total += tl.where(scale != 0, scale * gradient, 0.0)
        else:
            tl.store(squares + record * tiles + tl.program_id(0) % tiles, tl.sum(gradient * gradient))
    if summing != 0:
        part = parts + job * groups * filters * (CHANNELS * KERNEL[0] * KERNEL[1] * KERNEL[2])
        tl.store(part + offset, total, mask=has_entry & has_column[None, :])
