"""Where each operator sends the axis that holds the records' rows.

A rule answers with an axis of the output, `SUMMED` if the operator adds the rows up, or None if it
lets one row affect another. An operator without a rule is taken to mix records.

Operators are listed by name, never matched by a pattern: each has been checked in tests/tracing/test_axes.py.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dpgrad.tracing.operation import Input, Operation

SUMMED = -1
AVERAGED = -2

AxisRule = Callable[[Operation, Input, int, Tensor], int | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Elementwise, though not every overload carries torch's pointwise tag.
_ELEMENTWISE = _names("""
    _to_copy copy clone _lazy_clone _pin_memory fill abs eq ne lt le gt ge rsub gelu mish hardswish threshold
    floor_divide copysign heaviside gcd lcm xlogy masked_fill where complex polar log_sigmoid_forward _prelu_kernel
    rrelu_with_noise native_dropout bernoulli normal poisson binomial _standard_gamma _add_relu __ilshift __irshift
    hardtanh elu celu silu softplus leaky_relu hardsigmoid hardshrink softshrink alias_copy detach_copy
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")
_ALONG_DIM = _names("""
    sum mean nansum prod amax amin aminmax max min argmax argmin all any std var std_mean var_mean logsumexp
    norm linalg_vector_norm linalg__powsum count_nonzero median nanmedian mode kthvalue topk sort cumsum cumprod
    cummax cummin logcumsumexp _softmax _log_softmax _safe_softmax glu flip roll rot90 scatter scatter_add
    scatter_reduce slice_scatter linalg_cross _fft_c2c _fft_r2c _fft_c2r
""")
_LOSSES = _names("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
""")
_CLASS_LOSSES = _names("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
_BATCH_NORMS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_no_update
""")
# The arguments that may have rows, on their first axis.
_BATCH_FIRST = {
    "convolution": ("input",),
    "_convolution": ("input",),
    "native_group_norm": ("input",),
    "grid_sampler_2d": ("input", "grid"),
    "grid_sampler_3d": ("input", "grid"),
    "cudnn_grid_sampler": ("self", "grid"),
    "affine_grid_generator": ("theta",),
    "cudnn_affine_grid_generator": ("theta",),
    "channel_shuffle": ("self",),
}
_ATTENTION = _names("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
""")
# How many of the last axes the operator works on. The axes before those are a batch, in every output too.
_TRAILING = {
    **dict.fromkeys(_names("""
        multinomial _sample_dirichlet reflection_pad1d replication_pad1d upsample_linear1d upsample_nearest1d
        _upsample_nearest_exact1d
    """), 1),
    **dict.fromkeys(_names("""
        tril triu col2im reflection_pad2d replication_pad2d avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d
        adaptive_max_pool2d max_pool2d_with_indices max_unpool2d fractional_max_pool2d upsample_nearest2d
        _upsample_nearest_exact2d upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d
        _upsample_bicubic2d_aa _upsample_lanczos2d_aa cholesky cholesky_inverse linalg_cholesky_ex linalg_inv_ex
        _linalg_det _linalg_slogdet linalg_eig linalg_eigvals _linalg_eigvals _linalg_eigh _linalg_svd linalg_qr
        linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_matrix_exp
    """), 2),
    **dict.fromkeys(_names("""
        pixel_shuffle pixel_unshuffle im2col reflection_pad3d replication_pad3d avg_pool3d adaptive_avg_pool3d
        _adaptive_avg_pool3d adaptive_max_pool3d max_pool3d_with_indices max_unpool3d fractional_max_pool3d
        upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d
    """), 3),
}  # fmt: skip
# The same for each argument of an operator whose arguments' batch axes broadcast against each other.
_BROADCAST_BATCHES = {
    "cholesky_solve": {"self": 2, "input2": 2},
    "triangular_solve": {"self": 2, "A": 2},
    "linalg_solve_triangular": {"self": 2, "B": 2},
    "linalg_lu_solve": {"LU": 2, "pivots": 1, "B": 2},
    "linalg_ldl_solve": {"LD": 2, "pivots": 1, "B": 2},
    "linalg_householder_product": {"input": 2, "tau": 1},
    "linalg_pinv": {"self": 2, "atol": 0, "rtol": 0},
    **{name: {"query": 2, "key": 2, "value": 2, "attn_mask": 2, "attn_bias": 2} for name in _ATTENTION},
}
_PRODUCTS = {
    "mm": ({"self": "ik", "mat2": "kj"}, "ij"),
    "addmm": ({"self": "ij", "mat1": "ik", "mat2": "kj"}, "ij"),
    "bmm": ({"self": "bik", "mat2": "bkj"}, "bij"),
    "baddbmm": ({"self": "bij", "batch1": "bik", "batch2": "bkj"}, "bij"),
    "mv": ({"self": "ik", "vec": "k"}, "i"),
    "addmv": ({"self": "i", "mat": "ik", "vec": "k"}, "i"),
    "addr": ({"self": "ij", "vec1": "i", "vec2": "j"}, "ij"),
    "dot": ({"self": "k", "tensor": "k"}, ""),
}


def _elementwise(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    return axis + out.ndim - given.tensor.ndim


def _along_dim(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    ndim, name = given.tensor.ndim, call.operator.name
    dims = call.get("dims" if "dims" in call.operator.arguments else "dim")
    dims = [dims] if isinstance(dims, int) else dims or (range(2) if name == "rot90" else range(ndim))
    dims = [dim % ndim for dim in dims]
    if axis in dims:
        return {"sum": SUMMED, "nansum": SUMMED, "mean": AVERAGED}.get(name)
    return axis if out.ndim == ndim else axis - sum(dim < axis for dim in dims)


def _loss(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    prediction, target = call.get("self"), call.get("target")
    # This one lines its arguments up after squeezing them, and not by broadcasting.
    if call.operator.name == "binary_cross_entropy" and prediction.shape != target.shape:
        return None
    return axis + max(prediction.ndim, target.ndim) - given.tensor.ndim


def _class_loss(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    if given.name == "weight" or call.get("self").ndim == 1:
        return None
    has_class_axis = given.tensor.ndim == call.get("self").ndim
    if not has_class_axis or axis == 0:
        return axis
    return None if axis == 1 else axis - 1


def _batch_norm(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    # Instance norm arrives here with the records folded into the channels.
    on_channels = axis == 1 if given.name == "input" else given.tensor.ndim == 1
    if on_channels:
        return 1 if out.ndim > 1 else 0
    return None if given.name != "input" or call.get("training") or out.ndim == 1 else axis


def _layer_norm(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    return axis if given.name == "input" and axis < given.tensor.ndim - len(call.get("normalized_shape")) else None


def _batch_first(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    return 0 if axis == 0 and given.name in _BATCH_FIRST[call.operator.name] else None


def _same_length(given: Input, axis: int, out: Tensor, out_axis: int) -> int | None:
    """Return `out_axis` if it is as long as `axis`. Grouped attention, for one, stretches an axis."""
    return out_axis if out_axis < out.ndim and out.shape[out_axis] == given.tensor.shape[axis] else None


def _trailing(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    image = call.get(call.operator.arguments[0])
    batch_rank = image.ndim - _TRAILING[call.operator.name]
    # Fractional pooling's samples are [N, C, axes], even for an image without N.
    if given.name == "random_samples" and batch_rank != 2:
        return None
    return axis if axis < batch_rank else None


def _batch_axis(call: Operation, given: Input, axis: int, trailing: dict[str, int]) -> int | None:
    """Return where `axis` lands when the arguments broadcast over all but their `trailing` axes."""
    ranks = {name: call.get(name).ndim - count for name, count in trailing.items() if torch.is_tensor(call.get(name))}
    if axis >= ranks.get(given.name, 0):
        return None
    return axis + max(ranks.values()) - ranks[given.name]


def _broadcast_batches(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    out_axis = _batch_axis(call, given, axis, _BROADCAST_BATCHES[call.operator.name])
    return None if out_axis is None else _same_length(given, axis, out, out_axis)


def _is_vectors(right_side: Tensor, matrices: Tensor) -> bool:
    """Return whether torch reads a right-hand side as one vector for each matrix. It goes by the sizes alone."""
    return right_side.ndim == 1 or right_side.shape == matrices.shape[:-1]


def _solve(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """The rule of `linalg.solve` and `linalg.lstsq`, whose other outputs describe the matrices alone."""
    matrix_name, side_name = call.operator.arguments[:2]
    matrices, right_side = call.get(matrix_name), call.get(side_name)
    side_axes = 1 if _is_vectors(right_side, matrices) else 2
    out_axis = _batch_axis(call, given, axis, {matrix_name: 2, side_name: side_axes})
    if out_axis is None:
        return None
    batch_rank = max(matrices.ndim - 2, right_side.ndim - side_axes)
    is_solution = out.ndim == batch_rank + side_axes and out.dtype == right_side.dtype
    if not is_solution and batch_rank > matrices.ndim - 2:
        return _same_length(given, axis, out, axis) if given.name == matrix_name else None
    return _same_length(given, axis, out, out_axis)


def _pad(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    start = 2 * (given.tensor.ndim - 1 - axis)
    return None if any(call.get("pad")[start : start + 2]) else axis


def _product(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    operands, result = _PRODUCTS[call.operator.name]
    letter = operands[given.name][axis - given.tensor.ndim]
    return result.index(letter) if letter in result else SUMMED


def _distances(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    if axis == given.tensor.ndim - 1:
        return None
    return axis + out.ndim - given.tensor.ndim + (given.name == "x2" and axis == given.tensor.ndim - 2)


def _trilinear(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    expanded = call.get("expand" + given.name[1])
    rank = given.tensor.ndim + len(expanded)
    expanded, summed = ([dim % rank for dim in dims] for dims in (expanded, call.get("sumdim")))
    dim = [d for d in range(rank) if d not in expanded][axis]
    return None if dim in summed else dim - sum(d < dim for d in summed)


def _diag_embed(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    return axis if axis < min(given.tensor.ndim - 1, call.get("dim1") % out.ndim, call.get("dim2") % out.ndim) else None


def _searchsorted(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    ndim = call.get("sorted_sequence").ndim
    return axis if axis < ndim - 1 or (given.name == "self" and ndim == 1) else None


def _isin(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    if given.name != "elements":
        return None
    if call.get("assume_unique"):
        # If two records have the same element, the shortcut can take one of them for a match.
        candidates = call.get(call.operator.arguments[1])
        if not torch.equal(out, torch.isin(given.tensor, candidates, invert=call.get("invert"))):
            return None
    return axis


def _only_in(name: str) -> AxisRule:
    return lambda call, given, axis, out: axis if given.name == name else None


_RULES: dict[str, AxisRule] = {
    **dict.fromkeys(_ELEMENTWISE | {"repeat"}, _elementwise),
    **dict.fromkeys(_ALONG_DIM, _along_dim),
    **dict.fromkeys(_LOSSES, _loss),
    **dict.fromkeys(_CLASS_LOSSES, _class_loss),
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    **dict.fromkeys(_BATCH_FIRST, _batch_first),
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(_TRAILING, _trailing),
    **dict.fromkeys(_BROADCAST_BATCHES, _broadcast_batches),
    **dict.fromkeys(("_linalg_solve_ex", "linalg_lstsq"), _solve),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _layer_norm),
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _distances),
    "constant_pad_nd": _pad,
    "diag_embed": _diag_embed,
    "searchsorted": _searchsorted,
    "_trilinear": _trilinear,
    "embedding": _only_in("indices"),
    "fake_quantize_per_channel_affine_cachemask": _only_in("self"),
    "bucketize": _only_in("self"),
    "isin": _isin,
}


def loss_reduction(call: Operation) -> int | None:
    """Return `SUMMED` or `AVERAGED` for a loss that reduces its terms. Its rule gives their axis before that."""
    name = call.operator.name
    return (None, AVERAGED, SUMMED)[call.get("reduction")] if name in _LOSSES or name in _CLASS_LOSSES else None


def axis_rule(name: str, pointwise: bool) -> AxisRule | None:
    """Return the rule for the operator `name`, if it has one. torch's pointwise tag promises plain broadcasting."""
    return _elementwise if pointwise else _RULES.get(name)
