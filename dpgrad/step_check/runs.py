"""Running the user's collate function and loop body on one batch, and taking each record's gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad._base.containers import tensors_in
from dpgrad._base.random_states import accelerators_of
from dpgrad._base.torch_private import disable_torch_function, fp32_precision_of, in_backward, version_of
from dpgrad.capture.lone.link import link_of
from dpgrad.capture.parameters import DIFFERENT_BATCHES, Conventions, discard_gradients, find_tracked
from dpgrad.capture.part_losses import judge_parts
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.repeatable import SameChance
from dpgrad.capture.shared.settling import settle_shared
from dpgrad.capture.wrapping import wrapped_as
from dpgrad.data.batch_parts import Checked
from dpgrad.data.bulk_fetch import Unchecked
from dpgrad.data.collate_check.check import CheckedCollate
from dpgrad.data.filler import UNTRACED_PADDING
from dpgrad.data.loader import DPDataLoader, in_pieces, stream_of
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import SampleGrads, record_chunks, row_squared_norms, widen
from dpgrad.models.plain_autograd import OneRowMask, own_losses_per_record
from dpgrad.step_check.gradients import Gradients, Projection
from dpgrad.step_check.records import Pick, Records
from dpgrad.step_check.sandbox import UpdateInStepError, other_modules_kept, state_kept
from dpgrad.tracing.scope import current
from dpgrad.tracing.tracer import untraced

_TF32_EPSILON = 2.0**-10
# The smallest nudge, in units of a type's epsilon. Anything below a quarter would be rounded away.
_LEAST_NUDGE = 0.35
# The two stages of a run. Each is seeded on its own, so what one draws does not change the other's random numbers.
_COLLATE_STAGE = 0
_STEP_STAGE = 1


class NoResultError(Exception):
    """A batch gave nothing that can be compared."""


class WeightNudge(NamedTuple):
    """Multiplies every trainable weight by its own random factor, which is up to `size` away from 1."""

    seed: int
    size: float


@dataclass(frozen=True)
class StartingConditions:
    """Everything that the result of running a batch depends on, besides its records."""

    seed: int
    #: Whether torch's random draws are replaced by constants.
    constant_draws: bool
    #: They are applied to the user's weights in this order.
    nudges: tuple[WeightNudge, ...] = ()


@dataclass
class BatchResult:
    """What running the loop body on one batch gave."""

    gradients: Gradients
    #: A summary of the random numbers that were drawn. It is equal for two runs that got the same ones.
    random_draws: list[Any]


def _allows_tf32() -> bool:
    """Return whether an accelerator may round the float32 operands of a product, a convolution or an RNN to TF32."""
    # Intel's GPUs follow oneDNN's settings, and the others follow CUDA's.
    settings = product(("cuda", "mkldnn"), ("matmul", "conv", "rnn"))
    return any(fp32_precision_of(backend, operation) == "tf32" for backend, operation in settings)


def _common_draws(draws_by_record: list[list[Any]]) -> list[Any]:
    """Return the random draws of runs on one record each. Only if all drew alike can they equal a whole batch's."""
    first_draws = draws_by_record[0]
    all_drew_alike = all(random_draws == first_draws for random_draws in draws_by_record)
    return first_draws if all_drew_alike else draws_by_record


class _Monitor(SameChance):
    """Makes a run's random draws repeatable, as its base class does, and notes what the run computes."""

    #: How many floating-point numbers the run computed.
    numbers = 0
    #: The rounding error of the narrowest type in its backward pass, which autocast may have chosen.
    epsilon = 0.0
    #: Whether a single number, such as the loss, was not finite.
    overflowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.binary_cross_entropy.default and not args[1].is_cpu:
            # An outlier can be out of range. On a GPU that fails a device-side assertion, after which the process
            # cannot use the GPU any more.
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
            may_be_tf32 = not out.is_cpu and out.dtype is torch.float32 and _allows_tf32()
            epsilon = _TF32_EPSILON if may_be_tf32 else torch.finfo(out.dtype).eps
            self.epsilon = max(self.epsilon, epsilon)
        elif out.ndim == 0 and not out.is_meta:
            with untraced():
                if not out.isfinite():
                    self.overflowed = True


