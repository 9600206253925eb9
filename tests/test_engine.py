"""The privacy rules, through make_private."""

import copy
import gc
import io
import math
import pickle
import warnings
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from dpgrad import DpgradError, PrivacyEngine, PrivacyWarning
from tests.oracle import assert_same, clipped_mean, one_record_grads, private_grads, privatize, record_norms
from tests.toy_models import Lambda, classify, mlp, reals, table


def train(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def noise_of(model, optimizer, loader):
    for (x,) in loader:
        (model(x) * 0).mean().backward()
        optimizer.step()
    return flat(p.grad for p in model.parameters())


@given(
    size=st.integers(2, 6),
    scale=st.sampled_from([1e-3, 1, 1e4]),
    clipping=st.sampled_from(["flat", "per_layer", "automatic", "adaptive"]),
)
def test_one_added_record_moves_the_sum_by_at_most_c(size, scale, clipping):
    torch.manual_seed(size)
    model = Lambda(
        lambda m, x: m.a(m.n(m.a(m.c(x)))) @ m.a.weight, c=nn.Conv1d(3, 3, 1), a=nn.Linear(8, 8), n=nn.LayerNorm(8)
    ).double()
    x = reals(size, 3, 8)
    x[-1] *= scale
    sums = [
        flat(
            private_grads(
                copy.deepcopy(model),
                lambda m, x: m(x).square().sum(),
                [rows],
                0.5,
                loss_reduction="sum",
                clipping=clipping,
            ).values()
        )
        for rows in (x, x[:-1])
    ]
    assert 0.05 < (sums[0] - sums[1]).norm() <= 0.5 * (1 + 1e-12)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6, 0])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(64, 64, bias=False),
        lambda: Lambda(lambda m, x: m.c(x.mT).mT, c=nn.Conv1d(64, 64, 1, bias=False)),
    ],
)
def test_record_whose_terms_nearly_cancel_stays_within_c(gap, layer):
    x = torch.randn(2, 1, 64).repeat(1, 2, 1) * 1e3
    x[:, 1] *= 1 + gap
    x[1] = 0
    direction = torch.randn(64) * torch.tensor([[1.0], [-1.0]])
    grads = private_grads(layer(), lambda m, x: (m(x) * direction).sum(), [x], 1e-3, loss_reduction="sum")
    assert flat(grads.values()).double().norm() <= 1e-3
    assert not gap or flat(grads.values()).norm() > 0.999e-3


@pytest.mark.parametrize(
    ("clipping", "reduction", "secure"),
    [("flat", "mean", False), ("per_layer", "sum", False), ("automatic", "mean", True)],
)
def test_noise_has_the_stated_scale(clipping, reduction, secure):
    options = {"clipping": clipping, "loss_reduction": reduction, "engine": PrivacyEngine(secure_mode=secure)}
    model = Lambda(lambda m, x: m.a(x), a=nn.Linear(300, 300), unused=(300, 300))
    noise = noise_of(*privatize(model, [torch.randn(8, 300)], 3.0, noise=0.7, **options))
    expected = 0.7 * 3.0 / (8 if reduction == "mean" else 1)
    for half in noise.chunk(2):
        assert half.std() == pytest.approx(expected, rel=0.02)
        assert abs(half.mean()) < 0.02 * expected


def test_noise_follows_the_given_generator_and_not_the_global_seed():
    def run(**options):
        torch.manual_seed(0)
        return noise_of(*privatize(nn.Linear(4, 4), [torch.randn(8, 4)], noise=1.0, batch_size=4, **options))

    assert not torch.equal(run(), run())
    assert torch.equal(*(run(noise_generator=torch.Generator().manual_seed(1)) for _ in range(2)))
    engine = PrivacyEngine()
    assert not torch.equal(*(run(engine=engine, noise_generator=torch.Generator().manual_seed(1)) for _ in range(2)))


@pytest.mark.parametrize(("rows", "batch_size", "steps"), [(1000, 300, 4), (49, 1, 49)])
def test_rate_epoch_and_divisor_come_from_the_batch_size(rows, batch_size, steps):
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(
        nn.Linear(1, 1, bias=False), [torch.ones(rows, 1)], 5.0, batch_size=batch_size, engine=engine
    )
    for (x,) in loader:
        model(x).mean().backward()
        optimizer.step()
        assert model.weight.grad.item() == pytest.approx(len(x) / batch_size, rel=1e-5)
    assert engine.accountant.history == [(0.0, batch_size / rows, steps)]
    assert engine.get_epsilon(1e-5) == math.inf


