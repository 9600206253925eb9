"""`DPOptimizer` around torch's optimizers, with closures, penalties, gradient hooks and edits of the gradient."""

import copy

import pytest
import torch
from torch import nn

import dpgrad
from dpgrad import DpgradError, PrivacyEngine
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize
from tests.steps import applied, step
from tests.toy_models import classify, mlp, reals, table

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
