import copy
import pickle
import random
import re
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

import dpgrad
from dpgrad import DpgradError, verify_step
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.step_check import check as step_check
from dpgrad.step_check import sandbox


def table(count=65):
    return TensorDataset(torch.randn(count, 4), torch.randint(3, (count,)))


def loader(batch_size=20, **options):
    return DataLoader(table(), batch_size, **options)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def ordinary(model, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()


def on_inputs(change):
    return lambda model, batch: ordinary(model, (change(batch[0]), batch[1]))


def on_losses(reduce):
    return lambda model, batch: reduce(F.cross_entropy(model(batch[0]), batch[1], reduction="none")).backward()


def private(model, data_loader, **options):
    engine = dpgrad.PrivacyEngine()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0} | options
    return engine, *engine.make_private(module=model, optimizer=optimizer, data_loader=data_loader, **options)


def failure(*args, **options):
    """Return the multiple of C that verify_step raises with, and its message."""
    with pytest.raises(DpgradError) as caught:
        verify_step(*args, **options)
    found = re.search(r"(\d+\.\d+) C", str(caught.value))
    assert found, caught.value
    return float(found[1]), str(caught.value)


def assert_passes(*args, **options):
    with warnings.catch_warnings(action="error"):
        result = verify_step(*args, **options)
    assert result.multiple == pytest.approx(1, abs=0.01)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def through_numpy(change):
    return lambda x: torch.from_numpy(change(x.numpy())).float()


def contrastive(h):
    return F.cross_entropy(h @ h.T, torch.arange(len(h)))


def two_stage(head):
    def step(model, batch):
        hidden = model(batch[0])
        cut = hidden.detach().requires_grad_()
        head(cut).backward()
        hidden.backward(cut.grad)

    return step


def cached_gradient(model, batch):
    with torch.no_grad():
        cut = model(batch[0])
    contrastive(cut.requires_grad_()).backward()
    torch.dot(model(batch[0]).flatten(), cut.grad.flatten()).backward()


def normalised_weights(model, batch):
    weights = batch[0][:, 0].abs()
    F.cross_entropy(model(batch[0]), batch[1], reduction="none").backward(weights / weights.sum())


def legacy_class_weights(model, batch):
    x, y = batch
    y = torch.where(x[:, 0].abs() > 20, 2, y % 2)
    F.cross_entropy(model(x), y, weight=torch.tensor([1, 1, 300.0]), size_average=True).backward()


def normalising_hook(model, batch):
    out = model(batch[0])
    out.register_hook(lambda grad: grad / grad.norm())
    F.cross_entropy(out, batch[1]).backward()


def staged(x):
    buffer = torch.zeros(99, 4)
    buffer[: len(x)].copy_(x)
    return standardised(buffer[: len(x)])


def skipping(condition):
    return lambda model, batch: None if condition(batch[0]) else ordinary(model, batch)


def numpy_mixup(x):
    share = np.random.beta(2, 2)
    return share * x + (1 - share) * x[np.random.permutation(len(x))]


