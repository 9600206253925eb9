"""What the code around a compiled graph may do with its arguments and its results."""

import pytest
import torch
from torch import nn

from dpgrad import DpgradError
from tests.oracle import assert_exact, privatize, squared_error
from tests.toy_models import Lambda, reals

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

VIEWS = {
    "two columns": lambda h: (h[:, 0], h[:, 1]),
    "itself and a slice": lambda h: (h, h[:, :2]),
    "columns and another result": lambda h: (h.exp(), h[:, 0], h[:, 1]),
    "after a write": lambda h: (h.relu_(), h[:, :2]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_gradients_come_back_through_views_of_a_layers_result(name, compiler):
    compiler.inner = "aot_eager"
    model = Lambda(lambda m, x: VIEWS[name](m.a(x)), a=nn.Linear(4, 4)).double()
    assert_exact(model, [reals(5, 4)], lambda model, x: sum(out.sin().mean() for out in model(x)))
    compiler.assert_whole()
