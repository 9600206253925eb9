"""A draw (one logical batch) that arrives in pieces (micro-batches)."""

import pytest
import torch

import dpgrad
from dpgrad import DpgradError, PrivacyEngine, PrivacyWarning
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize, record_norms
from tests.steps import applied, step
from tests.toy_models import classify, mlp, table


@pytest.mark.filterwarnings("ignore:A draw was left before its last piece")
@pytest.mark.parametrize(("limit", "sizes"), [(1, [1] * 12), (5, [4, 4, 4]), (11, [6, 6]), (12, [12]), (100, [12])])
def test_split_batch_equals_the_whole_one(limit, sizes):
    engine, model, batch = PrivacyEngine(), mlp(), table()
    grads = one_record_grads(model, classify, batch)
    bound = float(record_norms(grads).median())
    model, optimizer, loader = privatize(model, batch, bound, engine=engine)
    with dpgrad.BatchMemoryManager(data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer) as pieces:
        step(model, optimizer, next(iter(pieces)))  # Left half-way.
        seen = [(len(given[0]), step(model, optimizer, given), optimizer.released)[::2] for given in pieces]
    assert [size for size, _ in seen] == sizes
    assert [released for _, released in seen] == [False] * (len(seen) - 1) + [True]
    assert engine.accountant.steps == 1 + (limit >= 12)
    assert_same(applied(model), clipped_mean(grads, bound))
    assert [len(x) for x, _ in loader] == [12]


@pytest.mark.parametrize("order", [[0, 2], [0, 1, 1], [1]])
def test_skipped_or_repeated_piece_is_refused(order):
    model, optimizer, loader = privatize(mlp(), table(), max_physical_batch_size=4)
    pieces = list(loader)
    with pytest.raises(DpgradError, match="skipped or repeated"):
        for index in order:
            step(model, optimizer, pieces[index])


def test_learning_rate_that_counts_pieces_is_reported():
    model = mlp()
    model, optimizer, loader = privatize(
        model, table(), max_physical_batch_size=4, optimizer=torch.optim.SGD(model.parameters(), 0.1)
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with pytest.warns(PrivacyWarning, match="optimizer.released"):
        for given in loader:
            step(model, optimizer, given)
            scheduler.step()
