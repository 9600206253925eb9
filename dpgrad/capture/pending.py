"""What stands in `p.grad` between the backward pass and the step."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    FOREACH_PREFIX,
    UNSCALE_GRADS,
    disable_subclass_torch_function,
    disable_torch_function,
    version_of,
)
from dpgrad.capture.updates import COPYING_OR_SHOWING, Placeholder, call_reading
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

# These end in an underscore, but change no values.
_HARMLESS = ("requires_grad_", "detach_")
_FOREACH_ZERO = FOREACH_PREFIX + "zero_"
_FOREACH_MUL = FOREACH_PREFIX + "mul_"
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__set__")


class PendingGrad(Placeholder):
    """Zeros that take no memory, with a parameter's per-record gradients attached as an attribute.

    Whatever clears `p.grad` therefore clears those gradients, and no other optimizer finds anything to apply.
    """

    #: Called with each placeholder when it gets its first gradients.
    observer: ClassVar[Callable[["PendingGrad"], None] | None] = None

    #: The per-record gradients from each use of the parameter. Consecutive dense ones are added up at once.
    parts: list[SampleGrads]
    #: Why the gradients must not be used.
    fault: str | None
    #: What the report must say if they are used.
    remark: str | None
    #: The factor that a GradScaler has asked to apply.
    unscale: Tensor | None
    #: A GradScaler's flag for an overflow, after which it lowers its scale.
    overflow: Tensor | None
    #: The tensors that `parts` will read in the step, each with its version at the time of the backward pass.
    _watched: list[tuple[Tensor, int]]

    @classmethod
    def on(cls, parameter: Tensor) -> "PendingGrad":
        """Return the parameter's pending gradient, putting a new one in place if it has none."""
        grad = parameter.grad
        if not isinstance(grad, cls):
            with disable_torch_function():
                grad = torch.zeros((), dtype=parameter.dtype, device=parameter.device).expand(parameter.shape)
                grad.__class__ = cls
                assert isinstance(grad, cls)
                grad.clear()
                grad.parameter = weakref.ref(parameter)
                parameter.grad = grad
        return grad

    def clear(self) -> None:
        """Forget everything that was captured."""
        self.parts = []
        self._watched = []
        self.batch = None
        self.fault = None
        self.remark = None
        self.unscale = None
        self.overflow = None
        self.on_read = None
        self.update_reported = False

    def collect(self, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Add one use's gradients, which are computed from `inputs` only in the step unless they are dense."""
        if not self.parts and PendingGrad.observer is not None:
            PendingGrad.observer(self)
        if not isinstance(grads, DenseGrads):
            self._watched += [(tensor, version_of(tensor)) for tensor in inputs]
        elif self.parts and isinstance(self.parts[-1], DenseGrads):
            earlier = self.parts.pop()
            grads = DenseGrads(earlier.materialize() + grads.grads)
        self.parts.append(grads)

    def problem(self, name: str) -> str | None:
        """Return why the gradients of the parameter `name` must not be stepped on."""
        if any(version_of(tensor) != version for tensor, version in self._watched):
            return (
                f"An input of {name} was changed in place between backward() and step(), and its gradients are "
                "computed from it in the step. Change a copy instead."
            )
        return self.fault

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Let a call read the zeros or clear the gradients. Refuse any other write, which would be lost."""
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # The first argument is the one that an in-place call writes to. It is a list for a `_foreach` call.
        targets = [tensor for tensor in tensors_in(args[:1]) if isinstance(tensor, cls)]
        with disable_subclass_torch_function():
            if not targets:
                return call_reading(func, args, kwargs)
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0]  # A plain alias would let a write go unseen.
            if name in COPYING_OR_SHOWING:
                return func(args[0].detach(), *args[1:], **kwargs)
            if not _writes_values(name):
                return call_reading(func, args, kwargs)
            return _write(func, name, args, targets)


def _writes_values(name: str) -> bool:
    """Return whether the torch function `name` changes the values of its first argument."""
    if name in _HARMLESS:
        return False
    is_in_place_method = name.endswith("_") and not name.endswith("__")
    return is_in_place_method or name in _IN_PLACE_OPERATORS


def _write(func: Any, name: str, args: tuple[Any, ...], targets: list[PendingGrad]) -> Any:
    """Carry out an in-place call on the placeholders `targets`, or raise if it has no meaning before the step."""
    if name in ("zero_", _FOREACH_ZERO):
        for grad in tensors_in(args[0]):
            if isinstance(grad, PendingGrad):
                grad.clear()
            else:
                grad.zero_()
        return args[0]
    if name == UNSCALE_GRADS:
        for grad in targets:
            grad.overflow = args[1]
            grad.unscale = args[2]
        return args[0]
    if func == SET_DATA and not args[1].any():
        if _is_meant_to_clear(args[0], zeros=args[1]):
            targets[0].clear()
        return func(*args)
    if name.removeprefix(FOREACH_PREFIX).startswith(("clamp", "clip")):
        raise DpgradError(
            "p.grad holds only a placeholder before the private step, so clamping it, as clip_grad_value_ "
            "does, would have no effect. Remove the call: dpgrad clips each record's gradient."
        )
    if name in ("mul_", _FOREACH_MUL) and _is_all_ones(args[1]):
        return args[0]  # clip_grad_norm_ finds a norm of 0, and multiplies by 1.
    raise DpgradError(
        f"`{name}` writes to p.grad before the private step, when it holds only a placeholder, so the "
        "change would be lost. Scale the loss instead, or pass a penalty to optimizer.add_penalty()."
    )


def _is_meant_to_clear(grad: Tensor, zeros: Tensor) -> bool:
    """Return whether `grad.data = zeros` clears the gradient. `module.to()` makes the same assignment to convert it."""
    is_converted = zeros.dtype != grad.dtype or zeros.device != grad.device
    return zeros is not grad and not is_converted and zeros.is_contiguous()


def _is_all_ones(factor: Any) -> bool:
    return bool((torch.as_tensor(factor) == 1).all())