@pytest.mark.parametrize("accountant", ["rdp", "pld", "gdp"])
@pytest.mark.parametrize("clipping", ["flat", "adaptive"])
def test_calibrated_run_ends_just_within_its_target_also_in_a_second_round(accountant, clipping):
    engine, model = PrivacyEngine(accountant), mlp()
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(*table(50)), 15)
    for target in (2.0, 3.0):
        model, optimizer, loader = engine.make_private_with_epsilon(
            module=model, optimizer=optimizer, data_loader=loader, target_epsilon=target, target_delta=1e-5, epochs=2,
            max_grad_norm=1.0, clipping=clipping,
        )  # fmt: skip
        for _ in range(2):
            train(model, optimizer, loader)
        assert 0.99 * target < engine.get_epsilon(1e-5) <= target
    assert engine.accountant.steps == 16


def rates(engine):
    return [(rate, steps) for _, rate, steps in engine.accountant.history]


def test_batches_that_were_not_drawn_afresh_get_no_amplification():
    engine, batch = PrivacyEngine(), table(40)
    model, optimizer, loader = privatize(mlp(), batch, noise=1.0, batch_size=20, engine=engine)
    x, y = next(iter(loader))
    with pytest.warns(PrivacyWarning, match="did not draw"):
        train(model, optimizer, [(batch[0][: len(x)], batch[1][: len(x)]), (x[:2], y[:2])])
    train(model, optimizer, [(x.float().double() / 2, y)])
    with pytest.warns(PrivacyWarning, match="earlier step"):
        train(model, optimizer, [(x, y)])
    assert rates(engine) == [(1.0, 2), (0.5, 1), (1.0, 1)]
    assert len(engine.ledger.broken) == 2


def test_drawn_batches_are_known_when_fetched_ahead_or_passed_through_numpy():
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(40), noise=1.0, batch_size=10, engine=engine)
    with warnings.catch_warnings(action="error"):
        train(model, optimizer, list(loader))
    with pytest.warns(PrivacyWarning, match="not checked.*verify_step"):
        train(model, optimizer, ((torch.tensor(x.numpy()), torch.tensor(y.tolist()).long()) for x, y in loader))
    assert rates(engine) == [(0.25, 8)]


@pytest.mark.parametrize("by_hand", [False, True])
def test_remark_on_a_gradient_is_reported_once(by_hand):
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(40), noise=1.0, batch_size=20, engine=engine)
    if by_hand:
        dpgrad.GradSampleModule(engine.detach(model))
        loader = dpgrad.DPDataLoader(loader.dataset, sample_rate=0.5)
        optimizer = dpgrad.DPOptimizer(optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=20)
    with pytest.warns(PrivacyWarning) as caught:
        for x, y in loader:
            classify(model, x, y).backward()
            model[0].weight.grad.remark, model[2].weight.grad.remark = "First.", "Second."
            optimizer.step()
    assert [str(warning.message) for warning in caught] == ["First."]
    assert engine.ledger.broken == ([] if by_hand else ["First."])


def test_fixed_batches_get_no_amplification():
    engine, batch = PrivacyEngine(), table(10)
    with pytest.warns(PrivacyWarning, match="poisson_sampling=False"):
        model, optimizer, loader = privatize(
            mlp(), batch, noise=1.0, batch_size=4, engine=engine, poisson_sampling=False
        )
    assert torch.equal(torch.cat([x for x, _ in loader]), batch[0])
    train(model, optimizer, loader)
    assert rates(engine) == [(1.0, 3)]


def test_two_draws_cannot_share_a_step():
    model, _, loader = privatize(mlp(), table())
    classify(model, *next(iter(loader))).backward()
    with pytest.raises(DpgradError, match="different batches"):
        classify(model, *next(iter(loader))).backward()


def test_original_optimizer_finds_nothing_to_apply():
    model = mlp()
    original, before = torch.optim.SGD(model.parameters(), 1.0), flat(model.parameters())
    classify(model, *table()).backward()
    model, _, loader = privatize(model, table(), optimizer=original)
    original.step()
    classify(model, *next(iter(loader))).backward()
    with pytest.warns(PrivacyWarning, match="no gradient"):
        original.step()
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize(
    "clear",
    [
        lambda m: m.zero_grad(),
        lambda m: m.zero_grad(set_to_none=False),
        lambda m: [p.grad.data.zero_() for p in m.parameters()],
    ],
)
def test_clearing_the_models_gradients_drops_the_batch(clear):
    model, batch = mlp(), table()
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model, optimizer, loader = privatize(model, batch)
    for _ in range(2):
        classify(model, *table(5)).backward()
        clear(model)
        classify(model, *next(iter(loader))).backward()
        optimizer.step()
        assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_two_backward_passes_over_one_graph_are_clipped_once():
    model, batch = mlp(), table()
    grads = {name: 2 * grad for name, grad in one_record_grads(model, classify, batch).items()}
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model, batch, bound)
    loss = classify(model, *next(iter(loader)))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, clipped_mean(grads, bound))


