"""One call of an ATen operator, as the rules see it."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import UNSAFE_VIEW, is_composite, schema_of
from dpgrad.tracing.tags import Tag

# These return views or change metadata, though their schemas do not say so.
_HIDDEN_VIEWS = {UNSAFE_VIEW, "unsafe_split", "unsafe_split_with_sizes", "lift", "record_stream"}
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_SHAPE_ONLY = {f"{name}_like" for name in _LIKE} | {f"new_{name}" for name in (*_LIKE, "empty_strided")}
_NO_TENSOR = re.compile(r"(Optional\[|List\[)*(int|float|bool|str)\]*")
_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}


@dataclass(frozen=True)
class Operator:
    """What an operator's schema says."""

    name: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    #: The arguments that may be tensors whose values reach the result.
    read: tuple[str, ...]
    #: It makes no new values from its arguments' values.
    inert: bool
    pointwise: bool
    composite: bool
    #: It draws random numbers.
    random: bool
    #: It leaves its result's memory as it finds it.
    blank: bool


@cache
def describe(func: Any) -> Operator:
    """Return the description of the operator overload `func`."""
    schema = schema_of(func)
    name = schema.name.removeprefix("aten::").rstrip("_")
    written = tuple(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    ignored = written if name in _OVERWRITES else tuple(a.name for a in schema.arguments if a.is_out)
    composite = is_composite(func)
    return Operator(
        name=name,
        arguments=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=written,
        read=tuple(a.name for a in schema.arguments if a.name not in ignored and not _NO_TENSOR.fullmatch(str(a.type))),
        # A composite view, such as reshape, may copy.
        inert=(func.is_view and not composite)
        or torch.Tag.inplace_view in func.tags
        or name in _HIDDEN_VIEWS | _SHAPE_ONLY,
        pointwise=torch.Tag.pointwise in func.tags,
        composite=composite,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        blank=name.removeprefix("new_") in ("empty", "empty_like", "empty_strided", "empty_permuted"),
    )


class Input(NamedTuple):
    """A tagged tensor among a call's arguments."""

    name: str
    tensor: Tensor
    tag: Tag


class Constant(NamedTuple):
    """An untagged tensor among a call's arguments."""

    name: str
    tensor: Tensor


class Operation(NamedTuple):
    """An operator with its arguments by name."""

    operator: Operator
    values: dict[str, Any]

    @property
    def numbers(self) -> list[float]:
        """The arguments that are Python numbers."""
        return [value for value in self.values.values() if type(value) in (int, float)]

    def get(self, name: str) -> Any:
        """Return the argument `name`, or None if the operator has none."""
        return self.values[name] if name in self.values else self.operator.defaults.get(name)
