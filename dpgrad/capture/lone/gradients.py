"""Taking a parameter's ordinary gradient as that of a lone record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dpgrad._base.torch_private import disable_torch_function, will_execute_node
from dpgrad.capture.lone.link import LoneLink, link_of
from dpgrad.capture.parameters import Conventions, TrackedParameter
from dpgrad.capture.passes import Pass, running_pass
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.tracing.scope import drawn_batch
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.tracer import untraced


@dataclass(eq=False, kw_only=True)
class LonePass(Pass):
    """A backward pass from the loss of one lone record."""

    record: Batch
    #: The models that it has entered, each with a check that raises if the pass has written into that one's buffers.
    checks: dict[Conventions, Callable[[], None]] = field(default_factory=dict)
    #: The models that it has sent ordinary gradients to.
    trained: set[Conventions] = field(default_factory=set)

    @property
    def reached(self) -> set[Conventions]:
        return super().reached | self.trained

    def finish(self) -> None:
        """Run the checks, now that the pass has ended."""
        for check in self.checks.values():
            check()


def owner_of_running_pass(link: LoneLink) -> Batch | None:
    """Return the lone record for which the running backward pass computes gradients of the model with `link`."""
    backward_pass = running_pass()
    if isinstance(backward_pass, LonePass):
        return backward_pass.record
    has_tagged_loss = backward_pass is not None and (backward_pass.terms or backward_pass.mixed)
    return None if has_tagged_loss else link.owner_of_untagged_loss()


def take_ordinary_gradient(tracked: TrackedParameter, leaf: Tensor, grad: Tensor) -> bool:
    """Deliver `grad`, which is reaching `leaf`, as a batch of one. Return False unless it is a lone record's."""
    link = link_of(tracked.conventions)
    record = owner_of_running_pass(link) or _empty_draw(link)
    if record is None:
        return False
    backward_pass = running_pass()
    if isinstance(backward_pass, LonePass):
        backward_pass.trained.add(tracked.conventions)
    with disable_torch_function(), untraced():
        accumulator = get_gradient_edge(leaf).node
        if not _accumulates(accumulator):
            # The caller gets the gradient, as in meta-learning. It can be followed only if it gets the record's tag.
            return isinstance(backward_pass, LonePass)
        _drop_next_gradient(accumulator)
        # An empty draw has no gradient at all: not that of its stand-ins, nor that of a penalty.
        by_record = grad.detach().to_dense().unsqueeze(0)[: record.size]
        tracked.deliver(record, DenseGrads(by_record), [])
    return True


def _empty_draw(link: LoneLink) -> Batch | None:
    """Return the batch that is being worked on if it is this model's empty draw, whose loss may be a penalty alone."""
    drawn = drawn_batch(None)
    return drawn if drawn is not None and drawn.size == 0 and link.is_latest(drawn) else None


def _accumulates(accumulator: Any) -> bool:
    """Return whether the running pass adds to the leaf's `.grad`, as `backward` does and `autograd.grad` does not."""
    try:
        return bool(will_execute_node(accumulator))
    except RuntimeError:  # torch raises this for a leaf that `autograd.grad` was asked for.
        return False


def _drop_next_gradient(accumulator: Any) -> None:
    """Keep the gradient that is arriving out of `.grad`. A tensor's own hook can replace it, but cannot drop it."""

    def drop(grads: tuple[Tensor | None, ...]) -> tuple[None]:
        handle.remove()
        return (None,)

    handle = accumulator.register_prehook(drop)
