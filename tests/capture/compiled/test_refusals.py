"""Compiled mode refuses and reports all that eager mode does, also where a graph was sound when it was proved."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import DpgradError, PrivacyWarning
from dpgrad.tracing.storage import tag_of
from tests.capture import test_losses
from tests.capture import test_refusals as eager
from tests.capture.compiled.compiling import always_compiling
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize, record_norms, squared_error
from tests.toy_models import Lambda, mlp, reals


def around(function, **parts):
    """Return a model with `function(model, hidden)` between two linear layers."""
    return Lambda(lambda m, x: m.b(function(m, m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4), **parts).double()


def remarks_of(model, loss, records=40, batch_size=8, **options):
    """Train for an epoch of Poisson draws, and return what the ledger says was broken."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    generator = torch.Generator().manual_seed(0)
    data = [reals(records, 4)]
    model, optimizer, loader = privatize(
        model, data, batch_size=batch_size, engine=engine, noise_generator=generator, **options
    )
    with warnings.catch_warnings(action="ignore", category=PrivacyWarning):
        for (x,) in loader:
            optimizer.zero_grad()
            loss(model, x).backward()
            optimizer.step()
    return engine.ledger.broken


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("name", eager.MIXERS)
def test_layer_that_mixes_records_is_named(name, compiler):
    eager.test_layer_that_mixes_records_is_named(name, place=1, drawn=True, size=4)
    assert compiler.warnings
    assert not compiler.graphs


@pytest.mark.parametrize("name", eager.LOSSES)
def test_loss_that_is_not_a_sum_over_records_is_refused(name, compiler):
    eager.test_loss_that_is_not_a_sum_over_records_is_refused(name)


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("update", eager.test_records_never_reach_a_buffer_or_parameter.pytestmark[1].args[1])
def test_records_never_reach_a_buffer_or_parameter(update, compiler):
    eager.test_records_never_reach_a_buffer_or_parameter(update, grad=True)


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize(
    "test",
    [
        eager.test_undeclared_time_first_input_is_refused,
        eager.test_concatenated_rows_that_are_centred_together_are_refused,
        eager.test_parameter_in_a_custom_function_is_named_and_the_rest_cannot_be_stepped_on,
        eager.test_max_norm_is_refused_when_set_later,
        eager.test_token_mean_through_item_is_refused_in_the_model_and_reported_outside,
        eager.test_read_that_was_harmless_at_first_is_checked_again,
        eager.test_batches_of_text_from_two_draws_are_not_taken_for_one,
        eager.test_buffer_that_the_training_loop_replaces_by_records_stops_the_step,
    ],
)
def test_other_refusals_hold(test, compiler):
    test()


def test_argument_that_changes_before_the_step_is_refused(compiler):
    model, optimizer, loader = privatize(nn.Sequential(nn.Linear(80, 80)).double(), [reals(5, 80)])
    (x,) = next(iter(loader))
    squared_error(model, x).backward()
    x.zero_()
    with pytest.raises(DpgradError, match="changed in place"):
        optimizer.step()
    compiler.assert_whole()


# --- A model that changes ---


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4).eval()
        self.last = nn.Linear(4, 4)
        self.axis = 1

    def forward(self, x, step):
        hidden = self.norm(self.first(x)).softmax(self.axis)
        if step >= 100:
            hidden = self.late(hidden)
        return self.last(hidden)

    def late(self, hidden):
        return hidden


class Branching(Changing):
    def late(self, hidden):
        return hidden - hidden.mean(0)


