"""Calls of every operator that has a rule.

Each case takes a float64 tensor of four axes, all of size N but the one that holds the records. It comes with the
axes on which it must be seen to keep records apart, and is written to work for any number of records there.
"""

import torch
import torch.nn.functional as F

N = 4
aten = torch.ops.aten
MATRIX = torch.linspace(-1, 2, N * N, dtype=torch.float64).view(N, N).cos()
VECTOR = MATRIX[1]
REGULAR = MATRIX @ MATRIX.T + torch.eye(N)
ORDER = torch.tensor([2, 0, 3, 1])

#: For each operator, its calls with their axes.
CASES = {}
#: Operators whose results are random. One record alone would draw other numbers, so only their rows are checked.
RANDOM = set()
#: Operators that have no CPU kernel. Each shares its rule and its arguments' names with the one beside it.
NOT_ON_CPU = {
    "cudnn_batch_norm": "native_batch_norm",
    "miopen_batch_norm": "native_batch_norm",
    "cudnn_grid_sampler": "grid_sampler_2d",
    "cudnn_affine_grid_generator": "affine_grid_generator",
    "_cudnn_ctc_loss": "_ctc_loss",
    "miopen_ctc_loss": "_ctc_loss",
    "_pin_memory": "clone",
    "_fused_dropout": "native_dropout",
    "_masked_scale": "native_dropout",
    "_fused_rms_norm": "native_layer_norm",
    "_scaled_dot_product_flash_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_cudnn_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_fused_attention_overrideable": "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_attention_math_for_mps": "_scaled_dot_product_flash_attention_for_cpu",
}
#: Operators that have neither a CPU kernel nor a twin with one. test_device_rules.py makes their calls by hand.
FUSED = {
    *("cudnn_convolution", "cudnn_convolution_transpose", "cudnn_convolution_relu", "cudnn_convolution_add_relu"),
    *("miopen_convolution", "miopen_convolution_transpose", "miopen_depthwise_convolution"),
    *("miopen_convolution_relu", "miopen_convolution_add_relu", "_mps_convolution", "_mps_convolution_transpose"),
    *("_conv_depthwise2d", "conv_depthwise3d", "convolution_overrideable"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("_weight_int4pack_mm", "_weight_int4pack_mm_with_scales_and_zeros"),
    *("_flash_attention_forward", "_efficient_attention_forward", "_cudnn_attention_forward"),
}


def case(name, axes, *calls, random=False):
    CASES.setdefault(name, []).extend((call, axes) for call in calls)
    if random:
        RANDOM.add(name)


def each(names, axes, call):
    """Add `call(operator, x)` for each of the operators."""
    for name in names.split():
        case(name, axes, lambda x, name=name: call(getattr(aten, name), x))


def whole(x):
    return (x.detach() * 3).long().abs() + 1


def labels(x, axis=-1):
    return x.argmax(axis)


def positive(x):
    """Positive definite matrices."""
    return x @ x.mT + torch.eye(N)


def shared(x, batch_axes=2, matrix=REGULAR):
    """The same matrix for each place on the first axes of `x`."""
    return matrix.expand(*x.shape[:batch_axes], *matrix.shape)


def volume(x):
    return torch.stack([x, x.cos()], -1)


# Elementwise operators.
each("abs clone gelu mish hardswish hardtanh elu celu silu softplus leaky_relu", "0123", lambda op, x: op(x))
each("hardsigmoid hardshrink softshrink alias_copy _lazy_clone", "0123", lambda op, x: op(x))
each("eq ne lt le gt ge rsub copysign", "0123", lambda op, x: op((3 * x).round(), x.cos().round()))
case("_to_sparse", "0123", lambda x: x.to_sparse().to_dense())
case("_to_dense", "0123", lambda x: x.to_sparse().to_dense())
case("_coalesce", "012", lambda x: torch.cat([x.detach().to_sparse()] * 2, 3).coalesce().to_dense())
case("detach_copy", "0123", lambda x: aten.detach_copy(x.detach()))
each("floor_divide heaviside _add_relu", "0123", lambda op, x: op(x.detach(), x.detach().exp()))
each("gcd lcm", "0123", lambda op, x: op(whole(x), whole(x.cos())))
each("complex polar xlogy", "0123", lambda op, x: op(x.sin() + 2, x.exp()))
case("__ilshift", "0123", lambda x: whole(x).__ilshift__(whole(x)))
case("__irshift", "0123", lambda x: whole(x * 9).__irshift__(whole(x.cos())))
case("_to_copy", "0123", lambda x: x.to(torch.complex128))
case("copy", "0123", lambda x: torch.zeros(2, *x.shape, dtype=x.dtype).copy_(x))
case("fill", "0123", lambda x: x + x.detach().clone().fill_(2))
case("threshold", "0123", lambda x: F.threshold(x, 0.1, 2))
case("masked_fill", "0123", lambda x: x.masked_fill(x > 0, 2))
case("where", "012", lambda x: torch.where(x > 0, VECTOR, x))
case("where", "", lambda x: torch.where(x[..., 0] > 0, x, 0))
case("log_sigmoid_forward", "0123", F.logsigmoid)
case("_prelu_kernel", "023", lambda x: F.prelu(x, VECTOR))
case("repeat", "0123", lambda x: x.repeat(2, 2, 1, 2, 1))
case("rrelu_with_noise", "0123", F.rrelu)
case("native_dropout", "0123", lambda x: torch.native_dropout(x, 0.0, True))
case("bernoulli", "0123", lambda x: torch.bernoulli((x > 0).double()))
case("normal", "0123", lambda x: torch.normal(x, x.exp()), random=True)
case("poisson", "0123", lambda x: torch.poisson(x.detach() * 0) + x)
case("binomial", "0123", lambda x: torch.binomial(whole(x).double(), (x > 0).double()))
case("_standard_gamma", "0123", lambda x: torch._standard_gamma(x.exp() * 0 + 2), random=True)
case("_sample_dirichlet", "012", lambda x: torch._sample_dirichlet(x.exp() * 0 + 2), random=True)
case("multinomial", "0", lambda x: torch.multinomial(F.one_hot(labels(x[:, 0, 0]), N).double(), 1) + 1)
case(
    "fake_quantize_per_tensor_affine_cachemask",
    "0123",
    lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -8, 7),
)
case(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "0123",
    lambda x: torch.fake_quantize_per_tensor_affine(x, torch.tensor(0.25), torch.tensor(0).int(), -8, 7),
)
case(
    "fake_quantize_per_channel_affine_cachemask",
    "023",
    lambda x: torch.fake_quantize_per_channel_affine(x.detach().float(), ORDER + 0.5, ORDER.int(), 1, -8, 7),
)