def test_gan_trains_a_private_discriminator_and_a_plain_generator():
    generator, plain, real, z = nn.Linear(2, 4).double(), mlp(), reals(6, 4), reals(6, 2)

    def critic_loss(critic, real, fake):
        return critic(real).sigmoid().mean() - critic(fake).sigmoid().mean()

    grads = one_record_grads(plain, critic_loss, [real, generator(z).detach()])
    bound = float(record_norms(grads).median())
    expected = torch.autograd.grad(plain(generator(z)).square().mean(), generator.weight)[0]
    engine = PrivacyEngine()
    critic, optimizer, loader = privatize(copy.deepcopy(plain), [real], bound, engine=engine)
    for _ in range(2):
        critic.zero_grad()
        critic(next(iter(loader))[0]).sigmoid().mean().backward()
        (-critic(generator(z).detach()).sigmoid().mean()).backward()
        optimizer.step()
        assert_same({name: p.grad for name, p in critic.named_parameters()}, clipped_mean(grads, bound))
        generator.zero_grad()
        critic(generator(z)).square().mean().backward()
        torch.testing.assert_close(generator.weight.grad, expected)
    assert not engine.ledger.broken


def test_layer_unfrozen_later_is_exact_and_one_outside_the_optimizer_gets_nothing():
    model, batch = mlp(), table()
    grads = one_record_grads(model, classify, batch)
    del grads["2.bias"]
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([model[2].weight], 0.0)
    model, optimizer, loader = privatize(model, batch, optimizer=optimizer)
    train(model, optimizer, loader)
    assert model[0].weight.grad is None
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    train(model, optimizer, loader)
    assert model[2].bias.grad is None
    assert_same({name: p.grad for name, p in model.named_parameters() if name in grads}, clipped_mean(grads, 1.0))


@pytest.mark.filterwarnings("ignore:A draw was left before its last piece")
def test_nothing_un_noised_is_pickled_or_copied():
    model = Lambda(lstm_forward, rnn=nn.LSTM(4, 30), a=nn.Linear(30, 30)).double()
    model, optimizer, loader = privatize(model, table(), max_physical_batch_size=5)
    before = [len(pickle.dumps(each)) for each in (model, optimizer)]
    batches = iter(loader)
    train(model, optimizer, [next(batches)])
    classify(model, *next(batches)).backward()
    assert b"dpgrad" not in pickle.dumps(model)
    assert [len(pickle.dumps(each)) for each in (model, optimizer)] == before
    assert all(not vars(p) for p in model.parameters())
    file = io.BytesIO()
    torch.save(model, file)
    for duplicate in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        classify(duplicate, *table()).backward()
        assert type(duplicate.a.weight.grad) is torch.Tensor


def lstm_forward(m, x):
    return m.a(m.rnn(x[None])[0][0])


def test_forwards_without_a_backward_are_freed_and_do_not_affect_the_step():
    model, batch, seen = mlp(), table(), []
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model, optimizer, loader = privatize(model, batch)
    model[1].register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        for _ in range(50):
            model(reals(7, 4))
        loss = classify(model, *next(iter(loader)))
        loss.backward()
        optimizer.step()
        assert [storage() for storage in seen] == [None] * 51
    finally:
        gc.enable()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_traced_tensors_print_format_and_save_as_plain_ones():
    model, _, loader = privatize(mlp(), table())
    x, y = next(iter(loader))
    loss, file = classify(model, x, y), io.BytesIO()
    torch.save(x, file)
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is torch.Tensor
    assert repr(y).startswith("tensor([")
    assert f"{loss:.2f}" == f"{loss.item():.2f}"


def test_detached_model_is_ordinary_and_its_optimizer_refuses():
    engine, batch, plain = PrivacyEngine(), table(), mlp()
    model, optimizer, loader = privatize(copy.deepcopy(plain), batch, engine=engine)
    train(model, optimizer, loader)
    assert engine.detach(model) is model
    assert vars(model).keys() == vars(plain).keys()
    for each in (model, plain):
        each.zero_grad()
        classify(each, *batch).backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    with pytest.raises(DpgradError, match="not in a private model"):
        optimizer.step()
    assert engine.accountant.steps == 1


def test_hard_budget_stops_the_step_that_would_exceed_it():
    engine, model = PrivacyEngine(max_epsilon=2.0, delta=1e-5), mlp()
    model, optimizer, loader = privatize(
        model, table(100), noise=1.5, batch_size=10, engine=engine, optimizer=torch.optim.SGD(model.parameters(), 0.1)
    )
    with pytest.raises(dpgrad.BudgetExceededError):
        for batch in (batch for _ in range(50) for batch in loader):
            before = flat(model.parameters())
            train(model, optimizer, [batch])
    assert torch.equal(flat(model.parameters()), before)
    assert all(p.grad is None for p in model.parameters())
    assert engine.get_epsilon(1e-5) <= 2.0
    engine.accountant.step(noise_multiplier=1.5, sample_rate=0.1)
    assert engine.get_epsilon(1e-5) > 2.0


