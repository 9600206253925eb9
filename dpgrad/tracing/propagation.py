"""The tag of an operator's output, from the tags of its inputs."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dpgrad._base.torch_private import PACK_PADDED, TO_COPY
from dpgrad.tracing.advice import is_called_by_monai
from dpgrad.tracing.axis_rules import AVERAGED, SUMMED, axis_rule, loss_reduction
from dpgrad.tracing.common_entries import without_common_entries
from dpgrad.tracing.device_rules import FUSED_RNNS, rnn_rows
from dpgrad.tracing.grouped_products import GROUPED_PRODUCTS, grouped_rows
from dpgrad.tracing.index_rules import SELECTION_RULES, moved_whole_rows, sorted_rows
from dpgrad.tracing.joined_rows import LARGEST_INDEX
from dpgrad.tracing.joining_rules import records_among_constants
from dpgrad.tracing.known_values import known_values
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.row_matching import UNKNOWN
from dpgrad.tracing.storage import SCRAMBLED
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, by_record, is_even

#: Names the running layer. It is called only when a message needs the name.
Where = Callable[[], str]

# Operators that are linear in all their tensors at once.
_ADDITIVE = frozenset({"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", TO_COPY, "copy"})
# Operators that are linear in any one of their tensors.
_SCALING = frozenset({"mul", "dot", "mv"})
# Operators whose output is their input, element for element.
_COPIES = ("clone", TO_COPY)
# Operators that count how often each value occurs in their input.
_COUNTING = ("histc", "bincount")
_MOST_ASSUMPTIONS = 64


def _inherited_mixing(call: Operation, inputs: list[Input], where: Where) -> Mixed | None:
    """Return the tag that the output gets from the first input that is mixed, or None if none is."""
    for given in inputs:
        if given.tag is SCRAMBLED:
            return Mixed(f"in {where()}, {SCRAMBLED.reason} before `{call.operator.name}`")
        if isinstance(given.tag, Mixed):
            if given.tag == LARGEST_INDEX and any(other.tag != LARGEST_INDEX for other in inputs):
                # The result is more than a size, so it must not be read as one.
                return Mixed(f"`{call.operator.name}` in {where()} computes with the largest index of the whole batch")
            if call.operator.name in _COPIES:
                return given.tag
            return replace(given.tag, concatenated=False)
    return None


def _without_rule(call: Operation, where: Where) -> Mixed:
    """Return the tag of a result of an operator that has no rule."""
    operator = call.operator
    reason = f"{where()} calls `{operator.name}`, and dpgrad cannot tell whether that keeps records apart"
    if operator.full_name.startswith("aten::"):
        declare = "call it in a layer without trainable parameters, declare that with dpgrad.keeps_records_apart"
    else:
        declare = f'declare that with dpgrad.keeps_records_apart("{operator.full_name}")'
    remedy = f"If it does, {declare}, and test it with dpgrad.verify. {ONE_BY_ONE}"
    return Mixed(reason, unknown=True, remedy=remedy)


def _is_one_records_number(given: Input) -> bool:
    """Return whether `given` has no axes, or is the [1] loss of a part with a single record."""
    if not isinstance(given.tag, Rows):
        return False
    return given.tensor.ndim == 0 or (given.tensor.numel() == 1 and given.tag.batch.part_of is not None)


def _is_loss_term(given: Input) -> bool:
    """Return whether `given` may be added to a total: it is a total too, or one number from one record."""
    return isinstance(given.tag, Pooled) or _is_one_records_number(given)


def _is_plain_division(call: Operation, inputs: list[Input]) -> bool:
    """Return whether a `div` divides a total by a constant, or by a total to which every record adds the same.

    The second is the divisor of an ordinary mean.
    """
    dividend = inputs[0]
    if call.get("rounding_mode") is not None or dividend.name != "self" or not isinstance(dividend.tag, Pooled):
        return False
    if len(inputs) == 1:
        return True
    divisor = inputs[-1].tag
    if not isinstance(divisor, Pooled) or divisor.terms is None:
        return False
    return bool((divisor.terms == divisor.terms[0]).all())


def _tag_after_pooling(call: Operation, inputs: list[Input], pooled: Pooled, where: Where) -> Tag:
    """Return the tag of a call on the total `pooled`. Adding and scaling keep it a total, and anything else mixes."""
    name = call.operator.name
    if name in _ADDITIVE:
        is_linear = all(map(_is_loss_term, inputs))
    elif name in _SCALING:
        is_linear = len(inputs) == 1
    else:
        is_linear = name == "div" and _is_plain_division(call, inputs)

    if not is_linear:
        return Mixed(f"{pooled.reason}, and `{name}` in {where()} makes that total affect each record's gradient")
    if name in _COPIES:
        return pooled
    totals = [given.tag for given in inputs if isinstance(given.tag, Pooled)]
    assumptions = dict.fromkeys(assumption for total in totals for assumption in total.assumptions)
    # Each record's term is no longer known. A running total of many steps' losses keeps only the latest assumptions.
    return Pooled(pooled.reason, assumptions=tuple(assumptions)[-_MOST_ASSUMPTIONS:])


def divisors_of(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return how much each class index in `target` counts in the divisor of torch's mean cross-entropy."""
    is_counted = target != ignore_index
    if weight is None:
        return is_counted
    valid_classes = torch.where(is_counted, target, 0).long()
    return weight[valid_classes] * is_counted


