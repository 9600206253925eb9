"""The optimizer that clips, adds noise and then takes the user's own optimizer's step."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from dpgrad._base.checks import finite_number
from dpgrad.capture.other_optimizers import watch_other_optimizers
from dpgrad.capture.parameters import (
    DIFFERENT_BATCHES,
    Conventions,
    TrackedParameter,
    find_tracked,
    unclaimed_parameters,
)
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.sources import penalty_grads
from dpgrad.capture.user_hooks import run_deferred
from dpgrad.data.draws import Draw
from dpgrad.data.loader_pass import DROPPED, SKIPPED, tick
from dpgrad.data.progress import Progress
from dpgrad.distributed.ranks import ALONE, SEVERAL_RANKS, Ranks, world_size
from dpgrad.distributed.shards import from_shard, shard_of
from dpgrad.errors import DpgradError, InvalidArgumentError, PrivacyWarning
from dpgrad.mechanisms.clipping import AdaptiveClipping, ClippedSum, ClipRule
from dpgrad.mechanisms.randomness import Randomness, create_randomness
from dpgrad.mechanisms.release import add_noise, narrowed
from dpgrad.tracing.doubts import unchecked
from dpgrad.tracing.state_writes import refuse_private_state
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.unwinding import undoing, unwinding
from dpgrad.training.grad_scaler import OverflowWatch, discount_piece, take_scale
from dpgrad.training.ledger_keeper import LedgerKeeper, Origin, charge, home_of, identify, set_home
from dpgrad.training.unused_gradients import got_gradients, note_step, watch_for_steps

_FINITE_CHECK_PERIOD = 64  # Looking at the norms stalls a GPU.
_CLEARED = (
    "A drawn batch's gradients were cleared before its step, so that step added noise alone. If that depends on the "
    "batch's size or its records, ε does not cover it. Call zero_grad() before backward(), or after step()."
)
_NOT_THE_RANKS_OPTIMIZER = (
    "This is not the optimizer that make_private returned, so it cannot add up the ranks' sums, and each rank would "
    "release its own update. To change the optimizer, call make_private again on the same engine."
)


@dataclass
class _LogicalStep:
    """The clipped sum so far of a draw that may arrive in pieces."""

    clipped: ClippedSum
    draw: Draw | None
    rates: list[float]
    pieces: int = 0
    #: Whether the report has been told what is in doubt about this step.
    remarked: bool = False
    penalty: dict[Tensor, Tensor] = field(default_factory=dict)


def _models(tracked_parameters: dict[Tensor, TrackedParameter | None]) -> list[Conventions]:
    """Return what stands for each wrapped model that has one of `tracked_parameters`."""
    return list({tracked.conventions: None for tracked in tracked_parameters.values() if tracked is not None})


def _remark(pending: dict[TrackedParameter, PendingGrad], seen: Batch | None, drawn: Batch | None) -> str | None:
    """Return what the report must say about gradients of the batch `seen`, which were taken for those of `drawn`."""
    if drawn is None or not drawn.size:
        return None
    if seen is None:
        # A loop that has read the batch may have found that no record in it has a loss.
        looked_at = drawn.used or drawn.piece.opaque
        return None if looked_at or drawn.piece.draw.sample_rate is None else SKIPPED
    if not seen.anonymous:
        return next((grad.remark for grad in pending.values() if grad.remark is not None), None)
    # A gradient's own remark would give the same cause in other words, on some steps only.
    matched = "the model's input was matched to a drawn batch by its size alone"
    if drawn.left is not None:
        return unchecked(f"{drawn.left}, and {matched}")
    if drawn.has_text:
        return unchecked(f"the loader yields text, which cannot be traced, and {matched}")
    return unchecked(matched)


class DPOptimizer(Optimizer):
    """Wraps any optimizer of a model that `make_private` or `GradSampleModule` has wrapped.

    `step` clips each record's gradient to `max_grad_norm`, adds noise of `noise_multiplier` times that to the sum,
    divides by `expected_batch_size` (for a mean loss), and applies the result. A step on an engine's model or draws is
    charged to that engine, and takes its noise from it.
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
        self._randomness: Randomness = create_randomness(secure_mode, generator)
        self._schedulers: dict[str, Any] = {}
        self._steps = 0
        self._overflows = OverflowWatch()
        self._reset()
        watch_other_optimizers()

    def _reset(self) -> None:
        #: Whether the last call of `step` changed the weights, and was not one more piece of a large batch.
        self.released = False
        #: Set only in the optimizer that `make_private` returned.
        self._supervisor: LedgerKeeper | None = None
        #: The engine's loader that it last trained on, if `make_private` did not return it.
        self._adopted: Progress | None = None
        self._created = tick()
        #: The draw that the running call of `step` works on.
        self._current: Draw | None = None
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
        of_this_run = ("_supervisor", "_adopted", "_ranks", "_penalty", "_applied")
        # A partial sum has no noise, and the others show how many pieces the draws came in.
        private = ("_logical", "_current", "_created", "released")
        dropped = (*of_this_run, *private, "step")  # `step` is there if a scheduler has wrapped it.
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
        try:
            unwinding(self._zero_grad, set_to_none)
        except KeyboardInterrupt:  # Gradients that are half cleared would join the next batch's.
            self._zero_grad(set_to_none)
            raise

    def _zero_grad(self, set_to_none: bool) -> None:
        self._discard(self._tracked_parameters())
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
        entries = len(self.original_optimizer.state)
        try:
            unwinding(self._step)
        except BaseException as error:
            self._recover(error, entries)
            raise
        return loss

    def _step(self) -> None:
        device = self.param_groups[0]["params"][0].device.type
        # Not torch.autocast, which stays in force if Ctrl-C comes just before its exit.
        with torch.no_grad(), undoing(partial(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))):
            torch.set_autocast_enabled(device, False)
            self._accumulate()
        if self.released:
            self._update_weights()

    def _update_weights(self) -> None:
        if isinstance(self.original_optimizer, LBFGS):
            # L-BFGS insists on a closure. Given the same value twice, it stops after one iteration.
            self.original_optimizer.step(lambda: 0.0)  # type: ignore[no-untyped-call]
        else:
            self.original_optimizer.step()

    def _recover(self, error: BaseException, state_entries: int) -> None:
        """Leave nothing of a step that `error` has ended for the next one to find."""
        interrupted = isinstance(error, KeyboardInterrupt)
        if interrupted:
            batches = [p.grad.batch for p in self._tracked_parameters() if isinstance(p.grad, PendingGrad)]
            for draw in (self._current, *(batch.piece.draw for batch in batches if batch and batch.piece)):
                if draw is not None:
                    draw.given_up = True
            self._abandon()
        self._logical, self._penalty, self._current = None, {}, None
        self._discard(self._tracked_parameters())
        if interrupted:
            # The wrapped optimizer may have been setting up a parameter's state, and would take it for complete.
            state = self.original_optimizer.state
            for p in list(state)[state_entries:]:
                del state[p]

    def _attach(self, supervisor: LedgerKeeper, randomness: Randomness, ranks: Ranks) -> None:
        self._supervisor, self._randomness, self._ranks = supervisor, randomness, ranks
        progress = supervisor.open_account(randomness)
        for model in _models(self._tracked_parameters()):
            set_home(model, progress)
            watch_for_steps(model, progress)

    def _abandon(self) -> None:
        """Drop the partial sum without a remark, for a reason that does not depend on the draw."""
        if self._logical is not None and self._logical.draw is not None:
            self._logical.draw.given_up = True
        self._logical, self._penalty = None, {}

    def _drop_partial_sum(self) -> None:
        """Drop the partial sum because the loop has moved on, and report that."""
        draw = None if self._logical is None else self._logical.draw
        self._logical, self._penalty = None, {}
        if draw is not None and not draw.given_up:
            draw.note_broken(DROPPED)

    @property
    def _between_pieces(self) -> bool:
        draw = None if self._logical is None else self._logical.draw
        return draw is not None and not (draw.abandoned or draw.given_up)

    def _tracked_parameters(self) -> dict[Tensor, TrackedParameter | None]:
        tracked_parameters = {p: find_tracked(p) for group in self.param_groups for p in group["params"]}
        claim = weakref.ref(self)
        for tracked in filter(None, tracked_parameters.values()):
            tracked.claim = claim
        return tracked_parameters

    def _discard(self, tracked_parameters: dict[Tensor, TrackedParameter | None]) -> None:
        own = [tracked for tracked in tracked_parameters.values() if tracked is not None]
        for tracked in (*own, *unclaimed_parameters(own)):
            tracked.discard()

    def _pending(
        self, tracked_parameters: dict[Tensor, TrackedParameter | None]
    ) -> tuple[dict[TrackedParameter, PendingGrad], Batch | None]:
        """Return the gradients that the backward pass left, and their batch."""
        found, batch = {}, None
        for p, tracked in tracked_parameters.items():
            grad = p.grad
            if tracked is None:
                if p.requires_grad or grad is not None:
                    raise DpgradError(
                        f"The optimizer has a parameter of shape {tuple(p.shape)} that is not in a private model. "
                        "Make it part of the module that is passed to make_private, or freeze it."
                    )
            elif isinstance(grad, PendingGrad):
                if fault := grad.problem(tracked.name):
                    raise DpgradError(fault)
                if grad.batch is not None:
                    found[tracked], joined = grad, grad.batch if batch is None else batch.join(grad.batch)
                    if joined is None:
                        raise DpgradError(DIFFERENT_BATCHES.format(batch and batch.size, grad.batch.size))
                    batch = joined
            elif grad is not None and (p not in self._applied or self._applied[p]() is not grad):
                raise DpgradError(
                    f"{tracked.name}.grad was set by something other than the private backward pass, and cannot be "
                    "attributed to records. Leave p.grad alone, and pass a penalty to optimizer.add_penalty(). "
                    "Give tools that step on made-up gradients, such as torch.distributed.checkpoint, "
                    "optimizer.original_optimizer."
                )
        return found, batch

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.param_groups]

    def _identify(self, tracked_parameters: dict[Tensor, TrackedParameter | None], seen: Batch | None) -> Origin:
        """Return where gradients of the batch `seen` came from, and which engines must be charged for them."""
        if self._supervisor is not None:
            return identify(seen, self._supervisor.loader._progress, self._created)
        home = home_of(_models(tracked_parameters), self._adopted)
        if world_size() > 1:
            raise DpgradError(SEVERAL_RANKS if home is None else _NOT_THE_RANKS_OPTIMIZER)
        origin = identify(seen, home, self._created)
        if origin.payers:
            self._adopted = origin.payers[0]
        return origin

    def _begin(self, draw: Draw | None) -> _LogicalStep:
        """Return a new logical step, in place of any that was left unfinished."""
        earlier = None if self._logical is None else self._logical.draw
        if earlier is not None and earlier is not draw and not earlier.given_up:
            earlier.note_broken(DROPPED)
        if draw is not None:
            draw.given_up = False
        bound = finite_number("optimizer.max_grad_norm", self.max_grad_norm)
        divisor = finite_number("expected_batch_size", self.expected_batch_size) if self.loss_reduction == "mean" else 1
        clipped = ClippedSum(self._rule, self._rule.groups(self.param_groups), bound, divisor)
        return _LogicalStep(clipped, draw, self._rates())

    def _continue(self, origin: Origin) -> _LogicalStep:
        """Return the logical step that the batch belongs to."""
        piece, logical = origin.piece, self._logical
        if piece is None or piece.number == 0:
            return self._begin(None if piece is None else piece.draw)
        if (
            logical is None
            or logical.draw is None
            or logical.draw not in (piece.draw, piece.draw.mistaken_for)
            or logical.pieces != piece.number
        ):
            raise DpgradError(
                "A piece of a large batch was skipped or repeated, so its partial sum has been discarded. "
                "Call backward() and optimizer.step() once for every batch that the loader yields."
            )
        logical.draw = piece.draw
        if self._rates() != logical.rates:
            origin.note_broken(
                "The learning rate changed between the pieces of one batch, so it depends on how many records were "
                "drawn. Step a scheduler only `if optimizer.released`."
            )
        return logical

    def _accumulate(self) -> None:
        """Add the batch to its logical step, and release that if it is now whole."""
        if self._supervisor is not None and self._ranks is ALONE and world_size() > 1:
            raise DpgradError(SEVERAL_RANKS)
        tracked_parameters = self._tracked_parameters()
        models = _models(tracked_parameters)
        differentiated = got_gradients(models)
        note_step(models)
        pending, seen = self._pending(tracked_parameters)
        origin = self._identify(tracked_parameters, seen)
        piece = origin.piece
        self._current = None if piece is None else piece.draw
        # After an interrupt, the rest of the draw has no sum to join.
        if piece is None or piece.number == 0 or not piece.draw.given_up:
            logical = self._logical = self._continue(origin)
            origin.note_step()
            if seen is None and origin.batch is not None and origin.batch.size and origin.batch in differentiated:
                origin.note_broken(_CLEARED)
            if logical.draw is not None and not logical.remarked and (remark := _remark(pending, seen, origin.batch)):
                logical.remarked = True
                origin.note_broken(remark)
            back_off = self._add(logical, pending)
            if piece is None or piece.last:
                self._logical = None
                self._release(logical, origin, back_off)
            elif back_off is not None:
                discount_piece()
        self._discard(tracked_parameters)
        self._current = None

    def _add(self, logical: _LogicalStep, pending: dict[TrackedParameter, PendingGrad]) -> Tensor | None:
        """Clip the batch's gradients into `logical`. Return the flag that tells a GradScaler to back off, if any."""
        trainable, grads = set(logical.clipped.parameters), {}
        unscale, back_off = take_scale(list(pending.values()), vars(self).get("grad_scale"))
        scale = cache(lambda factor: factor * unscale)  # Gradients are packed together if they share this object.
        for tracked, grad in pending.items():
            if tracked.parameter not in trainable:
                raise DpgradError(f"{tracked.name} was frozen or unfrozen within a step. Do that between steps.")
            if taken := tracked.take(grad):
                grads[tracked.parameter] = taken[0], scale(taken[1])
            tracked.discard()
        finite = logical.clipped.add(grads)
        if finite is not None and (finite.is_cpu or self._steps % _FINITE_CHECK_PERIOD == 0) and not finite.all():
            message = "A record's gradient was not finite, so it added nothing. With a GradScaler, lower init_scale."
            warnings.warn(message, PrivacyWarning, stacklevel=4)
        logical.pieces += 1
        logical.penalty, self._penalty = self._penalty or logical.penalty, {}
        return back_off

    def _release(self, logical: _LogicalStep, origin: Origin, back_off: Tensor | None) -> None:
        """Charge the step, add its noise, and put the result in `p.grad`."""
        refuse_private_state(set(logical.clipped.parameters))
        noise_multiplier = finite_number("optimizer.noise_multiplier", self.noise_multiplier, zero=True)
        update = {"the learning rates": self._rates(), "the number of penalised parameters": len(logical.penalty)}
        try:
            randomness = charge(origin, logical.clipped, noise_multiplier, update, self._randomness)
        except Exception:
            if logical.draw is not None:  # Neither a spent budget nor a full disk depends on its records.
                logical.draw.given_up = True
            raise
        release = add_noise(logical.clipped, noise_multiplier, randomness, self._ranks)
        for p, grad in release.grads.items():
            grad = narrowed(grad.add_(logical.penalty[p]) if p in logical.penalty else grad, p.dtype)
            grad = run_deferred(p, from_shard(grad, p))
            grad = grad.to_sparse(1) if isinstance(self.original_optimizer, SparseAdam) else grad
            p.grad, self._applied[p] = grad, weakref.ref(grad)
        if back_off is not None:
            back_off.fill_(self._overflows.should_back_off(float(release.dropped), noise_multiplier))
        if self._rule.adaptive and release.centred_count is not None and self.expected_batch_size:
            share = float(release.centred_count) / self.expected_batch_size + 0.5
            self.max_grad_norm = self._rule.adaptive._next_norm(logical.clipped.bound, share)
        self._steps += 1
        self.released = True
