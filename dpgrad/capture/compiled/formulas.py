"""Per-record gradients, as computed inside a compiled backward graph.

Each formula takes the number of records, the gradient of a call's result and the call's input. It returns tensors that
have the records on axis 0: a source's dense gradients, or the factors from which a gradient sampler goes on. A formula
must not branch on a size or call `len`, since either would tie the graph to one batch size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dpgrad._base.torch_private import disable_autocast
from dpgrad.capture.compiled.sizes import Layout
from dpgrad.grad_samplers.sample_grads import wide_type, widen

#: `formula(records, grad, *saved)`.
Formula = Callable[..., Sequence[Tensor]]


class _Tap(torch.autograd.Function):
    """The identity on `out`. Its backward pass gives each carrier one of the formula's results as its gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, formula: Formula, records: int, saved_count: int, *tensors: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.records = records
        ctx.shapes = [carrier.shape for carrier in tensors[saved_count:]]
        ctx.save_for_backward(*tensors[:saved_count])
        return out.detach()  # An alias that autograd does not take for a view, so in-place operators may follow.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        with disable_autocast(), torch.no_grad():
            results = ctx.formula(ctx.records, grad, *saved)
        results = [reshaped(result, shape) for result, shape in zip(results, ctx.shapes, strict=True)]
        return grad, None, None, None, *[None] * len(saved), *results


def tap(formula: Formula, out: Tensor, records: int, saved: Sequence[Tensor], carriers: Sequence[Tensor]) -> Tensor:
    """Return `out`, whose gradient `formula` will turn into those of the `carriers`."""
    return _Tap.apply(out, formula, records, len(saved), *saved, *carriers)


def reshaped(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """Return `tensor` in `shape`. If it has that shape already, this adds no call to the graph."""
    if tensor.ndim == len(shape) and all(
        statically_known_true(a == b) for a, b in zip(tensor.shape, shape, strict=True)
    ):
        return tensor
    return tensor.reshape(shape)


def lined_up(source: Tensor, leader: Tensor, axis: int) -> Tensor:
    """Return a source with a copy for each row of `leader`, which has them on `axis`."""
    from_end = leader.ndim - axis
    if source.ndim == 0 and leader.is_floating_point():
        # A scalar does not widen the result's type, and may be on the CPU. Once it has axes, neither holds.
        source = source.to(leader.device, leader.dtype)
    source = source[(None,) * (from_end - source.ndim)]
    sizes = [-1] * source.ndim
    sizes[-from_end] = leader.size(axis)
    return source.expand(sizes)


def as_terms(tensor: Tensor, layout: Layout, records: int) -> Tensor:
    """Return [B, T, N]: the T vectors along the last axis that each record has in `tensor`."""
    if layout != Layout(0, None):
        tensor = layout.by_record(tensor, records)
    width = tensor.size(-1)
    return reshaped(tensor, (records, tensor.numel() // (records * width), width))


def summed(tensor: Tensor, layout: Layout, records: int, kept_axes: Sequence[int]) -> Tensor:
    """Return each record's sum of `tensor` over all axes but `kept_axes`, with the records on axis 0."""
    if layout.axis == 0 and statically_known_true(tensor.size(0) == records):
        axes = [axis for axis in range(1, tensor.ndim) if axis not in kept_axes]
    elif layout == Layout(0, None) and list(kept_axes) == [tensor.ndim - 1]:
        axes = [1]
        tensor = as_terms(tensor, layout, records)
    else:
        axes = [axis + 1 for axis in range(tensor.ndim) if axis not in kept_axes]
        tensor = layout.by_record(tensor, records)
    # With no axes, `sum` would add up everything.
    return tensor.sum(axes, dtype=wide_type(tensor)) if axes else widen(tensor)


def outer_products(left: Tensor, right: Tensor, keeps_narrow: bool) -> Tensor:
    """Return the dense [B, M, N] gradients of a matrix from their factors, [B, T, M] and [B, T, N].

    With `keeps_narrow`, both have one half-precision type, which the device can multiply into float32.
    """
    if keeps_narrow:
        return torch.bmm(left.mT, right, out_dtype=torch.float32)
    dtype = torch.promote_types(wide_type(left), wide_type(right))
    return torch.bmm(left.to(dtype).mT, right.to(dtype))


def pointwise_convolution(stride: Sequence[int], keeps_narrow: bool, grad: Tensor, inputs: Tensor) -> Tensor:
    """Return the dense gradients of a convolution whose kernel has one position, with one row for each record."""
    if any(step != 1 for step in stride):
        index: Any = (..., *[slice(None, None, step) for step in stride])
        inputs = inputs[index]
    return outer_products(grad.flatten(2).mT, inputs.flatten(2).mT, keeps_narrow)


def mean_within_records(func: Any, layout: Layout, records: int, **arguments: Any) -> Tensor:
    """Compute a model's own mean cross-entropy as `class_losses.py` does: within each record, then over them."""
    losses = func(**arguments)
    is_counted = arguments["target"] != arguments["ignore_index"]
    token_counts = layout.by_record(is_counted, records).reshape(records, -1).sum(1)
    totals = layout.by_record(widen(losses), records).reshape(records, -1).sum(1)
    return (totals / token_counts.clamp(min=1)).mean().to(losses.dtype)