# Operators along some axes.
each("sum mean nansum amax amin logsumexp std var std_mean var_mean flip", "02", lambda op, x: op(x, [1, -1]))
each("prod max min argmax argmin all any median nanmedian mode count_nonzero", "013", lambda op, x: op(x, -2))
each("sort cumsum cumprod cummax cummin logcumsumexp glu _safe_softmax", "023", lambda op, x: op(x, 1))
each("sum mean amax prod max min argmax all std median count_nonzero", "", lambda op, x: op(x))
each("_softmax _log_softmax", "013", lambda op, x: op(x, -2, False))
each("kthvalue topk", "023", lambda op, x: op(x, 2, -3))
each("norm linalg_vector_norm linalg__powsum", "123", lambda op, x: op(x.detach(), 3, [0], True))
case("sum", "023", lambda x: torch.sum(x.detach(), 1, out=torch.empty(0, dtype=x.dtype)))
case("aminmax", "023", lambda x: torch.aminmax(x.detach(), dim=1))
case("roll", "02", lambda x: x.roll((1, 1), (1, -1)))
case("roll", "", lambda x: x.roll(1))
case("rot90", "23", torch.rot90)
case("linalg_cross", "012", lambda x: torch.linalg.cross(x[..., :3], x[..., 1:]))
case("_fft_r2c", "013", lambda x: torch.fft.rfft(x, dim=2))
case("_fft_c2c", "01", lambda x: torch.fft.fft2(torch.complex(x, x.cos())))
case("_fft_c2r", "012", lambda x: torch.fft.irfft(torch.complex(x, x.cos())))
case("scatter", "013", lambda x: x.scatter(2, x.argsort(2), x.cos()))
case("scatter_add", "013", lambda x: torch.zeros_like(x).scatter_add(-2, whole(x) % N, x))
case("scatter_reduce", "013", lambda x: x.scatter_reduce(2, whole(x) % N, x.cos(), "mean"))
case("slice_scatter", "023", lambda x: x.slice_scatter(x[:, :2].cos(), 1, 2))
case("select_scatter", "023", lambda x: x.select_scatter(x[:, 0].cos(), 1, 2))
case("select_scatter", "123", lambda x: x.new_zeros(2, *x.shape[1:]).select_scatter(x[0], -4, 1))
case("select_scatter", "", lambda x: x.select_scatter(x[0], 3, 1))
case("diagonal_scatter", "13", lambda x: x.diagonal_scatter(x[0, :, 1:].mT.cos(), 1, 0, -2))
case("diagonal_scatter", "", lambda x: x.diagonal_scatter(x[0], 0, 1, 2))
case("renorm", "2", lambda x: x.renorm(2, -2, 7.5))
case("flip", "0123", lambda x: x.flip(()))
case("hash_tensor", "023", lambda x: torch.hash_tensor(x.detach(), 1).view(torch.int64) // 2**60)
each("_softmax_backward_data _log_softmax_backward_data", "013", lambda op, x: op(x, x.cos(), 2, x.dtype))
HALVES = torch.tensor([1, 3])
case("segment_reduce", "123", lambda x: torch.segment_reduce(x, "mean", lengths=HALVES))
case("segment_reduce", "023", lambda x: torch.segment_reduce(x, "sum", lengths=HALVES.repeat(len(x), 1), axis=1))
case("segment_reduce", "0", lambda x: torch.segment_reduce(x.flatten(0, 1), "max", lengths=HALVES.repeat(len(x))))
case(
    "segment_reduce", "0", lambda x: torch.segment_reduce(x.flatten(0, 1), "sum", offsets=N * torch.arange(len(x) + 1))
)

# Losses, before their terms are added up.
each("mse_loss smooth_l1_loss huber_loss", "0123", lambda op, x: op(x, x.cos(), 0))
each("mse_loss smooth_l1_loss", "123", lambda op, x: op(x[0].detach(), torch.ones(N, *x.shape[1:]).double(), 0))
case("soft_margin_loss", "0123", lambda x: F.soft_margin_loss(x, x.detach().sign(), reduction="none"))
case("binary_cross_entropy", "012", lambda x: aten.binary_cross_entropy(x.sigmoid(), (x > 1).double(), VECTOR, 0))
case(
    "binary_cross_entropy", "", lambda x: aten.binary_cross_entropy(x[..., :1] * 0 + 0.3, x[..., 0].sigmoid(), None, 0)
)
case(
    "binary_cross_entropy_with_logits",
    "012",
    lambda x: aten.binary_cross_entropy_with_logits(x, (x > 1).double(), VECTOR, VECTOR.exp(), 0),
)
case("nll_loss_forward", "0", lambda x: aten.nll_loss(x[:, 0, 0], labels(x[:, 1, 1]), VECTOR, 0))
case("nll_loss_forward", "", lambda x: aten.nll_loss(x.sum((1, 2, 3)), ORDER[0], None, 0))
case("nll_loss2d_forward", "023", lambda x: aten.nll_loss2d(x, labels(x.cos(), 1), None, 0))
case("multi_margin_loss", "0", lambda x: F.multi_margin_loss(x[:, 0, 0], labels(x[:, 1, 1]), reduction="none"))
case(
    "multilabel_margin_loss_forward",
    "0",
    lambda x: F.multilabel_margin_loss(x[:, 0, 0], whole(x[:, 1, 1]) % N, reduction="none"),
    lambda x: F.multilabel_margin_loss(VECTOR.expand(len(x), N), whole(x[..., 0, 0]) % N, reduction="none"),
)
case(
    "_ctc_loss",
    "1",
    lambda x: F.ctc_loss(
        x[:, :, 0].log_softmax(-1), whole(x[0, :, 1, :2]) % 3 + 1, [N] * x.shape[1], [2] * x.shape[1], reduction="none"
    ),
)

# Normalisation.
MEAN, VARIANCE = VECTOR, VECTOR.exp()
case("native_batch_norm", "023", lambda x: F.batch_norm(x, MEAN, VARIANCE))
case("native_batch_norm", "1", lambda x: F.batch_norm(x, None, None, training=True))
case("native_batch_norm", "0", F.instance_norm)
case("_native_batch_norm_legit", "1", lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)[0])
each(
    "_native_batch_norm_legit_no_training _batch_norm_no_update",
    "023",
    lambda op, x: op(x.detach(), None, None, MEAN, VARIANCE, 0.1, 1e-5)[0],
)
case("native_layer_norm", "01", lambda x: torch.native_layer_norm(x, (N, N), MATRIX, None, 1e-5))
case("native_layer_norm", "", lambda x: F.layer_norm(MATRIX, (N,), x.sum((1, 2, 3))))
case("native_group_norm", "0", lambda x: F.group_norm(x, 2))

