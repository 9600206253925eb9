"""The column of `mask.nonzero()` that holds each hit's place in the batch.

As an index, it leads back to the hit's own record. As a number in a computation, it treats a record by its place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.tracing.operation import Input
from dpgrad.tracing.storage import notes_on

_PLACES_KEY = "_dpgrad_hit_places"


class _Column(NamedTuple):
    """Where one column of a matrix lies in the matrix's storage."""

    start: int
    stride: int
    length: int


def note_places(hits: Tensor, column: int) -> None:
    """Note that this `column` of the new tensor `hits` has places along the axis of the records."""
    notes_on(hits)[_PLACES_KEY] = _Column(column * hits.stride(1), hits.stride(0), len(hits))


def computes_with_places(inputs: list[Input], out: Tensor) -> bool:
    """Return whether a call makes real numbers from such a column, and does not just use it as an index."""
    for given in inputs:
        is_integer_operand = given.tensor.dtype is torch.int64 and given.name not in ("index", "indices")
        if is_integer_operand and out.is_floating_point() and _holds_places(given.tensor):
            return True
    return False


def _holds_places(tensor: Tensor) -> bool:
    """Return whether `tensor` is a view that includes any of such a column."""
    column = notes_on(tensor).get(_PLACES_KEY)
    if column is None:
        return False
    is_place = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool, device="cpu")
    is_place[column.start :: column.stride][: column.length] = True
    return bool(is_place.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).any())
