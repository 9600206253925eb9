"""The entry point: wrap a model, an optimizer and a loader, and read off the budget."""

import math
import os
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpgrad._base.checks import finite_number
from dpgrad.accountants import Accountant, Budget, Ledger, create_accountant, get_noise_multiplier
from dpgrad.accountants.checks import check_delta, check_positive
from dpgrad.accountants.durable import DurableLedger
from dpgrad.capture.parameters import Conventions
from dpgrad.capture.validation import ModuleValidator
from dpgrad.data.loader import DPDataLoader
from dpgrad.errors import InvalidArgumentError, PrivacyWarning
from dpgrad.mechanisms.clipping import AdaptiveClipping, ClipRule
from dpgrad.mechanisms.randomness import create_randomness
from dpgrad.models.wrappers import Wrapped
from dpgrad.report import PrivacyReport
from dpgrad.training import checkpoints, rank_agreement
from dpgrad.training.ledger_keeper import NOT_POISSON, WITHIN_DRAW, LedgerKeeper, is_within_draw, note_report
from dpgrad.training.optimizer import DPOptimizer
from dpgrad.training.run_state import Run, RunState

Model = TypeVar("Model", bound=nn.Module)


class _Plan(NamedTuple):
    """What `make_private_with_epsilon` chose σ for."""

    epsilon: float
    delta: float
    sample_rate: float
    steps: int


def _check_fit(module: nn.Module, optimizer: DPOptimizer) -> None:
    own = set(module.parameters())
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p not in own:
                raise InvalidArgumentError(
                    f"The optimizer has a parameter of shape {tuple(p.shape)} that is not in the module. Build the "
                    "optimizer from module.parameters(), after ModuleValidator.fix or any other copy."
                )


