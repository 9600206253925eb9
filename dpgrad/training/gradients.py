"""Collecting the per-record gradients that a backward pass has left on an optimizer's parameters."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.optim import Optimizer

from dpgrad.capture.parameters import (
    DIFFERENT_BATCHES,
    Conventions,
    TrackedParameter,
    find_tracked,
    sharing_models,
    unclaimed_parameters,
)
from dpgrad.capture.part_losses import Verdict, judge_parts
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.shared.settling import settle_shared
from dpgrad.data.filler import UNCHECKED_PADDING
from dpgrad.data.loader_pass import SKIPPED
from dpgrad.errors import DpgradError
from dpgrad.mechanisms.packing import ScaledGrads
from dpgrad.tracing.remarks import UNCHECKED, unchecked
from dpgrad.tracing.tags import Batch
from dpgrad.training.unused_gradients import got_gradients, note_step

CLEARED = (
    "A drawn batch's gradients were cleared before its step, so that step added noise alone. If that depends on the "
    "batch's size or its records, ε does not cover it. Call zero_grad() before backward(), or after step()."
)


@dataclass(eq=False)
class Gradients:
    """What one call of `step` finds."""

    pending: dict[TrackedParameter, PendingGrad]
    #: The batch that they are of, as the model saw it. None if there are no gradients.
    batch: Batch | None
    #: The batch whose gradients each model has got last, even if they have been cleared since.
    differentiated: list[Batch]

    @cached_property
    def _verdict(self) -> Verdict:
        return judge_parts(self.pending, self.batch)

    def were_cleared(self, drawn: Batch | None) -> bool:
        """Return whether a backward pass has run on the records of `drawn`, and nothing is left of it."""
        return self.batch is None and drawn is not None and drawn.size > 0 and drawn in self.differentiated

    def remark(self, drawn: Batch | None) -> str | None:
        """Return what the report must say about these gradients, which were taken for those of `drawn`."""
        if drawn is None or not drawn.size:
            return None
        if self.batch is None:
            # A loop that has read the batch may have found that no record in it has a loss.
            looked_at = drawn.used or drawn.piece.opaque
            is_poisson = drawn.piece.draw.sample_rate is not None
            return SKIPPED if is_poisson and not looked_at else None
        if not self.batch.anonymous:
            remark = next((grad.remark for grad in self.pending.values() if grad.remark is not None), None)
            remark = remark or self._verdict.remark
            # The loader decides, and not this batch's padding, so that all steps give the same line.
            if remark is not None and remark.startswith(UNCHECKED) and drawn.piece.draw.source.progress.pads:
                return f"{remark} {UNCHECKED_PADDING}"
            return remark
        # A gradient's own remark would give the same cause in other words, on some steps only.
        matched = "the model's input was matched to a drawn batch by its size alone"
        if drawn.left is not None:
            return unchecked(f"{drawn.left}, and {matched}")
        if drawn.has_text:
            return unchecked(f"the loader yields text, which cannot be traced, and {matched}")
        return unchecked(matched)

    def take(self, trainable: list[Tensor], unscale: Tensor | int) -> ScaledGrads:
        """Take the gradients off their parameters, which must be `trainable`. `unscale` undoes a GradScaler's scale."""
        expected = set(map(id, trainable))
        # Gradients are packed together only if they share one object as their scale.
        scales: dict[int, Tensor | int] = {}
        grads: ScaledGrads = {}
        corrections = self._verdict.corrections
        for tracked, pending in self.pending.items():
            if id(tracked.parameter) not in expected:
                raise DpgradError(f"{tracked.name} was frozen or unfrozen within a step. Do that between steps.")
            taken = tracked.take(pending, self.batch, corrections)
            if taken is not None:
                sample_grads, factor = taken
                if factor not in scales:
                    scales[factor] = factor * unscale
                grads[tracked.parameter] = sample_grads, scales[factor]
            tracked.discard()
        return grads


class ClaimedParameters:
    """A private optimizer's parameters as they are now. Looking at them claims their gradients for that optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._all = [p for group in optimizer.param_groups for p in group["params"]]
        #: For each of those, its `TrackedParameter`, or None if it is in no private model.
        self._found = list(map(find_tracked, self._all))
        self._tracked = [tracked for tracked in self._found if tracked is not None]
        claim = weakref.ref(optimizer)
        for tracked in self._tracked:
            tracked.claim = claim
        #: The private models that the parameters are in. A model is known by its `Conventions`.
        self.models: list[Conventions] = list({tracked.conventions: None for tracked in self._tracked})

    def collect(self, applied: Mapping[int, "weakref.ref[Tensor]"]) -> Gradients:
        """Return the gradients for a step, or raise if any cannot be attributed to the records of one batch.

        `applied` has the noisy gradients of the last step, which may still be in `p.grad`, by the `id` of `p`.
        """
        if not sharing_models.isdisjoint(self.models):
            settle_shared(self._tracked)
        differentiated = got_gradients(self.models)
        note_step(self.models)
        pending: dict[TrackedParameter, PendingGrad] = {}
        batch = None
        for p, tracked in zip(self._all, self._found, strict=True):
            grad = p.grad
            if tracked is None:
                if p.requires_grad or grad is not None:
                    raise _outside_the_model(p)
            elif isinstance(grad, PendingGrad):
                problem = grad.problem(tracked.name)
                if problem:
                    raise DpgradError(problem)
                if grad.batch is not None:
                    pending[tracked] = grad
                    if grad.batch is not batch:
                        batch = _joined(batch, grad.batch)
            elif grad is not None and (id(p) not in applied or applied[id(p)]() is not grad):
                raise _set_by_hand(tracked.name)
        return Gradients(pending, batch, differentiated)

    def batches(self) -> list[Batch]:
        """Return the batch of each gradient that is waiting for a step."""
        grads = [p.grad for p in self._all]
        return [grad.batch for grad in grads if isinstance(grad, PendingGrad) and grad.batch is not None]

    def discard(self) -> None:
        """Drop the per-record gradients, also those of the models' parameters that are in no private optimizer."""
        for tracked in (*self._tracked, *unclaimed_parameters(self.models)):
            tracked.discard()


def _joined(so_far: Batch | None, batch: Batch) -> Batch:
    joined = batch if so_far is None else so_far.join_for_step(batch)
    if joined is None:
        assert so_far is not None
        raise DpgradError(DIFFERENT_BATCHES.format(so_far.size, batch.size))
    return joined


def _outside_the_model(parameter: Tensor) -> DpgradError:
    return DpgradError(
        f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is not in a private model. "
        "Make it part of the module that is passed to make_private, or freeze it."
    )


def _set_by_hand(name: str) -> DpgradError:
    return DpgradError(
        f"{name}.grad was set by something other than the private backward pass, and cannot be "
        "attributed to records. Leave p.grad alone, and pass a penalty to optimizer.add_penalty(). "
        "Give tools that step on made-up gradients, such as torch.distributed.checkpoint, "
        "optimizer.original_optimizer."
    )
