"""Calls of a model on a part of a batch, and calls in which the model takes its batch apart.

A model's call is a function of its arguments. So it counts as one step of the part's treatment, whatever operators it
runs on a chunk of that size or on a record of that length.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_other_values, find_tensors
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.record_lists import are_ragged, record_lists
from dpgrad.tracing.factors import UNSCALED, Factor, Term, Terms, set_terms, terms_of
from dpgrad.tracing.likeness import difference, is_same_weight, multiplier, terms_for_all
from dpgrad.tracing.readings import leave_to_probe, tells_records_apart
from dpgrad.tracing.scales import divisors_of_all
from dpgrad.tracing.scope import Forward, Scope, where
from dpgrad.tracing.shares import Share, has_shares, part_of, set_shares, shares_in
from dpgrad.tracing.storage import is_all_entries, is_tagged, notes_on, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.treatments import UNTREATED, Treatment, set_treatment, treatment_by_call


def call_on_parts(forward: Forward, scope: Scope, arguments: Any) -> Any:
    """Return `forward(scope, arguments)`, a model's outermost call, which may be on a part or take its batch apart."""
    batch = scope.batch
    if batch is None:
        return forward(scope, arguments)
    treatment = UNTREATED
    if batch.whole.parts:
        with disable_torch_function(), untraced():
            scope.records_differ = any(map(are_ragged, record_lists(arguments, batch)))
            if batch.part_of is not None:
                batch.is_model_input = True
                treatment = _treatment_by_model(scope.root, arguments)
    result = forward(scope, arguments)
    if batch.whole.parts:
        with disable_torch_function(), untraced():
            _finish(scope, batch, treatment, arguments, result)
    return result


def _treatment_by_model(model: nn.Module, arguments: Any) -> Treatment:
    values = find_other_values(arguments)
    options = [value for value in values if type(value) in (bool, float)]
    integers = [value for value in values if type(value) is int]  # They may be sizes, which differ between parts.
    return treatment_by_call((id(model), model.training), find_tensors(arguments), options, integers)


def _finish(scope: Scope, batch: Batch, treatment: Treatment, arguments: Any, result: Any) -> None:
    """Give a model's `result` its treatment, and settle each loss in it that adds up all of the call's records."""
    is_probed = tells_records_apart(scope) and torch.is_grad_enabled()
    given_storages = {id(notes_on(tensor)) for tensor in find_tensors(arguments)}

    def is_new(out: Tensor) -> bool:
        return is_tagged(out) and id(notes_on(out)) not in given_storages

    def numbered(*numbers: int) -> Treatment:
        return treatment._replace(digest=hash((treatment.digest, *numbers)))

    in_lists = set()
    for list_number, items in enumerate(record_lists(result, batch)):
        scope.relies_on_probe |= is_probed
        for item in items:
            for number, out in enumerate(find_tensors(item)):
                in_lists.add(id(out))
                if is_new(out) and is_probed:
                    _treat(out, numbered(list_number, number))

    others = [out for out in find_tensors(result) if id(out) not in in_lists]
    for number, out in enumerate(others):
        tag = tag_of(out)
        if not is_new(out) or not isinstance(tag, (Rows, Pooled)) or not has_shares(out, tag):
            continue
        if part_of(tag) is batch:
            _treat(out, numbered(number))
        elif not ((isinstance(tag, Pooled) or out.ndim == 0) and _settle(out, tag, scope)):
            continue
        if batch.part_of is not None and _takes_lists(arguments):
            batch.readings.loss_scales |= _scales_of_all(terms_of(out), scope, batch.size)
            set_terms(out, _as_mean_or_sum(terms_of(out), batch, find_other_values(arguments)))
        if batch.part_of is not None and isinstance(tag_of(out), Pooled):
            set_shares(out, (Share(batch, numbered(number), terms_of(out)),))


def _treat(out: Tensor, treatment: Treatment) -> None:
    set_treatment(out, treatment)
    set_shares(out, None)


def _settle(loss: Tensor, tag: Rows | Pooled, scope: Scope) -> bool:
    """Make `loss` a total of all of `batch`, if its shares are alike or if the probe is to vouch for them.

    Return False if they are left for the step to judge, together with the loop's other losses.
    """
    batch = scope.batch
    assert batch is not None
    shares = shares_in(loss, tag)
    if shares is None or not is_all_entries(loss) or any(share.entry is not None for share in shares):
        return False
    if all(share.part is batch for share in shares):
        return True
    if difference(shares, batch) is not None and not (torch.is_grad_enabled() and leave_to_probe(scope)):
        return False
    of_whole = [term for share in shares if share.part is None for term in share.terms]
    if isinstance(tag, Rows):  # Only one record had anything to add.
        set_tag(loss, Pooled(f"{where()} adds up values of different records", doubt=tag.doubt))
    set_terms(loss, (*terms_for_all(shares, batch), *of_whole) or UNSCALED)
    set_shares(loss, None)
    return True


def _takes_lists(arguments: Any) -> bool:
    args, kwargs = arguments
    return any(isinstance(value, (list, tuple)) and find_tensors(value) for value in (*args, *kwargs.values()))


def _divides_by(factor: Factor, number: int) -> bool:
    return not isinstance(factor.value, Tensor) and is_same_weight(multiplier(factor), 1 / number)


def _scales_of_all(terms: Terms, scope: Scope, size: int) -> set[float]:
    """Return the numbers in `terms` that were applied to all `size` records, but for a mean's division."""
    factors = [factor for term in terms for factor in term.factors if not isinstance(factor.value, Tensor)]
    if size == 1:
        return {abs(multiplier(factor)) for factor in factors}
    applied = [1 / divisor for divisor in divisors_of_all(scope, size)]
    multipliers = {abs(multiplier(factor)) for factor in factors if not _divides_by(factor, size)}
    return {each for each in multipliers if any(is_same_weight(each, other) for other in applied)}


def _as_mean_or_sum(terms: Terms, chunk: Batch, given: list[Any]) -> Terms:
    """Return the `terms` of a model's loss on a `chunk` in a list, as a plain mean or sum of its records.

    The other factors may be the records' own, such as their numbers of boxes. They must not set two chunks apart, so
    the step compares only their `loss_scales`. A division by the whole batch's size stays if that was `given`.
    """
    whole_size = chunk.whole.size
    knows_whole_size = any(type(value) is int and value == whole_size for value in given)

    def simplified(term: Term) -> Term:
        if knows_whole_size and any(_divides_by(factor, whole_size) for factor in term.factors):
            return term._replace(factors=(Factor(whole_size, -1),))
        is_mean = term.means > 0 or any(_divides_by(factor, chunk.size) for factor in term.factors)
        return term._replace(means=int(is_mean), factors=())

    return tuple(map(simplified, terms))
