"""Records that come in lists, as a detector's images do, and models that loop over them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from tests.capture.part_steps import as_lists, assert_exact_on_parts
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
