"""Records that come in lists, as a detector's images do, and models that loop over them."""

import random
import warnings
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from tests.capture.part_steps import as_lists, assert_exact_on_parts, assert_neighbours_are_close, step_on_all
from tests.oracle import DEVICE
from tests.toy_models import Lambda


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


def joined_and_split(m, texts, labels):
    states = m.words(torch.cat(list(texts))).tanh().split([len(ids) for ids in texts])
    return F.cross_entropy(torch.stack([own.mean(0) for own in states]), torch.stack(labels))


LISTS_INSIDE = {
    "joined and split": joined_and_split,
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


def test_list_that_is_joined_and_split_at_other_places_is_refused():
    def forward(m, texts, labels):
        states = m.words(torch.cat(list(texts))).split([len(ids) for ids in reversed(texts)])
        return {"loss": torch.stack([own.mean(0).square().sum() for own in states]).mean()}

    with pytest.raises(dpgrad.DpgradError, match="cuts across"):
        step_on_all(text_model(forward), detect, sequences()[:3], as_lists)


def test_model_that_needs_its_list_sorted_gets_no_remark():
    def forward(m, texts):
        return m.head(m.rnn(pack_sequence([m.words(ids) for ids in texts]))[1][0])

    def step(model, texts, labels):
        if texts:
            F.cross_entropy(model(texts), torch.stack(labels)).backward()

    def longest_first(records):
        return as_lists(sorted(records, key=lambda record: -len(record[0])))

    assert_exact_on_parts(text_model(forward), step, sequences(), longest_first)


def test_model_may_return_a_list():
    def step(model, texts, labels):
        losses = [F.cross_entropy(out, y) for out, y in zip(model(texts), labels, strict=True)]
        if losses:
            torch.stack(losses).mean().backward()

    model = text_model(lambda m, texts: [encode(m, ids) for ids in texts])
    assert_exact_on_parts(model, step, sequences(), as_lists)


def each_loss(model, texts, labels):
    return [F.cross_entropy(model(ids), label) for ids, label in zip(texts, labels, strict=True)]


def test_one_sequence_less_moves_the_sum_by_at_most_the_bound():
    def step(model, texts, labels):
        torch.stack(each_loss(model, texts, labels)).mean().backward()

    assert_neighbours_are_close(text_model(encode), step, sequences()[:3], as_lists)


@pytest.mark.parametrize("loss_reduction", ["mean", "sum"])
def test_loop_that_divides_by_all_tokens_is_reported(loss_reduction):
    def step(model, texts, labels):
        (sum(each_loss(model, texts, labels)) / sum(map(len, texts))).backward()

    # They have nine tokens, so the divisor could also be three for each record.
    _, (remark,) = step_on_all(text_model(encode), step, sequences()[:3], as_lists, loss_reduction=loss_reduction)
    assert "total of the records' sizes" in remark


def test_table_by_place_is_reported_though_all_sequences_differ_in_length():
    table = torch.eye(3, dtype=torch.float64, device=DEVICE)

    def step(model, texts, labels):
        for place, (ids, label) in enumerate(zip(texts, labels, strict=True)):
            (F.cross_entropy(model(ids) + table[place], label) / len(texts)).backward()

    _, (remark,) = step_on_all(text_model(encode), step, sequences()[:3], as_lists)
    assert "place" in remark


def reducing(reduce):
    """Return a model that takes lists, and returns `reduce(losses, *options)`."""
    return text_model(lambda m, texts, y, *options: reduce(each_loss(partial(encode, m), texts, y), *options))


SCALED_BY_CHUNK = {
    "over twice its size": lambda losses: sum(losses) / (2 * len(losses)),
    "by a weight over its size": lambda losses: sum(losses) * (0.4 / len(losses)),
    "times its size": lambda losses: sum(losses) * len(losses),
    "record by record": lambda losses: sum(loss / (5 * len(losses)) for loss in losses),
}


@pytest.mark.parametrize("count", [4, pytest.param(5, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", SCALED_BY_CHUNK)
def test_model_that_scales_its_loss_by_the_size_of_a_chunk_is_reported(name, count):
    def step(model, texts, labels):
        (model(texts[:3], labels[:3]) + model(texts[3:], labels[3:])).backward()

    model = reducing(SCALED_BY_CHUNK[name])
    _, (remark,) = step_on_all(model, step, sequences()[:count], as_lists, loss_reduction="sum")
    assert "size of the chunk" in remark


def remarks_on_draws(reduce, loss_reduction, epochs):
    """Return the remarks on a model that returns `reduce(losses, texts)`, after some epochs of Poisson draws."""
    records = [(torch.arange(2 + i % 4), torch.tensor(0)) for i in range(24)]
    model = Lambda(lambda m, texts, _: reduce([m.words(ids).sum() for ids in texts], texts), words=nn.Embedding(9, 2))
    engine = dpgrad.PrivacyEngine("rdp")
    with warnings.catch_warnings(action="ignore", category=dpgrad.PrivacyWarning):
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(records, batch_size=3, collate_fn=as_lists),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            noise_generator=torch.Generator().manual_seed(0),
            loss_reduction=loss_reduction,
        )
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                model(*batch).backward()
                optimizer.step()
    return engine.ledger.broken


def test_records_own_size_may_equal_that_of_the_batch():
    def reduce(losses, texts):
        return sum(loss / len(ids) for loss, ids in zip(losses, texts, strict=True)) / len(texts)

    assert not remarks_on_draws(reduce, "mean", epochs=8)


SCALED_BY_ROOT = {
    "sum": lambda losses, texts: sum(losses) / len(texts) ** 0.5,
    "mean": lambda losses, texts: sum(loss / len(texts) ** 0.5 for loss in losses) / len(texts),
}


@pytest.mark.parametrize("loss_reduction", SCALED_BY_ROOT)
def test_loss_over_the_root_of_the_size_is_reported(loss_reduction):
    (remark,) = remarks_on_draws(SCALED_BY_ROOT[loss_reduction], loss_reduction, epochs=2)
    assert "loss_reduction" in remark


@pytest.mark.exhaustive
def test_model_may_divide_a_chunks_loss_by_the_size_of_the_batch():
    def step(model, texts, labels):
        for start in range(0, len(texts), 3):
            model(texts[start : start + 3], labels[start : start + 3], len(texts)).backward()

    assert_exact_on_parts(reducing(lambda losses, size: 0.5 * sum(losses) / size), step, sequences(), as_lists)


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


def test_empty_draw_runs_though_the_loop_converts_each_image():
    def step(model, images, targets):
        detect(model, [image.double() / 255 for image in images], targets)

    records = [((image * 255).byte(), target) for image, target in scenes()]
    assert_exact_on_parts(detector(each_by_its_count), step, records, as_lists)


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


def test_one_image_less_moves_a_detectors_sum_by_at_most_the_bound():
    assert_neighbours_are_close(detector(each_by_its_count), detect, scenes()[1:4], as_lists)


def by_objects(normalise):
    """Return a model whose objects all have the same loss, as in an untrained detector. Their mean hides any count."""

    def forward(m, images, targets):
        counts = [len(target["cells"]) for target in targets]
        scores = m.conv(torch.stack(images) * 0).mean((1, 2, 3))
        weights = torch.stack([(target["cells"] >= 0).sum() for target in targets])
        return {"loss": normalise(scores * weights, weights, counts)}

    return Lambda(forward, conv=nn.Conv2d(2, 1, 1)).double()


POOLED_COUNTS = {
    "sizes": lambda losses, weights, counts: losses.sum() / sum(counts),
    "item": lambda losses, weights, counts: losses.sum() / weights.sum().item(),
    "before the sum": lambda losses, weights, counts: (losses / sum(counts)).sum(),
    "each record": lambda losses, weights, counts: sum(loss / sum(counts) for loss in losses),
    "reciprocal": lambda losses, weights, counts: losses.sum() * (1 / (sum(counts) + 1e-6)),
    "tensor": lambda losses, weights, counts: losses.sum() / torch.tensor(sum(counts)),
}


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("name", POOLED_COUNTS)
def test_count_over_the_batch_is_refused_even_if_the_loss_does_not_show_it(name):
    with pytest.raises(dpgrad.DpgradError, match="count over the whole batch"):
        first_step(by_objects(POOLED_COUNTS[name]), scenes()[1:4])


@pytest.mark.parametrize("last", [[0, 1, 2, 3], [0, 1, 2]], ids=["new total", "same total"])
@pytest.mark.parametrize("name", ["sizes", "item"])
def test_count_over_the_batch_is_refused_the_first_time_that_the_records_differ_in_it(name, last):
    def count_cells(m, images, targets):
        kept = [target["cells"][target["cells"] < 8] for target in targets]
        weights = torch.stack([(target["cells"] < 8).sum() for target in targets])
        scores = m.conv(torch.stack(images)).mean((1, 2, 3))
        return {"loss": POOLED_COUNTS[name](scores, weights, [len(cells) for cells in kept])}

    # The third batch is not due for a test by its number alone.
    cells = [[0, 1], [0, 1, 9], [0, 1], [0, 1, 9], [0, 9], last]
    records = [(image, {"cells": torch.tensor(own)}) for (image, _), own in zip(scenes(), cells, strict=False)]
    model = Lambda(count_cells, conv=nn.Conv2d(2, 1, 1)).double()
    with warnings.catch_warnings(action="ignore", category=dpgrad.PrivacyWarning):
        model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(records, batch_size=2, collate_fn=as_lists),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
        )
        batches = iter(loader)
        for _ in range(2):
            optimizer.zero_grad()
            detect(model, *next(batches))
            optimizer.step()
        with pytest.raises(dpgrad.DpgradError, match="count over the whole batch"):
            model(*next(batches))


def test_count_over_the_batch_is_reported_if_the_model_cannot_be_repeated():
    model = by_objects(lambda losses, weights, counts: losses.sum() / sum(counts) + random.random())
    _, (remark,) = step_on_all(model, detect, scenes()[1:4], as_lists)
    assert "cannot be compared" in remark


def test_detector_that_pads_to_the_largest_image_is_refused():
    with pytest.raises(dpgrad.DpgradError, match="pad to a fixed size"):
        first_step(detector(each_by_its_count), scenes(sides=(4, 4, 6, 5))[:5])


def brightness(height):
    """Return a model whose loss does not show its padding, since that adds zeros. It pads to `height(images)`."""

    def forward(m, images, targets):
        canvas = images[0].new_zeros(len(images), 2, height(images), 4)
        for slot, image in zip(canvas, images, strict=True):
            slot[:, : image.shape[1]].copy_(image)
        return {"loss": m.conv(canvas).square().sum((1, 2, 3)).mean()}

    return Lambda(forward, conv=nn.Conv2d(2, 1, 1, bias=False)).double()


def test_padding_that_follows_the_largest_image_is_reported_even_if_the_loss_does_not_show_it():
    with pytest.warns(dpgrad.PrivacyWarning, match="give all images one size"):
        first_step(brightness(lambda images: max(image.shape[1] for image in images)), scenes(sides=(4, 6))[:4])


def test_padding_to_a_fixed_size_is_exact():
    assert_exact_on_parts(brightness(lambda images: 6), detect, scenes(sides=(4, 6, 5)), as_lists)


def test_weight_by_place_is_reported_though_the_records_differ_in_size():
    def by_place(losses, counts):
        return sum(loss * (place + 1) for place, loss in enumerate(losses)) / len(losses)

    with pytest.warns(dpgrad.PrivacyWarning, match="place"):
        first_step(detector(by_place), scenes()[:4])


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


def test_torchvisions_retinanet_is_reported_on_images_of_different_sizes():
    model, records = torchvision_detector("RetinaNet"), photographs()[:4]
    model.transform.max_size = 64
    records[3] = (torch.rand(3, 32, 64, dtype=torch.float64), records[3][1])
    with pytest.warns(dpgrad.PrivacyWarning, match="give all images one size"):
        first_step(model, records)


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")
@pytest.mark.parametrize("name", ["FCOS", "SSD"])
def test_torchvisions_detectors_with_a_pooled_count_are_refused(name):
    with pytest.raises(dpgrad.DpgradError, match=r"count over the whole batch.*max_physical_batch_size=1"):
        first_step(torchvision_detector(name), photographs()[:7])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["FCOS", "SSD"])
def test_two_images_pass_a_pooled_count_only_if_they_add_the_same_to_it(name):
    model, records, outcomes = torchvision_detector(name), photographs(), set()
    for pair in combinations([record for record in records[:8] if len(record[1]["boxes"])], 2):
        try:
            both, _ = step_on_all(model, detect, pair, as_lists)
        except dpgrad.DpgradError:
            outcomes.add("refused")
        else:
            outcomes.add("exact")
            torch.testing.assert_close(both, sum(step_on_all(model, detect, [each], as_lists)[0] for each in pair))
    assert "refused" in outcomes
