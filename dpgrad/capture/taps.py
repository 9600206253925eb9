"""The autograd node that turns a call's output gradient into per-record gradients of its sources."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_autocast, disable_subclass_torch_function, will_execute_node
from dpgrad.capture.passes import remark_on
from dpgrad.capture.sources import Source
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.linear import summed_to
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, SampleGrads
from dpgrad.tracing.tags import Rows, by_record, keep_record
from dpgrad.tracing.tracer import untraced

#: From the output gradient and the saved tensors, each source's gradients in turn.
#: It must hold no activation itself, or that would outlive the backward pass.
Rule = Callable[..., Iterable[SampleGrads]]


def _is_wanted(accumulator: Any, source: Source) -> bool:
    """Return whether this backward pass is for the parameters, and not only for an input."""
    if source.tracked_parameters[0].diverted is not None:
        return True
    try:
        return bool(will_execute_node(accumulator))
    except RuntimeError:
        raise DpgradError(
            f"torch.autograd.grad() was asked for {source.name}, whose gradient is only released with noise. "
            "Call loss.backward() and optimizer.step(), then read p.grad."
        ) from None


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        rows: Rows,
        sources: Sequence[Source],
        rule: Rule,
        saved: list[Tensor],
        *parameters: Tensor,
    ) -> Tensor:
        ctx.tapped_rows, ctx.sources, ctx.rule = rows, sources, rule
        ctx.set_materialize_grads(False)
        # Saved through autograd, they are guarded against in-place writes and freed by checkpointing.
        ctx.save_for_backward(*saved)
        # An alias that autograd does not take for a view, so in-place operators may follow.
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        nothing = (None,) * (len(ctx.needs_input_grad) - 1)
        sources, batch = ctx.sources, ctx.tapped_rows.batch
        if torch.is_grad_enabled():
            raise DpgradError(
                f"create_graph=True differentiates through {sources[0].name} twice, as a gradient penalty "
                "does, and dpgrad has per-record gradients of the first order only. Use a finite-difference penalty, "
                "spectral normalisation or weight clipping instead."
            )
        accumulators = iter(ctx.next_functions[1:])
        wanted = [
            any([_is_wanted(next(accumulators)[0], source) for _ in source.tracked_parameters])  # noqa: C419
            for source in sources
        ]
        if grad is None or not any(wanted):
            return grad, *nothing
        tracked_parameters = [tracked for source in compress(sources, wanted) for tracked in source.tracked_parameters]
        if batch.fills is not None:
            # An empty selection adds nothing to the gradients of the batch that it was made from.
            for tracked in () if batch.fills.is_empty_selection else tracked_parameters:
                tracked.deliver(
                    batch.fills, DenseGrads(torch.zeros(0, *tracked.parameter.shape, device=grad.device)), []
                )
            return grad, *nothing
        saved = ctx.saved_tensors
        with disable_subclass_torch_function(), untraced():
            saved, plain = [tensor.detach() for tensor in saved], grad.detach().to_dense()
        if remark := remark_on(plain, tracked_parameters[0].conventions, batch):
            for tracked in tracked_parameters:
                tracked.remark(remark)
        with disable_autocast():
            for source, grads in compress(zip(sources, ctx.rule(plain, *saved), strict=True), wanted):
                source.deliver(batch, grads, saved)
        return grad, *nothing


def tap(out: Tensor, rows: Rows, sources: Sequence[Source], rule: Rule, *saved: Tensor) -> Tensor:
    """Return `out`, computed with `sources` detached, so that its gradient goes to `rule` as well."""
    if not sources:
        return out
    with untraced():
        parameters = [leaf for source in sources for leaf in source.leaves(source.tracked_parameters)]
        return _Tap.apply(out, rows, sources, rule, [tensor.detach() for tensor in saved], *parameters)


def spread(source: Source, rows: Rows, from_end: int, length: int) -> Tensor:
    """Return the source with a row of its own for each of `length` rows, on axis `-from_end`.

    Ordinary autograd then yields the per-record gradients of whatever broadcasts it against those rows.
    """
    shape = source.tensor.shape
    with untraced():
        value = source.tensor.detach()
        if rows.axis is None:
            return tap(value, rows, [source], lambda grad: [summed_to(by_record(grad, rows), shape)])
        value = value[(None,) * (from_end - value.ndim)]
        rows = rows.on(value.ndim - from_end)
        if value.shape[-from_end] == 1:
            sizes = [length if axis == rows.axis else -1 for axis in range(value.ndim)]
            return tap(value.expand(sizes), rows, [source], lambda grad: [summed_to(by_record(grad, rows), shape)])

    def own_rows(grad: Tensor) -> list[SampleGrads]:
        def compute(records: slice) -> Tensor:
            return torch.stack([keep_record(grad, rows, record) for record in range(records.start, records.stop)])

        return [ChunkedGrads(compute, rows.batch.size, shape.numel())]

    return tap(value, rows, [source], own_rows)
