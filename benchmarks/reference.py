"""The clipped sum by one-record autograd, against which each contender is checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.contenders import Contender
from benchmarks.draws import NOISE_MULTIPLIER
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
        """Take one step without noise, and return the `error_of` its clipped sum."""
        contender.set_noise(0.0)
        inputs, targets = contender.fetch()
        with _full_precision():
            contender.step(inputs, targets)
        error = self.error_of({name: p.grad * contender.work.batch_size for name, p in contender.parameters.items()})
        contender.clear()
        contender.set_noise(NOISE_MULTIPLIER)
        return error

    def error_of(self, clipped_sum: dict[str, Tensor]) -> float:
        """Return the largest relative error of any parameter in `clipped_sum`."""
        floor = _FLOOR * _norm(list(self.clipped_sum.values()))
        errors = [
            (clipped_sum[name] - expected).norm() / (expected.norm() + floor)
            for name, expected in self.clipped_sum.items()
        ]
        return torch.stack(errors).max().nan_to_num(torch.inf).item()


def one_record_reference(work: Workload) -> Reference:
    """Return the reference for the workload's first batch."""

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return work.loss(work.model(inputs), targets)

    return reference_of(work.model, loss, next(work.batches()))


def reference_of(
    model: nn.Module, loss: Callable[..., Tensor], batch: Sequence[Tensor], bound: float | None = None
) -> Reference:
    """Return the reference for `loss(*batch)`.

    The default `bound` is the median norm: if every record were clipped, a gradient of the wrong scale would go
    unnoticed.
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def record_grads() -> Iterator[tuple[Tensor, ...]]:
        for record in zip(*(column.split(1) for column in batch), strict=True):
            yield torch.autograd.grad(loss(*record), list(parameters.values()))

    with _full_precision():
        if bound is None:
            bound = torch.tensor([_norm(grads) for grads in record_grads()]).quantile(0.5).item()
        totals = [torch.zeros_like(p) for p in parameters.values()]
        for grads in record_grads():
            factor = bound / max(_norm(grads), bound)
            for total, gradient in zip(totals, grads, strict=True):
                total.add_(gradient, alpha=factor)
    return Reference(bound, dict(zip(parameters, totals, strict=True)))


def _norm(tensors: Sequence[Tensor]) -> float:
    return torch.stack([tensor.square().sum() for tensor in tensors]).sum().sqrt().item()


def _full_precision() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
