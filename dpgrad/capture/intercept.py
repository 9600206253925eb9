"""How torch calls reach dpgrad: through a mode inside a model, and through tensor classes around it.

A torch function arrives at `intercept_function`, from `InterceptMode` or from a `Traced` tensor. An operator that is
called without a torch function arrives at `intercept_operator`, from a `Watched` tensor. This code runs for every
call, so each function call that is added to it slows training down.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    base_of,
    count_function_modes,
    disable_subclass_torch_function,
    disable_torch_function,
    in_backward,
    make_subclass,
    saved_tensor_hooks,
    set_grad_enabled,
)
from dpgrad.capture.backward import BACKWARD_CALLS, follow_leaves, run_backward, tagged_grad
from dpgrad.capture.constructors import is_making_a_parameter, wanted_class
from dpgrad.capture.exits import ELEMENT_CALLS, PLAIN_CALLS, call_on_elements, call_on_plain_alias, copy_of
from dpgrad.capture.handling import make_call
from dpgrad.capture.outside_meetings import find_meeting
from dpgrad.capture.recomputation import follow_checkpoint
from dpgrad.capture.shortcuts.table import SHORTCUTS, can_take_shortcuts, loss_in_loop
from dpgrad.capture.traced_tensors import (
    Traced,
    Unreported,
    Watched,
    call_as_classes,
    follow,
    originals,
    traced_class_for,
    watch,
    watch_new_result,
)
from dpgrad.tracing.doubts import doubt_about_numbers
from dpgrad.tracing.readings import note_sizes
from dpgrad.tracing.scope import current, drawn_batch
from dpgrad.tracing.storage import add_doubt, tag_of
from dpgrad.tracing.tags import Rows
from dpgrad.tracing.tracer import Tracer, untraced
from dpgrad.tracing.unwinding import leave_function_modes, undoing, unwinding

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_nested", "layout")
# These read no values, so they need no tracing.
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")]
    + [torch.numel, Tensor.__len__, Tensor.__hash__, set_grad_enabled]
)
# Those of them that tell the caller a count of elements, or any size.
_COUNTS = (Tensor.numel, torch.numel)
_SIZES = frozenset({Tensor.__len__, Tensor.size, Tensor.shape.__get__, *_COUNTS})  # type: ignore[attr-defined]
_GET_GRAD = Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]
_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


def _in_loop() -> bool:
    """Return whether this is the user's code around a model, where no mode is on."""
    return current.scope is None and not in_backward()


class _LoopTracer(Tracer):
    """A tracer whose results, in the training loop, get a class that reports later calls on them."""

    def hand_out(self, result: Any, written: list[Tensor]) -> Any:
        """Return an operator's `result` as its caller gets it. `written` has the arguments that it changed in place."""
        if not _in_loop():
            return result
        for tensor in written:
            follow(tensor)
            base = base_of(tensor)
            if base is not None:
                follow(base)
        if written or not isinstance(result, (Tensor, list, tuple)):
            return result
        if isinstance(result, Tensor):
            return watch_new_result(result)
        return type(result)(map(watch_new_result, result))


class _Thread(threading.local):
    """This thread's tracer."""

    def __init__(self) -> None:
        self.tracer = _LoopTracer()
        #: Whether the tracer is on.
        self.tracing = False


thread = _Thread()


def _stop_tracing() -> None:
    thread.tracing = False