def uneven_divisors(loss: str, weighted: bool) -> Mixed:
    """Return the tag of a mean cross-entropy to whose divisor the records add different amounts."""
    counted = "class weights" if weighted else "tokens"
    # The hint is a part of the reason, since a device's late check keeps only that.
    hint = "dpgrad.per_record_cross_entropy averages within each record"
    if weighted and is_called_by_monai():
        hint = (
            "in place of MONAI's DiceCELoss(weight=w), use DiceFocalLoss(weight=w), or add "
            "dpgrad.per_record_cross_entropy(logits, labels.squeeze(1).long(), w) to DiceLoss(weight=w)"
        )
    return Mixed(
        f"the loss `{loss}` divides by the whole batch's total of {counted}, so each "
        f"record rescales the others ({hint})"
    )


def _has_even_divisors(call: Operation, term_rows: Rows) -> bool:
    """Return whether every record adds the same to the divisor of a mean loss whose terms have `term_rows`."""
    if not call.operator.name.startswith("nll_loss"):
        return True
    divisors = divisors_of(call.get("target"), call.get("weight"), call.get("ignore_index"))
    totals = by_record(divisors, term_rows).flatten(1).sum(1)
    return bool((totals == totals[0]).all())


def _tag_by_axis_rule(call: Operation, inputs: list[tuple[Input, Rows]], out: Tensor, where: Where) -> Tag:
    """Return the tag of `out` by the operator's axis rule. All inputs must send their rows to the same place."""
    name = call.operator.name
    rule = axis_rule(name, call.operator.pointwise)
    if rule is None:
        return _without_rule(call, where)

    reduction = loss_reduction(call)
    joined: Rows | None = None
    for given, rows in inputs:
        out_axis = None if rows.axis is None else rule(call, given, rows.axis, out)
        is_shortened = False
        if out_axis is not None and out_axis >= 0 and reduction is None:
            # A shortened axis has kept some records and dropped others.
            is_shortened = out_axis >= out.ndim or out.shape[out_axis] % (rows.inner * rows.slots) != 0
        if out_axis is None or is_shortened:
            return Mixed(f"`{name}` in {where()} works across the axis that holds the records")
        out_rows = rows.on(out_axis)
        joined = out_rows if joined is None else joined.join(out_rows)
        if joined is None:
            return Mixed(f"`{name}` in {where()} combines values of different records")
    assert joined is not None

    if reduction == AVERAGED and not _has_even_divisors(call, joined):
        return uneven_divisors("nll_loss", call.get("weight") is not None)
    if reduction is not None:
        joined = joined.on(reduction)
    if joined.axis == AVERAGED and not is_even(joined):
        return Mixed(f"`{name}` in {where()} divides by a number of rows that differs between records")
    if joined.axis not in (SUMMED, AVERAGED):
        return joined

    # A count may become a divisor, which is allowed only if every record adds the same. So its terms are kept.
    given, rows = inputs[0]
    is_count = name == "sum" and out.ndim == 0 and not given.tensor.requires_grad
    terms = _terms_of_count(given.tensor, rows) if is_count else None
    return Pooled(f"`{name}` in {where()} adds up values of different records", terms)


