"""Loop bodies, `step(model, batch)`: those in `MIXING` mix records, and those in `RIGHT` do not."""

import copy
import pickle
import random

import numpy as np
import torch
import torch.nn.functional as F


def ordinary(model, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()


def on_inputs(change):
    return lambda model, batch: ordinary(model, (change(batch[0]), batch[1]))


def on_losses(reduce):
    return lambda model, batch: reduce(F.cross_entropy(model(batch[0]), batch[1], reduction="none")).backward()


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def through_numpy(change):
    return lambda x: torch.from_numpy(change(x.numpy())).float()


def contrastive(h):
    return F.cross_entropy(h @ h.T, torch.arange(len(h)))


def two_stage(head):
    def step(model, batch):
        hidden = model(batch[0])
        cut = hidden.detach().requires_grad_()
        head(cut).backward()
        hidden.backward(cut.grad)

    return step


def cached_gradient(model, batch):
    with torch.no_grad():
        cut = model(batch[0])
    contrastive(cut.requires_grad_()).backward()
    torch.dot(model(batch[0]).flatten(), cut.grad.flatten()).backward()


def normalised_weights(model, batch):
    weights = batch[0][:, 0].abs()
    F.cross_entropy(model(batch[0]), batch[1], reduction="none").backward(weights / weights.sum())


def legacy_class_weights(model, batch):
    x, y = batch
    y = torch.where(x[:, 0].abs() > 20, 2, y % 2)
    F.cross_entropy(model(x), y, weight=torch.tensor([1, 1, 300.0]), size_average=True).backward()


def normalising_hook(model, batch):
    out = model(batch[0])
    out.register_hook(lambda grad: grad / grad.norm())
    F.cross_entropy(out, batch[1]).backward()


def staged(x):
    buffer = torch.zeros(99, 4)
    buffer[: len(x)].copy_(x)
    return standardised(buffer[: len(x)])


def skipping(condition):
    return lambda model, batch: None if condition(batch[0]) else ordinary(model, batch)


def numpy_mixup(x):
    share = np.random.beta(2, 2)
    return share * x + (1 - share) * x[np.random.permutation(len(x))]


MIXING = {
    "seen by the tracer": on_inputs(standardised),
    "numpy": on_inputs(through_numpy(standardised)),
    "weak": on_inputs(through_numpy(lambda x: x + 1e-4 * x.mean(0))),
    "item": on_inputs(lambda x: x * (1 / x.abs().max().item())),
    "pickle": on_inputs(lambda x: standardised(pickle.loads(pickle.dumps(x)))),
    "deep copy": on_inputs(lambda x: standardised(copy.deepcopy(x))),
    "vmap": on_inputs(lambda x: standardised(torch.vmap(lambda row: row * 2)(x))),
    "staging buffer": on_inputs(staged),
    "branch that no record takes": on_inputs(lambda x: x / 255 if x.max() > 20 else x),
    "branch that every batch takes": on_inputs(lambda x: x / 255 if x.abs().max() > 0.1 else x),
    "branch on the minimum": on_inputs(lambda x: -x if x.min() < -1000 else x),
    "skipping a batch for its values": skipping(lambda x: x.abs().max() > 20),
    "skipping a short batch": skipping(lambda x: len(x) < 20),
    "every other row": on_losses(lambda losses: losses[::2].mean()),
    "hardest 16": on_losses(lambda losses: (losses.sort(descending=True)[0] * (torch.arange(len(losses)) < 16)).mean()),
    "place weights": on_losses(lambda losses: (losses * (1 + torch.arange(len(losses)))).mean()),
    "summed loss": on_losses(torch.sum),
    "fixed divisor": on_losses(lambda losses: losses.sum() / 20),
    "two stages": two_stage(contrastive),
    "cached gradient": cached_gradient,
    "normalised weights": normalised_weights,
    "legacy class weights": legacy_class_weights,
    "hook": normalising_hook,
    "noisy and mixing": on_inputs(through_numpy(lambda x: standardised(x) + np.random.randn(*x.shape))),
    "numpy mixup": on_inputs(through_numpy(numpy_mixup)),
    "mixup now and then": on_inputs(through_numpy(lambda x: numpy_mixup(x) if random.random() < 0.3 else x)),
    "order from random keys": on_inputs(through_numpy(lambda x: x + x[torch.rand(len(x)).argsort().numpy()])),
}


def two_passes(model, batch):
    ordinary(model, batch)
    model(batch[0].flip(1)).square().mean().backward()


def with_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()


def rejecting(x):
    assert x.abs().max() < 10
    return x


def until_different(x):
    first = torch.randint(4, ())
    while (second := torch.randint(4, ())) == first:
        pass
    return x * (first + second)


def unless_overflowing(model, batch):
    loss = model(batch[0]).exp().mean()
    if loss.isfinite():
        loss.backward()


RIGHT = {
    "ordinary": ordinary,
    "sum over the size": on_losses(lambda losses: losses.sum() / len(losses)),
    "two passes": two_passes,
    "two stages": two_stage(lambda h: h.square().sum(1).mean()),
    "autocast": with_autocast,
    "numpy within each record": on_inputs(through_numpy(lambda x: x / np.abs(x).max(1, keepdims=True))),
    "in place": on_inputs(lambda x: x.mul_(2)),
    "outliers rejected": on_inputs(rejecting),
    "outliers overflow": lambda model, batch: model(batch[0]).exp().mean().backward(),
    "overflows skipped": unless_overflowing,
    "draws until different": on_inputs(until_different),
}
