"""Running a loop body, `step(model, x, y)`, privately, and saying what dpgrad made of it."""

import copy
import ctypes
import warnings

import pytest
import torch

import dpgrad
from tests.oracle import assert_same, clipped_mean, privatize, record_norms


def native_copy(x):
    """Fill a tensor as a compiled extension does, with no call that Python sees."""
    out = torch.empty_like(x)
    with torch._C.DisableTorchFunction():
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def grads_by_record(model, step, batch):
    """Return {name: [B, *shape]} from running `step` on each record alone."""
    model, each = copy.deepcopy(model), []
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for record in range(len(batch[0])):
        model.zero_grad()
        step(model, *[tensor[record : record + 1].clone() for tensor in batch])
        each.append([torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in trainable.values()])
    return {name: torch.stack(grads) for name, grads in zip(trainable, zip(*each, strict=True), strict=True)}


def train(model, step, batch, bound=1.0, epochs=1, **options):
    """Return {name: p.grad} after the last noiseless step, and the ledger's remarks, each of which was one warning."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = privatize(copy.deepcopy(model), batch, bound, engine=engine, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for given in (given for _ in range(epochs) for given in loader):
            optimizer.zero_grad()
            step(model, *given)
            optimizer.step()
    assert [str(each.message) for each in caught if each.category is dpgrad.PrivacyWarning] == engine.ledger.broken
    assert [row[1:] for row in engine.accountant.history] == [(loader.sample_rate, epochs * len(loader))]
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}, engine.ledger.broken


def assert_right(model, step, batch, *, remark=None, reference=None):
    """Two steps must equal clipped one-record autograd, with no remark, or with one that contains `remark`."""
    with warnings.catch_warnings(action="ignore"):
        grads = grads_by_record(model, reference or step, batch)
    bound = float(record_norms(grads).quantile(0.5))
    found, remarks = train(model, step, batch, bound, epochs=2)
    assert [remark in text for text in remarks] == [True] if remark else remarks == []
    assert_same(found, clipped_mean(grads, bound))


def assert_unchecked(model, step, batch, match):
    """The very first step must get one remark, which contains `match` and points to `verify_step`."""
    _, (remark,) = train(model, step, batch)
    assert match in remark
    assert "verify_step" in remark


def assert_stopped(model, step, batch, match):
    """The step must be refused for mixing records."""
    with pytest.raises(dpgrad.DpgradError, match=match):
        train(model, step, batch)
