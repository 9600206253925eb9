"""A private model stays exact under `torch.compile`."""

import warnings

import pytest
import torch

from dpgrad import PrivacyWarning
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize, record_norms
from tests.toy_models import Lambda, classify, mlp, table


@pytest.mark.parametrize("order", ["before", "after", "in place", "step"])
@pytest.mark.parametrize("build", [mlp, lambda: Lambda(lambda m, x: m.a(x * m.w), a=mlp(), w=(4,)).double()])
def test_compiled_model_is_exact(order, build):
    torch.compiler.reset()
    plain, batch, options = build(), table(), {"backend": "aot_eager"}
    grads = one_record_grads(plain, classify, batch)
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(torch.compile(plain, **options) if order == "before" else plain, batch, bound)
    if order == "in place":
        model.compile(**options)
    model = torch.compile(model, **options) if order == "after" else model
    loss = torch.compile(classify, **options) if order == "step" else classify
    for inputs in (next(iter(loader)), batch):
        loss(model, *inputs).backward()
        with warnings.catch_warnings(action="ignore", category=PrivacyWarning):
            optimizer.step()
        assert_same({name: p.grad for name, p in plain.named_parameters()}, clipped_mean(grads, bound))
