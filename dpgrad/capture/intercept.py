"""The two ways in which torch calls reach dpgrad: a mode inside a model, and a tensor class around it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad.capture.class_losses import CLASS_LOSSES, class_loss
from dpgrad.capture.pending import SET_DATA, PendingGrad
from dpgrad.capture.recurrent import CELL_CALLS, cell
from dpgrad.capture.routing import SELF_TAGGING, body_of, route
from dpgrad.capture.slots import slot_of
from dpgrad.capture.sources import history
from dpgrad.errors import DpgradError
from dpgrad.tracing.escapes import note_escape
from dpgrad.tracing.scope import current
from dpgrad.tracing.state import refuse_write_to_state
from dpgrad.tracing.storage import SCRAMBLED, fills_storage, is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_private
from dpgrad.tracing.tracer import Tracer, tensors_in, untraced

#: The key under which an autograd node says that it belongs to a wrapped model.
FROM_MODEL = "dpgrad"

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_nested", "layout")
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")]
    + [Tensor.__len__, Tensor.__hash__, Tensor.untyped_storage, torch._C._set_grad_enabled]
)
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.tolist)
# These look at the class of their argument, or run code that must be intercepted in turn.
_AS_PLAIN = frozenset(
    {*_BACKWARD, *_ESCAPES, torch.autograd.grad, Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__}
    | {Tensor.__reduce_ex__}
)
_ACTIVATIONS = frozenset(
    {torch.relu, torch.tanh, torch.sigmoid, F.relu, F.gelu, F.silu, F.leaky_relu, F.elu, F.hardtanh, F.hardswish}
)
_FROM_NUMBERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
_GET_GRAD = Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracer, self.tracing = Tracer(), False


_thread = _Thread()


class _Tracing:
    """A block in which the tracer is on, once."""

    def __enter__(self) -> None:
        self._outermost = not _thread.tracing
        if self._outermost:
            _thread.tracer.__enter__()
            _thread.tracing = True

    def __exit__(self, *error: Any) -> None:
        if self._outermost:
            _thread.tracing = False
            _thread.tracer.__exit__(*error)


def mixing_error(tag: Mixed) -> DpgradError:
    """Return the refusal of a gradient through a value with `tag`."""
    where = " in the model's output or the loss" if tag is SCRAMBLED else ""
    return DpgradError(
        f"The gradient cannot be split by record: {tag.reason}{where}. Each record must go through the model and the "
        "loss on its own, on the axis that batch_first declares, and meet the others only in the final mean or sum. "
        "Rewrite that step to work within a record."
    )


def _refuse_mixed(losses: list[Tensor]) -> None:
    """Raise if a backward pass from `losses` would bring a wrapped model a gradient that mixes records."""
    for loss in losses:
        tag = tag_of(loss)
        if isinstance(tag, Mixed) and loss.grad_fn is not None:
            for node in history(loss.grad_fn):
                if FROM_MODEL in node.metadata or (hasattr(node, "variable") and slot_of(node.variable)):
                    raise mixing_error(tag)


def _as_plain(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunction(), untraced():
        if func in _BACKWARD:
            current.numbers = ()
            _refuse_mixed(tensors_in((args[0], kwargs.get("gradient"), kwargs.get("grad_tensors"))))
        elif func in _ESCAPES:
            note_escape(args[0])
    traced: list[Tensor] = [tensor for tensor in tensors_in((*args, *kwargs.values())) if type(tensor) is Traced]
    try:
        for tensor in traced:
            tensor.__class__ = Tensor
        result = func(*args, **kwargs)
    finally:
        for tensor in traced:
            tensor.__class__ = Traced
    if func is not torch.autograd.grad:
        return result
    with torch._C.DisableTorchFunction(), untraced():
        mixed = next((tag for tag in map(tag_of, tensors_in(args[0])) if isinstance(tag, Mixed)), None)
        return tuple(_input_grad(grad, given, mixed) for grad, given in zip(result, args[1], strict=True))


def _input_grad(grad: Any, given: Any, mixed: Tag | None = None) -> Any:
    """Return the gradient of `given`, as adversarial training takes it, with the rows of `given`."""
    rows = tag_of(given) if isinstance(given, Tensor) else None
    if grad is None or not isinstance(rows, Rows) or rows.guess or grad.shape != given.shape:
        return grad
    own = grad if fills_storage(grad) and given.is_leaf and grad is given.grad else grad.clone()
    set_tag(own, mixed or rows)
    return follow(own)


def follow(tensor: Tensor) -> Tensor:
    """Have every later torch call on `tensor` intercepted, if it has a tag. Returns the same object."""
    kind = type(tensor)
    if kind is not Traced and is_tagged(tensor):
        tensor.__class__ = Traced if kind is Tensor else _traced_kind(kind)
    return tensor


def watch(tensor: Tensor) -> Tensor:
    """Return what the training loop gets in place of `tensor`, which is tagged."""
    return follow(tensor)


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in CLASS_LOSSES:
        return class_loss(func, args, kwargs)
    if func is F.ctc_loss and not args[0].numel():  # torch refuses an empty draw.
        return args[0].sum((0, 2)) if kwargs.get("reduction") == "none" else args[0].sum()
    tensors = tensors_in((*args, *kwargs.values()))
    learning = torch.is_grad_enabled() and any(t.requires_grad and not is_private(tag_of(t)) for t in reversed(tensors))
    if func in CELL_CALLS or ((learning or func is F.embedding_bag) and body_of(func)):
        with torch._C._EnableTorchFunction(), _Mode():
            return cell(func, *args, **kwargs) if func in CELL_CALLS else body_of(func)(*args, **kwargs)
    if learning or func in SELF_TAGGING:
        return route(func, args, kwargs)
    if func == SET_DATA and is_private(tag_of(args[1])):
        refuse_write_to_state(args[0])
    if func in _FROM_NUMBERS:
        for tensor in tensors_in([value for value in args if isinstance(value, (list, tuple))]):
            note_escape(tensor)
    return func(*args, **kwargs)


def _activation(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Compute one of `_ACTIVATIONS` without the tracer, which would take longer to find that rows stay as they are."""
    options = (*args[1:], *kwargs.values())
    plain = all(value is False or type(value) in (float, str) for value in options)  # Not in place, and no tensor.
    if not plain or not args or type(args[0]) is not Traced or current.numbers:
        return None
    rows = tag_of(args[0])
    if not isinstance(rows, Rows) or rows.guess:
        return None
    with untraced():
        out = func(*args, **kwargs)
    rows.batch.used = True
    set_tag(out, rows)
    return follow(out)


