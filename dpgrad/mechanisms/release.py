"""Adding noise to a clipped sum, after which it may be seen."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.buckets import add_up
from dpgrad.distributed.ranks import Ranks
from dpgrad.distributed.shards import layout_of, local
from dpgrad.grad_samplers.sample_grads import wide_type
from dpgrad.mechanisms.clipping import ClippedSum
from dpgrad.mechanisms.randomness import Randomness


class Release(NamedTuple):
    """What one step makes public."""

    #: Each parameter's gradient, or this rank's shard of it.
    grads: dict[Tensor, Tensor]
    #: The number of records whose gradient was not finite, with noise of σ.
    dropped: Tensor
    #: For adaptive clipping, the noisy number of unclipped records, less half of all records.
    centred_count: Tensor | None


def _laid_out_as(parameter: Tensor, total: Tensor | None) -> Tensor:
    dtype = wide_type(parameter)
    if total is not None and total.dtype == dtype and total.stride() == parameter.stride():
        return total
    buffer = torch.empty_like(parameter, dtype=dtype)
    return buffer.zero_() if total is None else buffer.copy_(total)


def add_noise(clipped: ClippedSum, noise_multiplier: float, randomness: Randomness, ranks: Ranks) -> Release:
    """Return the noisy gradient of every trainable parameter, used or not. `clipped` is left empty.

    The counts are two more coordinates of the sum. A dropped record adds nothing else, so its count is free.
    """
    grads = {p: _laid_out_as(local(p), clipped.sums.pop(p, None)) for p in clipped.parameters}
    adaptive, like = clipped.rule.adaptive, next(iter(grads.values()))
    units = [clipped.sensitivity, clipped.sensitivity / adaptive.count_noise if adaptive else 0.0]
    counts = like.new_zeros(2) if clipped.counts is None else clipped.counts.to(like)
    clipped.counts = None
    for count, unit in zip(counts, units, strict=True):
        count.mul_(unit)
    held_by = {ranks: [counts]}
    for p, grad in grads.items():
        layout = layout_of(p)
        held_by.setdefault(layout.replicas if layout else ranks, []).append(grad)
    noise = partial(randomness.spawn(ranks.rank).add_noise, std=noise_multiplier * clipped.sensitivity)
    for holders, tensors in held_by.items():
        add_up(holders, tensors, noise)
    return Release(grads, counts[0] / units[0], counts[1] / units[1] if adaptive else None)


def narrowed(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad` in a parameter's type, rounded toward zero so that its norm never grows."""
    if grad.dtype == dtype:
        return grad
    rounded = grad.to(dtype)
    return torch.where(rounded.abs() > grad.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)
