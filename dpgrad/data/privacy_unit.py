"""`PrivacyUnit`, which says whose each row is, and how it applies to a user's loader."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, Subset, SubsetRandomSampler

from dpgrad._base.checks import positive_integer
from dpgrad.accountants.events import RECORD
from dpgrad.data.records import records_of
from dpgrad.data.repeats import Indices, as_indices
from dpgrad.data.unit_ids import numbered
from dpgrad.errors import InvalidArgumentError
from dpgrad.mechanisms.sampling import Pool
from dpgrad.mechanisms.unit_sampling import DatasetUnits

_LONGEST_NAME = 60


@dataclass(frozen=True, eq=False)
class PrivacyUnit:
    """Makes the guarantee protect all rows that have the same id, such as one patient's, in place of one row.

    Each step draws units, takes up to `max_rows` rows of each at random, and clips the mean of those rows' gradients
    as one vector. The loader's `batch_size` counts units. The ids go into no ledger, report or checkpoint.

    Args:
        ids: `ids[i]` owns `dataset[i]`, for the loader's dataset. It is a list, an array, a tensor or a data frame's
            column, of numbers or of strings, and is read now, by position. For Hugging Face's trainer it may be the
            name of a column of `train_dataset`.
        name: What the ledger and the report call one unit.
        max_rows: The most rows of one unit in a step. They are chosen anew each time. None takes all of them.

    Raises:
        InvalidArgumentError: An id is missing, the ids are of mixed types, or `name` or `max_rows` is unusable.
    """

    ids: Any = field(repr=False)
    name: str = "patient"
    max_rows: int | None = None
    #: A number for each row, which is the same for equal ids. None if `ids` names a column.
    _numbers: Indices | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        _check_name(self.name)
        object.__setattr__(self, "name", str(self.name))  # A checkpoint cannot hold a subclass, such as NumPy's.
        if self.max_rows is not None:
            object.__setattr__(self, "max_rows", positive_integer("max_rows", self.max_rows))
        object.__setattr__(self, "_numbers", None if isinstance(self.ids, str) else numbered(self.ids))


def _check_name(name: Any) -> None:
    is_short_line = isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME
    if not is_short_line:
        raise InvalidArgumentError(
            f"A privacy unit's name must be one line of 1 to {_LONGEST_NAME} characters, such as 'patient'."
        )
    if name == RECORD:
        raise InvalidArgumentError(
            f"A ledger calls one row of the dataset a {RECORD!r}. Give the privacy unit another name, such as 'user'."
        )


def check_privacy_unit(privacy_unit: Any) -> None:
    """Raise unless `privacy_unit` is a `PrivacyUnit` that has its ids."""
    ids = privacy_unit.ids if isinstance(privacy_unit, PrivacyUnit) else privacy_unit
    if isinstance(ids, str):
        raise InvalidArgumentError(
            "Only Hugging Face's trainer takes a column's name for the privacy unit. Pass the column itself: "
            "privacy_unit=dpgrad.PrivacyUnit(table[column])."
        )
    if not isinstance(privacy_unit, PrivacyUnit):
        raise InvalidArgumentError(
            f"privacy_unit must be a dpgrad.PrivacyUnit, not {type(privacy_unit).__name__}. "
            "Pass privacy_unit=dpgrad.PrivacyUnit(ids)."
        )


def units_of(privacy_unit: PrivacyUnit, loader: DataLoader[Any]) -> DatasetUnits:
    """Return the units that own the rows which an ordinary loader covers. Raise if the two do not fit."""
    check_privacy_unit(privacy_unit)
    numbers = privacy_unit._numbers
    assert numbers is not None
    pool, batch_size = records_of(loader)
    _check_length(len(numbers), loader.dataset, pool)
    rows = as_indices(pool) % len(numbers)  # Negative indices count from the end.
    units = DatasetUnits.of(privacy_unit.name, numbers, rows, privacy_unit.max_rows)
    if batch_size > len(units):
        raise InvalidArgumentError(
            f"batch_size is {batch_size}, and with a privacy_unit it counts units, but the loader's rows belong to "
            f"only {len(units)}. Use at most that many."
        )
    return units


def _check_length(length: int, dataset: Any, pool: Pool) -> None:
    """Raise unless `length` ids are one for each row of `dataset`."""
    if length == len(dataset):
        return
    if isinstance(dataset, Subset) and length > len(dataset):
        remedy = "It is a Subset, so pass the ids of its rows: numpy.asarray(ids)[subset.indices]."
    elif length == len(pool):
        remedy = "Pass the ids of all its rows, also of those that the sampler leaves out."
    else:
        remedy = "Pass one id for each row, in the dataset's order, and repeat it for each row of a unit."
    raise InvalidArgumentError(
        f"The privacy unit has {length:,} ids, but the loader's dataset has {len(dataset):,} rows. {remedy}"
    )


def loader_over_units(loader: DataLoader[Any], units: DatasetUnits) -> DataLoader[Any]:
    """Return an ordinary loader of the units' numbers, which forms its batches as `loader` does from rows."""
    batches: Any = loader.batch_sampler
    is_shuffled = isinstance(batches.sampler, (RandomSampler, SubsetRandomSampler))
    numbers: Any = range(len(units))
    return DataLoader(
        numbers,
        batch_size=batches.batch_size,
        shuffle=is_shuffled,
        drop_last=batches.drop_last,
        generator=getattr(batches.sampler, "generator", None),
    )
