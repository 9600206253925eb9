"""The calls behind the usual layers: linear, convolution, embedding, normalisation and PReLU.

After `call`, each function in `LAYERS` has the signature of its torch function. It returns the call's result with a tap
on it, or None to decline the call, which then takes the fallback.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad.capture.autocasting import as_multiplied, with_casts
from dpgrad.capture.autograd_graph import note_lookup
from dpgrad.capture.call import CapturedCall, rows_of, rows_or_record_of
from dpgrad.capture.rules.folded_norms import can_fold, folded_group_norm, folded_instance_norm
from dpgrad.capture.rules.layer_taps import tap_convolution, tap_matrix, tap_scale_and_shift
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.embedding import LookupGrads, lookup_grads
from dpgrad.grad_samplers.sample_grads import SampleGrads
from dpgrad.tracing.storage import set_tag
from dpgrad.tracing.tags import Rows, by_record
from dpgrad.tracing.tracer import untraced

# --- Linear layers ---


def tap_affine(
    call: CapturedCall, out: Tensor, rows: Rows, x: Tensor, weight: Tensor, bias: Any, *, flipped: bool = False
) -> Tensor:
    """Return `out` with a tap on it. It is `x @ weight.T + bias`, or `x @ weight + bias` if `flipped`."""
    return tap_matrix(out, rows, x, call.source_of(weight), call.source_of(bias), flipped=flipped)


def _affine_rows(call: CapturedCall, x: Tensor, weight: Tensor, bias: Any) -> Rows | None:
    """Return the rows of `x` if a shared matrix and bias are applied to each of them, and otherwise None."""
    rows = rows_or_record_of(x)
    if rows is None or rows.axis == x.ndim - 1 or x.is_complex():  # Factors are real.
        return None
    is_one_row = getattr(bias, "ndim", 1) <= 1 or (bias.ndim == 2 and bias.shape[0] == 1 and x.ndim > 1)
    if weight.ndim != 2 or not is_one_row or not call.are_shared(weight, bias):
        return None
    return rows


def _linear(call: CapturedCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    rows = _affine_rows(call, input, weight, bias)
    if rows is None:
        return None
    product, x = with_casts(call, input)
    return tap_affine(call, product.run_keeping_rows(rows), rows, x, weight, bias)


def _addmm(
    call: CapturedCall, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    is_unscaled = beta == alpha == 1
    rows = _affine_rows(call, x=mat1, weight=mat2, bias=input) if is_unscaled else None
    if rows is None:
        return None
    product, x = with_casts(call, mat1)
    return tap_affine(call, product.run_keeping_rows(rows), rows, x, weight=mat2, bias=input, flipped=True)


# --- Convolutions ---


def _convolution(call: CapturedCall, x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor | None:
    """Capture a convolution, transposed or not, of a batched input whose rows are on axis 0."""
    rows = rows_or_record_of(x)
    if rows is None or rows.axis not in (0, None) or x.ndim != weight.ndim or not call.are_shared(weight, bias):
        return None
    product, x = with_casts(call, x)
    out = product.run_keeping_rows(rows)
    return tap_convolution(out, rows, as_multiplied(x, out), call.source_of(weight), call.source_of(bias), geometry)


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
    rows = rows_or_record_of(indices)
    if rows is None or not call.sources_among(weight):
        return None
    (source,) = call.sources_among(weight)
    source.note_looked_up()

    def rule(grad: Tensor, ids: Tensor) -> list[SampleGrads]:
        ids = ids_by_record(ids, rows)
        return [lookup_grads(ids, by_record(grad, rows), len(source.tensor), padding_idx, scale_grad_by_freq)]

    out = tap(call.run(), rows, [source], rule, indices)
    if rows.batch.public is not None and weight.is_leaf and not scale_grad_by_freq:
        with untraced():  # These rows may turn out to be shared, as negatives are.
            note_lookup(out, indices, padding_idx)
    return out


def _look_up(call: CapturedCall, table: Tensor, index: Any) -> Tensor | None:
    """Capture `table[index]`, also if it is written `table[index, :]` or `table[index, ...]`."""
    if type(index) is tuple and index:
        index, *other_indices = index
        for other in other_indices:
            takes_whole_axis = other is Ellipsis or (type(other) is slice and other == slice(None))
            if not takes_whole_axis:
                return None
    rows = rows_or_record_of(index)
    if rows is None or index.dtype not in (torch.int32, torch.int64) or not call.sources_among(table):
        return None
    if index.ndim == 0:  # The result would be a view of the table.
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
    """Capture a call that `tap_scale_and_shift` describes."""
    rows = rows_of(x)
    sources = call.sources_among(weight, bias)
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
    return tap_scale_and_shift(
        call.run(), rows, x, call.source_of(weight), call.source_of(bias), features, channel_axis
    )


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
    gain, shift = call.source_of(weight), call.source_of(bias)
    if gain is None or shift is None or not can_fold(input, num_groups, gain, shift):

        def normalize(x: Tensor) -> Tensor:
            return F.group_norm(x, num_groups, eps=eps)

        return _scale_and_shift(call, input, weight, bias, normalize, channel_axis=1)

    return _run_folded(folded_group_norm, input, rows, num_groups, gain, shift, eps)


def _run_folded(folded_norm: Callable[..., Tensor], x: Tensor, rows: Rows, *arguments: Any) -> Tensor:
    """Return `folded_norm(x, rows, *arguments)`, tagged with `rows`. The tracer would take folding for mixing."""
    x = x.contiguous()  # torch's kernels for a GPU make this copy too.
    with untraced():
        out = folded_norm(x, rows, *arguments)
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


def _instance_norm(
    call: CapturedCall,
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    rows = rows_of(input)
    gain, shift = call.source_of(weight), call.source_of(bias)
    keeps_no_statistics = use_input_stats and running_mean is None and running_var is None
    may_fold = keeps_no_statistics and not input.is_cpu and rows is not None and rows.axis == 0
    if may_fold and gain is not None and shift is not None and can_fold(input, 1, gain, shift):
        assert rows is not None
        return _run_folded(folded_instance_norm, input, rows, gain, shift, eps, cudnn_enabled)
    options = (running_mean, running_var, use_input_stats, momentum, eps, cudnn_enabled)
    return _batch_or_instance_norm(torch.instance_norm, call, input, weight, bias, *options)


def _prelu(call: CapturedCall, input: Tensor, weight: Tensor) -> Tensor | None:
    def negative_part(x: Tensor) -> Tensor:
        # Unlike `clamp`, this has no slope at 0, which is what torch's second derivative of PReLU takes.
        return F.hardtanh(x, -math.inf, 0)

    channel_axis = 1 if weight.numel() > 1 else None
    return _scale_and_shift(call, input, weight, None, negative_part, channel_axis)


#: The rules whose gradients may stay in factors. They also take an input that belongs to a single record.
FACTORED_LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _conv),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _conv_transpose),
    torch.embedding: _embedding,
    Tensor.__getitem__: _look_up,
    **dict.fromkeys((torch.index_select, Tensor.index_select), _index_select),
}
#: By torch function, the rule that captures it.
LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    **FACTORED_LAYERS,
    torch.layer_norm: _layer_norm,
    torch.rms_norm: _rms_norm,
    torch.group_norm: _group_norm,
    torch.batch_norm: partial(_batch_or_instance_norm, torch.batch_norm),
    torch.instance_norm: _instance_norm,
    torch.prelu: _prelu,
}
