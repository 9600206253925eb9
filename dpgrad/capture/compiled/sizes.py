"""Carrying a proof from the sizes at which it was made to all that its graph accepts.

The tracer goes by actual sizes. So at one size `x[:8]` may keep every row, and `x.reshape(-1, 4)` may keep records
apart, only by chance. Dynamo also knows each size as an expression, which holds for every call that passes its guards.
A proof holds for all those calls if its rows follow from these expressions.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.graphs import argument, describe, example_of, name_of
from dpgrad.tracing.tags import Batch, Rows

#: The types of Dynamo's numbers that can differ from call to call.
SYMBOLIC = (torch.SymInt, torch.SymFloat)

_RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"})


def expression(size: Any) -> Any:
    """Return a size, or another number, as a sympy expression."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def shape_of(example: Tensor) -> tuple[Any, ...]:
    """Return the expressions for the sizes of one of Dynamo's stand-ins."""
    return tuple(map(expression, example.shape))


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two expressions are equal for all values of their symbols."""
    return bool(first == second or sympy.expand(first - second) == 0)


class Layout(NamedTuple):
    """Where a tensor has the records' rows, whatever the sizes. They are in order, and each has equally many."""

    axis: int
    #: As for `Rows`. None stands for all of a record's rows, however many those are.
    inner: int | None

    def rows(self, tensor: Tensor, batch: Batch) -> Rows:
        """Return the rows of a tensor with this layout."""
        return Rows(batch, self.axis, self.inner or tensor.shape[self.axis] // batch.size)

    def by_record(self, tensor: Tensor, records: int) -> Tensor:
        """Do as `tags.by_record` does, without a branch on a size, which would tie a compiled graph to it."""
        if self.inner is None:
            return tensor.unflatten(self.axis, (records, -1)).movedim(self.axis, 0)
        split = tensor.unflatten(self.axis, (-1, records, self.inner))
        return split.movedim(self.axis + 1, 0).flatten(self.axis + 1, self.axis + 2)


class Placed(NamedTuple):
    """A tensor with rows, with expressions for its sizes."""

    layout: Layout
    shape: tuple[Any, ...]
    #: The number of consecutive rows that belong to one record.
    inner: Any

    @property
    def length(self) -> Any:
        """The size of the axis that holds the rows."""
        return self.shape[self.layout.axis]

    @property
    def run(self) -> Any:
        """The number of consecutive elements that belong to one record. A reshape that keeps this keeps the rows."""
        return self.inner * prod(self.shape[self.layout.axis + 1 :])


def by_chance(node: fx.Node) -> NotCompiled:
    """Return the error for a call whose rows are known only at the present sizes."""
    return NotCompiled(f"{describe(node)} may keep records apart at some sizes and not at others")


def place(node: fx.Node, example: Tensor, tensor: Tensor, rows: Rows, records: Any) -> Placed:
    """Describe `tensor`, which has `rows`, for any sizes. `records` is the expression for the batch's size."""
    if rows.axis is None or rows.owners is not None or rows.batch.part_of is not None:
        raise NotCompiled(f"{describe(node)} picks or reorders records")
    shape = shape_of(example)
    rows_per_record = sympy.cancel(shape[rows.axis] / records) if shape[rows.axis] != records else sympy.Integer(1)
    if not rows_per_record.is_integer or rows_per_record.free_symbols & records.free_symbols:
        raise by_chance(node)
    if tensor.shape[rows.axis] == rows.inner * rows.batch.size:
        return Placed(Layout(rows.axis, None), shape, rows_per_record)
    if not (rows_per_record / rows.inner).is_integer:
        raise by_chance(node)
    return Placed(Layout(rows.axis, rows.inner), shape, sympy.Integer(rows.inner))


def check_rows(node: fx.Node, inputs: Sequence[Placed], outputs: Sequence[Placed]) -> None:
    """Raise unless a call's `outputs` have the rows of its `inputs` at all sizes."""
    tensors = [*inputs, *outputs]
    has_symbols = any(size.free_symbols for tensor in tensors for size in tensor.shape)
    has_symbols = has_symbols or any(map(is_symbolic_number, node.all_input_nodes))
    if not tensors or not has_symbols:
        return
    if name_of(node) in _RESHAPES:
        # A second input gives only its shape.
        holds = all(are_equal(inputs[0].run, out.run) for out in outputs)
    else:
        first = tensors[0]
        holds = all(are_equal(first.length, each.length) and are_equal(first.inner, each.inner) for each in tensors)
    if not holds:
        raise by_chance(node)


def check_padding(node: fx.Node, padded: Placed) -> None:
    """Raise if a call of `pad` could shift the rows, by amounts that happen to be zero now."""
    amounts = argument(node, 1, "pad")
    start = 2 * (len(padded.shape) - 1 - padded.layout.axis)
    if isinstance(amounts, fx.Node) or any(isinstance(amount, fx.Node) for amount in amounts[start : start + 2]):
        raise by_chance(node)


class Symbols:
    """Finds the values of a graph's expressions from the inputs of one call."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        #: For each symbol, the position of an input that has it, and its axis there if that input is a tensor.
        self._places: dict[Any, tuple[int, int | None]] = {}
        for position, node in enumerate(inputs):
            example = example_of(node)
            if isinstance(example, Tensor):
                for axis, size in enumerate(shape_of(example)):
                    if size.is_Symbol:
                        self._places.setdefault(size, (position, axis))
            elif expression(example).is_Symbol:
                self._places.setdefault(expression(example), (position, None))

    def knows(self, value: Any) -> bool:
        """Return whether the inputs determine an expression. They do not if it was read from a tensor's values."""
        return bool(value.free_symbols <= self._places.keys())

    def read(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """Return the value of each symbol."""
        places = self._places.values()
        return tuple(inputs[position] if axis is None else inputs[position].shape[axis] for position, axis in places)

    def evaluate(self, value: Any, symbol_values: tuple[int, ...]) -> int | float:
        """Return the number that an expression stands for, given what `read` has returned."""
        number = value.xreplace(dict(zip(self._places, map(sympy.Integer, symbol_values), strict=True)))
        return int(number) if number.is_Integer else float(number)


def is_symbolic_number(node: fx.Node) -> bool:
    """Return whether a node's value is a number that can differ from call to call."""
    return isinstance(example_of(node), SYMBOLIC)