# Images.
KERNEL = MATRIX[..., None, None]
case("convolution", "0", lambda x: F.conv2d(x, KERNEL, padding=1), lambda x: F.conv_transpose2d(x, KERNEL))
case("convolution", "", lambda x: F.conv3d(x, KERNEL[..., None]), lambda x: F.conv2d(KERNEL, x, padding=2))
case("_convolution", "0", lambda x: aten._convolution(x, KERNEL, None, [1], [0], [1], False, [0], 1, *[False] * 4))
case("grid_sampler_2d", "0", lambda x: F.grid_sample(x, x[..., :2], align_corners=False))
case("grid_sampler_3d", "0", lambda x: F.grid_sample(volume(x), x[:, None, ..., :3], align_corners=False))
case("grid_sampler_2d", "1", lambda x: F.grid_sample(x, MATRIX.view(N, 1, 2, 2), align_corners=False))
case("grid_sampler_2d", "12", lambda x: F.grid_sample(MATRIX.view(N, 1, 2, 2), x[..., :2], align_corners=False))
case("affine_grid_generator", "0", lambda x: F.affine_grid(x[:, 0, :2, :3], (len(x), N, N, N), align_corners=False))
case("channel_shuffle", "0", lambda x: F.channel_shuffle(x, 2))
case("pixel_shuffle", "0", lambda x: F.pixel_shuffle(x, 2))
case("pixel_unshuffle", "0", lambda x: F.pixel_unshuffle(x, 2))
case("im2col", "0", lambda x: F.unfold(x, 2))
case("im2col", "", lambda x: F.unfold(x.sum(-1), 2))
case("col2im", "0", lambda x: F.fold(x.sum(-1), 3, 2))
case(
    "col2im", "0", lambda x: aten.col2im(x.detach().sum(-1), [2, 2], [1, 1], [1, 1], [0, 0], [1, 1], out=x.new_empty(0))
)
case("constant_pad_nd", "013", lambda x: F.pad(x, (0, 0, 1, -1)))
each("reflection_pad1d replication_pad1d", "01", lambda op, x: op(x.sum(-1), [2, 2]))
each("reflection_pad2d replication_pad2d", "01", lambda op, x: op(x, [2] * 4))
each("reflection_pad3d replication_pad3d", "0", lambda op, x: op(x, [2] * 6))
each("upsample_nearest1d _upsample_nearest_exact1d", "01", lambda op, x: op(x.sum(-1), [8]))
each("upsample_nearest2d _upsample_nearest_exact2d", "01", lambda op, x: op(x, [8, 8]))
each("upsample_nearest3d _upsample_nearest_exact3d", "01", lambda op, x: op(volume(x), [8, 8, 4]))
case("upsample_linear1d", "01", lambda x: F.interpolate(x.sum(-1), 8, mode="linear"))
case("upsample_trilinear3d", "01", lambda x: F.interpolate(volume(x), 8, mode="trilinear"))
each(
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa",
    "01",
    lambda op, x: op(x, [8, 8], False),
)
each("avg_pool2d max_pool2d_with_indices", "01", lambda op, x: op(x, [3, 3], [1, 1], [1, 1]))
each("avg_pool2d max_pool2d_with_indices", "0", lambda op, x: op(x.sum(-1), [3, 3], [1, 1], [1, 1]))
each("avg_pool3d max_pool3d_with_indices", "0", lambda op, x: op(x, [3] * 3, [1] * 3, [1] * 3))
each("_adaptive_avg_pool2d adaptive_max_pool2d", "01", lambda op, x: op(x, [8, 8]))
each("_adaptive_avg_pool3d adaptive_max_pool3d", "0", lambda op, x: op(x, [8] * 3))
case("adaptive_avg_pool2d", "01", lambda x: aten.adaptive_avg_pool2d(x.detach(), [8, 8], out=x.new_empty(0)))
case("adaptive_avg_pool3d", "0", lambda x: aten.adaptive_avg_pool3d(x.detach(), [8] * 3, out=x.new_empty(0)))
case(
    "max_pool2d_with_indices_backward",
    "01",
    lambda x: aten.max_pool2d_with_indices_backward(
        x[..., :2, :2], x, [2], [2], [0], [1], False, F.max_pool2d(x, 2, return_indices=True)[1]
    ),
)
case("max_unpool2d", "01", lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
case("max_unpool3d", "0", lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2))
case(
    "fractional_max_pool2d",
    "01",
    lambda x: F.fractional_max_pool2d(x, 1, 3, _random_samples=x.detach()[..., 0, :2].sigmoid()),
)
case(
    "fractional_max_pool3d",
    "01",
    lambda x: F.fractional_max_pool3d(volume(x), 1, (3, 3, 1), _random_samples=x.detach()[..., 0, :3].sigmoid()),
)

