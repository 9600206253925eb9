"""The calls behind the usual layers. Each function has torch's own signature, and returns None to decline a call."""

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


def tap_affine(
    call: CapturedCall, out: Tensor, rows: Rows, x: Tensor, weight: Tensor, bias: Any, *, flipped: bool = False
) -> Tensor:
    """Tap `out`, which is `x @ weight.T + bias`, or `x @ weight + bias` if `flipped`."""
    weights, biases = call.sources_among(weight), call.sources_among(bias)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        grad = by_record(grad, rows)
        for source in weights:
            factors = (grad, by_record(saved[0], rows))
            yield matrix_grads(*factors[:: -1 if flipped else 1], factored=source.tracked_parameters[0].looked_up)
        for source in biases:
            yield summed_to(grad, source.tensor.shape)

    return tap(out, rows, weights + biases, rule, *[x for _ in weights])


def _is_affine(call: CapturedCall, x: Tensor, weight: Tensor, bias: Any) -> Rows | None:
    rows = rows_of(x)
    fits = weight.ndim == 2 and getattr(bias, "ndim", 1) <= 1 and call.are_shared(weight, bias)
    return rows if rows and fits and rows.axis != x.ndim - 1 else None


def _linear(call: CapturedCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    rows = _is_affine(call, input, weight, bias)
    return tap_affine(call, call.run_keeping_rows(rows), rows, input, weight, bias) if rows else None


def _addmm(
    call: CapturedCall, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    rows = _is_affine(call, mat1, mat2, input) if beta == alpha == 1 else None
    return tap_affine(call, call.run_keeping_rows(rows), rows, mat1, mat2, input, flipped=True) if rows else None


def _by_channel(grads: Tensor, channel: int, shape: torch.Size) -> DenseGrads:
    """Sum [B, *tensor.shape] gradients over all of the tensor's axes but `channel`."""
    axes = [axis for axis in range(1, grads.ndim) if axis != channel + 1]
    return DenseGrads(grads.sum(axes, dtype=wide_type(grads)).view(grads.shape[0], *shape))


def _convolution(call: CapturedCall, x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor | None:
    rows = rows_of(x)
    if rows is None or rows.axis != 0 or x.ndim != weight.ndim or not call.are_shared(weight, bias):
        return None
    weights, biases = call.sources_among(weight), call.sources_among(bias)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        def adjacent(tensor: Tensor) -> Tensor:
            in_order = rows.owners is None and len(tensor) == rows.batch.size * rows.inner
            return tensor if in_order else by_record(tensor, rows).flatten(0, 1)

        for source in weights:
            shape = source.tensor.shape
            yield conv_weight_grads(adjacent(saved[0]), adjacent(grad), shape, records=rows.batch.size, **geometry)
        for source in biases:
            yield _by_channel(by_record(grad, rows), 1, source.tensor.shape)

    return tap(call.run_keeping_rows(rows), rows, weights + biases, rule, *[x for _ in weights])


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
    call: CapturedCall, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor | None:  # fmt: skip
    return _convolution(
        call, input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, transposed=True
    )


def _embedding(
    call: CapturedCall, weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:  # fmt: skip
    rows = rows_of(indices)
    if rows is None or not call.sources_among(weight):
        return None
    (source,) = call.sources_among(weight)
    source.note_looked_up()

    def rule(grad: Tensor, ids: Tensor) -> list[SampleGrads]:
        # Shifted, so that the zeros that pad uneven records are not counted as id 0.
        ids = by_record(ids.long() + 1, rows) - 1
        return [lookup_grads(ids, by_record(grad, rows), len(source.tensor), padding_idx, scale_grad_by_freq)]

    return tap(call.run(), rows, [source], rule, indices)


def _look_up(call: CapturedCall, table: Tensor, index: Any) -> Tensor | None:
    """Capture `table[index]`, also if it is written `table[index, :]` or `table[index, ...]`."""
    index, *others = index if type(index) is tuple and index else (index,)
    whole_rows = all(other is Ellipsis or (type(other) is slice and other == slice(None)) for other in others)
    rows = rows_of(index)
    if rows is None or index.dtype not in (torch.int32, torch.int64) or not whole_rows or not call.sources_among(table):
        return None
    (source,) = call.sources_among(table)
    source.note_looked_up()
    table_size, row_shape = len(table), table.shape[1:]

    def rule(grad: Tensor, ids: Tensor) -> list[SampleGrads]:
        ids = by_record(ids.long() % table_size, rows).flatten(1).to(grad.device)
        grads = by_record(grad, rows).reshape(*ids.shape, row_shape.numel())
        return [LookupGrads(ids, grads, table_size, row_shape)]

    return tap(call.run(), rows, [source], rule, index)


def _index_select(call: CapturedCall, input: Tensor, dim: Any, index: Tensor) -> Tensor | None:
    return _look_up(call, input, index) if dim in (0, -input.ndim) and index.ndim == 1 else None


def _scale_and_shift(
    call: CapturedCall, x: Tensor, weight: Any, bias: Any, channel: int | None, features: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """Tap a call that is `features(x) * weight + bias`, along `channel` or else along the last axes."""
    rows = rows_of(x)
    weights, biases = call.sources_among(weight), call.sources_among(bias)
    if rows is None or not call.are_shared(weight, bias) or len(call.sources) > len(weights + biases):
        return None
    assert rows.axis is not None
    if rows.axis == channel or (channel is None and rows.axis >= x.ndim - (weights + biases)[0].tensor.ndim):
        return None

    def total(grads: Tensor, shape: torch.Size) -> SampleGrads:
        grads = by_record(grads, rows)
        return summed_to(grads, shape) if channel is None else _by_channel(grads, channel, shape)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        for source in weights:
            yield total(features(widen(saved[0])).mul_(grad), source.tensor.shape)
        for source in biases:
            yield total(grad, source.tensor.shape)

    return tap(call.run(), rows, weights + biases, rule, *[x for _ in weights])


def _layer_norm(
    call: CapturedCall, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:  # fmt: skip
    return _scale_and_shift(call, input, weight, bias, None, lambda x: F.layer_norm(x, normalized_shape, eps=eps))


def _rms_norm(
    call: CapturedCall, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Tensor | None:
    return _scale_and_shift(call, input, weight, None, None, lambda x: F.rms_norm(x, normalized_shape, eps=eps))


def _group_norm(
    call: CapturedCall, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor | None:  # fmt: skip
    rows = rows_of(input)
    if rows is None or rows.axis != 0:
        return None
    sources = call.sources_among(weight, bias)
    if len(sources) < 2 or not input.is_contiguous() or weight.element_size() < 4:
        return _scale_and_shift(call, input, weight, bias, 1, lambda x: F.group_norm(x, num_groups, eps=eps))
    # With the rows folded into the channels, torch's own backward kernel yields each row's gradients.
    with untraced():
        folded = input.view(1, -1, *input.shape[2:])
        weight, bias = (spread(source, rows, 2, len(input)).reshape(-1) for source in sources)
        out = torch.group_norm(folded, len(input) * num_groups, weight, bias, eps, cudnn_enabled)
        out = unsafe_view(out, input.shape)
    rows.batch.used = True
    set_tag(out, rows)
    return out


def _batch_norm(
    normalize: Any, call: CapturedCall, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    own_statistics: bool, momentum: float, eps: float, cudnn_enabled: bool,
) -> Tensor | None:  # fmt: skip
    if not call.are_shared(running_mean, running_var):
        return None
    with untraced():
        statistics = [None if own_statistics else value.clone() for value in (running_mean, running_var)]

    def features(x: Tensor) -> Tensor:
        mean, variance = (None if value is None else value.to(x.dtype) for value in statistics)
        return normalize(x, None, None, mean, variance, own_statistics, 0.0, eps, cudnn_enabled)

    return _scale_and_shift(call, input, weight, bias, 1, features)


def _prelu(call: CapturedCall, input: Tensor, weight: Tensor) -> Tensor | None:
    return _scale_and_shift(call, input, weight, None, 1 if weight.numel() > 1 else None, lambda x: x.clamp(max=0))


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
    torch.batch_norm: partial(_batch_norm, torch.batch_norm),
    torch.instance_norm: partial(_batch_norm, torch.instance_norm),
    torch.prelu: _prelu,
}
