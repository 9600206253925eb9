"""A compiled call under settings and inside code that Dynamo's guards know nothing of."""

import pytest
import torch
from torch import nn

from dpgrad import DpgradError
from tests.oracle import assert_exact, privatize, squared_error
from tests.toy_models import Lambda, mlp, reals

STANCES = [
    {"stance": "eager_then_compile"},
    {"stance": "aot_eager_then_compile"},
    {"force_backend": "eager"},
    {"skip_guard_eval_unsafe": True},
]


@pytest.mark.parametrize("keywords", STANCES, ids=str)
def test_stance_that_would_bypass_the_proof_runs_eagerly(keywords, compiler):
    with torch.compiler.set_stance(**keywords):
        assert_exact(mlp(), [reals(5, 4)])
    assert not compiler.graphs
    assert "set_stance" in compiler.notes[0]


def test_hook_for_all_modules_that_is_added_later_is_run(compiler):
    model, _, loader = privatize(mlp(), [reals(5, 4)])
    (x,) = next(iter(loader))
    model(x)
    with (
        nn.modules.module.register_module_forward_hook(lambda layer, args, out: out - out.mean(0)),
        pytest.raises(DpgradError, match="cannot be split by record"),
    ):
        squared_error(model, x).backward()
    assert compiler.calls == 1
