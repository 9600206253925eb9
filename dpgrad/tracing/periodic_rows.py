"""Which records a view holds, when the rows repeat through its storage with a fixed period.

Such a storage is a run of equal *slots*, each with values of one record. After the last slot, which ends a *period*,
they may start again. For example, a [B, C] tensor has one period of B slots, and a [T, B, C] tensor has T of them.
"""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from dpgrad.tracing.tags import Rows


class Periodic(NamedTuple):
    """The tag of a storage whose byte at offset o comes from slot `o // step % rows.slots`."""

    rows: Rows
    #: The size of a slot, in bytes.
    step: int
    #: For each slot, a digest of what has been written to it alone. None while all slots have been treated alike.
    writes: tuple[int, ...] | None = None


class View(NamedTuple):
    """Where a tensor's elements lie in its storage. The strides and the offset count elements, as in torch."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    element_size: int


class Location(NamedTuple):
    """How a view's indices map to the slots of its storage."""

    #: The axis that goes from slot to slot, or None if the whole view lies in one slot.
    axis: int | None
    #: How many consecutive indices along that axis lie in one slot.
    inner: int
    #: The slots that the view holds, or None if it holds all of them in order.
    held: range | None


class Pieces(NamedTuple):
    """The pieces into which a storage's sorted rows have been split, one for each key: see `sorted_splits.py`."""

    #: The storage's tag when it was split. Once that is replaced, as by a write, the pieces no longer count.
    stored: Periodic
    row_bytes: int
    row_count: int
    #: The rows of each piece, by its places among all rows.
    rows: dict[range, Rows]

    def rows_of(self, view: Tensor) -> Rows | None:
        """Return the rows of a view of the storage, if it holds one whole piece."""
        location = locate(*view_of(view), self.row_bytes, self.row_count)
        if location is None or location.held is None or location.inner != 1:
            return None
        rows = self.rows.get(location.held)
        if rows is None or rows.axis is None or location.axis is None:
            return rows
        return rows.on(location.axis)


def view_of(tensor: Tensor) -> View:
    """Return the sizes, strides, offset and element size of `tensor`."""
    return View(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.element_size())


@lru_cache(maxsize=4096)
def locate(
    shape: tuple[int, ...], strides: tuple[int, ...], offset: int, element_size: int, step: int, slots: int
) -> Location | None:
    """Return where a view lies among `slots` slots of `step` bytes. Return None if it cuts across them.

    The first four arguments are the fields of a `View`.
    """
    period = step * slots
    first_slot, start_in_slot = divmod(offset * element_size % period, step)

    # An axis whose stride is a multiple of the period never leaves its slot, so only the others matter.
    moving_axes = []
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        byte_stride = stride * element_size
        if size > 1 and byte_stride % period != 0:
            moving_axes.append((byte_stride, size, axis))

    # Where the view's last element ends, in bytes from the start of its first slot.
    end = start_in_slot + element_size
    for byte_stride, size, _ in moving_axes:
        end += byte_stride * (size - 1)
    if end <= step:
        return Location(axis=None, inner=1, held=range(first_slot, first_slot + 1))
    if not moving_axes:
        return None

    # Only the axis with the largest stride can be the row axis.
    row_stride, row_count, row_axis = max(moving_axes)
    rows_per_slot = max(step // row_stride, 1)
    slots_per_row = max(row_stride // step, 1)
    if row_stride * rows_per_slot != step * slots_per_row:
        return None  # Neither of the stride and the slot's size is a multiple of the other.
    end_of_first_row = end - row_stride * (row_count - 1)
    if end_of_first_row > min(row_stride, step):
        return None  # A row reaches into the next row or the next slot.
    if row_count % rows_per_slot != 0:
        return None  # The last slot would have fewer rows than the others.

    slot_count = row_count // rows_per_slot
    if first_slot == 0 and slots_per_row == 1 and slot_count % slots == 0:
        return Location(row_axis, rows_per_slot, held=None)
    held = range(first_slot, first_slot + slot_count * slots_per_row, slots_per_row)
    if held[-1] >= slots:
        return None  # It goes on into the next period.
    return Location(row_axis, rows_per_slot, held)