def _traced(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, with the tracer on. If it is on already, it is not entered a second time."""
    if thread.tracing:
        return function(*args)
    with undoing(_stop_tracing), thread.tracer:
        thread.tracing = True
        return function(*args)


def intercepted(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, capturing and tracing every torch call in it."""
    with _ModelMode():
        return _traced(function, *args)


def _call_from_loop(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call for the training loop, and return results that report later calls, so that their tags go on."""
    with disable_torch_function():
        given = tensors_in((*args, *kwargs.values()))
        meeting = find_meeting(given)
    result = loss_in_loop(func, args, kwargs)
    if result is None:
        result = _traced(make_call, func, args, kwargs, InterceptMode)
    with disable_torch_function():
        follow_leaves(given)
        # A call without a result, such as `x[i] = y`, writes to its first argument.
        outputs = given[:1] if result is None else tensors_in(result)
        if meeting is not None:
            meeting.watch(outputs)
        doubt = doubt_about_numbers(func, args, kwargs)
        if doubt:
            for out in outputs:
                add_doubt(out, doubt)

        def for_the_loop(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            # An in-place call must return the very object that it was given, and not an alias of it.
            is_an_argument = any(value is tensor for tensor in given)
            return follow(value) if is_an_argument else watch(value)

        if type(result) in (list, tuple):
            return type(result)(map(for_the_loop, result))
        for out in outputs:
            follow(out)
        return for_the_loop(result)


def _backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one of `BACKWARD_CALLS` with interception left on, since a checkpoint runs the model again inside it."""
    if func is torch.autograd.grad:
        args = (args[0], tuple(_original_of(tensor) for tensor in args[1]))
    given = tensors_in((*args, *kwargs.values()))
    traced: list[Tensor] = [tensor for tensor in given if isinstance(tensor, Traced)]

    def call() -> Any:
        # With their own classes, the arguments would report this very call again.
        return call_as_classes(_silent_class_for, traced, lambda: func(*args, **kwargs))

    grads = run_backward(func, args, kwargs, call)
    if not grads:  # Only `autograd.grad` returns any.
        return grads
    return tuple(None if grad is None else _handed_out(grad) for grad in grads)


def _original_of(tensor: Any) -> Any:
    """Return the tensor that a `Watched` view stands for, or else `tensor` itself.

    The model may have kept the original, and the gradient of a loss on that does not pass through the view.
    """
    return originals.get(tensor, tensor) if isinstance(tensor, Watched) else tensor


def _silent_class_for(kind: type) -> type:
    """Return the class that a traced tensor of class `kind` can take so as to report no torch functions."""
    return Unreported if kind is Watched else Tensor


def _handed_out(tensor: Tensor) -> Tensor:
    """Return `tensor`, or an alias of it, with the class that reports its calls where the caller is."""
    return watch(tensor) if _in_loop() else follow(tensor)


def _handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that may read a tensor's values, in the way that fits it."""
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
        if func is Tensor.detach and isinstance(args[0], Traced) and is_making_a_parameter():
            with untraced():
                return make_subclass(type(args[0]), args[0])
        if _in_loop():
            return _call_from_loop(func, args, kwargs)
        # A custom Function's backward may meet traced tensors; gradients are no concern of the tracer.
        computes_gradients = not torch.is_grad_enabled() and in_backward()
        if computes_gradients:
            result = make_call(func, args, kwargs, InterceptMode)
        else:
            result = _traced(make_call, func, args, kwargs, _ModelMode)
        # A call without a result, such as `x[i] = y`, writes to its first argument.
        outputs = args[0] if result is None and args else result
        for out in tensors_in(outputs):
            follow(out)
        return result


def _note_size(tensor: Tensor, sizes: Any, is_count: bool) -> None:
    """Note that the user's code has asked for `sizes` of `tensor`, which may be its count of elements."""
    tag = tag_of(tensor) if current.scope is None else None
    batch = drawn_batch(tag) if current.scope is None else current.drawn
    # A size that is read while gradients are computed, as in a compiled backward pass, is too late to scale the loss.
    if batch is None or (not torch.is_grad_enabled() and in_backward()):
        return
    batch.size_read = True
    if isinstance(tag, Rows) and tag.owners is not None and len(tag.owners) % max(batch.size, 1):
        batch.selection_sizes |= {len(tag.owners)}
    if batch.parts:
        note_sizes(tensor, sizes)
    if not is_count:
        return
    rows = tag_of(tensor)
    if isinstance(rows, Rows) and rows.batch is batch:
        batch.counts_read.add(sizes)


def _read_metadata(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one of the `_METADATA` calls."""
    with disable_subclass_torch_function():
        result = func(*args, **kwargs)
        if func in _SIZES:
            _note_size(args[0], result, is_count=func in _COUNTS)
        return result


@torch.compiler.disable
def intercept_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call of a torch function that a mode or a tensor class has reported."""
    # This comes before the shortcut for metadata. If a checkpoint holds nothing but other checkpoints, the only calls
    # under its own hooks are their reads of `device`.
    hooks = saved_tensor_hooks()
    if hooks is not None and current.scope is not None:
        follow_checkpoint(current.scope, hooks[0], intercepted)
    if func in _METADATA:
        return _read_metadata(func, args, kwargs)
    if thread.tracing:  # An outer call has come in through `unwinding` already.
        return _handle(func, args, kwargs)
    return unwinding(_handle, func, args, kwargs)


class InterceptMode(TorchFunctionMode):
    """Reports every torch function that is called inside it, whatever the classes of its arguments."""

    def __enter__(self) -> Any:
        self._depth = count_function_modes()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        # torch takes a mode off the stack while it calls it, and an interrupt can keep it from putting it back.
        leave_function_modes(self._depth)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return intercept_function(func, args, kwargs or {})


class _ModelMode(InterceptMode):
    """The mode for wherever the tracer is on throughout, as in a model. It tries the shortcuts first."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        hooks = saved_tensor_hooks()
        if hooks is None or _only_checkpoints(hooks[0]):
            shortcut = SHORTCUTS.get(func)
            if shortcut is None:
                if func in _METADATA:
                    return _read_metadata(func, args, kwargs)
            elif args and (scope := current.scope) is not None and can_take_shortcuts(dispatch_modes=1):
                batch = scope.batch
                # Only the tracer passes on a doubt about the call, sees values come back, tags the tensors that a call
                # saves for the backward pass and does not return, or follows lone records.
                needs_tracer = scope.doubt or scope.left_in_bulk or scope.may_read_gradients or scope.is_lone
                if not needs_tracer and batch is not None:
                    with disable_subclass_torch_function(), untraced():
                        result = shortcut(batch, func, args, kwargs)
                    if result is not None:
                        return result
        return intercept_function(func, args, kwargs)


def _only_checkpoints(pack_hook: Any) -> bool:
    """Return whether a hook on saved tensors is a checkpoint's, and follow it. The tracer must see any other's work."""
    if getattr(pack_hook, "__module__", None) != checkpoint.__name__ or current.scope is None:
        return False
    follow_checkpoint(current.scope, pack_hook, intercepted)
    return True


@torch.compiler.disable
def intercept_operator(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace an operator that was called on a `Watched` tensor without going through a torch function."""
    with disable_torch_function():
        if func in _ALIASES:
            constructed_class = wanted_class()
            if constructed_class is not None:
                with untraced():
                    return Tensor.as_subclass(func(*args), traced_class_for(constructed_class))
        follow_leaves(tensors_in(args))
        return _traced(lambda: func(*args, **kwargs))