# Products.
case("mm", "012", lambda x: x.contiguous() @ MATRIX)
case("mm", "1", lambda x: MATRIX @ x[:, :, 0, 0])
case("mm", "", lambda x: x[..., 0, 0] @ x[..., 1, 1].T)
case("addmm", "0", lambda x: torch.addmm(x[..., 0, 0], x[..., 1, 1], MATRIX))
case("addmm", "1", lambda x: torch.addmm(x[0, :, 0, 0], MATRIX, x[..., 1, 1]))
case("bmm", "01", lambda x: x @ x.mT)
case("baddbmm", "1", lambda x: torch.baddbmm(x[0, :, 0], x[..., 0], shared(x, 1)))
case("addbmm", "1", lambda x: torch.addbmm(x[0, :, 0], x[..., 0], shared(x, 1)))
case("vdot", "", lambda x: torch.vdot(x.sum((1, 2, 3)), VECTOR))
case("mv", "0", lambda x: x[..., 0, 0] @ VECTOR)
case("addmv", "0", lambda x: torch.addmv(x[:, 0, 0, 0], x[..., 1, 1], VECTOR))
case("addr", "0", lambda x: torch.addr(x[..., 0, 0], x[:, 1, 1, 1], VECTOR))
case("dot", "", lambda x: torch.dot(x.sum((1, 2, 3)), VECTOR))
case("_trilinear", "012", lambda x: F.bilinear(x, x.cos(), MATRIX.expand(N, N, N)))
case("_cdist_forward", "012", lambda x: torch.cdist(x, MATRIX), lambda x: torch.cdist(MATRIX, x, p=1))
case("_euclidean_dist", "012", lambda x: aten._euclidean_dist(x, shared(x)))
case(
    "_scaled_dot_product_flash_attention_for_cpu",
    "01",
    lambda x: F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True),
    lambda x: F.scaled_dot_product_attention(shared(x), shared(x), shared(x), x.detach()),
)
case(
    "_scaled_dot_product_flash_attention_for_cpu",
    "0",
    lambda x: F.scaled_dot_product_attention(shared(x).repeat(1, 2, 1, 1), x, x, enable_gqa=True),
)

