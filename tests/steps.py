"""Taking training steps on a classifier, and reading the gradients that they applied."""

import torch

from tests.toy_models import classify


def applied(model):
    return {name: p.grad for name, p in model.named_parameters()}


def step(model, optimizer, batch):
    optimizer.zero_grad()
    classify(model, *batch).backward()
    optimizer.step()


def train(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