MIXING = {
    "seen by the tracer": on_inputs(standardised),
    "numpy": on_inputs(through_numpy(standardised)),
    "weak": on_inputs(through_numpy(lambda x: x + 1e-4 * x.mean(0))),
    "item": on_inputs(lambda x: x * (1 / x.abs().max().item())),
    "pickle": on_inputs(lambda x: standardised(pickle.loads(pickle.dumps(x)))),
    "deep copy": on_inputs(lambda x: standardised(copy.deepcopy(x))),
    "vmap": on_inputs(lambda x: standardised(torch.vmap(lambda row: row * 2)(x))),
    "staging buffer": on_inputs(staged),
    "branch that no record takes": on_inputs(lambda x: x / 255 if x.max() > 20 else x),
    "branch that every batch takes": on_inputs(lambda x: x / 255 if x.abs().max() > 0.1 else x),
    "branch on the minimum": on_inputs(lambda x: -x if x.min() < -1000 else x),
    "skipping a batch for its values": skipping(lambda x: x.abs().max() > 20),
    "skipping a short batch": skipping(lambda x: len(x) < 20),
    "every other row": on_losses(lambda losses: losses[::2].mean()),
    "hardest 16": on_losses(lambda losses: (losses.sort(descending=True)[0] * (torch.arange(len(losses)) < 16)).mean()),
    "place weights": on_losses(lambda losses: (losses * (1 + torch.arange(len(losses)))).mean()),
    "summed loss": on_losses(torch.sum),
    "fixed divisor": on_losses(lambda losses: losses.sum() / 20),
    "two stages": two_stage(contrastive),
    "cached gradient": cached_gradient,
    "normalised weights": normalised_weights,
    "legacy class weights": legacy_class_weights,
    "hook": normalising_hook,
    "noisy and mixing": on_inputs(through_numpy(lambda x: standardised(x) + np.random.randn(*x.shape))),
    "numpy mixup": on_inputs(through_numpy(numpy_mixup)),
    "mixup now and then": on_inputs(through_numpy(lambda x: numpy_mixup(x) if random.random() < 0.3 else x)),
    "order from random keys": on_inputs(through_numpy(lambda x: x + x[torch.rand(len(x)).argsort().numpy()])),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_loop_that_mixes_records_is_reported_with_a_multiple_above_one(name):
    assert failure(mlp(), loader(), MIXING[name])[0] > 1


def test_the_multiple_is_what_training_gives():
    def clipped_sum(data):
        _, model, optimizer, drawn = private(
            copy.deepcopy(start), DataLoader(data, len(data)), noise_multiplier=0.0, max_grad_norm=0.01
        )
        with warnings.catch_warnings(action="ignore"):
            for batch in drawn:
                step(model, batch)
                optimizer.step()
        return model.weight.grad * len(data) / 0.01

    start = nn.Linear(1, 1, bias=False)
    ones = TensorDataset(torch.ones(9, 1))

    def step(model, batch):  # The ninth record turns the other eight around.
        (model(batch[0]) * (1 if len(batch[0]) < 9 else -1)).mean().backward()

    moved = float((clipped_sum(ones) - clipped_sum(Subset(ones, range(8)))).norm())
    multiple, message = failure(start, DataLoader(ones, 9), step, max_grad_norm=0.01)
    assert multiple == pytest.approx(moved, abs=0.01) == pytest.approx(17, abs=0.01)
    assert "at C = 0.01" in message


@pytest.mark.parametrize(("declared", "reduce"), [("mean", torch.sum), ("sum", torch.mean)])
def test_a_wrong_loss_reduction_is_named(declared, reduce):
    multiple, message = failure(mlp(), loader(), on_losses(reduce), loss_reduction=declared)
    assert multiple > 1
    assert f'loss_reduction="{declared}"' in message


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), Apply(standardised), Apply(lambda x: x / x.abs().max().item())])
def test_mixing_in_a_model_is_measured_although_training_refuses_it(layer):
    multiple, message = failure(mlp(layer), loader(), ordinary)
    assert multiple > 1
    assert "Training refuses this loop too" in message


def test_a_refused_loop_that_mixes_nothing_gets_the_refusal():
    def penalised(model, batch):
        (F.cross_entropy(model(batch[0]), batch[1]) + model[0].weight.square().sum()).backward()

    with pytest.raises(DpgradError, match=r"No record was seen to change another.*add_penalty"):
        verify_step(mlp(), loader(), penalised)


@pytest.mark.parametrize("change", [standardised, lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))]])
def test_mixing_in_the_collate_function_is_found(change):
    def collate(rows):
        x, y = default_collate(rows)
        return change(x), y

    assert failure(mlp(), loader(collate_fn=collate), ordinary)[0] > 1


def test_the_loaders_own_check_of_the_collate_function_is_not_made_for_every_run():
    sizes = []

    def collate(rows):
        sizes.append(len(rows))
        return default_collate(rows)

    def step(model, batch):
        assert len(sizes) <= 3  # Two are the loader's probes.
        sizes.clear()
        ordinary(model, batch)

    assert_passes(mlp(), loader(8, collate_fn=collate), step)


def test_mixing_after_a_collate_function_that_returns_lists_is_found():
    def step(model, batch):
        ordinary(model, (standardised(torch.stack(batch[0])), torch.stack(batch[1])))

    assert failure(mlp(), loader(collate_fn=lambda rows: tuple(zip(*rows, strict=True))), step)[0] > 1


class Transformed(Dataset):
    def __init__(self, transform):
        self.rows, self.transform = table(), transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return self.transform(x), y


