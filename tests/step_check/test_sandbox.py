"""`verify_step` leaves the model, the data and a run in progress as they were, also after Ctrl-C."""

import copy
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import DpgradError, verify_step
from dpgrad.step_check import sandbox, search
from tests.step_check.loop_cases import MIXING, RIGHT, ordinary
from tests.step_check.subjects import loader, mlp, private, table
from tests.step_check.verdicts import assert_passes, failure


def test_a_discriminator_passes_and_its_generator_is_left_alone():
    generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(generator.state_dict())

    def step(model, batch):
        F.softplus(-model(batch[0])).mean().backward()
        F.softplus(model(generator(torch.randn(len(batch[0]), 2)).detach())).mean().backward()
        generator(torch.randn(2, 2)).sum().backward()

    assert_passes(mlp(), loader(), step)
    torch.testing.assert_close(generator.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in generator.parameters())


def by_hand(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad + 1


@pytest.mark.parametrize("kind", ["ordinary", "private", "scheduled", "by hand"])
def test_a_step_that_updates_the_weights_is_refused_and_changes_nothing(kind):
    engine, model, optimizer, drawn = private(mlp(), loader())
    if kind == "scheduled":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    update = {"ordinary": optimizer.original_optimizer.step, "by hand": lambda: by_hand(model)}.get(
        kind, optimizer.step
    )
    before = copy.deepcopy(model.state_dict())

    def step(model, batch):
        ordinary(model, batch)
        update()

    with pytest.raises(DpgradError, match=r"only up to and including backward\(\)"):
        verify_step(model, drawn, step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert engine.accountant.steps == 0


@pytest.mark.parametrize("name", ["ordinary", "numpy", "seen by the tracer"])
def test_a_check_between_backward_and_step_changes_nothing_in_training(name):
    def train(checking):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        seed = torch.Generator().manual_seed(2)
        model = mlp(nn.Dropout(0.5))
        engine, model, optimizer, drawn = private(model, loader(), noise_generator=seed, max_physical_batch_size=8)

        def step(model, batch):
            optimizer.zero_grad()
            optimizer.add_penalty(model[0].weight.square().sum())
            model.eval()
            (RIGHT | MIXING)[name](model, batch)

        for number, batch in enumerate(drawn):
            optimizer.zero_grad()
            ordinary(model, (batch[0] * random.random() * np.random.rand(), batch[1]))
            if checking and number == 1:
                assert_passes(model, drawn, step) if name in RIGHT else failure(model, drawn, step)
            optimizer.step()
        return model.state_dict(), engine.ledger.state_dict()

    with warnings.catch_warnings(action="error"):
        (weights, ledger), (expected_weights, expected_ledger) = train(True), train(False)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert ledger == expected_ledger


def test_an_ordinary_model_and_its_dataset_are_left_as_they_were():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.steps += 1
            return super().forward(x) * (1 + 0 * self.rng.random())

    model, data = Counting(4, 3), table()
    model.register_buffer("steps", torch.zeros(()))
    model.calls, model.rng = 0, np.random.default_rng(0)
    model.weight.register_hook(lambda grad: grad * 0 + 7)
    ordinary(model, data[:5])
    twin, rows, grad, attributes = copy.deepcopy(model), data.tensors[0].clone(), model.bias.grad, set(vars(model))
    assert_passes(model, DataLoader(data, 8), RIGHT["in place"])
    assert (model.calls, model.steps, model.rng.random()) == (1, 1, twin.rng.random())
    assert model.bias.grad is grad and set(vars(model)) == attributes
    assert torch.equal(data.tensors[0], rows)
    model.zero_grad()
    ordinary(model, data[:5])
    assert (model.weight.grad == 7).all()


def test_per_record_gradients_on_show_are_left_as_they_were():
    model = dpgrad.GradSampleModule(mlp())
    ordinary(model, table()[:5])
    shown = [parameter.grad_sample for parameter in model.parameters()]
    assert_passes(model, loader(), lambda model, batch: (model.zero_grad(), ordinary(model, batch)))
    assert all(parameter.grad_sample is own for parameter, own in zip(model.parameters(), shown, strict=True))


class Interrupter:
    """Raises KeyboardInterrupt at the `count`th line that the check runs while it sets up or puts back the model."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename != sandbox.__file__ and not code.co_qualname.startswith(("wrapped_as", "set_aside")):
            return None
        self.left -= event == "line"
        if not self.left:
            raise KeyboardInterrupt
        return self


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_training_goes_on_as_before_after_an_interrupt(monkeypatch):
    # One run stands for all, which keeps this quick.
    monkeypatch.setattr(search, "trials", lambda *args: [])

    def train(interrupter):
        torch.manual_seed(0)
        data_loader, generator = DataLoader(table(4), 4), torch.Generator().manual_seed(0)
        engine, model, optimizer, drawn = private(nn.Linear(4, 3), data_loader, noise_generator=generator)
        ordinary(model, next(iter(drawn)))
        tracer = sys.gettrace()
        if interrupter is not None:
            with pytest.raises((KeyboardInterrupt, DpgradError)):
                try:
                    sys.settrace(interrupter)
                    verify_step(model, drawn, ordinary)
                finally:
                    sys.settrace(tracer)
        optimizer.step()
        optimizer.zero_grad()
        ordinary(model, next(iter(drawn)))
        optimizer.step()
        return model.weight.tolist(), engine.accountant.history, torch.rand(1).item(), list(warnings.filters)

    expected, whole = train(None), Interrupter(10**6)
    assert train(whole) == expected
    lines = 10**6 - whole.left
    assert lines > 100
    for count in range(1, lines, 11):
        assert train(Interrupter(count)) == expected, count
