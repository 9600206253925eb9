"""The clipped sum by one-record autograd, against which each contender is checked before it is timed."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.contenders import NOISE_MULTIPLIER, Contender
from benchmarks.workloads import Workload

# Float32 round-off flips a few ReLUs between a batch and a single record, and each flip changes the gradient.
TOLERANCE = 1e-2
# A gradient that is zero in theory, like that of a bias before a normalisation, is compared with this share of the sum.
_FLOOR = 1e-3


@dataclass
class Reference:
    """The right clipped sum of a workload's batch, by parameter name, at the clipping bound `bound`."""

    bound: float
    clipped_sum: dict[str, Tensor]

    def error(self, contender: Contender) -> float:
        """Take one step without noise, and return the largest relative error of any parameter's clipped sum."""
        contender.set_noise(0.0)
        inputs, targets = contender.fetch()
        with _full_precision():
            contender.step(inputs, targets)
        floor = _FLOOR * _norm(list(self.clipped_sum.values()))
        errors = [
            (contender.parameters[name].grad * len(inputs) - expected).norm() / (expected.norm() + floor)
            for name, expected in self.clipped_sum.items()
        ]
        contender.clear()
        contender.set_noise(NOISE_MULTIPLIER)
        return torch.stack(errors).max().nan_to_num(torch.inf).item()


def one_record_reference(work: Workload) -> Reference:
    """Clip at the median norm: if every record were clipped, a gradient of the wrong scale would go unnoticed."""
    parameters = {name: p for name, p in work.model.named_parameters() if p.requires_grad}

    def record_grads() -> Iterator[tuple[Tensor, ...]]:
        for record, target in zip(work.inputs.split(1), work.targets.split(1), strict=True):
            yield torch.autograd.grad(work.loss(work.model(record), target), list(parameters.values()))

    with _full_precision():
        norms = [_norm(grads) for grads in record_grads()]
        bound = torch.tensor(norms).quantile(0.5).item()
        totals = [torch.zeros_like(p) for p in parameters.values()]
        for norm, grads in zip(norms, record_grads(), strict=True):
            for total, gradient in zip(totals, grads, strict=True):
                total.add_(gradient, alpha=bound / max(norm, bound))
    return Reference(bound, dict(zip(parameters, totals, strict=True)))


def _norm(tensors: Sequence[Tensor]) -> float:
    return torch.stack([tensor.square().sum() for tensor in tensors]).sum().sqrt().item()


def _full_precision() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
