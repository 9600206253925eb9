"""Penalties on input gradients are exact in a batch, and what cannot be is refused only if it is differentiated."""

import copy

import pytest
import torch
from torch import nn

import dpgrad
from dpgrad import DpgradError
from tests.capture.penalty_cases import CRITICS, LOSSES, r1, slope_of
from tests.capture.test_experts import TOKENS, WIDTH, Mixture, sorting
from tests.oracle import (
    DEVICE,
    assert_exact,
    assert_same,
    charging,
    clipped_mean,
    one_record_grads,
    private_grads,
    privatize,
    record_norms,
    relative_errors,
    squared_error,
)
from tests.toy_models import Lambda, mlp, randomized, reals

pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
_DRAWS_SEED = 7  # It draws 0, 1, 2 and 4 of eight records.


def assert_exact_on_small_draws(model, x, loss, **options):
    """Each step of an epoch with draws of none, one and several records equals clipped one-record autograd."""
    grads = {name: grad.detach() for name, grad in one_record_grads(model, loss, [x]).items()}
    bound = float(record_norms(grads).quantile(0.5))
    sizes = set()
    with charging(4, 0.25) as engine:
        model, optimizer, loader = privatize(
            copy.deepcopy(model).to(DEVICE),
            [x, torch.arange(8)],
            bound,
            batch_size=2,
            engine=engine,
            noise_generator=torch.Generator().manual_seed(_DRAWS_SEED),
            **options,
        )
        for drawn, numbers in loader:
            optimizer.zero_grad()
            loss(model, drawn.to(DEVICE)).backward()
            optimizer.step()
            found = {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}
            rows = numbers.tolist()
            sizes.add(len(rows))
            if not rows:
                assert not any(grad.any() for grad in found.values())
                continue
            mean = clipped_mean({name: grad[rows] for name, grad in grads.items()}, bound)
            assert_same(found, {name: grad * len(rows) / 2 for name, grad in mean.items()})
    assert sizes == {0, 1, 2, 4}


@pytest.mark.parametrize("name", CRITICS)
def test_penalty_is_exact_through(name):
    make, shape = CRITICS[name]
    assert_exact_on_small_draws(randomized(make()), reals(8, *shape), r1)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_on_input_gradients_is_exact(name):
    assert_exact_on_small_draws(mlp(), reals(8, 4), LOSSES[name])


def _own_penalty(m, x):
    hidden = m.a(x)
    scores = m.b(m.n(hidden).tanh())
    return scores + slope_of(scores.sum(), hidden).square().sum(1, keepdim=True)


def test_penalty_inside_the_model_is_exact():
    model = randomized(Lambda(_own_penalty, a=nn.Linear(4, 5), n=nn.LayerNorm(5), b=nn.Linear(5, 1)))
    assert_exact_on_small_draws(model, reals(8, 4), squared_error)


def test_forces_that_a_model_returns_are_exact():
    def forces(m, x):
        return -slope_of(m.energy(x.requires_grad_()).sum(), x)

    assert_exact_on_small_draws(Lambda(forces, energy=mlp()), reals(8, 4), squared_error)


def test_penalty_on_embedded_tokens_is_exact():
    def loss(model, ids):
        embedded = model[0](ids)
        scores = model[1](embedded)
        return scores.mean() + slope_of(scores.sum(), embedded).square().sum((1, 2)).mean()

    model = nn.Sequential(nn.Embedding(7, 4), mlp()).double()
    assert_exact_on_small_draws(model, torch.randint(7, (8, 3)), loss)


def test_penalty_on_features_that_the_model_returns_is_exact():
    def loss(model, x):
        scores, hidden = model(x)
        return scores.mean() + slope_of(scores.sum(), hidden).square().sum(1).mean()

    model = Lambda(lambda m, x: (m.b(hidden := m.a(x)), hidden), a=nn.Linear(4, 4), b=mlp()).double()
    assert_exact_on_small_draws(model, reals(8, 4), loss)


@pytest.mark.parametrize("options", [{"max_physical_batch_size": 3}, {"pad_to_multiple_of": 4}])
def test_penalty_is_exact_in_pieces_and_with_padding(options):
    model, x = mlp(), reals(7, 4)
    grads = one_record_grads(model, r1, [x])
    bound = float(record_norms(grads).median())
    with charging(1, 1.0) as engine:
        model, optimizer, loader = privatize(model.to(DEVICE), [x], bound, engine=engine, **options)
        for (piece,) in loader:
            optimizer.zero_grad()
            r1(model, piece.to(DEVICE)).backward()
            optimizer.step()
    assert_same({name: p.grad.cpu() for name, p in model.named_parameters()}, clipped_mean(grads, bound))


