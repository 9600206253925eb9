import copy
import math

import pytest
import torch
from torch import nn

import dpgrad
from dpgrad import DpgradError, PrivacyEngine, PrivacyWarning
from dpgrad.schedulers import ExponentialGradClip, LambdaNoise, StepNoise
from tests.oracle import (
    assert_same,
    clipped_mean,
    one_record_grads,
    private_grads,
    privatize,
    record_norms,
    squared_error,
)
from tests.toy_models import Lambda, classify, mlp, reals, table


def applied(model):
    return {name: p.grad for name, p in model.named_parameters()}


def step(model, optimizer, batch):
    optimizer.zero_grad()
    classify(model, *batch).backward()
    optimizer.step()


OPTIMIZERS = [
    kind for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.LBFGS, torch.optim.SparseAdam)
]  # fmt: skip


@pytest.mark.parametrize("scheduled", ["private", "original"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_and_scheduler_see_the_clipped_mean(kind, scheduled):
    plain, batch = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False)).double(), table()
    model = copy.deepcopy(plain)
    reference, original = kind(plain.parameters(), lr=0.05), kind(model.parameters(), lr=0.05)
    model, optimizer, loader = privatize(model, batch, optimizer=original)
    schedulers = [
        torch.optim.lr_scheduler.StepLR(each, 1, 0.5)
        for each in (reference, optimizer if scheduled == "private" else original)
    ]
    for _ in range(3):
        grads = clipped_mean(one_record_grads(plain, classify, batch), 1.0)
        for name, p in plain.named_parameters():
            p.grad = grads[name]
        reference.step()
        step(model, optimizer, next(iter(loader)))
        optimizer.load_state_dict(optimizer.state_dict())
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "kind", [torch.optim.LBFGS, torch.optim.SparseAdam, lambda p, lr: torch.optim.Adam(p, lr, fused=True)]
)
def test_optimizers_with_special_needs_learn_from_one_closure_call_a_step(kind):
    engine, model, batch, losses = PrivacyEngine(), mlp(), table(), []
    model, optimizer, loader = privatize(model, batch, 10.0, engine=engine, optimizer=kind(model.parameters(), lr=0.05))

    def closure():
        losses.append(classify(model, *next(iter(loader))))
        losses[-1].backward()
        return losses[-1]

    assert [optimizer.step(closure) is losses[-1] for _ in range(5)] == [True] * 5
    assert len(losses) == engine.accountant.steps == 5
    assert losses[-1].item() < losses[0].item()


def wide():
    """Dense, factored and looked-up gradients in one model."""
    return Lambda(
        lambda m, x: m.c(m.a(m.e(x))) @ m.e.weight.T, e=nn.Embedding(30, 20), a=nn.Linear(20, 20), c=nn.Conv1d(3, 2, 1)
    ).double()


def test_per_layer_and_per_group_bounds_apply_to_each_part():
    model, batch = wide(), [torch.randint(30, (7, 3))]
    grads = one_record_grads(model, squared_error, batch)
    for clipping, groups in [
        ("per_layer", [[name] for name in grads]),
        ("per_group", [list(grads)[:2], list(grads)[2:]]),
    ]:
        parts = [{name: grads[name] for name in group} for group in groups]
        medians = [float(record_norms(part).median()) for part in parts]
        for bounds, given in [(medians, medians), ([1.0] * len(parts), math.sqrt(len(parts)))]:
            private = copy.deepcopy(model)
            optimizer = torch.optim.SGD(
                [{"params": [private.get_parameter(name) for name in group]} for group in groups], 0.0
            )
            expected = {
                k: v for part, bound in zip(parts, bounds, strict=True) for k, v in clipped_mean(part, bound).items()
            }
            assert_same(
                private_grads(private, squared_error, batch, given, clipping=clipping, optimizer=optimizer), expected
            )


def test_automatic_clipping_normalises_every_record():
    model, batch = wide(), [torch.randint(30, (7, 3))]
    grads = one_record_grads(model, squared_error, batch)
    factors = 2.0 / (record_norms(grads) + 0.01)
    expected = {name: torch.tensordot(factors, grad, 1) / 7 for name, grad in grads.items()}
    assert_same(private_grads(model, squared_error, batch, 2.0, clipping="automatic"), expected)


