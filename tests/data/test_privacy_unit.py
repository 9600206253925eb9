"""The ids that a `PrivacyUnit` takes, and the rows that its loader draws."""

import uuid
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from dpgrad import DpgradError, PrivacyEngine, PrivacyUnit
from dpgrad.data.unit_ids import numbered
from dpgrad.data.unit_pieces import count_pieces, pieces_of_units
from dpgrad.mechanisms.randomness import create_randomness
from dpgrad.mechanisms.unit_sampling import DatasetUnits
from tests.unit_runs import IDS, UnitRun

NUMBERS = [70, 5, 70, 9, 5]
WORDS = ["b", "a", "b", "c", "a"]
NAN = float("nan")


def pandas():
    return pytest.importorskip("pandas")


def arrow():
    return pytest.importorskip("pyarrow")


COLUMNS = {
    "list": lambda: NUMBERS,
    "tuple of strings": lambda: tuple(WORDS),
    "generator": lambda: (word.encode() for word in WORDS),
    "integers and floats": lambda: [70, 5.0, np.float32(70), 9, np.int8(5)],
    "huge integers": lambda: [2**70 + number for number in NUMBERS],
    "UUIDs": lambda: [uuid.UUID(int=number) for number in NUMBERS],
    "array": lambda: np.array(WORDS),
    "column array": lambda: np.array(NUMBERS)[:, None],
    "tensor": lambda: torch.tensor(NUMBERS),
    "list of tensors": lambda: list(torch.tensor(NUMBERS)),
    "shuffled series": lambda: pandas().Series(WORDS, index=[4, 2, 0, 1, 3]),
    "categorical": lambda: pandas().Series(pandas().Categorical(WORDS, categories=list("zcba"))),
    "nullable": lambda: pandas().array(NUMBERS, dtype="Int64"),
    "frame of one column": lambda: pandas().DataFrame({"id": WORDS}),
    "Arrow": lambda: arrow().chunked_array([WORDS[:2], WORDS[2:]]),
    "Arrow scalars": lambda: list(arrow().array(NUMBERS)),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_ids_are_read_by_position_from_any_column(kind):
    assert numbered(COLUMNS[kind]()).tolist() == [0, 1, 0, 2, 1]


@pytest.mark.parametrize(
    "column",
    [
        lambda: [1, None, 2],
        lambda: ["a", NAN, "b"],
        lambda: ["a", " ", ""],
        lambda: np.array([1, NAN, 2]),
        lambda: np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        lambda: torch.tensor([1, NAN, 2]),
        lambda: pandas().Series([1, None, 2], dtype="Int64"),
        lambda: pandas().Series(["a", pandas().NA, "b"], dtype="string"),
        lambda: pandas().Series(["a", None, "b"], dtype="category"),
        lambda: arrow().array(["a", None, "b"]),
    ],
)
def test_missing_id_is_refused_by_its_row(column):
    with pytest.raises(ValueError, match="id of row 1 is missing"):
        PrivacyUnit(column())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [7, "7"]}, "row 0 has a number, and row 1 has a string"),
        ({"ids": [("a", 1)]}, "join them into one string"),
        ({"ids": torch.tensor([True, False])}, "of type bool"),
        ({"ids": np.zeros((3, 2))}, r"shape \(3, 2\)"),
        ({"ids": {"a": [0, 1]}}, "not dict"),
        ({"ids": None}, "not NoneType"),
        ({"max_rows": 0}, "max_rows"),
        ({"max_rows": 1.5}, "max_rows"),
        ({"name": ""}, "name must be"),
        ({"name": "two\nlines"}, "name must be"),
        ({"name": "record"}, "another name"),
    ],
)
def test_bad_argument_is_refused(arguments, message):
    with pytest.raises(DpgradError, match=message):
        PrivacyUnit(**{"ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy_unit": PrivacyUnit(IDS[1:])}, "17 ids, but the loader's dataset has 18 rows"),
        ({"privacy_unit": PrivacyUnit([])}, "0 ids"),
        ({"loader": lambda data: DataLoader(Subset(data, range(9)), 2)}, r"\[subset.indices\]"),
        (
            {
                "loader": lambda data: DataLoader(data, sampler=SubsetRandomSampler([1, 2])),
                "privacy_unit": PrivacyUnit([1, 2]),
            },
            "that the sampler leaves out",
        ),
        ({"batch_size": 9}, "counts units, but the loader's rows belong to only 8"),
        ({"privacy_unit": IDS}, "must be a dpgrad.PrivacyUnit"),
        ({"privacy_unit": "patient_id"}, "Pass the column itself"),
        ({"privacy_unit": PrivacyUnit("patient_id")}, "Pass the column itself"),
        ({"loader": lambda data: DataLoader(data, batch_sampler=[[0], [1, 2]]), "privacy_unit": None}, "privacy_unit="),
    ],
)
def test_loader_that_does_not_fit_is_refused_and_nothing_changes(options, message):
    engine = PrivacyEngine("rdp")
    with pytest.raises(DpgradError, match=message):
        UnitRun(engine=engine, **options)
    assert engine.ledger.unit == "record"


def test_ids_are_read_once_and_not_shown():
    ids = list(IDS)
    unit = PrivacyUnit(ids, max_rows=2)
    ids[:] = ["one"] * len(ids)
    assert repr(unit) == "PrivacyUnit(name='patient', max_rows=2)"
    assert UnitRun(privacy_unit=unit).loader.sample_rate == 2 / 8


def units_of_sizes(sizes, max_rows=None):
    ids = np.repeat(np.arange(len(sizes)), sizes)
    return DatasetUnits.of("patient", ids, np.arange(len(ids)), max_rows)


def test_rows_of_two_units_are_chosen_uniformly_and_independently():
    units = units_of_sizes([4, 1, 3], max_rows=2)
    randomness = create_randomness(False, torch.Generator().manual_seed(0))
    counts = Counter(map(tuple, units.choose_rows([[0, 1, 2]] * 1800, randomness)))
    pairs = [(*first, *second, 4) for first in combinations(range(4), 2) for second in combinations(range(5, 8), 2)]
    assert counts.keys() == set(pairs)
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_secure_mode_chooses_rows_with_its_own_generator(monkeypatch):
    monkeypatch.setattr("ssl.RAND_bytes", bytes)  # Zeros, with which a unit gets its last rows.
    run = UnitRun(batch_size=8, max_rows=1, seed=None, engine=PrivacyEngine("rdp", secure_mode=True))
    last_rows = {each: row for row, each in enumerate(IDS)}
    assert sorted(next(iter(run.loader.batch_sampler))) == sorted(last_rows.values())


@pytest.mark.parametrize(
    ("sizes", "limit", "extra", "expected"),
    [
        ([], 4, 0, [0]),
        ([], 4, 1, [0, 0]),
        ([3, 3, 2, 1], 4, 0, [3, 3, 3]),
        ([2] * 6, 10, 0, [6, 6]),
        ([4, 1], 5, 2, [0, 4, 1]),
    ],
)
def test_pieces_hold_whole_units_and_are_even(sizes, limit, extra, expected):
    units = units_of_sizes([*sizes, 1])
    rows = list(range(sum(sizes)))
    pieces = pieces_of_units(units, rows, count_pieces(units, rows, limit) + extra, limit, block_size=1)
    assert list(map(len, pieces)) == expected
    assert [row for piece in pieces for row in piece] == rows
