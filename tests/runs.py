"""A small seeded training run, for tests of what a loop does with the loader's batches."""

import warnings
from collections import deque
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad


def as_lists(rows):
    return [x.tolist() for x, _ in rows], [int(y) for _, y in rows]


def ahead(depth):
    def prefetch(batches):
        fetched = deque()
        for batch in batches:
            fetched.append(batch)
            if len(fetched) > depth:
                yield fetched.popleft()
        yield from fetched

    return prefetch


class Run:
    def __init__(self, rows=200, batch_size=20, *, seed=0, engine=None, collate_fn=None, **options):
        torch.manual_seed(0)
        self.engine, self.rate = engine or dpgrad.PrivacyEngine("rdp"), batch_size / rows
        self.data = TensorDataset(torch.randn(rows, 4), torch.randint(3, (rows,)))
        model = nn.Linear(4, 3)
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(self.data, batch_size, collate_fn=collate_fn),
            noise_generator=None if seed is None else torch.Generator().manual_seed(seed),
            **{"noise_multiplier": 1.0, "max_grad_norm": 1.0} | options,
        )

    def backward(self, batch, model=None):
        x, y = batch
        if isinstance(x, list):
            x, y = torch.tensor(x).view(-1, 4), torch.tensor(y).long()
        F.cross_entropy((model or self.model)(x), y).backward()

    def train(self, batches, optimizer=None, model=None):
        optimizer = optimizer or self.optimizer
        for batch in batches:
            optimizer.zero_grad()
            self.backward(batch, model)
            optimizer.step()

    def epochs(self, count):
        for _ in range(count):
            yield from self.loader

    @property
    def charged(self):
        """The ledger's sampling rates, each with its number of steps."""
        return [(rate, steps) for _, rate, steps in self.engine.accountant.history]

    @contextmanager
    def reports(self, *phrases):
        """The block must give one warning and one line in the report for each of `phrases`, and no others."""
        before = len(self.engine.ledger.broken)
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
        warned = [str(each.message) for each in caught if each.category is dpgrad.PrivacyWarning]
        assert self.engine.ledger.broken[before:] == warned
        assert len(warned) == len(phrases), warned
        for phrase in phrases:
            assert any(phrase in text for text in warned), warned
