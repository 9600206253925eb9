"""Predicting a joined batch's rows from its records' shapes, once enough batches have been checked in full."""

import random

import pytest
import torch

from dpgrad.data.collate_check.check import CheckedCollate
from dpgrad.data.collate_check.trials import Trials
from tests.data.test_graph_batches import SIZES, graphs, join
from tests.data.test_joined_batches import COUNTS, end_to_end, longest_first, two_views, users

SIZE = 20


def trained(collate, records):
    """Return a check whose next batch is not a thorough one, and records for that batch."""
    checked = CheckedCollate(collate, "collate")
    shuffler = random.Random(0)
    for _ in range(4):
        checked(shuffler.sample(records, SIZE))
    return checked, shuffler.sample(records, SIZE)


def as_lists(ownership):
    return ownership.places, {
        path: (rows.owners.tolist(), bool(rows.targets)) for path, rows in ownership.parts.items()
    }


@pytest.fixture
def records_collated_alone(monkeypatch):
    alone = []
    columns = Trials.columns

    def counted(self, records, *args, **kwargs):
        alone.extend(records[:1] if len(records) == 1 else [])
        return columns(self, records, *args, **kwargs)

    monkeypatch.setattr(Trials, "columns", counted)
    return alone


@pytest.mark.parametrize(
    ("collate", "make_records", "is_predicted"),
    [
        (end_to_end, lambda: users(COUNTS * 4), True),
        (two_views, lambda: users(COUNTS * 4), True),
        (join, lambda: graphs(SIZES[2:5] * 8), True),
        (longest_first, lambda: users(COUNTS * 4), False),
    ],
)
def test_the_plan_finds_what_the_full_check_does(records_collated_alone, collate, make_records, is_predicted):
    checked, batch = trained(collate, make_records())
    records_collated_alone.clear()
    found = checked(list(batch))
    assert len(records_collated_alone) <= 3 if is_predicted else len(records_collated_alone) == SIZE
    assert not found.findings
    assert as_lists(found.ownership) == as_lists(CheckedCollate(collate, "collate")(batch).ownership)


def test_a_batch_that_leaves_the_plan_is_checked_in_full():
    def collate(records):
        return end_to_end([(x[x[:, 0] < 100], y[x[:, 0] < 100]) for x, y in records])

    checked, batch = trained(collate, users((2, 3, 4) * 8))
    batch[5] = (torch.tensor([[1.0] * 4, [200.0] * 4]).double(), torch.tensor([0, 1]))
    owners = checked(batch).ownership.parts[(0,)].owners
    assert (owners == 5).sum() == 1


def test_mixing_that_starts_late_is_found():
    def collate(records):
        x, y = end_to_end(records)
        return x / x.max().clamp(min=100), y

    checked, batch = trained(collate, users((2, 3, 4) * 8))
    batch[5] = (batch[5][0] + 200, batch[5][1])
    assert (0,) not in checked(batch).ownership.parts
