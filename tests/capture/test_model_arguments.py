"""Arguments of a model that are not one row for each record: packed, flat, shared by all records or written to."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import dpgrad
from tests.capture.cases import T, linear, tokens
from tests.oracle import assert_exact, assert_same, one_record_grads, privatize, squared_error
from tests.routes import assert_routes, watching
from tests.toy_models import Lambda, reals

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")


def test_packed_sequence_as_the_models_argument_is_exact():
    model, x, lengths = nn.GRU(6, 5).double(), reals(4, T, 6), torch.tensor([2, 4, 1, 3])

    def loss(model, x, lengths):
        return model(rnn.pack_padded_sequence(x, lengths.cpu(), True, False))[1].square().mean()

    assert_exact(model, [x, lengths], loss, drawn=False, routes={})
    assert_exact(model, [x, lengths], loss, drawn=True, routes={})


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_flat_ids_and_offsets_as_the_models_arguments_are_exact(mode):
    model = nn.EmbeddingBag(6, 3, mode=mode).double()
    bags = [torch.tensor(bag) for bag in ([1, 1, 4], [2], [5, 0, 5, 5])]
    expected = [torch.autograd.grad(squared_error(model, bag[None]), model.weight)[0] for bag in bags]
    with watching() as routes:
        squared_error(dpgrad.GradSampleModule(model), torch.cat(bags), torch.tensor([0, 3, 4])).backward()
    assert_routes(model, routes, {}, size=3)
    assert_same({"weight": model.weight.grad_sample}, {"weight": torch.stack(expected)})


@pytest.mark.parametrize("drawn", [True, False])
@pytest.mark.parametrize("size", [3, T])
@pytest.mark.parametrize("shared", [torch.linspace(0, 1, T), torch.ones(T, T).triu(), torch.eye(T).flip(0)])
def test_argument_that_all_records_share_may_come_first(shared, size, drawn):
    model = Lambda(lambda m, shared, x: m.a(shared.expand(T, T).softmax(0) @ x), a=linear()).double()
    assert_exact(model, tokens(size), lambda m, x: squared_error(m, shared.to(x), x), drawn=drawn, routes={})


def test_argument_once_seen_to_be_shared_stays_so_when_the_batch_has_its_size():
    model, prototypes = Lambda(lambda m, x, keys: m.a(x) @ keys.T, a=linear()).double(), reals(T, 6)
    x = reals(T, 6)
    expected = one_record_grads(model, lambda m, x: squared_error(m, x, prototypes), [x])
    wrapped = dpgrad.GradSampleModule(model)
    wrapped(reals(3, 6), prototypes)
    squared_error(wrapped, x, prototypes).backward()
    assert_same({name: p.grad_sample for name, p in model.named_parameters()}, expected)


def test_writes_into_an_argument_reach_the_caller():
    model, _, loader = privatize(Lambda(lambda m, x, out: m.a(out.copy_(x)), a=linear()).double(), [reals(3, 6)])
    (x,), out = next(iter(loader)), reals(3, 6)
    model(x, out)
    assert torch.equal(out, x)