class CentredBatches(Transformed):
    def __getitems__(self, indices):
        x, y = self.rows[indices]
        return list(zip(x - x.mean(0), y, strict=True))


class BlendsWithTheLast:
    last = 0

    def __call__(self, x):
        blend, self.last = x + self.last, x
        return blend


@pytest.mark.parametrize("make", [lambda: CentredBatches(None), lambda: Transformed(BlendsWithTheLast())])
def test_a_dataset_that_mixes_the_rows_of_a_batch_is_found(make):
    assert failure(mlp(), DataLoader(Subset(make(), range(40)), 20), ordinary)[0] > 1


class WholeBatches(TensorDataset):
    def __getitems__(self, indices):
        return self[indices]


def test_a_dataset_that_returns_whole_batches_is_judged_like_any_other():
    dataset = WholeBatches(*table().tensors)
    assert_passes(mlp(), DataLoader(dataset, 8, collate_fn=tuple), ordinary)
    mixing = DataLoader(dataset, 8, collate_fn=lambda batch: (standardised(batch[0]), batch[1]))
    assert failure(mlp(), mixing, ordinary)[0] > 1


@pytest.mark.parametrize("least", [5, 14])
def test_leaving_out_small_batches_is_found(least):
    def step(model, batch):
        if len(batch[0]) >= least:
            ordinary(model, batch)

    multiple, message = failure(mlp(), loader(), step)
    assert multiple > 1 and f"a batch of {least - 1} " in message


def test_several_rows_for_each_record_are_found():
    def step(model, batch):
        x, y = (torch.from_numpy(np.tile(part.numpy().T, 3).T) for part in batch)
        ordinary(model, (x, y))

    assert failure(mlp(), loader(), step)[0] > 2


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize(
    "wrong", [lambda grads: 2 * grads, lambda grads: grads.mean(0).expand_as(grads) if len(grads) == 4 else grads]
)
def test_a_wrong_rule_is_found_also_if_only_at_one_batch_size(wrong):
    kind = type("Ruled", (Gain,), {})
    dpgrad.register_grad_sampler(kind)(lambda layer, inputs, backprops: {layer.gain: wrong(inputs[0] * backprops)})
    assert failure(kind(), loader(), ordinary)[0] > 0.1


def test_norms_that_are_too_small_are_found(monkeypatch):
    monkeypatch.setattr(DenseGrads, "squared_norms", lambda self: self.grads.flatten(1).square().sum(1) / 4)
    assert failure(Gain(), loader(), ordinary)[0] > 1


def two_passes(model, batch):
    ordinary(model, batch)
    model(batch[0].flip(1)).square().mean().backward()


def with_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()


def rejecting(x):
    assert x.abs().max() < 10
    return x


def until_different(x):
    first = torch.randint(4, ())
    while (second := torch.randint(4, ())) == first:
        pass
    return x * (first + second)


def unless_overflowing(model, batch):
    loss = model(batch[0]).exp().mean()
    if loss.isfinite():
        loss.backward()