# Linear algebra. A right-hand side is one vector for each matrix if their sizes allow it, and otherwise a matrix.
each("tril triu linalg_matrix_exp", "01", lambda op, x: op(x))
each("cholesky linalg_cholesky_ex linalg_inv_ex linalg_qr linalg_lu", "01", lambda op, x: op(positive(x)))
each("linalg_lu_factor_ex _linalg_det _linalg_slogdet", "01", lambda op, x: op(positive(x)))
each("linalg_ldl_factor_ex _linalg_eigvals linalg_eig", "01", lambda op, x: op(positive(x).detach()))
case("linalg_eigvals", "01", lambda x: torch.linalg.eigvals(x.detach(), out=torch.empty(0, dtype=torch.complex128)))
case("geqrf", "01", lambda x: torch.geqrf(x.detach()))
case("ormqr", "01", lambda x: torch.ormqr(x, x[..., 0], x.cos()))
case("lu_unpack", "01", lambda x: torch.lu_unpack(*torch.linalg.lu_factor(positive(x))))
case("cholesky_inverse", "01", lambda x: torch.cholesky_inverse(positive(x)))
case("_linalg_eigh", "01", lambda x: torch.linalg.eigh(positive(x)))
case("_linalg_svd", "01", torch.linalg.svd)
case("linalg_pinv", "01", lambda x: torch.linalg.pinv(positive(x)))
case("linalg_pinv", "01", lambda x: torch.linalg.pinv(shared(x), rtol=x.detach()[..., 0, 0].sigmoid()))
case(
    "linalg_householder_product",
    "01",
    lambda x: torch.linalg.householder_product(x, x[..., 0]),
    lambda x: torch.linalg.householder_product(shared(x), x[..., 0]),
)
SOLVERS = {
    "_linalg_solve_ex": torch.linalg.solve,
    "linalg_lstsq": lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd").solution,
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, a),
    "triangular_solve": lambda a, b: torch.triangular_solve(b, a).solution,
    "linalg_solve_triangular": lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
    "linalg_lu_solve": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b),
    "linalg_ldl_solve": lambda a, b: torch.linalg.ldl_solve(*torch.linalg.ldl_factor(a.detach()), b.detach()),
}
for name, solve in SOLVERS.items():
    case(name, "01", lambda x, solve=solve: solve(positive(x), x.cos()), lambda x, solve=solve: solve(shared(x), x))
    case(name, "01", lambda x, solve=solve: solve(positive(x), MATRIX[None, None]))
    if name not in ("linalg_lstsq", "linalg_ldl_solve"):  # torch cannot broadcast their matrices.
        case(name, "01", lambda x, solve=solve: solve(REGULAR, x))
        case(name, "0", lambda x, solve=solve: solve(positive(x)[:, 0], MATRIX.expand(N, 1, N, N)))
    if name in ("_linalg_solve_ex", "linalg_lstsq"):
        case(name, "012", lambda x, solve=solve: solve(shared(x, 3), x))
        case(name, "01", lambda x, solve=solve: solve(shared(x), x.sum(-1)))
        case(name, "01", lambda x, solve=solve: solve(positive(x), x[..., 0]))
        case(name, "0", lambda x, solve=solve: solve(positive(x)[:, 0], x[:, 1, 1]))
        case(name, "", lambda x, solve=solve: solve(REGULAR, x.sum((2, 3))))