def test_penalty_through_grouped_experts_is_exact():
    assert_exact(Mixture(sorting()), [torch.randn(5, TOKENS, WIDTH)], r1)


def test_penalty_is_exact_for_privacy_units():
    make, shape = CRITICS["wide conv2d"]
    model, x = randomized(make()), reals(6, *shape)
    grads = {name: grad.unflatten(0, (3, 2)).mean(1) for name, grad in one_record_grads(model, r1, [x]).items()}
    bound = float(record_norms(grads).median())
    units = dpgrad.PrivacyUnit([0, 0, 1, 1, 2, 2])
    found = private_grads(model, r1, [x], bound, device=DEVICE, batch_size=3, privacy_unit=units)
    assert_same(found, clipped_mean(grads, bound))


def test_summed_penalty_is_exact():
    def loss(model, x):
        return slope_of(model(x.requires_grad_()).sum(), x).square().sum()

    model, x = mlp(), reals(5, 4)
    grads = one_record_grads(model, loss, [x])
    bound = float(record_norms(grads).median())
    with charging(1, 1.0) as engine:
        found = private_grads(model, loss, [x], bound, device=DEVICE, engine=engine, loss_reduction="sum")
    assert_same(found, {name: 5 * grad for name, grad in clipped_mean(grads, bound).items()})


@pytest.mark.parametrize("name", ["mlp", "conv2d", "layer norm"])
def test_one_more_record_moves_the_sum_by_at_most_the_bound(name):
    make, shape = CRITICS[name]
    model, x = randomized(make()), reals(5, *shape)
    x[4] *= 30
    without, with_it = (private_grads(copy.deepcopy(model), r1, [x[:size]], 0.1, device=DEVICE) for size in (4, 5))
    moved = torch.cat([(5 * with_it[name] - 4 * without[name]).flatten() for name in without]).norm()
    assert 0.05 < moved <= 0.1 * (1 + 1e-9)


