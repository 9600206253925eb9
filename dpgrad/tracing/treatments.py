"""Whether records that were taken out of their batch have all been treated alike.

Code may take a batch apart, as in `[f(x) for x in batch]`, and put the results together again. If it does something
different to each part, the results depend on the records' places. So each part carries a *treatment*: a record of the
operators, numbers and constants that have been applied to it. `likeness.py` compares them.
"""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import origin_of
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import notes_on, start_in_slot, tag_of, writes_to
from dpgrad.tracing.tags import is_private

_TREATMENT_KEY = "_dpgrad_treatment"
_SOURCE_KEY = "_dpgrad_source"
_sources = count(1)
# These leave a record's values as they are, so it does not matter which records they are applied to.
_NEUTRAL = frozenset({"clone", TO_COPY, "constant_pad_nd", "copy", "cat"})
# A part of one record is added up by other calls than a larger one. So these are no steps, and nor is arithmetic on a
# single number. What they do to a loss shows in its factors.
_GATHERING = frozenset({"sum", "mean", "stack"})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "neg", "mul", "div"})
# How many of a constant's values go into a digest.
_SAMPLED_VALUES = 16


class Step(NamedTuple):
    """One call on a part, described by nothing that follows from the part's sizes."""

    name: Hashable
    numbers: tuple[Hashable, ...]
    has_gradient: bool


class Treatment(NamedTuple):
    """What has been done to a part of a batch."""

    #: A digest of all calls in order, with their numbers and constants. It may differ between parts of other sizes.
    digest: int
    #: The calls in no order. They are the same for parts of any size.
    steps: frozenset[Step]
    #: The latest multiplications by numbers. They show in a loss's factors, unless another call follows and hides them.
    scales: frozenset[Step] = frozenset()


UNTREATED = Treatment(0, frozenset())


def _first_entry(tensor: Tensor) -> tuple[int, ...] | None:
    """Return at which of its records' entries a view begins, which tells `x[0, 1]` from `x[0, 2]`.

    Return None if it begins at the first. Do so too in a model that has read the records, which the probe checks.
    """
    if current.scope is not None and current.scope.escapes:
        return None
    start = start_in_slot(tensor)
    if start is None or not any(start):
        return None
    return start


def _source_of(tensor: Tensor) -> int:
    """Return a number that tells apart the whole batch's tensors that have gradients, given a view of one."""
    return notes_on(tensor).setdefault(_SOURCE_KEY, next(_sources)) if tensor.requires_grad else 0


def treatment_of(tensor: Tensor, of_all_records: bool = False) -> Treatment:
    """Return what has been done to some records since they were taken out of their batch.

    With `of_all_records`, they are about to be taken out of `tensor`.
    """
    computed: Treatment | None = notes_on(tensor).get(_TREATMENT_KEY)
    if computed is None:
        source = _source_of(tensor) if of_all_records or start_in_slot(tensor) is not None else 0
        computed = Treatment(source, frozenset({Step(source, (), True)})) if source else UNTREATED
    writes = writes_to(tensor)
    first_entry = _first_entry(tensor)
    if writes or first_entry:
        steps = computed.steps | {Step("view", (writes, first_entry), tensor.requires_grad)}
        return Treatment(hash((computed.digest, writes, first_entry)), steps, computed.scales)
    return computed


def _after(earlier: list[Treatment], details: tuple[Any, ...], step: Step | None, keeps_factors: bool) -> Treatment:
    """Return the treatment of a call's result, given those of its inputs. `details` has all else that matters."""
    digest = hash((details, *(each.digest for each in earlier)))
    steps = frozenset().union(*(each.steps for each in earlier), () if step is None else (step,))
    scales = frozenset().union(*(each.scales for each in earlier))
    return Treatment(digest, steps, scales) if keeps_factors else Treatment(digest, steps | scales)


def _starts_a_total(call: Operation, inputs: list[Input], constants: list[Constant]) -> bool:
    """Return whether a call adds a single zero, as Python's `sum` does to the first record alone."""
    if call.operator.name != "add" or len(inputs) != 1 or call.get("alpha") != 1:
        return False
    if not constants:
        return bool(call.get("other") == 0)
    return constants[0].tensor.numel() == 1 and _fingerprint(constants[0].tensor) == (0,)


