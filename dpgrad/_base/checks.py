"""Checks of the numbers that users pass."""

import math
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from dpgrad.errors import InvalidArgumentError


def finite_number(name: str, value: Any, *, zero: bool = False) -> float:
    """Return `value` as a float. It must be finite and above 0, or at least 0 with `zero`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not (0 <= float(value) < math.inf and (value or zero)):
        raise InvalidArgumentError(
            f"{name} must be a finite number{', 0 or more' if zero else ' above 0'}, not {value!r}."
        )
    return float(value)


def positive_integer(name: str, value: Any) -> int:
    """Return `value` as an int. It must be a whole number, 1 or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InvalidArgumentError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)
