"""Reading, copying and rescaling the fields of one record.

A *field* is a part of a record that is not looked into any further: a tensor, an array, a number, a list of numbers or
a string.
"""

import copy
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpgrad._base.containers import children, replaced

#: The keys that lead from a record to one of its fields.
Path = tuple[Any, ...]
#: The numbers in a record, field by field.
Fields = dict[Path, NDArray[Any]]


def _is_field(value: Any) -> bool:
    is_list_of_numbers = isinstance(value, list) and all(isinstance(item, Number) for item in value)
    return is_list_of_numbers or children(value) is None


def fields_of(value: Any, path: Path = ()) -> Fields:
    """Return the numbers in a record, or in the part of one that is at `path`. Text counts as its bytes."""
    if _is_field(value):
        array = _as_array(value)
        return {} if array is None else {path: array}
    fields: Fields = {}
    for key, item in (children(value) or {}).items():
        fields.update(fields_of(item, (*path, key)))
    return fields


def _as_array(field: Any) -> NDArray[Any] | None:
    """Return a field's booleans, integers or real numbers as a new array, or None if it holds anything else."""
    if isinstance(field, Tensor) and field.layout is torch.strided:
        tensor = field.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()  # NumPy has no bfloat16.
        field = tensor.numpy()
    elif isinstance(field, str):
        field = np.frombuffer(field.encode(errors="replace"), np.uint8)
    if not isinstance(field, (np.ndarray, np.generic, list, Number)):
        return None
    array = np.array(field)
    return array if array.dtype.kind in "biuf" else None


def scalable_entries(arrays: list[NDArray[Any]]) -> NDArray[np.bool_] | bool:
    """Return which numbers of a field stay valid when they are rescaled, given that field of several records.

    The answer is a mask with the field's shape, or one boolean for the whole field.
    """
    if any(array.dtype.kind != "f" for array in arrays):
        return False
    if arrays[0].ndim > 1:
        # A field with only two values is a mask or a one-hot label. Three values of each record are enough to tell.
        some_values = np.concatenate([np.unique(array)[:3] for array in arrays])
        return len(np.unique(some_values)) > 2
    # Whole numbers may be labels, lengths or categories, also in some columns of a table's row.
    fractional_masks = [array != np.round(array) for array in arrays]
    have_one_shape = len({array.shape for array in arrays}) == 1
    if have_one_shape:
        return np.any(fractional_masks, axis=0)
    return any(mask.any() for mask in fractional_masks)


def copy_record(value: Any, factors: dict[Path, Any], path: Path = ()) -> Any:
    """Return a copy of a record, which the loop may write to. A field whose path is in `factors` is multiplied."""
    if not _is_field(value):
        items = children(value) or {}
        copies = {key: copy_record(item, factors, (*path, key)) for key, item in items.items()}
        return replaced(value, copies)
    if isinstance(value, Tensor):
        duplicate = value.detach().clone()
        if path in factors:
            duplicate.mul_(torch.as_tensor(factors[path], device=duplicate.device))
        return duplicate.requires_grad_(value.requires_grad)
    if path not in factors:
        return copy.copy(value) if isinstance(value, (np.ndarray, list)) else value
    array = np.asarray(value)
    scaled = (array * factors[path]).astype(array.dtype)
    return scaled if isinstance(value, (np.ndarray, np.generic)) else scaled.tolist()


def unpadded_size(array: NDArray[Any]) -> int:
    """Estimate a field's size without padding. Its last value is taken for the padding, and counts once."""
    if not array.size:
        return 0
    padding = array.flat[-1]
    return int(np.count_nonzero(array != padding)) + 1


def are_equal(first: list[Any], second: list[Any]) -> bool:
    """Return whether two lists of records hold the same numbers."""
    first_fields = fields_of(first)
    second_fields = fields_of(second)
    if first_fields.keys() != second_fields.keys():
        return False
    return all(np.array_equal(array, second_fields[path], equal_nan=True) for path, array in first_fields.items())
