"""The parameters whose gradients dpgrad takes per record, and the guard on all their other gradients."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.reduction import ReductionCheck
from dpgrad.capture.user_hooks import defer_hooks, restore_hooks
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.merge import merge
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.unwinding import undoing

PENALTY_REMEDY = (
    "Pass a penalty on the weights to optimizer.add_penalty() or use weight_decay, "
    "and apply learned factors to each record's loss before the mean."
)
DIFFERENT_BATCHES = (
    "Gradients of different batches ({} and {} rows) were accumulated for one step, so a record could count twice. "
    "Call optimizer.step() or zero_grad() between batches, give every forward pass of a step one row per record, "
    "and use max_physical_batch_size for a batch that does not fit in memory."
)


@dataclass(frozen=True, eq=False)
class Conventions:
    """What the user declared about a model's inputs and its loss."""

    batch_first: bool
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
        """Return what turns the batch loss's gradient for one record into that record's own."""
        return batch.size if self.loss_reduction == "mean" else 1


_tracked_parameters: "weakref.WeakValueDictionary[int, TrackedParameter]" = weakref.WeakValueDictionary()
#: Parameters of no wrapped model that have met drawn records, with a way to tell those records' ledger.
outsiders = WeakIdKeyDictionary()


def find_tracked(tensor: Tensor | None) -> "TrackedParameter | None":
    """Return the `TrackedParameter` of a wrapped model's parameter."""
    return _tracked_parameters.get(id(tensor))


def is_any_tracked() -> bool:
    """Return whether any model in this process is wrapped."""
    return len(_tracked_parameters) > 0


def unclaimed_parameters(beside: Sequence["TrackedParameter"]) -> list["TrackedParameter"]:
    """Return the parameters that no private optimizer takes gradients from, in the same models as `beside`."""
    models = {tracked.conventions for tracked in beside}
    return [
        tracked
        for tracked in set(_tracked_parameters.values())
        if tracked.conventions in models and tracked.claim() is None
    ]


def discard_gradients(models: Collection[Conventions]) -> None:
    """Drop whatever has been captured for the models that have these conventions."""
    for tracked in set(_tracked_parameters.values()):
        if tracked.conventions in models:
            tracked.discard()


class TrackedParameter:
    """One parameter of a wrapped model. It lives as long as the wrapping does."""

    def __init__(self, parameter: Tensor, name: str, conventions: Conventions) -> None:
        self.parameter, self.name, self.conventions = parameter, name, conventions
        #: Whether it is an embedding table, which must not be copied for each record.
        self.looked_up = False
        #: False once it has met constants with another number of rows than the batch has.
        self.guessable = True
        #: While dpgrad itself differentiates, what reaches the parameter through taps goes here.
        self.diverted: list[SampleGrads] | None = None
        #: The private optimizer that takes its gradients.
        self.claim: Callable[[], object] = lambda: None
        #: The parameter, and whatever the model computes with in its place, by `id`.
        self._leaves: dict[int, Tensor] = {}
        self._guards: dict[int, RemovableHandle] = {}
        self.stand_in(parameter)

    def stand_in(self, leaf: Tensor) -> None:
        """Take the gradients of `leaf` for the parameter's."""
        self._leaves[id(leaf)], _tracked_parameters[id(leaf)] = leaf, self
        self.guard()

    def guard(self) -> None:
        """Refuse ordinary gradients from now on. Captured calls send none, so each is a use that nothing saw."""
        for key, leaf in self._leaves.items():
            if key not in self._guards and leaf.requires_grad:
                self._guards[key] = leaf.register_hook(self._refusal())
        defer_hooks(self.parameter)

    def _refusal(self) -> Callable[[Tensor | None], None]:
        reference = weakref.ref(self)

        @unserializable_hook
        def refuse(grad: Tensor | None) -> None:
            tracked = reference()
            if grad is not None and tracked is not None and tracked.diverted is None:
                tracked.refuse(
                    f"{tracked.name} received a gradient that cannot be attributed to records. If its layer uses a "
                    "custom autograd.Function or TorchScript, add a rule with dpgrad.register_grad_sampler. Otherwise "
                    "it is used on a tensor that did not enter through the model's arguments, or in a penalty. "
                    f"{PENALTY_REMEDY}"
                )

        return refuse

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
        """Raise, and make sure that the half-finished gradients cannot be stepped on."""
        PendingGrad.on(self.parameter).fault = message
        raise DpgradError(message)

    def remark(self, text: str) -> None:
        """Have the report say `text` if a step uses the gradients that are being captured."""
        if self.diverted is None:
            pending = PendingGrad.on(self.parameter)
            pending.remark = pending.remark or text

    def deliver(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Add the gradients from one use. `inputs` are the tensors that they may go on reading."""
        if self.diverted is not None:
            self.diverted.append(grads)
            return
        pending = PendingGrad.on(self.parameter)
        shown = getattr(self.parameter, "grad_sample", None) if pending.batch is not None else None
        if self.conventions.exposed and shown is None:
            pending.batch = None
        joined = batch if pending.batch is None else pending.batch.join(batch)
        if joined is None:
            assert pending.batch is not None
            self.refuse(DIFFERENT_BATCHES.format(pending.batch.size, batch.size))
        pending.batch = joined
        if self.conventions.exposed:
            sample = grads.materialize() * self.conventions.factor(batch)
            vars(self.parameter)["grad_sample"] = sample.contiguous() if shown is None else shown + sample
        else:
            pending.collect(grads, inputs)

    def take(self, pending: PendingGrad) -> tuple[SampleGrads, int] | None:
        """Return the merged gradients in `pending`, with the factor that makes them each record's own."""
        if pending.batch is None or not pending.batch.size:
            return None
        if self.conventions.exposed:
            shown = getattr(self.parameter, "grad_sample", None)
            return None if shown is None else (DenseGrads(shown), 1)
        grads = merge(pending.parts, pending.batch.size, self.parameter.numel())
        return grads, self.conventions.factor(pending.batch)

    def discard(self) -> None:
        """Drop whatever has been captured."""
        if isinstance(self.parameter.grad, PendingGrad):
            self.parameter.grad.clear()
            self.parameter.grad = None
        if self.conventions.exposed:
            vars(self.parameter)["grad_sample"] = None


@contextmanager
def diverting(tracked_parameters: Sequence[TrackedParameter]) -> Iterator[list[list[SampleGrads]]]:
    """Let autograd reach `tracked_parameters` inside the block. Yields, for each, what taps send it meanwhile."""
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
    tracked_parameters = [
        tracked for parameter in parameters if (tracked := _tracked_parameters.pop(id(parameter), None))
    ]
    try:
        with diverting(tracked_parameters):
            yield
    finally:
        _tracked_parameters.update({id(tracked.parameter): tracked for tracked in tracked_parameters})
