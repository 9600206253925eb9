"""The mechanism core on its own, with no model, loader or optimizer."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch

from dpgrad import BudgetExceededError, DpgradError
from dpgrad.accountants import Budget, Ledger, create_accountant
from dpgrad.accountants.events import PoissonGaussian
from dpgrad.distributed.ranks import ALONE
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.mechanisms.account import Account
from dpgrad.mechanisms.charging import BatchFacts, StepFacts
from dpgrad.mechanisms.clipping import ClippedSum, ClipRule
from dpgrad.mechanisms.mechanism import dp_sgd
from dpgrad.mechanisms.noise import IndependentNoise
from dpgrad.mechanisms.randomness import create_randomness
from dpgrad.mechanisms.sampling import PoissonSampler
from dpgrad.mechanisms.step import PrivateStep

FRESH = StepFacts([BatchFacts(drawn=True, sample_rate=0.1)], noise_discount=1.0)
OWN_NOISE = IndependentNoise(create_randomness(False, None))


def new_account(budget=None):
    sampler = PoissonSampler(range(20), 0.1, 10, create_randomness(False, None))
    mechanism = dp_sgd(sampler, create_randomness(False, None))
    return Account(mechanism, Ledger(create_accountant("rdp")), budget, dataset_size=20, batch_size=2)


def step_on(weight, *pieces):
    """Return a step at C = 1 with a divisor of 2, to which the per-record gradients in `pieces` have been added."""
    rule = ClipRule("flat")
    step = PrivateStep(ClippedSum(rule, rule.groups([{"params": [weight]}]), bound=1.0, divisor=2.0))
    for piece in pieces:
        step.add({weight: (DenseGrads(torch.tensor(piece, dtype=torch.float64)), 1)})
    return step


@pytest.fixture
def weight():
    return torch.zeros(2, dtype=torch.float64, requires_grad=True)


def test_pieces_are_clipped_into_one_sum_and_charged_once(weight):
    account = new_account()
    step = step_on(weight, [[3.0, 4.0]], [[0.2, 0.0], [0.0, -7.0]])
    step.charge(0.0, {account: FRESH}, OWN_NOISE)
    assert step.release(ALONE).grads[weight].tolist() == pytest.approx([0.4, -0.1], abs=1e-12)
    assert list(account.ledger.events) == [(PoissonGaussian(0.0, 0.1), 1)]


def test_sum_is_released_only_once_and_only_after_its_charge(weight):
    step = step_on(weight, [[3.0, 4.0]])
    with pytest.raises(RuntimeError, match="after it has been charged"):
        step.release(ALONE)
    step.charge(1.0, {new_account(): FRESH}, OWN_NOISE)
    with pytest.raises(RuntimeError, match="cannot join"):
        step.add({weight: (DenseGrads(torch.ones(1, 2)), 1)})
    with pytest.raises(RuntimeError, match="charged once"):
        step.charge(0.0, {}, OWN_NOISE)
    step.release(ALONE)
    with pytest.raises(RuntimeError, match="released once"):
        step.release(ALONE)


def test_step_that_one_budget_refuses_is_in_no_ledger_and_cannot_be_released(weight):
    rich, poor = new_account(), new_account(Budget(0.01, 1e-5))
    step = step_on(weight, [[3.0, 4.0]])
    with pytest.raises(BudgetExceededError):
        step.charge(1.0, {rich: FRESH, poor: FRESH}, OWN_NOISE)
    assert rich.ledger.accountant.steps == poor.ledger.accountant.steps == 0
    with pytest.raises(RuntimeError):
        step.release(ALONE)


@pytest.mark.parametrize("budget", [None, (100.0, 1e-5)])
def test_event_that_the_accountant_does_not_know_stops_the_step(weight, budget):
    @dataclass(frozen=True)
    class CorrelatedGaussian:
        sigma: float
        q: float

    account = new_account(budget and Budget(*budget))
    mechanism = replace(account.mechanism, event=lambda sigma, facts: CorrelatedGaussian(sigma, 0.1))
    step = step_on(weight, [[3.0, 4.0]])
    with pytest.raises(DpgradError, match="does not support"):
        step.charge(1.0, {replace(account, mechanism=mechanism): FRESH}, OWN_NOISE)
    assert account.ledger.accountant.steps == 0
    with pytest.raises(RuntimeError):
        step.release(ALONE)


def test_step_takes_its_noise_from_the_mechanism_at_the_charged_scale(weight):
    class AddsItsScale(IndependentNoise):
        def next_step(self, rank, std):
            return lambda tensors: [tensor.add_(std) for tensor in tensors]

    account = new_account()
    mechanism = replace(account.mechanism, noise=AddsItsScale(create_randomness(False, None)))
    step = step_on(weight)
    step.charge(3.0, {replace(account, mechanism=mechanism): FRESH}, OWN_NOISE)
    assert step.release(ALONE).grads[weight].tolist() == [1.5, 1.5]


def test_planned_event_is_what_a_fresh_draw_is_charged():
    mechanism = new_account().mechanism
    assert mechanism.planned_event(2.0, 0.5) == mechanism.event(2.0, FRESH._replace(noise_discount=0.5))


def test_core_loads_neither_the_tracer_nor_the_loader():
    program = "import sys, dpgrad.mechanisms.step; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "dpgrad.mechanisms.charging" in loaded
    assert not [name for name in loaded if name.startswith(("dpgrad.tracing", "dpgrad.capture", "dpgrad.data"))]
