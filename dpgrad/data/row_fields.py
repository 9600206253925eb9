"""The structure of a dataset's row as `PadCollate` sees it: which values are fields, and which hold fields.

A list can be either. A list of numbers or of strings is one field, and any other list holds a field at each position.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from dpgrad.errors import InvalidArgumentError


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, an array of numbers, or nested lists of numbers.

    A list is judged by its first item, and an empty one counts as numeric.
    """
    if isinstance(value, list):
        if not value:
            return True
        first = value[0]
        return isinstance(first, Number | np.bool_ | list) and is_numeric(first)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"  # Boolean, signed, unsigned, float or complex.
    return isinstance(value, Tensor | Number)


def is_text(value: Any) -> bool:
    """Return whether `value` is a list of one or more strings or bytes."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, str | bytes) for item in value)


def keys_of(value: Any) -> list[Any] | None:
    """Return the keys or positions of a container of fields, or None if `value` is a single field."""
    if isinstance(value, Mapping):
        return list(value)
    is_list_of_fields = isinstance(value, list) and not is_numeric(value) and not is_text(value)
    if isinstance(value, tuple) or is_list_of_fields:
        return list(range(len(value)))
    return None


def common_keys(values: list[Any], where: str) -> list[Any] | None:
    """Return the keys of the first of `values`, and refuse the others if theirs differ in more than order."""
    keys = keys_of(values[0])
    expected = set(keys or ())
    for value in values:
        own_keys = keys_of(value)
        if set(own_keys or ()) != expected:
            raise InvalidArgumentError(
                f"Records differ in the fields of {where}: {keys} and {own_keys}. Give every record the same structure."
            )
    return keys


def with_structure_of(container: Any, keys: list[Any], columns: list[Any]) -> Any:
    """Return `columns` under `keys`, in a dict, named tuple, list or tuple, whichever `container` is."""
    if isinstance(container, Mapping):
        return dict(zip(keys, columns, strict=True))
    if hasattr(container, "_fields"):
        return type(container)(*columns)
    return columns if isinstance(container, list) else tuple(columns)


def describe(path: tuple[Any, ...]) -> str:
    """Return how an error names the value at `path` in a row, such as `row['image'][0]`."""
    if not path:
        return "the row"
    return "row" + "".join(f"[{key!r}]" for key in path)