CHANGES = {
    "branch": (Branching, lambda model: None),
    "attribute": (Changing, lambda model: setattr(model, "axis", 0)),
    "train": (Changing, lambda model: model.train()),
    "hook": (Changing, lambda model: model.first.register_forward_hook(lambda layer, args, out: out.flip(0) + out)),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_model_that_starts_to_mix_at_step_100_is_refused_at_that_step(name, is_compiled):
    kind, change = CHANGES[name]
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model = kind().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with always_compiling() if is_compiled else nullcontext() as compiler:
        model, optimizer, loader = privatize(model, [reals(6, 4)], engine=engine, optimizer=optimizer)

        def take_step(step):
            for (x,) in loader:
                optimizer.zero_grad()
                squared_error(model, x, step).backward()
                optimizer.step()

        for step in range(100):
            take_step(step)
        change(model)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(DpgradError, match=r"cannot be split by record|in training mode"):
            take_step(100)
    assert engine.accountant.steps == 100
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if is_compiled:
        assert compiler.calls == 100
        assert len(compiler.graphs) == 2  # Dynamo takes the step for a constant at first.


@pytest.mark.parametrize("is_frozen", [False, True])
def test_parameter_whose_data_is_replaced_by_records_is_refused(is_frozen, compiler):
    model = around(lambda m, h: h.tanh())
    model.a.bias.requires_grad_(not is_frozen)
    model, _, loader = privatize(model, [reals(5, 4)])
    for (x,) in loader:
        model(x)
        model.a.bias.data = x.mean(0)
        with pytest.raises(DpgradError, match="cannot be split by record"):
            squared_error(model, x).backward()
    assert compiler.calls == 1


# --- Proofs that hold only by chance ---


def shifted(m, h):
    shift = len(h) - 4
    return F.pad(h, (0, 0, shift, -shift))


def assigned(m, h):
    h = h.clone()
    h[:4] = h[:4] * 2
    return h


#: Each keeps four records apart and treats them alike, but not six.
BY_CHANCE = {
    "slice": lambda m, h: torch.cat([h[:4] * 2, h[4:]]),
    "assignment": assigned,
    "clamped index": lambda m, h: h[torch.arange(len(h)).clamp(max=3)],
    "wrapped index": lambda m, h: h.index_select(0, torch.arange(len(h)) % 4),
    "reshape": lambda m, h: h.reshape(4, -1).cumsum(1).reshape(-1, 4),
    "padding": shifted,
    "weights": lambda m, h: h * (1 + (torch.arange(len(h)) > 3))[:, None],
    "positions": lambda m, h: h + m.table((torch.arange(len(h)) > 3).long()),
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_proof_at_one_size_does_not_vouch_for_another(name, compiler):
    model = around(BY_CHANCE[name], table=nn.Embedding(2, 4))
    model, optimizer, loader = privatize(model, [reals(6, 4)])
    squared_error(model, reals(4, 4)).backward()
    optimizer.zero_grad()
    with (
        warnings.catch_warnings(action="error", category=PrivacyWarning),
        pytest.raises((DpgradError, PrivacyWarning), match=r"cannot be split by record|not checked"),
    ):
        for (x,) in loader:
            squared_error(model, x).backward()
            optimizer.step()


def test_mask_that_comes_to_differ_by_place_is_reported(compiler):
    model = around(lambda m, h: h * m.mask)
    model.register_buffer("mask", torch.ones(6, 4))
    model, optimizer, loader = privatize(model, [reals(6, 4)])

    def take_step():
        for (x,) in loader:
            optimizer.zero_grad()
            squared_error(model, x).backward()
            optimizer.step()

    with warnings.catch_warnings(action="error", category=PrivacyWarning):
        take_step()
    model.mask[0] = 2
    with pytest.warns(PrivacyWarning, match="differs from record to record"):
        take_step()
    compiler.assert_whole()
    assert compiler.calls == 2


def test_arguments_with_other_tags_do_not_use_the_proof(compiler):
    model, _, loader = privatize(mlp(), [reals(4, 4)])
    for (x,) in loader:
        model(x)
        for other in (x.T.contiguous(), x - x.mean(0)):
            with pytest.raises(DpgradError, match="cannot be split by record"):
                squared_error(model, other).backward()
    assert compiler.calls == 1


# --- What a compiled call hands to the loop ---


@pytest.mark.parametrize("kept", ["attribute", "list", "argument"])
def test_tensors_that_a_call_leaves_behind_are_followed(kept, compiler):
    def keep(m, x, found):
        m.argument = x
        m.attribute = m.a(x)
        found.append(m.attribute.tanh())
        return m.attribute.exp()

    model, _, loader = privatize(Lambda(keep, a=nn.Linear(4, 4)).double(), [reals(5, 4)])
    for (x,) in loader:
        found = []
        out = model(x, found)
        other = found[0] if kept == "list" else getattr(model, kept)
        with pytest.raises(DpgradError, match="cannot be split by record"):
            (out * other.mean(0)).mean().backward()
    compiler.assert_whole()


@pytest.mark.parametrize("columns", [slice(None), slice(1, 3)])
def test_result_that_may_be_a_view_of_an_argument_is_followed(columns, compiler):
    model, _, loader = privatize(Lambda(lambda m, x: x.contiguous()[:], w=(1,)), [reals(5, 4)])
    (x,) = next(iter(loader))
    assert tag_of(model(x[:, columns])) == tag_of(x)
    assert compiler.calls == 1


@pytest.mark.parametrize(
    ("reduce", "is_mean"),
    [
        (lambda m, losses: losses.mean(), True),
        (lambda m, losses: losses.sum() / losses.size(0), True),
        (lambda m, losses: (losses / len(losses)).sum() * m.weight, True),
        (lambda m, losses: losses.sum(), False),
        (lambda m, losses: losses.sum() / 8, False),
        (lambda m, losses: losses.mean() / len(losses), False),
    ],
)
def test_models_own_reduction_is_checked(reduce, is_mean, compiler):
    model = Lambda(lambda m, x: reduce(m, m.a(x).square().sum(1)), a=nn.Linear(4, 4)).double()
    model.register_buffer("weight", torch.tensor(0.5))
    remarks = remarks_of(model, lambda model, x: model(x))
    assert ["is not the mean" in remark for remark in remarks] == ([] if is_mean else [True])
    compiler.assert_whole()


def test_compiled_pass_does_not_count_as_a_read_of_the_batchs_size(compiler):
    test_losses.test_sum_under_a_weight_that_warms_up_is_remarked()
    assert compiler.calls


@pytest.mark.parametrize("is_mean", [True, False])
def test_size_that_is_fixed_in_the_graph_counts_as_read(is_mean, compiler):
    def loss(m, x):
        losses = m.a(x).square().sum(1)
        return losses.sum() * (0.4 / len(x)) if is_mean else losses.mean() * len(x)

    model = Lambda(loss, a=nn.Linear(4, 4)).double()
    options = {"compile": {"dynamic": False}, "poisson_sampling": is_mean}
    remarks = remarks_of(model, lambda model, x: model(x), records=16, **options)
    assert any("is not the mean" in remark for remark in remarks) != is_mean
    assert compiler.calls == 2


def test_size_that_divides_a_constant_tensor_counts_as_read(compiler):
    model = Lambda(lambda m, x: m.a(x).square().sum() * (torch.tensor(0.4) / len(x)), a=nn.Linear(4, 4)).double()
    assert not remarks_of(model, lambda model, x: model(x))
    compiler.assert_whole()


def test_shape_that_a_model_returns_counts_as_read(compiler):
    def loss(model, x):
        out, shape = model(x)
        return out.square().sum() * (0.4 / shape[0])

    assert not remarks_of(Lambda(lambda m, x: (m.a(x), x.shape), a=nn.Linear(4, 4)).double(), loss)
    compiler.assert_whole()


def test_factors_of_an_argument_reach_the_loss(compiler):
    def broken(m, x):
        torch._dynamo.graph_break()
        return m.total(m.a(x) / len(x))

    model = Lambda(broken, a=nn.Linear(4, 1), total=Lambda(lambda m, x: m.b(x).sum(), b=nn.Identity())).double()
    assert not remarks_of(model, lambda model, x: model(x))
    assert compiler.calls


def test_number_that_was_read_from_the_batch_is_not_compiled_in(compiler):
    model = Lambda(lambda m, x, count: m.a(x).square().sum() / count, a=nn.Linear(4, 4)).double()
    remarks = remarks_of(model, lambda model, x: model(x, int((x > -1).sum())))
    assert any("divided by a number that .item() read" in remark for remark in remarks)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_gradients_of_parameters_and_of_second_order_are_refused(backend, compiler):
    compiler.inner = backend
    model, _, loader = privatize(mlp(), [reals(5, 4)])
    for (x,) in loader:
        x.requires_grad_()
        with pytest.raises(DpgradError, match="only released with noise"):
            torch.autograd.grad(squared_error(model, x), [model[0].weight])
        (slope,) = torch.autograd.grad(model(x).sum(), [x], create_graph=True)
        with pytest.raises(DpgradError, match=r"0\.weight.*create_graph.*max_physical_batch_size=1"):
            slope.square().mean().backward()
    compiler.assert_whole()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_graph_that_is_never_differentiated_is_harmless(backend, compiler):
    compiler.inner = backend
    model, x = mlp(), reals(5, 4)
    grads = one_record_grads(model, squared_error, [x])
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model, [x], bound)
    for (x,) in loader:
        squared_error(model, x.requires_grad_()).backward(create_graph=True)
        optimizer.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, clipped_mean(grads, bound))
    compiler.assert_whole()


def test_switched_off_compiler_does_not_leave_the_model_untraced(compiler):
    model, _, loader = privatize(around(lambda m, h: h - h.mean(0)), [reals(5, 4)])
    with torch.compiler.set_stance("force_eager"), pytest.raises(DpgradError, match="cannot be split by record"):
        squared_error(model, *next(iter(loader))).backward()
    assert compiler.notes == ["the model (Lambda) runs eagerly, because torch's compiler is switched off."]
