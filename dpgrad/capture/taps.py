"""Taps: autograd nodes that turn a call's output gradient into per-record gradients of the call's sources.

A captured call runs with its sources detached, and a tap is put on its output. In the backward pass, the tap hands the
output's gradient on unchanged, and also gives it to a rule, whose results go to the sources' parameters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import in_function_transform
from dpgrad.capture.delivery import Rule, deliver, deliver_no_records, leaves_of, wanted_sources
from dpgrad.capture.first_order_only import first_order_only
from dpgrad.capture.second_order import SecondOrder, zero_terms
from dpgrad.capture.sources import Source
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.linear import summed_to
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, SampleGrads
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.tags import Rows, by_record, keep_record
from dpgrad.tracing.tracer import untraced


class _Tap(torch.autograd.Function):
    """The identity on `out`. The parameters are inputs so that autograd runs it, but it sends them no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        rows: Rows,
        sources: Sequence[Source],
        rule: Rule,
        second_order: SecondOrder | None,
        saved: Sequence[Tensor],
        *tensors: Tensor,
    ) -> Tensor:
        """`tensors` are the leaves of the sources, followed by `saved` if there is a `second_order`."""
        ctx.tapped_rows = rows  # Code that walks the graph recognises a tap by this attribute.
        ctx.sources = sources
        ctx.rule = rule
        ctx.second_order = second_order
        ctx.set_materialize_grads(False)
        # Saved through autograd, they are guarded against in-place writes and freed by checkpointing.
        ctx.save_for_backward(*saved)
        # An alias that autograd does not take for a view, so in-place operators may follow.
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input_grads = (grad,) + (None,) * (len(ctx.needs_input_grad) - 1)
        batch = ctx.tapped_rows.batch
        wanted = wanted_sources(ctx, ctx.sources)
        if grad is None:
            return input_grads
        if torch.is_grad_enabled():
            return _backward_with_graph(ctx, grad, wanted)
        if batch.fills is not None:
            deliver_no_records(wanted, batch.fills, grad)
        elif wanted:
            deliver(ctx.sources, wanted, batch, ctx.rule, grad, ctx.saved_tensors)
        return input_grads


def _backward_with_graph(node: Any, grad: Tensor, wanted: list[Source]) -> tuple[Tensor | None, ...]:
    """Run a tap's backward under `create_graph=True`, where the gradients that it returns may be differentiated."""
    rows, sources = node.tapped_rows, node.sources
    saved = node.saved_tensors  # A checkpoint allows one read in each pass.
    with torch.no_grad():
        if rows.batch.fills is not None:
            deliver_no_records(wanted, rows.batch.fills, grad)
        elif wanted:
            deliver(sources, wanted, rows.batch, node.rule, grad, saved)

    terms: list[Tensor | None] = []
    passes_gradient_on = node.needs_input_grad[0]
    if node.second_order is not None:
        terms = zero_terms(rows, sources, node.rule, node.second_order, grad, saved)
    elif passes_gradient_on and rows.batch.fills is None:
        grad = first_order_only(grad, sources[0].name, leaves_of(sources))
    no_grads = (None,) * (len(node.needs_input_grad) - 1 - len(terms))
    return (grad, *no_grads, *terms)


# `Function.apply` itself only prepares the arguments for `torch.func`'s transforms, which takes as long as the rest.
_apply_tap = super(torch.autograd.Function, _Tap).apply  # type: ignore[misc]


def tap(
    out: Tensor,
    rows: Rows,
    sources: Sequence[Source],
    rule: Rule,
    *saved: Tensor,
    second_order: SecondOrder | None = None,
) -> Tensor:
    """Return `out` with a tap on it, which calls `rule(output_grad, *saved)` in the backward pass.

    `out` has the tag `rows`, and must have been computed with `sources` detached. Without a `second_order`, the
    gradients of the call's inputs cannot be differentiated again. With one, those inputs must be among `saved` with
    their history, and any source there must be detached.
    """
    if not sources:
        return out
    if in_function_transform():
        raise DpgradError(
            f"{sources[0].name} is used on the records inside a transform of torch.func, such as grad or vmap, where "
            "dpgrad cannot take each record's gradient. Call the layer on the whole batch, and take an input gradient "
            f"with torch.autograd.grad(out.sum(), x, create_graph=True). {ONE_BY_ONE}"
        )
    with untraced():
        tensors = leaves_of(sources)
        if second_order is None:
            saved = tuple(map(Tensor.detach, saved))
        else:
            tensors += saved
        tapped: Tensor = _apply_tap(out, rows, sources, rule, second_order, saved, *tensors)
        return tapped


def spread(source: Source, rows: Rows, from_end: int, length: int) -> Tensor:
    """Return the source with a copy for each of `length` rows on axis `-from_end`, and with a tap on it.

    Ordinary autograd then yields the per-record gradients of whatever call lines it up with those rows. If `rows` are
    those of a single record, no copies are needed, and `from_end` and `length` are ignored.
    """
    shape = source.tensor.shape

    def sum_over_copies(grad: Tensor) -> list[SampleGrads]:
        return [summed_to(by_record(grad, rows), shape)]

    with untraced():
        value = source.tensor.detach()
        if rows.axis is None:
            return tap(value, rows, [source], sum_over_copies)
        missing_axes = (None,) * (from_end - value.ndim)
        value = value[missing_axes]
        rows = rows.on(value.ndim - from_end)
        if value.shape[-from_end] == 1:
            sizes = [length if axis == rows.axis else -1 for axis in range(value.ndim)]
            return tap(value.expand(sizes), rows, [source], sum_over_copies)

    # The source has `length` different rows already, so a record's gradient is zero outside that record's rows.
    def keep_own_rows(grad: Tensor) -> list[SampleGrads]:
        def compute(records: slice) -> Tensor:
            return torch.stack([keep_record(grad, rows, record) for record in range(records.start, records.stop)])

        return [ChunkedGrads(compute, rows.batch.size, shape.numel())]

    return tap(value, rows, [source], keep_own_rows)
