"""Integers that a model takes from the first record for all of them, because they are the same in every record.

An example is `indices + attention_mask[0, 0]`. On its own, each record would be the first, and would use its own entry.
So if all records do have the same entry, each gets the result that it would get alone. If not, the records are mixed.
"""

from torch import Tensor

from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.operation import Input
from dpgrad.tracing.periodic_rows import Periodic
from dpgrad.tracing.storage import TAG_KEY, notes_on
from dpgrad.tracing.tags import Batch, Rows


def _in_every_record(view: Tensor, stored: Periodic) -> Tensor:
    """Return [B, *view.shape]: the entries of each record that `view` has of the first."""
    record_stride = stored.step // view.element_size()
    return view.as_strided((stored.rows.slots, *view.shape), (record_stride, *view.stride()), view.storage_offset())


def _is_common(given: Input, batch: Batch) -> bool:
    """Return whether `given` is a view of integers of the first record of `batch`, which the others have too."""
    rows = given.tag
    if not isinstance(rows, Rows) or rows.doubt or rows.batch.part_of != (batch, range(1)):
        return False
    stored = notes_on(given.tensor).get(TAG_KEY)
    if not isinstance(stored, Periodic) or stored.rows.batch is not batch or stored.writes:
        return False
    if given.tensor.is_floating_point() or given.tensor.is_complex():
        return False
    entries = values_on_host(_in_every_record(given.tensor, stored))
    return bool((entries == entries[0]).all())


def _lines_up_with_rows(tensor: Tensor, inputs: list[Input]) -> bool:
    """Return whether broadcasting gives different entries of `tensor` to different rows, like a table by place."""
    for given in inputs:
        if isinstance(given.tag, Rows) and given.tag.axis is not None:
            axis = given.tag.axis + tensor.ndim - given.tensor.ndim
            if axis >= 0 and tensor.shape[axis] > 1:
                return True
    return False


def without_common_entries(inputs: list[Input]) -> list[Input]:
    """Return the inputs of an elementwise call, less those that only seem to bring the first record to the others."""
    all_rows = [given.tag for given in inputs if isinstance(given.tag, Rows)]
    if not any(rows.batch.part_of for rows in all_rows):
        return inputs
    batch = next((rows.batch for rows in all_rows if rows.batch.part_of is None and not rows.guess), None)
    if batch is None:
        return inputs
    return [given for given in inputs if _lines_up_with_rows(given.tensor, inputs) or not _is_common(given, batch)]
