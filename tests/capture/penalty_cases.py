"""Critics, and the ways in which people write a penalty on their input gradients."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

from tests.toy_models import Lambda


def slope_of(total, x, **options):
    return torch.autograd.grad(total, x, create_graph=True, **options)[0]


def r1(model, x):
    """The critic's loss and its penalty, from one forward pass."""
    x = x.detach().requires_grad_()
    scores = model(x)
    return F.softplus(-scores).mean() + 3.7 * slope_of(scores.sum(), x).square().flatten(1).sum(1).mean()


def _critic(*layers, features):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 1))


def _normalised(norm):
    return _critic(nn.Conv1d(4, 4, 3, padding=1), norm, nn.Tanh(), features=24)


def _frozen_weights():
    model = _normalised(nn.GroupNorm(2, 4))
    for layer in model[:2]:
        layer.weight.requires_grad_(False)
    return model


def _attention(m, x):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # The fused kernels have no second derivative.
        return m.e(x + m.positions(torch.arange(4, device=x.device))).mean(1)


def _checkpointed(m, x):
    return m.b(checkpoint(lambda h: m.n(m.a(h)).tanh(), x, use_reentrant=False))


#: By name, what makes the model, and the shape of one record.
CRITICS = {
    "linear": (lambda: nn.Linear(4, 1), (4,)),
    "mlp": (lambda: _critic(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 40), nn.SiLU(), features=40), (4,)),
    "in-place activation": (lambda: _critic(nn.Linear(4, 6), nn.LeakyReLU(0.2, inplace=True), features=18), (3, 4)),
    "conv2d": (lambda: _critic(nn.Conv2d(2, 4, 4, 2, 1), nn.ELU(), nn.AvgPool2d(2), features=4), (2, 5, 5)),
    "wide conv2d": (lambda: _critic(nn.Conv2d(64, 64, 3), nn.Tanh(), features=64), (64, 3, 3)),
    "conv3d": (lambda: _critic(nn.Conv3d(2, 4, 2, groups=2), nn.GELU(), features=32), (2, 3, 3, 3)),
    "same padding": (
        lambda: _critic(
            nn.Conv1d(2, 2, 3, padding="same", dilation=2),
            nn.Tanh(),
            nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
            features=10,
        ),
        (2, 5),
    ),
    "transposed": (lambda: _critic(nn.ConvTranspose2d(2, 2, 3, 2, 1, 1), nn.Tanh(), features=32), (2, 2, 2)),
    "layer norm": (lambda: _normalised(nn.LayerNorm([4, 6])), (4, 6)),
    "group norm": (lambda: _normalised(nn.GroupNorm(2, 4)), (4, 6)),
    "folded group norm": (lambda: _critic(nn.GroupNorm(2, 4), nn.Tanh(), features=16384), (4, 4096)),
    "instance norm": (lambda: _normalised(nn.InstanceNorm1d(4, affine=True)), (4, 6)),
    "rms norm": (lambda: _normalised(nn.RMSNorm(6, eps=1e-5)), (4, 6)),
    "batch norm": (lambda: _normalised(nn.BatchNorm1d(4).eval()), (4, 6)),
    "prelu": (lambda: _normalised(nn.PReLU(4)), (4, 6)),
    "prelu at zero": (lambda: Lambda(lambda m, x: m.p(x - x.detach() * (x > 0)) @ m.w, p=nn.PReLU(), w=(4,)), (4,)),
    "frozen weights": (_frozen_weights, (4, 6)),
    "spectral and weight norm": (
        lambda: _critic(spectral_norm(nn.Conv1d(4, 4, 3)), nn.Tanh(), weight_norm(nn.Linear(4, 2)), features=8).eval(),
        (4, 6),
    ),
    "equalised weights": (
        lambda: Lambda(lambda m, x: F.conv1d(x, m.c * 0.3, m.b * 2).tanh() @ (m.w / 2), c=(3, 4, 3), b=(3,), w=(4,)),
        (4, 6),
    ),
    "broadcast": (lambda: Lambda(lambda m, x: ((x * m.g + m.b).sin() * m.s.exp()).sum(1), g=(4,), b=(4,), s=()), (4,)),
    "reused weight": (
        lambda: Lambda(lambda m, x: torch.addmm(m.a.bias, m.a(x).tanh(), m.a.weight), a=nn.Linear(4, 4)),
        (4,),
    ),
    "quadratic form": (
        lambda: Lambda(lambda m, x: torch.einsum("bi,ij,jk,bk->b", x, m.u, m.v, x), u=(4, 3), v=(3, 4)),
        (4,),
    ),
    "bilinear": (lambda: Lambda(lambda m, x: m.b(x, x.sin()), b=nn.Bilinear(4, 4, 2)), (4,)),
    "time first and folded": (
        lambda: Lambda(
            lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().transpose(0, 1).flatten(0, 1)).view(len(x), -1),
            a=nn.Linear(4, 4),
            b=nn.Linear(4, 2),
        ),
        (3, 4),
    ),
    "rows by mask": (
        lambda: Lambda(lambda m, x: x.index_put((x[..., 0] > 0,), m.a(x[x[..., 0] > 0])).tanh(), a=nn.Linear(4, 4)),
        (9, 4),
    ),
    "attention": (
        lambda: Lambda(
            _attention, e=nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), positions=nn.Embedding(4, 6)
        ),
        (4, 6),
    ),
    "bias as one row": (lambda: Lambda(lambda m, x: torch.addmm(m.b[None], x, m.w.t()).tanh(), w=(4, 4), b=(4,)), (4,)),
    "no rule": (lambda: Lambda(lambda m, x: torch.addmm(m.b, x.sin(), m.w, alpha=2).tanh(), w=(4, 4), b=(4,)), (4,)),
    "no rule, curved": (
        lambda: Lambda(lambda m, x: torch.linalg.solve(m.w + 3 * torch.eye(4, device=x.device), x.mT).tanh(), w=(4, 4)),
        (2, 4),
    ),
    "cell": (lambda: nn.GRUCell(4, 3), (4,)),
    "checkpoint": (lambda: Lambda(_checkpointed, a=nn.Linear(4, 5), n=nn.LayerNorm(5), b=nn.Linear(5, 1)), (4,)),
}


