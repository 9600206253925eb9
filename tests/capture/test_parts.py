"""Chunks, single records and lists of one draw: each record's gradient is put together, and clipped once."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import dpgrad
from dpgrad.grad_samplers.linear import OuterGrads
from tests.loops import assert_stopped, train
from tests.oracle import DEVICE, assert_same, charging, privatize, record_norms
from tests.toy_models import Lambda, mlp, reals, table

# Of 12 records in batches of 3, it draws 6, 2, 1, 4, 5, 0, 7 and 2.
SEED = 331


def as_lists(records):
    return tuple(zip(*records, strict=True))


def moved(value):
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE)
    if isinstance(value, dict):
        return {key: moved(item) for key, item in value.items()}
    return [moved(item) for item in value] if len(value) else value


def own_grads(model, step, records, collate):
    """Return {name: [N, *shape]} from running `step` on each of `records` alone."""
    model, each = copy.deepcopy(model), []
    for record in records:
        model.zero_grad()
        step(model, *collate([record]))
        each.append([torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in model.parameters()])
    names = [name for name, _ in model.named_parameters()]
    return {name: torch.stack(grads) for name, grads in zip(names, zip(*each, strict=True), strict=True)}


def assert_exact_on_parts(model, step, records, collate=default_collate, reference=None, **options):
    """Poisson draws of many sizes, also of none, must give the sum of each record's own clipped gradient.

    So one more record moves that sum by at most C. The steps must be charged at q, with no remark.
    """
    grads = own_grads(model, reference or step, records, collate)
    norms = record_norms(grads)
    bound = float(norms.quantile(0.5))
    weights = (bound / norms).clamp(max=1) / (1 if options.get("loss_reduction") == "sum" else 3)
    numbered = [(*record, torch.tensor(number)) for number, record in enumerate(records)]
    model, sizes = copy.deepcopy(model).to(DEVICE), set()
    with charging(8, 3 / len(records)) as engine:
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(numbered, batch_size=3, collate_fn=collate),
            noise_multiplier=0.0,
            max_grad_norm=bound,
            noise_generator=torch.Generator().manual_seed(SEED),
            **options,
        )
        for _ in range(2):
            drawn = []
            for *given, numbers in loader:
                optimizer.zero_grad()
                step(model, *moved(given))
                optimizer.step()
                drawn += [int(number) for number in numbers]
                if not optimizer.released:
                    continue
                rows, drawn = sorted(set(drawn)), []  # Padding repeats a record.
                sizes.add(len(rows))
                found = {name: p.grad.cpu() for name, p in model.named_parameters()}
                if rows:
                    assert_same(found, {name: torch.tensordot(weights[rows], g[rows], 1) for name, g in grads.items()})
                else:
                    assert not any(grad.any() for grad in found.values())
    assert sizes >= {0, 1, 2, 4, 5, 7}, sizes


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
    "options", [{"max_physical_batch_size": 3}, {"pad_to_multiple_of": 4}, {"compile": {"backend": "aot_eager"}}]
)
def test_chunks_work_with_other_options(options):
    def step(model, x, y):
        if len(x):
            means_over_count(model, list(zip(x.split(3), y.split(3), strict=True)), len(x))

    assert_exact_on_parts(mlp(), step, rows(), **options)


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


# --- Lists ---


def sequences():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(9, (2 + i % 5,), generator=generator), torch.tensor(i % 3)) for i in range(12)]


def text_model(forward):
    layers = {"words": nn.Embedding(9, 4), "places": nn.Embedding(7, 4), "rnn": nn.GRU(4, 5), "head": nn.Linear(5, 3)}
    return Lambda(forward, **layers).double()


def encode(m, ids):
    states, _ = m.rnn(m.words(ids) + m.places(torch.arange(len(ids), device=ids.device)))
    return m.head(states.sum(0) / len(ids))


def test_model_called_on_each_sequence_is_exact():
    def step(model, texts, labels):
        for ids, label in zip(texts, labels, strict=True):
            (F.cross_entropy(model(ids), label) / len(ids) / len(texts)).backward()

    assert_exact_on_parts(text_model(encode), step, sequences(), as_lists)


def own_losses(m, texts, labels):
    return sum(F.cross_entropy(encode(m, ids), y) * len(ids) for ids, y in zip(texts, labels, strict=True)) / len(texts)


def padded(m, texts, labels):
    states = pad_sequence([m.rnn(m.words(ids))[0] for ids in texts], batch_first=True)
    return F.cross_entropy(m.head(states.sum(1)), torch.stack(labels))


LISTS_INSIDE = {
    "stacked": lambda m, texts, y: F.cross_entropy(torch.stack([encode(m, ids) for ids in texts]), torch.stack(y)),
    "own losses": own_losses,
    "padded": padded,
}


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("name", LISTS_INSIDE)
def test_model_that_loops_over_a_ragged_list_is_exact(name, in_chunks):
    def step(model, texts, labels):
        if not in_chunks:
            return model(list(texts), list(labels)).backward()
        for start in range(0, len(texts), 3):
            chunk = texts[start : start + 3]
            (model(chunk, labels[start : start + 3]) * len(chunk) / len(texts)).backward()

    assert_exact_on_parts(text_model(LISTS_INSIDE[name]), step, sequences(), as_lists)


def test_model_may_return_a_list():
    def step(model, texts, labels):
        losses = [F.cross_entropy(out, y) for out, y in zip(model(texts), labels, strict=True)]
        if losses:
            torch.stack(losses).mean().backward()

    model = text_model(lambda m, texts: [encode(m, ids) for ids in texts])
    assert_exact_on_parts(model, step, sequences(), as_lists)


# --- Detection ---


def scenes(sides=(4,)):
    generator = torch.Generator().manual_seed(0)
    return [
        (
            torch.rand(2, sides[i % len(sides)], 4, generator=generator).double(),
            {"cells": torch.randperm(16, generator=generator)[: i % 4]},
        )
        for i in range(12)
    ]


def detector(normaliser):
    """Return a one-stage detector in torchvision's manner, which pads its images and loops over them for the loss."""

    def forward(m, images, targets):
        images = [(image - 0.5) / 0.2 for image in images]
        canvas = images[0].new_zeros(len(images), 2, max(image.shape[1] for image in images), 4)
        for slot, image in zip(canvas, images, strict=True):
            slot[:, : image.shape[1]].copy_(image)
        scores = m.conv(canvas).flatten(1)
        losses, counts = [], []
        for own, target in zip(scores, targets, strict=True):
            is_object = torch.zeros_like(own).index_fill(0, target["cells"], 1)
            counts.append(target["cells"].numel())
            losses.append(F.binary_cross_entropy_with_logits(own, is_object, reduction="sum"))
            losses[-1] = losses[-1] + own[target["cells"]].square().sum()
        return {"loss": normaliser(losses, counts)}

    return Lambda(forward, conv=nn.Conv2d(2, 1, 3, padding=1)).double()


