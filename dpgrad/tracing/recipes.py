"""Each record's portion of a total, such as a mean loss.

A learned factor that multiplies a total, as in `mse / sigma**2`, has a gradient for each record: that record's portion.
Few losses have such a factor. So the tracer only notes the *recipe* of each total, and portions are computed on demand.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.containers import substitute, tensors_in
from dpgrad._base.torch_private import TO_COPY, version_of
from dpgrad.tracing.axis_rules import AVERAGED, loss_reduction
from dpgrad.tracing.operation import Constant, Input, Operation, describe
from dpgrad.tracing.storage import fills_storage, notes_on
from dpgrad.tracing.tags import Batch, Rows, by_record

#: For each batch in a total of some shape, the [*shape, B] portions of its records. Under None is the [*shape, 1] part
#: that comes from no record. All of them add up to the total.
Portions = dict[Batch | None, Tensor]

_RECIPE_KEY = "_dpgrad_recipe"
# A running total of many steps' losses forgets its recipe after this many operators.
_MAX_DEPTH = 200
_NO_REDUCTION = 0


class UnknownPortionsError(Exception):
    """A total was computed in a way that does not show the records' portions."""


@dataclass(eq=False)
class _Pooling:
    """The recipe of a total that adds up rows."""

    batch: Batch
    #: Returns the [B, ...] portions. It is None once `forget_poolings` has let go of the rows.
    compute: Callable[[], Tensor] | None
    #: The tensors that `compute` reads, with their versions.
    watched: list[tuple[Tensor, int]]


class _View(NamedTuple):
    """A total among an operator's arguments: a view of the memory that `recipe` has filled."""

    recipe: "_Recipe"
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Combination(NamedTuple):
    """The recipe of a total that a linear operator computes from others. Those are `_View`s among its values."""

    call: Operation


class _Recipe(NamedTuple):
    #: None if it is not known.
    step: _Pooling | _Combination | None
    depth: int = 0
    #: How many values it fills.
    size: int = 1


_UNKNOWN = _Recipe(None, size=0)


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Those of this thread's poolings that still hold their rows.
        self.poolings: weakref.WeakSet[_Pooling] = weakref.WeakSet()


_thread = _Thread()


# --- Noting recipes ---


def _pooling(rows: Rows, compute: Callable[[], Tensor], reads: list[Tensor]) -> _Recipe:
    if any(tensor.is_inference() for tensor in reads):
        return _UNKNOWN
    step = _Pooling(rows.batch, compute, [(tensor, version_of(tensor)) for tensor in reads])
    _thread.poolings.add(step)
    return _Recipe(step)


def note_pooling(total: Tensor, rows: Rows, compute: Callable[[], Tensor], reads: list[Tensor]) -> None:
    """Note that `total` adds up the [B, ...] portions that `compute` returns. That `reads` tensors with `rows`."""
    if torch.is_grad_enabled():
        notes_on(total)[_RECIPE_KEY] = _pooling(rows, compute, reads)._replace(size=total.numel())


def note_total(call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, is_written: bool) -> None:
    """Note the recipe of the total `out`, which `call` has just computed."""
    # A reduced loss keeps the larger storage of its terms, so a total need not fill its storage.
    is_whole = not is_written or fills_storage(out) or notes_on(out).get(_RECIPE_KEY, _UNKNOWN).size == out.numel()
    is_plain = is_whole and out.is_contiguous() and out.storage_offset() == 0
    if not torch.is_grad_enabled() or not inputs or not is_plain:
        forget_recipe(out)
        return
    first = inputs[0]
    if isinstance(first.tag, Rows) and first.tensor.ndim:
        rows, shape = first.tag, out.shape
        reads = [given.tensor for given in inputs] + [constant.tensor for constant in constants]
        note_pooling(out, rows, lambda: _pooled_portions(call, rows, shape), reads)
        return

    views = {id(given.tensor): _view_of(given) for given in inputs}
    # A constant that was written to has been copied before, so those are found by name.
    before_write = {name: tensor for name, tensor in constants if name in call.operator.written}
    values = substitute(lambda tensor: views.get(id(tensor), tensor), {**call.values, **before_write})
    depth = 1 + max(view.recipe.depth for view in views.values())
    step = _Combination(Operation(call.operator, values)) if depth <= _MAX_DEPTH else None
    notes_on(out)[_RECIPE_KEY] = _Recipe(step, depth, out.numel())


def _view_of(given: Input) -> _View:
    tensor, rows = given.tensor, given.tag
    if isinstance(rows, Rows):  # One record's number, which is added to a total.
        return _View(_pooling(rows, lambda: by_record(tensor, rows), [tensor]), tensor.shape, (), 0)
    return _total_view(tensor)


def _total_view(total: Tensor) -> _View:
    recipe = notes_on(total).get(_RECIPE_KEY, _UNKNOWN)
    return _View(recipe, total.shape, total.stride(), int(total.storage_offset()))


def note_constant_total(total: Tensor, value: Tensor) -> None:
    """Note that `total`, which has its storage to itself, equals `value`, in which no record has a portion."""
    copying = Operation(describe(torch.ops.aten.clone.default), {"self": value})
    notes_on(total)[_RECIPE_KEY] = _Recipe(_Combination(copying), size=total.numel())


def forget_recipe(tensor: Tensor) -> None:
    """Note that the portions of whatever is in the tensor's storage are no longer known."""
    notes_on(tensor).pop(_RECIPE_KEY, None)


def forget_poolings() -> None:
    """Let go of the rows behind all totals, so that a loss which the loop keeps does not keep its activations."""
    for step in list(_thread.poolings):
        step.compute = None
        step.watched = []
    _thread.poolings.clear()


