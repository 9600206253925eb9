"""How torch calls reach dpgrad: through a mode inside a model, and through tensor classes around it."""

import threading
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    base_of,
    can_assign_data,
    count_function_modes,
    disable_subclass_torch_function,
    disable_torch_function,
    in_backward,
    is_torch_function_disabled,
    make_subclass,
    no_torch_function,
    register_data_assignment_kernel,
    set_grad_enabled,
    skip_data_assignment_kernel,
    swap_tensor_contents,
)
from dpgrad.capture.backward import BACKWARD_CALLS, follow_leaves, run_backward, tagged_grad
from dpgrad.capture.constructors import is_making_a_parameter, wanted_class
from dpgrad.capture.exits import ELEMENT_CALLS, PLAIN_CALLS, call_on_elements, call_on_plain_alias, copy_of
from dpgrad.capture.handling import ACTIVATIONS, activation, make_call
from dpgrad.capture.passes import running_pass
from dpgrad.capture.pending import PendingGrad
from dpgrad.tracing.doubts import doubt_about_numbers
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.origins import Origin, origin_of, random_state
from dpgrad.tracing.scope import current, drawn_batch
from dpgrad.tracing.storage import add_doubt, is_tagged, tag_of
from dpgrad.tracing.tags import Rows, is_private
from dpgrad.tracing.tracer import Tracer, untraced
from dpgrad.tracing.unwinding import leave_function_modes, undoing, unwinding

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_nested", "layout")
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")]
    + [torch.numel, Tensor.__len__, Tensor.__hash__, set_grad_enabled]
)
_COUNTS = (Tensor.numel, torch.numel)
_SIZES = frozenset({Tensor.__len__, Tensor.size, Tensor.shape.__get__, *_COUNTS})  # type: ignore[attr-defined]
_GET_GRAD = Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]
_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


def _in_loop() -> bool:
    """Return whether this is the user's code around a model, where no mode is on."""
    return current.scope is None and not in_backward()


def _must_report(tensor: Tensor) -> bool:
    return is_tagged(tensor) or origin_of(tensor) in (Origin.BLANK, Origin.EMPTY_SELECTION)


class _LoopTracer(Tracer):
    """The tracer, making what it returns to the training loop report back to it."""

    def hand_out(self, result: Any, written: list[Tensor]) -> Any:
        if not _in_loop():
            return result
        for tensor in written:
            follow(tensor)
            base = base_of(tensor)
            if base is not None:
                follow(base)
        if written or not isinstance(result, (Tensor, list, tuple)):
            return result
        return _watched(result) if isinstance(result, Tensor) else type(result)(map(_watched, result))


def _watched(value: Any) -> Any:
    """Return a new result of an operator as a `Watched` tensor, before autograd has seen it."""
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return make_subclass(Watched, value) if is_plain and _must_report(value) else value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracer, self.tracing = _LoopTracer(), False


_thread = _Thread()


def _stop_tracing() -> None:
    _thread.tracing = False