@torch.compiler.disable
def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _AS_PLAIN:
        return _as_plain(func, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        if func in _METADATA:
            return func(*args, **kwargs)
        if func == _GET_GRAD:
            return _input_grad(func(*args), args[0])
        if func in _ACTIVATIONS and (out := _activation(func, args, kwargs)) is not None:
            return out
        # A custom Function's backward may meet traced tensors; gradients are no concern of the tracer.
        in_backward = not torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1
        with nullcontext() if in_backward else _Tracing():
            result = _call(func, args, kwargs)
        for out in tensors_in(args[0] if result is None and args else result):
            follow(out)
        return result


class Traced(Tensor):
    """A tensor that depends on records. The class only makes torch report the calls that it takes part in."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


class _TracedSubclass(Tensor):
    """Mixed into another library's tensor class, such as MONAI's, whose own behaviour stays."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        base: Any = cls.__bases__[1]
        own = [(t, type(t)) for t in tensors_in((*args, *(kwargs or {}).values())) if isinstance(t, _TracedSubclass)]
        try:
            for tensor, kind in own:
                tensor.__class__ = kind.__bases__[1]
            with _Mode():
                result = base.__torch_function__(func, (base,), args, kwargs)
        finally:
            for tensor, kind in own:
                tensor.__class__ = kind
        with torch._C.DisableTorchFunction():
            for out in tensors_in(result):
                follow(out)
        return result


@cache
def _traced_kind(kind: Any) -> Any:
    """Return the class that reports calls on tensors of class `kind`, or `kind` if there can be none."""
    overrides = isinstance(kind.__torch_function__, MethodType) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    if not overrides or issubclass(kind, (_TracedSubclass, nn.Parameter, PendingGrad)):
        return kind
    return type(kind)(kind.__name__, (_TracedSubclass, kind), {})


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


@contextmanager
def intercepting() -> Iterator[None]:
    """Capture and trace every torch call in the block."""
    with _Tracing(), _Mode():
        yield
