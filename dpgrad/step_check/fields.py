"""Reading, copying and rescaling the fields of one record."""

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


def _is_field(value: Any) -> bool:
    is_list = isinstance(value, list) and all(isinstance(item, Number) for item in value)
    return is_list or children(value) is None


def fields_of(value: Any, path: Path = ()) -> dict[Path, NDArray[Any]]:
    """Return the numbers in a record, field by field. Text counts as its bytes."""
    if not _is_field(value):
        items = (children(value) or {}).items()
        return {place: array for key, item in items for place, array in fields_of(item, (*path, key)).items()}
    if isinstance(value, Tensor) and value.layout is torch.strided:
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    elif isinstance(value, str):
        value = np.frombuffer(value.encode(errors="replace"), np.uint8)
    if not isinstance(value, (np.ndarray, np.generic, list, Number)):
        return {}
    array = np.array(value)
    return {path: array} if array.dtype.kind in "biuf" else {}


def scalable_entries(arrays: list[NDArray[Any]]) -> NDArray[np.bool_] | bool:
    """Return which numbers of a field stay valid when they are rescaled, given that field of several records."""
    if any(array.dtype.kind != "f" for array in arrays):
        return False
    if arrays[0].ndim > 1:
        # Two values make a mask or a one-hot label.
        return len(np.unique(np.concatenate([np.unique(array)[:3] for array in arrays]))) > 2
    # Whole numbers may be labels, lengths or categories, also in some columns of a table's row.
    fractional = [array != np.round(array) for array in arrays]
    if len({array.shape for array in arrays}) == 1:
        return np.any(fractional, axis=0)
    return any(places.any() for places in fractional)


def copy_record(value: Any, factors: dict[Path, Any], path: Path = ()) -> Any:
    """Return a copy of a record, which the loop may write to, with each field in `factors` multiplied by its own."""
    if not _is_field(value):
        items = (children(value) or {}).items()
        return replaced(value, {key: copy_record(item, factors, (*path, key)) for key, item in items})
    if isinstance(value, Tensor):
        own = value.detach().clone()
        if path in factors:
            own.mul_(torch.as_tensor(factors[path], device=own.device))
        return own.requires_grad_(value.requires_grad)
    if path not in factors:
        return copy.copy(value) if isinstance(value, (np.ndarray, list)) else value
    scaled = (np.asarray(value) * factors[path]).astype(np.asarray(value).dtype)
    return scaled if isinstance(value, (np.ndarray, np.generic)) else scaled.tolist()


def unpadded_size(array: NDArray[Any]) -> int:
    return int(np.count_nonzero(array != array.flat[-1])) + 1 if array.size else 0


def are_equal(first: list[Any], second: list[Any]) -> bool:
    one, other = fields_of(first), fields_of(second)
    return one.keys() == other.keys() and all(np.array_equal(one[path], other[path], equal_nan=True) for path in one)