# --- Computing portions ---


def portions_of(total: Tensor) -> Portions:
    """Return the records' portions of `total`, or raise `UnknownPortionsError`. The tracer must be off."""
    with torch.no_grad():
        return _Evaluation(total).of(_total_view(total))


def _pooled_portions(call: Operation, rows: Rows, shape: torch.Size) -> Tensor:
    """Return the [B, *shape] portions of the sum, the mean or the reduced loss that `call` takes over `rows`."""
    name = call.operator.name
    reduction = loss_reduction(call)
    if name in ("sum", "mean"):
        terms = call.get("self")
        axes = call.get("dim") or range(terms.ndim)
    elif reduction is not None and not (reduction == AVERAGED and name.startswith("nll_loss")):
        unreduced = getattr(torch.ops.aten, name)(**{**call.values, "reduction": _NO_REDUCTION})
        terms = tensors_in(unreduced)[0]
        axes = range(terms.ndim)
    else:
        raise UnknownPortionsError
    dtype = torch.promote_types(terms.dtype, torch.float32)
    totals = by_record(terms, rows).sum([axis % terms.ndim + 1 for axis in axes], dtype=dtype)
    if name == "mean" or reduction == AVERAGED:
        totals = totals / (terms.numel() // shape.numel())
    return totals.reshape(rows.batch.size, *shape)


def _each(portions: Portions, function: Callable[[Tensor], Tensor]) -> Portions:
    return {batch: function(portion) for batch, portion in portions.items()}


def _added(first: Portions, second: Portions) -> Portions:
    """Return the portions of a sum, all in the shape to which its two summands broadcast."""
    total = dict(first)
    for batch, portion in second.items():
        total[batch] = total[batch] + portion if batch in total else portion
    shape = torch.broadcast_shapes(*(portion.shape[:-1] for portion in total.values()))
    return _each(total, lambda portion: portion.expand(*shape, -1))


class _Evaluation:
    """Follows recipes. The records are on the last axis throughout, so operands broadcast as they did."""

    def __init__(self, total: Tensor) -> None:
        self._dtype = torch.promote_types(total.dtype, torch.float32)
        self._device = total.device
        self._done: dict[int, Portions] = {}

    def of(self, operand: Any) -> Portions:
        """Return the portions of an operator's argument: a total, a constant or a number."""
        if isinstance(operand, Tensor):
            return {None: operand.detach().to(self._device)[..., None]}
        if not isinstance(operand, _View):
            return {None: torch.full((1,), operand, dtype=self._dtype, device=self._device)} if operand else {}
        key = id(operand.recipe)
        if key not in self._done:
            self._done[key] = _each(self._follow(operand.recipe), Tensor.contiguous)

        def view(portion: Tensor) -> Tensor:
            records = portion.shape[-1]
            strides = [stride * records for stride in operand.strides]
            offset = portion.storage_offset() + operand.offset * records
            return portion.as_strided((*operand.shape, records), (*strides, 1), offset)

        return _each(self._done[key], view)

    def _follow(self, recipe: _Recipe) -> Portions:
        step = recipe.step
        if isinstance(step, _Combination):
            return self._combine(step.call)
        if step is None or step.compute is None:
            raise UnknownPortionsError
        if any(version_of(tensor) != version for tensor, version in step.watched):
            raise UnknownPortionsError
        return {step.batch: step.compute().to(self._device).movedim(0, -1)}

    def _combine(self, call: Operation) -> Portions:
        name = call.operator.name
        if name in ("add", "sub", "rsub"):
            return self._sum(call)
        if name in ("mul", "div", "dot"):
            return self._product(call)
        if name == "stack":
            return self._stack(call.get("tensors"), call.get("dim"))
        if name in ("clone", TO_COPY):
            return self.of(call.get("self"))
        if name == "copy" and call.get("src").shape == call.get("self").shape:
            return self.of(call.get("src"))
        if name == "neg":
            return _each(self.of(call.get("self")), Tensor.neg)
        if name in ("sum", "mean") and not call.get("dim"):
            flat = _each(self.of(call.get("self")), lambda portion: portion.reshape(-1, portion.shape[-1]))
            return _each(flat, lambda portion: portion.sum(0) if name == "sum" else portion.mean(0))
        raise UnknownPortionsError

    def _sum(self, call: Operation) -> Portions:
        name = call.operator.name
        first, second = self.of(call.get("self")), self.of(call.get("other"))
        if name == "rsub":
            first, second = second, first
        weight = call.get("alpha") if name == "add" else -call.get("alpha")
        return _added(first, _each(second, lambda portion: portion * weight))

    def _product(self, call: Operation) -> Portions:
        name = call.operator.name
        total, factor = call.get("self"), call.get("other" if name != "dot" else "tensor")
        if name != "div" and isinstance(factor, _View):
            total, factor = factor, total
        if isinstance(factor, _View):  # A count to which every record adds the same.
            factor = sum(portion.sum(-1) for portion in self.of(factor).values())
        if isinstance(factor, Tensor) and factor.ndim:
            factor = factor[..., None]
        scaled = _each(self.of(total), lambda portion: portion / factor if name == "div" else portion * factor)
        return _each(scaled, lambda portion: portion.sum(0)) if name == "dot" else scaled

    def _stack(self, operands: list[Any], axis: int) -> Portions:
        all_portions = [self.of(operand) for operand in operands]
        examples = {batch: portion for portions in all_portions for batch, portion in portions.items()}
        stacked = {}
        for batch, example in examples.items():
            parts = [portions.get(batch, torch.zeros_like(example)) for portions in all_portions]
            stacked[batch] = torch.stack(parts, axis if axis >= 0 else axis - 1)
        return stacked
