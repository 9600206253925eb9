"""Choosing how to capture one torch call."""

import types
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad._base.containers import substitute, tensors_in
from dpgrad._base.torch_private import disable_torch_function, pad_packed
from dpgrad.capture.autograd_graph import history, note_lookup
from dpgrad.capture.call import CapturedCall, is_in_place, uncaptured
from dpgrad.capture.guesses import expanded, for_one_record, try_guesses, without_guesses
from dpgrad.capture.parameters import PENALTY_REMEDY, outsiders
from dpgrad.capture.rules.broadcasts import broadcast, broadcasts, expands
from dpgrad.capture.rules.embedding_bag import embedding_bag
from dpgrad.capture.rules.fallback import record_by_record
from dpgrad.capture.rules.layers import LAYERS
from dpgrad.capture.rules.products import PRODUCTS
from dpgrad.capture.rules.recurrent import SEQUENCE_CALLS, sequence, unpack
from dpgrad.capture.sources import Source, UntraceableError, find_source
from dpgrad.capture.taps import spread
from dpgrad.tracing.doubts import by_place
from dpgrad.tracing.escapes import note_coming_back
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.places import is_by_place
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of, write_tag
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, Tag, is_private, leading_rows
from dpgrad.tracing.tracer import untraced

_RULES = {**LAYERS, **PRODUCTS}
#: Calls that the tracer cannot follow, whether or not they train anything.
SELF_TAGGING = frozenset({*SEQUENCE_CALLS, torch.embedding_bag, pad_packed})


