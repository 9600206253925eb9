"""Where each operator sends the axis that holds the records' rows.

A rule takes the call, one tagged input, the axis of that input that holds the rows, and one output. It returns the
output's axis that holds them, `SUMMED` or `AVERAGED` if the operator adds the rows up, or None if it lets one row
affect another. An operator without a rule is taken to mix records.

Operators are listed by name, never matched by a pattern. tests/tracing/test_axis_rules.py checks each of them, with
the calls in tests/tracing/operator_cases.py.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dpgrad.tracing.operation import Input, Operation

#: A rule's answers for rows that the operator adds up. They are negative, so that no real axis equals them.
SUMMED = -1
AVERAGED = -2
# The operators that may work along the rows, and what they then do with them.
_POOLING = {"sum": SUMMED, "nansum": SUMMED, "mean": AVERAGED}
# Indexed by a loss's `reduction` argument, which is 0 for "none", 1 for "mean" and 2 for "sum".
_LOSS_REDUCTIONS = (None, AVERAGED, SUMMED)

AxisRule = Callable[[Operation, Input, int, Tensor], int | None]


def _names(text: str) -> frozenset[str]:
    """Return the operator names in `text`, which white space separates."""
    return frozenset(text.split())


# Elementwise, though not every overload carries torch's pointwise tag.
_ELEMENTWISE = _names("""
    _to_copy copy clone _lazy_clone _pin_memory fill abs eq ne lt le gt ge rsub gelu mish hardswish threshold
    floor_divide copysign heaviside gcd lcm xlogy masked_fill where complex polar log_sigmoid_forward _prelu_kernel
    rrelu_with_noise native_dropout bernoulli normal poisson binomial _standard_gamma _add_relu __ilshift __irshift
    hardtanh elu celu silu softplus leaky_relu hardsigmoid hardshrink softshrink alias_copy detach_copy
    _to_dense _to_sparse _coalesce _fused_dropout _masked_scale
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")
# These work along the axes in their `dim` or `dims` argument.
_ALONG_DIM = _names("""
    sum mean nansum prod amax amin aminmax max min argmax argmin all any std var std_mean var_mean logsumexp
    norm linalg_vector_norm linalg__powsum count_nonzero median nanmedian mode kthvalue topk sort cumsum cumprod
    cummax cummin logcumsumexp _softmax _log_softmax _safe_softmax glu flip roll rot90 scatter scatter_add
    scatter_reduce slice_scatter linalg_cross _fft_c2c _fft_r2c _fft_c2r hash_tensor
    _softmax_backward_data _log_softmax_backward_data
""")
# Losses with one term for each element.
_LOSSES = _names("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
""")
# Losses with one term for each vector of class scores.
_CLASS_LOSSES = _names("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
BATCH_NORMS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_no_update
""")
# The arguments that may have rows, on their first axis.
_BATCH_FIRST = {
    "convolution": ("input",),
    "_convolution": ("input",),
    "native_group_norm": ("input",),
    "affine_grid_generator": ("theta",),
    "cudnn_affine_grid_generator": ("theta",),
    "channel_shuffle": ("self",),
    # `convolution` hides these from the tracer. Frozen TorchScript, for one, calls them directly.
    **dict.fromkeys(_names("""
        cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu miopen_convolution
        miopen_convolution_transpose miopen_depthwise_convolution miopen_convolution_relu _mps_convolution
        _mps_convolution_transpose _conv_depthwise2d conv_depthwise3d
    """), ("self",)),
    "cudnn_convolution_add_relu": ("self", "z"),
    "miopen_convolution_add_relu": ("self", "z"),
    "convolution_overrideable": ("input",),
    "_thnn_fused_lstm_cell": ("input_gates", "hidden_gates", "cx"),
    "_thnn_fused_gru_cell": ("input_gates", "hidden_gates", "hx"),
    "_weight_int4pack_mm": ("self",),
    "_weight_int4pack_mm_with_scales_and_zeros": ("self",),
}  # fmt: skip
# The kernels behind attention, which nested tensors and xFormers call directly.
_ATTENTION_KERNELS = _names("_flash_attention_forward _efficient_attention_forward _cudnn_attention_forward")
# With any of these, the first axis is not one of sequences that attend on their own.
_SEQUENCE_TABLES = ("cum_seq_q", "cum_seq_k", "cu_seqlens_q", "cu_seqlens_k", "block_table")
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
        linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_matrix_exp geqrf max_pool2d_with_indices_backward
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
    "ormqr": {"self": 2, "input2": 1, "input3": 2},
    "lu_unpack": {"LU_data": 2, "LU_pivots": 1},
    "linalg_pinv": {"self": 2, "atol": 0, "rtol": 0},
    **{name: {"query": 2, "key": 2, "value": 2, "attn_mask": 2, "attn_bias": 2} for name in _ATTENTION},
}
# The axes of each argument and of the result, in the letters of an einsum.
_PRODUCTS = {
    "mm": ({"self": "ik", "mat2": "kj"}, "ij"),
    "addmm": ({"self": "ij", "mat1": "ik", "mat2": "kj"}, "ij"),
    "bmm": ({"self": "bik", "mat2": "bkj"}, "bij"),
    "baddbmm": ({"self": "bij", "batch1": "bik", "batch2": "bkj"}, "bij"),
    "addbmm": ({"self": "ij", "batch1": "bik", "batch2": "bkj"}, "ij"),
    "mv": ({"self": "ik", "vec": "k"}, "i"),
    "addmv": ({"self": "i", "mat": "ik", "vec": "k"}, "i"),
    "addr": ({"self": "ij", "vec1": "i", "vec2": "j"}, "ij"),
    "dot": ({"self": "k", "tensor": "k"}, ""),
    "vdot": ({"self": "k", "other": "k"}, ""),
}


