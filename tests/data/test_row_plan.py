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


def test_a_rare_record_that_the_function_moves_keeps_its_rows():
    def collate(records):
        return end_to_end(sorted(records, key=lambda record: record[0].max() < 50))

    for place in (1, 2, 3):  # Few records are moved, so those that are collated alone may all be in their places.
        checked, batch = trained(collate, users(COUNTS * 4))
        batch[place] = (torch.rand(7, 4).double() + 100, torch.zeros(7).long())
        ownership = checked(batch).ownership
        assert {ownership.places[owner] for owner in ownership.parts[(0,)].owners[:7]} == {place}


def test_two_records_that_leave_the_plan_in_opposite_ways_keep_their_rows():
    def collate(records):
        counts = [len(x) + int(x[0, 0] / 100) for x, _ in records]
        return torch.cat([x.repeat(2, 1)[:count] for (x, _), count in zip(records, counts, strict=True)])

    checked, batch = trained(collate, users((2, 3, 4) * 8))
    batch[0] = (torch.rand(2, 4).double() + 100, torch.zeros(2).long())
    batch[1] = (torch.rand(2, 4).double() - 150, torch.zeros(2).long())
    assert checked(batch).ownership.parts[()].owners[:4].tolist() == [0, 0, 0, 1]
