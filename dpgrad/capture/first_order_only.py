"""Gradients that must not be differentiated again, because the weights' part in them would be lost.

`create_graph=True` alone is harmless. So such a gradient gets zeros added to it, whose autograd node raises the error
only if a later backward pass reaches it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.torch_private import disable_subclass_torch_function
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.parameters import find_tracked
from dpgrad.errors import DpgradError
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.tracer import untraced


def _message(name: str, order: int) -> str:
    """Return the refusal of a derivative of this `order`. `name` is a parameter of the layer, or describes it."""
    if order > 2:
        return (
            f"The loss needs a third derivative through the layer of {name}, and in a batch dpgrad has only the first "
            f"two for it. {ONE_BY_ONE}"
        )
    return (
        f"A gradient that went through the layer of {name} under create_graph=True is differentiated again, as in a "
        "gradient penalty. In a batch, dpgrad cannot do that for a recurrent or compiled layer, for one with a "
        "registered sampler, or for a call that it has no rule for and cannot repeat. "
        f"If the model is compiled, turn that off. {ONE_BY_ONE}"
    )


def _refuse(message: str, leaves: Sequence[Tensor]) -> NoReturn:
    for tracked in map(find_tracked, leaves):
        if tracked is not None:
            tracked.refuse(message)  # This also keeps a step from using the half-finished gradients.
    raise DpgradError(message)


def refuse_second_order(name: str, leaves: Sequence[Tensor]) -> NoReturn:
    """Refuse the running pass, which differentiates a gradient that went through the layer with these `leaves`."""
    _refuse(_message(name, order=2), leaves)


class _Refusal(torch.autograd.Function):
    """Zeros whose backward raises. The other tensors are inputs so that any pass for one of them runs it."""

    @staticmethod
    def forward(ctx: Any, zeros: Tensor, message: str, leaves: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.refusal = message  # Code that walks the graph recognises this node by this attribute.
        ctx.leaves = leaves
        ctx.set_materialize_grads(False)
        return zeros.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        _refuse(ctx.refusal, ctx.leaves)


def _zeros_that_raise(like: Tensor, message: str, leaves: Sequence[Tensor], *others: Tensor) -> Tensor:
    zeros = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
    refusing: Tensor = _Refusal.apply(zeros, message, leaves, like, *others, *leaves)
    return refusing


def refusing_zeros(like: Tensor, name: str, leaves: Sequence[Tensor], order: int = 2) -> Tensor:
    """Return zeros that stand for the part of the parameters `leaves` in a gradient, and cannot be differentiated."""
    return _zeros_that_raise(like, _message(name, order), leaves)


def first_order_only(grad: Tensor, name: str, leaves: Sequence[Tensor]) -> Tensor:
    """Return `grad`, such that differentiating it is refused. It goes through a layer with the parameters `leaves`."""
    with disable_subclass_torch_function(), untraced():
        return refusing_zeros(grad, name, leaves) + grad


def _guard_hook(name: str, leaves: Sequence[Tensor], grad: Tensor | None) -> Tensor | None:
    if grad is None or not torch.is_grad_enabled():
        return None
    return first_order_only(grad, name, leaves)


def with_first_order_gradient(tensor: Tensor, name: str, leaves: Sequence[Tensor]) -> Tensor:
    """Return an alias of a layer's input `tensor`, whose gradient is `first_order_only`."""
    if not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(unserializable_hook(partial(_guard_hook, name, leaves)))
    return alias


def refusing_first(grad: Tensor, tensor: Tensor) -> Tensor:
    """Return the gradient of `tensor`, with any refusal that is in its history repeated at the end.

    A later pass then meets the refusal before torch's own, less helpful error, as from a compiled graph.
    """
    refusal = next((node for node in history(grad.grad_fn) if hasattr(node, "refusal")), None)
    if refusal is None:
        return grad
    return _zeros_that_raise(grad, refusal.refusal, refusal.leaves, tensor) + grad
