"""Small models for the tables of test cases."""

import torch
from torch import nn


class Lambda(nn.Module):
    """`function(self, *inputs)`, with modules as children and shapes as random parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.randn(part) / 2))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomized(model):
    """Return `model` in float64, with no parameter left at a special value such as 1 or 0."""
    with torch.no_grad():
        for p in model.double().parameters():
            p.add_(torch.randn_like(p) / 10)
    return model


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def mixed_precision_model():
    encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    parts = {"c": nn.Conv1d(4, 4, 3, padding=1), "n": nn.GroupNorm(2, 4), "e": encoder, "w": (8, 3), "s": ()}
    return Lambda(lambda m, x: m.e(m.n(m.c(x))).mean(1) @ m.w * m.s.exp(), **parts)


def reals(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def table(rows=12):
    return reals(rows, 4), torch.randint(3, (rows,))


def classify(model, x, y):
    return nn.functional.cross_entropy(model(x), y)
