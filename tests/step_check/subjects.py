"""The small dataset and model that `verify_step` is tried on."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad


def table(count=65):
    return TensorDataset(torch.randn(count, 4), torch.randint(3, (count,)))


def loader(batch_size=20, **options):
    return DataLoader(table(), batch_size, **options)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def private(model, data_loader, **options):
    engine = dpgrad.PrivacyEngine()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0} | options
    return engine, *engine.make_private(module=model, optimizer=optimizer, data_loader=data_loader, **options)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