def _terms_of_count(counted: Tensor, rows: Rows) -> Tensor:
    """Return each record's part of `counted.sum()`. It is on the host if that knows the values."""
    values = known_values(counted)
    return by_record(counted if values is None else values, rows).flatten(1).sum(1)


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


def _may_take_offsets(call: Operation, inputs: list[Input]) -> bool:
    """Return whether a custom operator is given no mixed tensor but integers, which may only say where records lie."""
    if "::" not in call.operator.name or call.operator.pointwise:
        return False
    has_rows = any(isinstance(given.tag, Rows) for given in inputs)
    return has_rows and all(isinstance(given.tag, Rows) or not given.tensor.is_floating_point() for given in inputs)


def output_tag(call: Operation, inputs: list[Input], outputs: list[Tensor], position: int, where: Where) -> Tag | None:
    """Return the tag of `outputs[position]`. `where` names the running layer."""
    name = call.operator.name
    out = outputs[position]

    if name == "stack" and (rows := records_among_constants(call, inputs, out)) is not None:
        return rows

    single = _single_record(inputs)
    if single is not None:
        # An indexed write may put the record into a target that has rows for the others too, so its rule comes first.
        is_indexed_write = "source" in call.values or "values" in call.values
        if single.batch.size <= 1 or not is_indexed_write:
            return single

    is_batch_sizes = name == PACK_PADDED and position > 0
    if not out.numel() or is_batch_sizes:
        return None

    # These rules come before the check for mixed inputs, because a permutation may itself be mixed.
    if name in SELECTION_RULES:
        tag = SELECTION_RULES[name](call, inputs, out)
        if tag is not UNKNOWN:
            return tag
    if name in FUSED_RNNS:
        tag = rnn_rows(call, inputs, position)
        if tag is not UNKNOWN:
            return tag
    if name in ("gather", "scatter", "scatter_add"):
        tag = moved_whole_rows(call, inputs, out)
        if tag is not UNKNOWN:
            return tag
    if name in GROUPED_PRODUCTS:
        tag = grouped_rows(call, inputs, where)
        if tag is not UNKNOWN:
            return tag
    if name == "sort" and position == 0:
        tag = sorted_rows(inputs[0], *outputs)
        if tag is not UNKNOWN:
            return tag

    mixed = _inherited_mixing(call, inputs, where)
    if mixed is not None and _may_take_offsets(call, inputs):
        return _without_rule(call, where)
    if mixed is not None:
        return mixed
    for given in inputs:
        if isinstance(given.tag, Pooled):
            return _tag_after_pooling(call, inputs, given.tag, where)

    if name in ("add", "sub") and all(map(_is_one_records_number, inputs)) and out.numel() == 1:
        # Each term is one record's, as when two selections hold one record each.
        return Pooled(f"`{name}` in {where()} adds up values of different records")
    if name in SELECTION_RULES:
        if single is not None:
            return single
        return Mixed(f"`{name}` in {where()} moves values between the rows of different records")
    if name in _COUNTING:
        return Mixed(f"`{name}` in {where()} counts over the whole batch, as a router's auxiliary loss does")
    if call.operator.pointwise and len(inputs) > 1:
        inputs = without_common_entries(inputs)
    inputs_with_rows = [(given, given.tag) for given in inputs if isinstance(given.tag, Rows)]
    return _tag_by_axis_rule(call, inputs_with_rows, out, where)
