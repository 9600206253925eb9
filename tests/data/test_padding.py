import math
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dpgrad import DpgradError, PadCollate, pad_batch

Row = namedtuple("Row", "signal label")


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(5, 11), (5, 11)]),
        ({"axes": [1], "align": [3]}, [(4, 12), (5, 12)]),
        ({"axes": [1], "align": [3], "shape": [1]}, [(4, 6), (5, 12)]),
        ({"axes": -1, "shape": 8}, [(4, 8), (5, 11)]),
        ({"shape": [None, 16]}, [(5, 16), (5, 16)]),
        ({"axes": [1, 0], "shape": [-1, 7]}, [(7, 11), (7, 11)]),
        ({"align": 4}, [(8, 12), (8, 12)]),
        ({"align": [None, 4]}, [(5, 12), (5, 12)]),
        ({"axes": []}, [(4, 5), (5, 11)]),
    ],
)
def test_padded_shapes(options, expected):
    assert [x.shape for x in pad_batch(ones((4, 5), (5, 11)), **options)] == expected


@given(data=st.data(), rank=st.integers(1, 4), minimum=st.integers(-1, 6), align=st.integers(1, 4))
def test_padding_matches_numpy_and_is_the_smallest_allowed(data, rank, minimum, align):
    shapes = data.draw(st.lists(st.tuples(*[st.integers(0, 5)] * rank), min_size=1, max_size=4))
    axes = data.draw(st.lists(st.integers(0, rank - 1), unique=True))
    samples = [torch.randn(shape) for shape in shapes]
    for sample, padded in zip(samples, pad_batch(samples, axes, minimum, align, fill_value=-3), strict=True):
        widths = [(0, 0)] * rank
        for axis in axes:
            least = max(shape[axis] for shape in shapes) if minimum == -1 else max(minimum, sample.shape[axis])
            widths[axis] = (0, math.ceil(least / align) * align - sample.shape[axis])
        np.testing.assert_array_equal(padded.numpy(), np.pad(sample.numpy(), widths, constant_values=-3), strict=True)


def test_padding_copies_and_is_differentiable():
    short, long = torch.ones(2, requires_grad=True), torch.ones(3)
    padded = pad_batch([short, long])
    padded[1].zero_()
    (padded[0] * torch.tensor([1.0, 2, 3])).sum().backward()
    assert long.tolist() == [1, 1, 1]
    assert short.grad.tolist() == [1, 2]


def test_awkward_numpy_arrays_are_accepted():
    frozen = np.frombuffer(bytes([1, 0]), dtype="<i2")
    padded = pad_batch([np.arange(3, dtype=">i2"), np.arange(2, dtype="i2")[::-1], frozen])
    assert torch.stack(padded).tolist() == [[0, 1, 2], [1, 0, 0], [1, 0, 0]]


def test_no_rows():
    assert pad_batch([]) == []
    assert len(PadCollate()([])) == 0
    assert [len(part) for part in PadCollate(return_lengths=True)([])] == [0, 0]


def test_collate_keeps_the_structure_of_nested_rows():
    rows = [
        {"pair": Row(torch.ones(n), n), "more": [np.ones((n, 2)), (0.5, True)], "id": f"r{n}", "note": None}
        for n in (1, 2)
    ]
    batch = PadCollate()(rows)
    assert isinstance(batch["pair"], Row)
    assert batch["pair"].signal.tolist() == [[1, 0], [1, 1]]
    assert batch["pair"].label.tolist() == [1, 2]
    image, (weight, flag) = batch["more"]
    assert (image.shape, image.dtype) == ((2, 2, 2), torch.float64)
    assert (weight.dtype, flag.dtype) == (torch.float64, torch.bool)
    assert (batch["id"], batch["note"]) == (["r1", "r2"], [None, None])


def test_token_lists_are_padded_with_a_value_for_each_field():
    rows = [{"ids": ids, "labels": ids, "words": ["a"] * len(ids)} for ids in ([], [5, 6])]
    batch = PadCollate(shape=3, fill_value={"labels": -100})(rows)
    assert batch["ids"].dtype == torch.int64
    assert batch["ids"].tolist() == [[0, 0, 0], [5, 6, 0]]
    assert batch["labels"].tolist() == [[-100] * 3, [5, 6, -100]]
    assert batch["words"] == [[], ["a", "a"]]


