"""Walking the containers that batches, arguments and results come in."""

import copy
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import cache
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

#: Values that hold no others, and cannot be changed.
SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})
# An object that nests deeper than this, or refers to itself, is taken to lead out of the batch.
_DEEPEST = 6
# A container with more items may be a table, and so may an array whose copies would hold more numbers.
_MOST_ITEMS, _MOST_NUMBERS = 256, 1 << 24


def is_sequence(value: Any) -> bool:
    """Return whether `value` holds arbitrary items by position."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "O" and value.ndim > 0
    return isinstance(value, (list, tuple, deque))


@cache
def _slots(kind: type) -> tuple[str, ...]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for base in declaring for name, at in vars(base).items() if type(at) is MemberDescriptorType)


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that an object stores, also those in `__slots__`."""
    in_slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}  # type: ignore[arg-type]
    return {**getattr(value, "__dict__", {}), **in_slots}


def members(value: Any) -> dict[Any, Any] | None:
    """Return all that `value` holds, by key or attribute, or None. Following these may lead in a circle."""
    if is_sequence(value):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if type(value) in SCALARS or isinstance(value, (Tensor, np.ndarray, nn.Module, ModuleType)) or callable(value):
        return None
    return attributes(value) or None


def children(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, or None if `value` is not a container."""
    items = members(value)
    if items is None or is_sequence(value) or isinstance(value, Mapping):
        return items
    if is_dataclass(value):
        return {name: getattr(value, name) for name in value.__dataclass_fields__ if hasattr(value, name)}
    # Of other objects only the attributes that lead to tensors are followed.
    return {name: item for name, item in items.items() if _holds_tensors(item, (id(value),))} or None


def _holds_tensors(value: Any, outer: tuple[int, ...]) -> bool | None:
    """Return whether there is a tensor in `value`, or None if it leads too deep or back to one of `outer`."""
    if isinstance(value, Tensor):
        return True
    items = members(value)
    if not items:
        return False
    if id(value) in outer or len(outer) > _DEEPEST:
        return None
    found = False
    for item in items.values():
        holds = _holds_tensors(item, (*outer, id(value)))
        if holds is None:
            return None
        found = found or holds
    return found


def replaced(container: Any, changes: dict[Any, Any]) -> Any:
    """Return a container of the same type with some items replaced. The given one is left as it is."""
    if not changes:
        return container
    if isinstance(container, (list, tuple)):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return {**container, **changes}
    duplicate = copy.copy(container)
    for key, item in changes.items():
        if isinstance(duplicate, (MutableMapping, deque, np.ndarray)):
            duplicate[key] = item
        else:
            object.__setattr__(duplicate, key, item)
    return duplicate


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    items = children(value) or {}
    mapped = {key: map_tensors(function, item) for key, item in items.items()}
    return replaced(value, {key: item for key, item in mapped.items() if item is not items[key]})


def find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, in order."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in (children(value) or {}).values() for tensor in find_tensors(item)]


def shared_tables(records: Iterable[Any]) -> dict[int, Any]:
    """Return, by `id`, the large things that several records refer to, such as a vocabulary or the whole dataset."""
    candidates: dict[int, Any] = {}
    references: Counter[int] = Counter()

    def visit(value: Any, depth: int) -> None:
        if type(value) in SCALARS or not depth:
            return
        is_long = isinstance(value, (list, tuple, Mapping)) and len(value) > _MOST_ITEMS
        if is_long or isinstance(value, (Tensor, np.ndarray)):
            candidates[id(value)] = value
            references[id(value)] += 1
            return
        for item in (members(value) or {}).values():
            visit(item, depth - 1)

    for record in records:
        visit(record, _DEEPEST)
    return {key: candidates[key] for key, count in references.items() if _is_costly(candidates[key], count - 1)}


def _is_costly(table: Any, copies: int) -> bool:
    if not copies or not isinstance(table, (Tensor, np.ndarray)):
        return copies > 0
    return copies * (table.numel() if isinstance(table, Tensor) else table.size) > _MOST_NUMBERS


def copied(value: Any, shared: Container[int] = (), depth: int = _DEEPEST) -> Any:
    """Return a copy of `value` that can be changed in place, down to its tensors and arrays, but for those `shared`."""
    kind = type(value)
    if kind in SCALARS or not depth or id(value) in shared:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if kind is dict:
        return {key: copied(item, shared, depth - 1) for key, item in value.items()}
    if kind in (list, tuple):
        if SCALARS.issuperset(map(type, value)):
            return kind(value)
        return kind(copied(item, shared, depth - 1) for item in value)
    if callable(value) or isinstance(value, ModuleType):
        return value
    try:
        duplicate = copy.copy(value)
        # A class with a way of its own to be copied, such as an image, knows best what it holds.
        items = (children(duplicate) if hasattr(kind, "__copy__") else members(duplicate)) or {}
        copies = {key: copied(item, shared, depth - 1) for key, item in items.items()}
        return replaced(duplicate, {key: item for key, item in copies.items() if item is not items[key]})
    except Exception:  # An open file, for example, cannot be copied.
        return value
