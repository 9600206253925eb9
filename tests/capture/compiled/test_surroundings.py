"""A compiled call under settings and inside code that Dynamo's guards know nothing of."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from dpgrad import DpgradError, PrivacyWarning, register_grad_sampler
from tests.oracle import assert_exact, privatize, squared_error
from tests.toy_models import Lambda, mlp, reals

STANCES = [
    {"stance": "eager_then_compile"},
    {"stance": "aot_eager_then_compile"},
    {"force_backend": "eager"},
    {"skip_guard_eval_unsafe": True},
]


@pytest.mark.parametrize("keywords", STANCES, ids=str)
def test_stance_that_would_bypass_the_proof_runs_eagerly(keywords, compiler):
    with torch.compiler.set_stance(**keywords):
        assert_exact(mlp(), [reals(5, 4)])
    assert not compiler.graphs
    assert "set_stance" in compiler.notes[0]


def test_hook_for_all_modules_that_is_added_later_is_run(compiler):
    model, _, loader = privatize(mlp(), [reals(5, 4)])
    (x,) = next(iter(loader))
    model(x)
    with (
        nn.modules.module.register_module_forward_hook(lambda layer, args, out: out - out.mean(0)),
        pytest.raises(DpgradError, match="cannot be split by record"),
    ):
        squared_error(model, x).backward()
    assert compiler.calls == 1


@pytest.mark.parametrize("is_late", [False, True])
def test_layer_that_is_handed_to_a_compiled_module_keeps_its_sampler(is_late, compiler):
    class Head(nn.Linear):
        pass

    calls = []

    def sampler(layer, activations, backprops):
        calls.append(layer)
        return {layer.weight: torch.einsum("bo,bi->boi", backprops, activations[0])}

    def forward(m, x):
        torch._dynamo.graph_break()
        return m.block(x, m.head)

    block = Lambda(lambda m, x, head: head(m.a(x)), a=nn.Linear(4, 4))
    model, optimizer, loader = privatize(Lambda(forward, block=block, head=Head(4, 4, False)).double(), [reals(5, 4)])
    (x,) = next(iter(loader))
    if is_late:
        model(x)
    register_grad_sampler(Head)(sampler)
    squared_error(model, x).backward()
    optimizer.step()
    assert calls
    assert compiler.calls == is_late


# --- What a compiled module does to its arguments ---


def eager_parent(outer, inner):
    """Return a model that runs `outer(module, hidden)` eagerly. The module runs `inner(module, hidden)` compiled."""

    def forward(m, x):
        torch._dynamo.graph_break()
        return outer(m.inner, m.first(x))

    return Lambda(forward, first=nn.Linear(4, 4), inner=Lambda(inner, a=nn.Linear(4, 4))).double()


@pytest.mark.parametrize("has_graph", [False, True])
@pytest.mark.parametrize("is_removed", [False, True])
def test_hook_on_an_argument_gets_the_gradient_of_all_its_uses(has_graph, is_removed, compiler):
    def inner(m, h, handles):
        handles.append(h.register_hook(lambda grad: -grad))
        return m.a(h) if has_graph else h

    def outer(module, h):
        handles = []
        out = h + module(h, handles)
        if is_removed:
            handles[0].remove()
        return module.a(out)

    assert_exact(eager_parent(outer, inner), [reals(5, 4)])
    assert bool(compiler.calls) == has_graph


def test_attributes_of_an_argument_pass_in_and_out(compiler):
    def inner(m, h):
        h.outer_scale = 3
        return m.a(h) * getattr(h, "inner_scale", 1)

    def outer(module, h):
        h.inner_scale = 2
        out = module(h) * getattr(h, "outer_scale", 1)
        assert set(vars(h)) == {"inner_scale", "outer_scale"}
        return out

    assert_exact(eager_parent(outer, inner), [reals(5, 4)])
    assert compiler.calls


# --- A model that differentiates one of its own modules ---


def differentiating(gradient_of):
    """Return a model that adds `gradient_of(inner, x)` to its input."""
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return Lambda(lambda m, x: m.out(x + gradient_of(m.inner, x)), inner=inner, out=nn.Linear(4, 4)).double()


def of_a_shared_leaf(inner, x):
    shift = torch.zeros(4, dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad(inner(x + shift).sum(), shift)[0]


def mean_from_a_hook(inner, x, is_late=False):
    leaf = x.detach().clone().requires_grad_()
    hooked = leaf * 1
    means = []
    out = inner(hooked) if is_late else None
    hooked.register_hook(lambda grad: means.append(grad.mean(0)))
    torch.autograd.grad((out if is_late else inner(hooked)).sum(), leaf)
    return means[0]


def of_its_own_leaf(inner, x):
    leaf = x.detach().clone().requires_grad_()
    inner(leaf).sum().backward(inputs=[leaf])
    return leaf.grad


@pytest.mark.parametrize("gradient_of", [of_a_shared_leaf, mean_from_a_hook])
def test_gradient_that_mixes_records_is_refused(gradient_of, compiler):
    model, _, loader = privatize(differentiating(gradient_of), [reals(5, 4)])
    with pytest.raises(DpgradError, match="cannot be split by record"):
        squared_error(model, *next(iter(loader))).backward()


def test_gradient_hook_that_is_added_after_the_compiled_call_is_reported(compiler):
    model = differentiating(lambda inner, x: mean_from_a_hook(inner, x, is_late=True))
    model, optimizer, loader = privatize(model, [reals(5, 4)])
    squared_error(model, *next(iter(loader))).backward()
    with pytest.warns(PrivacyWarning, match="backward pass through compiled code"):
        optimizer.step()


def test_gradient_of_a_records_own_leaf_is_checked(compiler):
    assert_exact(differentiating(of_its_own_leaf), [reals(5, 4)])
    assert compiler.calls == 1


def test_forward_mode_gradient_is_kept(compiler):
    def tangent(m, x):
        torch._dynamo.graph_break()
        with forward_ad.dual_level():
            return m.out(forward_ad.unpack_dual(m.inner(forward_ad.make_dual(x, x.sin()))).tangent)

    assert_exact(Lambda(tangent, inner=nn.Sequential(nn.Tanh()), out=nn.Linear(4, 4)).double(), [reals(5, 4)])
