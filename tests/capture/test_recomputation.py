"""A non-reentrant checkpoint must be captured in its recomputation as it was in its first run.

Every axis is N long, so that at a batch of N torch's own check on the shapes of saved tensors notices nothing.
"""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad._base.containers import find_tensors
from dpgrad._base.torch_private import next_sequence_number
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


@pytest.mark.parametrize("call", ["module", "method"])
@pytest.mark.parametrize("body", ["layer", "expanded as the records"])
def test_checkpoint_whose_input_is_offloaded_is_exact_for_one_record_and_refused_for_more(body, call):
    def offloading(block, x):
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), torch.clone):
            return CALLS[call](block, x)

    assert_exact(Model(BODIES[body], offloading), (reals(1, N, N),))
    for size in (3, N):
        with pytest.raises(dpgrad.DpgradError, match="save_on_cpu"):
            private_grads(Model(BODIES[body], offloading), squared_error, (reals(size, N, N),), 1.0)


class Gate(nn.Module):
    """A layer with a sampler, which checkpoints the use of its own parameter."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.weight = nn.Parameter(reals(N, N))

    def forward(self, x):
        return checkpoint(lambda x: (F.silu(x) @ self.weight).tanh(), x, use_reentrant=self.reentrant)


@dpgrad.register_grad_sampler(Gate)
def gate_grads(layer, activations, backprops):
    inputs = F.silu(activations[0])
    slopes = 1 - (inputs @ layer.weight.detach()).tanh().square()
    return {layer.weight: torch.einsum("bti,bto->bio", inputs, backprops * slopes)}


@pytest.mark.parametrize("size", [1, 3, N])
@pytest.mark.parametrize(("reentrant", "around"), [(False, False), (False, True), (True, False)])
def test_layer_with_a_sampler_may_hold_a_checkpoint(reentrant, around, size):
    model = Model(None, recomputed if around else lambda block, x: block(x))
    model.block = Gate(reentrant)
    assert_exact(model, (reals(size, N, N),))


class NestedGate(Gate):
    """The same, inside a reentrant checkpoint."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class GatedScale(nn.Module):
    """A layer with a sampler that holds another."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate
        self.scale = nn.Parameter(reals(N))

    def forward(self, x):
        return self.gate(x) + x * self.scale


dpgrad.register_grad_sampler(NestedGate)(gate_grads)


@dpgrad.register_grad_sampler(GatedScale)
def scale_grads(layer, activations, backprops):
    return {layer.scale: (activations[0] * backprops).sum(1)}


@pytest.mark.parametrize("size", [1, 3, N])
@pytest.mark.parametrize("in_another_sampler", [False, True])
@pytest.mark.parametrize("inner_is_reentrant", [False, True])
def test_layer_with_a_sampler_may_hold_nested_checkpoints(inner_is_reentrant, in_another_sampler, size):
    model = Model(None, lambda block, x: block(x))
    gate = NestedGate(inner_is_reentrant)
    model.block = GatedScale(gate) if in_another_sampler else gate
    assert_exact(model, (reals(size, N, N),))


class ResidualGate(Gate):
    def forward(self, x, extra):
        return super().forward(x) + (extra() if callable(extra) else find_tensors(extra)[0])


dpgrad.register_grad_sampler(ResidualGate)(gate_grads)

HOLDERS = {
    "tensor": lambda tensor: tensor,
    "dict": lambda tensor: {"hidden": tensor},
    "object": lambda tensor: SimpleNamespace(hidden=tensor),
    "closure": lambda tensor: lambda: tensor,
}


def make_nodes_until(number):
    while next_sequence_number() < number:
        torch.ones(1, requires_grad=True).sin()


def assert_exact_across_threads(holder, lead):
    """Check a layer that takes its own earlier result, in a thread whose count of autograd nodes is `lead` behind."""

    def loss(model, x):
        make_nodes_until(lead)
        x = model.before(x)
        hidden = checkpoint(model.block, x, x, use_reentrant=True)
        number = next_sequence_number()

        def second_call():
            make_nodes_until(number - lead)
            return model.block(x, extra=HOLDERS[holder](hidden))

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(second_call).result().square().mean()

    def check():
        model = Model(None, None)
        model.block = ResidualGate(reentrant=False)
        del model.after
        assert_exact(model, (reals(3, N, N),), loss)

    with ThreadPoolExecutor(1) as pool:  # A new thread starts counting at 0, whatever other tests have run.
        pool.submit(check).result()


@pytest.mark.parametrize("holder", HOLDERS)
def test_layer_with_a_sampler_leaves_another_threads_checkpoint_alone(holder):
    assert_exact_across_threads(holder, lead=1000)


@pytest.mark.parametrize("lead", range(1, 8))
@pytest.mark.parametrize("holder", ["tensor", "dict", "object"])
def test_layer_with_a_sampler_leaves_its_arguments_checkpoint_alone_when_node_numbers_overlap(holder, lead):
    assert_exact_across_threads(holder, lead)


@pytest.mark.parametrize("size", [1, 3, N])
@pytest.mark.parametrize("inner", [lambda layer, x: layer(x), recomputed], ids=["called", "checkpointed"])
@pytest.mark.parametrize("gate_is_reentrant", [False, True])
def test_reentrant_checkpoint_may_compute_on_the_output_of_a_layer_with_a_sampler(gate_is_reentrant, inner, size):
    def body(m, x):
        return inner(m.linear, m.gate(x).tanh())

    model = Model(body, lambda block, x: checkpoint(block.forward, x, use_reentrant=True))
    model.block.gate = Gate(gate_is_reentrant)
    assert_exact(model, (reals(size, N, N),))


class KeywordCheckpoint(torch.autograd.Function):
    """A reentrant checkpoint like torch's, which also passes keywords on."""

    @staticmethod
    def forward(ctx, function, keywords, x):
        ctx.run_function, ctx.keywords = function, keywords
        ctx.save_for_backward(x)
        return function(x, **keywords)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.run_function(x, **ctx.keywords).backward(grad)
        return None, None, x.grad


