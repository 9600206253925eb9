"""Finding out whether a model reads a value from one lone record, keeps it in Python, and uses it for the next.

A detector that divides its loss by a running mean of `count.item()` does. No tag can follow such a value.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.lone.reruns import CONTAINERS, Rerun, own_attributes
from dpgrad.tracing.state_writes import write_count
from dpgrad.tracing.storage import is_tagged

_REMEMBERS = (
    "{reader} reads values of a record out of torch, and the model keeps them for its next call, probably in {name!r}. "
    "One record then changes the gradients of later ones, which ε does not cover. Use a constant from public data in "
    "place of that running value."
)
# A difference counts if it is above this part of the results' norm, and this many times that of two equal runs.
_TOLERANCE = 1e-5
_ABOVE_CHANCE = 100


def attribute_marks(root: nn.Module) -> dict[str, Any]:
    """Return, for each attribute that could hold values without a tag, something that changes when it does."""
    marks = {}
    with disable_torch_function():
        for path, layer in root.named_modules():
            for name, value in own_attributes(layer).items():
                mark = _mark(value)
                if mark is not None:
                    marks[f"{path}.{name}" if path else name] = mark
    return marks


def _mark(value: Any) -> Any:
    if isinstance(value, (int, float, np.generic)):
        return repr(value)  # NaN does not equal itself.
    if isinstance(value, Tensor):
        return None if is_tagged(value) or value.is_inference() else (id(value), write_count(value))
    if type(value) is np.ndarray:
        return hash(value.tobytes())
    if type(value) in CONTAINERS:
        last = next(reversed(value.values() if isinstance(value, dict) else value), None)
        return len(value), id(last)
    return None


class MemoryWatch:
    """Watches one model. It tests the 1st, 2nd, 4th, 8th, ... call that reads values and changes an attribute."""

    def __init__(self) -> None:
        self._changes: Counter[str] = Counter()

    def remark(self, call: Rerun, marks_before: dict[str, Any]) -> str | None:
        """Return what the report must say about a `call` that has read values of its record, if anything."""
        marks = attribute_marks(call.scope.root)
        changed = [name for name, mark in marks.items() if mark != marks_before.get(name)]
        self._changes.update(changed)
        is_due = any(self._changes[name].bit_count() == 1 for name in changed)
        if not is_due or not _depends_on_earlier_call(call):
            return None
        return _REMEMBERS.format(reader=next(iter(call.scope.escapes)), name=changed[0])


def _depends_on_earlier_call(call: Rerun) -> bool:
    """Return whether the model's results on the record depend on the values that it was given in the call before."""
    versions = call.versions()
    if not versions:
        return False
    record, *others = versions
    runs = [call.results_after(earlier, record) for earlier in (record, record, *others)]
    baseline, repeated, *after_others = runs
    if baseline is None or repeated is None:
        return False
    with disable_torch_function():
        least = max(_TOLERANCE, _ABOVE_CHANCE * _distance(baseline, repeated))
        return any(run is not None and _distance(baseline, run) > least for run in after_others)


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Return the largest difference between two runs' results, as a part of that result's norm."""
    largest = 0.0
    for one, other in zip(first, second, strict=False):
        if one.shape != other.shape:
            return 1.0
        if one.is_floating_point() and one.layout is torch.strided:
            one, other = (each.cpu().double().nan_to_num(nan=0, posinf=0, neginf=0) for each in (one, other))
            largest = max(largest, float((one - other).norm() / one.norm().clamp(min=1e-30)))
    return largest
