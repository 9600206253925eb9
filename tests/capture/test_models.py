"""Models must train exactly as they are, by the route that the manual promises, and with no remark."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

import dpgrad
from tests.capture.case_routes import LEAVES_TORCH, routes_of
from tests.capture.cases import CASES, T, encoder_layer, linear, tokens
from tests.oracle import (
    assert_exact,
    assert_exact_on_draws,
    assert_same,
    charging,
    one_record_grads,
    privatize,
    squared_error,
)
from tests.routes import assert_routes, watching
from tests.toy_models import Lambda, randomized, reals

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")


@pytest.mark.parametrize(("size", "drawn"), [(5, True), (T, False), (T, True), (2, False), (1, True)])
@pytest.mark.parametrize("name", CASES)
def test_private_step_matches_one_record_autograd(name, size, drawn):
    build, make_batch = CASES[name]
    model, batch = randomized(build()), make_batch(size)
    assert_exact(model, batch, drawn=drawn, routes=routes_of(name, size), unchecked=name in LEAVES_TORCH)


@pytest.mark.parametrize("name", CASES)
def test_poisson_draws_match_one_record_autograd_and_are_charged_at_their_rate(name):
    build, make_batch = CASES[name]
    model, dataset = randomized(build()), make_batch(8)
    assert_exact_on_draws(model, dataset, routes=partial(routes_of, name), unchecked=name in LEAVES_TORCH)


@pytest.mark.parametrize("name", CASES)
def test_grad_sample_matches_one_record_autograd_and_outputs_are_unchanged(name):
    build, make_batch = CASES[name]
    model, batch = randomized(build()), make_batch(3)
    expected, output = one_record_grads(model, squared_error, batch), model(*batch)
    wrapped = dpgrad.GradSampleModule(model)
    torch.testing.assert_close(wrapped(*batch), output, rtol=1e-12, atol=1e-12)
    with watching() as routes:
        squared_error(wrapped, *batch).backward()
    assert_routes(model, routes, routes_of(name, 3), 3)
    found = {name: p.grad_sample for name, p in wrapped.named_parameters() if p.requires_grad}
    assert_same(
        {name: torch.zeros_like(expected[name]) if grad is None else grad for name, grad in found.items()}, expected
    )


@pytest.mark.parametrize("name", CASES)
def test_empty_batch_gives_a_step_of_noise_alone(name):
    build, make_batch = CASES[name]
    batch = make_batch(2)
    with charging(1, 1.0, drawn=False, unchecked=name in LEAVES_TORCH) as engine:
        model, optimizer, _ = privatize(randomized(build()), batch, engine=engine)
        squared_error(model, *[tensor[:0] for tensor in batch]).backward()
        optimizer.step()
    assert all(p.grad.eq(0).all() for p in model.parameters() if p.requires_grad)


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


@pytest.mark.parametrize(
    "build",
    [
        lambda: Lambda(lambda m, x: F.dropout(F.dropout(x) * m.w + m.w) @ F.dropout(m.v), w=(6,), v=(6, 3)),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True),
        lambda: Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(6, 5, 2, dropout=0.5, batch_first=True)),
        lambda: parametrizations.spectral_norm(linear()),
    ],
)
def test_dropout_masks_and_buffer_updates_are_those_of_the_plain_model(build):
    model, x = randomized(build()), reals(5, T, 6)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    terms = (plain(x) - 0.3).square().flatten(1).mean(1)
    singles = [torch.autograd.grad(term, list(plain.parameters()), retain_graph=True) for term in terms]
    torch.manual_seed(1)
    squared_error(dpgrad.GradSampleModule(model), x).backward()
    assert_same(
        {index: p.grad_sample for index, p in enumerate(model.parameters())},
        {index: torch.stack(grads) for index, grads in enumerate(zip(*singles, strict=True))},
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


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


def test_empty_batch_keeps_its_graph_through_a_submodule_without_parameters():
    model = Lambda(lambda m, x: m.a(x), a=linear(), criterion=nn.CrossEntropyLoss()).double()
    with charging(1, 1.0, drawn=False) as engine:
        model, optimizer, _ = privatize(model, [reals(2, 6)], noise=1.0, engine=engine)
        loss = model.criterion(model(reals(0, 6)), torch.zeros(0).long())
        loss.backward()
        optimizer.step()
    assert loss == 0
    assert model.a.weight.grad.all()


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


def test_ctc_loss_takes_an_empty_batch():
    none = torch.zeros(0).long()
    with charging(1, 1.0, drawn=False) as engine:
        model, optimizer, _ = privatize(linear().double(), [reals(2, T, 6)], noise=1.0, engine=engine)
        nn.CTCLoss()(model(reals(0, T, 6)).log_softmax(2).transpose(0, 1), none.view(0, 2), none, none).backward()
        optimizer.step()
    assert model.weight.grad.all()
