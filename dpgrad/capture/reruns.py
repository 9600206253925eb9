"""Running a model's call again on other records, and comparing what the runs return."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.devices import has_float64
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.record_lists import rearranged_lists, summarised_lists
from dpgrad.capture.repeatable import NoChance, leaving_no_trace
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.scope import Forward, Scale, Scope, current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, leading_rows
from dpgrad.tracing.unwinding import undoing

_LEFT_OVER = "a hook has kept a tensor from one of the runs in which dpgrad checks the numbers that the model reads"
# Two results differ if their distance is above this part of the first one's norm.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 5e-2

# Two values that are equal if the model treats each record on its own.
Pair = tuple[Tensor, Tensor]


def is_power_of_two(count: int) -> bool:
    """Return whether a check is due the `count`th time that there is a reason for it."""
    return count.bit_count() == 1


# --- Running the model again ---


class RepeatedCall(NamedTuple):
    """The call of a model that is being checked."""

    forward: Forward
    root: nn.Module
    batch: Batch
    arguments: Any
    #: The numbers by which the real call has scaled its records.
    scales: Sequence[Scale]


def _rearranged(tensor: Tensor, batch: Batch, records: Tensor) -> Tensor:
    """Return a copy of `tensor` in which record i has the values of `records[i]`.

    A tensor that does not have the batch's records in order along an axis is returned as it is.
    """
    rows = tag_of(tensor)
    if not isinstance(rows, Rows) or rows.axis is None or rows.owners is not None or not batch.join(rows.batch):
        return tensor
    split = tensor.unflatten(rows.axis, (-1, batch.size, rows.inner))
    picked = split.index_select(rows.axis + 1, records.to(tensor.device))
    copy = picked.reshape(tensor.shape).contiguous()
    set_tag(copy, rows.doubted(_LEFT_OVER))
    return follow(copy)


def _host_random_state() -> Any:
    """Return the state of Python's and NumPy's generators, in a form that `==` compares."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), repr(numpy_state[2:]), np.asarray(numpy_state[1]).tobytes()


def results_on(call: RepeatedCall, records: Tensor, scope: Scope | None = None) -> list[Tensor] | None:
    """Return the outputs for a batch of `records`, or None if they cannot be compared with another batch's.

    The model runs in `scope`, or in a new one.
    """
    numbers_before = current.numbers
    random_state_before = _host_random_state()
    # Each layer's own dict of attributes, and a copy of it.
    attributes = [(vars(layer), dict(vars(layer))) for layer in call.root.modules()]

    def put_back() -> None:
        current.numbers = numbers_before
        for now, before in attributes:
            now.update(before)

    with torch.no_grad(), leaving_no_trace(call.root), NoChance(), undoing(put_back):
        with disable_torch_function():
            arguments = map_tensors(lambda tensor: _rearranged(tensor, call.batch, records), call.arguments)
            arguments = rearranged_lists(arguments, call.batch, records.tolist(), _LEFT_OVER)
        try:
            result = call.forward(scope or Scope(call.root, call.batch, traced=True), arguments)
        except Exception:
            return None
        with disable_torch_function():
            outputs = find_tensors(summarised_lists(result, call.batch))
        # A tensor that a layer keeps, such as an auxiliary loss, is a result too.
        for now, before in attributes:
            for name, value in now.items():
                if value is not before.get(name) and isinstance(value, Tensor):
                    outputs.append(value)
        # If the model draws from Python or NumPy, the numbers that a record gets may depend on the other records.
        if _host_random_state() != random_state_before:
            return None
        if not all(_can_be_compared(output, call.batch) for output in outputs):
            return None
        return outputs


# --- Comparing the results ---


def _can_be_compared(output: Tensor, batch: Batch) -> bool:
    """Return whether an output either can be compared between runs, or need not be."""
    with disable_torch_function():
        must_be_compared = isinstance(tag_of(output), Rows) and output.is_floating_point()
        return not must_be_compared or comparable_tag(output, batch) is not None


def comparable_tag(output: Tensor, batch: Batch) -> Rows | Pooled | None:
    """Return the tag of an output that can be compared between runs: a total, or the batch's rows in order."""
    tag = tag_of(output)
    if tag is None and output.shape[:1] == (batch.size,):
        tag = leading_rows(batch)
    if not output.is_floating_point():
        return None
    if isinstance(tag, Pooled):
        return tag
    if output.ndim == 0 and isinstance(tag, Rows) and batch.size > 1:
        return Pooled("only one record has added to a total")
    if isinstance(tag, Rows) and tag.owners is None and tag.batch.size == batch.size:
        return tag
    return None


def _tolerance(root: nn.Module) -> float:
    has_narrow_weights = any(p.is_floating_point() and p.element_size() < 4 for p in root.parameters())
    device_types = filter(torch.amp.is_autocast_available, {"cpu", *(p.device.type for p in root.parameters())})
    if has_narrow_weights or any(map(torch.is_autocast_enabled, device_types)):
        return _HALF_PRECISION_TOLERANCE
    return _TOLERANCE


def in_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64: on its own device if that has the type, and otherwise on the CPU."""
    return tensor.double() if has_float64(tensor.device) else tensor.cpu().double()


def _finite_part(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, with zeros for NaNs and infinities.

    One such value, as in a masked logit, would otherwise hide the differences in all others.
    """
    return in_float64(tensor).nan_to_num(nan=0, posinf=0, neginf=0)


def any_differ(root: nn.Module, pairs: list[Pair]) -> bool:
    """Return whether the values in any pair differ by more than the model's rounding explains."""
    tolerance = _tolerance(root)
    finite_pairs = [(_finite_part(first), _finite_part(second)) for first, second in pairs]
    return any((first - second).norm() > tolerance * first.norm() for first, second in finite_pairs)
