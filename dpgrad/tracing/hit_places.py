"""The column of `mask.nonzero()` that holds each hit's place in the batch.

As an index, it leads back to the hit's own record. As a number in a computation, it treats a record by its place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.storage import notes_on
from dpgrad.tracing.tags import Rows

_PLACES_KEY = "_dpgrad_hit_places"


class _Column(NamedTuple):
    """Where one column of a matrix lies in the matrix's storage."""

    number: int
    matrix_shape: tuple[int, ...]
    start: int
    stride: int


def note_places(hits: Tensor, column: int) -> None:
    """Note that this `column` of the new tensor `hits` has places along the axis of the records."""
    notes_on(hits)[_PLACES_KEY] = _Column(column, hits.shape, column * hits.stride(1), hits.stride(0))


def follow_places(call: Operation, inputs: list[Input], out: Tensor) -> bool:
    """Return whether a call makes real numbers from such a column, and does not just use it as an index.

    If it only converts or scales all the columns, as in `hits.float()[:, 1:]`, note the column of `out` instead.
    """
    if not out.is_floating_point():
        return False
    for given in inputs:
        if given.name in ("index", "indices") or not _may_be_hits(given) or not _holds_places(given.tensor):
            continue
        column = notes_on(given.tensor)[_PLACES_KEY]
        is_elementwise = call.operator.pointwise or call.operator.name == TO_COPY
        is_the_matrix = given.tensor.shape == column.matrix_shape and given.tensor.stride(0) == column.stride
        has_all_columns = is_the_matrix and out.shape == column.matrix_shape and out.shape[1] > 1
        if not is_elementwise or not has_all_columns or call.operator.written or len(inputs) > 1:
            return True
        note_places(out, column.number)
    return False


def _may_be_hits(given: Input) -> bool:
    """Return whether `given` is worth looking up. This spares an ordinary step's real tensors the time."""
    has_unequal_rows = isinstance(given.tag, Rows) and given.tag.owners is not None
    return has_unequal_rows or given.tensor.dtype is torch.int64


def _holds_places(tensor: Tensor) -> bool:
    """Return whether `tensor` is a view that includes any of such a column."""
    column = notes_on(tensor).get(_PLACES_KEY)
    if column is None:
        return False
    is_place = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool, device="cpu")
    is_place[column.start :: column.stride][: column.matrix_shape[0]] = True
    return bool(is_place.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).any())
