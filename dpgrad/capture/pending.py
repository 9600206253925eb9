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
from dpgrad.capture.updates import Placeholder, call_reading
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

_HARMLESS = ("requires_grad_", "detach_")
_FOREACH_ZERO = FOREACH_PREFIX + "zero_"
_FOREACH_MUL = FOREACH_PREFIX + "mul_"
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__set__")


class PendingGrad(Placeholder):
    """Zeros that take no memory, and that carry a parameter's per-record gradients out of sight.

    Whatever clears `p.grad` therefore clears those, and no other optimizer finds anything to apply.
    """

    #: Told of the first gradients that each placeholder gets.
    observer: ClassVar[Callable[["PendingGrad"], None] | None] = None

    parts: list[SampleGrads]
    #: Why the gradients must not be used.
    fault: str | None
    #: What the report must say if they are used.
    remark: str | None
    #: The factor that a GradScaler has asked to apply.
    unscale: Tensor | None
    #: A GradScaler's flag for "back off".
    overflow: Tensor | None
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
        self.parts, self._watched = [], []
        self.batch = self.fault = self.remark = self.unscale = self.overflow = None
        self.on_read, self.update_reported = None, False

    def collect(self, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Add one use's gradients, which may go on reading `inputs`."""
        if not self.parts and PendingGrad.observer is not None:
            PendingGrad.observer(self)
        if not isinstance(grads, DenseGrads):
            self._watched += [(tensor, version_of(tensor)) for tensor in inputs]
        elif self.parts and isinstance(self.parts[-1], DenseGrads):
            grads = DenseGrads(self.parts.pop().materialize() + grads.grads)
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
        name = getattr(func, "__name__", "")
        targets = [tensor for tensor in tensors_in(args[:1]) if isinstance(tensor, cls)]
        with disable_subclass_torch_function():
            if not targets:
                return call_reading(func, args, kwargs or {})
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0]
            if name in ("__reduce_ex__", "__deepcopy__", "__repr__"):
                return func(args[0].detach(), *args[1:], **(kwargs or {}))
            if name in _HARMLESS or not (name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")):
                return call_reading(func, args, kwargs or {})
            if name in ("zero_", _FOREACH_ZERO):
                for grad in tensors_in(args[0]):
                    grad.clear() if isinstance(grad, cls) else grad.zero_()
            elif name == UNSCALE_GRADS:
                for grad in targets:
                    grad.overflow, grad.unscale = args[1], args[2]
            elif func == SET_DATA and not args[1].any():
                # This is how `module.to()` converts a gradient. Other zeros are meant to clear it.
                converted = (args[1].dtype, args[1].device) != (args[0].dtype, args[0].device)
                if args[1] is not args[0] and not converted and args[1].is_contiguous():
                    targets[0].clear()
                return func(*args)
            elif name.removeprefix(FOREACH_PREFIX).startswith(("clamp", "clip")):
                raise DpgradError(
                    "p.grad holds only a placeholder before the private step, so clamping it, as clip_grad_value_ "
                    "does, would have no effect. Remove the call: dpgrad clips each record's gradient."
                )
            # clip_grad_norm_ finds a norm of 0, and multiplies by 1.
            elif not (name in ("mul_", _FOREACH_MUL) and bool((torch.as_tensor(args[1]) == 1).all())):
                raise DpgradError(
                    f"`{name}` writes to p.grad before the private step, when it holds only a placeholder, so the "
                    "change would be lost. Scale the loss instead, or pass a penalty to optimizer.add_penalty()."
                )
            return args[0]
