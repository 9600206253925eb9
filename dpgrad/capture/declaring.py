"""`keeps_records_apart`: its arguments, and how a declared class comes to report the calls of its `forward`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.autograd import Function

from dpgrad._base.containers import find_tensors
from dpgrad._base.torch_private import disable_torch_function, operator_name_of
from dpgrad.capture.lone.uncaptured import lone_batch_of
from dpgrad.capture.rules.declared import Kernel, call_declared, trains_parameters
from dpgrad.errors import InvalidArgumentError
from dpgrad.tracing.declarations import Declaration, declared_operators
from dpgrad.tracing.storage import is_tagged
from dpgrad.tracing.unwinding import unwinding

Declarable = TypeVar("Declarable")
InputAxes = int | Mapping[str, int]
OutputAxes = int | Sequence[int | None] | None

_OPERATOR_NAME = re.compile(r"\w+::\w+")
_declared_classes: WeakKeyDictionary[type, Declaration] = WeakKeyDictionary()


@overload
def keeps_records_apart(
    *, input_axes: InputAxes = 0, output_axes: OutputAxes = None
) -> Callable[[Declarable], Declarable]: ...
@overload
def keeps_records_apart(
    kernel: Declarable, /, *, input_axes: InputAxes = 0, output_axes: OutputAxes = None
) -> Declarable: ...
def keeps_records_apart(kernel: Any = None, /, *, input_axes: InputAxes = 0, output_axes: OutputAxes = None) -> Any:
    """Declare that code which dpgrad cannot see into, such as a fused kernel, treats each row on its own.

    A row is one index along the axis that holds the records. You promise that each row of a result is computed from
    the same row of the arguments alone, in the same way for all rows; that gradients go back the same way; and that
    the code stores nothing of the records anywhere else. Training takes this on trust, and ε holds only if it is true,
    so test it with `dpgrad.verify`.

    Args:
        kernel: A custom operator or its "namespace::name", a subclass of `torch.autograd.Function`, or a subclass of
            `nn.Module`. A class is declared without its subclasses, and a layer only while it has no trainable
            parameter. This replaces any earlier declaration. Leave it out to get a decorator.
        input_axes: The axis on which each argument that comes from the records has its rows. Or a dict from the names
            of the arguments that have rows to their axes. All records share the other arguments.
        output_axes: The axis on which the first result has its rows. Or a sequence with an axis or None for each
            tensor that is returned, and then for each that an operator writes to. No gradient may depend on a result
            that is left out. The default is the first of `input_axes`.

    Returns:
        `kernel` itself, or a decorator that declares a kernel and returns it.

    Raises:
        InvalidArgumentError: If `kernel` is none of those things, if an axis is not an integer of at least 0, or if
            a class's `forward` lacks an argument that `input_axes` names.
    """
    input_axes = _checked_input_axes(input_axes)
    results = _checked_output_axes(output_axes, input_axes)
    if kernel is None:
        return partial(keeps_records_apart, input_axes=input_axes, output_axes=results)

    if isinstance(kernel, type) and issubclass(kernel, (Function, nn.Module)):
        _declare_class(kernel, Declaration(kernel.__name__, input_axes, results))
        return kernel
    name = kernel if isinstance(kernel, str) else operator_name_of(kernel)
    if name is None or not _OPERATOR_NAME.fullmatch(name):
        raise InvalidArgumentError(
            'keeps_records_apart takes a custom operator or its "namespace::name", or a subclass of '
            f"torch.autograd.Function or of nn.Module, not {kernel!r}."
        )
    if name.startswith("aten::"):
        raise InvalidArgumentError(f"{name} is one of torch's own operators. Declare a layer that calls it instead.")
    declared_operators[name] = Declaration(name, input_axes, results)
    return kernel


def _is_axis(value: Any) -> bool:
    return type(value) is int and value >= 0


def _checked_input_axes(input_axes: Any) -> InputAxes:
    if _is_axis(input_axes):
        return input_axes
    is_dict = isinstance(input_axes, Mapping) and len(input_axes) > 0
    if is_dict and all(isinstance(name, str) and _is_axis(axis) for name, axis in input_axes.items()):
        return dict(input_axes)
    raise InvalidArgumentError(
        f"input_axes must be an integer of at least 0, or a dict from names of arguments to such, not {input_axes!r}."
    )


def _checked_output_axes(output_axes: Any, input_axes: InputAxes) -> tuple[int | None, ...]:
    if output_axes is None:
        first_axis = input_axes if isinstance(input_axes, int) else next(iter(input_axes.values()))
        return (first_axis,)
    if _is_axis(output_axes):
        return (output_axes,)
    if isinstance(output_axes, Sequence) and all(axis is None or _is_axis(axis) for axis in output_axes):
        return tuple(output_axes)
    raise InvalidArgumentError(
        f"output_axes must be an integer of at least 0, or a sequence of such and None, not {output_axes!r}."
    )


# --- Declared classes ---
# It is `forward` that is replaced. A library may have stored `apply` already, and a layer's hooks are not declared.


def _declare_class(kind: Any, declaration: Declaration) -> None:
    """Have the calls of `kind.forward` follow `declaration` whenever they are given records."""
    parameters = inspect.signature(kind.forward).parameters
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not isinstance(declaration.input_axes, int) and not takes_any_name:
        for name in declaration.input_axes:
            if name not in parameters:
                raise InvalidArgumentError(f"input_axes names {name!r}, which {kind.__name__}.forward does not take.")
    if kind not in _declared_classes:
        kind.forward = _layer_forward(kind) if issubclass(kind, nn.Module) else _FunctionForward(kind)
    _declared_classes[kind] = declaration


def is_declared_class(kind: type) -> bool:
    """Return whether exactly this class has a declaration."""
    return kind in _declared_classes


def _has_records(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is given a tagged tensor. It never is in ordinary training, or in a compiled graph.

    A lone record does not count, since it needs no declaration.
    """
    if torch.compiler.is_compiling():
        return False
    with disable_torch_function():
        return any(map(is_tagged, find_tensors((args, kwargs)))) and not _is_on_lone_record(args, kwargs)


def _is_on_lone_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    batch = lone_batch_of(args, kwargs)
    return batch is not None and batch.piece is not None  # An empty draw's stand-ins have none, and have rows.


def _layer_forward(kind: Any) -> Callable[..., Any]:
    """Return the `forward` for a declared subclass of `nn.Module`."""
    original = kind.forward

    @wraps(original)
    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(layer) is not kind or not _has_records(args, kwargs) or trains_parameters(layer):
            return original(layer, *args, **kwargs)
        own_forward = partial(original, layer)
        kernel = Kernel(_declared_classes[kind], run=own_forward, rerun=own_forward)
        return unwinding(call_declared, kernel, args, kwargs)

    return forward


class _FunctionForward:
    """The `forward` of a declared `autograd.Function`. Its subclasses get the original one.

    A static method could not tell them apart, and a subclass may have another `backward`.
    """

    def __init__(self, kind: Any) -> None:
        original = kind.forward
        # With a `setup_context`, `forward` takes no context.
        context_count = 1 if kind.setup_context is Function.setup_context else 0

        @wraps(original)
        def forward(*all_args: Any, **kwargs: Any) -> Any:
            context, args = all_args[:context_count], all_args[context_count:]
            if not _has_records(args, kwargs):
                return original(*all_args, **kwargs)
            kernel = Kernel(_declared_classes[kind], run=partial(original, *context), rerun=kind.apply)
            return unwinding(call_declared, kernel, args, kwargs)

        self._kind = kind
        self._original = original
        self._forward = forward

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        return self._forward if owner is self._kind else self._original
