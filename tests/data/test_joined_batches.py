"""Records that have several rows in a collated batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from tests.data.joined import assert_exact_when_collated, grads_alone, private, step, whole_sum
from tests.oracle import assert_same

COUNTS = (1, 3, 2, 2, 5, 1, 4, 2)


def reals(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)).double()


def users(counts=COUNTS):
    return [(reals(count, 4), torch.randint(3, (count,))) for count in counts]


def end_to_end(records):
    return tuple(torch.cat(field) for field in zip(*records, strict=True))


def longest_first(records):
    return end_to_end(sorted(records, key=lambda record: -len(record[0])))


def two_views(records):
    x, y = end_to_end(records)
    return torch.cat([x, x.flip(1)]), torch.cat([y, y])


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def agreement(model, batch):
    first, second = model(batch[0]).chunk(2)
    return (first - second).square().mean()


LAYOUTS = {
    "equal": ((3,) * 8, end_to_end, cross_entropy),
    "unequal": (COUNTS, end_to_end, cross_entropy),
    "some without rows": ((1, 0, 2, 0, 3, 1, 0, 1), end_to_end, cross_entropy),
    "the first without rows": ((0, 2, 2, 1, 3, 1, 0, 2), end_to_end, cross_entropy),
    "sorted": (COUNTS, longest_first, cross_entropy),
    "two views": ((1,) * 8, two_views, agreement),
    "two views of unequal rows": (COUNTS, two_views, agreement),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_record_gets_the_gradient_of_its_own_rows(name):
    counts, collate, loss = LAYOUTS[name]
    assert_exact_when_collated(mlp(), users(counts), collate, loss)


def one_hot(y):
    return F.one_hot(y, 3).double()


LOSSES = {
    "mean": lambda out, y: out.square().mean(),
    "mean by axes": lambda out, y: 0.5 * torch.mean(out.square(), dim=0).sum() + out.mean(1).abs().mean(0),
    "mean with NumPy's names": lambda out, y: out.square().mean(axis=0, keepdims=True).sum(),
    "mse": lambda out, y: nn.MSELoss()(out, one_hot(y)),
    "l1": lambda out, y: F.l1_loss(out, one_hot(y)),
    "logistic": lambda out, y: F.binary_cross_entropy_with_logits(out, one_hot(y)),
    "soft labels": lambda out, y: F.cross_entropy(out, one_hot(y)),
    "distillation": lambda out, y: F.kl_div(out.log_softmax(1), one_hot(y), reduction="batchmean"),
    "ignored labels": lambda out, y: F.cross_entropy(out, y, ignore_index=0),
    "masked rows": lambda out, y: out[y != 0].square().mean(),
    "class weights": lambda out, y: dpgrad.per_record_cross_entropy(out, y, out.new_tensor([1.0, 2.0, 3.0])),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_over_unequal_rows_is_each_records_own(name):
    assert_exact_when_collated(mlp(), users(), end_to_end, lambda model, b: LOSSES[name](model(b[0]), b[1]))


def test_a_mean_finds_the_moved_rows_of_the_only_record_that_has_any():
    def collate(records):
        return end_to_end(records)[0], torch.ones(len(records))

    def loss(model, batch):
        return model(batch[0]).T.square().mean(1).sum()

    model, records = mlp(), users((0, 2, 0))
    expected = {name: grad[0] for name, grad in grads_alone(model, records[1:2], collate, loss).items()}
    assert_same(whole_sum(model, records, collate, loss, 1e9), expected)


def test_a_sum_over_unequal_rows_is_exact():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    assert_exact_when_collated(mlp(), users(), end_to_end, loss, loss_reduction="sum")


def test_a_mean_without_a_gradient_is_left_alone():
    records = users()
    _, _, loader = private(mlp(), records, end_to_end)
    x, _ = next(iter(loader))
    assert x.mean().item() == end_to_end(records)[0].mean().item()


def test_padded_preference_pairs_are_exact():
    def collate(pairs):
        answers = [pair["chosen"] for pair in pairs] + [pair["rejected"] for pair in pairs]
        ids = pad_sequence(answers, batch_first=True)
        return {"ids": ids, "mask": ids != 0, "positions": torch.arange(ids.shape[1]).repeat(len(ids), 1)}

    def loss(model, batch):
        rewards = (model(batch["ids"] + batch["positions"])[..., 0] * batch["mask"]).sum(1)
        pairs = len(rewards) // 2
        return -F.logsigmoid(rewards[:pairs] - rewards[pairs:]).mean()

    pairs = [{"chosen": torch.randint(1, 9, (n,)), "rejected": torch.randint(1, 9, (6 - n,))} for n in COUNTS]
    model = nn.Sequential(nn.Embedding(16, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()
    assert_exact_when_collated(model, pairs, collate, loss)


def test_monais_crops_are_exact():
    monai = pytest.importorskip("monai")
    crop = monai.transforms.RandCropByPosNegLabeld(["image", "label"], "label", (4, 4, 4), num_samples=3)
    scans = [crop({"image": torch.randn(1, 6, 6, 6), "label": torch.randint(2, (1, 6, 6, 6))}) for _ in range(8)]

    def loss(model, batch):
        return monai.losses.DiceLoss(sigmoid=True)(model(batch["image"]), batch["label"])

    assert_exact_when_collated(nn.Conv3d(1, 1, 3, padding=1), scans, monai.data.list_data_collate, loss)


class Tagger(nn.LSTM):
    def forward(self, packed):
        outputs, (hidden, _) = super().forward(packed)
        return hidden[-1] + pad_packed_sequence(outputs, batch_first=True)[0].sum(1)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_sequence_that_is_packed_by_the_collate_function_is_exact(is_sorted):
    def collate(records):
        records = sorted(records, key=lambda record: -len(record[0])) if is_sorted else records
        return pack_sequence([x for x, _ in records], is_sorted), torch.stack([y[0] for _, y in records])

    assert_exact_when_collated(Tagger(4, 3).double(), users(), collate, cross_entropy)


def test_noise_that_the_collate_function_draws_for_all_rows_is_checked():
    def collate(records):
        x, y = end_to_end(records)
        return x + torch.randn(len(x), 16)[:, :4] * torch.rand(len(x), 1), y

    whole_sum(mlp(), users(), collate, cross_entropy, 1.0)


def changed(change):
    return lambda records: change(*end_to_end(records))


MIXING = {
    "centred": (changed(lambda x, y: (x - x.mean(0), y)), cross_entropy),
    "labels of the neighbour": (changed(lambda x, y: (x, y.roll(1))), cross_entropy),
    "mixup": (changed(lambda x, y: (x + torch.rand(()) * x.flip(0), y)), cross_entropy),
    "a row more": (changed(lambda x, y: (torch.cat([x, x[:1]]), torch.cat([y, y[:1]]))), cross_entropy),
    "a mean that is no loss": (end_to_end, lambda model, b: (model(b[0]) - model(b[0]).mean(0)).square().mean()),
    "the root of a mean": (end_to_end, lambda model, b: model(b[0]).square().mean().sqrt()),
    "class weights": (end_to_end, lambda model, b: F.cross_entropy(model(b[0]), b[1], b[0].new_tensor([1, 2, 3]))),
    "a count of rows": (end_to_end, lambda model, b: model(b[0]).sum() / (b[1] >= 0).sum()),
    "neighbouring rows": (end_to_end, lambda model, b: model(b[0]).diff(dim=0).square().mean()),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_records_are_refused(name):
    collate, loss = MIXING[name]
    model, optimizer, loader = private(mlp(), users(), collate)
    with pytest.raises(dpgrad.DpgradError):
        step(model, optimizer, loss, next(iter(loader)))


def test_a_sum_over_the_number_of_all_rows_is_reported():
    # There are twice as many rows as records, as if each had two.
    model, optimizer, loader = private(mlp(), users((1, 3, 2, 2)), end_to_end)
    with pytest.warns(dpgrad.PrivacyWarning, match="number of rows in the whole batch"):
        step(model, optimizer, lambda model, b: model(b[0]).sum() / len(b[0]), next(iter(loader)))


def test_a_mean_that_is_weighted_by_the_number_of_all_rows_is_reported():
    def loss(model, batch):
        return cross_entropy(model, batch) + 0.5 / len(batch[0]) * model(batch[0]).square().mean()

    model, optimizer, loader = private(mlp(), users(COUNTS * 8), end_to_end, batch_size=6)
    with pytest.warns(dpgrad.PrivacyWarning, match="number of rows in the whole batch"):
        for batch in loader:
            step(model, optimizer, loss, batch)


def test_several_packed_sequences_for_each_record_are_exact():
    def collate(records):
        sequences = [sequence for x, _ in records for sequence in (x, x.flip(0)[:2])]
        return pack_sequence(sequences, False), torch.stack([y[0] for _, y in records]).repeat_interleave(2)

    assert_exact_when_collated(Tagger(4, 3).double(), users(), collate, cross_entropy)


def test_a_mean_over_the_steps_of_a_packed_sequence_is_each_records_own():
    def collate(records):
        return tuple(pack_sequence(list(field), False) for field in zip(*records, strict=True))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0])[0].data, batch[1].data)

    assert_exact_when_collated(nn.GRU(4, 3).double(), users(), collate, loss)


@pytest.mark.parametrize("with_end", [False, True])
def test_unequal_numbers_of_bags_are_exact(with_end):
    def collate(records):
        bags = [bag for own_bags, _ in records for bag in own_bags]
        offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)
        return torch.cat(bags), offsets if with_end else offsets[:-1], torch.cat([y for _, y in records])

    records = [([torch.randint(9, (1 + (n + k) % 3,)) for k in range(n)], torch.randint(3, (n,))) for n in COUNTS]
    model = nn.EmbeddingBag(9, 3, include_last_offset=with_end).double()
    assert_exact_when_collated(model, records, collate, lambda model, b: F.cross_entropy(model(b[0], b[1]), b[2]))


def test_pieces_keep_each_records_rows_together():
    model, records = mlp(), users()
    in_pieces = whole_sum(model, records, end_to_end, cross_entropy, 0.3, max_physical_batch_size=3)
    assert_same(in_pieces, whole_sum(model, records, end_to_end, cross_entropy, 0.3))


def test_a_unit_gets_the_mean_of_its_records_that_the_collate_function_has_sorted():
    model, records, ids = mlp(), users(), torch.tensor([0, 1, 0, 2, 1, 3, 3, 0])
    grads = grads_alone(model, records, end_to_end, cross_entropy)
    unit = dpgrad.PrivacyUnit(ids, max_rows=3)
    model, optimizer, loader = private(model, records, longest_first, 1e9, 4, privacy_unit=unit)
    expected = {name: sum(grad[ids == each].mean(0) for each in range(4)) / 4 for name, grad in grads.items()}
    assert_same(step(model, optimizer, cross_entropy, next(iter(loader))), expected)


@pytest.mark.exhaustive
def test_verify_step_passes_unequal_rows():
    loader = DataLoader(users(), 4, collate_fn=end_to_end)
    assert str(dpgrad.verify_step(mlp(), loader, lambda m, b: cross_entropy(m, b).backward())).startswith("Passed")
