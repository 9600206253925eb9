"""Handing the per-record gradients that a tap has computed to the parameters that the backward pass is for."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_autocast, disable_subclass_torch_function, will_execute_node
from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.passes import remark_on
from dpgrad.capture.sources import Source
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.tracer import untraced

#: `rule(output_grad, *saved)` gives the per-record gradients of each source, in order. It must get its activations
#: from `saved`: one that it held itself would outlive the backward pass.
Rule = Callable[..., Iterable[SampleGrads]]


def leaves_of(sources: Sequence[Source]) -> list[Tensor]:
    """Return the tensors through which autograd reaches the parameters of `sources`, in order."""
    leaves = []
    for source in sources:
        leaves += source.leaves(source.tracked_parameters)
    return leaves


def is_wanted_now(accumulator: Any, tracked: TrackedParameter) -> bool:
    """Return whether this backward pass is for the parameter behind `accumulator`, and not only for an input."""
    if tracked.diverted is not None:
        return True
    try:
        is_wanted: bool = will_execute_node(accumulator)
    except RuntimeError:  # torch raises this for a leaf that `autograd.grad` was asked for.
        raise DpgradError(
            f"torch.autograd.grad() was asked for {tracked.name}, whose gradient is only released with noise. "
            "Call loss.backward() and optimizer.step(), then read p.grad. If the loss needs that gradient, as in "
            f"meta-learning, each record needs a pass of its own. {ONE_BY_ONE}"
        ) from None
    return is_wanted


def wanted_sources(node: Any, sources: Sequence[Source]) -> list[Source]:
    """Return those of a tap's sources for any of whose parameters this backward pass is."""
    edges = node.next_functions
    position = 1  # A tap's first input is the tensor that it passes on. Then come the `leaves_of` its sources.
    wanted = []
    for source in sources:
        is_source_wanted = False
        # There is no early exit: each parameter takes one edge, and the check on any of them may raise.
        for _ in source.tracked_parameters:
            if is_wanted_now(edges[position][0], source.tracked_parameters[0]):
                is_source_wanted = True
            position += 1
        if is_source_wanted:
            wanted.append(source)
    return wanted


def _parameters_of(sources: list[Source]) -> list[TrackedParameter]:
    return [tracked for source in sources for tracked in source.tracked_parameters]


def _plain_aliases(grad: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a dense alias of `grad`, and aliases of `saved`, as tensors that report no calls and have no history."""
    with disable_subclass_torch_function(), untraced():
        grad = grad.detach()
        return grad if grad.layout is torch.strided else grad.to_dense(), [tensor.detach() for tensor in saved]


def deliver_no_records(wanted: list[Source], empty_batch: Batch, grad: Tensor) -> None:
    """Give each parameter the gradients of an empty batch, in place of `grad` of the records that stood in for it."""
    if empty_batch.is_empty_selection:
        return  # It adds nothing to the gradients of the batch that it was selected from.
    for tracked in _parameters_of(wanted):
        no_grads = torch.zeros(0, *tracked.parameter.shape, device=grad.device)
        tracked.deliver(empty_batch, DenseGrads(no_grads), [])


def deliver(
    sources: Sequence[Source], wanted: list[Source], batch: Batch, rule: Rule, grad: Tensor, saved: Sequence[Tensor]
) -> None:
    """Give those of `sources` that are `wanted` their results of `rule(grad, *saved)`. Gradients must be off."""
    grad, inputs = _plain_aliases(grad, saved)
    remark = remark_on(grad, wanted[0].tracked_parameters[0].conventions, batch)
    if remark:
        for tracked in _parameters_of(wanted):
            tracked.remark(remark)
    with disable_autocast():
        for source, grads in zip(sources, rule(grad, *inputs), strict=True):
            if source in wanted:
                source.deliver(batch, grads, inputs)
