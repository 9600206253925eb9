"""Whether records that were taken out of their batch have all been treated alike.

Code may take a batch apart, as in `[f(x) for x in batch]`, and put the results together again. If it does something
different to each part, the results depend on the records' places. So each part carries a *treatment*: a digest of the
operators, numbers and constants that have been applied to it.
"""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import origin_of
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import notes_on, start_in_slot, writes_to
from dpgrad.tracing.tags import Batch, Rows

_TREATMENT_KEY = "_dpgrad_treatment"
# These leave a record's values as they are, so it does not matter which records they are applied to.
_NEUTRAL = frozenset({"clone", TO_COPY, "constant_pad_nd", "copy", "cat"})
# How many of a constant's values go into a digest.
_SAMPLED_VALUES = 16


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


def treatment_of(tensor: Tensor) -> int:
    """Return a digest of what has been done to some records since they were taken out of their batch."""
    computed = notes_on(tensor).get(_TREATMENT_KEY, 0)
    writes = writes_to(tensor)
    first_entry = _first_entry(tensor)
    if writes or first_entry:
        return hash((computed, writes, first_entry))
    return computed


def treatment_by(call: Operation, inputs: list[Input], constants: list[Constant]) -> int:
    """Return the digest of a call's result on a part of a batch. Parts that were treated alike have the same."""
    input_treatments = tuple(treatment_of(given.tensor) for given in inputs)
    if call.operator.name in _NEUTRAL and inputs:
        return max(input_treatments)
    # Such as the axes of a `flip`.
    integer_lists = []
    for value in call.values.values():
        if type(value) is list and all(type(item) is int for item in value):
            integer_lists.append(tuple(value))
    fingerprints = map(_fingerprint, constants)
    return hash((call.operator.name, *call.numbers, *integer_lists, input_treatments, *fingerprints))


def write_treatment(call: Operation, inputs: list[Input], constants: list[Constant], target: Tensor) -> int:
    """Return the digest of a call that writes to `target`, which is a view of some records."""
    return hash((treatment_by(call, inputs, constants), _first_entry(target)))


def _fingerprint(constant: Constant) -> Any:
    """Return a constant's first values, or None if they say nothing about a treatment, as random values do not."""
    tensor = constant.tensor
    if origin_of(tensor) is not None or tensor.layout is not torch.strided:
        return None
    return tuple(tensor.flatten()[:_SAMPLED_VALUES].tolist())


def set_treatment(tensor: Tensor, treatment: int) -> None:
    """Give a digest to a tensor that has its storage to itself."""
    notes_on(tensor)[_TREATMENT_KEY] = treatment


def rejoins_unlike_parts(inputs: list[Input]) -> bool:
    """Return whether the parts of a batch that a call puts together were treated in different ways."""
    by_part: dict[Batch, list[tuple[int, bool]]] = {}
    for given in inputs:
        if isinstance(given.tag, Rows):
            treatment = (treatment_of(given.tensor), given.tensor.requires_grad)
            by_part.setdefault(given.tag.batch, []).append(treatment)
    distinct = {tuple(treatments) for treatments in by_part.values()}
    return len(distinct) > 1
