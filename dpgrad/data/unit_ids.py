"""Reading the ids of a `PrivacyUnit`, from whichever kind of column holds them.

An error says in which row a fault is, and never quotes an id.
"""

import math
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
from torch import Tensor

from dpgrad.data.repeats import Indices
from dpgrad.errors import InvalidArgumentError

#: The kinds of id. Two kinds cannot be mixed, because 7 and "7" may be one person, and would count as two.
_KINDS: dict[str, tuple[type, ...]] = {
    "a number": (Real, Decimal),
    "a string": (str,),
    "a byte string": (bytes,),
    "a UUID": (UUID,),
}
#: The methods that give a column's values in order of position: Arrow's, NumPy's, pandas' and torch's, and Polars'.
_TO_LIST = ("to_pylist", "tolist", "to_list")
#: pandas' markers of a missing value go by the names of their types, so that pandas need not be imported.
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")


def numbered(ids: Any) -> Indices:
    """Return a number for each of `ids`. Equal ids get the same number, from 0 in order of first appearance."""
    values = _values_of(ids)
    _check_types(values)
    number_of: dict[Any, int] = {}
    numbers = np.array([number_of.setdefault(value, len(number_of)) for value in values], dtype=np.int64)
    is_missing = np.array([_is_missing(value) for value in number_of], dtype=bool)
    if is_missing.any():
        raise _missing_error(np.flatnonzero(is_missing[numbers]).tolist())
    return numbers


def _values_of(ids: Any) -> list[Any]:
    """Return `ids` as a list of Python values, by position. The labels in a pandas index play no part."""
    if isinstance(ids, (Mapping, Set, bytes)) or not isinstance(ids, Iterable):
        raise InvalidArgumentError(
            f"ids must be a list, an array, a tensor or a column with an id for each row, not {type(ids).__name__}."
        )
    shape = tuple(getattr(ids, "shape", (None,)))
    if shape[1:] == (1,):
        ids = ids[:, 0] if isinstance(ids, Tensor) else np.asanyarray(ids)[:, 0]
    elif len(shape) != 1:
        raise InvalidArgumentError(f"ids has the shape {shape}. Pass one column, with an id for each row.")
    to_list = next((getattr(ids, name) for name in _TO_LIST if hasattr(ids, name)), None)
    values = list(ids) if to_list is None else to_list()
    if all(kind in (int, str) for kind in set(map(type, values))):
        return values
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    """Return the Python value in a scalar of torch, NumPy or Arrow. Two equal tensors would count as two ids."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and math.prod(value.shape) == 1:
        return None if value is np.ma.masked else value.item()
    return value.as_py() if hasattr(value, "as_py") else value


def _check_types(values: list[Any]) -> None:
    """Raise unless all `values` that are not missing are of one kind."""
    types = set(map(type, values))
    if len(types) == 1 and _kind_of(*types) is not None:
        return
    first_rows: dict[str, int] = {}
    missing_rows = []
    for row, value in enumerate(values):
        kind = _kind_of(type(value))
        if _is_missing(value):
            missing_rows.append(row)
        elif kind is None:
            raise InvalidArgumentError(
                f"The id of row {row} is of type {type(value).__name__}. Ids must be numbers or strings. "
                "If an id has several parts, join them into one string."
            )
        else:
            first_rows.setdefault(kind, row)
    if missing_rows:
        raise _missing_error(missing_rows)
    if len(first_rows) > 1:
        found = ", and ".join(f"row {row} has {kind}" for kind, row in first_rows.items())
        raise InvalidArgumentError(
            f"The ids are of mixed types: {found}. The rows of one unit could then count as two units, as with 7 and "
            "'7'. Convert all ids to one type."
        )


def _kind_of(value_type: type) -> str | None:
    """Return the key in `_KINDS` of a type. A bool has none: such a column is a mask that was passed by mistake."""
    if value_type is bool:
        return None
    return next((kind for kind, types in _KINDS.items() if issubclass(value_type, types)), None)


def _is_missing(value: Any) -> bool:
    if isinstance(value, (str, bytes)):
        return not value.strip()
    if isinstance(value, (float, Decimal)):
        return not math.isfinite(value)
    return type(value).__name__ in _MISSING_TYPES


def _missing_error(rows: list[int]) -> InvalidArgumentError:
    others = f", and so are {len(rows) - 1:,} more" if len(rows) > 1 else ""
    return InvalidArgumentError(
        f"The id of row {rows[0]} is missing (None, NaN or empty){others}. A row without an id may belong to any "
        "unit, which would then be protected less. Fill in the ids, or remove those rows from the dataset and the ids."
    )
