"""What stands in `p.grad` between the backward pass and the step."""

import weakref
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    FOREACH_PREFIX,
    UNSCALE_GRADS,
    disable_subclass_torch_function,
    disable_torch_function,
    make_subclass,
    version_of,
)
from dpgrad.capture.passes import Pass, running_pass
from dpgrad.capture.updates import COPYING_OR_SHOWING, Placeholder, call_reading
from dpgrad.errors import DpgradError
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.tracing.tags import Batch

# These end in an underscore, but change no values.
_HARMLESS = ("requires_grad_", "detach_")
_FOREACH_ZERO = FOREACH_PREFIX + "zero_"
_FOREACH_MUL = FOREACH_PREFIX + "mul_"
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__set__")


class Zeros:
    """Keeps one parameter's zeros from step to step, because an alias of them is cheaper than new ones."""

    def __init__(self) -> None:
        self._kept: Tensor | None = None
        self._kind: tuple[object, ...] = ()

    def like(self, parameter: Tensor) -> Tensor:
        """Return zeros that take no memory, with the parameter's shape, dtype and device."""
        zeros = self._kept
        kind = (parameter.shape, parameter.dtype, parameter.device)
        # A write through a view of an earlier placeholder shows in the version.
        if zeros is not None and kind == self._kind and version_of(zeros) == 0:
            return zeros
        self._kept = None
        self._kind = kind
        zeros = _zero_for(parameter).expand(parameter.shape)
        if not zeros.is_inference():  # Such a tensor has no version.
            self._kept = zeros
        return zeros


# Off the CPU, all parameters share one zero for each dtype and device. Each new one would be a launch.
_device_zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}


def _zero_for(parameter: Tensor) -> Tensor:
    kind = (parameter.dtype, parameter.device)
    zero = _device_zeros.get(kind)
    if zero is None or version_of(zero) != 0:
        zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
        if not parameter.is_cpu and not zero.is_inference():
            _device_zeros[kind] = zero
    return zero


class PendingGrad(Placeholder):
    """Zeros that take no memory, with a parameter's per-record gradients attached as an attribute.

    Whatever clears `p.grad` therefore clears those gradients, and no other optimizer finds anything to apply.
    """

    #: The per-record gradients from each use of the parameter. Consecutive dense ones are added up at once.
    parts: list[SampleGrads]
    #: The same for each part of the batch that has gradients of its own, if any has.
    by_part: "dict[Batch, list[SampleGrads]] | None" = None
    #: If the batch has been taken apart, the backward passes that brought the gradients. None stands for any other.
    passes: "dict[Pass | None, None] | None" = None
    #: The tensors that `parts` will read in the step, each with its version at the time of the backward pass.
    _watched: list[tuple[Tensor, int]]
    #: The gradient of the terms that are in every record's loss. Unlike `parts`, it is not divided by a mean.
    shared: Tensor | None = None
    #: The gradients of public passes, each with its batch, until the step decides whose they are.
    set_aside: tuple[tuple[Batch, SampleGrads], ...] = ()
    #: Why the gradients must not be used.
    fault: str | None = None
    #: What the report must say if they are used.
    remark: str | None = None
    #: The factor that a GradScaler has asked to apply.
    unscale: Tensor | None = None
    #: A GradScaler's flag for an overflow, after which it lowers its scale.
    overflow: Tensor | None = None

    @classmethod
    def on(cls, parameter: Tensor, zeros: "Zeros | None" = None) -> "PendingGrad":
        """Return the parameter's pending gradient. If it has none, put one in place that is an alias of `zeros`."""
        grad = parameter.grad
        if isinstance(grad, cls):
            return grad
        with disable_torch_function():
            pending: PendingGrad = make_subclass(cls, (zeros or Zeros()).like(parameter))
            pending.parameter = weakref.ref(parameter)
            pending.parts = []
            pending._watched = []
            parameter.grad = pending
        return pending

    def clear(self) -> None:
        """Forget everything that was captured. The other attributes go back to the class's defaults."""
        self.__dict__ = {"parameter": self.parameter, "parts": [], "_watched": []}

    def collect(self, grads: SampleGrads, inputs: list[Tensor], part: Batch | None = None) -> None:
        """Add one use's gradients, which are computed from `inputs` only in the step unless they are dense.

        They are those of the whole batch, or of its `part`.
        """
        parts = self.parts
        if part is not None:
            if self.by_part is None:
                self.by_part = {}
            parts = self.by_part.setdefault(part, [])
        if type(grads) is not DenseGrads:
            for tensor in inputs:
                self._watched.append((tensor, version_of(tensor)))
        elif parts and type(parts[-1]) is DenseGrads:
            earlier = parts.pop()
            grads = DenseGrads(earlier.materialize() + grads.grads)
        parts.append(grads)

    def note_pass(self) -> None:
        """Note that the running pass is about to bring gradients."""
        if self.passes is None:
            self.passes = {} if self.batch is None else {None: None}
        self.passes[running_pass()] = None

    @property
    def has_records(self) -> bool:
        """Whether it has gradients that are known to be some records' own."""
        return bool(self.parts or self.by_part)

    def add_shared(self, grad: Tensor) -> None:
        """Add to the gradient that every record gets."""
        self.shared = grad if self.shared is None else self.shared + grad

    def put_aside(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Keep the gradients of the public pass `batch` apart from `parts`. `inputs` are as for `collect`."""
        if type(grads) is not DenseGrads:
            self._watched += [(tensor, version_of(tensor)) for tensor in inputs]
        self.set_aside += ((batch, grads),)

    def problem(self, name: str) -> str | None:
        """Return why the gradients of the parameter `name` must not be stepped on."""
        for tensor, version in self._watched:
            if version_of(tensor) != version:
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