OWN_GENERATOR = np.random.default_rng(0)
AUGMENTATIONS = {
    "torch": lambda x: x + torch.randn_like(x) * (torch.rand(x.shape) < 0.5),
    "torch permutation": lambda x: x[..., torch.randperm(4)],
    "numpy": lambda x: x + torch.from_numpy(np.random.randn(*x.shape)).float(),
    "python": lambda x: x * torch.tensor([random.choice([-1, 1]) for _ in range(x.numel())]).view(x.shape),
    "one coin for all": lambda x: -x if random.random() < 0.5 else x,
    "own generator": lambda x: x + torch.from_numpy(OWN_GENERATOR.normal(size=x.shape)).float(),
    "own coin": lambda x: -x if OWN_GENERATOR.random() < 0.5 else x,
}
RIGHT = {
    "ordinary": ordinary,
    "sum over the size": on_losses(lambda losses: losses.sum() / len(losses)),
    "two passes": two_passes,
    "two stages": two_stage(lambda h: h.square().sum(1).mean()),
    "autocast": with_autocast,
    "numpy within each record": on_inputs(through_numpy(lambda x: x / np.abs(x).max(1, keepdims=True))),
    "in place": on_inputs(lambda x: x.mul_(2)),
    "outliers rejected": on_inputs(rejecting),
    "outliers overflow": lambda model, batch: model(batch[0]).exp().mean().backward(),
    "overflows skipped": unless_overflowing,
    "draws until different": on_inputs(until_different),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loop_passes(name):
    assert_passes(mlp(nn.Dropout(0.3)), loader(), RIGHT[name])


@pytest.mark.parametrize("name", AUGMENTATIONS)
@pytest.mark.parametrize("place", ["dataset", "collate", "loop", "model"])
def test_random_augmentation_passes(name, place):
    augment = AUGMENTATIONS[name]

    def collate(rows):
        return default_collate([(augment(x), y) for x, y in rows])

    data = Transformed(augment) if place == "dataset" else table()
    model = nn.Sequential(Apply(augment), mlp()) if place == "model" else mlp()
    drawn = DataLoader(data, 8, collate_fn=collate if place == "collate" else None)
    assert_passes(model, drawn, on_inputs(augment) if place == "loop" else ordinary)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_in_the_dataset_hides_no_weak_mixing(name):
    assert failure(mlp(), DataLoader(Transformed(AUGMENTATIONS[name]), 8), MIXING["weak"])[0] > 1


def test_autocast_hides_no_summed_loss():
    def step(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            on_losses(torch.sum)(model, batch)

    assert failure(mlp(), loader(), step)[0] > 1


def test_a_record_on_the_kink_of_a_relu_passes():
    def rounded(x):  # As a kernel may round differently at another batch size.
        return x + (1e-8 if len(x) % 2 else -1e-8)

    model = nn.Sequential(nn.Linear(1, 2), Apply(rounded), nn.ReLU(), nn.Linear(2, 3))
    model[0].weight.data, model[0].bias.data = torch.ones(2, 1), torch.tensor([-1.0, 1.0])
    assert_passes(model, DataLoader(TensorDataset(torch.ones(12, 1), torch.arange(12) % 3), 8), ordinary)


def test_a_model_too_large_to_keep_whole_gets_the_same_verdicts():
    model = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))
    assert_passes(model, loader(), ordinary)
    assert failure(model, loader(), MIXING["weak"])[0] > 1


def test_a_huge_batch_size_is_cut_down():
    assert verify_step(mlp(), DataLoader(table(5000), 4096), ordinary).records == 320


def sentences():
    return [torch.randint(1, 20, (int(length),)) for length in torch.randint(3, 10, (30,))]


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def next_token(loss):
    def step(model, ids):
        loss(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).backward()

    return step


def language_model():
    return nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 20))


def test_padding_to_the_longest_passes_if_it_is_masked():
    step = next_token(lambda logits, ids: dpgrad.per_record_cross_entropy(logits, ids, ignore_index=0))
    assert_passes(language_model(), DataLoader(sentences(), 8, collate_fn=padded), step)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        lambda logits, ids: F.cross_entropy(logits, ids, ignore_index=0),
        lambda logits, ids: (
            F.cross_entropy(logits, ids, ignore_index=0, reduction="sum") / int((ids.numpy() > 0).sum())
        ),
    ],
    ids=["unmasked padding", "token mean", "token mean through numpy"],
)
def test_a_mean_over_the_tokens_of_a_batch_is_found(loss):
    assert failure(language_model(), DataLoader(sentences(), 8, collate_fn=padded), next_token(loss))[0] > 1


def test_a_collate_function_that_sorts_by_length_passes_time_first():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru = nn.Embedding(20, 4), nn.GRU(4, 3)

        def forward(self, ids, lengths):
            return self.gru(pack_padded_sequence(self.embed(ids), lengths))[1][0]

    def collate(rows):
        rows.sort(key=len, reverse=True)
        return pad_sequence(rows), torch.tensor([len(row) for row in rows])

    def step(model, batch):
        model(*batch).square().mean().backward()

    assert_passes(Reader(), DataLoader(sentences(), 6, collate_fn=collate), step, batch_first=False)


def test_a_tokenizer_in_the_loop_passes():
    def step(model, texts):
        ids = padded([torch.tensor([ord(letter) % 19 + 1 for letter in text]) for text in texts])
        next_token(lambda logits, ids: dpgrad.per_record_cross_entropy(logits, ids, ignore_index=0))(model, ids)

    texts = ["a cat", "two dogs", "no", "a parliament of owls", "geese", "one more bird"]
    assert_passes(language_model(), DataLoader(texts, 4), step)


