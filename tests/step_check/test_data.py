"""`verify_step` on datasets, collate functions and random augmentation."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from tests.step_check.loop_cases import MIXING, on_inputs, ordinary, standardised
from tests.step_check.subjects import Apply, loader, mlp, table
from tests.step_check.verdicts import assert_passes, failure


@pytest.mark.parametrize("change", [standardised, lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))]])
def test_mixing_in_the_collate_function_is_found(change):
    def collate(rows):
        x, y = default_collate(rows)
        return change(x), y

    assert failure(mlp(), loader(collate_fn=collate), ordinary)[0] > 1


def test_the_loaders_own_check_of_the_collate_function_is_not_made_for_every_run():
    calls_before_each_run = [0]

    def collate(rows):
        calls_before_each_run[-1] += 1
        return default_collate(rows)

    def step(model, batch):
        calls_before_each_run.append(0)
        ordinary(model, batch)

    assert_passes(mlp(), loader(8, collate_fn=collate), step)
    # It is made once, before the first run, to find out whether a record has several rows.
    assert max(calls_before_each_run[1:]) == 3  # Two are the loader's probes.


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
