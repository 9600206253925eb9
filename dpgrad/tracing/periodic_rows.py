"""Which records a view holds, when the rows repeat through its storage with a fixed period."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from dpgrad.tracing.tags import Rows


class Periodic(NamedTuple):
    """The byte at offset o of a storage comes from slot `o // step % rows.slots`."""

    rows: Rows
    step: int
    #: For each slot, a digest of what has been written to it alone. None while all slots have been treated alike.
    writes: tuple[int, ...] | None = None


class View(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    item: int


def view_of(tensor: Tensor) -> View:
    """Return the sizes, strides, offset and element size of `tensor`."""
    return View(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.element_size())


@lru_cache(maxsize=4096)
def locate(
    shape: tuple[int, ...], strides: tuple[int, ...], offset: int, item: int, step: int, slots: int
) -> tuple[int | None, int, range | None] | None:
    """Return a view's row axis, rows per slot, and the slots that it holds if not all. None if it has no row axis."""
    period = step * slots
    first, within = divmod(offset * item % period, step)
    moving = sorted(
        (stride * item, size, axis)
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size > 1 and stride * item % period
    )
    reach = within + item + sum(stride * (size - 1) for stride, size, _ in moving)
    if reach <= step:
        return None, 1, range(first, first + 1)
    if not moving:
        return None
    stride, size, axis = moving[-1]
    reach -= stride * (size - 1)
    inner, skip = max(step // stride, 1), max(stride // step, 1)
    if stride * inner != step * skip or reach > min(stride, step) or size % inner:
        return None
    count = size // inner
    if first == 0 and skip == 1 and count % slots == 0:
        return axis, inner, None
    held = range(first, first + count * skip, skip)
    return (axis, inner, held) if held[-1] < slots else None
