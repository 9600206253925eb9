"""Chunks and single records of one draw: each record's gradient is put together, and clipped once."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import dpgrad
from dpgrad.grad_samplers.linear import OuterGrads
from tests.capture.part_steps import SEED, assert_exact_on_parts, assert_neighbours_are_close, own_grads, step_on_all
from tests.loops import assert_stopped, train
from tests.oracle import assert_same, privatize, record_norms
from tests.toy_models import Lambda, mlp, reals, table


def rows(count=12):
    return list(zip(*table(count), strict=True))


def mean_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def sum_loss(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def whole_mean(model, x, y):
    mean_loss(model, x, y).backward()


def by_index(x, y, order):
    return [(x[index], y[index]) for index in order.chunk(2)]


SPLITS = {
    "chunk": lambda x, y: list(zip(x.chunk(3), y.chunk(3), strict=True)),
    "split": lambda x, y: list(zip(x.split(2), y.split(2), strict=True)),
    "tensor_split": lambda x, y: list(zip(x.tensor_split(3), y.tensor_split(3), strict=True)),
    "slices": lambda x, y: [(x[i : i + 3], y[i : i + 3]) for i in range(0, len(x), 3)],
    "strided": lambda x, y: [(x[i::2], y[i::2]) for i in range(min(2, len(x)))],
    "indices": lambda x, y: by_index(x, y, torch.arange(len(x))),
    "shuffled": lambda x, y: by_index(x, y, torch.randperm(len(x))),
    "records": lambda x, y: [(a[None], b[None]) for a, b in zip(x, y, strict=True)],
}


@pytest.mark.parametrize("split", SPLITS)
def test_sums_of_chunks_are_exact(split):
    def step(model, x, y):
        for chunk in SPLITS[split](x, y):
            sum_loss(model, *chunk).backward()

    assert_exact_on_parts(mlp(), step, rows(), loss_reduction="sum")


def weighted_means(model, chunks, size):
    for x, y in chunks:
        loss = mean_loss(model, x, y) * (len(x) / size)
        loss.backward()
        loss.item()


def means_over_count(model, chunks, size):
    for chunk in chunks:
        (mean_loss(model, *chunk) / len(chunks)).backward()


def running_total(model, chunks, size):
    total = torch.zeros((), dtype=torch.float64, device=chunks[0][0].device)
    for x, y in chunks:
        out = model(x)
        total += F.cross_entropy(out, y) * len(x) + 0.1 * out.square().sum()
    (total / size).backward()


def weighted_stack(model, chunks, size):
    losses = torch.stack([mean_loss(model, *chunk) for chunk in chunks])
    ((losses * losses.new_tensor([len(x) for x, _ in chunks])).sum() / size).backward()


def outputs_joined(model, chunks, size):
    F.cross_entropy(torch.cat([model(x) for x, _ in chunks]), torch.cat([y for _, y in chunks])).backward()


def twice(model, chunks, size):
    for chunk in chunks * 2:
        (sum_loss(model, *chunk) / size).backward()


ACCUMULATIONS = {
    "weighted means": weighted_means,
    "means over their number": means_over_count,
    "sum over the size": lambda m, chunks, size: (sum(sum_loss(m, *each) for each in chunks) / size).backward(),
    "mean of a stack": lambda m, chunks, size: torch.stack([mean_loss(m, *each) for each in chunks]).mean().backward(),
    "running total": running_total,
    "stack weighted by sizes": weighted_stack,
    "outputs joined": outputs_joined,
    "twice": twice,
}


@pytest.mark.parametrize(
    "split", ["split", "records", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("chunk", "shuffled"))]
)
@pytest.mark.parametrize("name", ACCUMULATIONS)
def test_means_of_chunks_are_exact(name, split):
    def step(model, x, y):
        if len(x):
            ACCUMULATIONS[name](model, SPLITS[split](x, y), len(x))

    assert_exact_on_parts(mlp(), step, rows())


@pytest.mark.parametrize(
    "options",
    [
        {"max_physical_batch_size": 3},
        {"pad_to_multiple_of": 4},
        pytest.param({"compile": {"backend": "aot_eager"}}, marks=pytest.mark.exhaustive),
    ],
)
def test_chunks_work_with_other_options(options):
    def step(model, x, y):
        if len(x):
            means_over_count(model, list(zip(x.split(3), y.split(3), strict=True)), len(x))

    assert_exact_on_parts(mlp(), step, rows(), **options)


@pytest.mark.parametrize("split", ["chunk", "strided", "records"])
@pytest.mark.parametrize("accumulate", [weighted_means, means_over_count])
def test_one_record_less_moves_the_sum_of_chunks_by_at_most_the_bound(accumulate, split):
    assert_neighbours_are_close(mlp(), lambda m, x, y: accumulate(m, SPLITS[split](x, y), len(x)), rows(7))


def test_chunks_of_one_forward_pass_are_exact():
    def step(model, x, y):
        out = model(x)
        for logits, labels in SPLITS["split"](out, y):
            (F.cross_entropy(logits, labels, reduction="sum") / max(len(x), 1)).backward(retain_graph=True)

    assert_exact_on_parts(mlp(), step, rows())


def test_whole_batchs_gradient_can_be_sent_back_chunk_by_chunk():
    def step(model, x, y):
        with torch.no_grad():
            cached = model(x)
        F.cross_entropy(cached.requires_grad_(), y).backward()
        for part, grad in zip(x.split(2), cached.grad.split(2), strict=True):
            model(part).backward(grad)

    assert_exact_on_parts(mlp(), step, rows())


def in_layers():
    return {"norm": nn.GroupNorm(2, 4), "a": nn.Linear(4, 40), "b": nn.Linear(40, 40), "c": nn.Linear(40, 3)}


def body(m, x):
    return m.c(m.b(m.a(m.norm(x)).tanh()).tanh() * m.gain)


LOOPS_INSIDE = {
    "records": lambda m, x: torch.stack([body(m, record[None])[0] for record in x]),
    "chunks": lambda m, x: torch.cat([body(m, chunk) for chunk in x.split(2)]),
    "records and whole": lambda m, x: torch.cat([body(m, record) for record in x.split(1)]) + body(m, x.sin()),
    "checkpointed": lambda m, x: torch.cat([checkpoint(body, m, chunk, use_reentrant=False) for chunk in x.split(2)]),
}


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("name", LOOPS_INSIDE)
def test_loop_inside_the_model_is_exact(name, in_chunks):
    def step(model, x, y):
        for chunk in SPLITS["slices"](x, y) if in_chunks else [(x, y)]:
            sum_loss(model, *chunk).backward()

    model = Lambda(LOOPS_INSIDE[name], gain=(40,), **in_layers()).double()
    assert_exact_on_parts(model, step, rows(), loss_reduction="sum")


def test_loop_over_records_keeps_factors_and_pads_nothing():
    model, _, loader = privatize(nn.Linear(64, 64).double(), [reals(9, 64)])
    for (x,) in loader:
        sum(model(record).square().sum() for record in x).backward()
    pending = model.weight.grad
    assert [[type(grads) for grads in each] for each in pending.by_part.values()] == [[OuterGrads]] * 9
    assert {each[0].left.shape for each in pending.by_part.values()} == {(1, 1, 64)}


def squeezed(model, x, y):
    return F.mse_loss(model(x)[:, :1].squeeze(), y.double().squeeze())


def with_selection(model, x, y):
    out = model(x)
    return F.cross_entropy(out, y) + out[y > 0].square().sum() / len(x)


def with_input_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return mean_loss(model, x, y) + slopes.square().sum(1).mean()


# Each runs other operators on a chunk of one record than on a larger one, or has the chunk's size among its numbers.
CHUNK_MEANS = {
    "squeezed": squeezed,
    "smoothed": lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1),
    "indexed": lambda m, x, y: -m(x).log_softmax(1)[torch.arange(len(x)), y].mean(),
    "divided first": lambda m, x, y: (F.cross_entropy(m(x), y, reduction="none") / len(x)).sum(),
    "with a selection": with_selection,
    "with an input penalty": with_input_penalty,
}


@pytest.mark.parametrize("name", CHUNK_MEANS)
def test_chunks_of_other_sizes_count_as_treated_alike(name):
    def step(model, x, y):
        for chunk in SPLITS["slices"](x, y):
            loss = CHUNK_MEANS[name](model, *chunk)
            loss *= len(chunk[0]) / len(x)
            loss.backward()

    assert_exact_on_parts(mlp(), step, rows())


def test_weight_that_python_reads_from_the_record_is_exact():
    def step(model, x, y):
        if not len(x):
            return
        total = 0
        for record, label in zip(x.split(1), y.split(1), strict=True):
            total = total + F.cross_entropy(model(record), label, reduction="none") * (2 if label == 0 else 1)
        (total / len(x)).backward()

    assert_exact_on_parts(mlp(), step, rows())


def test_model_may_stack_constants_for_the_records_that_have_no_loss():
    def forward(m, x, y):
        losses = [m.a(row).square().sum() if label else row.new_zeros(()) for row, label in zip(x, y, strict=True)]
        return torch.stack(losses).mean() + m.a(x).mean()

    records = [(x, torch.tensor(number % 2)) for number, x in enumerate(reals(12, 4))]
    assert_exact_on_parts(Lambda(forward, a=mlp()), lambda m, x, y: m(x, y).backward(), records)


def test_units_are_clipped_whole_though_chunks_cut_through_them():
    model, data, found = mlp(), table(9), []
    for step in (whole_mean, lambda m, x, y: means_over_count(m, SPLITS["split"](x, y), len(x))):
        unit = dpgrad.PrivacyUnit([0, 0, 0, 1, 1, 2, 3, 3, 3], max_rows=3)
        private, optimizer, loader = privatize(copy.deepcopy(model), data, 0.3, batch_size=4, privacy_unit=unit)
        step(private, *next(iter(loader)))
        optimizer.step()
        found.append({name: p.grad for name, p in private.named_parameters()})
    assert_same(*found)


def test_grad_sample_has_a_row_for_each_record_of_the_whole():
    model, (x, y) = Lambda(LOOPS_INSIDE["chunks"], gain=(40,), **in_layers()).double(), table(5)
    expected = own_grads(model, whole_mean, list(zip(x, y, strict=True)), default_collate)
    whole_mean(dpgrad.GradSampleModule(model), x, y)
    assert_same({name: p.grad_sample for name, p in model.named_parameters()}, expected)


# --- Near misses ---


def each_backward(losses):
    def step(model, x, y):
        for loss in losses(model, x, y):
            loss.backward()

    return step


def halves(x, y):
    return (x[:4], y[:4]), (x[4:], y[4:])


REPORTED = {
    "one chunk left out": (lambda m, x, y: [sum_loss(m, x[i : i + 2], y[i : i + 2]) / 7 for i in (0, 2)], "leaves"),
    "overlapping": (lambda m, x, y: [sum_loss(m, x[:4], y[:4]) / 7, sum_loss(m, x[3:], y[3:]) / 7], "more often"),
    "whole and a chunk": (lambda m, x, y: [mean_loss(m, x, y), sum_loss(m, x[:3], y[:3]) / 7], "leaves"),
    "means alone": (lambda m, x, y: [mean_loss(m, *each) for each in halves(x, y)], "len(chunk) / len(batch)"),
    "means over another number": (lambda m, x, y: [mean_loss(m, *each) / 4 for each in halves(x, y)], "weights"),
    "means beside a whole loss": (
        lambda m, x, y: [mean_loss(m, x, y), *(mean_loss(m, *each) / 2 for each in halves(x, y))],
        "weights",
    ),
    "sums for a mean": (lambda m, x, y: [sum_loss(m, *each) for each in halves(x, y)], "is not the mean"),
    "penalty for each record": (
        lambda m, x, y: [sum_loss(m, x[i], y[i]) / 7 + m[0].weight.square().sum() for i in range(7)],
        "is not the mean",
    ),
    "weighted by place": (lambda m, x, y: [sum_loss(m, x[i], y[i]) * (i + 1) / 7 for i in range(7)], "place"),
    "one subtracted": (lambda m, x, y: [(sum_loss(m, x[:4], y[:4]) - sum_loss(m, x[4:], y[4:])) / 7], "weights"),
    "other losses": (lambda m, x, y: [sum_loss(m, x[:4], y[:4]) / 7, m(x[4:]).square().sum() / 7], "different ways"),
    "other inputs": (
        lambda m, x, y: [sum_loss(m, a + i, b) / 7 for i, (a, b) in enumerate(halves(x, y))],
        "different ways",
    ),
    "scaled before a curve": (
        lambda m, x, y: [(m(a) * (i + 1)).tanh().sum() / 7 for i, (a, _) in enumerate(halves(x, y))],
        "different ways",
    ),
    "other results": (lambda m, x, y: [(m(x)[:4].sum() + m(x).exp()[4:].sum()) / 7], "different ways"),
    "other layers": (lambda m, x, y: [m(x[:4]).sum() / 7, m[0](x[4:]).sum() / 7], "different ways"),
    "one of a stack": (lambda m, x, y: [torch.stack([sum_loss(m, *each) for each in halves(x, y)])[0] / 7], "place"),
    "one detached": (lambda m, x, y: [(sum_loss(m, x[:4], y[:4]) + sum_loss(m, x[4:], y[4:]).detach()) / 7], None),
}


@pytest.mark.parametrize("name", REPORTED)
def test_parts_that_do_not_count_alike_are_reported(name):
    losses, match = REPORTED[name]
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = privatize(mlp(), table(7), engine=engine)
    with warnings.catch_warnings(action="ignore", category=dpgrad.PrivacyWarning):
        each_backward(losses)(model, *next(iter(loader)))
        optimizer.step()
    (remark,) = engine.ledger.broken
    assert (match or "only a slice") in remark


def test_fixed_number_of_chunks_is_reported_once_a_batch_has_a_single_record():
    def step(model, x, y):
        for chunk in zip(x.chunk(2), y.chunk(2), strict=True):
            (mean_loss(model, *chunk) / 2).backward()

    seeded = torch.Generator().manual_seed(SEED)
    model, optimizer, loader = privatize(mlp(), table(12), batch_size=3, noise_generator=seeded)
    with pytest.warns(dpgrad.PrivacyWarning, match=r"divide by len\(chunks\)"):
        for x, y in loader:
            optimizer.zero_grad()
            step(model, x, y)
            optimizer.step()


def in_slices(model, x, y):
    weighted_means(model, SPLITS["slices"](x, y), len(x))


def keeping(update, use):
    """Return a model that computes `use(x, kept)`, and then keeps `update(x, kept)` for its next call."""

    def forward(m, x):
        kept = getattr(m, "kept", 1)
        m.kept = update(x, kept)
        return m.a(use(x, kept))

    return Lambda(forward, a=mlp())


KEPT = {"running mean": lambda x, kept: 0.9 * kept + 0.1 * x.mean().item(), "calls": lambda x, kept: kept + 1}


@pytest.mark.parametrize("split", ["slices", "records"])
@pytest.mark.parametrize("name", KEPT)
def test_number_that_a_model_carries_from_part_to_part_is_reported(name, split):
    model = keeping(KEPT[name], torch.sub)
    _, (remark,) = step_on_all(model, lambda m, x, y: means_over_count(m, SPLITS[split](x, y), len(x)), rows(7))
    assert "keeps a number (kept)" in remark


@pytest.mark.parametrize("name", KEPT)
def test_number_that_a_model_keeps_for_a_log_gets_no_remark(name):
    assert step_on_all(keeping(KEPT[name], lambda x, kept: x), in_slices, rows(7))[1] == []


def test_output_that_the_loop_carries_to_the_next_record_is_refused():
    def step(model, x, y):
        carried = 0
        for record, label in SPLITS["records"](x, y):
            out = model(record)
            (F.cross_entropy(out + carried, label) / len(x)).backward()
            carried = out.detach()

    assert_stopped(mlp(), step, table(3), "cannot be split by record")


def test_step_after_each_chunk_is_charged_without_amplification():
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = privatize(mlp(), table(12), engine=engine, batch_size=10)
    chunks = SPLITS["chunk"](*next(iter(loader)))
    with pytest.warns(dpgrad.PrivacyWarning, match="only a slice"):
        for chunk in chunks:
            optimizer.zero_grad()
            whole_mean(model, *chunk)
            optimizer.step()
    assert [(rate, steps) for _, rate, steps in engine.accountant.history] == [(1.0, len(chunks))]


def test_record_in_two_chunks_is_clipped_once():
    model, (x, y) = mlp(), table(7)
    grads = own_grads(model, whole_mean, list(zip(x, y, strict=True)), default_collate)
    for grad in grads.values():
        grad[3] *= 2
    bound = float(record_norms(grads).quantile(0.5))
    weights = (bound / record_norms(grads)).clamp(max=1) / 7
    found, _ = train(model, each_backward(REPORTED["overlapping"][0]), (x, y), bound)
    assert_same(found, {name: torch.tensordot(weights, grad, 1) for name, grad in grads.items()})


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.cat([m.a(x[:4]), m.b(x[4:])]),
        lambda m, x: torch.cat([m.a(x[:4] * 2), m.a(x[4:])]),
        lambda m, x: torch.stack([m.a(record * m.w[i]) for i, record in enumerate(x)]),
    ],
)
def test_model_that_treats_parts_by_their_place_is_reported(forward):
    model = Lambda(forward, a=nn.Linear(4, 3), b=nn.Linear(4, 3), w=(7, 4)).double()
    _, (remark,) = train(model, whole_mean, table(7))
    assert "place" in remark


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: (m(x[:3]) * m(x[3:])).mean(),
        lambda m, x, y: m(x[0]).sum() * m(x[1]).sum(),
        lambda m, x, y: sum(m(chunk - chunk.mean(0)).sum() for chunk in x.chunk(2)),
        lambda m, x, y: sum(m(chunk).square().sum() for chunk in x.chunk(2)).sqrt(),
    ],
)
def test_parts_that_meet_are_refused(loss):
    assert_stopped(mlp(), lambda m, x, y: loss(m, x, y).backward(), table(6), "cannot be split by record")
