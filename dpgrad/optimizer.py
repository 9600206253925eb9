"""The optimizer that clips, adds noise and then takes the user's own optimizer's step."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from dpgrad.arguments import finite_number
from dpgrad.capture.hooks import run_deferred
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.slots import DIFFERENT_BATCHES, Conventions, Slot, slot_of, unclaimed_slots
from dpgrad.capture.sources import penalty_grads
from dpgrad.clipping import AdaptiveClipping, ClippedSum, ClipRule
from dpgrad.distributed.ranks import ALONE, SEVERAL_RANKS, Ranks, world_size
from dpgrad.distributed.shards import from_shard, shard_of
from dpgrad.errors import DpgradError, InvalidArgumentError, PrivacyWarning
from dpgrad.loss_scaling import OverflowWatch, discount_piece, take_scale
from dpgrad.other_optimizers import watch_other_optimizers
from dpgrad.randomness import Randomness, create_randomness
from dpgrad.release import add_noise, narrowed
from dpgrad.sampling import Draw
from dpgrad.tracing.doubts import unchecked
from dpgrad.tracing.state import refuse_private_state
from dpgrad.tracing.tags import Batch

_FINITE_CHECK_PERIOD = 64  # Looking at the norms stalls a GPU.


class Supervisor(Protocol):
    """What an engine does about its optimizer's steps."""

    def identify(self, batch: Batch | None) -> Batch | None:
        """Return the drawn batch behind gradients of `batch`, if it is one."""

    def charge(self, clipped: ClippedSum, noise_multiplier: float, draw: Draw | None, update: dict[str, Any]) -> int:
        """Write a step in the ledger and return its number, or raise if it must not be taken."""

    def note_broken(self, text: str) -> None:
        """Warn of, and record, a broken assumption."""


@dataclass
class _LogicalStep:
    """A step whose draw has not been seen whole."""

    clipped: ClippedSum
    draw: Draw | None
    rates: list[float]
    pieces: int = 0
    #: Whether the report has been told what is in doubt about this step.
    remarked: bool = False
    penalty: dict[Tensor, Tensor] = field(default_factory=dict)


def _remark(pending: dict[Slot, PendingGrad], seen: Batch | None, drawn: Batch | None) -> str | None:
    """Return what the report must say about gradients of the batch `seen`, which were taken for those of `drawn`."""
    for grad in pending.values():
        if grad.remark is not None:
            return grad.remark
    if seen is None or drawn is None or not seen.anonymous or not drawn.size:
        return None
    matched = "the model's input was matched to a drawn batch by its size alone"
    if drawn.left is not None:
        return unchecked(f"{drawn.left}, and {matched}")
    if drawn.has_text:
        return unchecked(f"the loader yields text, which cannot be traced, and {matched}")
    return unchecked(matched)


