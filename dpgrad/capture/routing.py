"""Choosing how to capture one torch call.

`route` finds the call's sources and deals with wrong guesses. `_route` looks at the arguments' tags, and `_capture`
picks the rule for a call in which sources meet the records' rows.
"""

import types
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad._base.containers import substitute, tensors_in
from dpgrad._base.torch_private import disable_torch_function, pad_packed
from dpgrad.capture.autograd_graph import history, note_lookup
from dpgrad.capture.call import CapturedCall, is_in_place, run_uncaptured
from dpgrad.capture.guesses import (
    capture_expansion,
    guard_lost_guesses,
    guess_for_one_record,
    try_guesses,
    without_guesses,
)
from dpgrad.capture.other_optimizers import note_outsider
from dpgrad.capture.part_layers import capture_on_part
from dpgrad.capture.recomputation import refuse_offloaded_input
from dpgrad.capture.rules.broadcasts import capture_broadcast, is_broadcasting, is_expanding, spread_for_one_record
from dpgrad.capture.rules.embedding_bag import embedding_bag
from dpgrad.capture.rules.experts import capture_grouped_product, grouped_operator
from dpgrad.capture.rules.fallback import record_by_record
from dpgrad.capture.rules.layers import FACTORED_LAYERS, LAYERS
from dpgrad.capture.rules.lone_records import takes_ordinary_gradient
from dpgrad.capture.rules.products import PRODUCTS
from dpgrad.capture.rules.recurrent import SEQUENCE_CALLS, capture_sequence, is_packed, unpack
from dpgrad.capture.rules.widened import capture_widened, may_use_fp16
from dpgrad.capture.shared.totals import capture_with_total, out_of_place
from dpgrad.capture.sources import Source, UntraceableError, find_source
from dpgrad.tracing.doubts import by_place
from dpgrad.tracing.escapes import note_coming_back, note_unseen_fill
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.places import is_by_place
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of, write_tag
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, Tag, is_private, leading_rows
from dpgrad.tracing.tracer import untraced

#: By torch function, the rule that captures it. A rule returns None to decline a call.
_RULES = {**LAYERS, **PRODUCTS}
#: Calls that the tracer cannot follow. Their rules tag the results, whether or not the calls train anything.
SELF_TAGGING = frozenset({*SEQUENCE_CALLS, torch.embedding_bag, pad_packed})
# These take only a type, a device or a shape from their second tensor, which therefore gets no gradient.
_LIKE_ANOTHER = frozenset({Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as})
# The functions in torch.nn.functional ask one of these whether to hand the call to a mode or a tensor subclass.
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_RAW_KERNEL_REMEDY = (
    "If a raw kernel has computed it, and keeps records apart, use dpgrad.keeps_records_apart on its "
    "autograd.Function or on a layer without trainable parameters around it, and test that with dpgrad.verify. "
    "If it is a gradient that a backward hook was given, take it from torch.autograd.grad instead. "
    f"Otherwise, compute it with torch's operators. {ONE_BY_ONE}"
)


