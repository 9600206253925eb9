"""Changing the noise multiplier and the clipping bound during a run."""

import pytest
import torch
from torch import nn

from dpgrad import DpgradError, PrivacyEngine, PrivacyWarning
from dpgrad.schedulers import ExponentialGradClip, LambdaNoise, StepNoise
from tests.oracle import privatize
from tests.steps import step
from tests.toy_models import Lambda, mlp, table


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


def test_noise_schedule_moves_on_after_a_split_draw_was_left():
    model, optimizer, loader = privatize(mlp(), table(), noise=2.0, max_physical_batch_size=4)
    scheduler = StepNoise(optimizer, step_size=1, gamma=0.5)
    with pytest.warns(PrivacyWarning, match="partial sum"):
        for given in loader:
            step(model, optimizer, given)
            break
    scheduler.step()
    assert optimizer.noise_multiplier == 1.0