case("_linalg_solve_ex", "01", lambda x: torch.linalg.solve_ex(positive(x), VECTOR))
case("_linalg_solve_ex", "01", lambda x: torch.linalg.solve(positive(x), x.cos(), left=False))
case("linalg_lstsq", "01", lambda x: torch.linalg.lstsq(x.detach()[..., :2], x.detach()[..., 3], driver="gelsd"))
case("linalg_lstsq", "01", lambda x: torch.linalg.lstsq(x.detach()[..., :2], x.detach().cos(), driver="gelsd"))
case("diag_embed", "012", torch.diag_embed)
case("diag_embed", "012", lambda x: torch.diag_embed(x, dim1=1, dim2=-2))

# Searching and looking up.
case("searchsorted", "0123", lambda x: torch.searchsorted(VECTOR.sort().values, x.contiguous()))
case("searchsorted", "012", lambda x: torch.searchsorted(x.sort().values.contiguous(), x.cos().contiguous()))
case("bucketize", "0123", lambda x: torch.bucketize(x.contiguous(), VECTOR.sort().values))
case("isin", "0123", lambda x: torch.isin(whole(x), ORDER))
case("isin", "", lambda x: torch.isin(ORDER, whole(x)))
case("isin", "", lambda x: torch.isin(whole(x * 20), torch.arange(900, 999), assume_unique=True))
case("embedding", "012", lambda x: F.embedding(labels(x), MATRIX))
case("embedding", "", lambda x: F.embedding(ORDER, x.sum((2, 3))))


