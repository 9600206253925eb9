"""Ordinary optimizers that step beside the private one."""

import pytest
import torch
from torch import nn

from dpgrad import PrivacyEngine, PrivacyWarning
from tests.oracle import privatize
from tests.steps import flat, step
from tests.toy_models import classify, mlp, table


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
