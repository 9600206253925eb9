"""Exact gradients for a call that has no rule: its own backward, once for each record."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import substitute, tensors_in
from dpgrad._base.torch_private import disable_torch_function, version_of
from dpgrad.capture.call import CapturedCall, is_in_place, run_uncaptured
from dpgrad.capture.delivery import leaves_of
from dpgrad.capture.first_order_only import refuse_second_order
from dpgrad.capture.second_order import SecondOrder
from dpgrad.capture.sources import Source
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, widen
from dpgrad.tracing.origins import random_state
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Rows, keep_record
from dpgrad.tracing.tracer import untraced


class _SavedIndex(int):
    """A placeholder for a tensor: its position among those that a tap has saved."""


class _StandIn(torch.autograd.Function):
    """A source's value, at which gradients stop.

    Its node has the source's parameters as inputs. A leaf of its own would look like a tensor from outside the model,
    and a result whose guessed rows are removed could then not become a source.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def record_by_record(call: CapturedCall) -> Any:
    """Capture any call. Its backward costs as much as one ordinary backward for each record.

    Where the result has no rows, the sources stay attached, and their guards refuse any gradient through it.
    """
    if is_in_place(call.func) and isinstance(call.args[0], Tensor):
        if call.sources_among(call.args[0]):
            return run_uncaptured(call)
        return _capture_in_place(call)

    stand_ins = {}
    with untraced():
        for source in call.sources.values():
            parameters = source.leaves(source.tracked_parameters)
            stand_ins[source] = _StandIn.apply(source.tensor.detach(), *parameters)
    result = call.run(lambda source: stand_ins[source])
    for out in tensors_in(result):
        if out.requires_grad and out.numel() and not isinstance(tag_of(out), Rows):
            # Often the records gave only their shape or type, as in `weight.type_as(x)`.
            return run_uncaptured(call)
    positions = count()
    return substitute(lambda out: _tap_output(call, next(positions), out, stand_ins), result)


def _capture_in_place(call: CapturedCall) -> Tensor | None:
    """Capture an in-place call. A tap makes a new tensor, so the call is made on a copy, which is then written back."""

    def call_on_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = target.clone()
        call.func(copy, *args, **kwargs)
        return copy

    tapped_copy = record_by_record(CapturedCall(call_on_copy, call.args, call.kwargs, call.sources))
    target = call.args[0].copy_(tapped_copy)
    return None if call.func is Tensor.__setitem__ else target


def _tap_output(call: CapturedCall, position: int, out: Tensor, stand_ins: dict[Source, Tensor]) -> Tensor:
    """Return `out`, the tensor at `position` in the call's result, with a tap on it if it has rows and a gradient."""
    rows = tag_of(out)
    if not out.requires_grad or not isinstance(rows, Rows):
        return out
    edge = torch.autograd.graph.get_gradient_edge(out)
    leaves = list(stand_ins.values())
    inputs, input_rows = _record_inputs(call)
    rerun = _Rerun(call, position, inputs, input_rows, stand_ins)

    def rule(grad: Tensor, *saved: Tensor) -> list[SampleGrads]:
        grads_by_source = [widen(leaf.new_zeros(rows.batch.size, *leaf.shape)) for leaf in leaves]
        for record in range(rows.batch.size):
            own_grad = keep_record(grad, rows, record)
            # Reusing the call's graph keeps whatever it drew at random.
            parts = torch.autograd.grad([edge], leaves, [own_grad], retain_graph=True, allow_unused=True)
            # But in that graph, zero times another record's NaN makes this record's gradient NaN as well.
            if not all(part is None or part.to_dense().isfinite().all() for part in parts):
                own_out = rerun.for_record(record, saved)
                parts = torch.autograd.grad([own_out], leaves, [own_grad.to(own_out.dtype)], allow_unused=True)
            for grads, part in zip(grads_by_source, parts, strict=True):
                if part is not None:
                    grads[record] = part.to_dense()
        return [DenseGrads(grads) for grads in grads_by_source]

    name = next(iter(stand_ins)).name

    def derivative(position: int, direction: Tensor, grad: Tensor, *saved: Tensor) -> list[SampleGrads]:
        grads_by_source = [widen(leaf.new_zeros(rows.batch.size, *leaf.shape)) for leaf in leaves]
        state_before = random_state()
        for record in range(rows.batch.size):
            input_grad = rerun.input_gradient(record, saved, position, keep_record(grad, rows, record))
            if not input_grad.requires_grad:
                continue
            own_direction = keep_record(direction, input_rows[position], record)
            parts = torch.autograd.grad([input_grad], leaves, [own_direction], allow_unused=True)
            for grads, part in zip(grads_by_source, parts, strict=True):
                if part is not None:
                    grads[record] = part.to_dense()
        has_drawn = not all(map(torch.equal, state_before.values(), random_state().values()))
        if has_drawn or rerun.has_changed_arguments():
            refuse_second_order(name, leaves_of(list(stand_ins)))
        return [DenseGrads(grads) for grads in grads_by_source]

    # Copies are saved, because the call's own backward may allow its inputs to be overwritten, and a tap does not.
    with untraced():
        copies = [tensor.clone() for tensor in inputs]
    second_order = SecondOrder(len(stand_ins), derivative) if _can_differentiate_again(call, inputs) else None
    return tap(out, rows, list(stand_ins), rule, *copies, second_order=second_order)


