"""Calls of every function that has a shortcut, and the tensors to make them on.

Every size is N, which is also the batch's, so that no shortcut can tell the records' axis by its size. Each call takes
`x` and `y`, which have four axes, and `w`, which has the model's weights. Many calls mix records or fail on some of the
tensors. The tracer is the judge of all of them.
"""

import torch
import torch.nn.functional as F
from torch import nn

N = 4
TABLE = torch.linspace(-1, 2, N**4, dtype=torch.float64).view(N, N, N, N).cos()
ALIKE = TABLE[:1].repeat(N, 1, 1, 1)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"gain": (N,), "shift": (N,), "matrix": (N, N), "scalar": (), "slab": (1, N, N, N), "table": (N,) * 4}
        shapes |= {"kernel1": (N, N, 1), "kernel2": (N, N, 3, 3), "kernel3": (N, 1, 1, 1, 1), "single": (1,)}
        for index, (name, shape) in enumerate(shapes.items()):
            values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(index)) + 0.5
            setattr(self, name, nn.Parameter(values))
        self.frozen = nn.Parameter(TABLE[0, 0].clone(), requires_grad=False)
        self.register_buffer("mean", TABLE[0, 0, 0].clone())
        self.register_buffer("variance", TABLE[0, 0, 1].exp())


def _with_a_doubt(x):
    return x * TABLE[:, :1, :1, :1]


def _written_by_place(x):
    x = x.clone()
    x[0] *= 2
    return x


#: Ways to make an operand from the records, which come on axis 0.
OPERANDS = {
    "records first": lambda x, w: x.clone(),
    "records second": lambda x, w: x.transpose(0, 1),
    "records third, contiguous": lambda x, w: x.movedim(0, 2).contiguous(),
    "records last": lambda x, w: x.movedim(0, 3),
    "channels last": lambda x, w: x.contiguous(memory_format=torch.channels_last),
    "several rows each": lambda x, w: torch.cat([x, x.sin()], 1).view(2 * N, N, N, N),
    "repeating rows": lambda x, w: torch.stack([x, x.sin()]).view(2 * N, N, N, N),
    "a slice of a larger tensor": lambda x, w: torch.cat([x, x.sin()], 3)[..., 1 : N + 1],
    "expanded": lambda x, w: x[:, :1].expand(N, N, N, N),
    "trained": lambda x, w: x + w.gain,
    "scaled": lambda x, w: (x + w.shift) * 3 / 7,
    "reordered": lambda x, w: x[[1, 0, 3, 2]],
    "some records": lambda x, w: torch.cat([x, x], 1)[:2].reshape(N, N, N, N),
    "one record": lambda x, w: x[:1].expand(N, N, N, N),
    "mixed": lambda x, w: x.cumsum(0),
    "scrambled": lambda x, w: x.clone().view(-1)[1 : 1 + N**3].view(1, N, N, N),
    "doubted": lambda x, w: _with_a_doubt(x),
    "written by place": lambda x, w: _written_by_place(x),
    "guessed": lambda x, w: w.slab.expand(N, N, N, N),
    "a lost guess": lambda x, w: w.slab.expand(N, N, N, N)[1:2],
    "a weight": lambda x, w: w.slab,
    "a weight with a row for each record": lambda x, w: w.table,
    "a computed weight": lambda x, w: w.slab.exp(),
    "a constant": lambda x, w: TABLE[:1].clone(),
    "a constant that is alike for all records": lambda x, w: ALIKE.clone(),
    "a constant by place": lambda x, w: TABLE.clone(),
    "random": lambda x, w: torch.rand(N, N, N, N, dtype=torch.float64),
    "uninitialised": lambda x, w: _uninitialised(),
    "empty": lambda x, w: x[:, :0],
}


def _uninitialised():
    blank = torch.empty(N, N, N, N, dtype=torch.float64)
    blank.numpy()[:] = 1
    return blank


def _count(x):
    """A tensor that holds the number 2, and that depends on the records."""
    return (x.detach().abs() >= 0).long().amax() * 2


def _labels(x):
    return x.detach().argmax(-1)


def _both(names, call):
    """Return `call(function, ...)` for each of the functions, as a function of torch and as a method."""
    functions = [getattr(owner, name) for name in names.split() for owner in (torch, torch.Tensor)]
    return [lambda *values, function=function: call(function, *values) for function in functions]


def _each(functions, call):
    return [lambda *values, function=function: call(function, *values) for function in functions]


_ACTIVATIONS = [F.relu, F.relu6, F.leaky_relu, F.elu, F.silu, F.mish, F.hardtanh, F.hardswish, F.hardsigmoid]