def _interpolates(model, x):
    """WGAN-GP. The fakes and the weights are functions of each record, so that the oracle has the same."""
    fake = x.sin()
    alpha = x[:, :1].sigmoid()
    between = (alpha * x + (1 - alpha) * fake).requires_grad_()
    scores = model(between)
    slope = slope_of(scores, between, grad_outputs=torch.ones_like(scores), retain_graph=True, only_inputs=True)
    penalty = (slope.view(slope.size(0), -1).norm(2, dim=1) - 1).pow(2).mean()
    return model(fake).mean() - model(x).mean() + 10 * penalty


def _lazy(model, x):
    model(x).mean().backward()
    x = x.detach().requires_grad_()
    return slope_of(model(x).sum(), x).square().sum(1).mean() * 16


def _from_grad_attribute(model, x):
    x = x.detach().requires_grad_()
    scores = model(x)
    scores.sum().backward(create_graph=True, inputs=[x])
    return scores.mean() + x.grad.abs().mean()


def _double_backprop(model, x):
    x = x.detach().requires_grad_()
    losses = model(x).logsumexp(1)
    return (losses + slope_of(losses.sum(), x).square().sum(1)).mean()


def _second_derivative(model, x):
    x = x.detach().requires_grad_()
    u = model(x)
    first = slope_of(u, x, grad_outputs=torch.ones_like(u))
    second = slope_of(first[:, 0], x, grad_outputs=torch.ones_like(u[:, 0]))
    return (second[:, 0] + u[:, 0] * first[:, 1]).square().mean()


def _fourth_derivative(model, x):
    x = x.detach().requires_grad_()
    u = model(x)
    for _ in range(4):
        u = slope_of(u.sum(), x)[:, 0]
    return u.square().mean()


def _adversarial(model, x):
    x = x.detach().requires_grad_()
    return model(x + 0.1 * slope_of(model(x).square().mean(), x).sign()).square().mean()


def _unrolled_step(model, x):
    x = x.detach().requires_grad_()
    return model(x - 0.5 * slope_of(model(x).sum(), x)).square().mean()


#: Losses for a model that takes [B, 4].
LOSSES = {
    "interpolates": _interpolates,
    "lazy regularisation": _lazy,
    "gradient from x.grad": _from_grad_attribute,
    "gradient of the loss": _double_backprop,
    "second derivative": _second_derivative,
    "fourth derivative": _fourth_derivative,
    "sign of a mean's gradient": _adversarial,
    "unrolled step": _unrolled_step,
}