@cache
def body_of(func: Any) -> Any:
    """Return a copy of a function from torch.nn.functional that runs its own code even under a mode.

    The mode then sees the calls inside it. Return None for any other function.
    """
    if not isinstance(func, types.FunctionType) or func.__globals__ is not vars(F):
        return None
    namespace = dict(vars(F))
    for name in _OVERRIDE_CHECKS:
        namespace[name] = lambda *values: False
    body = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def route(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], captures: bool = True) -> Any:
    """Make a torch call so that each source in it gets per-record gradients.

    A source that cannot get them stays attached to autograd, where its parameters' guards refuse an ordinary gradient.
    Without `captures`, every source stays attached, and the results are only tagged.
    """
    call = CapturedCall(func, args, kwargs, {})
    tagged, tags, untagged = [], [], []
    for tensor in call.tensors:
        tag = tag_of(tensor)
        if tag is None:
            untagged.append(tensor)
        else:
            tagged.append((tensor, tag))
            tags.append(tag)
    note_coming_back(tensor for tensor in call.tensors if not is_tagged(tensor))
    if not torch.is_grad_enabled() or not captures:
        return _route(call, tags)
    guard_lost_guesses(untagged)

    # Finding a source walks its autograd graph, so that is done only for a call that might be captured.
    if tags or func in _RULES or func in SELF_TAGGING or is_broadcasting(func) or is_expanding(func):
        try:
            call.sources = _find_sources(untagged)
        except UntraceableError:
            refuse_offloaded_input(untagged)
            reason = f"{where()} uses a tensor that was computed from the records outside of torch's operators"
            return _run_as_mixed(call, Mixed(reason, unknown=True, remedy=_RAW_KERNEL_REMEDY))
        _note_outsiders(call, tags)
        if tags and current.scope is not None:
            current.scope.may_read_gradients |= any(t.requires_grad and id(t) not in call.sources for t in untagged)

    has_trainable_guess = any(tensor.requires_grad and not is_private(tag) for tensor, tag in tagged)
    if not has_trainable_guess:
        return _route(call, tags)

    # The call may show that guessed rows were wrong. In that case it is made again without them.
    if is_in_place(func):
        # A write cannot be undone, so it is tried on a copy.
        with torch.no_grad():
            _, guesses_held = try_guesses(lambda: func(args[0].clone(), *args[1:], **kwargs))
        if guesses_held:
            return _route(call, tags)
        # The write must reach the tensor itself, so its guess is removed here, before `without_guesses` would copy it.
        if is_tagged(args[0]) and not is_private(tag_of(args[0])):
            set_tag(args[0], None)
    else:
        result, guesses_held = try_guesses(lambda: _route(call, tags))
        if guesses_held:
            return result
    return route(func, *without_guesses(args, kwargs))


def _find_sources(tensors: list[Tensor]) -> dict[int, Source]:
    """Return the sources among `tensors`, by `id`."""
    sources = {}
    for tensor in tensors:
        source = find_source(tensor) if tensor.requires_grad else None
        if source is not None:
            sources[id(tensor)] = source
    return sources


def _note_outsiders(call: CapturedCall, tags: list[Tag]) -> None:
    """Note the tensors that get ordinary gradients from drawn records, since those gradients have no noise."""
    for tag in tags:
        if isinstance(tag, Rows) and not tag.guess and tag.batch.whole.piece:
            batch = tag.batch.whole
            break
    else:
        return
    for tensor in call.tensors:
        if not tensor.requires_grad or id(tensor) in call.sources or is_tagged(tensor) or not tensor.numel():
            continue
        if isinstance(tensor, nn.Parameter):
            note_outsider(tensor, batch.piece.draw.note_broken)
        if current.scope is None and batch.outside_learner is None and _is_outside_models(tensor):
            batch.outside_learner = f"{where()} takes a gradient for a tensor that does not come from the records"


def _is_outside_models(tensor: Tensor) -> bool:
    """Return whether `tensor` was computed without any wrapped model.

    That it has no tag does not show this: the sum of an empty selection of a model's rows has none either.
    """
    if tensor.grad_fn is None:
        return True
    return not any(hasattr(node, "tapped_rows") for node in history(tensor.grad_fn))


def _decisive_rows(tags: list[Tag]) -> Rows | None:
    """Return the rows by which a call's gradients are split: the records' own, and a guess only if there are none."""
    guessed = None
    for tag in tags:
        if not isinstance(tag, Rows):
            continue
        if not tag.guess:
            return tag
        if guessed is None:
            guessed = tag
    return guessed


def _route(call: CapturedCall, tags: list[Tag]) -> Any:
    """Make the call in the way that its arguments' `tags` allow."""
    scope = current.scope
    rows = _decisive_rows(tags)
    # A model's whole call on a part counts as one step of that part's treatment. So does any other call on a part.
    if rows is not None and rows.batch.part_of is not None and (scope is None or scope.batch is not rows.batch):
        return capture_on_part(call, lambda: _route_by_rows(call, tags, rows))
    return _route_by_rows(call, tags, rows)