def test_adaptive_clipping_finds_the_quantile_and_pays_for_it():
    engine, model, batch = PrivacyEngine(), mlp(), table(200)
    norms = record_norms(one_record_grads(model, classify, batch))
    clipping, generator = dpgrad.AdaptiveClipping(0.7, 0.5, count_noise=1.0), torch.Generator().manual_seed(0)
    model, optimizer, loader = privatize(
        model,
        batch,
        0.1,
        noise=2.0,
        engine=engine,
        clipping=clipping,
        max_physical_batch_size=120,
        noise_generator=generator,
    )
    for _ in range(40):
        for given in loader:
            step(model, optimizer, given)
    assert optimizer.max_grad_norm == pytest.approx(float(norms.quantile(0.7)), rel=0.05)
    assert engine.accountant.history == [(pytest.approx((2.0**-2 + (2 * 2.0) ** -2) ** -0.5), 1.0, 40)]


@pytest.mark.filterwarnings("ignore:A drawn batch was skipped")
def test_adaptive_count_has_its_stated_noise():
    clipping, generator = dpgrad.AdaptiveClipping(learning_rate=0.01), torch.Generator().manual_seed(0)
    model = nn.Linear(1, 1)
    _, optimizer, loader = privatize(
        model, [torch.ones(10, 1)], noise=2.0, clipping=clipping, noise_generator=generator
    )
    norms = [optimizer.max_grad_norm]
    for _ in range(500):
        next(iter(loader))
        optimizer.step()
        norms.append(optimizer.max_grad_norm)
    assert (torch.tensor(norms).log().diff() / 0.01 * 10).std() == pytest.approx(2.0 * 2.5, rel=0.1)


def test_schedules_reach_the_step_and_the_ledger():
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(), 0.1, noise=2.0, engine=engine, max_physical_batch_size=5)
    schedulers, bounds = [StepNoise(optimizer, step_size=2, gamma=0.5), ExponentialGradClip(optimizer, gamma=0.5)], []
    for _ in range(3):
        bounds.append(optimizer.max_grad_norm)
        for given in loader:
            step(model, optimizer, given)
            for scheduler in schedulers:
                scheduler.step()
    assert bounds == [0.1, 0.05, 0.025]
    assert engine.accountant.history == [(2.0, 1.0, 2), (1.0, 1.0, 1)]
    with pytest.raises(DpgradError, match="scheduled noise_multiplier"):
        LambdaNoise(optimizer, noise_lambda=lambda epoch: -1)


def test_bound_changed_within_a_step_applies_from_the_next_one_to_clipping_and_noise():
    model, x = Lambda(lambda m, x: m.a(x), a=nn.Linear(1, 1, bias=False), unused=(20000,)), torch.full((4, 1), 100.0)
    model, optimizer, loader = privatize(model, [x], 10.0, noise=1e-4, max_physical_batch_size=2)
    for bound in (10.0, 1.0):
        for (given,) in loader:
            model(given).mean().backward()
            optimizer.step()
            optimizer.max_grad_norm = 1.0
        assert model.a.weight.grad.item() == pytest.approx(bound, rel=1e-3)
        assert model.unused.grad.std() == pytest.approx(1e-4 * bound / 4, rel=0.05)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic"])
def test_record_that_is_not_finite_adds_nothing(value, clipping):
    model, ids, factors = wide(), torch.randint(30, (5, 3)), torch.tensor([1, 1, value, 1, 1]).double()

    def loss(model, ids, factors):
        return (model(ids).square().mean((1, 2)) * factors).sum()

    options, keep = {"clipping": clipping, "loss_reduction": "sum"}, factors.isfinite()
    expected = private_grads(copy.deepcopy(model), loss, [ids[keep], factors[keep]], 1.0, **options)
    with pytest.warns(PrivacyWarning, match="not finite"):
        assert_same(private_grads(model, loss, [ids, factors], 1.0, **options), expected)


@pytest.mark.filterwarnings("ignore:A draw was left before its last piece")
@pytest.mark.parametrize(("limit", "sizes"), [(1, [1] * 12), (5, [4, 4, 4]), (11, [6, 6]), (12, [12]), (100, [12])])
def test_split_batch_equals_the_whole_one(limit, sizes):
    engine, model, batch = PrivacyEngine(), mlp(), table()
    grads = one_record_grads(model, classify, batch)
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model, batch, bound, engine=engine)
    with dpgrad.BatchMemoryManager(data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer) as pieces:
        step(model, optimizer, next(iter(pieces)))  # Left half-way.
        seen = [(len(given[0]), step(model, optimizer, given), optimizer.released)[::2] for given in pieces]
    assert [size for size, _ in seen] == sizes
    assert [released for _, released in seen] == [False] * (len(seen) - 1) + [True]
    assert engine.accountant.steps == 1 + (limit >= 12)
    assert_same(applied(model), clipped_mean(grads, bound))
    assert [len(x) for x, _ in loader] == [12]


