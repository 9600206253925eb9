"""Reading a privacy unit's ids from a column of the training dataset, before `Trainer` removes it as unused."""

from dataclasses import replace
from typing import Any

from dpgrad.data.privacy_unit import PrivacyUnit, check_privacy_unit
from dpgrad.errors import InvalidArgumentError


def as_privacy_unit(given: PrivacyUnit | str | None) -> PrivacyUnit | None:
    """Return the trainer's `privacy_unit` argument as a `PrivacyUnit`. A column's name also names the unit."""
    if isinstance(given, str):
        return PrivacyUnit(given, name=given)
    names_a_column = isinstance(given, PrivacyUnit) and isinstance(given.ids, str)
    if given is not None and not names_a_column:
        check_privacy_unit(given)
    return given


def with_ids(privacy_unit: PrivacyUnit | None, dataset: Any) -> PrivacyUnit | None:
    """Return `privacy_unit` with the ids themselves, if it names a column of `dataset`."""
    if privacy_unit is None or not isinstance(privacy_unit.ids, str):
        return privacy_unit
    return replace(privacy_unit, ids=_column(dataset, privacy_unit.ids))


def _column(dataset: Any, name: str) -> Any:
    is_arrow_dataset = hasattr(dataset, "column_names") and hasattr(dataset, "with_format")
    if is_arrow_dataset:
        if name not in dataset.column_names:
            raise _no_column(name)
        # A format or a transform may hide the column, or round its numbers.
        return dataset.with_format(None)[name][:]
    ids = []
    for index in range(len(dataset)):
        row = dataset[index]
        if not hasattr(row, "keys") or name not in row:
            raise _no_column(name)
        ids.append(row[name])
    return ids


def _no_column(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"privacy_unit names the column {name!r}, but not every row of train_dataset has it. Keep it when you "
        "tokenise, or pass the ids themselves: privacy_unit=dpgrad.PrivacyUnit(ids)."
    )
