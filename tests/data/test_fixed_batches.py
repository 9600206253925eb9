"""Fixed batches: checkpoints within an epoch, and what they keep alive."""

import gc
import io
import weakref
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import dpgrad
from tests.data.private_loaders import private

pytestmark = pytest.mark.filterwarnings("ignore:poisson_sampling=False")

ORDERS = {
    "in order": lambda rows: {},
    "shuffled": lambda rows: {"shuffle": True},
    "own generator": lambda rows: {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
    "subset": lambda rows: {"sampler": SubsetRandomSampler(range(rows - 1))},
    "list": lambda rows: {"sampler": list(range(rows))[::-1]},
}


def plain_loader(rows, order):
    return DataLoader(TensorDataset(torch.arange(float(rows))[:, None]), 4, **order(rows))


class Run:
    def __init__(self, rows, order, seed, **options):
        torch.manual_seed(seed)
        self.engine, model = dpgrad.PrivacyEngine(), nn.Linear(1, 1)
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=plain_loader(rows, order),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            **options,
        )

    def train(self, batches):
        for (x,) in batches:
            self.model(x).mean().backward()
            self.optimizer.step()

    def saved(self):
        file = io.BytesIO()
        self.engine.save_checkpoint(path=file, module=self.model, optimizer=self.optimizer)
        return io.BytesIO(file.getvalue())

    def load(self, path):
        self.engine.load_checkpoint(path=path, module=self.model, optimizer=self.optimizer)
        return self


def rows_of(batches):
    return [x.flatten().tolist() for (x,) in batches]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_resumed_run_finishes_the_same_epoch(order):
    run = Run(22, order, seed=1)
    run.train(islice(batches := iter(run.loader), 2))
    resumed = Run(22, order, seed=2).load(run.saved())
    resumed.train(islice(resumed.loader, 1))
    assert rows_of(Run(22, order, seed=3).load(resumed.saved()).loader) == rows_of(batches)[1:]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_checkpoint_does_not_grow_with_the_dataset_or_hold_the_global_generator(order):
    sizes = []
    for rows in (20, 20_000):
        run = Run(rows, order, seed=1)
        state = torch.get_rng_state().numpy().tobytes()
        run.train(islice(run.loader, 1))
        saved = run.saved().getvalue()
        assert state not in saved and state.hex().encode() not in saved
        sizes.append(len(saved))
    assert sizes[1] < sizes[0] + 200


@pytest.mark.parametrize("order", [ORDERS["shuffled"], ORDERS["own generator"]])
def test_order_is_that_of_the_loaders_own_sampler(order):
    run = Run(22, order, seed=1)
    torch.manual_seed(1)
    found = [rows_of(run.loader) for _ in range(2)]
    torch.manual_seed(1)
    sampler = plain_loader(22, order).batch_sampler
    assert found == [list(sampler) for _ in range(2)]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_seeded_run_keeps_the_order_of_any_sampler_across_a_checkpoint(order):
    run, resumed = (Run(22, order, seed, noise_generator=torch.Generator()) for seed in (1, 2))
    torch.manual_seed(1)
    expected = list(plain_loader(22, order).batch_sampler)
    torch.manual_seed(1)
    run.train(islice(batches := iter(run.loader), 2))
    assert rows_of(batches) == expected[2:]
    assert rows_of(resumed.load(run.saved()).loader) == expected[2:]


def test_checkpoint_that_lists_every_index_still_finishes_its_epoch():
    path = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1-fixed-batches.pt"
    epoch = torch.load(path, weights_only=True)["private"]["position"]["batches"]
    run = Run(22, ORDERS["shuffled"], seed=5).load(path)
    run.train(islice(batches := iter(run.loader), 1))
    assert rows_of(Run(22, ORDERS["shuffled"], seed=6).load(run.saved()).loader) == rows_of(batches) == epoch[3:]


@pytest.mark.parametrize("poisson_sampling", [False, True])
def test_dataset_is_freed_with_its_loader_and_optimizer(poisson_sampling):
    engine = dpgrad.PrivacyEngine()
    loader = plain_loader(12, ORDERS["shuffled"])
    dataset = weakref.ref(loader.dataset)
    model, optimizer, loader = private(nn.Linear(1, 1), loader, engine, poisson_sampling=poisson_sampling)
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    del loader, optimizer
    gc.collect()
    assert dataset() is None
    assert engine.accountant.steps == 3
