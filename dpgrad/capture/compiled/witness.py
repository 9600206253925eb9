"""The tracer of a proof. It stops at any operator whose tags could be others in the next call."""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.tracing.axis_rules import AVERAGED, loss_reduction
from dpgrad.tracing.index_rules import MASK_DTYPES, SELECTION_RULES
from dpgrad.tracing.operation import Operation, describe
from dpgrad.tracing.scope import where
from dpgrad.tracing.storage import is_tagged, notes_on, tag_of
from dpgrad.tracing.tags import Rows
from dpgrad.tracing.tracer import Tracer

# The rules of these operators read values, or go by sizes that may be equal by chance.
_UNSTEADY = ("isin", "linalg_lstsq", "linalg_solve_ex")
# The rules of these read values only if they work along the axis of the rows.
_ALONG_ONE_AXIS = ("gather", "index_select", "sort")


class Memory:
    """The identity of a tensor's storage. It does not keep the storage alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._notes = notes_on(tensor)

    def __hash__(self) -> int:
        return id(self._notes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memory) and other._notes is self._notes


class Witness(Tracer):
    """Tags results as the tracer does, and notes what a compiled graph must account for."""

    def __init__(self, inputs: set[Memory]) -> None:
        super().__init__()
        self._inputs = inputs
        #: The storages that have been written to.
        self.written: set[Memory] = set()
        #: The Python numbers that operators were given, each with the operator's name.
        self.numbers: set[tuple[str, float]] = set()
        #: The arguments of the torch call that is running.
        self.arguments: list[Tensor] = []
        #: Whether that call is known to index the rows with `arange(B)`.
        self.counts_rows = False
        #: Whether it has drawn random numbers.
        self.is_random = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = describe(func)
        call = Operation(operator, dict(zip(operator.arguments, args, strict=False), **(kwargs or {})))
        with disable_torch_function():
            if "::" in operator.name:
                raise NotCompiled(f"{where()} calls the custom operator {operator.name}")
            self._check_writes(call, changes_layout=torch.Tag.inplace_view in func.tags)
            if any(map(is_tagged, tensors_in(list(call.values.values())))) and not self._has_steady_rule(call):
                raise NotCompiled(f"{where()} must read values to see whether records stay apart")
        self.is_random |= operator.random
        if not operator.inert:
            self.numbers.update((operator.name, number) for number in call.numbers)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _check_writes(self, call: Operation, changes_layout: bool) -> None:
        """Note what a call writes to. Raise before it changes anything that outlives the graph."""
        names = call.operator.written
        if call.values.get("training") and "running_mean" in call.values:
            names = ("running_mean", "running_var")  # Batch norm's schema does not mark them as written.
        for tensor in tensors_in([call.values.get(name) for name in names]):
            if Memory(tensor) in self._inputs:
                raise NotCompiled(f"{where()} writes to an argument, a buffer or a parameter")
            if changes_layout and any(tensor is argument for argument in self.arguments):
                raise NotCompiled(f"{where()} changes a tensor's shape or history in place")
            self.written.add(Memory(tensor))

    def _has_steady_rule(self, call: Operation) -> bool:
        """Return whether the tag of a call's result follows from its arguments' tags and shapes alone."""
        name = call.operator.name
        if name.lstrip("_") in _UNSTEADY:
            return False
        if name.startswith("nll_loss"):
            return loss_reduction(call) != AVERAGED  # Its divisor counts the targets.
        if name in ("cat", "stack") or (name not in SELECTION_RULES and name != "sort"):
            return True

        source = call.get("self")
        rows = tag_of(source) if isinstance(source, Tensor) else None
        row_axis = rows.axis if isinstance(rows, Rows) else None
        if name in _ALONG_ONE_AXIS:
            return source.ndim > 0 and call.get("dim") % source.ndim != row_axis
        if name.endswith("index"):
            indices = call.get("indices")
            if any(index is not None and index.dtype in MASK_DTYPES for index in indices):
                return False
            indexes_rows = row_axis is not None and row_axis < len(indices) and indices[row_axis] is not None
            return self.counts_rows or not indexes_rows
        return False
