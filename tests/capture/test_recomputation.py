"""A non-reentrant checkpoint must be captured in its recomputation as it was in its first run.

Every axis is N long, so that at a batch of N torch's own check on the shapes of saved tensors notices nothing.
"""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import dpgrad
from tests.oracle import assert_exact, private_grads, privatize, squared_error
from tests.toy_models import reals

N = 4
recomputed = partial(checkpoint, use_reentrant=False)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.linear, self.positions = nn.Linear(N, N), nn.Embedding(N, N)
        self.vector, self.matrix = nn.Parameter(torch.randn(N)), nn.Parameter(torch.randn(N, N))

    def forward(self, x):
        return self.body(self, x() if callable(x) else x).tanh()


class Model(nn.Module):
    def __init__(self, body, call):
        super().__init__()
        self.call = call
        self.before, self.block, self.after = nn.Linear(N, N), Block(body), nn.Linear(N, N)
        self.double()

    def forward(self, x):
        return self.after(self.call(self.block, self.before(x)))


def unrolled(m, x):
    states = x.new_zeros(N + 1, len(x), N)
    states[0] = m.vector.expand(len(x), N)
    for time in range(N):
        states[time + 1] = (m.linear(states[time].clone()) + x[:, time]).tanh()
    return states[1:].transpose(0, 1)


def looked_up(m, x):
    positions = F.embedding(torch.arange(N).expand(len(x), N), m.positions.weight)
    return F.linear(positions, m.matrix).tanh() * x


def tables_of_two_lengths(m, x):
    return m.positions(torch.arange(N)).tanh() * x * m.positions(torch.arange(N - 1)).sum(0).tanh()


BODIES = {
    "layer": lambda m, x: m.linear(x),
    "query": lambda m, x: m.linear(m.vector.expand(len(x), N))[:, None] + x,
    "expanded as the records": lambda m, x: m.linear(m.vector.expand_as(x)) * x,
    "repeated matrix": lambda m, x: m.matrix.repeat(len(x), 1, 1).tanh() @ x,
    "initial state": unrolled,
    "default positions": looked_up,
    "tables of two lengths": tables_of_two_lengths,
}
CALLS = {
    "module": lambda block, x: recomputed(block, x),
    "method": lambda block, x: recomputed(block.forward, x),
    "module without tensor arguments": lambda block, x: recomputed(block, lambda: x),
    "nested": lambda block, x: recomputed(lambda x: recomputed(block.forward, x.tanh()).tanh(), x),
    "nested, with no call of its own": lambda block, x: recomputed(
        lambda x: recomputed(block.forward, recomputed(block.forward, x)), x
    ),
}


@pytest.mark.parametrize("size", [1, 3, N])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("body", BODIES)
def test_checkpointed_code_is_exact(body, call, size):
    assert_exact(Model(BODIES[body], CALLS[call]), (reals(size, N, N),))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("body", BODIES)
def test_checkpointed_code_takes_an_empty_batch(body, call):
    model, optimizer, _ = privatize(Model(BODIES[body], CALLS[call]), (reals(2, N, N),))
    model(reals(0, N, N)).sum().backward()
    with pytest.warns(dpgrad.PrivacyWarning, match="did not draw"):
        optimizer.step()
    assert not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("call", CALLS)
def test_another_batch_may_be_evaluated_before_the_recomputation(call):
    def loss(model, x):
        value = squared_error(model, x)
        with torch.no_grad():
            model(torch.ones(N + 1, N, N, dtype=x.dtype, device=x.device))
        return value

    assert_exact(Model(BODIES["query"], CALLS[call]), (reals(N, N, N),), loss)


@pytest.mark.parametrize("size", [1, 3, N])
@pytest.mark.parametrize("call", ["module", "method"])
@pytest.mark.parametrize("body", ["layer", "expanded as the records"])
def test_checkpoint_whose_input_is_offloaded_is_refused(body, call, size):
    def offloading(block, x):
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), torch.clone):
            return CALLS[call](block, x)

    with pytest.raises(dpgrad.DpgradError, match="save_on_cpu"):
        private_grads(Model(BODIES[body], offloading), squared_error, (reals(size, N, N),), 1.0)


def test_checkpoints_input_is_freed_with_the_loss():
    inputs = []

    def call(block, x):
        inputs.append(weakref.ref(x.untyped_storage()))
        return recomputed(block.forward, x)

    model, _, loader = privatize(Model(BODIES["query"], call), (reals(N, N, N),))
    gc.disable()  # A reference cycle would hold a batch's activations for several steps.
    try:
        loss = squared_error(model, *next(iter(loader)))
        assert inputs[0]() is not None
        del loss
        assert inputs[0]() is None
    finally:
        gc.enable()
