"""The autograd node that makes a compiled graph's carriers, and hands their gradients to the parameters.

It is the one tap of the whole graph, and makes the same checks as those in `capture/taps.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_autocast, disable_torch_function, make_subclass
from dpgrad.capture.compiled.reads import Reads
from dpgrad.capture.compiled.sizes import Layout
from dpgrad.capture.delivery import is_wanted_now
from dpgrad.capture.first_order_only import first_order_only
from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.passes import remark_on, running_pass
from dpgrad.capture.sources import Source
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.tracing.tags import Batch, Rows, by_record
from dpgrad.tracing.tracer import untraced


class Delivery(NamedTuple):
    """How one source gets its per-record gradients from one use."""

    #: The source's position among the graph's parameters, followed by its computed sources.
    source: int
    #: The positions of its carriers.
    carriers: slice
    sampler: Callable[..., SampleGrads]
    #: For a lookup, the position of the ids among the graph's extra outputs, and their layout.
    ids: tuple[int, Layout] | None


@dataclass
class Run:
    """One call of a compiled graph, as its backward pass needs it."""

    batch: Batch
    deliveries: Sequence[Delivery]
    parameters: list[TrackedParameter]
    computed_sources: list[Source]
    #: The graph's extra outputs, once it has run.
    extras: Sequence[Tensor] = field(default=())
    reads: Reads = field(default_factory=Reads)


class Collector(torch.autograd.Function):
    """Returns the carriers. The parameters are inputs so that autograd runs it, but it sends them no gradient."""

    @staticmethod
    def forward(ctx: Any, run: Run, zeros: Sequence[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.tapped_rows = Rows(run.batch, 0)  # Code that walks the graph recognises a tap by this attribute.
        ctx.run = run
        ctx.set_materialize_grads(False)
        return tuple([zero.detach() for zero in zeros])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        run = ctx.run
        edges = zip(run.parameters, ctx.next_functions, strict=True)
        wanted = {tracked for tracked, (accumulator, _) in edges if is_wanted_now(accumulator, tracked)}
        if wanted:
            run.reads.check()
            builds_graph = torch.is_grad_enabled()
            with disable_autocast(), torch.no_grad():
                _deliver(run, [_plain(grad, detached=builds_graph) for grad in grads], wanted)
        return (None,) * len(ctx.needs_input_grad)


def before_graph(parameters: list[TrackedParameter], grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The hook on a graph's results. It runs also in a pass that is not for the graph's `parameters`.

    A compiled backward pass takes only plain tensors, and cannot be differentiated again.
    """
    builds_graph = torch.is_grad_enabled()
    plain_grads = tuple(_plain(grad, detached=False) for grad in grads)
    if not builds_graph:
        return plain_grads
    name = parameters[0].name if parameters else "a compiled graph"
    leaves = [tracked.parameter for tracked in parameters]
    return tuple(None if grad is None else first_order_only(grad, name, leaves) for grad in plain_grads)


def _plain(grad: Tensor | None, detached: bool) -> Tensor | None:
    """Return a gradient that reports no calls. One does if it is computed from the loop's `backward(gradient)`."""
    if grad is None or (type(grad) is Tensor and not detached):
        return grad
    with disable_torch_function(), untraced():
        return make_subclass(Tensor, grad)


def _remark(run: Run, grads: Sequence[Tensor | None]) -> str | None:
    """Return what the report must say of a step on these gradients."""
    # A pass that dpgrad has seen begin says the same of every gradient. Any other is judged by their values.
    is_seen = running_pass() is not None
    for grad in grads:
        if grad is not None:
            remark = remark_on(grad, run.parameters[0].conventions, run.batch)
            if remark or is_seen:
                return remark
    return None


def _deliver(run: Run, grads: Sequence[Tensor | None], wanted: set[TrackedParameter]) -> None:
    """Turn the carriers' gradients into per-record gradients, and hand them to the `wanted` parameters."""
    batch = run.batch
    remark = _remark(run, grads)
    parameter_count = len(run.parameters)
    for delivery in reversed(run.deliveries):
        factors: Any = grads[delivery.carriers]
        if factors[0] is None:
            continue
        receiver: TrackedParameter | Source
        if delivery.source < parameter_count:
            receiver = run.parameters[delivery.source]
            reached = [receiver]
        else:
            receiver = run.computed_sources[delivery.source - parameter_count]
            reached = receiver.tracked_parameters
        if wanted.isdisjoint(reached):
            continue
        if remark:
            for tracked in reached:
                tracked.remark(remark)
        if delivery.ids is not None:
            position, layout = delivery.ids
            with disable_torch_function():  # The ids may be an argument, which reports its calls.
                ids = run.extras[position].detach()
            factors += (by_record(ids, layout.rows(ids, batch)),)
            for tracked in reached:
                tracked.looked_up = True
        read = [] if delivery.sampler is DenseGrads else run.reads.behind(factors)
        receiver.deliver(batch, delivery.sampler(*factors), read)
