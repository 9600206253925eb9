"""A step in which a record's place or rank in the batch changes its gradient is unchecked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.loops import assert_right, assert_unchecked, train
from tests.toy_models import Lambda, classify, mlp, reals, table

TABLE = torch.randn(20, generator=torch.Generator().manual_seed(0)).double()


def places(losses):
    return torch.arange(len(losses))


def written(index, change):
    def write(losses):
        losses = losses.clone()
        losses[index] = change(losses[index])
        return losses

    return write


def scaled_in_turn(losses):
    losses = losses.clone()
    for place in range(len(losses)):
        losses[place] *= place
    return losses


BY_PLACE = {
    "every other": lambda losses: losses[::2],
    "first": lambda losses: losses[0],
    "all but the last": lambda losses: losses[:-1],
    "listed": lambda losses: losses[[0, 2]],
    "index_select": lambda losses: losses.index_select(0, torch.tensor([0, 0, 1, 2, 3, 4, 5])),
    "masked": lambda losses: losses[places(losses) < 2],
    "masked_select": lambda losses: losses.masked_select(places(losses) < 2),
    "masked_fill": lambda losses: losses.masked_fill(places(losses) < 2, 0),
    "index_fill": lambda losses: losses.index_fill(0, torch.tensor([1]), 0),
    "ramp": lambda losses: losses * torch.linspace(0, 1, len(losses)),
    "table": lambda losses: losses * TABLE[: len(losses)],
    "ramp after a random draw": lambda losses: (torch.rand(1), losses * places(losses))[1],
    "dot": lambda losses: losses @ TABLE[: len(losses)] / len(losses),
    "ranked": lambda losses: losses.sort().values * (places(losses) < 2),
    "ranked by index": lambda losses: losses[losses.argsort()] * 0.9 ** places(losses),
    "zeroed": written(slice(2), lambda part: 0),
    "doubled": written(slice(2), lambda part: part * 2),
    "scaled in turn": scaled_in_turn,
    "halves": lambda losses: torch.cat([losses[:3] * 2, losses[3:]]),
    "half detached": lambda losses: torch.cat([losses[:3].detach(), losses[3:]]),
    "stacked": lambda losses: torch.stack([loss * place for place, loss in enumerate(losses)]),
    "stacked from a table": lambda losses: torch.stack([loss * TABLE[place] for place, loss in enumerate(losses)]),
    "masked with the labels": lambda losses: losses[(losses > 0) & (places(losses) % 2 == 0)],
    "other entries": lambda losses: torch.cat([(both := torch.stack([losses, -losses], 1))[::2, 0], both[1::2, 1]]),
    "rolled": lambda losses: torch.stack([row.roll(i) for i, row in enumerate(losses[:, None] * TABLE[:3])])[:, 0],
    "looked up": lambda losses: losses * TABLE[:12].view(6, 2)[places(losses), (losses > 1).long()],
    "random times a ramp": lambda losses: losses * (torch.rand(len(losses)) * places(losses)),
    "added up": lambda losses: sum(loss * place for place, loss in enumerate(losses)),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", BY_PLACE)
def test_weight_by_place_or_rank_is_remarked(name, inside):
    def loss(model, x, y):
        return BY_PLACE[name](F.cross_entropy(model.a(x), y, reduction="none")).sum() / len(x)

    model = Lambda(loss, a=mlp())
    assert_unchecked(model, lambda m, x, y: (m(x, y) if inside else loss(m, x, y)).backward(), table(6), "place")


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: F.cross_entropy(m(x), y, reduction="none").backward(TABLE[:6] / 6),
        lambda m, x, y: F.cross_entropy(m(x), places(y) % 3).backward(),
        lambda m, x, y: m(x)[places(y), places(y) % 3].mean().backward(),
        lambda m, x, y: m(x).gather(1, places(y)[:, None] % 3).mean().backward(),
        lambda m, x, y: F.mse_loss(m(x), reals(6, 3).zero_().index_put((places(y), y), TABLE[:6])).backward(),
        lambda m, x, y: classify(m, x + TABLE[:6, None], y).backward(),
        lambda m, x, y: classify(m, torch.cat([x[:, 1:], TABLE[:6, None]], 1), y).backward(),
    ],
)
def test_gradient_target_or_input_by_place_is_remarked(step):
    assert_unchecked(mlp(), step, table(6), "place")


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, extra: m.a(x + m.w[: len(x)]),
        lambda m, x, extra: m.a(x + m.table(torch.arange(len(x)))),
        lambda m, x, extra: m.a(x + extra),
        lambda m, x, extra: m.a(x * (x.sum().item() * 0 + torch.arange(len(x))[:, None])),
    ],
)
def test_model_that_gives_each_place_its_own_constant_is_remarked(forward):
    model, extra = Lambda(forward, a=mlp(), w=(9, 4), table=nn.Embedding(9, 4)).double(), reals(6, 4)
    assert_unchecked(model, lambda m, x, y: F.cross_entropy(m(x, extra), y).backward(), table(6), "place")


def own_entry(out, y):
    return out.flatten()[y + 3 * places(y)]


def in_turn(out, y):
    out = out.clone()
    for place in range(len(out)):
        out[place] = out[place].tanh() * 2
    return out


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize(
    "terms",
    [
        own_entry,
        in_turn,
        lambda out, y: out[places(y), y],
        lambda out, y: out[places(y).flip(0)].square(),
        lambda out, y: out[:, 0].sort().values.square(),
        lambda out, y: out * torch.full(out.shape, 0.3, dtype=out.dtype) * TABLE[:3],
        lambda out, y: torch.stack([row.square() * 2 for row in out]),
        lambda out, y: F.binary_cross_entropy_with_logits(out, torch.ones(out.shape).double(), reduction="none"),
    ],
)
def test_place_that_changes_nothing_is_unremarked(terms, size):
    assert_right(mlp(), lambda m, x, y: terms(m(x), y).mean().backward(), table(size))


def noisy(m, x, t):
    return m.a(F.dropout(x) + m.b(torch.randn(len(x), 2, dtype=x.dtype)) * t[:, None])


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x + 0.1 * torch.randn(x.shape),
        lambda x: x + 0.1 * torch.randn_like(x),
        lambda x: x.index_put((torch.rand(len(x)) < 0.5,), torch.zeros((), dtype=x.dtype)),
        lambda x: x * (torch.rand(len(x), 1) < 0.5),
        lambda x: torch.stack([record.flip(0) if torch.rand(()) < 0.5 else record for record in x]),
    ],
)
def test_random_draws_for_each_record_are_unremarked(augment):
    def step(model, x, y):
        F.cross_entropy(model(augment(x), torch.rand(len(x))), y).backward()

    assert train(Lambda(noisy, a=mlp(), b=nn.Linear(2, 4)).double(), step, table(), epochs=3)[1] == []


def test_write_to_another_entry_of_each_record_is_remarked():
    def step(model, x, y):
        for place in range(len(x)):
            x[place, place % 4] = 0
        classify(model, x, y).backward()

    assert_unchecked(mlp(), step, table(6), "place")


def test_dropout_in_the_model_does_not_make_the_loops_table_random():
    model, targets = nn.Sequential(nn.Dropout(), mlp()), reals(6, 3)
    assert_unchecked(model, lambda m, x, y: F.mse_loss(m(x), targets).backward(), table(6), "place")
