"""Making a model private with a given loader, with seeded draws and by default without noise."""

import torch

from dpgrad import PrivacyEngine


def private(model, loader, engine=None, **options):
    return (engine or PrivacyEngine()).make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), data_loader=loader, max_grad_norm=1.0,
        noise_generator=torch.Generator().manual_seed(0), **{"noise_multiplier": 0.0} | options,
    )  # fmt: skip
