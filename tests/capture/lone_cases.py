"""Models and losses that no rule covers, each with the loop body that trains it on a batch of `x` and `y`."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpgrad
from tests.toy_models import Lambda, mlp


def scripted(module, example=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls TorchScript deprecated.
        return torch.jit.script(module) if example is None else torch.jit.trace(module, example)


def around(middle, **more):
    """Return two layers with `middle(model, h)` between them."""
    return Lambda(lambda m, x: m.b(middle(m, m.a(x))), a=nn.Linear(4, 6), b=nn.Linear(6, 3), **more)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class RawExp(torch.autograd.Function):
    """Fills its result outside torch, as a raw kernel does."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        out.numpy()[:] = np.exp(x.detach().numpy())
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@dpgrad.keeps_records_apart
class DeclaredScale(Scale):
    forward = staticmethod(Scale.forward)


@torch.library.custom_op("lone_cases::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()


centre.register_autograd(lambda ctx, grad: grad - grad.mean())


def through_numpy(h):
    return h * torch.from_numpy(np.tanh(h.detach().cpu().numpy())).to(h.device)


def with_input_penalty(model, x, y):
    x = x.detach().requires_grad_()
    out = model(x)
    (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    return F.cross_entropy(out, y) + slope.square().sum(1).mean()


def with_penalty_on_gradients(model, x, y):
    loss = cross_entropy(model, x, y)
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(grad.square().sum() for grad in grads)


def weight_penalty(model):
    return 0.1 * sum(p.square().sum() for p in model.parameters())


def penalty_first(model, x, y):
    weight_penalty(model).backward()
    return cross_entropy(model, x, y)


def penalty_last(model, x, y):
    cross_entropy(model, x, y).backward()
    return weight_penalty(model)


def with_public_term(model, x, y):
    public = torch.linspace(-1, 1, 20, dtype=x.dtype, device=x.device).view(5, 4)
    return cross_entropy(model, x, y) + model(public).square().mean()


def with_public_term_after_a_log(model, x, y):
    loss = cross_entropy(model, x, y)
    loss.item()
    return loss + model(torch.linspace(-1, 1, 20, dtype=x.dtype, device=x.device).view(5, 4)).square().mean()


def router(m, x):
    """A mixture of experts with the load-balancing loss of Switch, which multiplies two means over all tokens."""
    tokens = x.view(-1, 2)
    weights = m.gate(tokens).softmax(-1)
    shares = F.one_hot(weights.argmax(-1), 3).to(x.dtype).mean(0)
    return m.head((weights[:, :2] * tokens).view(-1, 4)), (shares * weights.mean(0)).sum()


def with_auxiliary_loss(model, x, y):
    logits, auxiliary = model(x)
    return F.cross_entropy(logits, y) + auxiliary


def batch_dice(model, x, y):
    chances, truth = model(x).softmax(1), F.one_hot(y, 3)
    return 1 - (2 * (chances * truth).sum() + 1) / (chances.square().sum() + truth.sum() + 1)


def weighted_tokens(model, x, y):
    logits = torch.stack([model(x), model(x.flip(1))], 2)
    weight = torch.tensor([0.2, 1.0, 3.0], dtype=x.dtype, device=x.device)
    return F.cross_entropy(logits, torch.stack([y, (y + 1) % 3], 1), weight)


def counting(m, h):
    m.calls += 1
    return h * (1 + h.abs().max().item())


def with_buffer(model, name, value):
    model.register_buffer(name, value)
    return model


def table(m, x):
    return m.b(m.table((x > 0).long()).mean(1))


def on_inputs_from_numpy(model, x, y):
    return model(torch.from_numpy(np.sort(x.cpu().numpy(), 1)).to(x.device)).square().mean()


#: By name, a function that builds the model, and its loss.
CASES = {
    "scripted root": (lambda: scripted(mlp()), cross_entropy),
    "traced root": (lambda: scripted(mlp(), torch.randn(2, 4).double()), cross_entropy),
    "scripted layer": (lambda: around(lambda m, h: m.s(h), s=scripted(nn.Linear(6, 6))), cross_entropy),
    "scripted root called by forward": (
        lambda: scripted(mlp()),
        lambda model, x, y: F.cross_entropy(model.forward(x), y),
    ),
    "function with a parameter": (lambda: around(lambda m, h: Scale.apply(h, m.w), w=(6,)), cross_entropy),
    "declared function with a parameter": (
        lambda: around(lambda m, h: DeclaredScale.apply(h, m.w), w=(6,)),
        cross_entropy,
    ),
    "custom operator": (lambda: around(lambda m, h: centre(h)), cross_entropy),
    "custom operator with time first": (
        lambda: Lambda(lambda m, x: centre(m.r(x.T.unsqueeze(2))[0]), r=nn.GRU(1, 3)),
        lambda model, x, y: F.cross_entropy(model(x)[-1], y),
    ),
    "raw kernel": (lambda: around(lambda m, h: RawExp.apply(h)), cross_entropy),
    "raw kernel in the loss": (mlp, lambda model, x, y: RawExp.apply(model(x)).mean()),
    "numpy in the model": (lambda: around(lambda m, h: through_numpy(h)), cross_entropy),
    "numpy in the loop": (mlp, on_inputs_from_numpy),
    "item and a counter": (lambda: with_buffer(around(counting), "calls", torch.tensor(0)), cross_entropy),
    "written for one record": (lambda: around(lambda m, h: h * h[:, 0].item()), cross_entropy),
    "auxiliary loss": (lambda: Lambda(router, gate=nn.Linear(2, 3), head=nn.Linear(4, 3)), with_auxiliary_loss),
    "batch dice": (mlp, batch_dice),
    "root of a mean": (mlp, lambda model, x, y: model(x).square().mean().sqrt()),
    "class weights": (mlp, weighted_tokens),
    "checkpoint around the model and the loss": (
        mlp,
        lambda model, x, y: checkpoint(cross_entropy, model, x, y, use_reentrant=False),
    ),
    "weight penalty": (mlp, lambda model, x, y: cross_entropy(model, x, y) + weight_penalty(model)),
    "weight penalty in an earlier pass": (mlp, penalty_first),
    "weight penalty in a later pass": (mlp, penalty_last),
    "public term": (mlp, with_public_term),
    "public term after a log": (mlp, with_public_term_after_a_log),
    "gradient penalty": (lambda: around(lambda m, h: Scale.apply(h.tanh(), m.w), w=(6,)), with_input_penalty),
    "gradient penalty through TorchScript": (lambda: scripted(mlp()), with_input_penalty),
    "gradient penalty through an LSTM": (
        lambda: around(lambda m, h: m.r(h.unsqueeze(1))[0][:, 0], r=nn.LSTM(6, 6, batch_first=True)),
        with_input_penalty,
    ),
    "penalty on the weights' gradients": (mlp, with_penalty_on_gradients),
    "sparse gradients": (
        lambda: Lambda(table, table=nn.Embedding(2, 6, sparse=True), b=nn.Linear(6, 3)),
        cross_entropy,
    ),
    "sparse activations": (
        lambda: around(lambda m, h: torch.sparse.mm(h.relu().to_sparse(), m.w), w=(6, 6)),
        cross_entropy,
    ),
    "batch statistics": (
        lambda: around(lambda m, h: m.n(h.view(-1, 2, 3)).view(-1, 6), n=nn.BatchNorm1d(2, track_running_stats=False)),
        cross_entropy,
    ),
    "checkpoint": (
        lambda: around(lambda m, h: checkpoint(lambda h: m.c(centre(h)), h, use_reentrant=False), c=nn.Linear(6, 6)),
        cross_entropy,
    ),
    "reentrant checkpoint": (
        lambda: around(lambda m, h: checkpoint(lambda h: m.c(centre(h)), h, use_reentrant=True), c=nn.Linear(6, 6)),
        cross_entropy,
    ),
}
