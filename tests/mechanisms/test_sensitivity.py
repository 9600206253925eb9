"""One record moves the sum of gradients by at most the clipping bound C."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_same, clipped_mean, one_record_grads, private_grads, privatize, record_norms
from tests.steps import flat
from tests.toy_models import Lambda, classify, mixed_precision_model, mlp, reals, table


@given(
    size=st.integers(2, 6),
    scale=st.sampled_from([1e-3, 1, 1e4]),
    clipping=st.sampled_from(["flat", "per_layer", "automatic", "adaptive"]),
)
def test_one_added_record_moves_the_sum_by_at_most_c(size, scale, clipping):
    torch.manual_seed(size)
    model = Lambda(
        lambda m, x: m.a(m.n(m.a(m.c(x)))) @ m.a.weight, c=nn.Conv1d(3, 3, 1), a=nn.Linear(8, 8), n=nn.LayerNorm(8)
    ).double()
    x = reals(size, 3, 8)
    x[-1] *= scale
    sums = [
        flat(
            private_grads(
                copy.deepcopy(model),
                lambda m, x: m(x).square().sum(),
                [rows],
                0.5,
                loss_reduction="sum",
                clipping=clipping,
            ).values()
        )
        for rows in (x, x[:-1])
    ]
    assert 0.05 < (sums[0] - sums[1]).norm() <= 0.5 * (1 + 1e-12)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6, 0])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(64, 64, bias=False),
        lambda: Lambda(lambda m, x: m.c(x.mT).mT, c=nn.Conv1d(64, 64, 1, bias=False)),
    ],
)
def test_record_whose_terms_nearly_cancel_stays_within_c(gap, layer):
    x = torch.randn(2, 1, 64).repeat(1, 2, 1) * 1e3
    x[:, 1] *= 1 + gap
    x[1] = 0
    direction = torch.randn(64) * torch.tensor([[1.0], [-1.0]])
    grads = private_grads(layer(), lambda m, x: (m(x) * direction).sum(), [x], 1e-3, loss_reduction="sum")
    assert flat(grads.values()).double().norm() <= 1e-3
    assert not gap or flat(grads.values()).norm() > 0.999e-3


def test_two_backward_passes_over_one_graph_are_clipped_once():
    model, batch = mlp(), table()
    grads = {name: 2 * grad for name, grad in one_record_grads(model, classify, batch).items()}
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model, batch, bound)
    loss = classify(model, *next(iter(loader)))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, clipped_mean(grads, bound))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(5))
def test_record_stays_within_c_with_narrow_parameters(dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 4, 8).to(dtype)
    grads = private_grads(
        mixed_precision_model().to(dtype),
        lambda m, x, on: (m(x) * on).sum(),
        [x, torch.tensor([[1], [0]])],
        0.5,
        loss_reduction="sum",
    )
    assert 0.49 < torch.cat([grad.double().flatten() for grad in grads.values()]).norm() <= 0.5
