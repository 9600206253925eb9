"""Finding, replacing and copying the tensors inside containers.

There are two walks, which differ in what they take for a container:

- **A torch call's arguments or result** (`tensors_in`, `substitute`). torch itself looks for tensors only in lists and
  tuples, so this walk follows no other object. It runs for every operator, and has to be fast.
- **A user's data**, such as a record, a batch or a model's result (`find_tensors`, `map_tensors`, `copied`). Any object
  can hold tensors there, so this walk also follows mappings, deques, object arrays, dataclasses and attributes.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import cache
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

#: The types whose values are immutable and hold no other values.
SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})
# An object that nests deeper than this, or refers to itself, is assumed to reach things that are not part of the batch.
_MAX_DEPTH = 6
# A shared container with more items than this is a table: see `shared_tables`.
_MAX_ITEMS = 256
# So is a shared array or tensor whose copies would together hold more numbers than this.
_MAX_COPIED_NUMBERS = 1 << 24


# --- A torch call's arguments or result ---


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a torch call's argument or result, in order. Only lists and tuples are searched."""
    # Scalars are ruled out by their type first, because `isinstance` is slow to say that something is not a Tensor.
    if not isinstance(value, (list, tuple)):
        is_tensor = type(value) not in SCALARS and isinstance(value, Tensor)
        return [value] if is_tensor else []
    tensors = []
    for item in value:
        if type(item) in SCALARS:
            continue
        if isinstance(item, Tensor):
            tensors.append(item)
        else:
            tensors += tensors_in(item)
    return tensors


def substitute(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a torch call's argument or result with each tensor replaced by `function(tensor)`.

    `value` may also be the dict of the call's keyword arguments. A list or tuple in which `tensors_in` finds nothing,
    such as a `torch.Size`, is returned as it is.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: substitute(function, item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)) or not tensors_in(value):
        return value
    items = []
    for item in value:
        items.append(item if type(item) in SCALARS else substitute(function, item))
    return _sequence_like(value, items)


def _sequence_like(original: Any, items: list[Any]) -> Any:
    """Return `items` in a list, tuple or named tuple of the same type as `original`."""
    if hasattr(original, "_make"):
        return original._make(items)
    return type(original)(items)


# --- A user's data ---


def find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in a user's data, in order. No cycle is followed."""
    return _find_tensors(value, (), {})


def _find_tensors(value: Any, ancestors: tuple[Any, ...], before_cycles: dict[int, Any]) -> list[Tensor]:
    """Do `find_tensors` for a `value` that was reached through the containers in `ancestors`.

    A container that occurs twice is searched twice, as `map_tensors` does. But among cycles there are too many paths
    for that. So `before_cycles` gathers, by `id`, each container that has led to a cycle, and none is entered again.
    """
    if isinstance(value, Tensor):
        return [value]
    if type(value) in SCALARS:
        return []
    if id(value) in before_cycles or id(value) in map(id, ancestors):
        before_cycles.update({id(ancestor): ancestor for ancestor in ancestors})
        return []
    tensors = []
    for item in (children(value) or {}).values():
        tensors += _find_tensors(item, (*ancestors, value), before_cycles)
    return tensors


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, enters: Callable[[Any], bool] | None = None) -> Any:
    """Return a user's data with each tensor replaced by `function(tensor)`. Only containers that change are copied.

    If `enters` is given, a container for which it returns False is left as it is.
    """
    if isinstance(value, Tensor):
        return function(value)
    if enters is not None and not enters(value):
        return value
    changes = {}
    for key, item in (children(value) or {}).items():
        mapped = map_tensors(function, item, enters)
        if mapped is not item:
            changes[key] = mapped
    return replaced(value, changes)


def find_other_values(value: Any) -> list[Any]:
    """Return whatever in a user's data is neither a tensor, a container nor None."""
    found = []
    waiting = [value]
    entered = {}  # By `id`, which must stay in use.
    while waiting:
        item = waiting.pop()
        if item is None or isinstance(item, Tensor) or id(item) in entered:
            continue
        items = children(item)
        if items is None:
            found.append(item)
        else:
            entered[id(item)] = item
            waiting += items.values()
    return found


