"""Loops that would train nothing, because p.grad is a placeholder until the private step."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import dpgrad
from tests.runs import Run, as_lists

NEVER_STEPPED = "dropped without a private step"


def subtract(p):
    p -= 0.1 * p.grad


def subtract_from_data(p):
    p.data -= 0.1 * p.grad.data


def replace_data(p):
    p.data = p.data - 0.1 * p.grad


UPDATES = {
    "-=": subtract,
    "data -=": subtract_from_data,
    "data =": replace_data,
    "add_": lambda p: p.add_(p.grad, alpha=-0.1),
    "sign": lambda p: p.data.sub_(p.grad.sign() * 0.1),
    "copy_": lambda p: p.copy_(-0.1 * p.grad + p),
    "out": lambda p: torch.add(-0.1 * p.grad, p, out=p),
    "addcdiv_": lambda p: p.addcdiv_(p.grad, p.grad.square().sqrt() + 1e-8, value=-0.1),
    "foreach": lambda p: torch._foreach_add_([p], [p.grad], alpha=-0.1),
    "foreach twice": lambda p: torch._foreach_sub_([p], torch._foreach_mul([p.grad], 0.1)),
    "momentum": lambda p: p.sub_(0.9 * torch.zeros_like(p) + p.grad),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_update_by_hand_is_refused_before_the_step_and_works_after_it(update):
    run = Run()
    run.backward(next(iter(run.loader)))
    with torch.no_grad(), pytest.raises(dpgrad.DpgradError, match="placeholder of zeros"):
        update(run.model.weight)
    run.optimizer.step()
    before = run.model.weight.detach().clone()
    with torch.no_grad():
        update(run.model.weight)
    assert not torch.equal(run.model.weight, before)
    assert run.charged == [(run.rate, 1)]


def with_a_buffer(model):
    buffer = torch.zeros_like(model.weight)
    model.weight -= buffer.mul_(0.9).add_(model.weight.grad)


def through_numpy(model):
    model.weight -= torch.tensor(model.weight.grad.numpy())


def as_a_vector(model):
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    vector_to_parameters(parameters_to_vector(model.parameters()) - grads, model.parameters())


@pytest.mark.parametrize("update", [with_a_buffer, through_numpy, as_a_vector])
@pytest.mark.parametrize("drawn", [False, True])
def test_roundabout_update_is_reported_by_the_third_batch(update, drawn):
    run = Run()
    run.train(run.loader)
    with run.reports(NEVER_STEPPED):
        for _ in range(3):
            run.backward(next(iter(run.loader)) if drawn else run.data[:20])
            with torch.no_grad():
                update(run.model)
            run.model.zero_grad()


@pytest.mark.parametrize("update", [with_a_buffer, through_numpy, as_a_vector])
def test_single_roundabout_update_is_in_the_report(update):
    run = Run()
    with run.reports(NEVER_STEPPED):
        run.backward(next(iter(run.loader)))
        with torch.no_grad():
            update(run.model)
        assert run.engine.report(1e-5).broken_assumptions


@pytest.mark.parametrize("collate_fn", [None, as_lists])
@pytest.mark.parametrize("ahead", [iter, list])
def test_loop_that_never_steps_is_reported(collate_fn, ahead):
    run = Run(collate_fn=collate_fn)
    with run.reports(NEVER_STEPPED):
        for batch in ahead(run.loader):
            run.optimizer.zero_grad()
            run.backward(batch)


def test_step_of_the_wrapped_optimizer_is_in_the_report():
    run = Run()
    with pytest.warns(dpgrad.PrivacyWarning):
        run.train([next(iter(run.loader))], run.optimizer.original_optimizer)
        (line,) = run.engine.report(1e-5).broken_assumptions
    assert NEVER_STEPPED in line


def test_gradients_that_are_cleared_just_before_their_step_are_reported():
    run = Run()
    with run.reports("cleared before its step"):
        for batch in run.loader:
            run.backward(batch)
            run.optimizer.zero_grad()
            run.optimizer.step()


def test_gradients_may_be_clipped_logged_and_saved():
    run, file = Run(), io.BytesIO()
    with run.reports():
        for batch in run.loader:
            run.backward(batch)
            assert nn.utils.clip_grad_norm_(run.model.parameters(), 1.0) == 0
            assert sum((p.grad**2).sum() + (p.grad * p).norm() for p in run.model.parameters()) == 0
            kept = run.model.weight.grad.clone()
            run.optimizer.step()
    torch.save(kept, file)
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is type(copy.deepcopy(kept)) is torch.Tensor
    assert repr(kept).startswith("tensor(")


def test_generator_may_take_several_steps_through_the_private_critic():
    run, generator = Run(), nn.Linear(2, 4)
    before = generator.weight.detach().clone()
    with run.reports():
        for batch in run.loader:
            for _ in range(5):
                generator.zero_grad()
                run.model(generator(torch.randn(8, 2))).mean().backward()
                run.model.zero_grad()
                generator.weight.data -= 0.1 * generator.weight.grad
            run.train([batch])
    assert not torch.equal(generator.weight, before)


def test_trained_model_may_go_over_the_loader_for_its_inputs_gradients():
    run = Run()
    with run.reports():
        run.train(run.loader)
        for x, y in run.loader:
            run.model.zero_grad()
            run.backward((x.requires_grad_(), y))
            assert x.grad.any()
