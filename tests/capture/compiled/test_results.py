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


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_result_that_changes_before_the_step_is_refused_if_gradients_read_it(backend, compiler):
    compiler.inner = backend

    def with_features(m, x):
        features = m.a(x).sin()
        return m.b(features), features.detach()

    model = Lambda(with_features, a=nn.Linear(4, 80), b=nn.Linear(80, 80)).double()
    model, optimizer, loader = privatize(model, [reals(5, 4)])
    out, features = model(*next(iter(loader)))
    out.square().mean().backward()
    features -= features.mean(0)
    with pytest.raises(DpgradError, match=r"b\.weight was changed in place"):
        optimizer.step()
    compiler.assert_whole()


def test_ids_that_change_before_the_backward_pass_are_refused(compiler):
    model, _, loader = privatize(nn.Sequential(nn.Embedding(9, 4)).double(), [torch.randint(9, (5, 3))])
    (ids,) = next(iter(loader))
    loss = squared_error(model, ids)
    ids.copy_(ids.flip(0))
    with pytest.raises(DpgradError, match="changed in place before backward"):
        loss.backward()
    compiler.assert_whole()


@pytest.mark.parametrize("is_before_backward", [True, False])
def test_result_that_the_backend_has_merged_with_a_saved_tensor_is_not_changed_unnoticed(is_before_backward, compiler):
    def without_copies(graph, examples):
        """Do as Inductor may: take a result that is a copy from the memory of its original."""
        for node in graph.graph.find_nodes(op="call_method", target="clone"):
            node.target = "detach"
        graph.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def with_features(m, x):
        features = m.a(x).sin()
        return m.b(features), features.detach().clone()

    compiler.inner = without_copies
    model = Lambda(with_features, a=nn.Linear(4, 80), b=nn.Linear(80, 80)).double()
    model, optimizer, loader = privatize(model, [reals(5, 4)])
    out, features = model(*next(iter(loader)))
    loss = out.square().mean()
    if not is_before_backward:
        loss.backward()
    features -= features.mean(0)
    with pytest.raises(DpgradError, match="changed in place"):
        loss.backward() if is_before_backward else optimizer.step()
    compiler.assert_whole()


def test_result_with_guessed_rows_may_be_used_across_them(compiler):
    def with_positions(m, x):
        return m.a(x), m.table(torch.zeros_like(x[:, 0], dtype=torch.int64))

    def loss(model, x):
        out, positions = model(x)
        return (out + positions.mean(0)).square().mean()

    assert_exact(Lambda(with_positions, a=nn.Linear(4, 4), table=nn.Embedding(2, 4)).double(), [reals(5, 4)], loss)


def test_mean_of_guessed_rows_is_a_shared_term_as_in_eager_mode(compiler):
    model = Lambda(lambda m, x: m.a(x).mean() + m.token.expand(x.size(0), -1).mean(), a=nn.Linear(4, 4), token=(1, 4))
    assert_exact(model.double(), [reals(5, 4)], lambda model, x: model(x))
