"""The tag of an operator's output, from the tags of its inputs."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dpgrad._base.torch_private import PACK_PADDED, TO_COPY
from dpgrad.tracing.axis_rules import AVERAGED, SUMMED, axis_rule, loss_reduction
from dpgrad.tracing.index_rules import SELECTION_RULES, UNKNOWN, sorted_rows
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.storage import SCRAMBLED
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, by_record, is_even

Where = Callable[[], str]

# Operators that are linear in all their tensors at once, and in any one of them.
_ADDITIVE = frozenset({"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", TO_COPY, "copy"})
_SCALING = frozenset({"mul", "dot", "mv"})


def _first_fault(call: Operation, inputs: list[Input], where: Where) -> Mixed | None:
    for given in inputs:
        if given.tag is SCRAMBLED:
            return Mixed(f"in {where()}, {SCRAMBLED.reason} before `{call.operator.name}`")
        if isinstance(given.tag, Mixed):
            return given.tag if call.operator.name in (TO_COPY, "clone") else replace(given.tag, concatenated=False)
    return None


def _after_pooling(call: Operation, inputs: list[Input], pooled: Pooled, where: Where) -> Tag:
    name = call.operator.name
    if name in _ADDITIVE:
        if all(isinstance(i.tag, Pooled) or (isinstance(i.tag, Rows) and not i.tensor.ndim) for i in inputs):
            return pooled if name in ("clone", TO_COPY) else Pooled(pooled.reason)
    elif len(inputs) == 1 and name in _SCALING:
        return Pooled(pooled.reason)
    elif name == "div" and call.get("rounding_mode") is None and isinstance(inputs[0].tag, Pooled):
        # A total to which every record adds the same is the divisor of an ordinary mean.
        terms = getattr(inputs[-1].tag, "terms", None)
        if inputs[0].name == "self" and (len(inputs) == 1 or (terms is not None and bool((terms == terms[0]).all()))):
            return Pooled(pooled.reason)
    return Mixed(f"{pooled.reason}, and `{name}` in {where()} makes that total affect each record's gradient")


def divisors_of(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return how much each class index in `target` counts in the divisor of torch's mean cross-entropy."""
    counted = target != ignore_index
    return counted if weight is None else weight[torch.where(counted, target, 0).long()] * counted


def uneven_divisors(loss: str, weighted: bool) -> Mixed:
    """Return the tag of a mean cross-entropy to whose divisor the records add different amounts."""
    return Mixed(
        f"the loss `{loss}` divides by the whole batch's total of {'class weights' if weighted else 'tokens'}, so each "
        "record rescales the others (dpgrad.per_record_cross_entropy averages within each record)"
    )


def _has_even_divisors(call: Operation, terms: Rows) -> bool:
    """Return whether every record adds the same to the divisor of a mean loss whose terms have the rows `terms`."""
    if not call.operator.name.startswith("nll_loss"):
        return True
    divisors = divisors_of(call.get("target"), call.get("weight"), call.get("ignore_index"))
    totals = by_record(divisors, terms).flatten(1).sum(1)
    return bool((totals == totals[0]).all())


def _by_axis(call: Operation, inputs: list[tuple[Input, Rows]], out: Tensor, where: Where) -> Tag:
    name = call.operator.name
    rule = axis_rule(name, call.operator.pointwise)
    if rule is None:
        return Mixed(f"{where()} calls `{name}`, and dpgrad cannot tell whether that keeps records apart", unknown=True)
    joined: Rows | None = None
    reduction = loss_reduction(call)
    for given, rows in inputs:
        axis = None if rows.axis is None else rule(call, given, rows.axis, out)
        # A shortened axis has kept some records and dropped others.
        if axis is None or (
            axis >= 0 and not reduction and (axis >= out.ndim or out.shape[axis] % (rows.inner * rows.slots))
        ):
            return Mixed(f"`{name}` in {where()} works across the axis that holds the records")
        joined = rows.on(axis) if joined is None else joined.join(rows.on(axis))
        if joined is None:
            return Mixed(f"`{name}` in {where()} combines values of different records")
    assert joined is not None
    if reduction == AVERAGED and not _has_even_divisors(call, joined):
        return uneven_divisors("nll_loss", call.get("weight") is not None)
    joined = joined.on(reduction) if reduction else joined
    if joined.axis == AVERAGED and not is_even(joined):
        return Mixed(f"`{name}` in {where()} divides by a number of rows that differs between records")
    if joined.axis in (SUMMED, AVERAGED):
        given, rows = inputs[0]
        counts = name == "sum" and not out.ndim and not given.tensor.requires_grad
        terms = by_record(given.tensor, rows).flatten(1).sum(1) if counts else None
        return Pooled(f"`{name}` in {where()} adds up values of different records", terms)
    return joined


def _single_record(inputs: list[Input]) -> Rows | None:
    """Return the inputs' common tag if all of them come from one and the same record."""
    joined: Rows | None = None
    for given in inputs:
        if not isinstance(given.tag, Rows) or given.tag.axis is not None:
            return None
        joined = given.tag if joined is None else joined.join(given.tag)
        if joined is None:
            return None
    return joined


def output_tag(call: Operation, inputs: list[Input], outputs: list[Tensor], position: int, where: Where) -> Tag | None:
    """Return the tag of `outputs[position]`. `where` names the running layer."""
    name, out = call.operator.name, outputs[position]
    single = _single_record(inputs)
    if single is not None and (single.batch.size <= 1 or ("source" not in call.values and "values" not in call.values)):
        return single
    if not out.numel() or (name == PACK_PADDED and position):
        return None
    if name in SELECTION_RULES and (tag := SELECTION_RULES[name](call, inputs, out)) is not UNKNOWN:
        return tag
    if name == "sort" and not position and (tag := sorted_rows(call, inputs[0], outputs[1])) is not UNKNOWN:
        return tag
    if fault := _first_fault(call, inputs, where):
        return fault
    for given in inputs:
        if isinstance(given.tag, Pooled):
            return _after_pooling(call, inputs, given.tag, where)
    if name in ("add", "sub") and not out.ndim:
        # Each term is one record's, as when two selections hold one record each.
        return Pooled(f"`{name}` in {where()} adds up values of different records")
    if name in SELECTION_RULES:
        return single or Mixed(f"`{name}` in {where()} moves values between the rows of different records")
    return _by_axis(call, [(given, given.tag) for given in inputs if isinstance(given.tag, Rows)], out, where)
