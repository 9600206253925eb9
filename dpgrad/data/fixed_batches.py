"""The batches of an epoch without Poisson sampling, and the little that a checkpoint needs to make them again."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler


def _listed(batches: BatchSampler, generator: torch.Generator | None = None) -> list[list[int]]:
    if generator is not None:
        sampler: Any = copy.copy(batches.sampler)
        sampler.generator = generator
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return [[int(index) for index in batch] for batch in batches]


def _generator(shuffle: int | str) -> torch.Generator:
    """Return the generator that a seed, or a state in hexadecimal, stands for."""
    if isinstance(shuffle, int):
        return torch.Generator().manual_seed(shuffle)
    return torch.Generator().set_state(torch.tensor(list(bytes.fromhex(shuffle)), dtype=torch.uint8, device="cpu"))


def epoch_of(batches: BatchSampler, resume: Mapping[str, Any], seeded: bool) -> tuple[list[list[int]], dict[str, Any]]:
    """Return an epoch's batches, and the entries of a position from which they can be made again.

    `resume` is the position that a checkpoint has saved within this epoch, or is empty. `seeded` says that the run has
    a `noise_generator`, so that it must be repeatable, and its checkpoints hold torch's global generator anyway.
    """
    if resume.get("batches"):  # dpgrad 0.1 saved every index.
        return resume["batches"], {"batches": resume["batches"]}
    sampler = batches.sampler
    if not isinstance(sampler, (RandomSampler, SubsetRandomSampler)):
        return _listed(batches), {"batches": None}
    shuffle = resume.get("shuffle")
    generator = sampler.generator or torch.default_generator
    # RandomSampler without a generator seeds a new one, just as is done below. The others draw directly.
    takes_a_seed = isinstance(sampler, RandomSampler) and sampler.generator is None
    if shuffle is not None:
        epoch = _listed(batches, _generator(shuffle))
    elif takes_a_seed or (generator is torch.default_generator and not seeded):
        # The global generator's state must not be saved: it shows how many values dropout has drawn.
        shuffle = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        epoch = _listed(batches, _generator(shuffle))
    else:
        shuffle = generator.get_state().numpy().tobytes().hex()
        epoch = _listed(batches)
    return epoch, {"batches": None, "shuffle": shuffle}