@pytest.mark.parametrize("order", [[0, 2], [0, 1, 1], [1]])
def test_skipped_or_repeated_piece_is_refused(order):
    model, optimizer, loader = privatize(mlp(), table(), max_physical_batch_size=4)
    pieces = list(loader)
    with pytest.raises(DpgradError, match="skipped or repeated"):
        for index in order:
            step(model, optimizer, pieces[index])


def test_learning_rate_that_counts_pieces_is_reported():
    model = mlp()
    model, optimizer, loader = privatize(
        model, table(), max_physical_batch_size=4, optimizer=torch.optim.SGD(model.parameters(), 0.1)
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with pytest.warns(PrivacyWarning, match="optimizer.released"):
        for given in loader:
            step(model, optimizer, given)
            scheduler.step()


@pytest.mark.parametrize("limit", [None, 5])
def test_penalty_is_added_once_and_unclipped(limit):
    model, batch, anchor = mlp(), table(), reals(6, 4)
    expected = clipped_mean(one_record_grads(model, classify, batch), 0.1)
    expected["0.weight"] += 6 * (model[0].weight.detach() - anchor)
    model, optimizer, loader = privatize(model, batch, 0.1, max_physical_batch_size=limit)
    for given in loader:
        optimizer.add_penalty(3 * (model[0].weight - anchor).square().sum())
        step(model, optimizer, given)
    assert_same(applied(model), expected)
    for private in (classify(model, *given), model[0].weight.sum() * given[0].mean()):
        with pytest.raises(DpgradError, match="depends on the records"):
            optimizer.add_penalty(private)


def test_edits_of_the_gradient_before_the_step_are_refused():
    model, optimizer, loader = privatize(mlp(), table())
    classify(model, *next(iter(loader))).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) == 0
    with pytest.raises(DpgradError, match="would be lost"):
        model[0].weight.grad += model[0].weight.detach()
    model[0].weight.grad = model[0].weight.grad + 1
    with pytest.raises(DpgradError, match=r"0\.weight\.grad was set"):
        optimizer.step()


def mixed_precision_model():
    encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    parts = {"c": nn.Conv1d(4, 4, 3, padding=1), "n": nn.GroupNorm(2, 4), "e": encoder, "w": (8, 3), "s": ()}
    return Lambda(lambda m, x: m.e(m.n(m.c(x))).mean(1) @ m.w * m.s.exp(), **parts)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02), (None, 1e-4)])
def test_autocast_and_scaler_clip_the_unscaled_gradient(dtype, tolerance, unscale):
    model, batch = mixed_precision_model(), [torch.randn(6, 4, 8), torch.randint(3, (6,))]
    grads = one_record_grads(model, classify, batch)
    bound, scaler = float(record_norms(grads).median()), torch.amp.GradScaler("cpu", 256.0, growth_interval=1)
    model, optimizer, loader = privatize(model, batch, bound)
    for _ in range(6):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = classify(model, *next(iter(loader)))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_same(applied(model), clipped_mean(grads, bound), tolerance)
    assert scaler.get_scale() == 256 * 2**6


def scaled_steps(x, steps, scale, **options):
    """Yield the scale after each step of a model whose fp16 gradient is `x` times the scale."""
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", scale)
    model, optimizer, loader = privatize(model, [x], noise_generator=torch.Generator().manual_seed(0), **options)
    for _ in range(steps):
        for (given,) in loader:
            with torch.autocast("cpu", torch.float16):
                loss = (model(given * 0 + 1).float() * given).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        yield scaler.get_scale()


@pytest.mark.filterwarnings("ignore:A record's gradient was not finite")
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_scale_falls_until_the_records_stop_overflowing(noise):
    scales = list(scaled_steps(torch.full((32, 1), 32.0), 12, 2.0**20, noise=noise))
    assert scales == [2.0**power for power in (19, 18, 17, 16)] + [2.0**15] * 8


@pytest.mark.filterwarnings("ignore:A record's gradient was not finite")
def test_one_overflowing_record_is_hidden_from_the_scaler_by_noise():
    x = torch.ones(32, 1).index_fill(0, torch.tensor(3), 1e6)
    assert list(scaled_steps(x, 10, 2.0**10, noise=2.0)) == [2.0**10] * 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(5))
