"""Adding noise to a clipped sum, after which it may be seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.buckets import add_up
from dpgrad.distributed.ranks import Ranks
from dpgrad.distributed.shards import is_any_sharded, is_sharded, layout_of, local
from dpgrad.grad_samplers.sample_grads import largest_temporary, wide_type
from dpgrad.mechanisms.clipping import ClippedSum
from dpgrad.mechanisms.noise import Noise
from dpgrad.mechanisms.packing import SMALL, split_like


class Release(NamedTuple):
    """What one step makes public."""

    #: Each parameter's gradient, or this rank's shard of it. Small ones share memory, all of which has its noise.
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
    runs = _runs(clipped.parameters)
    buffers = [_buffer_for(run, clipped.sums) for run in runs]
    adaptive = clipped.rule.adaptive
    dropped_unit = clipped.sensitivity
    unclipped_unit = clipped.sensitivity / adaptive.count_noise if adaptive else 0.0
    counts = clipped.take_counts(like=buffers[0])
    dropped, centred_count = counts.unbind()
    dropped.mul_(dropped_unit)
    centred_count.mul_(unclipped_unit)

    # Each tensor is added up over the ranks that hold it. For a shard, those are only its replicas.
    held_by = {ranks: [counts]}
    for run, buffer in zip(runs, buffers, strict=True):
        layout = layout_of(run[0])
        holders = ranks if layout is None else layout.replicas
        held_by.setdefault(holders, []).append(buffer)
    add_own_noise = noise.next_step(ranks.rank, std=noise_multiplier * clipped.sensitivity)
    for holders, tensors in held_by.items():
        add_up(holders, tensors, add_own_noise)

    grads: dict[Tensor, Tensor] = {}
    for run, buffer in zip(runs, buffers, strict=True):
        grads.update(zip(run, [buffer] if len(run) == 1 else split_like(buffer, run), strict=True))
    return Release(grads, dropped / dropped_unit, centred_count / unclipped_unit if adaptive else None)


def _runs(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Cut `parameters` into runs of neighbours whose sums get their noise in one buffer. A large one is on its own.

    The order is kept, so the noise that a seed gives each element on a CPU does not depend on the runs.
    """
    is_model_sharded = is_any_sharded(parameters)
    runs: list[list[Tensor]] = []
    last_kind = None
    room = 0  # The sums and their buffer exist side by side for a moment, so its size is limited.
    for p in parameters:
        size = p.numel()
        stands_alone = (is_model_sharded and is_sharded(p)) or size > SMALL or not p.is_contiguous()
        kind = None if stands_alone else (p.dtype, p.device)
        if kind is None or kind != last_kind or size > room:
            runs.append([])
            room = largest_temporary()
        runs[-1].append(p)
        room -= size
        last_kind = kind
    return runs


def _buffer_for(run: list[Tensor], sums: dict[Tensor, Tensor]) -> Tensor:
    """Take the sums of a run out of `sums`, and return them end to end in memory that holds nothing else."""
    first = run[0]
    if len(run) == 1:
        return _laid_out_as(local(first), sums.pop(first, None))
    dtype = wide_type(first)
    pieces = []
    for p in run:
        total = sums.pop(p, None)
        pieces.append(p.new_zeros(p.numel(), dtype=dtype) if total is None else total.flatten())
    return torch.cat(pieces).to(first.device, dtype)


def _laid_out_as(parameter: Tensor, total: Tensor | None) -> Tensor:
    """Return `total`, or zeros for None, with the parameter's strides and in at least float32."""
    dtype = wide_type(parameter)
    if total is not None and total.dtype == dtype and total.stride() == parameter.stride() and _fills_memory(total):
        return total
    buffer = torch.empty_like(parameter, dtype=dtype)
    return buffer.zero_() if total is None else buffer.copy_(total)


def _fills_memory(total: Tensor) -> bool:
    """Return whether `total` is all of its storage. If not, other sums there could be read from it without noise."""
    return total.untyped_storage().nbytes() == total.nbytes


def narrowed(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad` in a parameter's type, rounded toward zero so that its norm never grows."""
    if grad.dtype == dtype:
        return grad
    rounded = grad.to(dtype)
    rounded_up = rounded.abs() > grad.abs()
    return torch.where(rounded_up, rounded.nextafter(torch.zeros_like(rounded)), rounded)
