"""The parameters whose gradients dpgrad takes per record, and the guard on all their other gradients."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from dpgrad.capture.pending import PendingGrad, Zeros
from dpgrad.capture.reduction import ReductionCheck
from dpgrad.capture.user_hooks import defer_hooks, restore_hooks
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.merge import merge
from dpgrad.grad_samplers.placed import PartGrads, add_placed, place, rescaled
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.grad_samplers.shifted import RepeatedGrads, shifted
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.unwinding import undoing

DIFFERENT_BATCHES = (
    "Gradients of different batches ({} and {} rows) were accumulated for one step, so a record could count twice. "
    "Call optimizer.step() or zero_grad() between batches, give every forward pass of a step one row per record, "
    "and use max_physical_batch_size for a batch that does not fit in memory."
)


@dataclass(frozen=True, eq=False)
class Conventions:
    """What the user declared about a model's inputs and its loss. Each wrapped model has its own instance."""

    #: Whether the records are on axis 0 of the model's inputs, and not on axis 1.
    batch_first: bool
    #: Whether the loss is the "mean" or the "sum" of the records' losses.
    loss_reduction: str
    #: Whether gradients are shown in `p.grad_sample`.
    exposed: bool = False
    #: Whether the parameters are whole only during a pass, which all ranks make together.
    sharded: bool = False
    #: Compares the losses with `loss_reduction`.
    reduction_check: ReductionCheck = field(default_factory=ReductionCheck, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.loss_reduction not in ("mean", "sum"):
            raise InvalidArgumentError(f'loss_reduction must be "mean" or "sum", not {self.loss_reduction!r}.')
        if not isinstance(self.batch_first, bool):
            raise InvalidArgumentError(f"batch_first must be True or False, not {self.batch_first!r}.")

    def factor(self, batch: Batch) -> int:
        """Return the factor that turns a record's part of the batch's gradient into the gradient of its own loss."""
        return batch.size if self.loss_reduction == "mean" else 1


#: The models that have had a gradient which may be shared by all records. Only their steps look for one.
sharing_models: "weakref.WeakSet[Conventions]" = weakref.WeakSet()

#: By the `id` of the parameter, and of each tensor that stands in for it. It is read for most torch calls, so it is a
#: plain dict, where a miss is several times cheaper than in a `WeakValueDictionary`.
_tracked_parameters: "dict[int, weakref.ref[TrackedParameter]]" = {}


def _register(tensor: Tensor, tracked: "TrackedParameter") -> None:
    """Have `find_tracked(tensor)` return `tracked`, for as long as that lives."""
    key = id(tensor)
    registry = _tracked_parameters  # The module's globals may be gone when the interpreter calls `forget` on exit.

    def forget(reference: object) -> None:
        if registry.get(key) is reference:
            del registry[key]

    registry[key] = weakref.ref(tracked, forget)


def find_tracked(tensor: Tensor | None) -> "TrackedParameter | None":
    """Return the `TrackedParameter` of a wrapped model's parameter, and None for any other tensor."""
    reference = _tracked_parameters.get(id(tensor))
    return None if reference is None else reference()


def _tracked_in(models: Collection[Conventions]) -> list["TrackedParameter"]:
    """Return the parameters of `models`. One that has stand-ins comes several times."""
    everything = [reference() for reference in _tracked_parameters.copy().values()]
    return [tracked for tracked in everything if tracked is not None and tracked.conventions in models]


def is_any_tracked() -> bool:
    """Return whether any model in this process is wrapped."""
    return any(reference() is not None for reference in _tracked_parameters.copy().values())


def unclaimed_parameters(models: Collection[Conventions]) -> list["TrackedParameter"]:
    """Return the parameters of `models` that no private optimizer takes gradients from."""
    return [tracked for tracked in _tracked_in(models) if tracked.claim() is None]


def discard_gradients(models: Collection[Conventions]) -> None:
    """Drop whatever has been captured for the models that have these conventions."""
    for tracked in _tracked_in(models):
        tracked.discard()


#: Is given each ordinary gradient, as (tracked, leaf, grad). It delivers that as a lone record's, or refuses it.
JudgeOrdinary = Callable[["TrackedParameter", Tensor, Tensor], None]


def _may_get_own_step(part: Batch) -> bool:
    """Return whether `part` is the loop's slice of a drawn batch, and so may be all that a step is on."""
    return part.is_model_input and isinstance(part.positions, range) and part.whole.piece is not None


class TrackedParameter:
    """One parameter of a wrapped model. It lives as long as the wrapping does."""

    #: Called with a model and a placeholder of one of its parameters, when that gets its first gradients.
    observer: ClassVar[Callable[[Conventions, PendingGrad], None] | None] = None

    def __init__(self, parameter: Tensor, name: str, conventions: Conventions, judge_ordinary: JudgeOrdinary) -> None:
        self.parameter = parameter
        self.name = name
        self.conventions = conventions
        self._judge_ordinary = judge_ordinary
        #: Whether it belongs to a TorchScript module.
        self.is_scripted = False
        #: Whether it is an embedding table, which must not be copied for each record.
        self.looked_up = False
        #: Whether constants that it meets may get guessed rows. It is False once they have not had the batch's size.
        self.guessable = True
        #: While dpgrad itself differentiates, the gradients that taps send the parameter go here: see `diverting`.
        self.diverted: list[SampleGrads] | None = None
        #: Returns the private optimizer that takes its gradients, or None if there is none.
        self.claim: Callable[[], object] = lambda: None
        #: The parameter, and whatever the model computes with in its place, by `id`.
        self._leaves: dict[int, Tensor] = {}
        #: The hook that refuses each leaf's ordinary gradients, by the same `id`.
        self._guards: dict[int, RemovableHandle] = {}
        self._zeros = Zeros()
        self.stand_in(parameter)

    def stand_in(self, leaf: Tensor) -> None:
        """Treat the gradients of `leaf` as the parameter's own."""
        self._leaves[id(leaf)] = leaf
        _register(leaf, self)
        self.guard()

    def guard(self) -> None:
        """Judge ordinary gradients from now on. Captured calls send none, so any comes from an uncaptured use."""
        for key, leaf in self._leaves.items():
            if key not in self._guards and leaf.requires_grad:
                self._guards[key] = leaf.register_hook(self._make_guard(key))
        defer_hooks(self.parameter)

    def _make_guard(self, key: int) -> Callable[[Tensor | None], None]:
        """Return the hook that judges an ordinary gradient of the leaf `key`. It does not keep this object alive."""
        reference = weakref.ref(self)

        @unserializable_hook
        def judge(grad: Tensor | None) -> None:
            tracked = reference()
            if grad is not None and tracked is not None and tracked.diverted is None:
                tracked._judge_ordinary(tracked, tracked._leaves[key], grad)

        return judge

    def detach(self) -> None:
        """Leave the parameter as if it had never been wrapped."""
        for guard in self._guards.values():
            guard.remove()
        restore_hooks(self.parameter)
        self.discard()
        if self.conventions.exposed:
            del vars(self.parameter)["grad_sample"]
        for key in self._leaves:
            _tracked_parameters.pop(key, None)

    def refuse(self, message: str) -> NoReturn:
        """Raise a `DpgradError`, and mark the half-finished gradients so that no step can use them."""
        PendingGrad.on(self.parameter).fault = message
        raise DpgradError(message)

    def remark(self, text: str) -> None:
        """Have the report say `text` if a step uses the gradients that are being captured."""
        if self.diverted is None:
            pending = PendingGrad.on(self.parameter)
            pending.remark = pending.remark or text

    def deliver(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Add the gradients from one use of the parameter. `inputs` are the tensors that they may go on reading."""
        if self.diverted is not None:
            self.diverted.append(grads)
            return
        pending = PendingGrad.on(self.parameter, self._zeros)
        if batch.public is not None and not self.conventions.exposed:
            self._await_records(pending, batch)
            pending.put_aside(batch, grads, inputs)
        else:
            self.collect(pending, batch, grads, inputs)

    def collect(self, pending: PendingGrad, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Add gradients to `pending` that are known to be those of the records of `batch`."""
        part = None if batch.part_of is None else batch
        if not pending.has_records and not self.conventions.exposed:
            pending.batch = None  # Any batch has only stood for the records: see `_await_records`.
        if part is not None or batch.parts:
            pending.note_pass()
        step_batch = batch if part is None or _may_get_own_step(part) else part.whole
        if self.conventions.exposed:
            self._expose(pending, batch, step_batch, grads)
            return
        is_first = pending.batch is None
        self._join_batch(pending, step_batch)
        if is_first and TrackedParameter.observer is not None:
            TrackedParameter.observer(self.conventions, pending)
        pending.collect(grads, inputs, part)

    def _expose(self, pending: PendingGrad, batch: Batch, step_batch: Batch, grads: SampleGrads) -> None:
        """Add the `grads` of `batch` to `p.grad_sample`, which has a row for each record that the step is on."""
        earlier = None
        if pending.batch is not None:
            earlier = getattr(self.parameter, "grad_sample", None)
        if earlier is None:
            pending.batch = None  # The user may have cleared `grad_sample`, which drops the earlier gradients.
        earlier_batch = pending.batch
        self._join_batch(pending, step_batch)
        joined = pending.batch
        assert joined is not None
        if earlier is not None and earlier_batch is not None:
            earlier = self._sample_for(joined, earlier, earlier_batch)
        sample = grads.materialize() * self.conventions.factor(joined)
        if batch.part_of is not None and batch is not joined:
            sample = add_placed(earlier, sample, batch.positions, joined.size)
        else:
            sample = sample.contiguous() if earlier is None else earlier + sample
        if joined.padding:
            sample[joined.records :] = 0
        vars(self.parameter)["grad_sample"] = sample

    def _sample_for(self, batch: Batch, sample: Tensor, own_batch: Batch) -> Tensor:
        """Return `sample`, the `grad_sample` of `own_batch`, as that of `batch`, which may be the whole of it."""
        if own_batch.part_of is None or own_batch is batch:
            return sample
        scale = self.conventions.factor(batch) / self.conventions.factor(own_batch)
        return add_placed(None, sample * scale, own_batch.positions, batch.size)

    def _await_records(self, pending: PendingGrad, batch: Batch) -> None:
        """Note that `pending` gets a gradient that may be shared. `batch` stands for the records until theirs come."""
        sharing_models.add(self.conventions)
        if pending.batch is None:
            pending.batch = batch if batch.public is None else batch.public.drawn
            if TrackedParameter.observer is not None:
                TrackedParameter.observer(self.conventions, pending)

    def deliver_shared(self, batch: Batch, grad: Tensor) -> None:
        """Add the gradient of a term that is in every record's loss. `batch` is the last that a model was given."""
        if self.diverted is not None:
            self.diverted.append(DenseGrads(grad[None]))
        elif self.conventions.exposed:
            self.deliver(batch, RepeatedGrads(grad / max(self.conventions.factor(batch), 1), batch.size), [])
        else:
            pending = PendingGrad.on(self.parameter, self._zeros)
            self._await_records(pending, batch)
            pending.add_shared(grad)

    def _join_batch(self, pending: PendingGrad, batch: Batch) -> None:
        """Note that `pending` gets gradients of `batch`. Raise if it already has those of another batch."""
        if pending.batch is None:
            pending.batch = batch
            return
        joined = pending.batch.join_for_step(batch)
        # Gradients that were matched to a slice by their size alone have no known place in the whole batch.
        if joined is None or (pending.parts and joined.size != pending.batch.size):
            self.refuse(DIFFERENT_BATCHES.format(pending.batch.size, batch.size))
        pending.batch = joined

    def take(
        self, pending: PendingGrad, batch: Batch | None = None, corrections: Sequence[float] | None = None
    ) -> tuple[SampleGrads, int] | None:
        """Return the merged gradients in `pending` and their `Conventions.factor`, or None if there are none.

        They have a row for each record of the step's `batch`, which is multiplied by its own of any `corrections`.
        """
        if pending.batch is None or not pending.batch.size:
            return None
        batch = batch or pending.batch
        # Only gradients that are held by part have known positions, and so can be placed in a larger batch.
        cannot_be_placed = bool(pending.parts) or pending.batch.anonymous
        if cannot_be_placed and pending.batch.size != batch.size:
            raise DpgradError(DIFFERENT_BATCHES.format(pending.batch.size, batch.size))
        if self.conventions.exposed:
            grad_sample = getattr(self.parameter, "grad_sample", None)
            if grad_sample is None:
                return None
            grads: SampleGrads = DenseGrads(self._sample_for(batch, grad_sample, pending.batch))
            factor = 1  # `deliver` has applied it already.
        elif not pending.has_records:
            factor = self.conventions.factor(batch)
            return None if pending.shared is None else (RepeatedGrads(pending.shared / factor, batch.size), factor)
        else:
            summands = pending.parts if pending.by_part is None else pending.parts + self._placed(pending, batch)
            grads = self._merged(summands, batch)
            factor = self.conventions.factor(batch)
        if corrections is not None:
            grads = rescaled(grads, corrections, self.parameter)
        if pending.shared is not None:
            grads = shifted(grads, pending.shared / factor, batch.size)
        return grads, factor

    def _merged(self, summands: list[SampleGrads], batch: Batch) -> SampleGrads:
        return summands[0] if len(summands) == 1 else merge(summands, batch.size, self.parameter.numel())

    def _placed(self, pending: PendingGrad, batch: Batch) -> list[SampleGrads]:
        """Return the gradients that `pending` has for parts, with a row for each record of `batch`."""
        assert pending.by_part is not None
        if batch.part_of is not None:
            return pending.by_part[batch]
        parts = [PartGrads(part.positions, self._merged(each, part)) for part, each in pending.by_part.items()]
        return place(parts, batch.size, self.parameter)

    def discard(self) -> None:
        """Drop whatever has been captured."""
        grad = self.parameter.grad
        if isinstance(grad, PendingGrad):
            grad.clear()
            self.parameter.grad = None
        if self.conventions.exposed:
            vars(self.parameter)["grad_sample"] = None


@contextmanager
def diverting(tracked_parameters: Sequence[TrackedParameter]) -> Iterator[list[list[SampleGrads]]]:
    """Let ordinary gradients reach `tracked_parameters` inside the block, and keep their taps' gradients from a step.

    Yield a list for each parameter, which collects the gradients that taps send it meanwhile.
    """
    before = [tracked.diverted for tracked in tracked_parameters]
    collected: list[list[SampleGrads]] = [[] for _ in tracked_parameters]

    def put_back() -> None:
        for tracked, earlier in zip(tracked_parameters, before, strict=True):
            tracked.diverted = earlier

    with undoing(put_back):
        for tracked, parts in zip(tracked_parameters, collected, strict=True):
            tracked.diverted = parts
        yield collected


@contextmanager
def set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Treat `parameters` as unwrapped inside the block."""
    tracked_parameters = []
    for parameter in parameters:
        tracked = find_tracked(parameter)
        if tracked is not None:
            del _tracked_parameters[id(parameter)]
            tracked_parameters.append(tracked)
    try:
        with diverting(tracked_parameters):
            yield
    finally:
        for tracked in tracked_parameters:
            _register(tracked.parameter, tracked)
