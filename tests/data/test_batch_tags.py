import pickle
from collections import UserDict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from dpgrad import DpgradError, PrivacyWarning
from dpgrad._base.containers import find_tensors
from dpgrad.data.collation import PROBE_SIZES, BatchLayout
from tests.data.private_loaders import private
from tests.oracle import assert_same, clipped_mean, squared_error
from tests.toy_models import Lambda

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Slotted:
    __slots__ = ("__x", "x")

    def __init__(self, x):
        self.x = x


class Plain:
    def __init__(self, x):
        self.x = x


def objects(items):
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item
    return array


def inputs(rows):
    return [x for x, _ in rows]


# How the records are collated, and how the loop gets their inputs back.
CONTAINERS = {
    "zip": (lambda rows: tuple(zip(*rows, strict=True)), lambda batch: batch[0]),
    "identity": (lambda rows: rows, inputs),
    "dicts": (lambda rows: [{"x": x} for x in inputs(rows)], lambda batch: [row["x"] for row in batch]),
    "namedtuples": (lambda rows: [Pair(*row) for row in rows], lambda batch: [row.x for row in batch]),
    "dataclasses": (lambda rows: [Frozen(x) for x in inputs(rows)], lambda batch: [row.x for row in batch]),
    "slots": (lambda rows: Slotted(inputs(rows)), lambda batch: batch.x),
    "nested objects": (lambda rows: Plain(Plain([Slotted(x) for x in inputs(rows)])), lambda b: [r.x for r in b.x.x]),
    "deque": (lambda rows: deque(inputs(rows)), list),
    "keyed by place": (lambda rows: dict(enumerate(inputs(rows))), lambda batch: list(batch.values())),
    "keyed by record": (lambda rows: {f"id {y}": x for x, y in rows}, lambda batch: list(batch.values())),
    "user dict": (lambda rows: UserDict(x=inputs(rows)), lambda batch: batch["x"]),
    "object array": (lambda rows: objects(inputs(rows)), list),
}


def records(count=5):
    return [(torch.randn(4).double(), torch.tensor(index)) for index in range(count)]


def assert_exact(model, rows, collate, loss):
    named = dict(model.named_parameters())
    each = [torch.autograd.grad(loss(model, collate([row])), list(named.values())) for row in rows]
    grads = {name: torch.stack([own[place] for own in each]) for place, name in enumerate(named)}
    model, optimizer, loader = private(model, DataLoader(rows, len(rows), collate_fn=collate))
    loss(model, next(iter(loader))).backward()
    optimizer.step()
    assert_same({name: p.grad for name, p in named.items()}, clipped_mean(grads, 1.0))


@pytest.mark.parametrize("size", [1, 4, 5])
@pytest.mark.parametrize("name", CONTAINERS)
def test_records_that_the_loop_stacks_are_exact(name, size):
    (collate, unpack), rows = CONTAINERS[name], records(size)
    assert_exact(nn.Linear(4, 3).double(), rows, collate, lambda m, batch: squared_error(m, torch.stack(unpack(batch))))
    assert not any(vars(tensor.untyped_storage()) for tensor in find_tensors(rows))


@pytest.mark.parametrize("name", CONTAINERS)
def test_records_that_the_loop_stacks_and_standardises_are_refused(name):
    collate, unpack = CONTAINERS[name]
    model, _, loader = private(nn.Linear(4, 3).double(), DataLoader(records(), 5, collate_fn=collate))
    x = torch.stack(unpack(next(iter(loader))))
    with pytest.raises(DpgradError, match="cannot be split by record"):
        squared_error(model, (x - x.mean(0)) / x.std(0)).backward()


@pytest.mark.parametrize("name", CONTAINERS)
def test_empty_draw_holds_no_record(name):
    (collate, unpack), rows = CONTAINERS[name], records(1)
    value, batch, _ = BatchLayout.between(collate(rows * 2), collate(rows * 3)).tagged(collate(rows * 2), 0)
    assert (len(unpack(value)), batch.size, batch.left) == (0, 0, None)