def test_a_hugging_face_model_with_its_own_loss_passes():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=2)

    def collate(rows):
        ids = padded(rows)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    model = transformers.GPT2LMHeadModel(config).train()
    assert_passes(model, DataLoader(sentences(), 4, collate_fn=collate), lambda m, batch: m(**batch).loss.backward())


def test_masks_labels_and_categories_in_floating_point_stay_valid():
    seen = []

    def step(model, batch):
        seen.append([batch["row"][:, 0].tolist(), batch["mask"].flatten().tolist(), batch["label"].tolist()])
        sizes.append(float(batch["row"].abs().max()))
        (model(batch["row"]).sum(1) * batch["label"]).mean().backward()

    sizes = []
    rows = [
        {"row": np.float32([i % 2, *np.random.randn(3)]), "mask": torch.eye(2), "label": float(i % 2), "name": "n"}
        for i in range(12)
    ]
    assert_passes(mlp(), DataLoader(rows, 8), step)
    assert {value for fields in seen for field in fields for value in field} == {0, 1}
    assert max(sizes) > 1000


def test_the_rarest_label_is_tried():
    def step(model, batch):
        x, y = batch
        ordinary(model, (-x if 2 in y.tolist() else x, y))

    labels = torch.arange(400) % 2
    labels[123] = 2
    multiple, message = failure(mlp(), DataLoader(TensorDataset(torch.randn(400, 4), labels), 8), step)
    assert multiple > 1
    assert re.search("rarest label|largest values", message)


def test_a_discriminator_passes_and_its_generator_is_left_alone():
    generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(generator.state_dict())

    def step(model, batch):
        F.softplus(-model(batch[0])).mean().backward()
        F.softplus(model(generator(torch.randn(len(batch[0]), 2)).detach())).mean().backward()
        generator(torch.randn(2, 2)).sum().backward()

    assert_passes(mlp(), loader(), step)
    torch.testing.assert_close(generator.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in generator.parameters())


def test_two_records_are_enough_and_one_is_too_few():
    assert_passes(mlp(), DataLoader(table(2), 64), ordinary)
    with pytest.raises(ValueError, match="at least 2 records, but the loader has 1"):
        verify_step(mlp(), DataLoader(table(1)), ordinary)


def test_a_private_model_brings_its_conventions():
    _, model, _, drawn = private(mlp(), loader(), loss_reduction="sum", max_grad_norm=0.25, max_physical_batch_size=6)
    result = verify_step(model, drawn, on_losses(torch.sum))
    assert repr(result).startswith("Passed: one record moved the clipped sum by at most 1.00 C")
    assert result.records == 6
    assert "at C = 0.25" in failure(model, drawn, on_inputs(through_numpy(standardised)))[1]
    assert_passes(model, drawn, ordinary, loss_reduction="mean")


def test_the_loops_own_error_is_passed_on():
    with pytest.raises(KeyError, match="image"):
        verify_step(mlp(), loader(), lambda model, batch: {}["image"])


def test_a_step_without_backward_is_told_so():
    with pytest.raises(DpgradError, match=r"must call backward\(\)"):
        verify_step(mlp(), loader(), lambda model, batch: model(batch[0]).mean())


def test_gradients_that_are_never_finite_are_no_pass():
    with pytest.raises(DpgradError, match="nothing to compare"):
        verify_step(mlp(), loader(), on_inputs(lambda x: x * torch.nan))