def test_report_states_what_was_run():
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(40), 0.75, noise=1.25, batch_size=10, engine=engine)
    train(model, optimizer, loader)
    report = engine.report(1e-3)
    assert report.to_dict()["epsilon"] == engine.get_epsilon(1e-3)
    assert all(fact in str(report) for fact in ("1.25", "0.75", "0.25", "Poisson"))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"poison_sampling": False}, TypeError, "poison_sampling"),
        ({"noise": -1}, DpgradError, "noise_multiplier"),
        ({"noise": math.nan}, DpgradError, "noise_multiplier"),
        ({"bound": 0}, DpgradError, "max_grad_norm"),
        ({"bound": math.inf}, DpgradError, "max_grad_norm"),
        ({"bound": [1, 2]}, DpgradError, "per_layer"),
        ({"bound": [1, 2], "clipping": "per_layer"}, DpgradError, "2 entries.*4 trainable"),
        ({"clipping": "ghost"}, DpgradError, "clipping"),
        ({"loss_reduction": "none"}, DpgradError, "loss_reduction"),
        ({"max_physical_batch_size": 0}, DpgradError, "max_physical_batch_size"),
        ({"batch_size": 13}, DpgradError, "only 12 records"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, DpgradError, "not in the module"),
        ({"noise_generator": 7}, DpgradError, "torch.Generator"),
    ],
)
def test_bad_argument_is_named_and_leaves_the_model_as_it_was(options, error, match):
    model = mlp()
    with pytest.raises(error, match=match):
        privatize(model, table(), **options)
    classify(model, *table()).backward()
    assert model[0].weight.grad.norm() > 0


@pytest.mark.parametrize("order", ["before", "after", "in place", "step"])
@pytest.mark.parametrize("build", [mlp, lambda: Lambda(lambda m, x: m.a(x * m.w), a=mlp(), w=(4,)).double()])
def test_compiled_model_is_exact(order, build):
    torch.compiler.reset()
    plain, batch, options = build(), table(), {"backend": "aot_eager"}
    grads = one_record_grads(plain, classify, batch)
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(torch.compile(plain, **options) if order == "before" else plain, batch, bound)
    if order == "in place":
        model.compile(**options)
    model = torch.compile(model, **options) if order == "after" else model
    loss = torch.compile(classify, **options) if order == "step" else classify
    for inputs in (next(iter(loader)), batch):
        loss(model, *inputs).backward()
        with warnings.catch_warnings(action="ignore", category=PrivacyWarning):
            optimizer.step()
        assert_same({name: p.grad for name, p in plain.named_parameters()}, clipped_mean(grads, bound))


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
def test_accumulating_batches_of_another_loader_is_charged_for_twice_the_sensitivity():
    engine = PrivacyEngine()
    model, optimizer, _ = privatize(mlp(), table(), noise=2.0, engine=engine)
    for passes in (2, 1):
        for _ in range(passes):
            classify(model, *table()).backward()
        optimizer.step()
    assert engine.accountant.history == [(1.0, 1.0, 1), (2.0, 1.0, 1)]


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
def test_batch_that_was_peeked_at_lends_no_amplification_to_another_of_its_size():
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(100), noise=1.0, engine=engine, batch_size=50)
    x, _ = next(iter(loader))
    x.mean().item()
    train(model, optimizer, [table(len(x))])
    assert engine.accountant.history == [(1.0, 1.0, 1)]


def test_detach_drops_activations_that_the_model_has_kept():
    engine, model = PrivacyEngine(), Lambda(lambda m, x: vars(m).setdefault("last", m.a(x)), a=nn.Linear(4, 3)).double()
    model, optimizer, loader = privatize(model, table(), engine=engine)
    train(model, optimizer, loader)
    assert engine.detach(model).last is None


def test_poisson_loader_made_by_hand_earns_no_amplification():
    engine = PrivacyEngine()
    model, optimizer, _ = privatize(mlp(), table(), noise=1.0, engine=engine)
    with pytest.warns(PrivacyWarning, match="did not draw"):
        train(model, optimizer, dpgrad.DPDataLoader(TensorDataset(*table()), sample_rate=0.5))
    assert engine.accountant.history == [(1.0, 1.0, 2)]


@pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
def test_logging_a_loss_per_token_raises_no_alarm():
    model, optimizer, loader = privatize(mlp(), [reals(4, 4), torch.tensor([1, 2, 3, 5])])
    for x, lengths in (batch for _ in range(2) for batch in loader):
        (loss := model(x / 11).square().mean()).backward()
        optimizer.step()
        assert loss.detach() / lengths.sum().item() > 0