def _route_by_rows(call: CapturedCall, tags: list[Tag], rows: Rows | None) -> Any:
    """Do `_route`, given the `_decisive_rows` of `tags`."""
    scope = current.scope
    batch = None
    if rows is not None:
        batch = rows.batch
    elif scope is not None:
        batch = scope.batch

    if call.func is pad_packed:
        return unpack(call)
    if call.func is torch.embedding_bag:
        result = embedding_bag(call, *call.args, **call.kwargs)
        if result is not None:
            return result
    # This comes before the test for mixed arguments, because its offsets depend on all records.
    if call.sources and (operator := grouped_operator(call.func)):
        result = capture_grouped_product(call, operator)
        if result is not None:
            return result
    if call.sources and is_expanding(call.func) and batch is not None and batch.size:
        return capture_expansion(call, batch)
    if not tags:
        if call.sources and batch is not None:
            result = _capture_with_guess(call, batch)
            if result is not NotImplemented:
                return result
        return _run_on_constants(call)
    if call.func in SEQUENCE_CALLS:
        return capture_sequence(call)
    if not call.sources or any(isinstance(tag, Mixed) for tag in tags):
        return run_uncaptured(call)

    name = next(iter(call.sources.values())).name
    call = out_of_place(call)
    for tag in tags:
        if isinstance(tag, Pooled):
            captured = capture_with_total(call, tag)
            return _run_as_mixed(call, captured) if isinstance(captured, Mixed) else captured
    assert rows is not None
    if scope is not None and scope.batch is not None and scope.batch.join_for_step(rows.batch) is None:
        reason = f"{where()} applies {name} to records from another batch"
        return _run_as_mixed(call, Mixed(reason))
    return _capture(call, rows)


def _run_as_mixed(call: CapturedCall, mixed: Mixed) -> Any:
    """Make the call, and tag its result as `Mixed`, so that a backward pass through it is refused."""
    result = run_uncaptured(call)
    written = call.args[0] if is_in_place(call.func) else result
    for out in tensors_in(written):
        tag = tag_of(out)
        # A declaration may replace an unknown tag, so that must not take the place of mixing that has been seen.
        would_hide_mixing = mixed.unknown and isinstance(tag, Mixed)
        if out.requires_grad and tag is not None and not would_hide_mixing:
            write_tag(out, mixed, where)
    return result


# --- Calls in which sources meet the records' rows ---


def _capture(call: CapturedCall, rows: Rows) -> Any:
    """Capture a call in which all tagged tensors have rows, by the first rule that accepts it."""
    if call.func in SEQUENCE_CALLS:
        return capture_sequence(call)
    if call.func in _LIKE_ANOTHER and not call.sources_among(call.args[0]):
        return call.run()
    is_one_record = rows.axis is None
    if is_one_record and not (is_in_place(call.func) and call.sources_among(call.args[0])):
        result = _capture_one_record(call, rows)
    elif call.func in _RULES and call.kwargs.get("out") is None:
        result = _apply_rule(call)
        if result is None:
            result = NotImplemented
    else:
        result = capture_broadcast(call)
    if result is NotImplemented:
        return record_by_record(call)
    return result


def _apply_rule(call: CapturedCall) -> Tensor | None:
    """Capture a call by its entry in `_RULES`. Return None if that declines it."""
    kwargs = {name: value for name, value in call.kwargs.items() if name != "out"}
    return _RULES[call.func](call, *call.args, **kwargs)


def _may_keep_factors(call: CapturedCall, rows: Rows) -> bool:
    """Return whether the rule for a call on one record might give factors that are worth keeping.

    On a device, their norm carries a bound. In a loop over the records, they spare a dense gradient for each.
    """
    if rows.guess or not (call.func in FACTORED_LAYERS or call.func in PRODUCTS):
        return False
    is_on_device = any(not source.tensor.is_cpu for source in call.sources.values())
    is_worth_it = is_on_device or rows.batch.part_of is not None
    # Sparse and complex operands are fine in a batch of one, but cannot be factors.
    return is_worth_it and all(tensor.layout is torch.strided and not tensor.is_complex() for tensor in call.tensors)


def _capture_one_record(call: CapturedCall, rows: Rows) -> Any:
    """Capture a call on one record. Its gradient is the ordinary one, unless a batch would treat it differently."""
    has_rule = call.func in _RULES and call.kwargs.get("out") is None
    if has_rule and (rows.batch.part_of is not None or not takes_ordinary_gradient(call, rows)):
        if _may_keep_factors(call, rows):
            result = _apply_rule(call)
            if result is not None:
                return result
        if may_use_fp16(call):
            return capture_widened(call, rows)
    if rows.batch.size > 1 and not rows.guess:
        # A selection holds just this record. Its gradient is kept as a part's, and so is not padded with zeros.
        rows = leading_rows(rows.batch.part([rows.only]))
    result = call.run(lambda source: spread_for_one_record(call, source, rows))
    # If the record gave only its shape or type, as in `weight.type_as(x)`, the result must remain a source.
    ignores_record = any(out.requires_grad and tag_of(out) is None for out in tensors_in(result))
    if ignores_record and not is_in_place(call.func):
        return run_uncaptured(call)
    return result


