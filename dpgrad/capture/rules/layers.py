"""The calls behind the usual layers: linear, convolution, embedding, normalisation and PReLU.

After `call`, each function in `LAYERS` has the signature of its torch function. It returns the call's result with a tap
on it, or None to decline the call, which then takes the fallback.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.torch_private import unsafe_view
from dpgrad.capture.call import CapturedCall, rows_of
from dpgrad.capture.taps import spread, tap
from dpgrad.grad_samplers.conv import conv_weight_grads
from dpgrad.grad_samplers.embedding import LookupGrads, lookup_grads
from dpgrad.grad_samplers.linear import matrix_grads, summed_to
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, wide_type, widen
from dpgrad.tracing.storage import set_tag
from dpgrad.tracing.tags import Rows, by_record
from dpgrad.tracing.tracer import untraced

# --- Linear layers ---


def tap_affine(
    call: CapturedCall, out: Tensor, rows: Rows, x: Tensor, weight: Tensor, bias: Any, *, flipped: bool = False
) -> Tensor:
    """Return `out` with a tap on it. It is `x @ weight.T + bias`, or `x @ weight + bias` if `flipped`."""
    weights = call.sources_among(weight)
    biases = call.sources_among(bias)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        grad = by_record(grad, rows)
        for source in weights:
            inputs = by_record(saved[0], rows)
            left, right = (inputs, grad) if flipped else (grad, inputs)
            yield matrix_grads(left, right, factored=source.tracked_parameters[0].looked_up)
        for source in biases:
            yield summed_to(grad, source.tensor.shape)

    to_save = [x] if weights else []  # Only the weight's gradient needs the input.
    return tap(out, rows, weights + biases, rule, *to_save)


def _affine_rows(call: CapturedCall, x: Tensor, weight: Tensor, bias: Any) -> Rows | None:
    """Return the rows of `x` if a shared matrix and bias are applied to each of them, and otherwise None."""
    rows = rows_of(x)
    if rows is None or rows.axis == x.ndim - 1:
        return None
    if weight.ndim != 2 or getattr(bias, "ndim", 1) > 1 or not call.are_shared(weight, bias):
        return None
    return rows


def _linear(call: CapturedCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    rows = _affine_rows(call, input, weight, bias)
    if rows is None:
        return None
    return tap_affine(call, call.run_keeping_rows(rows), rows, input, weight, bias)


def _addmm(
    call: CapturedCall, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    is_unscaled = beta == alpha == 1
    rows = _affine_rows(call, x=mat1, weight=mat2, bias=input) if is_unscaled else None
    if rows is None:
        return None
    return tap_affine(call, call.run_keeping_rows(rows), rows, x=mat1, weight=mat2, bias=input, flipped=True)


# --- Convolutions ---


def _by_channel(grads: Tensor, channel_axis: int, shape: torch.Size) -> DenseGrads:
    """Sum a tensor's [B, *tensor.shape] gradients over all of its axes but `channel_axis`, to [B, *shape]."""
    axes = [axis for axis in range(1, grads.ndim) if axis != channel_axis + 1]
    totals = grads.sum(axes, dtype=wide_type(grads))
    return DenseGrads(totals.view(grads.shape[0], *shape))


def _in_record_order(tensor: Tensor, rows: Rows) -> Tensor:
    """Return `tensor` with its `rows`, which are on axis 0, ordered so that each record's are next to each other."""
    if rows.owners is None and len(tensor) == rows.batch.size * rows.inner:
        return tensor
    return by_record(tensor, rows).flatten(0, 1)


