"""What the loader yields with `pad_to_multiple_of`."""

import copy
import pickle
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from dpgrad.tracing.storage import tag_of
from tests.data.private_loaders import private

ROWS = 40
NUMBERS = TensorDataset(torch.arange(ROWS))
SEQUENCES = [torch.full((length,), float(length)) for length in (2, 3, 1)]


def private_numbers(batch_size=10, loader_options=None, **options):
    return private(nn.Linear(1, 1), DataLoader(NUMBERS, batch_size, **loader_options or {}), **options)


def pieces(loader):
    return [numbers.tolist() for (numbers,) in loader]


def only_batch(collate, rows=SEQUENCES, multiple=5):
    """Return the batch of all `rows`, filled up."""
    loader = DataLoader(rows, len(rows), collate_fn=collate)
    (batch,) = private(nn.Linear(1, 1), loader, pad_to_multiple_of=multiple)[2]
    return batch


@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("multiple", [1, 4, 64])
def test_each_draw_is_the_unpadded_one_and_then_copies_of_its_last_record(batch_size, multiple):
    draws = pieces(private_numbers(batch_size)[2])
    expected = [draw + draw[-1:] * (-len(draw) % multiple) for draw in draws]
    assert pieces(private_numbers(batch_size, pad_to_multiple_of=multiple)[2]) == expected
    assert ([] in expected) == (batch_size == 1)


@pytest.mark.parametrize("limit", [4, 7, 8])
@pytest.mark.parametrize("with_manager", [False, True])
def test_pieces_stay_within_the_limit_and_only_a_draws_last_is_padded(limit, with_manager):
    given = {} if with_manager else {"max_physical_batch_size": limit}
    _, optimizer, loader = private_numbers(pad_to_multiple_of=4, **given)
    if with_manager:
        manager = dpgrad.BatchMemoryManager(data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer)
        with manager as loader:
            found = pieces(loader)
    else:
        found = pieces(loader)
    assert {len(piece) for piece in found} <= ({4, 8} if limit == 8 else {4})
    whole_draws = pieces(private_numbers(pad_to_multiple_of=4)[2])
    assert np.concatenate(found).tolist() == np.concatenate(whole_draws).tolist()


def test_workers_and_copies_of_the_loader_pad_alike():
    expected = pieces(private_numbers(pad_to_multiple_of=4)[2])
    assert pieces(private_numbers(loader_options={"num_workers": 1}, pad_to_multiple_of=4)[2]) == expected
    loader = private_numbers(pad_to_multiple_of=4)[2]
    assert pieces(copy.deepcopy(loader)) == pieces(pickle.loads(pickle.dumps(loader))) == expected


def test_a_later_round_pads_only_if_it_asks_to():
    padded = private_numbers(pad_to_multiple_of=64)[2]
    assert pieces(private(nn.Linear(1, 1), padded)[2]) == pieces(private_numbers()[2])


def test_fixed_batches_are_filled_up():
    with pytest.warns(dpgrad.PrivacyWarning, match="poisson_sampling=False"):
        loader = private_numbers(16, poisson_sampling=False, pad_to_multiple_of=16)[2]
    assert pieces(loader)[-1] == [*range(32, 40), *[39] * 8]


@pytest.mark.parametrize("value", [0, -8, 2.0, True, "8", [8]])
def test_bad_multiple_is_refused_and_changes_nothing(value):
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="pad_to_multiple_of must be a whole number"):
        private(model, DataLoader(NUMBERS, 10), pad_to_multiple_of=value)
    model(torch.ones(2, 1)).sum().backward()
    assert model.bias.grad == 2


def test_multiple_above_the_largest_piece_is_refused():
    message = "pad_to_multiple_of=8 .* max_physical_batch_size=7"
    with pytest.raises(ValueError, match=message):
        private_numbers(pad_to_multiple_of=8, max_physical_batch_size=7)
    _, optimizer, loader = private_numbers(pad_to_multiple_of=8)
    with pytest.raises(ValueError, match=message):
        dpgrad.BatchMemoryManager(data_loader=loader, max_physical_batch_size=7, optimizer=optimizer)


def test_time_first_tensor_is_filled_along_its_records_and_gets_no_longer():
    batch = only_batch(pad_sequence)
    assert batch.tolist() == pad_sequence(SEQUENCES + SEQUENCES[-1:] * 2).tolist()


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_sequence_is_filled(is_sorted):
    def ordered(rows):
        return sorted(rows, key=len, reverse=True) if is_sorted else rows

    batch = only_batch(lambda rows: pack_sequence(ordered(rows), enforce_sorted=is_sorted))
    assert [len(row) for row in unpack_sequence(batch)] == [len(row) for row in ordered(SEQUENCES)] + [1, 1]
    assert (batch.sorted_indices is None) == is_sorted


def test_every_kind_of_part_is_filled_and_a_count_follows():
    def collate(rows):
        lengths = [len(row) for row in rows]
        names = [str(length) for length in lengths]
        lists = {"list": lengths, "tuple": tuple(names), "deque": deque(names), "array": np.array(lengths)}
        objects = {"objects": np.array(names, dtype=object), "task": "copy", "none": None}
        return lists | objects | {"meta": {"size": len(rows), "tensor": torch.tensor(len(rows))}}

    batch = only_batch(collate)
    names = list("23111")
    assert batch["list"] == batch["array"].tolist() == [2, 3, 1, 1, 1]
    assert (batch["tuple"], batch["deque"], batch["objects"].tolist()) == (tuple(names), deque(names), names)
    assert (batch["task"], batch["none"], batch["meta"]) == ("copy", None, {"size": 5, "tensor": 5})


def test_large_tensors_in_a_list_of_records_are_all_tagged():
    batch = only_batch(list, [{"image": torch.zeros(300_000)} for _ in range(3)], multiple=16)
    assert [tag_of(row["image"]).batch.positions[0] for row in batch] == list(range(16))


def test_tensor_keeps_its_class_and_its_memory_format():
    class Image(torch.Tensor):
        pass

    def collate(rows):
        return torch.stack(rows).contiguous(memory_format=torch.channels_last).as_subclass(Image)

    batch = only_batch(collate, [torch.randn(4, 6, 6) for _ in range(3)])
    assert isinstance(batch, Image)
    assert len(batch) == 5
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("collate", "reason"),
    [
        (lambda rows: {"ids": torch.cat(rows)}, r"batch\['ids'\] joins the records end to end"),
        (lambda rows: [pad_sequence(rows, batch_first=True).to_sparse()], r"batch\[0\] is a sparse"),
        (lambda rows: {len(row): row[0] for row in rows}, "batch has a key for each record"),
        (lambda rows: "nothing", "nothing in the batch has a row"),
    ],
)
@pytest.mark.parametrize("multiple", [3, 5])
def test_batch_without_a_last_row_is_refused_even_if_it_needs_no_padding(collate, reason, multiple):
    with pytest.raises(dpgrad.DpgradError, match=f"{reason}.*PadCollate"):
        only_batch(collate, multiple=multiple)
