"""The implementations of a training step that the benchmarks compare, behind one interface."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.draws import NOISE_MULTIPLIER, batches_with_records, make_seeded_private
from benchmarks.workloads import Workload

BASELINE = "non-private"


class Contender:
    """An ordinary SGD step on `work.model`, which it takes over. Subclasses make the step private."""

    # Whether it holds a [B, *p.shape] gradient for every parameter at once.
    dense = False

    def __init__(self, work: Workload, bound: float) -> None:
        self.work = work
        self.bound = bound
        self.model: Any = work.model
        self.parameters = {name: p for name, p in work.model.named_parameters() if p.requires_grad}
        # A rate of zero does the same arithmetic, and keeps every contender at the same weights.
        self.optimizer: Any = torch.optim.SGD(self.parameters.values(), lr=0.0)
        self.batches: Iterator[Any] = work.batches()

    def set_noise(self, multiplier: float) -> None:
        self.optimizer.noise_multiplier = multiplier

    def fetch(self) -> tuple[Tensor, Tensor]:
        """Return the next batch. This is not timed."""
        inputs, targets = next(self.batches)
        return inputs, targets

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        """Update the weights, leaving in `p.grad` the gradient that was applied."""
        self.work.loss(self.model(inputs), targets).backward()
        self.optimizer.step()

    def clear(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)


class NonPrivate(Contender):
    def __init__(self, work: Workload, bound: float) -> None:
        super().__init__(work, bound)
        if work.backend is not None:
            self.model = torch.compile(self.model, backend=work.backend)


class Dpgrad(Contender):
    def __init__(self, work: Workload, bound: float) -> None:
        super().__init__(work, bound)
        self.model, self.optimizer, loader = make_seeded_private(
            self.model, self.optimizer, work.dataset(), work.batch_size, bound, work.backend
        )
        self.batches = batches_with_records(loader, self.optimizer)


class Opacus(Contender):
    dense = True
    mode = "hooks"

    def __init__(self, work: Workload, bound: float) -> None:
        from opacus import PrivacyEngine
        from opacus.validators import ModuleValidator

        if not ModuleValidator.is_valid(work.model):
            # Opacus refuses nn.LSTM, and offers a layer of its own with the same weights.
            work.model = ModuleValidator.fix(work.model).to(work.inputs.device)
        super().__init__(work, bound)
        self.model, self.optimizer, *self.other_results = PrivacyEngine(accountant="rdp").make_private(
            module=self.model,
            optimizer=self.optimizer,
            # This only tells Opacus the expected batch size. The batches come from `fetch`.
            data_loader=DataLoader(TensorDataset(work.inputs, work.targets), batch_size=work.batch_size),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=bound,
            grad_sample_mode=self.mode,
            criterion=_RecordLosses(work.loss),
        )


class OpacusExpandedWeights(Opacus):
    mode = "ew"


class OpacusGhost(Opacus):
    dense = False
    mode = "ghost"

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        criterion, _loader = self.other_results  # In this mode, make_private also returns the loss to use.
        criterion(self.model(inputs), targets).backward()
        self.optimizer.step()


class _RecordLosses:
    """One loss for each record, as Opacus's ghost clipping needs."""

    reduction = "mean"

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        self.loss = loss

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets, reduction="none").reshape(len(targets), -1).mean(1)


class Vmap(Contender):
    dense = True
    noise_multiplier = NOISE_MULTIPLIER

    def set_noise(self, multiplier: float) -> None:
        self.noise_multiplier = multiplier

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        weights = {name: p.detach() for name, p in self.parameters.items()}
        grads = vmap(partial(grad(self._record_loss), weights))(inputs, targets)
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
        factors = (self.bound / norms).clamp(max=1)
        for name, p in self.parameters.items():
            total = torch.tensordot(factors, grads.pop(name), dims=1)
            total.add_(torch.randn_like(total), alpha=self.noise_multiplier * self.bound)
            p.grad = total.div_(self.work.batch_size)
        self.optimizer.step()

    def _record_loss(self, weights: dict[str, Tensor], record: Tensor, target: Tensor) -> Tensor:
        return self.work.loss(functional_call(self.model, weights, record[None]), target[None])


CONTENDERS: dict[str, type[Contender]] = {
    BASELINE: NonPrivate,
    "dpgrad": Dpgrad,
    "opacus-hooks": Opacus,
    "opacus-ghost": OpacusGhost,
    "opacus-ew": OpacusExpandedWeights,
    "vmap": Vmap,
}
