"""Whatever cannot be attributed to records is refused, and reaches neither the weights nor the buffers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import DpgradError
from tests.capture.lone_cases import Scale
from tests.oracle import assert_exact, privatize, squared_error
from tests.toy_models import Lambda, classify, mlp, reals, table

pytestmark = pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")


def assert_refused(model, batch, loss, match, drawn=True):
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = dpgrad.PrivacyEngine()
    model, optimizer, loader = privatize(model, batch, engine=engine, optimizer=optimizer)
    with pytest.raises(DpgradError, match=match):
        for given in loader if drawn else [batch]:
            loss(model, *given).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert engine.accountant.history == []


def overwritten(x):
    x = x.clone()
    x[1:] = x[:-1].clone()
    return x


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad


MIXERS = {
    "centre": lambda x: x - x.mean(0),
    "detached scale": lambda x: x / x.detach().std(),
    "largest": lambda x: x / x.abs().max(),
    "item": lambda x: x / x.abs().max().item() ** 0.5,
    "count": lambda x: x / (1 + int((x.abs() * 10).long().sum())),
    "list of norms": lambda x: x / max(x.detach().norm(dim=1).tolist()),
    "tensor of totals": lambda x: x * torch.tensor([x.detach().mean(), x.detach().std()]).sum(),
    "scalar argument": lambda x: x + torch.full((), x.detach().mean()),
    "numpy": lambda x: x - torch.from_numpy(x.detach().numpy().mean(0)),
    "functional batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x + x.roll(1, 0),
    "mixup": lambda x: x + x[torch.arange(len(x)).roll(1)],
    "first record": lambda x: x - x[0],
    "neighbours": lambda x: F.pad(x[1:] - x[:-1], (0, 0, 1, 0)),
    "gathered": lambda x: x + x.gather(0, torch.arange(len(x)).roll(1)[:, None].expand_as(x)),
    "gathered by rank": lambda x: x.gather(0, x.argsort(0)),
    "scattered in another order": lambda x: x.masked_scatter(torch.ones_like(x).bool(), x.T.contiguous()),
    "overwritten": overwritten,
    "similarity": lambda x: (x @ x.T).softmax(1) @ x,
    "attention over records": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "scrambled": lambda x: x.reshape(2, -1).T.reshape(x.shape),
    "best half": lambda x: x * (x[:, 0].argsort().argsort() < 3)[:, None],
    "cumulative": lambda x: x.cumsum(0),
    "records as channels": lambda x: F.avg_pool1d(x.T, 3, 1, 1).T,
    "records as a sequence": lambda x: nn.GRU(4, 4).double()(x[:, None])[0][:, 0],
    "message passing": lambda x: x.index_add(0, torch.arange(len(x)).roll(1), x),
    "sparse product": lambda x: torch.sparse.mm(torch.ones(len(x), len(x)).double().to_sparse(), x),
    "custom function": Centre.apply,
    "checkpointed": lambda x: checkpoint(lambda h: h - h.mean(0), x, use_reentrant=False),
}


@pytest.mark.parametrize("size", [4, 6])
@pytest.mark.parametrize("drawn", [True, False])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("name", MIXERS)
def test_layer_that_mixes_records_is_named(name, place, drawn, size):
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    layers.insert(place, Lambda(lambda m, x: MIXERS[name](x)))

    def loss(model, x, y):
        return F.mse_loss(model(x), y)

    model, batch = nn.Sequential(*layers).double(), [reals(size, 4), reals(size, 4)]
    assert_refused(model, batch, loss, rf"{place} \(Lambda\)", drawn)


def dice(model, x, y):
    p, y = model(x).sigmoid(), (y > 0).double()
    return 1 - 2 * (p * y).sum() / (p.sum() + y.sum())


def tokens(model, x, y):
    return model(x).flatten(0, 1), y.flatten()


LOSSES = {
    "token mean": (lambda *given: F.cross_entropy(*tokens(*given)), "total of tokens"),
    "token mean by nll": (lambda m, x, y: F.nll_loss(m(x).log_softmax(2).mT, y), "total of tokens"),
    "class weights": (
        lambda m, x, y: nn.CrossEntropyLoss(torch.tensor([1.0, 5, 9]).double())(m(x)[:, 0], y[:, 0]),
        "class weights",
    ),
    "token mean by hand": (
        lambda m, x, y: F.cross_entropy(*tokens(m, x, y), reduction="sum") / (y >= 0).sum(),
        "`div`",
    ),
    "mean of a selection": (lambda m, x, y: m(x)[y >= 0].mean(), "differs between records"),
    "pooled dice": (lambda m, x, y: dice(m, x, y[..., None]), r"`div` in dice \(test_refusals.py, line \d+\)"),
    "targets on another axis": (
        lambda m, x, y: F.mse_loss(m(x).flatten(1)[:, :6].T, x.flatten(1)[:, :6]),
        "`mse_loss`",
    ),
    "root mean square": (lambda m, x, y: m(x).square().mean().sqrt(), "`sqrt`"),
    "contrastive": (lambda m, x, y: F.cross_entropy(m(x)[:, 0] @ m(x)[:, 1].T, torch.arange(len(x))), "`mm`"),
    "hardest records": (lambda m, x, y: m(x).square().mean((1, 2)).topk(2).values.mean(), "`topk`"),
    "normalised through item": (lambda m, x, y: m(x / x.std().item()).mean(), r"\.item\(\)"),
    "loss over its own value": (lambda m, x, y: (loss := m(x).square().mean()) / loss.item(), r"\.item\(\)"),
    "adversarial step of pooled length": (
        lambda m, x, y: m(x + (g := torch.autograd.grad(m(x.requires_grad_()).sum(), x)[0]) / g.norm()).mean(),
        "norm",
    ),
    "mixup before the model": (lambda m, x, y: m(x + x.flip(0)).mean(), "`flip`"),
    "penalty alone": (lambda m, x, y: m[0].weight.square().sum(), "0.weight.*add_penalty"),
    "gradient penalty on the whole batch's norm": (
        lambda m, x, y: torch.autograd.grad(m(x.requires_grad_()).sum(), x, create_graph=True)[0].norm(),
        "norm.*works across",
    ),
    "parameter gradients": (lambda m, x, y: torch.autograd.grad(m(x).sum(), m[0].weight), "autograd.grad"),
    "folded through numpy": (lambda m, x, y: m(torch.from_numpy(x.numpy()).flatten(0, 1)).mean(), "drew 6 records"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_that_is_not_a_sum_over_records_is_refused(name):
    y = torch.tensor([[0, 1, 2], [1, -100, -100], [2, 2, -100]] * 2)
    assert_refused(mlp(), [reals(6, 3, 4), y], *LOSSES[name])


ACCEPTED = {
    "weight penalty": lambda m, x, y: m(x).mean() + m[0].weight.square().sum(),
    "equal token counts": lambda m, x, y: F.cross_entropy(*tokens(m, x, y.clamp(min=0)), label_smoothing=0.1),
    "per-record cross-entropy": lambda m, x, y: dpgrad.per_record_cross_entropy(
        m(x).mT, y, torch.tensor([1.0, 5, 9]).double()
    ),
    "soft targets": lambda m, x, y: F.cross_entropy(m(x)[:, 0], x[:, 1, :3].softmax(1)),
    "weighted terms": lambda m, x, y: (
        0.5 * F.l1_loss(m(x), x[..., :3]) - torch.stack([m(x).mean(), m(x).sum() / len(x)]).mean()
    ),
    "divergence": lambda m, x, y: F.kl_div(m(x).log_softmax(2), x[..., :3].softmax(2), reduction="batchmean"),
    "sum of a selection": lambda m, x, y: m(x)[y >= 0].square().sum() / len(x),
    "folded before the model": lambda m, x, y: m(x.flatten(0, 1)).square().mean(),
    "time first before the model": lambda m, x, y: m(x.transpose(0, 1)).mean(0).square().mean(),
    "views side by side": lambda m, x, y: m(torch.cat([x, x.flip(2), -x])).square().mean(),
    "views one after another": lambda m, x, y: m(x).square().mean() + m(x.flip(2)).abs().mean(),
    "micro-batches": lambda m, x, y: sum(m(part).square().mean() * len(part) for part in x.split(3)) / len(x),
    "augmented one by one": lambda m, x, y: (
        m(torch.stack([record.flip(0) / record.norm() for record in x])).square().mean()
    ),
    "mean over equal masks": lambda m, x, y: (m(x).square().sum(2) * (mask := y == y)).sum() / mask.sum(),
    "logged before use": lambda m, x, y: ((y == 1).double().mean().item(), m(x).square().mean() * (1 / 6))[1],
    "ctc on joined targets": lambda m, x, y: F.ctc_loss(
        m(x).log_softmax(2).transpose(0, 1), y[y > 0], torch.full((len(x),), 3), (y > 0).sum(1)
    ),
    "siamese": lambda m, x, y: F.triplet_margin_loss(m(x[:, 0]), m(x[:, 1]), m(x[:, 2])),
    "submodules and bare weights": lambda m, x, y: F.linear(m[0](x), m[2].weight).square().mean(),
    "forward called directly": lambda m, x, y: m.forward(x).square().mean(),
    "adversarial input": lambda m, x, y: (
        m(x + torch.autograd.grad(m(x.requires_grad_()).sum(), x)[0].sign()).square().mean()
    ),
    "ctc": lambda m, x, y: F.ctc_loss(
        m(x).log_softmax(2).transpose(0, 1), y[:, :1].clamp(min=1), (y >= 0).sum(1), torch.ones_like(y[:, 0])
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_loss_that_is_a_sum_over_records_is_exact(name):
    y = torch.tensor([[0, 1, 2], [1, -100, -100], [2, 2, -100]] * 2)
    assert_exact(mlp(), [reals(6, 3, 4), y], ACCEPTED[name])


def test_undeclared_time_first_input_is_refused():
    assert_refused(mlp(), [reals(16, 5, 4)], lambda m, x: m(x).mean(0).square().mean(), "batch_first", drawn=False)
    assert_refused(nn.LSTM(4, 3).double(), [reals(5, 7, 4)], lambda m, x: m(x)[0].mean(), "batch_first")


def test_concatenated_rows_that_are_centred_together_are_refused():
    def collate(graphs):
        nodes = torch.cat(graphs)
        return nodes - nodes.mean(0)

    graphs = [reals(nodes, 4) for nodes in (3, 2, 5)]
    model = mlp()
    model, _, loader = dpgrad.PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters()), noise_multiplier=1, max_grad_norm=1,
        data_loader=DataLoader(graphs, 3, collate_fn=collate),
    )  # fmt: skip
    with pytest.raises(DpgradError, match="depend on the other records"):
        model(next(iter(loader))).mean().backward()


def test_parameter_in_a_custom_function_is_named_and_the_rest_cannot_be_stepped_on():
    model = Lambda(lambda m, x: m.a(Scale.apply(x, m.gain)), gain=(4,), a=nn.Linear(4, 2)).double()
    model, optimizer, _ = privatize(model, table())
    with pytest.raises(DpgradError, match="gain received a gradient"):
        squared_error(model, reals(3, 4)).backward()
    with pytest.raises(DpgradError, match="gain received a gradient"):
        optimizer.step()


def test_input_overwritten_after_use_is_caught():
    def forward(m, x):
        hidden = x * 2
        out = m.a(hidden)
        hidden.zero_()
        return out

    model, optimizer, _ = privatize(Lambda(forward, a=nn.Linear(4, 2)).double(), table())
    with pytest.raises(RuntimeError, match="inplace"):
        squared_error(model, reals(3, 4)).backward()

    model, optimizer, loader = privatize(mlp(), table())
    x, y = next(iter(loader))
    classify(model, x, y).backward()
    x.zero_()
    with pytest.raises(DpgradError, match="changed in place"):
        optimizer.step()


def remembering(update):
    def forward(m, x):
        update(m, x)
        return m.a(x)

    model = Lambda(forward, a=nn.Linear(4, 2))
    model.register_buffer("seen", torch.ones(4))
    model.register_buffer("variance", torch.ones(4))
    return model.double()


@pytest.mark.parametrize(
    "update",
    [
        lambda m, x: m.seen.lerp_(x.mean(0), 0.1),
        lambda m, x: m.seen.data[:2].copy_(x[0, :2]),
        lambda m, x: setattr(m, "seen", x.amax(0)),
        lambda m, x: setattr(m.seen, "data", x.amax(0)),
        lambda m, x: m.a.bias.data.sub_(x.mean()),
        lambda m, x: F.batch_norm(x, m.seen, m.variance, training=True),
        lambda m, x: F.instance_norm(x[..., None].expand(-1, -1, 2), m.seen, m.variance),
        lambda m, x: F.embedding((x > 0).long(), m.a.weight, max_norm=0.01),
    ],
)
@pytest.mark.parametrize("grad", [True, False])
def test_records_never_reach_a_buffer_or_parameter(update, grad):
    def loss(model, x):
        with torch.set_grad_enabled(grad):
            return squared_error(model, x)

    assert_refused(remembering(update), [reals(5, 4)], loss, "saved without noise", drawn=False)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4).requires_grad_(False),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ],
)
def test_running_statistics_are_checked_at_set_up_and_at_every_forward(layer):
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), layer), torch.randn(5, 4, 3)
    with pytest.raises(DpgradError, match=r"1 \(\w+Norm1d\).*fix"):
        privatize(model, [x])
    model, _, _ = privatize(model.eval(), [x])
    model(x)
    with torch.no_grad(), pytest.raises(DpgradError, match=r"1 \(\w+Norm1d\)"):
        model.train()(x)
    assert layer.running_mean.eq(0).all()


def test_max_norm_is_refused_when_set_later():
    ids = torch.randint(5, (4, 2))
    model, _, _ = privatize(nn.Embedding(5, 3), [ids])
    model.max_norm = 0.1
    with pytest.raises(DpgradError, match="max_norm"):
        model(ids)


def test_tracing_leaves_other_models_alone():
    _, _, loader = privatize(mlp(), table())
    other = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    x, y = next(iter(loader))
    classify(other, x, y).sqrt().backward()
    assert type(other[0].weight.grad) is torch.Tensor
    assert other[0].weight.grad.norm() > 0


@pytest.mark.parametrize("drawn", [True, False])
@pytest.mark.parametrize("size", [4, 6])
def test_mixing_in_an_argument_that_left_torch_is_refused(size, drawn):
    model = Lambda(lambda m, x, extra: m.a(x + extra - extra.mean(0)), a=nn.Linear(4, 2)).double()

    def loss(model, x, extra):
        return squared_error(model, x, torch.from_numpy(extra.numpy().copy()))

    assert_refused(model, [reals(size, 4), reals(size, 4)], loss, "`mean`", drawn)


def test_token_mean_through_item_is_refused_in_the_model_and_reported_outside():
    def token_mean(m, x, mask):
        return (m.a(x).square().sum(2) * mask).sum() / mask.sum().item()

    batch = [reals(4, 3, 4), torch.tensor([[1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 1, 0]])]
    model = Lambda(token_mean, a=nn.Linear(4, 2)).double()
    assert_refused(copy.deepcopy(model), batch, lambda m, *given: m(*given), r"\.item\(\)")
    engine = dpgrad.PrivacyEngine()
    model, _, loader = privatize(model, batch, engine=engine)
    with pytest.warns(dpgrad.PrivacyWarning, match="count of tokens"):
        token_mean(model, *next(iter(loader)))
    assert len(engine.ledger.broken) == 1


def test_read_that_was_harmless_at_first_is_checked_again():
    model = Lambda(lambda m, x: m.a(x / max(int(x.abs().max()), 5)), a=nn.Linear(4, 2)).double()
    model = dpgrad.GradSampleModule(model)
    model(reals(4, 4))
    with pytest.raises(DpgradError, match="out of torch"):
        model(reals(4, 4) * 100)


def test_reads_that_feed_numpys_randomness_are_let_through():
    def masked(m, x):
        draws = [np.random.rand(1 + int(abs(value) * 9))[-1] for value in x[:, 0].tolist()]
        return m.a(x * torch.tensor(draws)[:, None])

    model, x = dpgrad.GradSampleModule(Lambda(masked, a=nn.Linear(4, 2)).double()), reals(6, 4)
    np.random.seed(0)
    expected = [masked(copy.deepcopy(model._module), x), np.random.rand()]
    np.random.seed(0)
    torch.testing.assert_close([model(x), np.random.rand()], expected)


@pytest.mark.parametrize(
    "function",
    [lambda bias, h: h * (bias * 2).sum((0, 1)), lambda bias, h: h * (bias * 2).transpose(0, 1)[:, :1].flatten()],
)
def test_shared_rows_taken_for_records_cannot_slip_through_a_reentrant_checkpoint(function):
    def forward(m, x):
        return checkpoint(function, m.table(torch.arange(16).view(4, 4)), m.a(x), use_reentrant=True)

    model = Lambda(forward, table=nn.Embedding(16, 1), a=nn.Linear(4, 4)).double()
    assert_refused(model, [reals(4, 4)], squared_error, "use_reentrant=False")


def test_batches_of_text_from_two_draws_are_not_taken_for_one():
    model = nn.Linear(1, 1)
    model, _, loader = dpgrad.PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters()), noise_multiplier=1, max_grad_norm=1,
        data_loader=DataLoader(["a", "bb", "ccc"], 3),
    )  # fmt: skip
    with pytest.raises(DpgradError, match="different batches"):
        for texts in (next(iter(loader)) for _ in range(2)):
            model(torch.tensor([[float(len(text))] for text in texts])).mean().backward()


@pytest.mark.parametrize("update", [lambda m, x: m.seen.copy_(x[0]), lambda m, x: m.a.bias.data.add_(x.mean())])
def test_training_loop_cannot_write_records_into_the_model(update):
    def loss(model, x):
        update(model, x)
        return squared_error(model, x)

    assert_refused(remembering(lambda m, x: None), [reals(5, 4)], loss, "saved without noise")


def test_buffer_that_the_training_loop_replaces_by_records_stops_the_step():
    model, optimizer, loader = privatize(remembering(lambda m, x: None), [reals(5, 4)])
    (x,) = next(iter(loader))
    model.seen = x.mean(0)
    squared_error(model, x).backward()
    with pytest.raises(DpgradError, match="'seen'"):
        optimizer.step()
