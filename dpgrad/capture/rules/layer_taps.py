"""The taps of linear, convolution and normalisation layers.

Each function takes a layer's result `out`, which has `rows` and was computed from `x` with the weight and the bias
detached. `weight` and `bias` are their sources, or None for one that is frozen or absent.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dpgrad.capture.second_order import BIAS_ONLY, LINEAR, SecondOrder
from dpgrad.capture.sources import Source
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.conv import conv_weight_grads
from dpgrad.grad_samplers.linear import matrix_grads, summed_to
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, wide_type, widen
from dpgrad.tracing.tags import Rows, by_record


def _tap_layer(
    out: Tensor,
    rows: Rows,
    x: Tensor,
    weight: Source | None,
    bias: Source | None,
    rule: Callable[..., Any],
    second_order: SecondOrder = LINEAR,
) -> Tensor:
    """Put a tap on `out` that calls `rule(grad, x)`. Only the weight's gradient needs `x`, so it may be left out."""
    if weight is None:
        return out if bias is None else tap(out, rows, [bias], rule, second_order=BIAS_ONLY)
    return tap(out, rows, [weight] if bias is None else [weight, bias], rule, x, second_order=second_order)


def _is_in_record_order(tensor: Tensor, rows: Rows) -> bool:
    """Return whether axis 0 has all rows of the first record, then all of the second, and so on."""
    return rows.axis == 0 and rows.owners is None and tensor.shape[0] == rows.batch.size * rows.inner


def _has_one_row_each(tensor: Tensor, rows: Rows) -> bool:
    """Return whether index b of axis 0 is all that record b has."""
    return rows.axis == 0 and rows.owners is None and tensor.shape[0] == rows.batch.size


def records_first(tensor: Tensor, rows: Rows) -> Tensor:
    """Return [B, ...], with the same later axes as `by_record(tensor, rows)` but perhaps not its axis 1 of length 1."""
    return tensor if _has_one_row_each(tensor, rows) else by_record(tensor, rows)


def tap_matrix(
    out: Tensor, rows: Rows, x: Tensor, weight: Source | None, bias: Source | None, *, flipped: bool = False
) -> Tensor:
    """`out` is `x @ weight.T + bias`, or `x @ weight + bias` if `flipped`."""
    if weight is None and bias is None:
        return out

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        grad = records_first(grad, rows)
        if weight is not None:
            inputs = records_first(saved[0], rows)
            left, right = (inputs, grad) if flipped else (grad, inputs)
            yield matrix_grads(left, right, factored=weight.tracked_parameters[0].looked_up)
        if bias is not None:
            shape = bias.tensor.shape
            sums = summed_to(grad, shape[-1:])
            yield DenseGrads(sums.grads[:, None]) if len(shape) == 2 else sums  # Such a bias is [1, features].

    return _tap_layer(out, rows, x, weight, bias, rule)


def _by_channel(grads: Tensor, rows: Rows, channel_axis: int, shape: torch.Size) -> DenseGrads:
    """Return [B, *shape]: for each record, the sum of `grads` over all axes but `channel_axis`."""
    if channel_axis == 1 and len(shape) == 1 and grads.ndim > 2 and _has_one_row_each(grads, rows):
        return DenseGrads(grads.sum(tuple(range(2, grads.ndim)), dtype=wide_type(grads)))
    split = by_record(grads, rows)
    axes = [axis for axis in range(1, split.ndim) if axis != channel_axis + 1]
    totals = split.sum(axes, dtype=wide_type(split))
    return DenseGrads(totals.view(split.shape[0], *shape))


def _in_record_order(tensor: Tensor, rows: Rows) -> Tensor:
    """Return `tensor` with its `rows`, which are on axis 0, ordered so that each record's are next to each other."""
    return tensor if _is_in_record_order(tensor, rows) else by_record(tensor, rows).flatten(0, 1)


def tap_convolution(
    out: Tensor, rows: Rows, x: Tensor, weight: Source | None, bias: Source | None, geometry: dict[str, Any]
) -> Tensor:
    """`out` is a convolution of `x`, whose rows are on axis 0. `geometry` has keywords for `conv_weight_grads`."""

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        if weight is not None:
            inputs = _in_record_order(saved[0], rows)
            yield conv_weight_grads(
                inputs,
                _in_record_order(grad, rows),
                weight.tensor.shape,
                records=rows.batch.size,
                computed=weight.flipped is None,
                **geometry,
            )
        if bias is not None:
            yield _by_channel(grad, rows, 1, bias.tensor.shape)

    return _tap_layer(out, rows, x, weight, bias, rule)


def _gain_terms(features: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor, gain: Tensor) -> Tensor:
    """Return `features(x) * grad`, whose sum in float32 is the gradient of `gain`.

    On a GPU, a layer that is all in bf16 gets no float32 copy of `x`. Each term is then rounded, as `grad` has been,
    and the sum is not. The ordinary gradient rounds the sum, which loses about as much.
    """
    stays_narrow = not x.is_cpu and x.dtype is grad.dtype is gain.dtype is torch.bfloat16
    return features(x if stays_narrow else widen(x)).mul_(grad)


def _change_of_features(features: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of `features(x)` as `x` moves along `direction`, in at least float32.

    The features' Jacobian is symmetric, so one backward pass computes that.
    """
    with torch.enable_grad():
        x = widen(x).detach().requires_grad_()
        (change,) = torch.autograd.grad([features(x)], [x], [widen(direction)])
    return change


def tap_scale_and_shift(
    out: Tensor,
    rows: Rows,
    x: Tensor,
    weight: Source | None,
    bias: Source | None,
    features: Callable[[Tensor], Tensor],
    channel_axis: int | None = None,
) -> Tensor:
    """`out` has the same gradients for the weight and the bias as `features(x) * weight + bias`.

    They lie along `channel_axis` of `x`, or along its last axes if that is None. `features` must return a new tensor,
    and have a symmetric Jacobian, as every normalisation and every elementwise function has.
    """

    def sum_by_record(grads: Tensor, shape: torch.Size) -> SampleGrads:
        if channel_axis is None:
            return summed_to(records_first(grads, rows), shape)
        return _by_channel(grads, rows, channel_axis, shape)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        if weight is not None:
            # The product is as large as the input. It gets no name, so that it is freed before the `yield`.
            yield sum_by_record(_gain_terms(features, saved[0], grad, weight.tensor), weight.tensor.shape)
        if bias is not None:
            yield sum_by_record(grad, bias.tensor.shape)

    def derivative(position: int, direction: Tensor, grad: Tensor, x: Tensor) -> list[SampleGrads]:
        assert weight is not None
        return [sum_by_record(_change_of_features(features, x, direction) * grad, weight.tensor.shape)]

    return _tap_layer(out, rows, x, weight, bias, rule, SecondOrder(1, derivative))
