"""Tile sizes and work splits. They follow from shapes alone, and the cost model reads them without Triton."""

from typing import NamedTuple

from dpgrad.grad_samplers.conv.shape import ConvShape

# Enough programs to fill a large GPU several times over. It is fixed, so that sums round alike on every card.
PROGRAMS = 512
# A program walks at least this many blocks of windows before its reduction is worth splitting.
MIN_STEPS = 8


class Tile(NamedTuple):
    patch: int
    filters: int
    windows: int
    warps: int


# The patch is the product's first axis, because Hopper's matrix instruction needs 64 there.
GEMM_TILES = (Tile(64, 16, 32, 4), Tile(64, 32, 32, 4), Tile(64, 64, 32, 4), Tile(128, 128, 32, 8))
DEPTHWISE_TILES = (Tile(4, 16, 64, 4), Tile(16, 8, 32, 4), Tile(32, 4, 32, 4))


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def gemm_tile(shape: ConvShape) -> Tile:
    """Return the tile that loads the fewest values, counting its overhang."""
    return min(GEMM_TILES, key=lambda tile: gemm_tiles(shape, tile) * (tile.patch + tile.filters))


def gemm_tiles(shape: ConvShape, tile: Tile) -> int:
    """Return how many tiles cover one record's gradient."""
    return shape.groups * ceil_div(shape.filters, tile.filters) * ceil_div(shape.patch, tile.patch)


def depthwise_tile(shape: ConvShape) -> Tile:
    return next((tile for tile in DEPTHWISE_TILES if tile.patch >= shape.patch), DEPTHWISE_TILES[-1])


def depthwise_tiles(shape: ConvShape, tile: Tile) -> int:
    """Return how many tiles cover one record's gradient. A tile spans groups."""
    return ceil_div(shape.groups * shape.filters, tile.filters) * ceil_div(shape.patch, tile.patch)


def record_steps(shape: ConvShape, tile: Tile) -> int:
    """Return how many blocks of windows one record has."""
    return shape.rows * ceil_div(shape.geometry.windows, tile.windows)


def share(work: int, programs: int, least: int = 1) -> tuple[int, int]:
    """Cut `work` items into runs so that `programs` x runs fills the GPU. Return the runs and their length."""
    length = max(least, ceil_div(work, ceil_div(PROGRAMS, max(1, programs))))
    return ceil_div(work, length), length