#: Calls of one operand.
UNARY = [
    *_both("transpose movedim", lambda f, x, w: f(x, 0, 2)),
    *_both("t", lambda f, x, w: f(x[:, 0, 0])),
    *_both("permute", lambda f, x, w: f(x, (3, 0, 2, 1))),
    *_both("unsqueeze squeeze unbind flatten", lambda f, x, w: f(x, 1)),
    *_both("unflatten", lambda f, x, w: f(x, 0, (2, -1))),
    *_both("narrow", lambda f, x, w: f(x, 1, 0, 1)),
    *_both("select", lambda f, x, w: f(x, 0, 0)),
    *_both("split chunk", lambda f, x, w: f(x, 2, dim=1)),
    *_both("reshape", lambda f, x, w: f(x, (-1, N))),
    *_both("reshape", lambda f, x, w: f(x, (2, -1))),
    *_both("flatten clone", lambda f, x, w: f(x)),
    lambda x, w: x.view(-1, N),
    lambda x, w: x.view(_count(x), -1),
    lambda x, w: x.reshape((-1, _count(x))),
    lambda x, w: x.expand(N, -1, -1, -1, -1),
    lambda x, w: x.mT,
    lambda x, w: x[:, 0, 0].T,
    lambda x, w: x[..., None, 1:3],
    lambda x, w: x[:2],
    lambda x, w: x[:, : _count(x)],
    lambda x, w: x[[0, 0, 1, 2]],
    lambda x, w: x[(0, 0), :],
    lambda x, w: x[True],
    lambda x, w: x.contiguous(),
    lambda x, w: x.contiguous(memory_format=torch.channels_last),
    lambda x, w: x.to(torch.float32),
    lambda x, w: x.to(x.dtype),
    lambda x, w: x.to("cpu", copy=True),
    *_each([torch.Tensor.float, torch.Tensor.double, torch.Tensor.half, torch.Tensor.bfloat16], lambda f, x, w: f(x)),
    *_each([torch.Tensor.long, torch.Tensor.bool], lambda f, x, w: f(x)),
    *_both("relu relu_ tanh sigmoid exp log log1p sqrt rsqrt square abs neg sin cos erf", lambda f, x, w: f(x)),
    *_both("pow eq ne lt le gt ge", lambda f, x, w: f(x, 2)),
    *_both("clamp", lambda f, x, w: f(x, min=0.1, max=0.5)),
    *_each([*_ACTIVATIONS, F.gelu, F.softplus], lambda f, x, w: f(x)),
    *_each(_ACTIVATIONS, lambda f, x, w: f(x, inplace=True)),
    lambda x, w: F.relu(x, True),
    lambda x, w: F.leaky_relu(x, _count(x)),
    lambda x, w: torch.sin(x.detach(), out=w.mean.new_empty(x.shape)),
    lambda x, w: x**2,
    lambda x, w: x ** "a",
    lambda x, w: ~(x == 0),
    *_each([None, "a", (1,)], lambda other, x, w: x * (1 if x == other else 2)),
    *_each([None, "a", (1,)], lambda other, x, w: x * (1 if x != other else 2)),
    *_each([0.0, 0.5, 1.0], lambda p, x, w: F.dropout(x, p)),
    lambda x, w: F.dropout(x, training=False),
    lambda x, w: F.dropout(x, inplace=True),
    *_both("add sub mul div", lambda f, x, w: f(x, 3)),
    *_each([torch.Tensor.add_, torch.Tensor.sub_, torch.Tensor.mul_, torch.Tensor.div_], lambda f, x, w: f(x, 0.3)),
    lambda x, w: 1 - x,
    lambda x, w: torch.mul(2, x),
    lambda x, w: x * True,
    lambda x, w: x.div(2, rounding_mode="floor"),
    lambda x, w: x / w.mean[0],
    lambda x, w: w.mean[:1] / x,
    lambda x, w: w.gain * x,
    lambda x, w: x * w.scalar,
    lambda x, w: x.mul_(w.gain),
    lambda x, w: x + w.slab[None],
    lambda x, w: x * (x.detach().max().item() * 1),
    lambda x, w: x.clamp(max=x.detach().max().item()),
    *_both("sum mean softmax log_softmax", lambda f, x, w: f(x, -3)),
    *_both("sum mean", lambda f, x, w: f(x, dim=(0, 3))),
    *_both("sum mean", lambda f, x, w: f(x, [2, 1], keepdim=True)),
    *_both("sum mean", lambda f, x, w: f(x, dim=())),
    *_both("sum", lambda f, x, w: f(x)),
    *_each([F.softmax, F.log_softmax], lambda f, x, w: f(x, dim=-1)),
    *_each([F.max_pool2d, F.avg_pool2d, F.max_pool3d, F.avg_pool3d], lambda f, x, w: f(x, 2)),
    lambda x, w: F.max_pool2d(x, 2, return_indices=True),
    *_each([1, (1, 1), 2], lambda size, x, w: F.adaptive_avg_pool2d(x, size)),
    lambda x, w: F.linear(x, w.matrix, w.shift),
    lambda x, w: F.linear(x, w.matrix.T),
    lambda x, w: F.linear(x, w.frozen, w.single),
    lambda x, w: F.linear(x, w.frozen),
    lambda x, w: F.linear(x, w.gain),
    lambda x, w: F.linear(x, x[:, 0, 0]),
    lambda x, w: F.linear(x, w.matrix, x[:, 0, 0, 0]),
    lambda x, w: F.linear(x, TABLE[0, 0].clone().requires_grad_()),
    lambda x, w: torch.addmm(w.shift, x.reshape(-1, N), w.matrix),
    lambda x, w: torch.addmm(w.shift, x.reshape(-1, N), w.frozen),
    lambda x, w: torch.addmm(TABLE[0, 0], x[:, 0, 0], w.matrix),
    lambda x, w: F.conv1d(x[..., 0], w.kernel1, None, (1,), (0,), (1,), 1),
    lambda x, w: F.conv2d(x, w.kernel2, w.shift, (2, 1), (1, 1), (1, 1), 1),
    lambda x, w: F.conv2d(x, w.kernel2.detach(), w.shift, 1, "same", 1, 1),
    lambda x, w: F.conv2d(x[..., 0], w.kernel2, None, 1, 1, 1, 1),
    lambda x, w: F.conv3d(x[:, None], w.kernel3, None, 1, 0, 1, 1),
    lambda x, w: F.layer_norm(x, (N,), w.gain, w.shift),
    lambda x, w: F.layer_norm(x, [N, N], w.frozen, w.matrix, eps=0.1),
    lambda x, w: F.layer_norm(x, x.shape[1:]),
    lambda x, w: F.layer_norm(x, (N,), x[:, 0, 0, 0]),
    lambda x, w: F.rms_norm(x, (N,), w.gain),
    lambda x, w: F.rms_norm(x, (N, N), eps=0.1),
    lambda x, w: F.group_norm(x, 2, w.gain, w.shift),
    lambda x, w: F.group_norm(x, 3, w.gain, w.shift),
    lambda x, w: F.group_norm(x, 1, w.gain, w.mean),
    lambda x, w: F.group_norm(x, 2),
    lambda x, w: F.batch_norm(x, w.mean, w.variance, w.gain, w.shift),
    lambda x, w: F.batch_norm(x, w.mean.clone(), w.variance.clone(), training=True),
    lambda x, w: F.batch_norm(x, x[:, 0, 0, 0].detach(), w.variance),
    *_both("cumsum", lambda f, x, w: f(x, 0)),
    *_both("diff all any tril triu", lambda f, x, w: f(x)),
    *_both("outer", lambda f, x, w: f(x[:, 0, 0, 0], w.mean)),
    lambda x, w: torch.arange(_count(x)),
    lambda x, w: torch.arange(3),
    *_each([torch.ones, torch.zeros], lambda f, x, w: f(2, 3)),
    lambda x, w: torch.zeros(x.shape, out=x.detach()),
    lambda x, w: torch.full((2,), x.detach().sum()),
    lambda x, w: torch.tensor(bool(x[:1, 0, 0, 0])),
]

