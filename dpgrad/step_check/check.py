"""Measuring how far one record moves the clipped sum of a user's own training step.

The verdict comes from the gradients alone. `step_trials` chooses neighbouring batches of `step_records`, `step_runs`
runs the loop body on them inside `step_sandbox`, and `step_gradients` compares the results.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from dpgrad._base.checks import finite_number
from dpgrad.capture.parameters import Conventions, find_tracked
from dpgrad.capture.validation import ModuleValidator
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.models.wrappers import Wrapped
from dpgrad.step_check.messages import describe_fault
from dpgrad.step_check.records import Records
from dpgrad.step_check.runs import Runner
from dpgrad.step_check.sandbox import sandbox
from dpgrad.step_check.search import FaultSearch, Outcome
from dpgrad.tracing.unwinding import unwinding


@dataclass(frozen=True, repr=False)
class StepVerification:
    """A passed check."""

    #: The farthest that adding or removing one record moved the clipped sum, in units of the clipping norm.
    multiple: float
    #: How many pairs of batches were compared.
    pairs: int
    #: The size of the largest batch.
    records: int

    def __repr__(self) -> str:
        return (
            f"Passed: one record moved the clipped sum by at most {self.multiple:.2f} C, and left the other records' "
            f"gradients as they were, in {self.pairs} pairs of batches of up to {self.records} records."
        )


def _declared(model: nn.Module) -> tuple[Conventions, float | None]:
    """Return the conventions and the clipping norm that a model was made private with, or else the defaults."""
    for tracked in filter(None, map(find_tracked, model.parameters())):
        if tracked.parameter.requires_grad:
            return tracked.conventions, getattr(tracked.claim(), "max_grad_norm", None)
    return Conventions(True, "mean"), None


def _check_arguments(model: nn.Module, step: Any) -> None:
    if not isinstance(model, nn.Module) or any(map(is_lazy, model.parameters())):
        ModuleValidator.validate(model, strict=True)
    if any(map(is_sharded, model.parameters())):
        raise InvalidArgumentError("verify_step needs whole parameters. Call it before fully_shard.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InvalidArgumentError("verify_step needs a model with a trainable parameter.")
    if not callable(step):
        raise InvalidArgumentError(f"step must be a function of (model, batch), not {type(step).__name__}.")


def verify_step(
    model: nn.Module,
    data_loader: DataLoader[Any],
    step: Callable[[Any, Any], Any],
    *,
    max_grad_norm: float | None = None,
    loss_reduction: str | None = None,
    batch_first: bool | None = None,
) -> StepVerification:
    """Raise `DpgradError`, with the measured multiple of C, if one record changes what the others add to a step.

    `step(model, batch)` is the loop body, up to and including `backward()`. It is run without noise on neighbouring
    batches from the dataset and the collate function of `data_loader`, so give it made-up or public records.
    `max_grad_norm`, `loss_reduction` and `batch_first` are as for `make_private`, and default to those of a private
    model. Clipping norms near the records' own norms are always tried as well. Nothing is charged or changed.
    """
    wrapped = Wrapped(model)
    _check_arguments(wrapped.model, step)
    declared, bound = _declared(wrapped.model)
    conventions = Conventions(
        declared.batch_first if batch_first is None else batch_first,
        declared.loss_reduction if loss_reduction is None else loss_reduction,
    )
    if max_grad_norm is not None:
        bound = finite_number("max_grad_norm", max_grad_norm)

    def search() -> tuple[Runner, FaultSearch, Outcome | None]:
        no_sync = nullcontext() if wrapped.replicas is None else wrapped.replicas.no_sync()
        with sandbox(wrapped.model) as weights, no_sync:
            records = Records(data_loader)
            runner = Runner(wrapped.model, weights, lambda batch: step(model, batch), records, conventions)
            check = FaultSearch(runner, records, bound)
            return runner, check, check.find_fault()

    runner, check, fault = unwinding(search)
    if fault is not None:
        refused = "" if check.refusal is None else f" Training refuses this loop too: {check.refusal}"
        raise DpgradError(describe_fault(fault, conventions.loss_reduction) + refused)
    if check.refusal is not None:
        raise DpgradError(f"No record was seen to change another, but training refuses this loop: {check.refusal}")
    return _summary(check.passed, runner)


def _summary(passed: list[Outcome], runner: Runner) -> StepVerification:
    if passed and not runner.saw_backward:
        raise InvalidArgumentError(
            "`step` left no gradient in the model. It must call backward() on a loss of the model that it is given, "
            "and not clear the gradients afterwards."
        )
    added = [outcome for outcome in passed if not outcome.trial.alone and not outcome.trial.replaced]
    if not any(outcome.multiple for outcome in added):
        raise InvalidArgumentError(
            "verify_step found nothing to compare, because no batch gave gradients that are finite and not all zero. "
            "Check that the loop trains on these records."
        )
    multiple = max(outcome.own_multiple for outcome in added)
    return StepVerification(multiple, len(passed), max(len(outcome.trial.after) for outcome in passed))