class DPOptimizer(Optimizer):
    """Wraps any optimizer of a model that `make_private` or `GradSampleModule` has wrapped.

    `step` clips each record's gradient to `max_grad_norm`, adds noise of `noise_multiplier` times that to the sum,
    divides by `expected_batch_size` (for a mean loss), and applies the result. Only an engine keeps a ledger.
    """

    # Has a GradScaler leave the unscaling to `step`, and never skip a step because of one record.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | list[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        generator: torch.Generator | None = None,
        secure_mode: bool = False,
        clipping: str | AdaptiveClipping = "flat",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgumentError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
        self.original_optimizer: Optimizer = getattr(optimizer, "original_optimizer", optimizer)
        if any(group.get("line_search_fn") for group in self.param_groups):
            raise DpgradError("A line search reads the loss, which has no noise. Set line_search_fn=None.")
        self._rule, self.max_grad_norm = ClipRule.parse(clipping, max_grad_norm)
        self._rule.groups(self.param_groups)
        self.noise_multiplier = finite_number("noise_multiplier", noise_multiplier, zero=True)
        self.loss_reduction = Conventions(True, loss_reduction).loss_reduction
        if loss_reduction == "mean" or self._rule.adaptive:
            finite_number("expected_batch_size", expected_batch_size)
        self.expected_batch_size = expected_batch_size
        #: Whether the last call of `step` changed the weights, and was not one more piece of a large batch.
        self.released = False
        self._randomness: Randomness = create_randomness(secure_mode, generator)
        self._schedulers: dict[str, Any] = {}
        self._steps = 0
        self._overflows = OverflowWatch()
        self._reset()
        watch_other_optimizers()

    def _reset(self) -> None:
        self._supervisor: Supervisor | None = None
        self._ranks = ALONE
        self._logical: _LogicalStep | None = None
        self._penalty: dict[Tensor, Tensor] = {}
        #: Whether `zero_grad` has been called since the last penalty, so that the next one replaces it.
        self._penalty_is_stale = False
        self._applied: dict[Tensor, weakref.ref[Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "original_optimizer":
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.original_optimizer, name, value)
        else:
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A partial sum has no noise. `step` is there if a scheduler has wrapped it.
        dropped = ("_supervisor", "_ranks", "_logical", "_penalty", "_applied", "step")
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, which depends on noisy gradients only."""
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of the current batch. The pieces of a large batch that were stepped on are kept."""
        self._discard(self._slots())
        self._penalty_is_stale = True
        self.original_optimizer.zero_grad(set_to_none)

    def add_penalty(self, penalty: Tensor) -> None:
        """Add the gradient of `penalty`, a scalar computed from the parameters alone, to the next noisy gradient.

        It is neither clipped nor divided. Called for each piece of a large batch, it still counts once.
        """
        grads = {p: shard_of(grad, p) for p, grad in penalty_grads(penalty).items()}
        if self._penalty_is_stale:
            self._penalty, self._penalty_is_stale = {}, False
        for p, grad in grads.items():
            self._penalty[p] = self._penalty[p] + grad if p in self._penalty else grad

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip and add up the batch's gradients. After the last piece of a draw, add noise and update the weights."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.released = False
        if self._ranks is ALONE and world_size() > 1:
            raise DpgradError(SEVERAL_RANKS)
        slots = self._slots()
        try:
            with torch.no_grad(), torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
                self._accumulate(slots)
        except BaseException:
            self._abandon()
            raise
        finally:
            self._discard(slots)
        if self.released:
            # L-BFGS insists on a closure. Given the same value twice, it stops after one iteration.
            self.original_optimizer.step(*[lambda: 0.0][: isinstance(self.original_optimizer, LBFGS)])
        return loss

    def _attach(self, supervisor: Supervisor, randomness: Randomness, ranks: Ranks) -> None:
        self._supervisor, self._randomness, self._ranks = supervisor, randomness, ranks
        self._slots()

    def _abandon(self) -> None:
        self._logical, self._penalty = None, {}

    @property
    def _between_pieces(self) -> bool:
        draw = None if self._logical is None else self._logical.draw
        return draw is not None and not draw.abandoned

    def _slots(self) -> dict[Tensor, Slot | None]:
        slots = {p: slot_of(p) for group in self.param_groups for p in group["params"]}
        claim = weakref.ref(self)
        for slot in filter(None, slots.values()):
            slot.claim = claim
        return slots

    def _discard(self, slots: dict[Tensor, Slot | None]) -> None:
        own = [slot for slot in slots.values() if slot is not None]
        for slot in (*own, *unclaimed_slots(own)):
            slot.discard()

    def _pending(self, slots: dict[Tensor, Slot | None]) -> tuple[dict[Slot, PendingGrad], Batch | None]:
        """Return the gradients that the backward pass left, and their batch."""
        found, batch = {}, None
        for p, slot in slots.items():
            grad = p.grad
            if slot is None:
                if p.requires_grad or grad is not None:
                    raise DpgradError(
                        f"The optimizer has a parameter of shape {tuple(p.shape)} that is not in a private model. "
                        "Make it part of the module that is passed to make_private, or freeze it."
                    )
            elif isinstance(grad, PendingGrad):
                if fault := grad.problem(slot.name):
                    raise DpgradError(fault)
                if grad.batch is not None:
                    found[slot], joined = grad, grad.batch if batch is None else batch.join(grad.batch)
                    if joined is None:
                        raise DpgradError(DIFFERENT_BATCHES.format(batch and batch.size, grad.batch.size))
                    batch = joined
            elif grad is not None and (p not in self._applied or self._applied[p]() is not grad):
                raise DpgradError(
                    f"{slot.name}.grad was set by something other than the private backward pass, and cannot be "
                    "attributed to records. Leave p.grad alone, and pass a penalty to optimizer.add_penalty(). "
                    "Give tools that step on made-up gradients, such as torch.distributed.checkpoint, "
                    "optimizer.original_optimizer."
                )
        return found, batch

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.param_groups]

    def _continue(self, batch: Batch | None) -> _LogicalStep:
        """Return the logical step that `batch` belongs to."""
        piece = None if batch is None else batch.piece
        rates = self._rates()
        if piece is None or piece.number == 0:
            bound = finite_number("optimizer.max_grad_norm", self.max_grad_norm)
            divisor = (
                finite_number("expected_batch_size", self.expected_batch_size) if self.loss_reduction == "mean" else 1
            )
            clipped = ClippedSum(self._rule, self._rule.groups(self.param_groups), bound, divisor)
            return _LogicalStep(clipped, piece and piece.draw, rates)
        logical = self._logical
        if logical is None or (logical.draw, logical.pieces) != (piece.draw, piece.number):
            raise DpgradError(
                "A piece of a large batch was skipped or repeated, so its partial sum has been discarded. "
                "Call backward() and optimizer.step() once for every batch that the loader yields."
            )
        if rates != logical.rates and self._supervisor is not None:
            self._supervisor.note_broken(
                "The learning rate changed between the pieces of one batch, so it depends on how many records were "
                "drawn. Step a scheduler only `if optimizer.released`."
            )
        return logical

    def _accumulate(self, slots: dict[Tensor, Slot | None]) -> None:
        """Add the batch to its logical step, and release that if it is now whole."""
        pending, seen = self._pending(slots)
        batch = seen if self._supervisor is None else self._supervisor.identify(seen)
        logical = self._logical = self._continue(batch)
        if logical.draw is not None and not logical.remarked and (remark := _remark(pending, seen, batch)):
            logical.remarked = True
            (self._supervisor or logical.draw).note_broken(remark)
        trainable, grads = set(logical.clipped.parameters), {}
        unscale, back_off = take_scale(list(pending.values()), vars(self).get("grad_scale"))
        scale = cache(lambda factor: factor * unscale)  # Gradients are packed together if they share this object.
        for slot, grad in pending.items():
            if slot.parameter not in trainable:
                raise DpgradError(f"{slot.name} was frozen or unfrozen within a step. Do that between steps.")
            if taken := slot.take(grad):
                grads[slot.parameter] = taken[0], scale(taken[1])
            slot.discard()
        finite = logical.clipped.add(grads)
        if finite is not None and (finite.is_cpu or self._steps % _FINITE_CHECK_PERIOD == 0) and not finite.all():
            message = "A record's gradient was not finite, so it added nothing. With a GradScaler, lower init_scale."
            warnings.warn(message, PrivacyWarning, stacklevel=3)
        logical.pieces += 1
        logical.penalty, self._penalty = self._penalty or logical.penalty, {}
        if batch is None or batch.piece is None or batch.piece.last:
            self._logical = None
            refuse_private_state(trainable)
            self._release(logical, back_off)
        elif back_off is not None:
            discount_piece()

    def _release(self, logical: _LogicalStep, back_off: Tensor | None) -> None:
        noise_multiplier = finite_number("optimizer.noise_multiplier", self.noise_multiplier, zero=True)
        if self._supervisor is not None:
            update = {"the learning rates": self._rates(), "the number of penalised parameters": len(logical.penalty)}
            number = self._supervisor.charge(logical.clipped, noise_multiplier, logical.draw, update)
            self._randomness.skip_steps(number)
        release = add_noise(logical.clipped, noise_multiplier, self._randomness, self._ranks)
        for p, grad in release.grads.items():
            grad = narrowed(grad.add_(logical.penalty[p]) if p in logical.penalty else grad, p.dtype)
            grad = run_deferred(p, from_shard(grad, p))
            p.grad = grad.to_sparse(1) if isinstance(self.original_optimizer, SparseAdam) else grad
            self._applied[p] = weakref.ref(p.grad)
        if back_off is not None:
            back_off.fill_(self._overflows.should_back_off(float(release.dropped), noise_multiplier))
        if self._rule.adaptive and release.centred_count is not None and self.expected_batch_size:
            share = float(release.centred_count) / self.expected_batch_size + 0.5
            self.max_grad_norm = self._rule.adaptive._next_norm(logical.clipped.bound, share)
        self._steps += 1
        self.released = True