#: Calls of two operands.
BINARY = [
    *_both("add sub mul div", lambda f, x, y, w: f(x, y)),
    *_each([torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.div_], lambda f, x, y, w: f(x, y)),
    lambda x, y, w: x.__rsub__(y),
    lambda x, y, w: x + y[0],
    lambda x, y, w: x[:, 0] * y,
    lambda x, y, w: x.pow(y),
    lambda x, y, w: x.float().type_as(y),
    *_both("masked_fill", lambda f, x, y, w: f(x, y > 0, -1.5)),
    lambda x, y, w: x.masked_fill(y[0] > 0, 0),
    *_each([0, 1, -1], lambda dim, x, y, w: torch.cat([x, y], dim)),
    *_each([0, 1, -1], lambda dim, x, y, w: torch.stack((x, y), dim=dim)),
    *_both("matmul", lambda f, x, y, w: f(x, y)),
    lambda x, y, w: x @ y[:, 0],
    *_both("bmm", lambda f, x, y, w: f(x[..., 0], y[..., 0])),
    lambda x, y, w: F.scaled_dot_product_attention(x, y, y, is_causal=True),
    lambda x, y, w: F.scaled_dot_product_attention(x, x, y, dropout_p=0.5),
    lambda x, y, w: F.scaled_dot_product_attention(x, x, x, y > 0),
    lambda x, y, w: F.scaled_dot_product_attention(x, x, x, attn_mask=y[0]),
    lambda x, y, w: F.scaled_dot_product_attention(x, x, x, attn_mask=y),
    lambda x, y, w: F.cross_entropy(x[:, 0, 0], _labels(y)[:, 0, 0]),
    lambda x, y, w: F.cross_entropy(x.reshape(-1, N), _labels(y).flatten(), ignore_index=1, label_smoothing=0.1),
    lambda x, y, w: F.cross_entropy(x[:, 0, 0], _labels(y)[:, 0, 0], w.variance),
    lambda x, y, w: F.cross_entropy(x[:, 0, 0], _labels(y)[:, 0, 0], reduction="sum"),
]
