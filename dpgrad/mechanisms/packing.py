"""Laying small per-record gradients side by side, so that a model's biases and gains take one norm and one sum."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.shards import is_sharded
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

# Copying this many values costs about as much as the calls that it saves.
_SMALL = 1 << 16


class Part(NamedTuple):
    """The gradients of one or more parameters, which `scale` makes each record's own."""

    parameters: list[Tensor]
    grads: SampleGrads
    scale: Any

    def sums(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return each parameter's sum of its records' gradients times `weights`."""
        first, weights = self.parameters[0], weights * self.scale
        total = self.grads.weighted_sum(weights if is_sharded(first) else weights.to(first.device))
        if len(self.parameters) == 1:
            return {first: total}
        pieces = total.split([p.numel() for p in self.parameters])
        return {p: piece.view(p.shape).clone() for p, piece in zip(self.parameters, pieces, strict=True)}


#: By their first parameter.
Parts = dict[Tensor, Part]


def pack(parameters: list[Tensor], grads: dict[Tensor, tuple[SampleGrads, Any]]) -> Parts:
    """Take the gradients of `parameters`, each with its scale, out of `grads`."""
    parts: Parts = {}
    small: dict[Any, list[tuple[Tensor, DenseGrads, Any]]] = {}
    for p in parameters:
        sample, scale = grads.pop(p, (None, None))
        if isinstance(sample, DenseGrads) and sample.grads.numel() <= _SMALL:
            small.setdefault((sample.grads.dtype, sample.grads.device, id(scale)), []).append((p, sample, scale))
        elif sample is not None:
            parts[p] = Part([p], sample, scale)
    for alike in small.values():
        first, joined, scale = alike[0]
        if len(alike) > 1:
            rows = joined.grads.shape[0]
            joined = DenseGrads(torch.cat([sample.grads.reshape(rows, p.numel()) for p, sample, _ in alike], 1))
        parts[first] = Part([p for p, _, _ in alike], joined, scale)
    return parts