def each_by_its_count(losses, counts):
    return sum(loss / max(1, count) for loss, count in zip(losses, counts, strict=True)) / len(losses)


def detect(model, images, targets):
    sum(model(images, targets).values()).backward()


def images_stacked(records):
    images, *others = as_lists(records)
    return torch.stack(images), *others


@pytest.mark.parametrize("collate", [as_lists, images_stacked])
def test_detector_is_exact(collate):
    assert_exact_on_parts(detector(each_by_its_count), detect, scenes(), collate)


def first_step(model, records, collate=as_lists):
    model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(records, batch_size=len(records), collate_fn=collate),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    detect(model, *next(iter(loader)))
    optimizer.step()


def test_detector_that_divides_by_all_objects_is_refused():
    with pytest.raises(dpgrad.DpgradError, match=r"count over the whole batch.*max_physical_batch_size=1"):
        first_step(detector(lambda losses, counts: sum(losses) / max(1, sum(counts))), scenes()[:7])


def test_detector_that_pads_to_the_largest_image_is_refused():
    with pytest.raises(dpgrad.DpgradError, match="pad to a fixed size"):
        first_step(detector(each_by_its_count), scenes(sides=(4, 4, 6, 5))[:5])


def torchvision_detector(name):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    if name == "SSD":
        backbone.out_channels = [32]
        return detection.ssd.SSD(backbone, detection.anchor_utils.DefaultBoxGenerator([[2]]), (32, 32), 3).double()
    return getattr(detection, name)(backbone, 3, 32, 32, anchor_generator=anchors).double()


def photographs():
    generator = torch.Generator().manual_seed(0)
    records = []
    for i in range(12):
        corners = torch.rand(i % 4, 2, generator=generator) * 14
        boxes = torch.cat([corners, corners + 10 + 7 * torch.rand(i % 4, 2, generator=generator)], 1).double()
        image = torch.rand(3, 32, 32, generator=generator).double()
        records.append((image, {"boxes": boxes, "labels": torch.randint(1, 3, (i % 4,), generator=generator)}))
    return records


@pytest.mark.parametrize("collate", [as_lists, images_stacked])
def test_torchvisions_retinanet_is_exact(collate):
    assert_exact_on_parts(torchvision_detector("RetinaNet"), detect, photographs(), collate)


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("name", ["FCOS", "SSD"])
def test_torchvisions_detectors_with_a_pooled_count_are_refused(name):
    with pytest.raises(dpgrad.DpgradError, match=r"count over the whole batch.*max_physical_batch_size=1"):
        first_step(torchvision_detector(name), photographs()[:7])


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
    "weighted by place": (lambda m, x, y: [sum_loss(m, x[i], y[i]) * (i + 1) / 7 for i in range(7)], "place"),
    "one subtracted": (lambda m, x, y: [(sum_loss(m, x[:4], y[:4]) - sum_loss(m, x[4:], y[4:])) / 7], "weights"),
    "other losses": (lambda m, x, y: [sum_loss(m, x[:4], y[:4]) / 7, m(x[4:]).square().sum() / 7], "different ways"),
    "other inputs": (
        lambda m, x, y: [sum_loss(m, a + i, b) / 7 for i, (a, b) in enumerate(halves(x, y))],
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
