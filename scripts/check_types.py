"""A user's program, as a type checker must see it. Check it with `mypy scripts/check_types.py`.

Nothing here is run. Each `type: ignore` marks a mistake that the checker must find.
"""

# mypy: warn-unused-ignores

from typing import assert_type

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import DPDataLoader, DPOptimizer


def train(model: nn.Linear, loader: DataLoader[Tensor]) -> None:
    engine = dpgrad.PrivacyEngine()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    private = engine.make_private(
        module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=1.0, max_grad_norm=1.0
    )
    assert_type(private, tuple[nn.Linear, DPOptimizer, DPDataLoader])
    assert_type(engine.get_epsilon(1e-5), float)
    assert_type(dpgrad.unfold(torch.zeros(1, 1, 4), 2), Tensor)

    assert_type(engine.report(1e-5), dpgrad.report.PrivacyReport)
    assert_type(dpgrad.accountants.RDPAccountant().get_epsilon(1e-5), float)
    assert_type(dpgrad.schedulers.ExponentialNoise(private[1], gamma=0.9).last_epoch, int)


def mistakes() -> None:
    dpgrad.PrivacyEngin()  # type: ignore[attr-defined]
    dpgrad.PrivacyEngine(max_epsilon="3")  # type: ignore[arg-type]
    dpgrad.AdaptiveClipping(quantile=0.5)  # type: ignore[call-arg]