def by_hand(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad + 1


@pytest.mark.parametrize("kind", ["ordinary", "private", "scheduled", "by hand"])
def test_a_step_that_updates_the_weights_is_refused_and_changes_nothing(kind):
    engine, model, optimizer, drawn = private(mlp(), loader())
    if kind == "scheduled":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    update = {"ordinary": optimizer.original_optimizer.step, "by hand": lambda: by_hand(model)}.get(
        kind, optimizer.step
    )
    before = copy.deepcopy(model.state_dict())

    def step(model, batch):
        ordinary(model, batch)
        update()

    with pytest.raises(DpgradError, match=r"only up to and including backward\(\)"):
        verify_step(model, drawn, step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert engine.accountant.steps == 0


@pytest.mark.parametrize("name", ["ordinary", "numpy", "seen by the tracer"])
def test_a_check_between_backward_and_step_changes_nothing_in_training(name):
    def train(checking):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        seed = torch.Generator().manual_seed(2)
        model = mlp(nn.Dropout(0.5))
        engine, model, optimizer, drawn = private(model, loader(), noise_generator=seed, max_physical_batch_size=8)

        def step(model, batch):
            optimizer.zero_grad()
            optimizer.add_penalty(model[0].weight.square().sum())
            model.eval()
            (RIGHT | MIXING)[name](model, batch)

        for number, batch in enumerate(drawn):
            optimizer.zero_grad()
            ordinary(model, (batch[0] * random.random() * np.random.rand(), batch[1]))
            if checking and number == 1:
                assert_passes(model, drawn, step) if name in RIGHT else failure(model, drawn, step)
            optimizer.step()
        return model.state_dict(), engine.ledger.state_dict()

    with warnings.catch_warnings(action="error"):
        (weights, ledger), (expected_weights, expected_ledger) = train(True), train(False)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert ledger == expected_ledger


def test_an_ordinary_model_and_its_dataset_are_left_as_they_were():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.steps += 1
            return super().forward(x) * (1 + 0 * self.rng.random())

    model, data = Counting(4, 3), table()
    model.register_buffer("steps", torch.zeros(()))
    model.calls, model.rng = 0, np.random.default_rng(0)
    model.weight.register_hook(lambda grad: grad * 0 + 7)
    ordinary(model, data[:5])
    twin, rows, grad, attributes = copy.deepcopy(model), data.tensors[0].clone(), model.bias.grad, set(vars(model))
    assert_passes(model, DataLoader(data, 8), RIGHT["in place"])
    assert (model.calls, model.steps, model.rng.random()) == (1, 1, twin.rng.random())
    assert model.bias.grad is grad and set(vars(model)) == attributes
    assert torch.equal(data.tensors[0], rows)
    model.zero_grad()
    ordinary(model, data[:5])
    assert (model.weight.grad == 7).all()


def test_per_record_gradients_on_show_are_left_as_they_were():
    model = dpgrad.GradSampleModule(mlp())
    ordinary(model, table()[:5])
    shown = [parameter.grad_sample for parameter in model.parameters()]
    assert_passes(model, loader(), lambda model, batch: (model.zero_grad(), ordinary(model, batch)))
    assert all(parameter.grad_sample is own for parameter, own in zip(model.parameters(), shown, strict=True))


def test_class_weights_in_a_models_own_loss_pass_both_checks():
    class Weighted(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y, torch.tensor([1.0, 50.0, 2.0]))

    assert_passes(Weighted(4, 3), loader(), lambda model, batch: model(*batch).backward())
    assert dpgrad.verify(Weighted(4, 3), lambda model, x, y: model(x, y), *table()[:6]).error < 1e-4


class Interrupter:
    """Raises KeyboardInterrupt at the `count`th line that the check runs while it sets up or puts back the model."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename != sandbox.__file__ and not code.co_qualname.startswith(("wrapped_as", "set_aside")):
            return None
        self.left -= event == "line"
        if not self.left:
            raise KeyboardInterrupt
        return self


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_training_goes_on_as_before_after_an_interrupt(monkeypatch):
    # One run stands for all, which keeps this quick.
    monkeypatch.setattr(step_check, "trials", lambda *args: [])

    def train(interrupter):
        torch.manual_seed(0)
        data_loader, generator = DataLoader(table(4), 4), torch.Generator().manual_seed(0)
        engine, model, optimizer, drawn = private(nn.Linear(4, 3), data_loader, noise_generator=generator)
        ordinary(model, next(iter(drawn)))
        tracer = sys.gettrace()
        if interrupter is not None:
            with pytest.raises((KeyboardInterrupt, DpgradError)):
                try:
                    sys.settrace(interrupter)
                    verify_step(model, drawn, ordinary)
                finally:
                    sys.settrace(tracer)
        optimizer.step()
        optimizer.zero_grad()
        ordinary(model, next(iter(drawn)))
        optimizer.step()
        return model.weight.tolist(), engine.accountant.history, torch.rand(1).item(), list(warnings.filters)

    expected, whole = train(None), Interrupter(10**6)
    assert train(whole) == expected
    lines = 10**6 - whole.left
    assert lines > 100
    for count in range(1, lines, 11):
        assert train(Interrupter(count)) == expected, count
