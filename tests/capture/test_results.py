"""What the training loop gets from the loader and from a model behaves as it does in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops import assert_right
from tests.oracle import privatize
from tests.toy_models import Lambda, mlp, table


@torch.library.custom_op("dpgrad_tests::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.numpy().sum() + sum(x.flatten().tolist()))


def test_tensors_can_be_shown_copied_and_converted():
    model, _, loader = privatize(mlp(), table())
    x, y = next(iter(loader))
    out = model(x)
    with pytest.raises(RuntimeError, match="requires grad"):
        out.numpy()
    assert "grad_fn" in repr(out)
    assert y.tolist() == [label.item() for label in y]
    x.numpy()[0, 0] = 7
    assert x[0, 0] == 7
    assert copy.deepcopy(x).data_ptr() != copy.copy(x).data_ptr() == x.data_ptr()
    assert total(x).item() == pytest.approx(2 * x.sum().item())
    doubled = (2 * y).tolist()
    assert y.map_(y, lambda a, b: a + b) is y
    assert y.tolist() == doubled
    assert out.detach_() is out
    assert not out.requires_grad
    with torch.inference_mode():
        assert model(x * 2).softmax(1).shape == (12, 3)


def with_features(m, x):
    m.kept = m.a(x)
    return m.b(m.kept), m.kept, m.kept[:, :2]


def reversing_hook(model, x, y):
    out, features, _ = model(x)
    features.register_hook(lambda grad: -grad)
    F.cross_entropy(out, y).backward()


def gradient_of_features(model, x, y):
    out, features, _ = model(x)
    (grad,) = torch.autograd.grad(F.cross_entropy(out, y) + features.mean(), features)
    features.backward(grad)


def retained_gradient(model, x, y):
    out, features, _ = model(x)
    features.retain_grad()
    F.cross_entropy(out, y).backward(retain_graph=True)
    features.backward(features.grad)


@pytest.mark.parametrize("step", [reversing_hook, gradient_of_features, retained_gradient])
def test_result_from_which_another_was_computed_gets_that_ones_gradient(step):
    assert_right(Lambda(with_features, a=nn.Linear(4, 4), b=mlp()).double(), step, table())


def write_to_view(model, x, y):
    out, view = model(x)
    view.mul_(x[:, :2])
    F.cross_entropy(out, y).backward()


def write_to_base(model, x, y):
    out, view = model(x)
    out.mul_(x[:, :3])
    view.square().mean().backward()


@pytest.mark.parametrize("step", [write_to_view, write_to_base])
def test_write_to_one_result_reaches_another_that_shares_its_memory(step):
    assert_right(Lambda(lambda m, x: (out := m.a(x), out[:, :2]), a=mlp()), step, table())


def test_write_to_the_result_reaches_what_the_model_has_kept():
    def step(model, x, y):
        model(x)[:, :2].mul_(x[:, :2])
        F.cross_entropy(model.kept, y).backward()

    assert_right(keeping_its_result(), step, table())


def keeping_its_result():
    return Lambda(lambda m, x: (setattr(m, "kept", m.a(x)), m.kept)[1], a=mlp())


def hook_then_write(model, x, y):
    out = model(x)
    out.register_hook(lambda grad: -grad)
    out += 1
    F.cross_entropy(out, y).backward()


def gradient_through_the_original(model, x, y):
    out = model(x)
    out.backward(torch.autograd.grad(F.cross_entropy(model.kept, y), out)[0])


def write_after_a_checkpoint(model, x, y):
    out = checkpoint(model, x.requires_grad_(), use_reentrant=True)
    out /= 2
    F.cross_entropy(out, y).backward()
    assert not torch.detach_(model(x)).requires_grad


@pytest.mark.parametrize("step", [hook_then_write, gradient_through_the_original, write_after_a_checkpoint])
def test_result_behaves_as_the_tensor_that_the_model_returned(step):
    assert_right(keeping_its_result(), step, table())


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def labelled(out):
    out.logits = out.detach()
    return out


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda out: Attributes(logits=out), lambda result: result.logits),
        (lambda out: Pair(out, None), lambda result: result[0]),
        (labelled, lambda result: result + 0 * result.logits),
    ],
)
def test_result_of_an_unusual_type_stays_as_it_is(wrap, unwrap):
    model = Lambda(lambda m, x: wrap(m.a(x)), a=mlp())
    assert_right(model, lambda m, x, y: F.cross_entropy(unwrap(m(x)), y).backward(), table())
