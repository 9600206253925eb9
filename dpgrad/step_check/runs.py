"""Running the user's collate function and loop body on one batch, and taking each record's gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function, in_backward, version_of
from dpgrad.capture.parameters import DIFFERENT_BATCHES, Conventions, find_tracked
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.repeatable import SameChance, cuda_devices
from dpgrad.capture.wrapping import wrapped_as
from dpgrad.data.bulk_fetch import Unchecked
from dpgrad.data.loader import DPDataLoader
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import record_chunks, widen
from dpgrad.models.plain_autograd import OneRecord, own_losses_per_record
from dpgrad.step_check.gradients import Gradients, Projection
from dpgrad.step_check.records import Pick, Records
from dpgrad.step_check.sandbox import UpdateInStepError, other_modules_kept, state_kept
from dpgrad.tracing.scope import current
from dpgrad.tracing.tracer import untraced

_TF32_EPSILON = 2.0**-10
# In units of a type's epsilon. Anything below a quarter would be rounded away.
_LEAST_NUDGE = 0.35


class NoResultError(Exception):
    """A batch gave nothing that can be compared."""


@dataclass(frozen=True)
class Setting:
    """Everything that a run depends on, besides its records."""

    seed: int
    #: Whether torch's random draws are replaced by constants.
    fixed: bool
    #: Each (seed, size) multiplies every weight by a random factor that is up to `size` away from 1.
    nudges: tuple[tuple[int, float], ...] = ()


@dataclass
class Run:
    """What a batch gave."""

    gradients: Gradients
    #: Equal for two runs whose random draws had the same values.
    draws: list[Any]


class _Watch(SameChance):
    """Also notes what a run computes."""

    #: How many numbers it computed.
    numbers = 0
    #: The rounding error of the narrowest type in its backward pass, which autocast may have chosen.
    epsilon = 0.0
    #: Whether a single number, such as the loss, was not finite.
    overflowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.binary_cross_entropy.default and args[1].is_cuda:
            # An outlier can be out of range, and on a GPU that is an assertion which ends the process's use of it.
            with disable_torch_function():
                if not all(((values >= 0) & (values <= 1)).all() for values in args[:2]):
                    raise ValueError("binary_cross_entropy needs inputs and targets between 0 and 1.")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        with disable_torch_function():
            for out in tensors_in(result):
                if out.is_floating_point() and not func.is_view:
                    self._note(out)
        return result

    def _note(self, out: Tensor) -> None:
        self.numbers += out.numel()
        if in_backward():
            may_be_tf32 = out.is_cuda and out.dtype is torch.float32
            self.epsilon = max(self.epsilon, _TF32_EPSILON if may_be_tf32 else torch.finfo(out.dtype).eps)
        elif not out.ndim and not out.is_meta:
            with untraced():
                self.overflowed |= not bool(out.isfinite())


class Runner:
    """Runs `step` on batches of `records`, inside a `sandbox` that gave `weights`."""

    def __init__(
        self,
        model: nn.Module,
        weights: dict[Tensor, Tensor],
        step: Callable[[Any], Any],
        records: Records,
        conventions: Conventions,
    ) -> None:
        self._model, self._weights, self._step = model, weights, step
        self._records, self._conventions = records, conventions
        self._trainable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._projection = Projection(self._trainable)
        #: The largest rounding error of any type that the gradients went through.
        self.epsilon = max(torch.finfo(parameter.dtype).eps for parameter in self._trainable)
        #: Whether anything but dropout has been random.
        self.is_random = False
        #: Whether any run has left a gradient.
        self.saw_backward = False
        #: How many numbers the last run computed for each record.
        self.numbers_per_record = 0

    @contextmanager
    def _fresh(self, setting: Setting, size: int) -> Iterator[_Watch]:
        """Start from the user's own weights and buffers, whatever an earlier run did."""
        for parameter, values in self._weights.items():
            parameter.data, parameter.grad = values.clone(), None
        for seed, amount in setting.nudges:
            generator = torch.Generator().manual_seed(seed)
            for parameter in self._trainable:
                factors = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
                reach = max(amount, _LEAST_NUDGE * torch.finfo(parameter.dtype).eps)
                factors.uniform_(-reach, reach, generator=generator)
                parameter.data.addcmul_(parameter.data, factors.to(parameter))
        torch.clear_autocast_cache()
        current.numbers = ()
        watch = _Watch(setting.seed, setting.fixed, cuda_devices(self._model))
        try:
            with state_kept(self._model), other_modules_kept(self._model):
                yield watch
        finally:
            self.epsilon = max(self.epsilon, watch.epsilon)
            self.is_random |= watch.is_random
            self.numbers_per_record = watch.numbers // size

    def _call_step(self, batch: Any, watch: _Watch) -> bool:
        """Run the loop body, and return whether it left any gradient."""
        with watch.stage(1):
            self._step(batch)
        has_gradient = any(parameter.grad is not None for parameter in self._trainable)
        if watch.overflowed and not has_gradient:
            raise NoResultError("the loss was not finite")
        self.saw_backward |= has_gradient
        return has_gradient

    def private(self, picks: Sequence[Pick], setting: Setting) -> Run:
        """Return the gradients that private training would clip. This raises whatever dpgrad would refuse there."""
        with self._fresh(setting, len(picks)) as watch, wrapped_as(self._model, self._conventions):

            def collate(rows: list[Any]) -> Any:
                watch.draws.clear()  # The loader also collates batches of its own, to learn their layout.
                with watch.stage(0):
                    return self._records.collate(rows)

            rows: Any = self._records.fetch(picks)
            for batch in DPDataLoader(rows, sample_rate=1.0, collate_fn=Unchecked(collate)):
                self._call_step(batch, watch)
            with torch.no_grad():
                return Run(self._captured(len(picks)), watch.draws)

    def _captured(self, records: int) -> Gradients:
        taken, batch = {}, None
        for parameter in self._trainable:
            tracked, pending = find_tracked(parameter), parameter.grad
            if tracked is None or pending is None:
                continue
            if not isinstance(pending, PendingGrad):
                raise DpgradError(f"`step` sets {tracked.name}.grad itself, which cannot be attributed to records.")
            if problem := pending.problem(tracked.name):
                raise DpgradError(problem)
            if pending.batch is not None and (found := tracked.take(pending)):
                if batch is not None and batch.join(pending.batch) is None:
                    raise DpgradError(DIFFERENT_BATCHES.format(batch.size, pending.batch.size))
                taken[parameter], batch = found, pending.batch
        size = records if batch is None else batch.size
        gradients = Gradients(size, self._projection)
        for parameter, (grads, factor) in taken.items():
            squares = grads.squared_norms() * factor**2
            for chunk in record_chunks(size, parameter.numel()):
                gradients.add(parameter, chunk, grads.materialize(chunk) * factor, squares[chunk])
        return gradients

    def _plain(
        self, picks: Sequence[Pick], setting: Setting, only: OneRecord | None = None
    ) -> tuple[dict[Tensor, Tensor], list[Any]]:
        """Return the ordinary gradients of the unwrapped model, and the run's draws."""
        versions: dict[Tensor, int] = {}
        with self._fresh(setting, len(picks)) as watch, ExitStack() as stack:
            rows = self._records.fetch(picks)
            with watch.stage(0):
                batch = self._records.collate(rows)
            stack.enter_context(own_losses_per_record(self._model, len(picks)))
            if only is not None:
                stack.enter_context(only.following(self._model))
            for parameter in self._trainable:
                stack.enter_context(
                    parameter.register_post_accumulate_grad_hook(lambda p: versions.update({p: version_of(p)}))
                )
            self._call_step(batch, watch)
        if any(version_of(parameter) != version for parameter, version in versions.items()):
            raise UpdateInStepError("changes the weights after backward()")
        grads = {p: widen(p.grad.detach().to_dense()) for p in self._trainable if p.grad is not None}
        return grads, watch.draws

    def alone(self, picks: Sequence[Pick], setting: Setting) -> Run:
        """Return each record's gradient from plain autograd on a batch of its own."""
        gradients, draws = Gradients(len(picks), self._projection), []
        for row, pick in enumerate(picks):
            grads, own_draws = self._plain([pick], setting)
            if not grads:
                raise NoResultError("a batch of one left no gradient")
            draws.append(own_draws)
            for parameter, grad in grads.items():
                gradients.add(parameter, slice(row, row + 1), grad[None])
        return Run(gradients, draws[0] if draws.count(draws[0]) == len(draws) else draws)

    def untraced(self, picks: Sequence[Pick], setting: Setting) -> Run:
        """Return, from plain autograd, the gradient that comes back through each record's row. It takes a run each."""
        size, batch_first = len(picks), self._conventions.batch_first
        factor = size if self._conventions.loss_reduction == "mean" else 1
        gradients = Gradients(size, self._projection)
        # What comes through no row, such as a penalty on the weights, is no record's.
        unowned, draws = self._plain(picks, setting, OneRecord(None, size, batch_first))
        for row in range(size):
            grads, _ = self._plain(picks, setting, OneRecord(row, size, batch_first))
            for parameter, grad in grads.items():
                gradients.add(parameter, slice(row, row + 1), (grad - unowned.get(parameter, 0))[None] * factor)
        return Run(gradients, draws)