def treatment_by(call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor) -> Treatment:
    """Return the treatment of a call's result `out` on a part of a batch."""
    name = call.operator.name
    earlier = [treatment_of(given.tensor) for given in inputs]
    if inputs and (name in _NEUTRAL or _starts_a_total(call, inputs, constants)):
        return _after(earlier, (), None, keeps_factors=True)._replace(digest=max(each.digest for each in earlier))
    # Such as the axes of a `flip`.
    integer_lists = []
    for value in call.values.values():
        if type(value) is list and all(type(item) is int for item in value):
            integer_lists.append(tuple(value))
    fingerprints = [_fingerprint(constant.tensor) for constant in constants]
    details = (name, *call.numbers, *integer_lists, *fingerprints)

    # In a call that is not elementwise, an integer may be the size of the part.
    numbers: list[Hashable] = [number for number in call.numbers if call.operator.pointwise or type(number) is float]
    # Which row of a table is used does not follow from a size, though the values of a constant may.
    numbers += [("offset", tensor.storage_offset()) for _, tensor in constants if _is_row_of_table(tensor)]
    step = Step(name, tuple(numbers), any(given.tensor.requires_grad for given in inputs))
    if name in ("mul", "div") and step.has_gradient and [given.name for given in inputs] == ["self"]:
        scaled = _after(earlier, details, None, keeps_factors=True)
        return scaled._replace(scales=scaled.scales | {step})
    if name in _GATHERING or (name in _ARITHMETIC and out.ndim == 0):
        return _after(earlier, details, None, keeps_factors=True)
    return _after(earlier, details, step, keeps_factors=name in ("add", "sub", "neg"))


def treatment_by_call(
    name: Hashable, tensors: list[Tensor], options: Sequence[Hashable], details: Sequence[Hashable] = ()
) -> Treatment:
    """Return the treatment of the results of a layer or a model, known by `name`, that has run on `tensors`.

    `options` are compared between all parts, and `details` only between parts of the same sizes.
    """
    earlier = [treatment_of(tensor) for tensor in tensors if is_private(tag_of(tensor))]
    fingerprints = [_fingerprint(tensor) for tensor in tensors if not is_private(tag_of(tensor))]
    step = Step(name, tuple(options), has_gradient=True)
    return _after(earlier, (name, *options, *details, *fingerprints), step, keeps_factors=False)


def write_treatment(call: Operation, inputs: list[Input], constants: list[Constant], target: Tensor) -> int:
    """Return the digest of a call that writes to `target`, which is a view of some records."""
    digest = hash((treatment_by(call, inputs, constants, target).digest, _first_entry(target)))
    scope = current.scope
    if scope is None or not scope.records_differ:
        return digest
    # Records of different sizes may rightly get different writes. The probe tells that from a difference by place.
    first_digest = scope.first_writes.setdefault(id(notes_on(target)), digest)
    scope.relies_on_probe |= digest != first_digest
    return first_digest


def _is_row_of_table(constant: Tensor) -> bool:
    """Return whether a constant that is not random is a view which begins inside a larger tensor, as `table[i]` is."""
    return origin_of(constant) is None and constant.layout is torch.strided and constant.storage_offset() > 0


def _fingerprint(constant: Tensor) -> Any:
    """Return a constant's first values, or None if they say nothing about a treatment, as random values do not."""
    if origin_of(constant) is not None or constant.layout is not torch.strided or not constant.numel():
        return None
    while constant.ndim > 1 and constant[0].numel() >= _SAMPLED_VALUES:
        constant = constant[0]  # Flattening all of a transposed weight would copy it.
    return tuple(constant.flatten()[:_SAMPLED_VALUES].tolist())


def set_treatment(tensor: Tensor, treatment: Treatment) -> None:
    """Give a treatment to a tensor that has its storage to itself."""
    notes_on(tensor)[_TREATMENT_KEY] = treatment