def _elementwise(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Broadcast: the axes are lined up from the last one."""
    return axis + out.ndim - given.tensor.ndim


def _along_dim(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep any axis that the operator does not work along. It moves left if axes before it are reduced away."""
    name = call.operator.name
    ndim = given.tensor.ndim
    dims = call.get("dims" if "dims" in call.operator.arguments else "dim")
    if isinstance(dims, int):
        dims = [dims]
    elif not dims and name != "flip":
        dims = range(2) if name == "rot90" else range(ndim)
    dims = [dim % ndim for dim in dims]

    if axis in dims:
        return _POOLING.get(name)
    if out.ndim == ndim:
        return axis
    removed_before = sum(dim < axis for dim in dims)
    return axis - removed_before


def _loss(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Return the axis among an elementwise loss's terms, before they are reduced."""
    prediction = call.get("self")
    target = call.get("target")
    # This one lines its arguments up after squeezing them, and not by broadcasting.
    if call.operator.name == "binary_cross_entropy" and prediction.shape != target.shape:
        return None
    terms_ndim = max(prediction.ndim, target.ndim)
    return axis + terms_ndim - given.tensor.ndim


def _class_loss(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Return the axis among the terms of a loss on scores [N, C, ...]. The terms lack the class axis."""
    scores_ndim = call.get("self").ndim
    if given.name == "weight" or scores_ndim == 1:
        return None
    has_class_axis = given.tensor.ndim == scores_ndim
    if not has_class_axis or axis == 0:
        return axis
    if axis == 1:
        return None
    return axis - 1


def _batch_norm(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the channel axis always, and the input's other axes only in evaluation mode."""
    # Instance norm arrives here with the records folded into the channels.
    is_input = given.name == "input"
    is_channel_axis = axis == 1 if is_input else given.tensor.ndim == 1
    if is_channel_axis:
        return 1 if out.ndim > 1 else 0
    is_statistic = out.ndim == 1
    if not is_input or call.get("training") or is_statistic:
        return None
    return axis


def _layer_norm(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the input's axes that come before the normalised ones."""
    if given.name != "input":
        return None
    batch_ndim = given.tensor.ndim - len(call.get("normalized_shape"))
    return axis if axis < batch_ndim else None


def _batch_first(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the first axis of the arguments that `_BATCH_FIRST` lists."""
    return 0 if axis == 0 and given.name in _BATCH_FIRST[call.operator.name] else None


def _attention_kernel(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the first axis, unless the sequences are laid end to end."""
    is_by_head = given.name == "alibi_slopes" and given.tensor.ndim == 1
    if is_by_head or any(call.get(name) is not None for name in _SEQUENCE_TABLES):
        return None
    return _if_same_length(given, axis, out, 0) if axis == 0 else None


def _if_same_length(given: Input, axis: int, out: Tensor, out_axis: int) -> int | None:
    """Return `out_axis` if it is as long as `axis`. Grouped attention, for one, stretches an axis."""
    if out_axis < out.ndim and out.shape[out_axis] == given.tensor.shape[axis]:
        return out_axis
    return None


def _trailing(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the axes that come before those that the operator works on."""
    first_argument = call.get(call.operator.arguments[0])
    batch_ndim = first_argument.ndim - _TRAILING[call.operator.name]
    # Fractional pooling's samples are [N, C, axes], even for an image without N.
    if given.name == "random_samples" and batch_ndim != 2:
        return None
    return axis if axis < batch_ndim else None


def _broadcast_axis(call: Operation, given: Input, axis: int, trailing: dict[str, int]) -> int | None:
    """Return where `axis` lands when the arguments broadcast over all but their `trailing` axes."""
    batch_ndims = {}
    for name, trailing_ndim in trailing.items():
        argument = call.get(name)
        if isinstance(argument, Tensor):
            batch_ndims[name] = argument.ndim - trailing_ndim
    if axis >= batch_ndims.get(given.name, 0):
        return None
    return axis + max(batch_ndims.values()) - batch_ndims[given.name]


def _broadcast_batches(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep a batch axis, where the arguments' batch axes broadcast against each other."""
    out_axis = _broadcast_axis(call, given, axis, _BROADCAST_BATCHES[call.operator.name])
    if out_axis is None:
        return None
    return _if_same_length(given, axis, out, out_axis)


def _is_vectors(right_side: Tensor, matrices: Tensor) -> bool:
    """Return whether torch reads a right-hand side as one vector for each matrix. It goes by the sizes alone."""
    return right_side.ndim == 1 or right_side.shape == matrices.shape[:-1]


def _solve(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep a batch axis of `linalg.solve` or `linalg.lstsq`. Their other outputs describe the matrices alone."""
    matrix_name, side_name = call.operator.arguments[:2]
    matrices = call.get(matrix_name)
    right_side = call.get(side_name)
    side_axes = 1 if _is_vectors(right_side, matrices) else 2
    out_axis = _broadcast_axis(call, given, axis, {matrix_name: 2, side_name: side_axes})
    if out_axis is None:
        return None

    matrix_batch_ndim = matrices.ndim - 2
    batch_ndim = max(matrix_batch_ndim, right_side.ndim - side_axes)
    is_solution = out.ndim == batch_ndim + side_axes and out.dtype == right_side.dtype
    if is_solution or batch_ndim == matrix_batch_ndim:
        return _if_same_length(given, axis, out, out_axis)
    # This output has only the matrices' batch axes.
    if given.name == matrix_name:
        return _if_same_length(given, axis, out, axis)
    return None


def _pad(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep any axis that is not padded. `pad` has two amounts for each axis, starting from the last."""
    start = 2 * (given.tensor.ndim - 1 - axis)
    amounts = call.get("pad")[start : start + 2]
    return None if any(amounts) else axis


def _product(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Follow the axis's letter in `_PRODUCTS`. An axis that the result lacks is summed over."""
    operand_letters, out_letters = _PRODUCTS[call.operator.name]
    # Counted from the end, because a bias may have fewer axes than letters.
    letter = operand_letters[given.name][axis - given.tensor.ndim]
    return out_letters.index(letter) if letter in out_letters else SUMMED


def _distances(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Follow an axis of x1 [..., P, M] or x2 [..., R, M] into their distances [..., P, R]."""
    ndim = given.tensor.ndim
    if axis == ndim - 1:
        return None
    if given.name == "x2" and axis == ndim - 2:
        return out.ndim - 1
    return axis + out.ndim - ndim


def _trilinear(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Follow an axis through `_trilinear`, which adds axes to each operand, multiplies, and sums over `sumdim`."""
    operand_number = given.name[1]  # The operands are i1, i2 and i3, and get the new axes expand1, expand2 and expand3.
    new_dims = call.get("expand" + operand_number)
    product_ndim = given.tensor.ndim + len(new_dims)
    new_dims = [dim % product_ndim for dim in new_dims]
    summed_dims = [dim % product_ndim for dim in call.get("sumdim")]
    own_dims = [dim for dim in range(product_ndim) if dim not in new_dims]
    product_axis = own_dims[axis]
    if product_axis in summed_dims:
        return None
    summed_before = sum(dim < product_axis for dim in summed_dims)
    return product_axis - summed_before


def _axes_without(call: Operation, names: tuple[str, ...], ndim: int) -> list[int]:
    """Return those of `ndim` axes that are not among the call's arguments `names`."""
    named = [call.get(name) % ndim for name in names]
    return [axis for axis in range(ndim) if axis not in named]


def _diag_embed(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep any axis but the last, which is the diagonal. They fill the places beside the two axes that it is put on."""
    other_axes = _axes_without(call, ("dim1", "dim2"), out.ndim)
    return other_axes[axis] if axis < len(other_axes) else None


def _scatter_into_view(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the axes that `select` or `diagonal` leaves alone. `src` has those, in order, and then any diagonal."""
    viewed = ("dim",) if call.operator.name == "select_scatter" else ("dim1", "dim2")
    other_axes = _axes_without(call, viewed, out.ndim)
    if given.name == "self":
        return axis if axis in other_axes else None
    view_ndim = out.ndim - len(viewed) + (call.operator.name == "diagonal_scatter")
    is_lined_up = given.tensor.ndim == view_ndim and axis < len(other_axes)
    return _if_same_length(given, axis, out, other_axes[axis]) if is_lined_up else None


def _renorm(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep only `dim`, since each norm is taken over all other axes."""
    return axis if axis == call.get("dim") % out.ndim else None


def _grid_sample(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep the batch axis, the input's channels, and the grid's axes of points, which follow the channels."""
    if axis == 0:
        return 0
    if given.name == "grid":
        return axis + 1 if axis < given.tensor.ndim - 1 else None
    return 1 if axis == 1 else None


def _searchsorted(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep a batch axis, or any axis of values that are all looked up in one sequence."""
    sequence_ndim = call.get("sorted_sequence").ndim
    is_batch_axis = axis < sequence_ndim - 1
    shares_one_sequence = given.name == "self" and sequence_ndim == 1
    return axis if is_batch_axis or shares_one_sequence else None


def _isin(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
    """Keep any axis of the elements that are tested."""
    if given.name != "elements":
        return None
    if call.get("assume_unique"):
        # If two records have the same element, the shortcut can take one of them for a match.
        candidates = call.get(call.operator.arguments[1])
        without_shortcut = torch.isin(given.tensor, candidates, invert=call.get("invert"))
        if not torch.equal(out, without_shortcut):
            return None
    return axis


def _only_in(name: str) -> AxisRule:
    """Return a rule that keeps any axis of the argument `name`, and allows rows in no other argument."""

    def rule(call: Operation, given: Input, axis: int, out: Tensor) -> int | None:
        return axis if given.name == name else None

    return rule


AXIS_RULES: dict[str, AxisRule] = {
    **dict.fromkeys(_ELEMENTWISE | {"repeat"}, _elementwise),
    **dict.fromkeys(_ALONG_DIM, _along_dim),
    **dict.fromkeys(_LOSSES, _loss),
    **dict.fromkeys(_CLASS_LOSSES, _class_loss),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(_BATCH_FIRST, _batch_first),
    **dict.fromkeys(_ATTENTION_KERNELS, _attention_kernel),
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(_TRAILING, _trailing),
    **dict.fromkeys(_BROADCAST_BATCHES, _broadcast_batches),
    **dict.fromkeys(("_linalg_solve_ex", "linalg_lstsq"), _solve),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _layer_norm),
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _distances),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"), _grid_sample),
    **dict.fromkeys(("select_scatter", "diagonal_scatter"), _scatter_into_view),
    "renorm": _renorm,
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
    if name in _LOSSES or name in _CLASS_LOSSES:
        return _LOSS_REDUCTIONS[call.get("reduction")]
    return None


def axis_rule(name: str, pointwise: bool) -> AxisRule | None:
    """Return the rule for the operator `name`, if it has one. torch's pointwise tag promises plain broadcasting."""
    return _elementwise if pointwise else AXIS_RULES.get(name)