@cache
def body_of(func: Any) -> Any:
    """Return a function of torch.nn.functional that runs its own code even under a mode; None for other functions."""
    if not isinstance(func, types.FunctionType) or func.__globals__ is not vars(F):
        return None
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**vars(F), **dict.fromkeys(checks, lambda *values: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def _condemned(call: CapturedCall, reason: str) -> Any:
    """Make the call, and mark its result so that a backward pass through it is refused."""
    result = uncaptured(call)
    for out in tensors_in(call.args[0] if is_in_place(call.func) else result):
        if out.requires_grad and tag_of(out) is not None:
            write_tag(out, Mixed(reason), where)
    return result


def _capture(call: CapturedCall, rows: Rows) -> Any:
    """Capture a call in which all tagged tensors have rows."""
    if call.func in SEQUENCE_CALLS:
        return sequence(call)
    if rows.axis is None and not (is_in_place(call.func) and call.among(call.args[0])):
        result = _single_record(call, rows)
    elif call.func in _RULES and call.kwargs.get("out") is None:
        result = _RULES[call.func](
            call, *call.args, **{name: value for name, value in call.kwargs.items() if name != "out"}
        )
        result = NotImplemented if result is None else result
    else:
        result = broadcast(call)
    return record_by_record(call) if result is NotImplemented else result


def _single_record(call: CapturedCall, rows: Rows) -> Any:
    """Capture a call on one record, whose gradient is the ordinary one."""
    result = call.run(lambda source: spread(source, rows, 0, 0))
    lent_only_a_shape = any(out.requires_grad and tag_of(out) is None for out in tensors_in(result))
    return uncaptured(call) if lent_only_a_shape and not is_in_place(call.func) else result


def _with_guess(call: CapturedCall, batch: Batch) -> Any:
    """Capture a call on constants that seem to have a row for each record, as default position ids do.

    A wrong guess is taken back, at the cost of time.
    """
    if call.func in SEQUENCE_CALLS:
        constants, axis = tensors_in(call.args[1])[:1] if not isinstance(call.args[3], (list, tuple)) else [], 1
    elif (call.func in _RULES or broadcasts(call.func)) and not is_in_place(call.func):
        constants, axis = [tensor for tensor in call.tensors if not tensor.requires_grad and not tensor.is_sparse], 0
    else:
        constants, axis = [], 0
    constant = next((tensor for tensor in constants if tensor.shape[axis : axis + 1] == (batch.size,)), None)
    tracked_parameters = [tracked for source in call.sources.values() for tracked in source.tracked_parameters]
    if constant is None and constants:
        for tracked in tracked_parameters:
            tracked.guessable = False
    if constant is None or not all(tracked.guessable for tracked in tracked_parameters):
        return NotImplemented
    rows = leading_rows(batch, axis, guess=True)
    with untraced(), disable_torch_function():
        guessed = constant.clone(memory_format=torch.contiguous_format)
        # If the guess holds for `arange(B)`, each record gets what lies at its place.
        rows = rows.doubted(by_place(where()) if batch.piece and is_by_place(constant, rows, batch) else None)
    set_tag(guessed, rows)
    args, kwargs = (substitute(lambda t: guessed if t is constant else t, part) for part in (call.args, call.kwargs))
    result = _capture(CapturedCall(call.func, args, kwargs, call.sources), rows)
    return result if all(isinstance(tag_of(out), Rows) for out in tensors_in(result)) else NotImplemented


def _with_a_history(out: Tensor) -> Tensor:
    needs_one = origin_of(out) is Origin.EMPTY_SELECTION and out.is_floating_point() and not out.requires_grad
    return out.requires_grad_().clone() if needs_one else out


def _on_constants(call: CapturedCall) -> Any:
    """Make a call in which no record takes part. Its result is a source in turn."""
    result = uncaptured(call)
    outputs = tensors_in(result)
    if call.sources and outputs and not any(out.numel() for out in outputs):
        # An empty selection of rows must send the parameters no gradient, yet a loss on it must allow `backward`.
        return substitute(_with_a_history, call.run())
    if call.func is torch.embedding and call.sources and call.args:
        note_lookup(result, *call.args[1:], **call.kwargs)
    return result


def _find_sources(tensors: list[Tensor]) -> dict[int, Source]:
    return {id(tensor): source for tensor in tensors if tensor.requires_grad and (source := find_source(tensor))}


def _route(call: CapturedCall, tags: list[Tag]) -> Any:
    scope = current.scope
    rows = next((tag for tag in tags if isinstance(tag, Rows)), None)
    batch = rows.batch if rows else scope.batch if scope else None
    if call.func is pad_packed:
        return unpack(call)
    if call.func is torch.embedding_bag and (result := embedding_bag(call, *call.args, **call.kwargs)) is not None:
        return result
    if call.sources and expands(call.func) and batch is not None and batch.size:
        return expanded(call, batch)
    if not tags:
        # Position ids, or values that the model has read out of torch, would get guessed rows in a larger batch.
        may_be_rows = call.func is torch.embedding or (call.func in _RULES and scope is not None and scope.escapes)
        if may_be_rows and call.sources and batch is not None and batch.size == 1:
            return for_one_record(call, batch)
        guessed = _with_guess(call, batch) if call.sources and batch is not None and batch.size > 1 else NotImplemented
        if guessed is not NotImplemented:
            return guessed
        return _on_constants(call)
    if call.func in SEQUENCE_CALLS:
        return sequence(call)
    if not call.sources or any(isinstance(tag, Mixed) for tag in tags):
        return uncaptured(call)
    name = next(iter(call.sources.values())).name
    pooled = next((tag for tag in tags if isinstance(tag, Pooled)), None)
    if pooled is not None:
        return _condemned(
            call, f"{pooled.reason}, and {name} is used after that, for no record in particular. {PENALTY_REMEDY[:-1]}"
        )
    assert rows is not None
    if scope is not None and scope.batch is not None and scope.batch.join(rows.batch) is None:
        return _condemned(call, f"{where()} applies {name} to records picked by position, or from another batch")
    return _capture(call, rows)


def _is_outside_models(tensor: Tensor) -> bool:
    """Return whether no wrapped model had a part in `tensor`, as one has in the sum of an empty selection."""
    return tensor.grad_fn is None or not any(hasattr(node, "tapped_rows") for node in history(tensor.grad_fn))


def _note_outsiders(call: CapturedCall, tags: list[Tag]) -> None:
    """Note the tensors that get ordinary gradients from drawn records."""
    batch = next((tag.batch for tag in tags if isinstance(tag, Rows) and not tag.guess and tag.batch.piece), None)
    for tensor in call.tensors if batch else ():
        if not tensor.requires_grad or id(tensor) in call.sources or is_tagged(tensor) or not tensor.numel():
            continue
        assert batch is not None
        if isinstance(tensor, nn.Parameter):
            outsiders[tensor] = batch.piece.draw.note_broken
        if current.scope is None and batch.outside_learner is None and _is_outside_models(tensor):
            batch.outside_learner = f"{where()} takes a gradient for a tensor that does not come from the records"


def route(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a torch call so that every source in it gets per-record gradients, or its guard refuses the ordinary one."""
    call = CapturedCall(func, args, kwargs, {})
    tensors = call.tensors
    tagged = [(tensor, tag) for tensor in tensors if (tag := tag_of(tensor)) is not None]
    tags = [tag for _, tag in tagged]
    note_coming_back(tensor for tensor in tensors if not is_tagged(tensor))
    if not torch.is_grad_enabled():
        return _route(call, tags)
    if tags or func in _RULES or func in SELF_TAGGING or broadcasts(func) or expands(func):
        try:
            call.sources = _find_sources([tensor for tensor in tensors if not any(tensor is t for t, _ in tagged)])
        except UntraceableError:
            reason = f"{where()} uses a tensor that was computed from the records outside of torch's operators"
            return _condemned(call, reason)
        _note_outsiders(call, tags)
    if not any(tensor.requires_grad and not is_private(tag) for tensor, tag in tagged):
        return _route(call, tags)
    if is_in_place(func):
        # A write cannot be taken back, so it is tried on a copy.
        with torch.no_grad():
            _, held = try_guesses(lambda: func(args[0].clone(), *args[1:], **kwargs))
        if held:
            return _route(call, tags)
        if is_tagged(args[0]) and not is_private(tag_of(args[0])):
            set_tag(args[0], None)
    else:
        result, held = try_guesses(lambda: _route(call, tags))
        if held:
            return result
    return route(func, *without_guesses(args, kwargs))