class PrivacyEngine:
    """Makes training private, and keeps the ledger of what it has spent.

    `accountant` is "pld" (or "prv"), "rdp" or "gdp". With `max_epsilon` and `delta`, the step that would take ε above
    that budget raises `BudgetExceededError` before any weight changes.

    With `ledger_path`, each step is written to that file before the weights change, and a new engine carries on from
    the file. The budget then holds across crashes and restarts, whichever checkpoint is loaded.
    """

    def __init__(
        self,
        accountant: str = "pld",
        secure_mode: bool = False,
        *,
        max_epsilon: float | None = None,
        delta: float | None = None,
        ledger_path: str | os.PathLike[str] | None = None,
    ) -> None:
        if (max_epsilon is None) != (delta is None):
            raise InvalidArgumentError("A hard budget needs both max_epsilon and delta. Pass both, or neither.")
        counter = create_accountant(accountant)
        self.secure_mode = secure_mode
        self._budget = None if max_epsilon is None or delta is None else Budget(max_epsilon, delta)
        self.ledger = Ledger(counter) if ledger_path is None else DurableLedger(counter, ledger_path, self._budget)
        self._run = Run(uuid.uuid4().hex)
        self._plan: _Plan | None = None

    @property
    def accountant(self) -> Accountant:
        """The accountant behind the ledger."""
        return self.ledger.accountant

    def make_private(
        self,
        *,
        module: Model,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | list[float],
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str | AdaptiveClipping = "flat",
        noise_generator: torch.Generator | None = None,
        max_physical_batch_size: int | None = None,
    ) -> tuple[Model, DPOptimizer, DPDataLoader]:
        """Return `module`, now taking per-record gradients, with the optimizer and the loader to train it with.

        One record moves a step's sum by at most `max_grad_norm`, and the sum gets noise of `noise_multiplier` times
        that. `loss_reduction` says whether the loss is the mean or the sum of the records' terms. `noise_generator`
        makes noise and draws repeatable, for whoever knows its seed. If this raises, nothing has been changed.
        """
        wrapped = Wrapped(module)
        ranks = wrapped.ranks()
        root = rank_agreement.common_randomness(ranks, lambda: create_randomness(self.secure_mode, noise_generator))
        # A later round gets later streams, even from the same seed.
        *_, noise, sampling = [root.spawn() for _ in range(2 * self._run.rounds + 2)]

        def build() -> tuple[Conventions, DPOptimizer, DPDataLoader]:
            ModuleValidator.validate(module, strict=True)
            loader = DPDataLoader._like(data_loader, sampling, poisson_sampling, ranks)
            if max_physical_batch_size is not None:
                loader = loader._split(max_physical_batch_size)
            private = DPOptimizer(
                optimizer,
                noise_multiplier=noise_multiplier,
                max_grad_norm=max_grad_norm,
                expected_batch_size=loader.expected_batch_size,
                loss_reduction=loss_reduction,
                clipping=clipping,
            )
            _check_fit(wrapped.model, private)
            return Conventions(batch_first, loss_reduction, wrapped.exposed, ranks.lockstep), private, loader

        conventions, private, loader = ranks.together(build)
        rank_agreement.open_ledger(ranks, self.ledger)
        keeper = LedgerKeeper(self.ledger, self._budget, loader, noise.name)
        rank_agreement.check_settings(ranks, private, keeper)
        self._run.name = ranks.gather(self._run.name)[0]
        if not poisson_sampling:
            keeper.note_broken(NOT_POISSON)
        wrapped.capture(conventions, ranks)
        private._attach(keeper, noise, ranks)
        self._run.rounds += 1
        self._plan = self._run.planned_end = None
        return module, private, loader

    def make_private_with_epsilon(
        self,
        *,
        module: Model,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        max_grad_norm: float | list[float],
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str | AdaptiveClipping = "flat",
        noise_generator: torch.Generator | None = None,
        max_physical_batch_size: int | None = None,
    ) -> tuple[Model, DPOptimizer, DPDataLoader]:
        """As `make_private`, with the least noise for which the ledger is within the target after `epochs` more."""
        loader = DPDataLoader._like(data_loader, create_randomness(False, None), poisson_sampling)
        steps = math.ceil(finite_number("epochs", epochs) * len(loader))
        rate, rule = loader.sample_rate if poisson_sampling else 1.0, ClipRule.parse(clipping, max_grad_norm)[0]
        if isinstance(self.ledger, DurableLedger):  # σ depends on what the file holds by now.
            rank_agreement.open_ledger(Wrapped(module).ranks(), self.ledger)
        private = self.make_private(
            module=module,
            optimizer=optimizer,
            data_loader=data_loader,
            noise_multiplier=self._calibrate(target_epsilon, target_delta, rate, steps, rule),
            max_grad_norm=max_grad_norm,
            batch_first=batch_first,
            loss_reduction=loss_reduction,
            poisson_sampling=poisson_sampling,
            clipping=clipping,
            noise_generator=noise_generator,
            max_physical_batch_size=max_physical_batch_size,
        )
        self._plan = _Plan(target_epsilon, target_delta, rate, steps)
        self._run.planned_end = self.accountant.steps + steps
        return private

    def _calibrate(self, epsilon: float, delta: float, sample_rate: float, steps: int, rule: ClipRule) -> float:
        """Return the least σ for which the ledger is within (`epsilon`, `delta`) after `steps` more."""
        spent = self.get_epsilon(check_delta(delta, "target_delta"))
        if spent > check_positive("target_epsilon", epsilon):
            raise InvalidArgumentError(
                f"The ledger's {self.accountant.steps} steps have already spent ε = {spent:.6g} at δ = {delta:g}, "
                f"which leaves nothing of target_epsilon={epsilon:g}. Stop training, or raise target_epsilon."
            )
        charged = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=steps,
            accountant=self.accountant.mechanism,
            history=self.accountant.history,
        )
        return charged if rule.noise_discount == 1 else charged / rule.noise_discount * (1 + 1e-12)

    def _keep_to_plan(self, state: Mapping[str, Any], optimizer: DPOptimizer | None) -> None:
        """After loading `state`, raise σ if the steps that a crash has lost would take the run past its target."""
        plan = self._plan
        if plan is None or optimizer is None:
            return
        saved_steps = Ledger.from_state_dict(state["ledger"]).accountant.steps
        remaining = (state["run"].get("planned_end") or plan.steps) - saved_steps
        self._run.planned_end = self.accountant.steps + remaining
        lost = self.accountant.steps - saved_steps
        if not isinstance(self.ledger, DurableLedger) or lost <= 0 or remaining <= 0:
            return
        try:
            needed = self._calibrate(plan.epsilon, plan.delta, plan.sample_rate, remaining, optimizer._rule)
        except InvalidArgumentError:
            message = (
                f"The {lost} steps since this checkpoint stay spent, so any more would exceed "
                f"target_epsilon={plan.epsilon:g}. Stop training here, or give the engine a max_epsilon."
            )
            warnings.warn(message, PrivacyWarning, stacklevel=3)
        else:
            optimizer.noise_multiplier = max(optimizer.noise_multiplier, needed)

    def get_epsilon(self, delta: float) -> float:
        """Return an upper bound on the ε that all steps so far have spent."""
        return self.accountant.get_epsilon(delta)

    def report(self, delta: float) -> PrivacyReport:
        """Return the guarantee at `delta`, with what it rests on and what it leaves out."""
        note_report(self.ledger)
        if isinstance(self.ledger, DurableLedger):
            self.ledger.settle()  # So that `dpgrad report` on the file says the same.
        report = PrivacyReport.from_ledger(self.ledger, delta)
        # Not in the ledger, because a loop that logs a report will go on to finish the draw.
        return replace(report, warnings=(*report.warnings, WITHIN_DRAW)) if is_within_draw(self.ledger) else report

    def detach(self, module: Model) -> Model:
        """Return `module` as an ordinary model again. Its private optimizer refuses to step; the ledger stays."""
        note_report(self.ledger)
        Wrapped(module).detach()
        if isinstance(self.ledger, DurableLedger):
            self.ledger.close()
        return module

    def save_checkpoint(
        self,
        *,
        path: checkpoints.File,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        lr_scheduler: Any = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model, the ledger and whatever else is given, atomically. `checkpoint_dict` adds plain values."""
        schedulers = {"lr": lr_scheduler, "noise": noise_scheduler, "grad_clip": grad_clip_scheduler}
        training = checkpoints.CheckpointContents(self.ledger, self._run, optimizer, schedulers, Wrapped(module).model)
        checkpoints.save(path, training, checkpoint_dict or {})

    def load_checkpoint(
        self,
        *,
        path: checkpoints.File,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        lr_scheduler: Any = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
    ) -> dict[str, Any]:
        """Restore what `save_checkpoint` wrote, and return the file's contents. If this raises, nothing has changed.

        Going back to an earlier point of this engine's own run restores weights and schedules, but what the ledger
        has recorded stays spent. So does everything in the file at `ledger_path`.
        """
        schedulers = {"lr": lr_scheduler, "noise": noise_scheduler, "grad_clip": grad_clip_scheduler}
        training = checkpoints.CheckpointContents(self.ledger, self._run, optimizer, schedulers, Wrapped(module).model)
        state = checkpoints.load(path, training)
        self._keep_to_plan(state, optimizer)
        return state

    def state_dict(self, optimizer: DPOptimizer) -> dict[str, Any]:
        """Return, for a checkpoint of your own, the ledger, σ, C, their schedules and the place in the epoch."""
        return RunState(self.ledger, self._run, optimizer, {}).state()

    def load_state_dict(self, state_dict: Mapping[str, Any], optimizer: DPOptimizer) -> None:
        """Restore what `state_dict` returned, as `load_checkpoint` would."""
        RunState(self.ledger, self._run, optimizer, {}).load(state_dict, "this state")
        self._keep_to_plan(state_dict, optimizer)
