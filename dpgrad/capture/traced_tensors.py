"""The tensor classes that make torch report the calls on tagged tensors, and how a tensor gets such a class.

`Traced` reports torch functions. `follow` gives it to an existing tensor. `Watched` also reports operators, which the
training loop needs because no mode is on there. An existing tensor cannot become `Watched`, so `watch` makes an alias.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    base_of,
    can_assign_data,
    disable_torch_function,
    in_backward,
    is_torch_function_disabled,
    make_subclass,
    no_torch_function,
    register_data_assignment_kernel,
    skip_data_assignment_kernel,
    swap_tensor_contents,
)
from dpgrad.capture.exits import call_on_plain_alias
from dpgrad.capture.passes import running_pass
from dpgrad.capture.pending import PendingGrad
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.origins import Origin, origin_of, random_state
from dpgrad.tracing.storage import is_tagged, tag_of
from dpgrad.tracing.tags import Rows, is_private
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing, unwinding


def _must_report(tensor: Tensor) -> bool:
    """Return whether dpgrad has to see the calls on `tensor`: it has a tag, or an origin that must be passed on."""
    return is_tagged(tensor) or origin_of(tensor) in (Origin.BLANK, Origin.EMPTY_SELECTION)


def watch_new_result(value: Any) -> Any:
    """Return a new result of an operator as a `Watched` tensor, before autograd has seen it."""
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return make_subclass(Watched, value) if is_plain and _must_report(value) else value


def follow(tensor: Tensor) -> Tensor:
    """Have every later torch call on `tensor` intercepted, if it has a tag. Return the same object."""
    kind = type(tensor)
    if not issubclass(kind, Traced) and is_tagged(tensor):
        tensor.__class__ = Traced if kind is Tensor else traced_class_for(kind)
    return tensor


#: For each view that `watch` has made, the tensor that it stands for.
originals = WeakIdKeyDictionary()


def watch(tensor: Tensor) -> Tensor:
    """Return what the training loop gets in place of `tensor`: if that has a tag, a `Watched` alias of it."""
    with disable_torch_function(), untraced():
        tag = tag_of(follow(tensor))
        if isinstance(tag, Rows) and tag.batch.whole.random_state is None:
            # A later state that differs from this one shows that the loop has drawn random numbers.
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
            originals[alias] = tensor
        alias.__dict__ = tensor.__dict__
        return alias


def call_as_classes(class_for: Callable[[Any], type], tensors: list[Tensor], call: Callable[[], Any]) -> Any:
    """Return `call()`. While it runs, each of `tensors` has the class `class_for(type(tensor))`."""
    own_classes = [type(tensor) for tensor in tensors]

    def change_back() -> None:
        for tensor, own_class in zip(tensors, own_classes, strict=True):
            tensor.__class__ = own_class

    with undoing(change_back):
        for tensor, own_class in zip(tensors, own_classes, strict=True):
            tensor.__class__ = class_for(own_class)
        return call()


class Traced(Tensor):
    """A tensor that depends on records. The class only makes torch report the calls that it takes part in."""

    #: Its operators are torch's own, so code that is not to be traced may treat it as a plain tensor.
    only_reports = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return intercept.intercept_function(func, args, kwargs or {})

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def as_subclass(self, cls: Any) -> Any:
        """Return an alias of class `cls`, or of a subclass of it that reports its calls."""
        if cls is Tensor or issubclass(cls, Traced):
            return torch.ops.aten.alias(self)
        with disable_torch_function(), untraced():
            alias = Tensor.as_subclass(self, cls)
            follow(alias)
            if isinstance(alias, _TracedSubclass):
                return alias
            tag = tag_of(self)
            if is_private(tag):
                note_out_of_sight(tag, f"makes the records a {cls.__name__}, which dpgrad cannot follow")
        return alias


def _untraced_operator(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operator on `Watched` or `Unreported` tensors as if they were plain ones."""
    if not all(issubclass(kind, (Watched, Unreported)) for kind in types):
        return NotImplemented  # The other class goes first, and calls the operator again on plainer tensors.
    with disable_torch_function(), untraced():
        return func(*args, **kwargs)


