"""The names that random programs use. Every printed program starts by importing them all."""

import copy
import ctypes
import dataclasses
import io
import pickle
import warnings
from collections import UserDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

from dpgrad import per_record_cross_entropy

__all__ = [
    "Bag", "Centred", "Copied", "F", "Fields", "Named", "SimpleNamespace", "Sine", "UserDict", "Variable", "checkpoint",
    "copy", "deque", "fixed", "nn", "np", "per_record_cross_entropy", "pickle", "raw_copy", "reloaded",
    "scripted_centre", "scripted_copy", "scripted_mean", "staged", "torch", "traced_centre", "traced_copy",
    "well_conditioned", "written",
]  # fmt: skip

Named = namedtuple("Named", "x y t")


@dataclasses.dataclass
class Fields:
    x: object
    y: object
    t: object


class Bag:
    """A batch class of the user's own, which no library knows."""

    def __init__(self, x, y, t):
        self.x, self.y, self.t = x, y, t


class Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Centred(torch.autograd.Function):
    """Mixes records in its forward pass only."""

    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0) / 2

    @staticmethod
    def backward(ctx, grad):
        return grad


def _copy(x):
    return x * 1


def _centre(x):
    return x - x.mean(0) / 2


def _mean(x):
    return x.mean()


with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and still in wide use.
    scripted_copy, scripted_centre, scripted_mean = map(torch.jit.script, (_copy, _centre, _mean))
    traced_copy, traced_centre = (torch.jit.trace(function, torch.ones(2)) for function in (_copy, _centre))


def fixed(*shape):
    """Return a constant whose entries all differ."""
    return torch.arange(1.0, np.prod(shape) + 1, dtype=torch.float64).square().sin().reshape(shape)


def well_conditioned(x):
    """Return a positive definite [..., D, D] matrix for each [..., T, D] one."""
    bounded = x.tanh()
    return bounded.mT @ bounded / x.shape[-2] + torch.eye(x.shape[-1], dtype=x.dtype)


def raw_copy(x):
    """Copy as a Triton or C kernel does: through pointers, into a tensor that torch only allocated."""
    x = x.contiguous()
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
    return out


def reloaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def staged(x):
    """Copy into the first rows of a larger buffer, as a loop with pinned memory does."""
    buffer = torch.zeros(len(x) + 9, *x.shape[1:], dtype=x.dtype)
    buffer[: len(x)].copy_(x)
    return buffer[: len(x)]


def written(x, write):
    """Return a plain buffer of the shape of `x`, after `write(buffer, x)`."""
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    write(buffer, x)
    return buffer
