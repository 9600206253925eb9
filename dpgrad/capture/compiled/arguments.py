"""Handing a call's tensors to Dynamo, which cannot trace dpgrad's own tensor classes."""

from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.torch_private import backward_hooks_of, is_dynamo_mark, make_subclass, mark_dynamic
from dpgrad.capture.backward import follow_leaves
from dpgrad.capture.compiled.fallback import NotCompiled, NotCompiledNow
from dpgrad.capture.compiled.inputs import record_axis
from dpgrad.capture.traced_tensors import Traced, Watched, follow
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import is_tagged
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.tracer import untraced

# Containers are not searched deeper than this, which also ends any cycle.
_MAX_DEPTH = 8


class _Alias(torch.autograd.Function):
    """Returns a plain alias that passes gradients on. Dynamo would follow a view back to its base, and its class."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return make_subclass(Tensor, tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:  # type: ignore[override]
        return grad


class PlainArguments:
    """Puts a plain alias in place of each argument that holds records. Call it with torch functions off."""

    def __init__(self, batch: Batch, is_dynamic: bool) -> None:
        self._batch = batch
        self._is_dynamic = is_dynamic
        #: By the `id` of the original. Arguments that were one object stay one.
        self._aliases: dict[int, Tensor] = {}
        #: By the `id` of the alias.
        self._originals: dict[int, Tensor] = {}
        #: The lists and dicts that hold an alias. They are changed in place, since the call may add to them.
        self._changed: list[Any] = []

    def swap(self, arguments: Any) -> Any:
        """Return `arguments` with the aliases. Raise if they hold records in a form that cannot be compiled."""
        tagged = [tensor for tensor in find_tensors(arguments) if is_tagged(tensor)]
        if not tagged:
            raise NotCompiledNow("none of its arguments holds the records")
        follow_leaves(tagged)  # The tracer will not see how their gradients are computed.
        for tensor in tagged:
            if id(tensor) not in self._aliases:
                alias = self._alias_of(tensor)
                self._aliases[id(tensor)] = alias
                self._originals[id(alias)] = tensor
        return self._swapped(arguments)

    def _alias_of(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, Traced, Watched) or tensor.layout is not torch.strided:
            raise NotCompiled(f"it is given a sparse tensor or a {type(tensor).__name__}")
        axis = record_axis(tensor, self._batch)
        if axis is None:
            raise NotCompiledNow("an argument does not have exactly one row for each record, or is in doubt")
        with untraced():
            alias = _Alias.apply(tensor) if tensor.requires_grad else make_subclass(Tensor, tensor)
        vars(alias).update(_own_attributes(tensor))
        if self._is_dynamic:
            mark_dynamic(alias, axis)
        return alias

    def _swapped(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            return self._aliases.get(id(value), value)
        if depth > _MAX_DEPTH:
            return value
        if isinstance(value, tuple):
            items = [self._swapped(item, depth + 1) for item in value]
            if type(value) is tuple:
                return tuple(items)
            return value._make(items) if hasattr(value, "_make") else value
        for key, item in _items(value):
            swapped = self._swapped(item, depth + 1)
            if swapped is not item:
                self._changed.append(value)
                value[key] = swapped
        return value

    def original_of(self, value: Any) -> Any:
        """Return a call's result, or an item of an argument, with the originals in place of any aliases."""
        return map_tensors(lambda tensor: self._originals.get(id(tensor), tensor), value, enters=_is_builtin)

    def restore(self) -> None:
        """Put the originals back, with any attributes and hooks that the call has given their aliases.

        The call may have kept an alias, so from now on those report their calls.
        """
        for container in self._changed:
            for key, item in _items(container):
                original = self.original_of(item)
                if original is not item:
                    container[key] = original
        for alias in self._aliases.values():
            original = self._originals[id(alias)]
            vars(original).update(_own_attributes(alias))
            _move_hooks(alias, original)
            follow(alias)


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Return the attributes that a program has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if not is_dynamo_mark(name)}


def _move_hooks(alias: Tensor, original: Tensor) -> None:
    """Have an alias's hooks run on the original, whose gradient includes that of its uses outside the call."""
    hooks = backward_hooks_of(alias) or {}
    for key, hook in hooks.items():
        hooks[key] = _do_nothing  # The key stays, since the hook's handle removes it from this dict.
        original.register_hook(partial(_unless_removed, hooks, key, hook))
        assert current.scope is not None
        current.scope.may_read_gradients = True


def _do_nothing(grad: Tensor) -> None:
    pass


def _unless_removed(hooks: dict[int, Any], key: int, hook: Callable[[Tensor], Any], grad: Tensor) -> Any:
    return hook(grad) if key in hooks else None


def _is_builtin(container: Any) -> bool:
    return type(container) in (tuple, list, dict)


def _items(container: Any) -> list[tuple[Any, Any]]:
    """Return the (key, item) pairs of a list or a dict. Anything else has none."""
    if isinstance(container, list):
        return list(enumerate(container))
    return list(container.items()) if isinstance(container, (dict, UserDict)) else []
