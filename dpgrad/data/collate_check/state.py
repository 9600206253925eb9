"""All that a collate function may change when it is called, so that an extra call can be taken back."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.containers import SCALARS

_DEEPEST = 6
# Anything larger is taken for a table that does not change, such as a vocabulary or the dataset.
_MOST_ITEMS = 256
_MOST_VALUES = 1 << 16
_MISSING = object()


class _Place(NamedTuple):
    """Somewhere that holds state."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    same: Callable[[Any, Any], bool]
    is_random: bool = False


def _identical(first: Any, second: Any) -> bool:
    return first is second


def _equal(first: Any, second: Any) -> bool:
    """Compare states of random generators, which may hold arrays."""
    if isinstance(first, dict):
        return all(_equal(item, second[key]) for key, item in first.items())
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else first == second


def _same_items(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(_identical, first, second))


def _random_place(value: Any) -> _Place | None:
    if isinstance(value, torch.Generator):
        return _Place(value.get_state, value.set_state, _equal, True)
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return _Place(value.getstate, value.setstate, _equal, True)
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Place(partial(value.get_state, legacy=False), value.set_state, _equal, True)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Place(lambda: bits.state, partial(setattr, bits, "state"), _equal, True)
    return None


def _entry(mapping: dict[Any, Any], key: Any) -> _Place:
    def write(value: Any) -> None:
        if value is _MISSING:
            del mapping[key]
        else:
            mapping[key] = value

    return _Place(partial(mapping.get, key, _MISSING), write, _identical)


def _keys(mapping: dict[Any, Any]) -> _Place:
    """Return the place that says which keys `mapping` has. Writing it removes those that were added."""

    def write(entries: dict[Any, Any]) -> None:
        for key in mapping.keys() - entries.keys():
            del mapping[key]
        for key in entries.keys() - mapping.keys():
            mapping[key] = entries[key]

    return _Place(partial(dict, mapping), write, lambda first, second: first.keys() == second.keys())


def _cell(cell: CellType) -> _Place:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return None

    return _Place(read, partial(setattr, cell, "cell_contents"), _identical)


def _class_attribute(kind: type, name: str) -> _Place:
    return _Place(partial(getattr, kind, name), partial(setattr, kind, name), _identical)


def _items(items: list[Any] | deque[Any]) -> _Place:
    def write(saved: list[Any]) -> None:
        items.clear()
        items.extend(saved)

    return _Place(partial(list, items), write, _same_items)


def _length(items: list[Any]) -> _Place:
    """Return the place for a long list, such as a log, which is only expected to grow."""
    return _Place(partial(len, items), lambda length: items.__delitem__(slice(length, None)), _equal)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


class _Search:
    """Finds the places that a callable can reach through attributes, closures and the globals that it names."""

    def __init__(self, root: Any) -> None:
        self.places: list[_Place] = []
        self._seen: dict[int, Any] = {}
        for generator in (torch.default_generator, np.random, random):
            self._visit(generator, 1)
        self._visit(root, _DEEPEST)

    def _follow(self, place: _Place, depth: int) -> None:
        self.places.append(place)
        self._visit(place.read(), depth - 1)

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in SCALARS or not depth or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if place := _random_place(value):
            self.places.append(place)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, MethodType):
            self._visit_all([value.__self__, value.__func__], depth)
        elif isinstance(value, partial):
            self._visit_all([value.func, *value.args, *value.keywords.values()], depth)
        elif isinstance(value, (dict, list, tuple, deque)):
            self._visit_container(value, depth)
        elif isinstance(value, (Tensor, np.ndarray)):
            self._visit_array(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not isinstance(value, ModuleType):
            self._visit_all([getattr(value, "__dict__", None), vars(type(value)).get("__call__")], depth)
            self._visit(getattr(value, "__self__", None) if callable(value) else None, depth)

    def _visit_all(self, values: Any, depth: int) -> None:
        for value in values:
            self._visit(value, depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        # Their state is in the default generators.
        if (function.__module__ or "").partition(".")[0] in ("torch", "numpy", "dpgrad"):
            return
        for cell in function.__closure__ or ():
            self._follow(_cell(cell), depth)
        for name in function.__globals__.keys() & set(_global_names(function.__code__)):
            self._follow(_entry(function.__globals__, name), depth)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._visit_all([*defaults, vars(function) or None], depth - 1)

    def _visit_class(self, kind: type) -> None:
        """Find the counters of a class that the function names, as in `Collator.calls += 1`."""
        counters = [name for name, value in vars(kind).items() if type(value) in (int, float)]
        self.places += [_class_attribute(kind, name) for name in counters]

    def _visit_container(self, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            if isinstance(container, list):
                self.places.append(_length(container))
        elif isinstance(container, dict):
            self.places.append(_keys(container))
            for key in list(container):
                self._follow(_entry(container, key), depth)
        else:
            if not isinstance(container, tuple):
                self.places.append(_items(container))
            self._visit_all(list(container), depth - 1)

    def _visit_array(self, array: Any) -> None:
        if isinstance(array, Tensor):
            is_plain = type(array) is Tensor and array.is_cpu and array.layout is torch.strided and not array.is_nested
            if is_plain and not array.requires_grad and array.numel() <= _MOST_VALUES:
                self.places.append(_Place(array.clone, array.copy_, _equal))
        elif array.flags.writeable and array.size <= _MOST_VALUES:
            self.places.append(_Place(array.copy, partial(np.copyto, array), _equal))


class Snapshot:
    """The state of a collate function, and of the random generators, at one moment."""

    def __init__(self, places: list[_Place]) -> None:
        self._places, self._values = places, [place.read() for place in places]

    @classmethod
    def of(cls, function: Any) -> "Snapshot":
        """Find the state of `function`, and return it."""
        return cls(_Search(function).places)

    @property
    def generators(self) -> int:
        """How many random generators it covers."""
        return sum(place.is_random for place in self._places)

    def again(self) -> "Snapshot":
        """Return the present state of the same places."""
        return Snapshot(self._places)

    def _changes(self, other: "Snapshot") -> list[tuple[_Place, Any]]:
        pairs = zip(self._places, self._values, other._values, strict=True)
        return [(place, own) for place, own, others in pairs if not place.same(own, others)]

    def compared(self, later: "Snapshot") -> tuple[bool, bool]:
        """Return whether random numbers were drawn between the two moments, and whether anything else changed."""
        kinds = {place.is_random for place, _ in self._changes(later)}
        return True in kinds, False in kinds

    def restore(self) -> None:
        """Go back to this state."""
        for place, value in zip(self._places, self._values, strict=True):
            if place.is_random or not place.same(value, place.read()):
                place.write(value)

    def restore_chance(self) -> None:
        """Put back the generators and counters, but nothing that could hold the values of an earlier batch."""
        for place, value in zip(self._places, self._values, strict=True):
            is_counter = place.same is _identical and (value is None or isinstance(value, int))
            if place.is_random or (is_counter and value is not place.read()):
                place.write(value)
