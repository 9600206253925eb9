"""Laying small per-record gradients side by side, so that a model's biases and gains take one norm and one sum."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.shards import is_sharded
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

# Copying this many values costs about as much as the calls that it saves.
_SMALL = 1 << 16

#: Each parameter's per-record gradients, with the factor that undoes the loss's mean and any loss scaling.
ScaledGrads = dict[Tensor, tuple[SampleGrads, Any]]


class Pack(NamedTuple):
    """The per-record gradients of one or more parameters. Times `scale`, they are those of each record's own loss."""

    parameters: list[Tensor]
    grads: SampleGrads
    scale: Any

    def sums(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return each parameter's sum of its records' gradients times `weights`."""
        first = self.parameters[0]
        weights = weights * self.scale
        total = self.grads.weighted_sum(weights if is_sharded(first) else weights.to(first.device))
        if len(self.parameters) == 1:
            return {first: total}
        flat_sums = total.split([p.numel() for p in self.parameters])
        return {p: flat.view(p.shape).clone() for p, flat in zip(self.parameters, flat_sums, strict=True)}


#: Packs, each under its first parameter.
Packs = dict[Tensor, Pack]


def pack(parameters: list[Tensor], grads: ScaledGrads) -> Packs:
    """Take the gradients of `parameters` out of `grads`, and join the small dense ones that are alike."""
    packs: Packs = {}
    small: dict[Any, list[tuple[Tensor, DenseGrads, Any]]] = {}
    for p in parameters:
        if p not in grads:
            continue
        sample, scale = grads.pop(p)
        if isinstance(sample, DenseGrads) and sample.grads.numel() <= _SMALL:
            kind = (sample.grads.dtype, sample.grads.device, id(scale))
            small.setdefault(kind, []).append((p, sample, scale))
        else:
            packs[p] = Pack([p], sample, scale)
    for alike in small.values():
        first, joined, scale = alike[0]
        if len(alike) > 1:
            records = joined.grads.shape[0]
            joined = DenseGrads(torch.cat([sample.grads.reshape(records, p.numel()) for p, sample, _ in alike], 1))
        packs[first] = Pack([p for p, _, _ in alike], joined, scale)
    return packs