@pytest.mark.parametrize("lengths", [(2, 4, 1, 3), (3, 1, 3), (2, 6, 1, 5, 5), (3,)])
@pytest.mark.parametrize("ordered", [False, True])
def test_packed_sequence_is_exact(ordered, lengths):
    model = Lambda(lambda m, packed: m.rnn(packed)[1][-1], rnn=nn.GRU(3, 2)).double()
    rows = [(torch.randn(length, 3).double(), torch.randn(2).double()) for length in lengths]

    def collate(rows):
        rows = sorted(rows, key=lambda row: -len(row[0])) if ordered else rows
        return pack_sequence(inputs(rows), enforce_sorted=ordered), torch.stack([y for _, y in rows])

    assert_exact(model, rows, collate, lambda m, batch: F.mse_loss(m(batch[0]), batch[1]))


@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("end", [False, True])
def test_bags_are_exact_whatever_the_first_record_holds(first, end):
    def collate(rows):
        offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
        return torch.cat(rows), offsets if end else offsets[:-1]

    rows = [torch.randint(9, (length,)) for length in (first, 4, 1, 3)]
    model = nn.EmbeddingBag(9, 3, include_last_offset=end).double()
    assert_exact(model, rows, collate, lambda m, batch: squared_error(m, *batch))


@pytest.mark.parametrize(
    ("extra", "left", "has_text"),
    [
        (lambda rows: (None, "train", 3, torch.eye(2)), None, False),
        (lambda rows: ["a"] * len(rows), None, True),
        (lambda rows: [{"words": ["a", "b"], "x": x} for x in inputs(rows)], None, True),
        (lambda rows: [int(y) for _, y in rows], "numbers", False),
        (lambda rows: [(x, int(y)) for x, y in rows], "numbers", False),
        (lambda rows: np.stack(inputs(rows)), "arrays", False),
        (lambda rows: Plain([int(y) for _, y in rows]), "objects", False),
        (lambda rows: iter(rows), "objects", False),
        (lambda rows: torch.zeros(1100 * len(rows), 1100 * len(rows), layout=torch.sparse_coo), "sparse", False),
        (lambda rows: torch.nested.nested_tensor(inputs(rows), layout=torch.jagged), "nested", False),
    ],
)
def test_values_that_cannot_be_tagged_are_noted(extra, left, has_text):
    rows = records()

    def collate(rows):
        return torch.stack(inputs(rows)), extra(rows)

    layout = BatchLayout.between(*(collate(rows[:1] * size) for size in PROBE_SIZES))
    _, batch, opaque = layout.tagged(collate(rows), len(rows))
    assert opaque
    assert batch.has_text == has_text
    assert batch.left is None if left is None else left in batch.left
    assert layout.tagged(collate(rows[:1] * 2), 0)[1].size == 0


def test_records_of_different_shapes_can_be_padded_or_joined_in_the_loop():
    def padded(model, rows):
        return squared_error(model, pad_sequence(rows, batch_first=True))

    def joined(model, rows):
        offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)[:-1]
        return squared_error(model, torch.cat(rows), offsets)

    rows = [torch.randint(1, 9, (length,)) for length in (2, 4, 1, 3)]
    assert_exact(nn.EmbeddingBag(9, 3, padding_idx=0).double(), rows, list, padded)
    with pytest.warns(PrivacyWarning, match="differs from record to record"):  # The offsets are made in Python.
        assert_exact(nn.EmbeddingBag(9, 3).double(), rows, list, joined)


@pytest.mark.parametrize("kind", [list, tuple])
def test_empty_list_of_tensors_can_be_stacked_and_is_otherwise_like_any_other(kind):
    rows = [torch.ones(3, 4)]
    empty = BatchLayout.between(kind(rows * 2), kind(rows * 3)).tagged(kind(rows * 2), 0)[0]
    assert isinstance(empty, kind) and not empty
    assert empty == kind() == pickle.loads(pickle.dumps(empty))
    assert type(empty)(x.cuda() for x in empty) == []
    assert [torch.stack(empty).shape, torch.stack(empty, dim=1).shape] == [(0, 3, 4), (3, 0, 4)]
    assert torch.cat(empty).shape == (0, 4)


@pytest.mark.parametrize("lengths", [(3, 3, 3), (2, 4, 1, 3), (2, 0, 3), (1, 2)])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"padding_side": "left"}])
def test_model_may_pad_a_list_of_records_itself(lengths, options):
    def forward(m, rows):
        return m.table(pad_sequence(rows, **options)).sum(options.get("batch_first", 0) * 1)

    model = Lambda(forward, table=nn.Embedding(9, 3, padding_idx=0)).double()
    assert_exact(model, [torch.randint(1, 9, (length,)) for length in lengths], list, squared_error)
