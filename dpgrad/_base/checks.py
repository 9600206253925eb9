"""Checks of the numbers that users pass as arguments. Each raises `InvalidArgumentError` with the argument's name."""

import math
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from dpgrad.errors import InvalidArgumentError


def finite_number(name: str, value: Any, *, zero: bool = False) -> float:
    """Return the argument called `name` as a float. It must be finite and above 0, or may also be 0 with `zero`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_in_range = is_number and 0 <= float(value) < math.inf  # NaN fails both comparisons.
    if not is_in_range or (value == 0 and not zero):
        allowed = "a finite number, 0 or more" if zero else "a finite number above 0"
        raise InvalidArgumentError(f"{name} must be {allowed}, not {value!r}.")
    return float(value)


def positive_integer(name: str, value: Any) -> int:
    """Return the argument called `name` as an int. It must be a whole number, 1 or more."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or int(value) < 1:
        raise InvalidArgumentError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)
