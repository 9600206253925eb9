"""The checks of numeric arguments."""

import math

import numpy as np
import pytest
import torch

from dpgrad._base.checks import finite_number, positive_integer
from dpgrad.errors import InvalidArgumentError


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), torch.tensor([2.0])])
def test_any_real_number_becomes_a_float(value):
    result = finite_number("x", value)
    assert type(result) is float and result == 2


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, True, "1", None, 1j, torch.ones(2)])
@pytest.mark.parametrize(("zero", "allowed"), [(False, " above 0"), (True, ", 0 or more")])
def test_anything_else_is_refused_with_the_allowed_range(value, zero, allowed):
    with pytest.raises(InvalidArgumentError, match=f"^x must be a finite number{allowed}, not "):
        finite_number("x", value, zero=zero)


def test_zero_is_accepted_only_on_request():
    assert finite_number("x", 0, zero=True) == 0
    with pytest.raises(InvalidArgumentError):
        finite_number("x", 0.0)


def test_a_numpy_integer_becomes_an_int():
    result = positive_integer("n", np.int64(1))
    assert type(result) is int and result == 1


@pytest.mark.parametrize("value", [0, -1, 1.0, True, "1"])
def test_only_whole_numbers_from_one_are_positive_integers(value):
    with pytest.raises(InvalidArgumentError, match=r"^n must be a whole number, 1 or more, not "):
        positive_integer("n", value)
