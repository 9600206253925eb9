"""The routes of models that the table in `cases.py` cannot hold, in the words of `tests/routes.py`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import dpgrad
from tests.capture.cases import T, encoder_layer, linear
from tests.oracle import assert_same, one_record_grads, squared_error
from tests.routes import assert_routes, watching
from tests.toy_models import Lambda, randomized, reals

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")


@pytest.mark.parametrize("size", [3, T])
@pytest.mark.parametrize("build", [lambda: Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(6, 5)), encoder_layer])
def test_declared_time_first_input_is_exact(build, size):
    model, x = randomized(build()), reals(T, size, 6)
    expected = one_record_grads(model, squared_error, [x], axis=1)
    with watching() as routes:
        squared_error(dpgrad.GradSampleModule(model, batch_first=False), x).backward()
    assert_routes(model, routes, {}, size)
    assert_same({name: p.grad_sample for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("reparametrize", [nn.utils.weight_norm, lambda a: prune.l1_unstructured(a, "weight", 0.3)])
@pytest.mark.parametrize("size", [3, T])
def test_weight_made_by_a_hook_on_the_root_is_exact(reparametrize, size):
    model, x = reparametrize(linear(6, T).double()), reals(size, 6)
    names, parameters = zip(*model.named_parameters(), strict=True)
    singles = [torch.autograd.grad(squared_error(model, row[None]), parameters) for row in x]
    with watching() as routes:
        squared_error(dpgrad.GradSampleModule(model), x).backward()
    # The pruning mask has T rows, which are wrongly guessed to be the records' when T equals B.
    assert_routes(model, routes, {"weight*": "layer derived looped?" if size == T else "layer derived"}, size)
    expected = {name: torch.stack(grads) for name, grads in zip(names, zip(*singles, strict=True), strict=True)}
    assert_same({name: p.grad_sample for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_record_that_is_not_finite_spoils_no_other_in_a_call_without_a_rule(value):
    x = reals(5, T, 6)
    x[2, 1, 0] = value
    model = Lambda(lambda m, x: torch.linalg.vecdot(x, m.w), w=(6,)).double()
    expected = one_record_grads(model, squared_error, [x])["w"]
    with watching() as routes:
        squared_error(dpgrad.GradSampleModule(model), x).backward()
    assert_routes(model, routes, {"w": "fallback"}, size=5)
    assert model.w.grad_sample.isfinite().all(1).tolist() == [True, True, False, True, True]
    assert_same({"w": model.w.grad_sample[[0, 1, 3, 4]]}, {"w": expected[[0, 1, 3, 4]]})
