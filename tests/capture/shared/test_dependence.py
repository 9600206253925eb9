"""A shared term must be the same whatever was drawn. One that is not moves every record's gradient."""

import math
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import DpgradError
from dpgrad.capture.shared.row_prints import RowPrints
from dpgrad.capture.shared.trends import Wavering
from tests.capture.shared.draws import (
    RECORDS,
    Net,
    assert_exact_steps,
    backward_of,
    dataset,
    private_run,
    reals,
    remarks_of,
    steps,
)
from tests.capture.shared.test_public_passes import fake, noise, real
from tests.capture.shared.test_totals import l2, mse, weight

# --- Sensitivity ---

BOUND = 0.1
SHARED = {
    "penalty": lambda m, x, y, c: mse(m, x, y) + l2(m),
    "likelihood": lambda m, x, y, c: mse(m, x, y) / (2 * m.log_sigma.exp() ** 2) + m.log_sigma,
    "fakes": lambda m, x, y, c: real(m, x) + 10 * fake(m, 2),
    "negatives": lambda m, x, y, c: F.softplus(m(x) @ m(m.fakes[:2].clone()).T).mean(),
}


def moves_by_one_record(loss):
    """Return how far the clipped sum moves between each two draws that differ in one record, and the remarks."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    run = private_run(Net(), [tensor[:4] for tensor in dataset()], BOUND, engine=engine, batch_size=2)
    sums = {}
    for numbers, grads in steps(*run, backward_of(loss), epochs=10):
        sums[frozenset(numbers)] = 2 * torch.cat([grad.flatten() for grad in grads.values()])
    assert {len(draw) for draw in sums} >= {0, 1, 2, 3}
    neighbours = [(first, second) for first, second in combinations(sums, 2) if len(first ^ second) == 1]
    return [float((sums[first] - sums[second]).norm()) for first, second in neighbours], engine.ledger.broken


@pytest.mark.parametrize("name", SHARED)
def test_one_more_record_moves_the_sum_by_at_most_the_bound(name):
    moves, remarks = moves_by_one_record(SHARED[name])
    assert 0.99 * BOUND < max(moves) <= BOUND * (1 + 1e-9)
    assert remarks == []


def test_term_that_moves_the_sum_by_more_is_reported():
    with pytest.warns(dpgrad.PrivacyWarning):
        moves, remarks = moves_by_one_record(lambda m, x, y, c: mse(m, x, y) + l2(m) * (1 - 2 * len(x[c == 1])))
    assert max(moves) > 1.5 * BOUND
    assert remarks


# --- Numbers that Python computes from the draw ---


def added_for_each_record(m, x, y, c):
    loss = mse(m, x, y)
    for _ in range(len(x)):
        loss = loss + m.log_sigma
    loss.backward()


def a_call_for_each_record(m, x, y, c):
    real(m, x).backward()
    for _ in range(len(x)):
        m(noise(1)).mean().backward()


def noisy_replay(m, x, y, c):
    (real(m, x) + m(0.1 * noise(7) + vars(m).get("earlier", 0)).square().mean()).backward()
    if len(x):
        m.earlier = torch.tensor(x.tolist()[0])


def earlier_ids(m, x, y, c):
    ids = torch.tensor(vars(m).get("ids", [0, 0]))
    (real(m, x) + weight(m)[ids].square().sum()).backward()
    m.ids = [*map(int, c), 0, 0][:2]


def adding(term):
    return backward_of(lambda m, x, y, c: mse(m, x, y) + term(m, x, c))


REPORTED = {
    "length of a selection": (adding(lambda m, x, c: l2(m) * len(x[c == 1])), "length of a selection"),
    "fakes over a selection": (adding(lambda m, x, c: fake(m) / (1 + len(x[c == 1]))), "up and down"),
    "root of the size": (adding(lambda m, x, c: m.log_sigma / math.sqrt(len(x) + 1)), "up and down"),
    "size inside": (adding(lambda m, x, c: (weight(m) * len(x)).square().sum()), "up and down"),
    "count from a list": (adding(lambda m, x, c: m.log_sigma * sum(c.tolist())), "up and down"),
    "count of conditions": (adding(lambda m, x, c: m.log_sigma * sum(1 for label in c if label == 1)), "up and down"),
    "index from a list": (adding(lambda m, x, c: weight(m)[sum(c.tolist()) % 5].sum()), "out of torch"),
    "index from a selection": (adding(lambda m, x, c: weight(m)[len(x[c == 1]) % 5].sum()), "index that changes"),
    "fakes times a statistic": (adding(lambda m, x, c: m(noise(7) * x.sum().exp().item()).mean()), "reads a number"),
    "selection in a learned factor": (
        backward_of(lambda m, x, y, c: mse(m, x, y) * (m.log_sigma * len(x[c == 1]))),
        "up and down",
    ),
    "size in a learned factor": (
        backward_of(lambda m, x, y, c: mse(m, x, y) * (m.log_sigma / max(len(x), 1))),
        "loss_reduction",
    ),
    "added for each record": (added_for_each_record, "larger draw"),
    "a call for each record": (a_call_for_each_record, "follow the size of the draw"),
    "an earlier row with noise": (noisy_replay, "out of torch"),
    "earlier ids": (earlier_ids, "out of torch"),
}


SLOW = {"fakes over a selection", "size inside", "count of conditions", "size in a learned factor", "earlier ids"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] if name in SLOW else []) for name in REPORTED]
)
def test_term_that_python_computes_from_the_draw_is_reported(name):
    body, message = REPORTED[name]
    assert any(message in remark for remark in remarks_of(Net(), dataset(), body, epochs=4))


def test_fakes_that_follow_a_selection_are_reported_though_all_batches_have_one_size():
    body = adding(lambda m, x, c: m(noise(7 + len(x[x[:, 0] > 0]))).mean())
    remarks = remarks_of(Net(), dataset(), body, batch_size=2, poisson_sampling=False)
    assert any("follow the size of the draw" in remark for remark in remarks)


def annealed(m, x, y, c):
    m.step = vars(m).get("step", 0) + 1
    len(x)
    (mse(m, x, y) + m.step / 7 * m.log_sigma).backward()  # From step 4 to step 5, the size changes in that ratio too.


def count_logged_before_the_term(m, x, y, c):
    loss = mse(m, x, y)
    (c >= 0).sum().item()
    (loss + 5 * m.log_sigma).backward()


HARMLESS = {
    "annealed": annealed,
    "a logged count equals a constant": count_logged_before_the_term,
    "a fake for each record, and one for none": adding(lambda m, x, c: m(noise(max(len(x), 1))).mean()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_chance_casts_no_doubt_on_a_term(name):
    assert remarks_of(Net(), dataset(), HARMLESS[name]) == []


def test_schedule_that_changes_between_draws_as_the_pieces_do_is_no_fault():
    def body(m, x, y, c):
        sizes.append(len(x))
        has_grown = (3, 2, 3) in zip(sizes, sizes[1:], sizes[2:], strict=False)
        (mse(m, x, y) + (0.003 if has_grown else 0.002) * m.log_sigma).backward()

    sizes = []
    assert remarks_of(Net(), dataset(), body, max_physical_batch_size=3) == []
    assert (3, 2, 3) in zip(sizes, sizes[1:], sizes[2:], strict=False), sizes


def test_learned_factor_may_hold_the_division_of_the_mean():
    def loss(m, x, y, c):
        return (m(x) - y).square().sum() / (2 * max(len(x), 1) * m.log_sigma.exp()) + m.log_sigma

    assert_exact_steps(Net(), dataset(), loss)


@pytest.mark.parametrize(
    "schedule",
    [lambda step: min(step / 40, 1), lambda step: step % 10, lambda step: step % 2, lambda step: math.sin(step**2)],
    ids=["ramp", "cycles", "switch", "random"],
)
def test_schedule_is_not_taken_for_a_count(schedule):
    history = Wavering()
    for step in range(100):
        history.add(schedule(step))
        assert not history.wavers


# --- Rows of the dataset ---


def test_undrawn_rows_are_refused_though_they_are_normalised_and_flipped():
    pixels = torch.randint(256, (RECORDS, 64), device="cpu", generator=torch.Generator().manual_seed(0)).double()
    body = backward_of(lambda m, x: m(x).mean() + m((pixels[:7].flip(1).to(x.device) / 255 - 0.13) / 0.3).mean())
    with pytest.raises(DpgradError, match="rows of the private dataset"):
        remarks_of(nn.Linear(64, 1).double(), [pixels], body)


def test_public_rows_may_have_the_masks_and_positions_of_private_ones():
    positions = torch.arange(40, device="cpu")
    masks = (positions < torch.tensor([[30], [33], [36]], device="cpu")).long()
    times = reals(1, 40)
    prints = RowPrints([masks, masks * positions, times])
    assert not prints.has_private(prints.read([masks, masks * positions, times]))