def test_record_stays_within_c_with_narrow_parameters(dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 4, 8).to(dtype)
    grads = private_grads(
        mixed_precision_model().to(dtype),
        lambda m, x, on: (m(x) * on).sum(),
        [x, torch.tensor([[1], [0]])],
        0.5,
        loss_reduction="sum",
    )
    assert 0.49 < torch.cat([grad.double().flatten() for grad in grads.values()]).norm() <= 0.5


def test_optimizer_works_without_an_engine():
    model, batch = mlp(), table()
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model = dpgrad.GradSampleModule(model)
    optimizer = dpgrad.DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.0), noise_multiplier=0, max_grad_norm=1, expected_batch_size=12
    )
    step(model, optimizer, batch)
    assert_same(applied(model), expected)
    assert all(p.grad_sample is None for p in model.parameters())


def test_noise_schedule_moves_on_after_a_split_draw_was_left():
    model, optimizer, loader = privatize(mlp(), table(), noise=2.0, max_physical_batch_size=4)
    scheduler = StepNoise(optimizer, step_size=1, gamma=0.5)
    with pytest.warns(PrivacyWarning, match="partial sum"):
        for given in loader:
            step(model, optimizer, given)
            break
    scheduler.step()
    assert optimizer.noise_multiplier == 1.0


def test_penalty_of_a_step_that_was_not_taken_is_not_added_again():
    model, optimizer, loader = privatize(mlp(), table(), 1e-12)
    for _ in range(2):
        optimizer.zero_grad()
        classify(model, *next(iter(loader))).backward()
        optimizer.add_penalty(model[0].bias.sum())
        optimizer.add_penalty(2 * model[0].bias.sum())
    optimizer.step()
    torch.testing.assert_close(model[0].bias.grad, torch.full((6,), 3.0).double())


@pytest.mark.parametrize("early", [True, False])
def test_gradient_hook_gets_the_noisy_gradient_until_it_is_removed(early):
    engine, model, mask = PrivacyEngine(), mlp(), torch.tensor([1.0, 0, 1, 0, 1, 0]).double()
    handle = model[0].bias.register_hook(lambda grad: grad * mask) if early else None
    model, optimizer, loader = privatize(model, table(), noise=1.0, engine=engine)
    handle = handle or model[0].bias.register_hook(lambda grad: grad * mask)
    step(model, optimizer, next(iter(loader)))
    assert torch.equal(model[0].bias.grad != 0, mask.bool())
    classify(engine.detach(model), *table()).backward()
    assert torch.equal(model[0].bias.grad != 0, mask.bool())
    model, optimizer, loader = privatize(model, table(), noise=1.0, engine=engine)
    handle.remove()
    step(model, optimizer, next(iter(loader)))
    assert model[0].bias.grad.all()


def test_model_can_be_converted_between_backward_and_step_but_its_gradient_not_clamped():
    model, _, loader = privatize(mlp(), table())
    classify(model, *next(iter(loader))).backward()
    with pytest.raises(DpgradError, match="clip_grad_value_"):
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
    assert model.cpu().float()[0].weight.grad.dtype == torch.float32


@pytest.mark.parametrize("first", [True, False])
def test_second_optimizer_on_the_private_model_is_told_that_it_has_no_gradient(first):
    model = mlp()
    other = torch.optim.SGD(model[2].parameters(), 0.1)
    model, optimizer, loader = privatize(model, table(), optimizer=torch.optim.SGD(model[0].parameters(), 0.1))
    classify(model, *next(iter(loader))).backward()
    with pytest.warns(PrivacyWarning, match=r"no gradient to apply to 2\.weight"):
        for each in (other, optimizer) if first else (optimizer, other):
            each.step()


@pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
def test_head_that_is_trained_without_noise_is_reported():
    engine, head = PrivacyEngine(), nn.Linear(3, 3).double()
    model, optimizer, loader = privatize(mlp(), table(), engine=engine)
    step(nn.Sequential(model, head), optimizer, next(iter(loader)))
    with pytest.warns(PrivacyWarning, match="outside the private model"):
        torch.optim.SGD(head.parameters(), 0.1).step()
    assert "outside the private model" in str(engine.report(1e-5))


def test_scaler_counts_steps_and_not_pieces():
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu", 1.0, growth_interval=2)
    model, optimizer, loader = privatize(model, [torch.randn(12, 4), table()[1]], max_physical_batch_size=2)
    for given in (piece for _ in range(5) for piece in loader):
        scaler.scale(classify(model, *given)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (4.0, 1)
