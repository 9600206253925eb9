"""Adding noise to a clipped sum, after which it may be seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.buckets import add_up
from dpgrad.distributed.ranks import Ranks
from dpgrad.distributed.shards import layout_of, local
from dpgrad.grad_samplers.sample_grads import wide_type
from dpgrad.mechanisms.clipping import ClippedSum
from dpgrad.mechanisms.noise import Noise


class Release(NamedTuple):
    """What one step makes public."""

    #: Each parameter's gradient, or this rank's shard of it.
    grads: dict[Tensor, Tensor]
    #: The number of records whose gradient was not finite, with noise of σ.
    dropped: Tensor
    #: For adaptive clipping, the noisy number of unclipped records, less half of all records.
    centred_count: Tensor | None


def add_noise(clipped: ClippedSum, noise_multiplier: float, noise: Noise, ranks: Ranks) -> Release:
    """Return the noisy gradient of every trainable parameter, used or not. `clipped` is left empty.

    The two counts get the same noise, as two more coordinates of the sum. A dropped record adds nothing else, so
    counting it as one whole sensitivity is free. The count of unclipped records is paid for by `noise_discount`.
    """
    grads = {p: _laid_out_as(local(p), clipped.sums.pop(p, None)) for p in clipped.parameters}
    adaptive = clipped.rule.adaptive
    dropped_unit = clipped.sensitivity
    unclipped_unit = clipped.sensitivity / adaptive.count_noise if adaptive else 0.0
    counts = clipped.take_counts(like=next(iter(grads.values())))
    counts[0].mul_(dropped_unit)
    counts[1].mul_(unclipped_unit)

    # Each tensor is added up over the ranks that hold it. For a shard, those are only its replicas.
    held_by = {ranks: [counts]}
    for p, grad in grads.items():
        layout = layout_of(p)
        holders = ranks if layout is None else layout.replicas
        held_by.setdefault(holders, []).append(grad)
    add_own_noise = noise.next_step(ranks.rank, std=noise_multiplier * clipped.sensitivity)
    for holders, tensors in held_by.items():
        add_up(holders, tensors, add_own_noise)

    centred_count = counts[1] / unclipped_unit if adaptive else None
    return Release(grads, counts[0] / dropped_unit, centred_count)


def _laid_out_as(parameter: Tensor, total: Tensor | None) -> Tensor:
    """Return `total`, or zeros for None, with the parameter's strides and in at least float32."""
    dtype = wide_type(parameter)
    if total is not None and total.dtype == dtype and total.stride() == parameter.stride():
        return total
    buffer = torch.empty_like(parameter, dtype=dtype)
    return buffer.zero_() if total is None else buffer.copy_(total)


def narrowed(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad` in a parameter's type, rounded toward zero so that its norm never grows."""
    if grad.dtype == dtype:
        return grad
    rounded = grad.to(dtype)
    rounded_up = rounded.abs() > grad.abs()
    return torch.where(rounded_up, rounded.nextafter(torch.zeros_like(rounded)), rounded)
