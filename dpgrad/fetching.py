"""How the private loader fetches and collates a batch: in bulk where it can, and under a check where it must."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from dpgrad.batch_parts import EVERY_PART, Checked, Finding
from dpgrad.collate_check import CheckedCollate
from dpgrad.padding import PadCollate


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


class _CheckedRows(Dataset[Any]):
    """Checks a dataset that fetches many rows in one call, and could therefore mix them."""

    def __init__(self, dataset: Any, name: str) -> None:
        vars(self).update(_dataset=dataset, __getitems__=CheckedCollate(dataset.__getitems__, name))

    # A `worker_init_fn` reaches the dataset through this object.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


def _collate_checked_rows(collate: Callable[..., Any], rows: Checked) -> Checked:
    """Collate what `_CheckedRows` has fetched. Nothing says which parts a finding ends up in, so all are in doubt."""
    batch = collate(rows.value)
    value, findings = batch if isinstance(batch, Checked) else (batch, {})
    if rows.findings:
        findings[EVERY_PART] = Finding(next(iter(rows.findings.values())).reason)
    return Checked(value, findings)


def _name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def in_bulk(dataset: Dataset[Any], collate: Callable[..., Any]) -> tuple[Dataset[Any], Callable[..., Any]]:
    """Return a dataset and a collate function that make the same batches as these, for `Layout` to read."""
    inner: Any = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    # A subclass, or another collate function, may transform each row.
    plain = collate is default_collate and type(inner) is TensorDataset
    if plain and all(type(tensor) is Tensor and tensor.layout is torch.strided for tensor in inner.tensors):
        return _Bulk(dataset), _as_it_is
    if collate is not default_collate and type(collate) is not PadCollate:
        collate = CheckedCollate(collate, f"the collate function {_name(collate)}")
    if getattr(inner, "__getitems__", None):
        rows = _CheckedRows(dataset, f"{type(inner).__name__}.__getitems__")
        return rows, partial(_collate_checked_rows, collate)
    return dataset, collate