# --- Calls in which no tensor has a tag ---


def _capture_with_guess(call: CapturedCall, batch: Batch) -> Any:
    """Capture a call on a constant that seems to have a row for each record, as default position ids do.

    Return NotImplemented if there is no such constant, or if the call does not keep its rows. A guess that turns out
    to be wrong later costs time, but not exactness.
    """
    if batch.size == 1:
        # Position ids, or values that the model has read out of torch, would get guessed rows in a larger batch.
        has_left_torch = current.scope is not None and current.scope.escapes
        if call.func is torch.embedding or (call.func in _RULES and has_left_torch):
            return guess_for_one_record(call, batch)
    if batch.size <= 1:
        return NotImplemented

    constants, axis = _guessable_constants(call)
    constant = next((tensor for tensor in constants if tensor.shape[axis : axis + 1] == (batch.size,)), None)
    tracked_parameters = [tracked for source in call.sources.values() for tracked in source.tracked_parameters]
    if constant is None:
        if constants:
            # These constants do not follow the batch's size, so a later batch could match theirs only by chance.
            for tracked in tracked_parameters:
                tracked.guessable = False
        return NotImplemented
    # A guess that was made for this batch is made again, as a checkpoint's recomputation requires.
    if not all(tracked.guessable or id(tracked) in batch.guessed_for for tracked in tracked_parameters):
        return NotImplemented
    batch.guessed_for.update(map(id, tracked_parameters))

    # The tracer will see only the copy, and so would miss that a raw kernel has filled the constant.
    if origin_of(constant) is Origin.BLANK and constant.numel():
        note_unseen_fill()

    rows = leading_rows(batch, axis, guess=True)
    with untraced(), disable_torch_function():
        guessed = constant.clone(memory_format=torch.contiguous_format)
        # If the guess holds for a constant such as `arange(B)`, a record's result depends on its place in the batch.
        if batch.whole.piece and is_by_place(constant, rows, batch.whole):
            rows = rows.doubted(by_place(where()))
    set_tag(guessed, rows)

    def swap(tensor: Tensor) -> Tensor:
        return guessed if tensor is constant else tensor

    guessed_call = CapturedCall(call.func, substitute(swap, call.args), substitute(swap, call.kwargs), call.sources)
    result = _capture(guessed_call, rows)
    if all(isinstance(tag_of(out), Rows) for out in tensors_in(result)):
        return result
    return NotImplemented


def _guessable_constants(call: CapturedCall) -> tuple[list[Tensor], int]:
    """Return the arguments that may be given guessed rows, and the axis on which they would have them."""
    if call.func in SEQUENCE_CALLS:
        # Only the initial hidden state, which is [layers, B, H].
        initial_hidden = [] if is_packed(call) else tensors_in(call.args[1])[:1]
        return initial_hidden, 1
    has_rule = call.func in _RULES or is_broadcasting(call.func)
    if has_rule and not is_in_place(call.func):
        return [tensor for tensor in call.tensors if not tensor.requires_grad and not tensor.is_sparse], 0
    return [], 0


def _run_on_constants(call: CapturedCall) -> Any:
    """Make a call in which no record takes part. If it has sources, its result is a source in turn."""
    result = run_uncaptured(call)
    outputs = tensors_in(result)
    if call.sources and outputs and not any(out.numel() for out in outputs):
        # An empty selection of rows must send the parameters no gradient, yet a loss on it must allow `backward`.
        return substitute(_allow_backward, call.run())
    if call.func is torch.embedding and call.sources and call.args:
        note_lookup(result, *call.args[1:], **call.kwargs)
    return result


def _allow_backward(out: Tensor) -> Tensor:
    """Return `out`, with an autograd graph that leads to no parameter if it is an empty selection without one."""
    if origin_of(out) is Origin.EMPTY_SELECTION and out.is_floating_point() and not out.requires_grad:
        return out.requires_grad_().clone()
    return out