def _can_differentiate_again(call: CapturedCall, inputs: list[Tensor]) -> bool:
    """Return whether only sources and the records' dense `inputs` get gradients, from a call without a generator."""
    if any(isinstance(value, torch.Generator) for value in (*call.args, *call.kwargs.values())):
        return False
    covered = {*call.sources, *(id(tensor) for tensor in inputs if tensor.layout is torch.strided)}
    return all(id(tensor) in covered for tensor in call.tensors if tensor.requires_grad)


def _record_inputs(call: CapturedCall) -> tuple[list[Tensor], list[Rows]]:
    """Return the call's floating-point arguments that hold the records' values, each once, and their rows."""
    inputs: list[Tensor] = []
    input_rows: list[Rows] = []
    for tensor in call.tensors:
        tag = tag_of(tensor)
        if not isinstance(tag, Rows) or tag.guess or not tensor.is_floating_point():
            continue
        if not any(tensor is earlier for earlier in inputs):
            inputs.append(tensor)
            input_rows.append(tag)
    return inputs, input_rows


class _Rerun:
    """Makes a call again for one record. It keeps none of the records' `inputs` alive, and gets them from the tap."""

    def __init__(
        self,
        call: CapturedCall,
        position: int,
        inputs: list[Tensor],
        input_rows: list[Rows],
        stand_ins: dict[Source, Tensor],
    ) -> None:
        self._func = call.func
        self._position = position
        self._input_rows = input_rows
        replacements: dict[int, Any] = {key: stand_ins[source] for key, source in call.sources.items()}
        for index, tensor in enumerate(inputs):
            replacements[id(tensor)] = _SavedIndex(index)
        arguments = (call.args, tuple(call.kwargs.items()))
        self._template = substitute(lambda tensor: replacements.get(id(tensor), tensor), arguments)
        kept = [tensor for tensor in tensors_in(self._template) if not tensor.is_inference()]
        self._versions = [(tensor, version_of(tensor)) for tensor in kept]
        device_type = next(iter(stand_ins.values())).device.type
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            self._autocast = partial(torch.autocast, device_type, dtype, cache_enabled=False)

    def has_changed_arguments(self) -> bool:
        """Return whether an argument that the tap has no copy of has been written to since the call."""
        with disable_torch_function():
            return any(version_of(tensor) != version for tensor, version in self._versions)

    def for_record(self, record: int, saved: tuple[Tensor, ...]) -> Tensor:
        """Return the output at `position`, computed from the `saved` inputs with ones in the other records' rows."""
        return self._run(self._inputs_of(record, saved))

    def input_gradient(self, record: int, saved: tuple[Tensor, ...], index: int, grad: Tensor) -> Tensor:
        """Return the gradient of `saved[index]` in the call `for_record`, given its output's, with a graph."""
        inputs = self._inputs_of(record, saved)
        x = inputs[index].requires_grad_()
        out = self._run(inputs)
        (input_grad,) = torch.autograd.grad([out], [x], [grad.to(out.dtype)], create_graph=True, allow_unused=True)
        return torch.zeros_like(x) if input_grad is None else input_grad

    def _inputs_of(self, record: int, saved: tuple[Tensor, ...]) -> list[Tensor]:
        inputs = []
        for tensor, rows in zip(saved, self._input_rows, strict=True):
            is_own = keep_record(torch.ones_like(tensor), rows, record) > 0
            inputs.append(torch.where(is_own, tensor, 1))
        return inputs

    def _run(self, inputs: list[Tensor]) -> Tensor:
        args, keyword_items = _fill_template(self._template, inputs)
        with torch.enable_grad(), untraced(), disable_torch_function(), self._autocast():
            result = self._func(*args, **dict(keyword_items))
            return tensors_in(result)[self._position]


def _fill_template(template: Any, inputs: list[Tensor]) -> Any:
    """Return `template` with one of the `inputs` in place of each `_SavedIndex`."""
    if type(template) in (list, tuple):
        return type(template)(_fill_template(item, inputs) for item in template)
    if isinstance(template, _SavedIndex):
        return inputs[template]
    return template
