"""Training in compiled mode: how often it compiles, when it falls back, and what it works with."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad import DpgradError
from tests.capture.compiled.compiling import Compiler, listening
from tests.loops import assert_right
from tests.oracle import (
    assert_exact,
    assert_exact_on_draws,
    assert_same,
    clipped_mean,
    one_record_grads,
    private_grads,
    privatize,
    record_norms,
    squared_error,
)
from tests.toy_models import Lambda, classify, mixed_precision_model, mlp, randomized, reals, table

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))


def cnn():
    layers = [nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1, stride=2)]
    return randomized(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)))


def grads_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


# --- Compilations ---


@pytest.mark.parametrize(("build", "shape"), [(mlp, (4,)), (cnn, (1, 5, 5))])
def test_poisson_run_with_empty_draws_and_batches_of_one_compiles_at_most_four_times(build, shape, compiler):
    compiler.inner = "aot_eager"
    model, data = build(), [reals(40, *shape), torch.randint(3, (40,))]
    grads = one_record_grads(model, classify, data)
    bound = float(record_norms(grads).median())
    sizes = []
    generator = torch.Generator().manual_seed(0)
    model, optimizer, loader = privatize(
        model, [*data, torch.arange(40)], bound, batch_size=2, noise_generator=generator
    )
    for _ in range(3):
        for x, y, rows in loader:
            optimizer.zero_grad()
            classify(model, x, y).backward()
            optimizer.step()
            sizes.append(len(rows))
            if len(rows):
                mean = clipped_mean({name: grad[rows.tolist()] for name, grad in grads.items()}, bound)
                assert_same(grads_of(model), {name: grad * len(rows) / 2 for name, grad in mean.items()})
    assert {0, 1, 2, 3, 4} <= set(sizes)
    compiler.assert_whole(most_graphs=4)
    assert compiler.calls == sum(size > 1 for size in sizes)
    assert compiler.notes == ["the model (Sequential) runs eagerly, because the batch is too small."]


def test_sequence_lengths_that_change_take_one_more_graph(compiler):
    parts = {"words": nn.Embedding(9, 4), "positions": nn.Embedding(9, 4), "out": nn.Linear(4, 9)}

    def language_model(m, ids):
        hidden = m.words(ids) + m.positions(torch.arange(ids.shape[1]))
        return F.cross_entropy(m.out(hidden.flatten(0, 1)), ids.flatten())

    plain = randomized(Lambda(language_model, **parts))
    ids = torch.randint(9, (5, 8))
    model, optimizer, loader = privatize(copy.deepcopy(plain), [ids], 0.5)
    for length in (3, 5, 8, 2):
        for (given,) in loader:
            optimizer.zero_grad()
            model(given[:, :length].contiguous()).backward()
            optimizer.step()
        expected = one_record_grads(plain, lambda model, ids: model(ids), [ids[:, :length]])
        assert_same(grads_of(model), clipped_mean(expected, 0.5))
    compiler.assert_whole(most_graphs=2)


@pytest.mark.parametrize("order", ["before", "after", "in place before", "in place after", "one part"])
def test_model_that_the_user_has_compiled_uses_that_backend(order):
    plain, batch = nn.Sequential(block(), block()).double(), [reals(6, 4)]
    expected = clipped_mean(one_record_grads(plain, squared_error, batch), 0.1)
    with listening(Compiler()) as compiler:

        def backend(graph, inputs):  # Once imported, Lightning deep-copies the backend, and a method's object with it.
            return compiler.backend(graph, inputs)

        if order == "in place before":
            plain.compile(backend=backend)
        if order == "one part":
            plain[1].compile(backend=backend)
        given = torch.compile(plain, backend=backend) if order == "before" else plain
        model, optimizer, loader = privatize(given, batch, 0.1)
        if order == "in place after":
            model.compile(backend=backend)
        if order == "after":
            model = torch.compile(model, backend=backend)
        for _ in range(2):
            optimizer.zero_grad()
            squared_error(model, *next(iter(loader))).backward()
            optimizer.step()
    assert_same(grads_of(plain), expected)
    compiler.assert_whole()
    assert compiler.calls == 2


def test_inductor_is_exact():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)).double()
    with listening(Compiler()) as compiler:
        assert_exact(model, table(), classify, compile=True)
    assert not compiler.warnings + compiler.notes


# --- Falling back ---


def test_graph_break_runs_that_module_eagerly_and_compiles_those_inside_it(compiler):
    def broken(m, x):
        hidden = m.first(x) * m.gain
        torch._dynamo.graph_break()
        return m.second(hidden) + hidden

    assert_exact_on_draws(Lambda(broken, first=block(), second=block(), gain=(4,)).double(), [reals(8, 4)])
    assert (len(compiler.graphs), compiler.calls) == (2, 4)
    (line,) = compiler.warnings
    assert line.startswith("the model (Lambda) runs eagerly, because torch cannot compile it")
    assert "test_training.py" in line


def test_mixing_between_compiled_modules_is_refused(compiler):
    def broken(m, x):
        hidden = m.first(x)
        return m.second(hidden - hidden.mean(0))

    model, _, loader = privatize(Lambda(broken, first=block(), second=block()).double(), [reals(8, 4)])
    with pytest.raises(DpgradError, match="cannot be split by record"):
        squared_error(model, *next(iter(loader))).backward()
    assert compiler.calls == 1


def test_fullgraph_makes_a_fallback_an_error(compiler):
    model = Lambda(lambda m, x: torch.einsum("bi,i->b", x, m.w), w=(4,)).double()
    model, _, loader = privatize(model, [reals(5, 4)], compile={"fullgraph": True})
    with pytest.raises(DpgradError, match=r"cannot be compiled whole, because `einsum` uses a parameter"):
        model(*next(iter(loader)))


def test_model_that_reaches_the_recompile_limit_runs_eagerly(compiler):
    plain, batch = Lambda(lambda m, x: m.a(x).tanh() * m.scale, a=nn.Linear(4, 4)).double(), [reals(5, 4)]
    model, optimizer, loader = privatize(copy.deepcopy(plain), batch, 0.1, compile={"recompile_limit": 2})
    for scale in (0.5, 1.5, 2.5, 3.5):
        model.scale = plain.scale = scale
        optimizer.zero_grad()
        squared_error(model, *next(iter(loader))).backward()
        optimizer.step()
        assert_same(grads_of(model), clipped_mean(one_record_grads(plain, squared_error, batch), 0.1))
    assert (len(compiler.graphs), len(compiler.warnings)) == (2, 1)
    assert "limit on recompilations" in compiler.warnings[0]


def test_backend_that_fails_is_logged():
    def backend(graph, examples):
        raise RuntimeError("no C++ compiler")

    with listening(Compiler()) as compiler:
        assert_exact(mlp(), table(), classify, compile={"backend": backend})
    assert compiler.warnings == [
        "the model (Sequential) runs eagerly, because its graph failed to compile: no C++ compiler."
    ]


def test_layer_with_a_sampler_keeps_it(compiler):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return x * self.weight

    calls = []

    @dpgrad.register_grad_sampler(Scale)
    def sampler(layer, activations, backprops):
        calls.append(layer)
        return {layer.weight: activations[0] * backprops}

    assert_exact(nn.Sequential(block(), Scale()).double(), [reals(5, 4)])
    assert (len(calls), compiler.calls) == (1, 1)


def test_rehearsal_draws_no_random_numbers_and_writes_to_nothing(compiler):
    def counting(m, x):
        m.count += 1
        return m.a(x)

    model = Lambda(counting, a=nn.Sequential(nn.Linear(4, 4), nn.Dropout())).double()
    model.register_buffer("count", torch.zeros(()))
    plain, x = copy.deepcopy(model), reals(5, 4)
    model, _, _ = privatize(model, [x])
    outputs = []
    for each in (plain, model):
        torch.manual_seed(1)
        outputs.append(each(x).tolist())
    assert outputs[0] == outputs[1]
    assert (model.count, compiler.calls) == (1, 1)


# --- With other features ---


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_autocast_is_close_to_the_eager_step(backend, compiler):
    compiler.inner = backend
    model, batch = mixed_precision_model(), [torch.randn(6, 4, 8)]

    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return squared_error(model, x).float()

    found = private_grads(copy.deepcopy(model), loss, batch, 0.1)
    assert_same(found, private_grads(model, loss, batch, 0.1, compile={"disable": True}), tolerance=5e-2)
    compiler.assert_whole()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_exact_and_compile_whole(backend, reentrant, compiler):
    compiler.inner = backend
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 4))
    model = Lambda(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=reentrant).sin(), a=nn.Linear(4, 4), b=inner)
    assert_exact_on_draws(randomized(model), [reals(8, 3, 4)])
    compiler.assert_whole()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_checkpoint_keeps_fewer_activations(backend, compiler):
    compiler.inner = backend
    layers = nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())])

    def kept_bytes(function):
        """Return how many bytes a forward pass leaves allocated."""
        model, _, loader = privatize(Lambda(function, a=copy.deepcopy(layers)), [torch.randn(7, 50, 4)])
        (x,) = next(iter(loader))
        model(x)
        with torch.profiler.profile(profile_memory=True) as profile:
            out = model(x)
        assert out.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert kept_bytes(lambda m, x: checkpoint(m.a, x, use_reentrant=False)) < kept_bytes(lambda m, x: m.a(x))
    assert compiler.calls == 4


def test_dropout_in_a_checkpoint_has_one_mask(compiler):
    model = Lambda(lambda m, x: checkpoint(lambda h: F.dropout(h * m.w).square(), x, use_reentrant=False), w=(4,))
    model, optimizer, loader = privatize(model.double(), [reals(9, 4)], 1e6)
    out = model(*next(iter(loader)))
    out.sum(1).mean().backward()
    optimizer.step()
    expected = 2 * torch.tensor(out.tolist(), dtype=torch.float64).mean(0) / model.w.detach()
    torch.testing.assert_close(model.w.grad, expected)
    compiler.assert_whole()


def test_ddp_compiles_whole(compiler, tmp_path):
    plain, batch = mlp(), table()
    expected = clipped_mean(one_record_grads(plain, classify, batch), 0.1)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        private_grads(DistributedDataParallel(plain), classify, batch, 0.1)
    finally:
        dist.destroy_process_group()
    assert_same(grads_of(plain), expected)
    compiler.assert_whole()


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 4}, {"max_physical_batch_size": 3}])
def test_padding_and_pieces_are_exact(options, compiler):
    model, batch = mlp(), table(10)
    expected = clipped_mean(one_record_grads(model, classify, batch), 0.1)
    model, optimizer, loader = privatize(model, batch, 0.1, **options)
    for given in loader:
        optimizer.zero_grad()
        classify(model, *given).backward()
        optimizer.step()
    assert_same(grads_of(model), expected)
    compiler.assert_whole()


def test_two_calls_two_passes_and_a_gradient_of_the_input_are_exact(compiler):
    compiler.inner = "aot_eager"

    def loss(model, x):
        x = x.clone().requires_grad_()
        (direction,) = torch.autograd.grad(model(x).square().sum(), x)
        clean = squared_error(model, x)
        clean.backward(retain_graph=True)
        return clean + squared_error(model, x + direction.sign() / 10)

    assert_exact(mlp(), [reals(5, 4)], loss)
    compiler.assert_whole(most_graphs=2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_gradient_that_the_loop_passes_to_backward_is_exact(backend, compiler):
    compiler.inner = backend

    def step(model, x, y):
        out = model(x)
        cut = out.detach().requires_grad_()
        F.cross_entropy(cut, y).backward()
        out.backward(cut.grad)

    assert_right(mlp(), step, table())
    compiler.assert_whole()


def test_graphs_are_freed_with_their_model():
    def backend(graph, examples):
        graphs.append(weakref.ref(graph))
        return graph

    graphs = []
    private_grads(mlp(), classify, table(), 0.1, compile={"backend": backend})
    gc.collect()  # This frees the model, and only then can the graph be collected.
    gc.collect()
    assert [graph() for graph in graphs] == [None]


def test_compiled_model_is_copied_clean_and_freed(compiler):
    model, optimizer, loader = privatize(mlp(), table())
    classify(model, *next(iter(loader))).backward()
    optimizer.step()
    assert "_compiled_call_impl" not in vars(pickle.loads(pickle.dumps(model)))
    weight = weakref.ref(model[0].weight)
    del model, optimizer, loader
    gc.collect()
    assert weight() is None
    assert compiler.calls == 1