class Runner:
    """Runs `step` on batches of `records`. It must be used inside the `sandbox` that gave `weights`.

    Its three `run_` methods are three ways to get each record's gradient.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: dict[Tensor, Tensor],
        step: Callable[[Any], Any],
        records: Records,
        conventions: Conventions,
    ) -> None:
        self._model = model
        self._weights = weights
        self._step = step
        self._records = records
        self._conventions = conventions
        self._trainable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._projection = Projection(self._trainable)
        #: The largest rounding error of any type that the gradients went through.
        self.epsilon = max(torch.finfo(parameter.dtype).eps for parameter in self._trainable)
        #: Whether anything but dropout has been random.
        self.is_random = False
        #: Whether any run has left a gradient.
        self.saw_backward = False
        #: Whether training gives each record a pass of its own.
        self.is_one_by_one = records.one_by_one
        #: How many numbers the last run computed for each record.
        self.numbers_per_record = 0

    def run_private(self, picks: Sequence[Pick], conditions: StartingConditions) -> BatchResult:
        """Return the gradients that private training would clip. This raises whatever dpgrad would refuse there."""
        if self.is_one_by_one:
            return self._run_in_pieces_of_one(picks, conditions)
        with self._fresh_start(conditions, len(picks)) as monitor, wrapped_as(self._model, self._conventions):

            def collate(rows: list[Any]) -> Any:
                with monitor.stage(_COLLATE_STAGE):
                    ownership = self._records.ownership(rows)
                monitor.draws.clear()  # The loader also collates batches of its own, to learn their layout.
                with monitor.stage(_COLLATE_STAGE):
                    return Checked(self._records.collate(rows), findings={}, ownership=ownership)

            rows: Any = self._records.fetch(picks)
            # At a rate of 1, the loader yields one batch with all the rows, tagged as in training.
            for batch in DPDataLoader(rows, sample_rate=1.0, collate_fn=Unchecked(collate)):
                self._call_step(batch, monitor)
            with torch.no_grad():
                return BatchResult(self._project_captured(len(picks)), monitor.draws)

    def _run_in_pieces_of_one(self, picks: Sequence[Pick], conditions: StartingConditions) -> BatchResult:
        """Do `run_private` with one pass after another, so that whatever the loop keeps of a record meets the next."""
        conventions = replace(self._conventions)  # A copy, so that the model's tie to its own loader stays.
        gradients = Gradients(len(picks), self._projection)
        draws_by_record = []
        with self._fresh_start(conditions, len(picks)) as monitor, wrapped_as(self._model, conventions):

            def collate(rows: list[Any]) -> Any:
                with monitor.stage(_COLLATE_STAGE):
                    return Checked(self._records.collate(rows), findings={})

            rows: Any = self._records.fetch(picks)
            loader = in_pieces(DPDataLoader(rows, sample_rate=1.0, collate_fn=Unchecked(collate)), 1)
            progress = stream_of(loader).progress
            link_of(conventions).attach(progress, one_by_one=True)
            for row, piece in enumerate(loader):
                monitor.draws = []
                self._call_step(piece, monitor)
                draws_by_record.append(monitor.draws)
                with torch.no_grad():
                    captured, _ = self._take_captured()
                    for parameter, (grads, factor) in captured.items():
                        gradients.add(parameter, slice(row, row + 1), grads.materialize() * factor)
                discard_gradients([conventions])
                assert progress.latest is not None
                progress.note_step(progress.latest, matched=False)
                progress.latest.piece.draw.given_up = True  # No step releases it, which must not be reported.
        return BatchResult(gradients, _common_draws(draws_by_record))

    def run_one_at_a_time(self, picks: Sequence[Pick], conditions: StartingConditions) -> BatchResult:
        """Return each record's gradient from plain autograd on a batch of its own."""
        gradients = Gradients(len(picks), self._projection)
        draws_by_record = []
        for row, pick in enumerate(picks):
            grads, random_draws = self._plain_gradients([pick], conditions)
            if not grads:
                raise NoResultError("a batch of one left no gradient")
            draws_by_record.append(random_draws)
            for parameter, grad in grads.items():
                gradients.add(parameter, slice(row, row + 1), grad[None])
        return BatchResult(gradients, _common_draws(draws_by_record))

    def run_untraced(self, picks: Sequence[Pick], conditions: StartingConditions) -> BatchResult:
        """Return, from plain autograd on the whole batch, the gradient that comes back through each record's row.

        This works for a loop that training refuses, but it takes a run for each record.
        """
        size = len(picks)
        batch_first = self._conventions.batch_first
        factor = size if self._conventions.loss_reduction == "mean" else 1
        gradients = Gradients(size, self._projection)
        # What comes through no row, such as a penalty on the weights, is no record's.
        unowned_grads, random_draws = self._plain_gradients(picks, conditions, OneRowMask(None, size, batch_first))
        for row in range(size):
            grads, _ = self._plain_gradients(picks, conditions, OneRowMask(row, size, batch_first))
            for parameter, grad in grads.items():
                own_grad = grad - unowned_grads.get(parameter, 0)
                gradients.add(parameter, slice(row, row + 1), own_grad[None] * factor)
        return BatchResult(gradients, random_draws)

    def collated_places(self, picks: Sequence[Pick], conditions: StartingConditions) -> list[int]:
        """Return, for each record of the collated batch, which of `picks` it is. It is empty if that is unknown."""
        with self._fresh_start(conditions, len(picks)) as monitor:
            rows = self._records.fetch(picks)
            with monitor.stage(_COLLATE_STAGE):
                places = CheckedCollate(self._records.collate, "the collate function", finds_order=True)(rows).places
        return list(range(len(picks))) if places is None else places

    @contextmanager
    def _fresh_start(self, conditions: StartingConditions, size: int) -> Iterator[_Monitor]:
        """Start a run on `size` records from the user's own weights and buffers, whatever an earlier run did."""
        for parameter, values in self._weights.items():
            parameter.data = values.clone()
            parameter.grad = None
        for nudge in conditions.nudges:
            self._nudge_weights(nudge)
        torch.clear_autocast_cache()  # It may hold casts of the previous run's weights.
        current.numbers = ()  # Forget the numbers that the previous run read from its batch.
        monitor = _Monitor(conditions.seed, conditions.constant_draws, accelerators_of(self._model))
        try:
            with state_kept(self._model), other_modules_kept(self._model):
                yield monitor
        finally:
            self.epsilon = max(self.epsilon, monitor.epsilon)
            self.is_random |= monitor.is_random
            self.numbers_per_record = monitor.numbers // size

    def _nudge_weights(self, nudge: WeightNudge) -> None:
        generator = torch.Generator().manual_seed(nudge.seed)
        for parameter in self._trainable:
            size = max(nudge.size, _LEAST_NUDGE * torch.finfo(parameter.dtype).eps)
            relative_changes = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            relative_changes.uniform_(-size, size, generator=generator)
            parameter.data.addcmul_(parameter.data, relative_changes.to(parameter))

    def _call_step(self, batch: Any, monitor: _Monitor) -> None:
        """Run the loop body. Raise `NoResultError` if it seems to have skipped a loss that was not finite."""
        with monitor.stage(_STEP_STAGE):
            self._step(batch)
        has_gradient = any(parameter.grad is not None for parameter in self._trainable)
        if monitor.overflowed and not has_gradient:
            raise NoResultError("the loss was not finite")
        self.saw_backward |= has_gradient

    def _project_captured(self, records: int) -> Gradients:
        """Return the per-record gradients of a private run on `records` records. They are zeros if it left none."""
        captured, rows = self._take_captured()
        if rows is None:
            rows = records
        gradients = Gradients(rows, self._projection)
        for parameter, (grads, factor) in captured.items():
            squares = grads.squared_norms() * factor**2
            for chunk in record_chunks(rows, parameter.numel()):
                dense = grads.materialize(chunk) * factor
                claimed = squares[chunk]
                if grads.is_bounded:  # Such a norm is meant to be too large, which is no fault of the loop's.
                    claimed = torch.minimum(claimed, row_squared_norms(dense))
                gradients.add(parameter, chunk, dense, claimed)
        return gradients

    def _take_captured(self) -> tuple[dict[Tensor, tuple[SampleGrads, int]], int | None]:
        """Return each parameter's captured gradients with their factor, and how many rows they have if there are any.

        Raise where the optimizer would refuse to step on them.
        """
        settle_shared(filter(None, map(find_tracked, self._trainable)))
        waiting = {}
        batch = None
        for parameter in self._trainable:
            tracked = find_tracked(parameter)
            pending = parameter.grad
            if tracked is None or pending is None:
                continue
            if not isinstance(pending, PendingGrad):
                raise DpgradError(f"`step` sets {tracked.name}.grad itself, which cannot be attributed to records.")
            if problem := pending.problem(tracked.name):
                raise DpgradError(problem)
            if pending.batch is None or not pending.batch.size:
                continue
            if batch is not None and batch.join_for_step(pending.batch) is None:
                raise DpgradError(DIFFERENT_BATCHES.format(batch.size, pending.batch.size))
            waiting[tracked] = pending
            batch = pending.batch if batch is None else batch.join_for_step(pending.batch)
        corrections = judge_parts(waiting, batch).corrections
        captured = {}
        for tracked, pending in waiting.items():
            grads_and_factor = tracked.take(pending, batch, corrections)
            if grads_and_factor is not None:
                captured[tracked.parameter] = grads_and_factor
        if self._records.pads and batch is not None and batch.anonymous:
            raise DpgradError(UNTRACED_PADDING)
        return captured, None if batch is None else batch.size

    def _plain_gradients(
        self, picks: Sequence[Pick], conditions: StartingConditions, mask: OneRowMask | None = None
    ) -> tuple[dict[Tensor, Tensor], list[Any]]:
        """Return the ordinary gradients of the unwrapped model, and the run's random draws."""
        versions_at_backward: dict[Tensor, int] = {}

        def note_version(parameter: Tensor) -> None:
            versions_at_backward[parameter] = version_of(parameter)

        with self._fresh_start(conditions, len(picks)) as monitor, ExitStack() as stack:
            rows = self._records.fetch(picks)
            with monitor.stage(_COLLATE_STAGE):
                batch = self._records.collate(rows)
            stack.enter_context(own_losses_per_record(self._model, len(picks)))
            if mask is not None:
                stack.enter_context(mask.following(self._model))
            for parameter in self._trainable:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(note_version))
            self._call_step(batch, monitor)
        # Each write to a tensor raises its version, so this finds an update that used no optimizer.
        if any(version_of(parameter) != version for parameter, version in versions_at_backward.items()):
            raise UpdateInStepError("changes the weights after backward()")
        grads = {p: widen(p.grad.detach().to_dense()) for p in self._trainable if p.grad is not None}
        return grads, monitor.draws
