"""Which rows of its dataset a user's loader covers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from dpgrad.data.repeats import as_indices
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.mechanisms.sampling import Pool


def records_of(loader: DataLoader[Any]) -> tuple[Pool, int]:
    """Return the indices that an ordinary loader covers, and its batch size. Raise if they cannot be sampled."""
    if not isinstance(loader, DataLoader):
        raise InvalidArgumentError(f"data_loader must be a torch DataLoader, not {type(loader).__name__}.")
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise DpgradError(
            f"{type(dataset).__name__} is an IterableDataset or has no length, so its records cannot be sampled "
            "independently. Use a dataset with __getitem__ and __len__."
        )
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler:
        found = "no batch size" if batches is None else f"a {type(batches).__name__} as its batch_sampler"
        raise DpgradError(
            f"The loader has {found}, and dpgrad must form the batches. Give it a batch_size instead. To keep the rows "
            "of one person together, also pass privacy_unit=dpgrad.PrivacyUnit(ids), with an id for each row."
        )
    pool = _pool_of(batches.sampler, dataset)
    if batches.batch_size > len(pool):
        raise InvalidArgumentError(
            f"batch_size is {batches.batch_size}, but there are only {len(pool)} records. Use at most that many."
        )
    rows = underlying_rows(dataset, pool)
    if not isinstance(rows, range) and (np.diff(np.sort(rows)) == 0).any():
        raise DpgradError(
            "The sampler or Subset lists a row more than once, so it would count twice. Remove the repeats."
        )
    return pool, batches.batch_size


def underlying_rows(dataset: Any, pool: Pool) -> Pool:
    """Return which rows `pool` stands for in the dataset under any `Subset`s."""
    rows = pool
    while isinstance(dataset, Subset):
        rows = as_indices(dataset.indices)[as_indices(rows)]
        dataset = dataset.dataset
    if isinstance(rows, range) or not hasattr(dataset, "__len__"):
        return rows
    return rows % len(dataset)  # Negative indices count from the end.


def _pool_of(sampler: Any, dataset: Any) -> Pool:
    """Return the indices of a sampler that gives each the same chance. A subclass may not, so types must match."""
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is SubsetRandomSampler or isinstance(sampler, (Sequence, np.ndarray)):
        return _checked_indices(getattr(sampler, "indices", sampler), len(dataset))
    if isinstance(sampler, DistributedSampler):
        raise DpgradError(
            "The loader has a DistributedSampler, but dpgrad divides the records between the ranks itself. "
            "Remove the sampler, and set batch_size to the batch of all ranks together."
        )
    raise DpgradError(
        f"The loader has a {type(sampler).__name__}, but the accounting needs every record to have the same "
        "chance. Remove the sampler. To choose rows, use SubsetRandomSampler or Subset; to weight them, weight "
        "each record's loss."
    )


def _checked_indices(indices: Any, dataset_size: int) -> Pool:
    if len(indices) == 0:
        return range(0)
    pool = np.asarray(indices)
    are_integers = pool.ndim == 1 and pool.dtype.kind in "iu"
    if not are_integers or pool.min() < -dataset_size or pool.max() >= dataset_size:
        raise InvalidArgumentError(f"The sampler must hold integer indices into the dataset's {dataset_size} rows.")
    return pool.astype(np.int64)