def _convolution(call: CapturedCall, x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor | None:
    """Capture a convolution, transposed or not, of a batched input whose rows are on axis 0."""
    rows = rows_of(x)
    if rows is None or rows.axis != 0 or x.ndim != weight.ndim or not call.are_shared(weight, bias):
        return None
    weights = call.sources_among(weight)
    biases = call.sources_among(bias)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        for source in weights:
            yield conv_weight_grads(
                _in_record_order(saved[0], rows),
                _in_record_order(grad, rows),
                source.tensor.shape,
                records=rows.batch.size,
                **geometry,
            )
        for source in biases:
            yield _by_channel(by_record(grad, rows), 1, source.tensor.shape)

    to_save = [x] if weights else []
    return tap(call.run_keeping_rows(rows), rows, weights + biases, rule, *to_save)


def _conv(
    call: CapturedCall,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    return _convolution(
        call, input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, transposed=False
    )


def _conv_transpose(
    call: CapturedCall,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    return _convolution(
        call, input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, transposed=True
    )


# --- Table lookups ---


def ids_by_record(ids: Tensor, rows: Rows) -> Tensor:
    """Return `by_record(ids, rows)`, but with records that have fewer rows padded with -1, since 0 is an id."""
    return by_record(ids.long() + 1, rows) - 1


def _embedding(
    call: CapturedCall,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    rows = rows_of(indices)
    if rows is None or not call.sources_among(weight):
        return None
    (source,) = call.sources_among(weight)
    source.note_looked_up()

    def rule(grad: Tensor, ids: Tensor) -> list[SampleGrads]:
        ids = ids_by_record(ids, rows)
        return [lookup_grads(ids, by_record(grad, rows), len(source.tensor), padding_idx, scale_grad_by_freq)]

    return tap(call.run(), rows, [source], rule, indices)


def _look_up(call: CapturedCall, table: Tensor, index: Any) -> Tensor | None:
    """Capture `table[index]`, also if it is written `table[index, :]` or `table[index, ...]`."""
    if type(index) is tuple and index:
        index, *other_indices = index
        for other in other_indices:
            takes_whole_axis = other is Ellipsis or (type(other) is slice and other == slice(None))
            if not takes_whole_axis:
                return None
    rows = rows_of(index)
    if rows is None or index.dtype not in (torch.int32, torch.int64) or not call.sources_among(table):
        return None
    (source,) = call.sources_among(table)
    source.note_looked_up()
    table_size = len(table)
    row_shape = table.shape[1:]

    def rule(grad: Tensor, ids: Tensor) -> list[SampleGrads]:
        ids = ids.long() % table_size  # A negative index counts from the end.
        ids = by_record(ids, rows).flatten(1).to(grad.device)
        grads = by_record(grad, rows).reshape(*ids.shape, row_shape.numel())
        return [LookupGrads(ids, grads, table_size, row_shape)]

    return tap(call.run(), rows, [source], rule, index)


def _index_select(call: CapturedCall, input: Tensor, dim: Any, index: Tensor) -> Tensor | None:
    if dim in (0, -input.ndim) and index.ndim == 1:
        return _look_up(call, input, index)
    return None


# --- Normalisation and PReLU ---


def _scale_and_shift(
    call: CapturedCall,
    x: Tensor,
    weight: Any,
    bias: Any,
    features: Callable[[Tensor], Tensor],
    channel_axis: int | None,
) -> Tensor | None:
    """Capture a call whose gradients for `weight` and `bias` are those of `features(x) * weight + bias`.

    They lie along `channel_axis` of `x`, or along its last axes if that is None. `features` must return a new tensor.
    """
    rows = rows_of(x)
    weights = call.sources_among(weight)
    biases = call.sources_among(bias)
    sources = weights + biases
    has_other_sources = len(call.sources) > len(sources)
    if rows is None or not call.are_shared(weight, bias) or has_other_sources:
        return None
    assert rows.axis is not None
    if channel_axis is None:
        weight_spans_rows = rows.axis >= x.ndim - sources[0].tensor.ndim
    else:
        weight_spans_rows = rows.axis == channel_axis
    if weight_spans_rows:
        return None

    def sum_by_record(grads: Tensor, shape: torch.Size) -> SampleGrads:
        grads = by_record(grads, rows)
        if channel_axis is None:
            return summed_to(grads, shape)
        return _by_channel(grads, channel_axis, shape)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        for source in weights:
            # The product is as large as the input. It gets no name, so that it is freed before the `yield`.
            yield sum_by_record(features(widen(saved[0])).mul_(grad), source.tensor.shape)
        for source in biases:
            yield sum_by_record(grad, source.tensor.shape)

    to_save = [x] if weights else []
    return tap(call.run(), rows, sources, rule, *to_save)


def _layer_norm(
    call: CapturedCall,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:
    def normalize(x: Tensor) -> Tensor:
        return F.layer_norm(x, normalized_shape, eps=eps)

    return _scale_and_shift(call, input, weight, bias, normalize, channel_axis=None)


def _rms_norm(
    call: CapturedCall, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Tensor | None:
    def normalize(x: Tensor) -> Tensor:
        return F.rms_norm(x, normalized_shape, eps=eps)

    return _scale_and_shift(call, input, weight, None, normalize, channel_axis=None)


def _group_norm(
    call: CapturedCall,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor | None:
    rows = rows_of(input)
    if rows is None or rows.axis != 0:
        return None
    sources = call.sources_among(weight, bias)
    can_fold = len(sources) == 2 and input.is_contiguous() and weight.element_size() >= 4
    if not can_fold:

        def normalize(x: Tensor) -> Tensor:
            return F.group_norm(x, num_groups, eps=eps)

        return _scale_and_shift(call, input, weight, bias, normalize, channel_axis=1)

    # With the rows folded into the channels, torch's own backward kernel yields each row's gradients.
    with untraced():
        length = len(input)
        folded = input.view(1, -1, *input.shape[2:])
        folded_weight = spread(sources[0], rows, 2, length).reshape(-1)
        folded_bias = spread(sources[1], rows, 2, length).reshape(-1)
        out = torch.group_norm(folded, length * num_groups, folded_weight, folded_bias, eps, cudnn_enabled)
        out = unsafe_view(out, input.shape)
    rows.batch.used = True
    set_tag(out, rows)
    return out


def _batch_or_instance_norm(
    norm: Any,
    call: CapturedCall,
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    """Capture `norm`, which is `torch.batch_norm` or `torch.instance_norm`. They take the same arguments."""
    if not call.are_shared(running_mean, running_var):
        return None
    statistics = None
    if not own_statistics:
        with untraced():  # They are copied because they may change before the backward pass.
            statistics = (running_mean.clone(), running_var.clone())

    def normalize(x: Tensor) -> Tensor:
        mean = variance = None
        if statistics is not None:
            mean = statistics[0].to(x.dtype)
            variance = statistics[1].to(x.dtype)
        return norm(x, None, None, mean, variance, own_statistics, 0.0, eps, cudnn_enabled)

    return _scale_and_shift(call, input, weight, bias, normalize, channel_axis=1)


def _prelu(call: CapturedCall, input: Tensor, weight: Tensor) -> Tensor | None:
    def negative_part(x: Tensor) -> Tensor:
        return x.clamp(max=0)

    channel_axis = 1 if weight.numel() > 1 else None
    return _scale_and_shift(call, input, weight, None, negative_part, channel_axis)


#: By torch function, the rule that captures it.
LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _conv),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _conv_transpose),
    torch.embedding: _embedding,
    Tensor.__getitem__: _look_up,
    **dict.fromkeys((torch.index_select, Tensor.index_select), _index_select),
    torch.layer_norm: _layer_norm,
    torch.rms_norm: _rms_norm,
    torch.group_norm: _group_norm,
    torch.batch_norm: partial(_batch_or_instance_norm, torch.batch_norm),
    torch.instance_norm: partial(_batch_or_instance_norm, torch.instance_norm),
    torch.prelu: _prelu,
}
