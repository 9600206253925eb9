"""How the private loader fetches and collates a batch: in bulk where it can, and under a check where it must."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from dpgrad.data.batch_parts import EVERY_PART, Checked, Finding
from dpgrad.data.collate_check.check import CheckedCollate
from dpgrad.data.collate_check.state import Snapshot
from dpgrad.data.collation import PROBE_SIZES
from dpgrad.data.padding import PadCollate


class _Bulk(Dataset[Any]):
    """Fetches a whole batch of a `TensorDataset` with one lookup in each tensor."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        dataset = self._dataset
        while isinstance(dataset, Subset):
            indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
        rows = torch.tensor(indices, device="cpu")
        return [tensor[rows].contiguous() for tensor in dataset.tensors]


def _as_it_is(batch: Any) -> Any:
    return batch


def fetches_records(dataset: Any, index: int) -> bool:
    """Return whether `dataset.__getitems__` gives a list of records. It may also give a batch that is put together."""
    before = Snapshot.of(dataset.__getitems__)
    try:
        fetched = {size: dataset.__getitems__([index] * size) for size in PROBE_SIZES}
    finally:
        before.restore()
    return all(isinstance(rows, list) and len(rows) == size for size, rows in fetched.items())


def fetch_and_collate(dataset: Any, collate: Callable[..., Any], indices: list[int]) -> Any:
    """Return the batch of `indices`, from a dataset that has `__getitems__`."""
    return collate(dataset.__getitems__(indices))


class _CheckedFetch:
    """Fetches and collates the rows of a dataset that reads many in one call, and could therefore mix them."""

    def __init__(self, dataset: Any, name: str, collate: Callable[..., Any]) -> None:
        self._dataset = dataset
        self._fetch, self._collate = CheckedCollate(dataset.__getitems__, name), _checked(collate)
        both = partial(fetch_and_collate, dataset, collate)
        self._both = CheckedCollate(both, f"{name} or the collate function {_name(collate)}")
        self._fetches_records: bool | None = None

    def __call__(self, indices: list[int]) -> Checked:
        if self._fetches_records is None:
            self._fetches_records = fetches_records(self._dataset, indices[0])
        if not self._fetches_records:  # Only the indices tell the records apart.
            return self._both(indices)
        rows = self._fetch(indices)
        batch = self._collate(rows.value)
        value, findings = batch if isinstance(batch, Checked) else (batch, {})
        if rows.findings:  # Nothing says which parts a finding ends up in, so all are in doubt.
            findings[EVERY_PART] = Finding(next(iter(rows.findings.values())).reason)
        return Checked(value, findings)


class _CheckedRows(Dataset[Any]):
    """Stands for a dataset, and gives the batches of a `_CheckedFetch`."""

    def __init__(self, dataset: Any, fetch: _CheckedFetch) -> None:
        vars(self).update(_dataset=dataset, __getitems__=fetch)

    # A `worker_init_fn` reaches the dataset through this object.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


class Unchecked(partial[Any]):
    """A collate function that the loader does not check, because its caller judges the results itself."""


def _checked(collate: Callable[..., Any]) -> Callable[..., Any]:
    if collate is default_collate or type(collate) in (PadCollate, Unchecked):
        return collate
    return CheckedCollate(collate, f"the collate function {_name(collate)}")


def _name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def in_bulk(dataset: Dataset[Any], collate: Callable[..., Any]) -> tuple[Dataset[Any], Callable[..., Any]]:
    """Return a dataset and a collate function that make the same batches as these, for `BatchLayout` to read."""
    inner: Any = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    # A subclass, or another collate function, may transform each row.
    plain = collate is default_collate and type(inner) is TensorDataset
    if plain and all(type(tensor) is Tensor and tensor.layout is torch.strided for tensor in inner.tensors):
        return _Bulk(dataset), _as_it_is
    if getattr(inner, "__getitems__", None):
        fetch = _CheckedFetch(dataset, f"{type(inner).__name__}.__getitems__", collate)
        return _CheckedRows(dataset, fetch), _as_it_is
    return dataset, _checked(collate)
