"""How a loss reduces its terms: means and sums, legacy arguments, class weights, and selections that are empty."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpgrad
from tests.loops import assert_right, assert_stopped, train
from tests.toy_models import Lambda, mlp, reals, table

pytestmark = pytest.mark.filterwarnings("ignore:size_average and reduce")

WEIGHTS = torch.tensor([1.0, 50, 3]).double()
MEANS = {
    "mean": lambda losses: losses.mean(),
    "over len": lambda losses: losses.sum() / len(losses),
    "over len, in place": lambda losses: losses.sum().div_(max(len(losses), 1)),
    "over len first": lambda losses: (losses / len(losses)).sum(),
    "over a tensor": lambda losses: losses.sum() / torch.tensor(len(losses)),
    "over a count": lambda losses: losses.sum() / (losses == losses).sum(),
    "over the elements": lambda losses: losses.sum() / (7 * len(losses)),
    "times one over len": lambda losses: losses.sum() * (1 / max(len(losses), 1)),
    "times two over len": lambda losses: losses.sum() * (2 / max(len(losses), 1)),
    "times 0.4 over len": lambda losses: losses.sum() * (0.4 / max(len(losses), 1)),
    "dot": lambda losses: losses @ (torch.ones_like(losses) / len(losses)),
    "einsum": lambda losses: torch.einsum("b,b->", losses, torch.ones_like(losses) / len(losses)),
    "two terms": lambda losses: 0.3 * losses.mean() + 7.5 * losses.square().sum() / len(losses),
    "beside a detached sum": lambda losses: losses.mean() + losses.detach().sum(),
}
SUMS = {
    "sum": lambda losses: losses.sum(),
    "scaled": lambda losses: 0.3 * losses.sum(),
    "over a constant": lambda losses: losses.sum() / 23,
    "dot": lambda losses: losses @ torch.ones_like(losses),
    "mean times len": lambda losses: losses.mean() * len(losses),
    "under a loss scale": lambda losses: losses.sum() * torch.tensor(3.0**7),
}
NEITHER = {
    "a mean and a sum": lambda losses: losses.mean() + losses.square().sum(),
    "a sum before many means": lambda losses: losses.sum() + sum(0.3**k * losses.mean() for k in range(12)),
    "divided twice": lambda losses: losses.mean() / len(losses),
}


def remarks(reduce, declared, poisson):
    def step(model, x, y):
        reduce(F.cross_entropy(model(x), y, reduction="none")).backward()

    generator = torch.Generator().manual_seed(3)
    options = {"batch_size": 6, "noise_generator": generator} if poisson else {}
    return train(mlp(), step, table(180 if poisson else 12), loss_reduction=declared, **options)[1]


@pytest.mark.parametrize("poisson", [False, True])
@pytest.mark.parametrize(
    ("declared", "reduce"),
    [pytest.param("mean", each, id=name) for name, each in MEANS.items()]
    + [pytest.param("sum", each, id=name) for name, each in SUMS.items()],
)
def test_loss_that_is_reduced_as_declared_is_unremarked(declared, reduce, poisson):
    assert remarks(reduce, declared, poisson) == []


@pytest.mark.parametrize("poisson", [False, True])
@pytest.mark.parametrize(
    ("declared", "reduce"),
    [pytest.param("mean", each, id=name) for name, each in (SUMS | NEITHER).items()]
    + [pytest.param("sum", MEANS[name], id=name) for name in ("mean", "over len", "over len first", "dot")]
    + [pytest.param("sum", each, id=name) for name, each in NEITHER.items()],
)
def test_loss_that_is_reduced_otherwise_is_remarked_once(declared, reduce, poisson):
    (remark,) = remarks(reduce, declared, poisson)
    assert f'loss_reduction="{declared}" declares' in remark


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: out.square().sum() / out.numel(),
        lambda out: F.cross_entropy(out, out.detach().softmax(1)),
        lambda out: F.kl_div(out, out.detach().softmax(1), reduction="batchmean"),
    ],
)
def test_mean_that_is_taken_as_a_sum_over_a_count_is_no_sum(loss):
    assert len(train(mlp(), lambda m, x, y: loss(m(x)).backward(), table(4), loss_reduction="sum")[1]) == 1
    assert train(mlp(), lambda m, x, y: loss(m(x)).backward(), table(4))[1] == []


def test_sum_over_the_expected_batch_size_is_no_mean():
    assert len(remarks(lambda losses: losses.sum() / 6, "mean", poisson=True)) == 1


@pytest.mark.parametrize("constant", [0.5, 0.25, 2, 6, 1 / 6])
def test_constant_that_equals_a_drawn_size_by_chance_is_unremarked(constant):
    assert remarks(lambda losses: constant * losses.mean() + 0 * len(losses), "mean", poisson=True) == []
    assert remarks(lambda losses: constant * losses.sum() + 0 * len(losses), "sum", poisson=True) == []


def test_annealed_weight_over_the_size_is_unremarked():
    weights = iter(torch.linspace(0, 1, 31).tolist())
    assert remarks(lambda losses: losses.sum() * (next(weights) / max(len(losses), 1)), "mean", poisson=True) == []


def test_several_weights_that_each_equal_some_drawn_size_are_unremarked():
    def reduce(losses):
        return sum(weight * losses.mean() for weight in (3, 4, 5, 6, 7)) + 0 * len(losses)

    assert remarks(reduce, "mean", poisson=True) == []


def test_sum_under_a_weight_that_warms_up_is_remarked():
    weights = iter(torch.linspace(0, 1, 31).tolist())
    assert len(remarks(lambda losses: losses.mean() + next(weights) * losses.sum(), "mean", poisson=True)) == 1


def test_mean_times_the_batchs_share_of_the_dataset_is_remarked():
    assert len(remarks(lambda losses: losses.mean() * (len(losses) / 180), "mean", poisson=True)) == 1


def test_sum_in_the_models_own_loss_is_remarked():
    model = Lambda(lambda m, x, y: F.cross_entropy(m.a(x), y, size_average=False), a=mlp())
    _, (remark,) = train(model, lambda m, x, y: m(x, y).backward(), table())
    assert "loss_reduction" in remark


@pytest.mark.parametrize(
    "legacy", [{"size_average": True}, {"reduce": True}, {"size_average": 1, "reduce": True, "reduction": "sum"}]
)
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_legacy_arguments_do_not_hide_the_divisor(loss, legacy):
    assert_stopped(mlp(), lambda m, x, y: loss(m(x), y, WEIGHTS, **legacy).backward(), table(), "class weights")
    assert_stopped(mlp(), lambda m, x, y: loss(m(x), y, ignore_index=1, **legacy).backward(), table(), "tokens")
    assert_right(mlp(), lambda m, x, y: loss(m(x), y, **legacy).backward(), table())


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("tokens", [(), (5,)])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"size_average": True}])
def test_class_weights_count_in_the_models_own_cross_entropy(options, tokens, size):
    def own(model, x, y):
        return F.cross_entropy(model.a(x).movedim(-1, 1), y, WEIGHTS, ignore_index=2, **options)

    def reference(model, x, y):
        smoothing = options.get("label_smoothing", 0.0)
        logits = model.a(x).movedim(-1, 1)
        dpgrad.per_record_cross_entropy(logits, y, WEIGHTS, ignore_index=2, label_smoothing=smoothing).backward()

    y = (torch.arange(size * sum(tokens or [1])).view(size, *tokens) + 1) % 3
    assert_right(
        Lambda(own, a=mlp()), lambda m, x, y: m(x, y).backward(), [reals(size, *tokens, 4), y], reference=reference
    )


def test_class_weights_that_cancel_in_batches_of_one_are_remarked():
    def step(model, x, y):
        F.cross_entropy(model(x), y, WEIGHTS).backward()

    _, (remark,) = train(mlp(), step, table(), max_physical_batch_size=1)
    assert "per_record_cross_entropy" in remark


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("reentrant", [False, True])
def test_models_own_cross_entropy_may_be_checkpointed(reentrant, size):
    def own(model, x, y):
        return checkpoint(lambda h: F.cross_entropy(h.tanh(), y, WEIGHTS), model.a(x), use_reentrant=reentrant)

    def reference(model, x, y):
        dpgrad.per_record_cross_entropy(model.a(x).tanh(), y, WEIGHTS).backward()

    batch = [reals(size, 4), (torch.arange(size) + 1) % 3]
    assert_right(Lambda(own, a=mlp()), lambda m, x, y: m(x, y).backward(), batch, reference=reference)


def test_model_whose_loss_is_on_an_empty_selection_of_its_input_takes_a_step():
    model = Lambda(lambda m, x, y: m.a(x[y > 5]).sum() / len(x), a=mlp())
    grads, remarks = train(model, lambda m, x, y: m(x, y).backward(), table())
    assert remarks == []
    assert not any(grad.any() for grad in grads.values())


def experts(model, x, y):
    h = model.a(x)
    out = torch.zeros_like(h)
    for label in range(3):
        (rows,) = torch.where(y == label)
        out.index_add_(0, rows, model.b(h[rows]) * h[rows, :1])
    return out.square().sum()


def assigned(model, x, y):
    out = model.a(x).clone()
    out[y > 0] = model.b(out[y > 0])
    return out.square().sum()


SELECTIONS = {
    "second term": lambda m, x, y: (out := m.a(x)).square().sum() + out[y > 0].square().sum(),
    "by class": lambda m, x, y: sum(m.a(x)[y == label].square().sum() * (1 + label) for label in range(3)),
    "cross-entropy": lambda m, x, y: m.a(x).sum() + F.cross_entropy(m.a(x)[y > 0], y[y > 0], reduction="sum"),
    "through a layer": lambda m, x, y: (h := m.a(x)).sum() + m.b(h[y > 0]).square().sum(),
    "before the model": lambda m, x, y: m.a(x[y == 0]).sum() + m.a(x[y > 0]).square().sum(),
    "experts": experts,
    "assigned": assigned,
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [1, 1, 2, 2], [0, 0, 1, 0], [1, 0], [2, 2, 2]])
@pytest.mark.parametrize("name", SELECTIONS)
def test_selection_of_no_record_or_of_one_is_exact(name, labels, inside):
    def step(model, x, y):
        ((model(x, y) if inside else SELECTIONS[name](model, x, y)) / len(x)).backward()

    model = Lambda(SELECTIONS[name], a=mlp(), b=nn.Linear(3, 3)).double()
    assert_right(model, step, [reals(len(labels), 4), torch.tensor(labels)])


def test_loss_on_nothing_but_an_empty_selection_is_a_step_of_noise_alone():
    def step(model, x, y):
        (model(x)[y > 5].square().sum() / len(x)).backward()
        (model(x[y > 5]).square().sum() / len(x)).backward()

    grads, remarks = train(mlp(), step, table())
    assert remarks == []
    assert not any(grad.any() for grad in grads.values())


def test_loop_may_flatten_an_empty_draw():
    sizes = []

    def step(model, x, y):
        sizes.append(len(x))
        F.cross_entropy(model(x.view(x.size(0), -1)), y).backward()

    options = {"batch_size": 1, "noise_generator": torch.Generator().manual_seed(0)}
    assert train(mlp(), step, [reals(12, 2, 2), torch.randint(3, (12,))], **options)[1] == []
    assert 0 in sizes