class Watched(Traced):
    """A traced tensor in the training loop. It also reports operators that are called without a torch function.

    TorchScript, `vmap`, `Variable(x)` and `torch.Tensor(x)` all call such operators. Their results are watched in turn.
    """

    # torch refuses `numpy` and `tolist` for a class with `__torch_dispatch__`. Intercepting the torch functions is not
    # enough, since code that has those turned off, as a custom operator does, calls these methods too.
    def numpy(self, *, force: bool = False) -> Any:
        return call_on_plain_alias(Tensor.numpy, (self,), {"force": force})

    def tolist(self) -> Any:
        return call_on_plain_alias(Tensor.tolist, (self,), {})

    def register_hook(self, hook: Any) -> Any:
        """Put `hook` on the tensor that this one stands for, since a view loses its hooks when it is written to."""
        with disable_torch_function():
            return Tensor.register_hook(originals.get(self, self), hook)

    def detach_(self) -> Any:
        """Detach in place, which torch refuses for a view, and so for a model's result."""
        with disable_torch_function(), untraced():
            if base_of(self) is None:
                return Tensor.detach_(self)
            originals.pop(self, None)
            swap_tensor_contents(self, make_subclass(Watched, self))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if in_backward() and running_pass() is None and not intercept.thread.tracing:
            note_out_of_sight(None, "takes gradients in a way that dpgrad cannot follow, as torch.func does")
        # dpgrad's own code turns torch functions off where it does not want to be traced.
        if intercept.thread.tracing or in_backward() or is_torch_function_disabled():
            return _untraced_operator(func, types, args, kwargs or {})
        return unwinding(intercept.intercept_operator, func, args, kwargs or {})


class Unreported(Tensor):
    """The class of a `Watched` tensor while its calls must not be reported, since it cannot become a plain Tensor."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _untraced_operator(func, types, args, kwargs or {})


class _TracedSubclass(Tensor):
    """Mixed into another library's tensor class, such as MONAI's, whose own behaviour stays."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Run the library's own `__torch_function__`, with its own classes, and intercept the calls that it makes."""
        library_class: Any = cls.__bases__[1]
        given = tensors_in((*args, *(kwargs or {}).values()))
        subclassed: list[Tensor] = [tensor for tensor in given if isinstance(tensor, _TracedSubclass)]

        def call() -> Any:
            with intercept.InterceptMode():
                return library_class.__torch_function__(func, (library_class,), args, kwargs)

        result = unwinding(call_as_classes, _library_class_of, subclassed, call)
        with disable_torch_function():
            for out in tensors_in(result):
                follow(out)
        return result


def _library_class_of(traced_class: type) -> type:
    """Return the class from which `traced_class_for` has made `traced_class`."""
    return traced_class.__bases__[1]


@cache
def traced_class_for(kind: Any) -> Any:
    """Return the class that reports calls on tensors of class `kind`, or `kind` if there can be none."""
    has_torch_function = isinstance(kind.__torch_function__, MethodType)
    if not has_torch_function or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return kind
    if issubclass(kind, (_TracedSubclass, nn.Parameter, PendingGrad)):
        return kind
    metaclass = type(kind)
    return metaclass(kind.__name__, (_TracedSubclass, kind), {})


def _before_setting_data(target: Tensor, source: Tensor) -> bool:
    """Return whether `target.data = source` is allowed, and have `target` report its calls if `source` has a tag."""
    with disable_torch_function(), skip_data_assignment_kernel():
        if type(source) is Watched and type(target) is Tensor and is_tagged(source):
            target.__class__ = Traced
        return can_assign_data(target, source)


# That assignment calls no torch function, and no operator that `Watched` is told of. torch only asks whether the two
# tensors are compatible, so dpgrad registers its own answer. It stays registered for as long as `_library` lives.
_library = register_data_assignment_kernel(_before_setting_data)

# The classes report to `intercept`, which gives its results these classes. So this import has to come last.
from dpgrad.capture import intercept  # noqa: E402