def children(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by position, key or attribute name, or None if `value` is not a container.

    Of a dataclass these are its fields. Of any other object they are the attributes that lead to tensors, without a
    cycle and within a few levels.
    """
    items = members(value)
    if items is None or is_sequence(value) or isinstance(value, Mapping):
        return items
    if is_dataclass(value):
        return {name: getattr(value, name) for name in value.__dataclass_fields__ if hasattr(value, name)}
    with_tensors = {name: item for name, item in items.items() if _holds_tensors(item, (id(value),))}
    return with_tensors or None


def members(value: Any) -> dict[Any, Any] | None:
    """Return everything that `value` holds, by position, key or attribute name, or None if it holds nothing to follow.

    Unlike `children`, this includes all of an object's attributes, so the caller must guard against cycles.
    """
    if is_sequence(value):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if type(value) in SCALARS or isinstance(value, (Tensor, np.ndarray, nn.Module, ModuleType)) or _is_code(value):
        return None
    return attributes(value) or None


def _is_code(value: Any) -> bool:
    """Return whether `value` is a function or is used as one. A PyG graph can be called too, but has keys and items."""
    return callable(value) and (isinstance(value, nn.Module) or not _has_keyed_items(value))


def _has_keyed_items(value: Any) -> bool:
    return hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")


def is_sequence(value: Any) -> bool:
    """Return whether `value` holds arbitrary items by position: a list, a tuple, a deque or an array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "O" and value.ndim > 0
    return isinstance(value, (list, tuple, deque))


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that an object stores, in its `__dict__` or in `__slots__`."""
    kind: Any = type(value)
    in_slots = {name: getattr(value, name) for name in _slot_names(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **in_slots}


@cache
def _slot_names(kind: type) -> tuple[str, ...]:
    names = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            # The descriptors have the names as Python has mangled them, which `__slots__` does not.
            names += [name for name, member in vars(base).items() if type(member) is MemberDescriptorType]
    return tuple(names)


def _holds_tensors(value: Any, ancestors: tuple[int, ...]) -> bool | None:
    """Return whether there is a tensor in `value`, or None if it nests too deep or leads back to an ancestor.

    `ancestors` has the `id` of each container through which `value` was reached.
    """
    if isinstance(value, Tensor):
        return True
    items = members(value)
    if not items:
        return False
    if id(value) in ancestors or len(ancestors) > _MAX_DEPTH:
        return None
    has_tensor = False
    for item in items.values():
        item_has_tensor = _holds_tensors(item, (*ancestors, id(value)))
        if item_has_tensor is None:
            return None
        has_tensor = has_tensor or item_has_tensor
    return has_tensor


def replaced(container: Any, changes: dict[Any, Any]) -> Any:
    """Return a shallow copy of `container` with the items in `changes`, or `container` itself if there are none.

    The copy has the same type, except that a read-only mapping becomes a dict.
    """
    if not changes:
        return container
    if isinstance(container, (list, tuple)):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return _sequence_like(container, items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return {**container, **changes}
    duplicate = copy.copy(container)
    for key, item in changes.items():
        if isinstance(duplicate, (MutableMapping, deque, np.ndarray)):
            duplicate[key] = item
        else:
            object.__setattr__(duplicate, key, item)  # This also works on a frozen dataclass.
    # An object's items may refer back to it, as a PyG graph's stores do. Its own way of copying links them anew.
    is_object = not isinstance(duplicate, (MutableMapping, deque, np.ndarray))
    return copy.copy(duplicate) if is_object and _has_keyed_items(duplicate) else duplicate


# --- Copying records ---


def shared_tables(records: Iterable[Any]) -> dict[int, Any]:
    """Return, by `id`, the large things that several records refer to, such as a vocabulary or the whole dataset.

    These *tables* would cost too much to copy once for each record.
    """
    candidates: dict[int, Any] = {}
    references: Counter[int] = Counter()

    def visit(value: Any, depth: int) -> None:
        if type(value) in SCALARS or depth == 0:
            return
        is_long = isinstance(value, (list, tuple, Mapping)) and len(value) > _MAX_ITEMS
        if is_long or isinstance(value, (Tensor, np.ndarray)):
            candidates[id(value)] = value
            references[id(value)] += 1
            return
        for item in (members(value) or {}).values():
            visit(item, depth - 1)

    for record in records:
        visit(record, _MAX_DEPTH)
    return {key: value for key, value in candidates.items() if _is_table(value, references[key])}


def _is_table(candidate: Any, references: int) -> bool:
    """Return whether a long container, an array or a tensor is too costly to copy once for each reference to it."""
    extra_copies = references - 1
    if extra_copies == 0:
        return False
    if isinstance(candidate, Tensor):
        return extra_copies * candidate.numel() > _MAX_COPIED_NUMBERS
    if isinstance(candidate, np.ndarray):
        return extra_copies * candidate.size > _MAX_COPIED_NUMBERS
    return True


def copied(value: Any, shared: Container[int] = (), depth: int = _MAX_DEPTH) -> Any:
    """Return a copy of `value` that can be changed in place, down to its tensors and arrays.

    Not copied are: whatever has its `id` in `shared`, whatever lies more than `depth` levels down, functions, modules,
    and objects that cannot be copied.
    """
    kind = type(value)
    if kind in SCALARS or depth == 0 or id(value) in shared:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if kind is dict:
        return {key: copied(item, shared, depth - 1) for key, item in value.items()}
    if kind in (list, tuple):
        if SCALARS.issuperset(map(type, value)):  # A fast path for long lists of token ids.
            return kind(value)
        return kind(copied(item, shared, depth - 1) for item in value)
    if _is_code(value) or isinstance(value, ModuleType):
        return value
    try:
        return _copied_object(value, shared, depth)
    except Exception:  # An open file, for example, cannot be copied.
        return value


def _copied_object(value: Any, shared: Container[int], depth: int) -> Any:
    duplicate = copy.copy(value)
    # A class that defines `__copy__`, such as an image, is trusted to have copied all but the tensors that it holds.
    items = children(duplicate) if hasattr(type(value), "__copy__") else members(duplicate)
    changes = {}
    for key, item in (items or {}).items():
        item_copy = copied(item, shared, depth - 1)
        if item_copy is not item:
            changes[key] = item_copy
    return replaced(duplicate, changes)
