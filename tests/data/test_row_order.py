"""Rows stay with their privacy units when a collate function or a dataset moves them or leaves some out."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

from dpgrad import DpgradError
from dpgrad.data.bulk_fetch import in_bulk
from dpgrad.data.collate_check.check import CheckedCollate
from dpgrad.data.collate_check.replays import groups_of
from tests.oracle import charging
from tests.unit_runs import UnitRun


def by_value(rows):
    return default_collate(sorted(rows, key=lambda row: float(row[0][0])))


def by_label_after_stacking(rows):
    columns = default_collate(rows)
    order = columns[1].argsort(stable=True)
    return [column[order] for column in columns]


def rotated(rows):
    return default_collate([*rows[1:], rows[0]])


def shuffled(rows):
    return default_collate(random.sample(rows, len(rows)))


def without_some(rows):
    columns = default_collate(rows)
    return [column[columns[2] % 4 != 3] for column in columns]


class ReadsInOrder(list):
    """Sorts the indices of a batch, as a reader of HDF5 files must."""

    descending = False

    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices, reverse=self.descending)]


class ReadsBackwards(ReadsInOrder):
    descending = True


@pytest.mark.parametrize(
    ("dataset", "collate", "options"),
    [
        (list, lambda rows: default_collate(rows), {}),
        (list, by_value, {"max_physical_batch_size": 6, "pad_to_multiple_of": 3}),
        (list, by_label_after_stacking, {}),
        (list, rotated, {}),
        (list, shuffled, {}),
        (list, without_some, {}),
        (ReadsInOrder, default_collate, {}),
        (ReadsInOrder, by_value, {}),
        (ReadsBackwards, default_collate, {}),
    ],
)
def test_units_are_exact_wherever_their_rows_land(dataset, collate, options):
    def loader(data):
        return DataLoader(dataset(data), 2, collate_fn=collate)

    random.seed(0)
    with charging(16, 2 / 8) as engine:
        run = UnitRun(engine=engine, loader=loader, **options)
        for pieces in run.draws(epochs=4):
            run.assert_exact(pieces)


@pytest.mark.parametrize("order", [list, lambda rows: sorted(rows, key=lambda row: float(row[0][0]))])
def test_unit_is_the_mean_of_its_records_if_each_has_several_rows(order):
    def as_crops(rows):
        # A record's crops are copies of it, so the mean of their gradients is the record's own.
        return default_collate([row for row in order(rows) for _ in range(1 + int(row[1]))])

    with charging(8, 2 / 8) as engine:
        run = UnitRun(engine=engine, loader=lambda data: DataLoader(list(data), 2, collate_fn=as_crops))
        for pieces in run.draws(epochs=2):
            run.assert_exact(pieces)


@pytest.mark.parametrize("label", [lambda row: int(row[1]), lambda row: 0, lambda row: bool(row[2] == 0)])
def test_moved_records_that_cannot_be_compared_are_found_after_collation(label):
    def loader(data):
        # A function stands for an object that only the collate function can turn into a tensor, as an image is.
        rows = ReadsBackwards((lambda row=row: row, label(row)) for row in data)
        return DataLoader(rows, 4, collate_fn=lambda rows: default_collate([load() for load, _ in rows]))

    with charging(4, 4 / 8) as engine:
        run = UnitRun(batch_size=4, engine=engine, loader=loader)
        for pieces in run.draws(epochs=2):
            run.assert_exact(pieces)


@pytest.mark.parametrize("as_subset", [False, True])
def test_reader_that_sorts_its_indices_and_augments_is_followed(as_subset):
    class Augments(ReadsInOrder):
        def __getitems__(self, indices):
            return [(x + 0.1 * torch.rand(2), label) for x, label in super().__getitems__(indices)]

    dataset = Augments((torch.full((2,), float(index)), index % 2) for index in range(40))
    inner_indices = list(range(39, -1, -1) if as_subset else range(40))
    fetcher, _ = in_bulk(Subset(dataset, inner_indices) if as_subset else dataset, default_collate, finds_order=True)
    for size in (3, 12, 2, 12, 5, 12):
        indices = random.sample(range(40), size)
        batch = fetcher.__getitems__(indices)
        assert not batch.findings
        places = range(size) if batch.places is None else batch.places
        assert batch.value[0][:, 0].long().tolist() == [inner_indices[indices[place]] for place in places]


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def masked(rows):
    tokens = pad(rows)
    return tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -1)


def masked_one_by_one(rows):
    return pad([row + torch.rand(int(row.sum()) + 1)[0] for row in rows])


def with_rare_flags(rows):
    return pad(rows), torch.rand(len(rows)) < 0.1, torch.randint(2, (len(rows),))


def with_positions(rows):
    mask = pad([torch.ones_like(row) for row in rows])
    return pad(rows), mask.cumsum(1) + torch.arange(mask.shape[1])


def with_offsets(rows):
    return torch.cat(rows), torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)


TOKENS = [torch.tensor(row) for row in ([5, 5], [0, 5], [5, 5, 7], [5, 0], [3], [1, 2, 3, 4], [2, 2], [9], [4, 1], [6])]


@pytest.mark.parametrize("collate", [pad, masked, masked_one_by_one, with_rare_flags, with_positions, with_offsets])
def test_padding_and_chance_are_not_taken_for_moves(collate):
    checked = CheckedCollate(collate, "it", finds_order=True)
    for size in (2, 3, 10, 10, 5, 10, 9):
        assert checked(random.sample(TOKENS, size))[1:3] == ({}, None)


@pytest.mark.parametrize("reverse", [False, True])
def test_sequences_that_are_sorted_by_length_are_told_from_their_look_alikes(reverse):
    checked = CheckedCollate(lambda rows: pad(sorted(rows, key=len, reverse=reverse)), "it", finds_order=True)
    assert checked(TOKENS).places == sorted(range(10), key=lambda place: len(TOKENS[place]), reverse=reverse)


def test_first_move_is_found_in_a_batch_that_gets_only_a_spot_check():
    checked = CheckedCollate(lambda rows: pad(sorted(rows, key=len)), "it", finds_order=True)
    rows = [torch.tensor([number]) for number in range(1, 41)]
    assert all(checked(rows).places is None for _ in range(4))
    rows[-2] = torch.tensor([1, 2])
    assert checked(rows).places == [*range(38), 39, 38]


def test_first_move_is_found_in_a_joined_batch_whose_rows_are_predicted():
    def crops_by_label(rows):
        return torch.cat([crops for crops, _ in sorted(rows, key=lambda row: row[1])])

    checked = CheckedCollate(crops_by_label, "it", finds_order=True)
    rows = [(torch.randn(2, 3), 0) for _ in range(40)]
    assert all(checked(rows).places is None for _ in range(4))
    rows[-3], rows[-1] = (rows[-3][0], 1), (rows[-1][0], 1)
    assert checked(rows).places == [*range(37), 38, 37, 39]


def test_sorted_bags_are_told_apart_by_their_offsets_and_labels():
    def bags_by_label(rows):
        bags, labels = zip(*sorted(rows, key=lambda row: row[1]), strict=True)
        return *with_offsets(bags), torch.tensor(labels)

    bags = [([7, 2, 1], 1), ([7], 1), ([7], 0), ([2, 5], 1), ([7, 2], 0), ([1], 0)]
    rows = [(torch.tensor(tokens), label) for tokens, label in bags]
    batch = CheckedCollate(bags_by_label, "it", finds_order=True)(rows)
    assert not batch.findings
    assert batch.places == [2, 4, 5, 0, 1, 3]


def swap_that_replays_miss(size):
    """Return the places of a batch in which two records that the replays keep together have changed rows."""
    first, second, *_ = groups_of(size)[0]
    places = list(range(size))
    places[first], places[second] = second, first
    return places


def test_random_function_that_sorts_is_followed_from_its_first_move():
    def masked_by_length(rows):
        rows = sorted(rows, key=len)
        return masked(rows), torch.tensor([len(row) for row in rows])

    places = swap_that_replays_miss(12)
    rows = [torch.arange(10 + place) for place in places]
    assert CheckedCollate(masked_by_length, "it", finds_order=True)(rows).places == places


def test_random_function_that_has_shuffled_is_followed_in_every_batch():
    def shuffled_rows(rows):
        return torch.stack(rows)[torch.randperm(len(rows))]

    checked = CheckedCollate(shuffled_rows, "it", finds_order=True)
    rows = list(torch.arange(9.0))
    for seed in (0, 1, 2, 3, 428):
        torch.manual_seed(seed)
        batch = checked(rows)
        assert batch.places == batch.value.tolist()
    kept = groups_of(9)[0]
    assert {batch.places[row] for row in kept} == kept, "The last seed must give a shuffle that the replays miss."


def test_step_is_refused_if_moved_rows_cannot_be_found():
    def noisy_and_shuffled(rows):
        x, y, _ = shuffled(rows)
        return x + torch.randn_like(x), y

    run = UnitRun(batch_size=8, loader=lambda data: DataLoader(list(data), 8, collate_fn=noisy_and_shuffled))
    with pytest.raises(DpgradError, match="in the order that they are given"):
        run.step(*next(iter(run.loader)))
    assert run.engine.accountant.steps == 0
