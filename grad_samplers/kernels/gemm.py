"""Per-record weight gradients as an implicit GEMM: patches go from the image straight into `tl.dot`."""

# Triton reads annotations as part of a kernel.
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


def layer_arguments(factors: ConvFactors, tile: tiling.Tile) -> dict[str, Any]:
    """Return the arguments that every weight-gradient kernel takes."""
    shape, image, signal = factors.shape, factors.image, factors.signal
    gradient = torch.empty(1, shape.weight_size, device="meta")  # its offsets must fit the index type too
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
        "TILE": tuple(tile[:3]),
        "num_warps": tile.warps,
    }


def _gemm_arguments(factors: ConvFactors, tile: tiling.Tile, tf32: bool) -> dict[str, Any]:
    image, signal = factors.image, factors.signal
    halves = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
    # The interpreter has no bf16 product. Widening changes nothing, since a product of two halves is exact.
    half = halves.get(image.dtype) if image.dtype == signal.dtype and not INTERPRETED else None
    operand = half or accumulator(image, signal)
    return {
        **layer_arguments(factors, tile),
        "OPERAND": operand,
        "PRECISION": "tf32" if tf32 and operand == tl.float32 else "ieee",
        "CHANNELS_LAST": image.stride(1) == 1,
        "num_stages": 2 if operand == tl.float64 else 3,
    }


def gemm_grads(factors: ConvFactors, tf32: bool) -> Tensor:
    """Return the [B, *weight] gradients. Few, long reductions are split, and their parts added in a fixed order."""
    shape, records = factors.shape, factors.records
    tile = tiling.gemm_tile(shape)
    tiles = tiling.gemm_tiles(shape, tile)
    splits, length = tiling.share(tiling.record_steps(shape, tile), records * tiles, tiling.MIN_STEPS)
    parts = factors.new(records, splits, *shape.weight)
    launch(
        grads_kernel, records * splits * tiles, factors.image, factors.signal, parts,
        splits=splits, length=length, **_gemm_arguments(factors, tile, tf32),
    )  # fmt: skip
    return parts.sum(1) if splits > 1 else parts[:, 0]


def fused_squared_norms(factors: ConvFactors, tf32: bool) -> Tensor:
    """Return the [B] squared norms, with no gradient written to memory."""
    return _fused(factors, None, tf32)[0].sum(1)


def fused_weighted_sum(factors: ConvFactors, weights: Tensor, tf32: bool) -> Tensor:
    """Return the sum of weights[b] times the very gradients that `fused_squared_norms` measured."""
    parts = _fused(factors, weights, tf32)[1]
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _fused(factors: ConvFactors, weights: Tensor | None, tf32: bool) -> tuple[Tensor, Tensor]:
    """Both passes are one binary, which applies a weight after the product: so they round each record alike."""
    shape, records = factors.shape, factors.records
    tile = tiling.gemm_tile(shape)
    tiles = tiling.gemm_tiles(shape, tile)
    runs, length = tiling.share(records, tiles)
    squares = factors.new(records, tiles)
    parts = factors.new(1) if weights is None else factors.new(runs, *shape.weight)
    # A copy, because a differently aligned tensor would select another binary.
    scales = factors.new(records).zero_() if weights is None else factors.new(records).copy_(weights)
    launch(
        fused_kernel, runs * tiles, factors.image, factors.signal, scales, squares, parts,
        records=records, length=length, summing=int(weights is not None), **_gemm_arguments(factors, tile, tf32),
    )  # fmt: skip
    return squares, parts


@triton.jit
def _place(groups, filters, CHANNELS, KERNEL, TILE, INDEX, CHANNELS_LAST):
    """Return this program's job and the number of tiles, then the indices that its tile of a gradient covers."""
    TAPS: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    program = tl.program_id(0).to(INDEX)
    down, across = tl.cdiv(CHANNELS * TAPS, TILE[0]), tl.cdiv(filters, TILE[1])
    entry = (program % down * TILE[0] + tl.arange(0, TILE[0]))[:, None]
    column = program // down % across * TILE[1] + tl.arange(0, TILE[1])
    group = program // down // across % groups
    # Neighbouring entries should read neighbouring addresses.
    if CHANNELS_LAST:
        channel, tap = entry % CHANNELS, entry // CHANNELS
    else:
        channel, tap = entry // TAPS, entry % TAPS
    tiles = down * across * groups
    offset = ((group * filters + column[None, :]) * CHANNELS + channel) * TAPS + tap
    return (
        (program // tiles).to(tl.int64), tiles, group * CHANNELS + channel, tap, group * filters + column,
        entry < CHANNELS * TAPS, column < filters, offset,
    )  # fmt: skip


@triton.jit
def _product(
    image, signal, first_row, start, stop, channel, tap, column, has_entry, has_column,
    image_strides, signal_strides, size, output, windows,
    KERNEL, STRIDE, DILATION, BEFORE, INDEX, FLAT, SUM, TILE, OPERAND, PRECISION,
):  # fmt: skip
    """Return a [patch, filters] tile of one record's gradient, summed over its blocks of windows start to stop."""
    blocks = tl.cdiv(windows, TILE[2])
    total = tl.full((TILE[0], TILE[1]), 0, SUM)
    for step in range(start, stop):
        row = first_row + step // blocks
        # Threads spread along a tile's last axis by default, so both tiles are loaded with the windows there.
        window = (step % blocks * TILE[2] + tl.arange(0, TILE[2]).to(INDEX))[None, :]
        patches = load_taps(
            image + row * image_strides[0], image_strides, size, output, channel, tap, window,
            has_entry & (window < windows), KERNEL, STRIDE, DILATION, BEFORE,
        )  # fmt: skip
        values = load_signal(
            signal + row * signal_strides[0], signal_strides, output, column[:, None], window,
            has_column[:, None] & (window < windows), FLAT,
        )  # fmt: skip
        total = tl.dot(
            patches.to(OPERAND), tl.trans(values.to(OPERAND)), total, input_precision=PRECISION, out_dtype=SUM
        )
    return total


@triton.jit(do_not_specialize=["splits", "length"])
def grads_kernel(
    image, signal, parts, splits, length, image_strides, signal_strides, rows, groups, filters, size, output, windows,
    CHANNELS: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, BEFORE: tl.constexpr,
    INDEX: tl.constexpr, FLAT: tl.constexpr, SUM: tl.constexpr, TILE: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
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
    image, signal, scales, squares, parts, records, length, summing,
    image_strides, signal_strides, rows, groups, filters, size, output, windows,
    CHANNELS: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, BEFORE: tl.constexpr,
    INDEX: tl.constexpr, FLAT: tl.constexpr, SUM: tl.constexpr, TILE: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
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
            total += tl.where(scale != 0, scale * gradient, 0.0)
        else:
            tl.store(squares + record * tiles + tl.program_id(0) % tiles, tl.sum(gradient * gradient))
    if summing != 0:
        part = parts + job * groups * filters * (CHANNELS * KERNEL[0] * KERNEL[1] * KERNEL[2])
        tl.store(part + offset, total, mask=has_entry & has_column[None, :])
