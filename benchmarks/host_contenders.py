"""The training steps that `host.py` compares on the deep workloads. All of them get the same batches."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders import BASELINE
from benchmarks.deep_workloads import DeepWorkload
from benchmarks.draws import NOISE_MULTIPLIER, batches_with_records, make_seeded_private


class StepTime(NamedTuple):
    """The seconds of CPU time that the parts of one step took. `step` includes `zero_grad`."""

    forward: float
    backward: float
    step: float


class HostContender:
    """An ordinary SGD step on a copy of the workload's model. Subclasses make the step private."""

    def __init__(self, work: DeepWorkload, bound: float) -> None:
        self.work = work
        self.model: Any = copy.deepcopy(work.model)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        # A rate of zero does the same arithmetic, and keeps every contender at the same weights.
        self.optimizer: Any = torch.optim.SGD(self.parameters.values(), lr=0.0)

    def fetch(self, rows: Tensor) -> Sequence[Tensor]:
        """Return the next batch, which has these `rows` of the dataset."""
        return [column[rows] for column in self.work.data]

    def loss(self, batch: Sequence[Tensor]) -> Any:
        return self.work.loss(self.model, *batch)

    def timed_step(self, batch: Sequence[Tensor]) -> StepTime:
        start = time.process_time()
        loss = self.loss(batch)
        after_forward = time.process_time()
        loss.backward()
        del loss  # Freeing the graph is part of the cost.
        after_backward = time.process_time()
        self.optimizer.step()
        self.optimizer.zero_grad()
        end = time.process_time()
        return StepTime(after_forward - start, after_backward - after_forward, end - after_backward)

    def clipped_sum(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        """Take a private step without noise or dropout, and return its clipped sum. Both stay off afterwards."""
        self.optimizer.noise_multiplier = 0.0
        turn_off_dropout(self.model)
        self.loss(batch).backward()
        self.optimizer.step()
        sums = {name: p.grad * self.work.batch_size for name, p in self.parameters.items()}
        self.optimizer.zero_grad()
        return sums


def turn_off_dropout(model: nn.Module) -> None:
    """Opacus needs training mode, so `eval()` will not do."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


class Dpgrad(HostContender):
    def __init__(self, work: DeepWorkload, bound: float, backend: str | None = None) -> None:
        super().__init__(work, bound)
        self.model, self.optimizer, loader = make_seeded_private(
            self.model, self.optimizer, work.data, work.batch_size, bound, backend
        )
        self.batches = batches_with_records(loader, self.optimizer)

    def fetch(self, rows: Tensor) -> Sequence[Tensor]:
        batch = next(self.batches)
        assert len(batch[0]) == len(rows), "Loaders with the same seed must make the same draws."
        return batch


class Opacus(HostContender):
    def __init__(self, work: DeepWorkload, bound: float, mode: str) -> None:
        from opacus import PrivacyEngine

        super().__init__(work, bound)
        self.model, self.optimizer, *self.other_results = PrivacyEngine(accountant="rdp").make_private(
            module=self.model,
            optimizer=self.optimizer,
            data_loader=DataLoader(TensorDataset(*work.data), batch_size=work.batch_size),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=bound,
            grad_sample_mode=mode,
            criterion=_GivenLosses(),
        )
        # Opacus works this out from the sampling rate, and rounds it down.
        self.optimizer.expected_batch_size = work.batch_size


class OpacusGhost(Opacus):
    def loss(self, batch: Sequence[Tensor]) -> Any:
        criterion, _loader = self.other_results  # In this mode, make_private also returns the loss to use.
        return criterion(self.work.record_losses(self.model, *batch))


class _GivenLosses:
    """A criterion for Opacus's ghost clipping, where the records' losses have been computed already."""

    reduction = "mean"

    def __call__(self, losses: Tensor) -> Tensor:
        return losses


HOST_CONTENDERS: dict[str, Callable[[DeepWorkload, float], HostContender]] = {
    BASELINE: HostContender,
    "dpgrad": Dpgrad,
    "dpgrad-aot_eager": partial(Dpgrad, backend="aot_eager"),
    "dpgrad-inductor": partial(Dpgrad, backend="inductor"),
    "opacus-hooks": partial(Opacus, mode="hooks"),
    "opacus-ghost": partial(OpacusGhost, mode="ghost"),
    "opacus-ew": partial(Opacus, mode="ew"),
}
#: These take from seconds to minutes to warm up, so they run only when they are asked for.
COMPILED = ("dpgrad-aot_eager", "dpgrad-inductor")
