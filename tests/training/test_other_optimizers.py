"""Ordinary optimizers that step beside the private one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from dpgrad import PrivacyEngine, PrivacyWarning
from tests.capture.penalty_cases import slope_of
from tests.oracle import privatize
from tests.steps import flat, step
from tests.toy_models import classify, mlp, reals, table


def test_original_optimizer_finds_nothing_to_apply():
    model = mlp()
    original, before = torch.optim.SGD(model.parameters(), 1.0), flat(model.parameters())
    classify(model, *table()).backward()
    model, _, loader = privatize(model, table(), optimizer=original)
    original.step()
    classify(model, *next(iter(loader))).backward()
    with pytest.warns(PrivacyWarning, match="no gradient"):
        original.step()
    assert torch.equal(flat(model.parameters()), before)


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


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("piece_size", [None, 1])
@pytest.mark.parametrize("precaution", [None, "detach", "inputs", "set to none", "set to zero"])
def test_generator_that_keeps_the_gradient_of_interpolates_is_reported(precaution, piece_size):
    engine, generator = PrivacyEngine(), nn.Linear(2, 4).double()
    ordinary = torch.optim.SGD(generator.parameters(), 0.1)
    critic, optimizer, loader = privatize(mlp(), [reals(3, 4)], engine=engine, max_physical_batch_size=piece_size)
    for (real,) in loader:
        optimizer.zero_grad()
        ordinary.zero_grad()
        fake = generator(reals(len(real), 2))
        between = (real + (fake.detach() if precaution == "detach" else fake)).requires_grad_()
        inputs = list(critic.parameters()) if precaution == "inputs" else None
        slope_of(critic(between).sum(), between).square().mean().backward(retain_graph=True, inputs=inputs)
        optimizer.step()

        if precaution in ("set to none", "set to zero"):
            ordinary.zero_grad(set_to_none=precaution == "set to none")
        critic(fake).mean().backward(inputs=list(generator.parameters()))
        ordinary.step()
    is_reported = ["fake.detach()" in remark for remark in engine.ledger.broken]
    assert is_reported == ([] if precaution else [True])


class _Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, other=None):
        return self.layers(x if other is None else x + other)


#: A generator's losses, each with whether its gradient depends on the records.
GENERATOR_LOSSES = {
    "in the model": (True, lambda critic, real, fake: critic(real, fake).mean()),
    "before the model": (True, lambda critic, real, fake: critic(real + fake).mean()),
    "relativistic": (True, lambda critic, real, fake: (critic(real).detach() - critic(fake)).sigmoid().mean()),
    "reconstruction": (True, lambda critic, real, fake: nn.functional.mse_loss(fake, real)),
    "in place": (True, lambda critic, real, fake: fake.sub_(real).square().mean()),
    "moments": (True, lambda critic, real, fake: (fake.mean(0) - real.mean(0)).square().sum()),
    "ordinary": (False, lambda critic, real, fake: -critic(fake.type_as(real)).mean()),
    "separate terms": (False, lambda critic, real, fake: (critic(real).mean() - critic(fake).mean()) / 2),
    "logged": (False, lambda critic, real, fake: [(fake - real).norm().item(), critic(fake).mean()][1]),
}


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("piece_size", [None, 1])
@pytest.mark.parametrize("name", GENERATOR_LOSSES)
def test_generator_beside_a_frozen_critic_is_reported_if_its_gradient_depends_on_the_records(name, piece_size):
    depends_on_records, loss = GENERATOR_LOSSES[name]
    engine, generator = PrivacyEngine(), nn.Linear(2, 4).double()
    ordinary = torch.optim.SGD(generator.parameters(), 0.1)
    critic, optimizer, loader = privatize(_Critic(), [reals(3, 4)], engine=engine, max_physical_batch_size=piece_size)
    for (real,) in loader:
        optimizer.zero_grad()
        critic(real).mean().backward()
        optimizer.step()

        critic.requires_grad_(False)
        ordinary.zero_grad()
        loss(critic, real, generator(reals(len(real), 2))).backward()
        ordinary.step()
        critic.requires_grad_(True)
    assert ["fake.detach()" in remark for remark in engine.ledger.broken] == [True] * depends_on_records


HOOK_LIFE = """
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

import dpgrad
from tests.oracle import privatize
from tests.toy_models import classify, mlp, table

counts = [len(hooks)]
engine = dpgrad.PrivacyEngine()
first, second = (privatize(mlp(), table(), engine=engine)[0] for _ in range(2))
dpgrad.verify(first, classify, *table())
counts.append(len(hooks))
for model in (first, second):
    engine.detach(model)
    counts.append(len(hooks))

try:
    privatize(first, table(), optimizer=torch.optim.SGD(second.parameters(), 0.1))
except dpgrad.DpgradError:
    counts.append(len(hooks))

exposed = dpgrad.GradSampleModule(first)
plain = torch.optim.SGD(first.parameters(), 0.1)
optimizer = dpgrad.DPOptimizer(plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=4)
counts.append(len(hooks))
exposed.to_standard_module()
counts.append(len(hooks))
print(*counts)
"""


def test_hook_on_all_optimizers_is_there_only_while_a_model_is_private():
    # In a new process, because other tests' models may still be private.
    counts = subprocess.check_output([sys.executable, "-c", HOOK_LIFE], cwd=Path(__file__).parents[2], text=True)
    assert counts.split() == ["0", "1", "1", "0", "0", "1", "0"]


AFTER_DETACH = """
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

from tests.runs import Run

run = Run()
run.train(run.loader)
run.engine.detach(run.model)
with torch.no_grad():
    for x, _ in run.loader:
        run.model(x)
assert not hooks
with run.reports("outside the private model"):
    run.train(run.loader, torch.optim.SGD(run.model.parameters(), 0.1))
"""

ACROSS_DETACH = """
import torch

from tests.runs import Run

run = Run()
head = torch.nn.Linear(4, 3)
run.backward(next(iter(run.loader)), head)
run.engine.detach(run.model)
with run.reports("outside the private model"):
    torch.optim.SGD(head.parameters(), 0.1).step()
"""

BACKWARD_AFTER_DETACH = """
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

from tests.runs import Run

run = Run()
head = torch.nn.Linear(4, 3)
x, y = next(iter(run.loader))
loss = torch.nn.functional.cross_entropy(head(x), y)
run.engine.detach(run.model)
assert not hooks
loss.backward()
with run.reports("outside the private model"):
    torch.optim.SGD(head.parameters(), 0.1).step()
"""


@pytest.mark.parametrize(
    "program",
    [AFTER_DETACH, ACROSS_DETACH, BACKWARD_AFTER_DETACH],
    ids=["new gradient", "waiting gradient", "waiting loss"],
)
def test_training_without_noise_on_the_private_loader_is_reported_after_the_last_detach(program):
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