def test_fields_without_the_axes_or_not_listed_are_only_stacked():
    rows = [(torch.ones(2, n), torch.ones(3), np.float32(n)) for n in (1, 4)]
    for collate in (PadCollate(axes=1, shape=6), PadCollate(axes=-1, shape=6, fields=[0])):
        assert [field.shape for field in collate(rows)] == [(2, 2, 6), (2, 3), (2,)]


def test_lengths_are_the_sizes_before_padding():
    (_, lengths), labels = PadCollate(axes=-1, return_lengths=True)([(x, 7) for x in ones((2, 5), (2, 3))])
    assert (lengths.tolist(), labels.tolist()) == ([5, 3], [7, 7])
    assert PadCollate(return_lengths=True)(ones((1, 5), (2, 3)))[1].tolist() == [[1, 5], [2, 3]]


def test_a_fixed_shape_makes_a_record_independent_of_its_batch():
    record, collate = torch.randn(2, 3), PadCollate(axes=1, shape=9)
    assert torch.equal(collate([record])[0], collate([record, torch.randn(2, 9)])[0])


def test_collate_survives_pickling_and_runs_in_a_worker():
    collate = pickle.loads(pickle.dumps(PadCollate(align=2, fill_value={0: -1}, fields=[0])))
    ((signals, labels),) = DataLoader([(torch.ones(n), n) for n in (1, 3)], 2, collate_fn=collate, num_workers=1)
    assert signals.tolist() == [[1, -1, -1, -1], [1, 1, 1, -1]]
    assert labels.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad_batch(ones((2,), (2, 2))), "number of axes"),
        (lambda: pad_batch(ones((2,)), axes=[1]), "does not fit samples with 1 axes"),
        (lambda: pad_batch(ones((2,)), shape=[3, 3]), "does not fit"),
        (lambda: pad_batch(ones((2, 2)), axes=[1, -1]), "same axis twice"),
        (lambda: pad_batch(ones((2, 2)), axes=[1], shape=[3, 3]), "differ in length"),
        (lambda: pad_batch(ones((2,)), shape=-2), "negative size"),
        (lambda: pad_batch(ones((2,)), align=0), "must be positive"),
        (lambda: pad_batch(ones((2,)), shape=2.5), "list of integers"),
        (lambda: pad_batch(ones((2,)), axes=[None]), "list of integers"),
        (lambda: pad_batch(["text"]), "sample 0"),
        (lambda: pad_batch([[1]], fill_value=0.5), "not a torch.int64"),
        (lambda: pad_batch([[1]], fill_value=math.nan), "not a torch.int64"),
        (lambda: pad_batch([np.ones(1, "u1")], fill_value=-100), "not a torch.uint8"),
        (lambda: pad_batch(ones((2,)), fill_value="zero"), "fill_value"),
        (lambda: PadCollate(shape=4)(ones((2,), (5,))), r"\[4\] and \[5\].*raise `shape`"),
        (lambda: PadCollate(axes=1)(ones((4, 5), (5, 11))), "every ragged axis"),
        (lambda: PadCollate(axes=2)(ones((4, 5))), "fits no array in the row"),
        (lambda: PadCollate(fields=["y"])([{"y": 1}]), r"fits no array in row\['y'\]"),
        (lambda: PadCollate(fields=[0])([ones(1, 1), ones(1, 2)]), r"stack row\[1\]"),
        (lambda: PadCollate(fill_value={"lables": 1})([{"labels": [1]}]), "'lables'"),
        (lambda: PadCollate()([{"a": 1}, {"b": 1}]), "differ in the fields"),
        (lambda: PadCollate()([{"a": 1}, {"a": None}]), r"tensor of row\['a'\]"),
        (lambda: PadCollate()([[[1], [1, 2]]]), "regular lists"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(DpgradError, match=message):
        call()