@pytest.mark.parametrize("records", [1, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_penalty_under_autocast_is_as_close_as_autograd(dtype, records):
    def lowered(model, x):
        with torch.autocast(x.device.type, dtype):
            return r1(model, x)

    parts = {"c": nn.Conv1d(4, 4, 3), "n": nn.LayerNorm(4), "p": nn.PReLU(), "a": nn.Linear(4, 4), "w": (4, 4)}

    def forward(m, x):
        hidden = m.a(m.p(m.n(m.c(x)))).tanh()
        without_rule = torch.addmm(m.a.bias, hidden[:, 0], m.w, alpha=2)
        return torch.einsum("bij,ij->b", hidden, m.w) + without_rule.sum(1)

    model = Lambda(forward, **parts)
    x = torch.randn(records, 4, 6)
    grads = one_record_grads(model, r1, [x])
    bound = float(record_norms(grads).median())
    expected = clipped_mean(grads, bound)
    rounding = max(relative_errors(clipped_mean(one_record_grads(model, lowered, [x]), bound), expected).values())
    found = private_grads(model, lowered, [x], bound, device=DEVICE)
    assert_same(found, expected, 2 * float(rounding) + 4 * torch.finfo(dtype).eps)


def _take_steps(loss, model=None, x=None):
    """Take an epoch of steps on Poisson draws, and return the remarks in the ledger."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    x = reals(40, 4) if x is None else x
    generator = torch.Generator().manual_seed(0)
    model = (model or mlp()).to(DEVICE)
    model, optimizer, loader = privatize(model, [x], batch_size=8, engine=engine, noise_generator=generator)
    for (drawn,) in loader:
        optimizer.zero_grad()
        loss(model, drawn.to(DEVICE)).backward()
        optimizer.step()
    engine.get_epsilon(1e-5)  # This reads the checks whose answers are still on a device.
    return engine.ledger.broken


def test_random_interpolates_of_generated_fakes_get_no_remark():
    generator = nn.Linear(2, 4).double().to(DEVICE)

    def loss(model, real):
        fake = generator(torch.randn(len(real), 2, dtype=real.dtype, device=DEVICE)).detach()
        alpha = torch.rand(len(real), 1, device=DEVICE).expand_as(real)
        between = torch.autograd.Variable(alpha * real.data + (1 - alpha) * fake, requires_grad=True)
        slope = slope_of(model(between), between, grad_outputs=torch.ones(len(real), 3, device=DEVICE))
        return model(fake).mean() - model(real).mean() + 10 * ((slope.norm(2, dim=1) - 1) ** 2).mean()

    assert _take_steps(loss) == []


def test_penalties_on_real_and_on_fake_rows_get_no_remark():
    assert _take_steps(lambda model, real: r1(model, real) + r1(model, torch.randn_like(real))) == []


def test_penalty_on_the_gradient_of_a_perturbation_is_unchecked():
    def loss(model, x):
        shift = torch.zeros_like(x, requires_grad=True)
        scores = model(x + shift)
        return scores.mean() + slope_of(scores.sum(), shift).square().mean()

    with pytest.warns(dpgrad.PrivacyWarning, match="takes a gradient for a tensor that does not come from the records"):
        _take_steps(loss)


def test_penalty_on_the_gradient_of_a_shared_scale_is_refused():
    def invariant_risk(model, x):
        scale = torch.ones((), device=DEVICE, requires_grad=True)
        risk = (model(x) * scale).square().mean()
        return risk + slope_of(risk, scale).square()

    with pytest.raises(DpgradError, match="adds up values of different records"):
        _take_steps(invariant_risk)


SCALED = {
    "mean": lambda scores, x: slope_of(scores.mean(), x),
    "sum over the size": lambda scores, x: slope_of(scores.sum() / len(x), x),
    "weights over the size": lambda scores, x: slope_of(scores, x, grad_outputs=torch.ones_like(scores) / len(x)),
    "mean, then sum": lambda scores, x: slope_of(slope_of(scores.mean(), x).sin().sum(), x),
}


@pytest.mark.parametrize("name", SCALED)
def test_input_gradient_that_shrinks_with_the_batch_is_reported(name):
    def loss(model, x):
        scores = model(x.requires_grad_())
        # The gradient is too small for this penalty, which is therefore zero.
        return scores.mean() + (SCALED[name](scores, x).norm(dim=1) - 1).relu().mean()

    with pytest.warns(dpgrad.PrivacyWarning, match="Differentiate the sum"):
        (remark,) = _take_steps(loss)
    assert "input gradient of a mean" in remark


def test_input_gradient_of_records_picked_by_place_is_unchecked():
    def loss(model, x):
        scores = model(x.requires_grad_())
        return scores.mean() + slope_of(scores[::2].sum(), x).square().mean()

    with pytest.warns(dpgrad.PrivacyWarning, match="picked by their place"):
        _take_steps(loss)


def test_penalties_on_chunks_of_a_draw_are_exact():
    def loss(model, x):
        chunks = [chunk.detach().requires_grad_() for chunk in x.split(3)]
        return sum(slope_of(model(chunk).tanh().sum(), chunk).square().sum() for chunk in chunks) / max(len(x), 1)

    assert_exact_on_small_draws(mlp(), reals(8, 4), loss)


def test_penalty_on_a_fixed_number_of_fakes_is_exact():
    fakes = reals(3, 4)
    assert_exact_on_small_draws(mlp(), reals(8, 4), lambda model, x: r1(model, x) + r1(model, fakes.to(x.device)))


MIXING = {
    "norm of the batch": lambda scores, x: (slope_of(scores.sum(), x).norm() - 1).square(),
    "square of the mean norm": lambda scores, x: (slope_of(scores.sum(), x).norm(dim=1).mean() - 1).square(),
    "largest norm": lambda scores, x: slope_of(scores.sum(), x).norm(dim=1).max(),
    "gradient of a mixed total": lambda scores, x: slope_of(scores.softmax(0).square().sum(), x).square().mean(),
    "gradient of a squared total": lambda scores, x: slope_of(scores.sum().square(), x).square().mean(),
    "rows of others as weights": lambda scores, x: slope_of(scores, x, grad_outputs=scores.flip(0)).square().mean(),
}


@pytest.mark.parametrize("name", MIXING)
def test_penalty_that_mixes_records_is_refused(name):
    with pytest.raises(DpgradError, match="cannot be split by record"):
        _take_steps(lambda model, x: MIXING[name](model(x.requires_grad_()), x))


def test_penalty_on_a_loss_that_is_given_as_an_edge_is_unchecked():
    def loss(model, x):
        scores = model(x.requires_grad_())
        edge = torch.autograd.graph.get_gradient_edge(scores.sum().square())
        return scores.mean() + slope_of([edge], x, grad_outputs=[scores.new_ones(())]).square().mean()

    with pytest.warns(dpgrad.PrivacyWarning, match="had not followed"):
        _take_steps(loss)


@pytest.mark.parametrize("allow_unused", [False, True])
def test_gradient_for_a_computed_weight_is_refused(allow_unused):
    def loss(model, x):
        fast_weight = model[0].weight.clone()
        scores = model[2](nn.functional.linear(x, 2 * fast_weight))
        slope_of(scores.sum(), fast_weight, allow_unused=allow_unused)
        return scores.mean()

    with pytest.raises(DpgradError, match=r"computed from 0\.weight.*max_physical_batch_size=1"):
        _take_steps(loss)


def test_penalty_through_torch_func_is_refused_with_a_remedy():
    with pytest.raises(DpgradError, match=r"transform of torch\.func.*torch\.autograd\.grad"):
        _take_steps(lambda model, x: torch.func.grad(lambda x: model(x).sum())(x).square().mean())


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("weight", [0, 1])
def test_first_score_that_is_added_to_a_penalty_is_reported_unless_its_weight_is_zero(weight):
    def loss(model, x):
        scores = model(x.requires_grad_())[:, :1]
        return 5 * slope_of(scores.sum(), x).square().sum(1).mean() + weight * scores[0]

    assert len(_take_steps(loss)) == weight


class _Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * self.gain


@dpgrad.register_grad_sampler(_Gain)
def _gain_sampler(layer, activations, backprops):
    return {layer.gain: (activations[0] * backprops).sum(1)}


#: Layers for [B, T, 4] whose second order needs pieces of one record.
FIRST_ORDER_ONLY = {
    "lstm": lambda: Lambda(lambda m, x: m.r(x)[0], r=nn.LSTM(4, 4, batch_first=True)),
    "gru": lambda: Lambda(lambda m, x: m.r(x)[1][0, :, None], r=nn.GRU(4, 4, batch_first=True)),
    "sampler": _Gain,
}


def _around(name):
    return Lambda(lambda m, x: m.b(m.layer(x) + x), layer=FIRST_ORDER_ONLY[name](), b=mlp()).double()


def _with_unused_graphs(model, x):
    x = x.detach().requires_grad_()
    slope = slope_of(model(x).sum(), x)
    squared_error(model, x + slope.detach()).backward(create_graph=True)
    return squared_error(model, x)


@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
def test_graph_that_is_never_differentiated_is_harmless(name):
    assert_exact_on_small_draws(_around(name), reals(8, 3, 4), _with_unused_graphs)


@pytest.mark.parametrize("loss", [r1, LOSSES["gradient from x.grad"], LOSSES["fourth derivative"]])
@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
def test_second_order_without_a_rule_is_refused(name, loss):
    with pytest.raises(DpgradError, match=r"layer of layer\..*max_physical_batch_size=1"):
        _take_steps(loss, _around(name), reals(40, 3, 4))


@pytest.mark.parametrize("name", FIRST_ORDER_ONLY)
def test_second_order_without_a_rule_is_exact_in_pieces_of_one(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its recurrences have no second derivative.
    model, x = _around(name), reals(3, 3, 4)
    grads = one_record_grads(model, r1, [x])
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model.to(DEVICE), [x], bound, max_physical_batch_size=1)
    for (piece,) in loader:
        optimizer.zero_grad()
        r1(model, piece.to(DEVICE)).backward()
        optimizer.step()
    assert_same({name: p.grad.cpu() for name, p in model.named_parameters()}, clipped_mean(grads, bound))


def test_second_order_through_a_random_call_without_a_rule_is_refused():
    model = Lambda(lambda m, x: torch.normal(x, m.w.exp()) + x, w=(4,)).double()
    with pytest.raises(DpgradError, match=r"layer of w .*cannot repeat"):
        _take_steps(r1, model)


def test_third_order_through_a_norm_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).double()
    with pytest.raises(DpgradError, match=r"third derivative through the layer of 1\.weight"):
        _take_steps(LOSSES["second derivative"], model)
