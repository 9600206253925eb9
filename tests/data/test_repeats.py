"""Rows that are in a dataset more than once."""

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, random_split

import dpgrad

X, Y, ZEROS = torch.arange(80.0).view(20, 4), torch.arange(20), torch.zeros(10)
DATA, ROWS = TensorDataset(X, Y), list(X)

REPEATING = {
    "twice": (DATA + DATA, None),
    "oversampled": (ConcatDataset([DATA, Subset(DATA, [3])]), None),
    "by a negative index": (Subset(ROWS, [0, 19]) + Subset(ROWS, [-1]), None),
    "within one part": (ConcatDataset([Subset(DATA, [0, 0])]), None),
    "nested": (Subset(ConcatDataset([Subset(DATA, [5]) + Subset(DATA, [6]), DATA]), [8, 3, 1]), None),
    "through a sampler": (DATA + DATA, [25, 1, 5]),
    "stacked": (StackDataset(x=ConcatDataset([X, X])), None),
    "paired": (StackDataset(ROWS, Subset(ROWS, range(19, -1, -1))), None),
    "same memory": (DATA + TensorDataset(X, Y.clone()), None),
    "overlapping slices": (TensorDataset(X[:11]) + TensorDataset(X[10:]), None),
    "strided slice": (TensorDataset(X[::2]) + TensorDataset(X[::3]), None),
    "augmented copy with the same labels": (DATA + TensorDataset(X.flip(1), Y), None),
    "arrays": (ConcatDataset([X.numpy()[::-1], X.numpy()[:2]]), None),
}
DISTINCT = {
    "split": (ConcatDataset(random_split(DATA, [5, 15])), None),
    "slices": (TensorDataset(X[:10], Y[:10]) + TensorDataset(X[10:], Y[10:]), None),
    "interleaved slices": (TensorDataset(X[::2]) + TensorDataset(X[1::2]), None),
    "one copy through a sampler": (DATA + DATA, [0, 1, 22, 23]),
    "one copy through a subset": (Subset(DATA + DATA, range(10, 30)), None),
    "two views of a record": (StackDataset(DATA, DATA), None),
    "shared constant label": (TensorDataset(X[:10], ZEROS) + TensorDataset(X[10:], ZEROS), None),
    "series and its shift": (TensorDataset(Y[:9], Y[1:10]) + TensorDataset(Y[9:19], Y[10:]), None),
    "an empty part": (DATA + Subset(DATA, []), None),
}


def make_private(dataset, sampler):
    engine, model = dpgrad.PrivacyEngine(), nn.Linear(4, 1)
    engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(dataset, 2, sampler=sampler),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    return engine


@pytest.mark.parametrize(("dataset", "sampler"), REPEATING.values(), ids=REPEATING)
def test_repeated_rows_are_reported(dataset, sampler):
    with pytest.warns(dpgrad.PrivacyWarning, match="more than once"):
        engine = make_private(dataset, sampler)
    assert "more than once" in engine.report(1e-5).broken_assumptions[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dataset", "sampler"), DISTINCT.values(), ids=DISTINCT)
def test_distinct_rows_are_unremarked(dataset, sampler):
    assert not make_private(dataset, sampler).ledger.broken


def test_loader_without_an_engine_warns_of_repeats():
    with pytest.warns(dpgrad.PrivacyWarning, match="more than once"):
        dpgrad.DPDataLoader(DATA + DATA, sample_rate=0.1)
