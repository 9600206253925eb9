"""Which rows of its dataset a user's loader covers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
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

if TYPE_CHECKING:
    pass


def _subset(indices: Any, dataset_size: int) -> NDArray[np.int64]:
    pool = np.asarray(indices)
    if pool.ndim != 1 or pool.dtype.kind not in "iu" or not ((-dataset_size <= pool) & (pool < dataset_size)).all():
        raise InvalidArgumentError(f"The sampler must hold integer indices into the dataset's {dataset_size} rows.")
    return pool.astype(np.int64)


def underlying_rows(dataset: Any, pool: range | NDArray[np.int64]) -> range | NDArray[np.int64]:
    """Return which rows `pool` stands for in the dataset under any `Subset`s."""
    while isinstance(dataset, Subset):
        pool, dataset = as_indices(dataset.indices)[as_indices(pool)], dataset.dataset
    return pool if isinstance(pool, range) or not hasattr(dataset, "__len__") else pool % len(dataset)


def records_of(loader: DataLoader[Any]) -> tuple[range | NDArray[np.int64], int]:
    """Return the indices that an ordinary loader covers, and its batch size."""
    if not isinstance(loader, DataLoader):
        raise InvalidArgumentError(f"data_loader must be a torch DataLoader, not {type(loader).__name__}.")
    dataset, batches = loader.dataset, loader.batch_sampler
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise DpgradError(
            f"{type(dataset).__name__} is an IterableDataset or has no length, so its records cannot be sampled "
            "independently. Use a dataset with __getitem__ and __len__."
        )
    if type(batches) is not BatchSampler:
        found = "no batch size" if batches is None else f"a {type(batches).__name__} as its batch_sampler"
        raise DpgradError(f"The loader has {found}, and dpgrad must form the batches. Give it a batch_size instead.")
    sampler: Any = batches.sampler
    pool: range | NDArray[np.int64]
    if type(sampler) in (SequentialSampler, RandomSampler):
        pool = range(len(sampler.data_source))
    elif type(sampler) is SubsetRandomSampler or isinstance(sampler, (Sequence, np.ndarray)):
        indices = getattr(sampler, "indices", sampler)
        pool = _subset(indices, len(dataset)) if len(indices) else range(0)
    elif isinstance(sampler, DistributedSampler):
        raise DpgradError(
            "The loader has a DistributedSampler, but dpgrad divides the records between the ranks itself. "
            "Remove the sampler, and set batch_size to the batch of all ranks together."
        )
    else:
        raise DpgradError(
            f"The loader has a {type(sampler).__name__}, but the accounting needs every record to have the same "
            "chance. Remove the sampler. To choose rows, use SubsetRandomSampler or Subset; to weight them, weight "
            "each record's loss."
        )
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