# Picking, placing and joining rows.
def numbered(x, axis=0):
    return torch.arange(x.shape[axis])


def put(x, index, values):
    out = torch.zeros(x.shape, dtype=x.dtype)
    out[index] = values
    return out


case("index", "023", lambda x: x[:, ORDER])
case("index", "02", lambda x: x[:, ORDER, :, ORDER.flip(0)])
case("index", "0", lambda x: x[numbered(x), labels(x[:, 0, 0])])
case("index", "1", lambda x: x[labels(x[0, :, 0]), numbered(x, 1)])
case("index", "0123", lambda x: x[x > -1])
case("_unsafe_index", "023", lambda x: aten._unsafe_index(x, [None, ORDER]))
case("index_select", "013", lambda x: x.index_select(-2, ORDER), lambda x: x.index_select(2, ORDER[0]))
case("masked_select", "0123", lambda x: x.masked_select(x > -1))
case("gather", "013", lambda x: x.gather(-2, x.argsort(2)))
case("nonzero", "", lambda x: x.sum((2, 3)).nonzero())
case("index_put", "0123", lambda x: put(x, x > 0, x[x > 0]))
case("index_put", "0", lambda x: put(x, (numbered(x), labels(x[:, 0, 0])), x[:, 1]))
case("index_put", "1", lambda x: put(x, (labels(x[0, :, 0]), numbered(x, 1)), x[1]))
case("_index_put_impl", "023", lambda x: aten._index_put_impl_(x.cos() + 1, [None, ORDER], x))
case("index_add", "023", lambda x: x.index_add(1, ORDER % 2, x.cos()))
case("index_add", "013", lambda x: torch.zeros_like(x).index_add(2, ORDER[0], x[:, :, :1]))
case("index_copy", "013", lambda x: torch.zeros_like(x).index_copy(-2, ORDER, x))
case("index_fill", "023", lambda x: x.index_fill(1, ORDER[:2], 3))
case("index_reduce", "023", lambda x: x.index_reduce(1, ORDER % 2, x.cos(), "mean"))
case("masked_scatter", "0123", lambda x: x.masked_scatter(x > 0, x[x > 0].cos()))
case("masked_scatter", "", lambda x: x.masked_scatter(x > 0, x.cos()))
case("cat", "0123", lambda x: torch.cat([x, x.cos()], 1))
case("stack", "0123", lambda x: torch.stack([x, torch.ones_like(x)], -3))
case(
    "_pack_padded_sequence",
    "1",
    lambda x: torch.nn.utils.rnn.pack_padded_sequence(x, [N - 1] * x.shape[1]).data,
)
