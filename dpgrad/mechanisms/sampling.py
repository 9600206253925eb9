"""Which records go into each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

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
from dpgrad.mechanisms.randomness import Randomness

if TYPE_CHECKING:
    from dpgrad.data.loader_pass import LoaderPass

_BLOCK = 1 << 13


@dataclass(eq=False)
class Draw:
    """The records of one logical step. It does not say which they are."""

    #: Each record's chance of being in it, or None without Poisson sampling.
    sample_rate: float | None
    #: How many records it has. This must never be saved.
    size: int
    pieces: int
    #: What the loader needs to go on after this draw.
    position: dict[str, Any]
    #: The pass over the loader that it belongs to.
    source: "LoaderPass"
    #: Whether gradients were turned off when it was fetched, as they are for an evaluation.
    fetched_without_grad: bool = False
    #: Whether it came before any step and from outside the loop, so that it may only have been looked at.
    may_be_peek: bool = False
    #: Whether a step has used any of its pieces.
    begun: bool = False
    #: Whether a step has released it. Using it again gains nothing from the sampling.
    spent: bool = False
    #: Whether the loop over the loader was left during it.
    abandoned: bool = False
    #: Whether that was before its last piece had been yielded.
    cut_short: bool = False
    #: Whether Ctrl-C, the ledger or a checkpoint ended its step. None of these depends on its records.
    given_up: bool = False
    #: Whether it must not be reported as skipped, because it may have been a step's input after all.
    excused: bool = False
    #: The draw that its first pieces were mistaken for, when only their sizes were known.
    mistaken_for: "Draw | None" = None

    @property
    def number(self) -> int:
        """Its place in the epoch, from 1."""
        return int(self.position["done"])

    def note_broken(self, text: str) -> None:
        """Warn of a broken assumption, and record it in the ledger that the draw belongs to."""
        self.source.progress.note_broken(text)


class Piece(NamedTuple):
    """One physical batch of a draw."""

    draw: Draw
    number: int
    #: Whether it holds values that cannot be traced, such as strings.
    opaque: bool

    @property
    def last(self) -> bool:
        return self.number == self.draw.pieces - 1


class PoissonSampler:
    """A batch sampler that takes each of `pool` independently with probability `sample_rate`, `steps` times."""

    def __init__(self, pool: range | NDArray[np.int64], sample_rate: float, steps: int, randomness: Randomness) -> None:
        self.pool, self.sample_rate, self.steps, self.randomness = pool, sample_rate, steps, randomness

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        return self.draws(self.randomness.spawn())

    def draws(self, stream: Randomness) -> Iterator[list[int]]:
        """Yield one epoch's draws from `stream`."""
        records = len(self.pool)
        block = max(int(_BLOCK / max(records * self.sample_rate, 1)), 1)
        # Several steps are drawn as one long pool, because a call into NumPy costs more than a small draw.
        for first in range(0, self.steps, block):
            steps = min(block, self.steps - first)
            places = stream.poisson_indices(records * steps, self.sample_rate)
            ends = np.searchsorted(places, records * np.arange(steps + 1)).tolist()
            chosen = (places % records if isinstance(self.pool, range) else self.pool[places % records]).tolist()
            yield from (chosen[start:end] for start, end in pairwise(ends))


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