def _traced(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, with the tracer on, once."""
    if _thread.tracing:
        return function(*args)
    with undoing(_stop_tracing), _thread.tracer:
        _thread.tracing = True
        return function(*args)


def intercepted(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, capturing and tracing every torch call in it."""
    with _Mode():
        return _traced(function, *args)


def follow(tensor: Tensor) -> Tensor:
    """Have every later torch call on `tensor` intercepted, if it has a tag. Returns the same object."""
    kind = type(tensor)
    if not issubclass(kind, Traced) and is_tagged(tensor):
        tensor.__class__ = Traced if kind is Tensor else _traced_kind(kind)
    return tensor


#: For each view that `watch` has made, the tensor that it stands for.
_originals = WeakIdKeyDictionary()


def watch(tensor: Tensor) -> Tensor:
    """Return what the training loop gets in place of `tensor`: if that has a tag, a `Watched` alias of it."""
    with disable_torch_function(), untraced():
        tag = tag_of(follow(tensor))
        if isinstance(tag, Rows) and tag.batch.whole.random_state is None:
            tag.batch.whole.random_state = random_state()
        is_plain = type(tensor) in (Tensor, Traced) and tensor.layout is torch.strided and not tensor.is_nested
        if not is_plain or not _must_report(tensor):
            return tensor
        if tensor.is_leaf:
            alias = make_subclass(Watched, tensor, tensor.requires_grad)
        else:
            with torch.enable_grad():
                # A true view, so that a write to either one reaches the history of both.
                alias = Tensor.as_subclass(tensor, Watched)
            _originals[alias] = tensor
        alias.__dict__ = tensor.__dict__
        return alias


def _call_from_loop(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call for the training loop, and hand it results that it cannot lose the tags of."""
    result = _traced(make_call, func, args, kwargs, _Mode)
    with disable_torch_function():
        given = tensors_in((*args, *kwargs.values()))
        follow_leaves(given)
        if doubt := doubt_about_numbers(func, args, kwargs):
            for out in given[:1] if result is None else tensors_in(result):
                add_doubt(out, doubt)
        for tensor in given[:1] if result is None else ():
            follow(tensor)

        def handed_out(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return follow(value) if any(value is tensor for tensor in given) else watch(value)

        if type(result) in (list, tuple):
            return type(result)(map(handed_out, result))
        for out in tensors_in(result):
            follow(out)
        return handed_out(result)


def _as_kind(kind_of: Callable[[Any], type], tensors: list[Tensor], call: Callable[[], Any]) -> Any:
    """Return what `call` returns while each of `tensors` has the class that `kind_of` gives for its own."""
    kinds = [type(tensor) for tensor in tensors]

    def change_back() -> None:
        for tensor, kind in zip(tensors, kinds, strict=True):
            tensor.__class__ = kind

    with undoing(change_back):
        for tensor, kind in zip(tensors, kinds, strict=True):
            tensor.__class__ = kind_of(kind)
        return call()


def _backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one of `BACKWARD_CALLS` with interception left on, since a checkpoint runs the model again inside it."""
    if func is torch.autograd.grad:
        # The model may have kept the original, and a loss on that does not pass through the view.
        args = (
            args[0],
            tuple(_originals.get(given, given) if isinstance(given, Watched) else given for given in args[1]),
        )
    traced: list[Tensor] = [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, Traced)]

    def call() -> Any:
        return _as_kind(lambda kind: _Unreported if kind is Watched else Tensor, traced, lambda: func(*args, **kwargs))

    result = run_backward(func, args, kwargs, call)
    return result and tuple(None if grad is None else _handed_out(grad) for grad in result)


def _handed_out(tensor: Tensor) -> Tensor:
    return watch(tensor) if _in_loop() else follow(tensor)


def _handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in BACKWARD_CALLS:
        return _backward(func, args, kwargs)
    if func is torch.detach_ and type(args[0]) is Watched:
        return args[0].detach_()
    if func in ELEMENT_CALLS:
        return call_on_elements(func, args)
    if func in PLAIN_CALLS:
        return call_on_plain_alias(func, args, kwargs)
    with disable_subclass_torch_function():
        if func == _GET_GRAD:
            grad = tagged_grad(args[0])
            return None if grad is None else _handed_out(grad)
        if func is Tensor.__deepcopy__:
            return _handed_out(_traced(copy_of, *args))
        if func in ACTIVATIONS and args and type(args[0]) is Traced:
            out = activation(func, args, kwargs)
            if out is not None:
                return follow(out)
        if func is Tensor.detach and isinstance(args[0], Traced) and is_making_a_parameter():
            with untraced():
                return make_subclass(type(args[0]), args[0])
        if _in_loop():
            return _call_from_loop(func, args, kwargs)
        # A custom Function's backward may meet traced tensors; gradients are no concern of the tracer.
        is_gradient = not torch.is_grad_enabled() and in_backward()
        result = make_call(func, args, kwargs, _Mode) if is_gradient else _traced(make_call, func, args, kwargs, _Mode)
        for out in tensors_in(args[0] if result is None and args else result):
            follow(out)
        return result


def _note_size(tensor: Tensor, count: int | None) -> None:
    """Note that the user's code has asked for the sizes of `tensor`, or for its `count` of elements."""
    batch = drawn_batch(tag_of(tensor)) if current.scope is None else current.drawn
    if batch is None:
        return
    batch.size_read = True
    if count is not None and isinstance(rows := tag_of(tensor), Rows) and rows.batch is batch:
        batch.counts_read.add(count)


@torch.compiler.disable
def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _METADATA:
        with disable_subclass_torch_function():
            result = func(*args, **kwargs)
            if func in _SIZES:
                _note_size(args[0], result if func in _COUNTS else None)
            return result
    return _handle(func, args, kwargs) if _thread.tracing else unwinding(_handle, func, args, kwargs)


class _Mode(TorchFunctionMode):
    def __enter__(self) -> Any:
        self._depth = count_function_modes()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        # torch takes a mode off the stack while it calls it, and an interrupt can keep it from putting it back.
        leave_function_modes(self._depth)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


class Traced(Tensor):
    """A tensor that depends on records. The class only makes torch report the calls that it takes part in."""

    #: Its operators are torch's own, so code that is not to be traced may treat it as a plain tensor.
    only_reports = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def as_subclass(self, cls: Any) -> Any:
        """Return an alias of class `cls`, or of a subclass of it that reports its calls."""
        if cls is Tensor or issubclass(cls, Traced):
            return torch.ops.aten.alias(self)
        with disable_torch_function(), untraced():
            alias = Tensor.as_subclass(self, cls)
            if not isinstance(follow(alias), _TracedSubclass) and is_private(tag := tag_of(self)):
                note_out_of_sight(tag, f"makes the records a {cls.__name__}, which dpgrad cannot follow")
        return alias


def _untraced_operator(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not all(issubclass(kind, (Watched, _Unreported)) for kind in types):
        return NotImplemented  # The other class goes first, and calls the operator again on plainer tensors.
    with disable_torch_function(), untraced():
        return func(*args, **kwargs)


@torch.compiler.disable
def _intercept_operator(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace an operator that no torch function has announced."""
    with disable_torch_function():
        if func in _ALIASES and (kind := wanted_class()) is not None:
            with untraced():
                return Tensor.as_subclass(func(*args), _traced_kind(kind))
        follow_leaves(tensors_in(args))
        return _traced(lambda: func(*args, **kwargs))


class Watched(Traced):
    """A traced tensor in the training loop. It also reports operators that are called without a torch function.

    TorchScript, `vmap`, `Variable(x)` and `torch.Tensor(x)` all call such operators. Their results are watched in turn.
    """

    # torch refuses these for such a class, and code that has torch functions off, as a custom operator has, calls them.
    def numpy(self, *, force: bool = False) -> Any:
        return call_on_plain_alias(Tensor.numpy, (self,), {"force": force})

    def tolist(self) -> Any:
        return call_on_plain_alias(Tensor.tolist, (self,), {})

    def register_hook(self, hook: Any) -> Any:
        """Put `hook` on the tensor that this one stands for, since a view loses its hooks when it is written to."""
        with disable_torch_function():
            return Tensor.register_hook(_originals.get(self, self), hook)

    def detach_(self) -> Any:
        """Detach in place, which torch refuses for a view, and so for a model's result."""
        with disable_torch_function(), untraced():
            if base_of(self) is None:
                return Tensor.detach_(self)
            _originals.pop(self, None)
            swap_tensor_contents(self, make_subclass(Watched, self))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if in_backward() and running_pass() is None and not _thread.tracing:
            note_out_of_sight(None, "takes gradients in a way that dpgrad cannot follow, as torch.func does")
        # dpgrad's own code turns torch functions off where it does not want to be traced.
        if _thread.tracing or in_backward() or is_torch_function_disabled():
            return _untraced_operator(func, types, args, kwargs or {})
        return unwinding(_intercept_operator, func, args, kwargs or {})


class _Unreported(Tensor):
    """What a `Watched` tensor is while torch must not report it. Such a tensor cannot become a plain one."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _untraced_operator(func, types, args, kwargs or {})


class _TracedSubclass(Tensor):
    """Mixed into another library's tensor class, such as MONAI's, whose own behaviour stays."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        base: Any = cls.__bases__[1]
        own = [t for t in tensors_in((*args, *(kwargs or {}).values())) if isinstance(t, _TracedSubclass)]

        def call() -> Any:
            with _Mode():
                return base.__torch_function__(func, (base,), args, kwargs)

        result = unwinding(_as_kind, lambda kind: kind.__bases__[1], own, call)
        with disable_torch_function():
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


def _before_setting_data(target: Tensor, source: Tensor) -> bool:
    """Answer torch's one question in `target.data = source`, and have `target` report its calls from then on."""
    with disable_torch_function(), skip_data_assignment_kernel():
        if type(source) is Watched and type(target) is Tensor and is_tagged(source):
            target.__class__ = Traced
        return can_assign_data(target, source)


# That assignment calls no torch function and no operator that `Watched` hears of.
_library = register_data_assignment_kernel(_before_setting_data)