class KeywordGate(Gate):
    """Its keywords have names that dpgrad's wrappers also use."""

    def forward(self, x, function=F.silu, layer=None):
        return KeywordCheckpoint.apply(self.compute, {"function": function, "recompute": True}, x)

    def compute(self, x, function, recompute):
        return (function(x) @ self.weight).tanh()


dpgrad.register_grad_sampler(KeywordGate)(gate_grads)


@pytest.mark.parametrize("size", [1, 3, N])
def test_layer_with_a_sampler_may_hold_a_checkpoint_that_passes_keywords(size):
    model = Model(None, lambda block, x: block(x, function=F.silu, layer=0))
    model.block = KeywordGate(reentrant=True)
    assert_exact(model, (reals(size, N, N),))


def test_layer_with_a_sampler_may_take_settings_that_refer_to_themselves():
    settings = {"children": []}
    settings["children"] += [settings, settings["children"]]
    model = Model(None, lambda block, x: block(x, layer=settings))
    model.block = KeywordGate(reentrant=True)
    assert_exact(model, (reals(3, N, N),))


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


def test_inputs_of_checkpoints_whose_graph_is_dropped_are_freed_during_the_call():
    storages = []

    def truncated(block, x):
        for _ in range(10):
            x = recomputed(block, x.detach())
            storages.append(weakref.ref(x.untyped_storage()))
        assert [storage() for storage in storages[:-2]] == [None] * 8
        return x

    private_grads(Model(BODIES["layer"], truncated), squared_error, (reals(N, N, N),), 1.0)


def test_model_that_keeps_a_checkpoints_result_is_freed():
    class Keeping(Model):
        def forward(self, x):
            self.features = recomputed(self.block, x)
            return self.after(self.features)

    model, optimizer, loader = privatize(Keeping(BODIES["layer"], None), (reals(N, N, N),))
    model(*next(iter(loader)))
    reference = weakref.ref(model)
    del model, optimizer, loader
    gc.collect()
    assert reference() is None
