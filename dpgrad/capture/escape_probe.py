"""Checking that numbers which a model reads out of torch carry no record into another's result.

The sizes of records that come in lists are such numbers too. No tag can follow any of them. So the model is run
again on rearranged batches, and its results are compared.
"""

import random
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.devices import has_float64
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.record_lists import has_loose_records, rearranged_lists, summarised_lists
from dpgrad.capture.repeatable import NoChance, leaving_no_trace
from dpgrad.capture.traced_tensors import follow
from dpgrad.errors import DpgradError
from dpgrad.tracing.filling import Filling
from dpgrad.tracing.joined_rows import Offsets
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.scope import Forward, Scope, current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, by_record, leading_rows
from dpgrad.tracing.unwinding import undoing

_READS = "reads values of the batch out of torch, as .item(), .tolist(), .numpy() and raw kernels do"
_MEASURES = "handles each record by its own sizes or values"
_PADS = (
    "pads images to a size that follows the largest in the batch, so one record may change the others' gradients "
    "(give all images one size)"
)
_LEFT_OVER = "a hook has kept a tensor from one of the runs in which dpgrad checks the numbers that the model reads"
# Two results differ if their distance is above this part of the first one's norm.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 5e-2

# Two values that are equal if the model treats each record on its own.
_Pair = tuple[Tensor, Tensor]


class Probe:
    """Checks one model, by replacing each half of a batch with copies from the other and comparing the results.

    That takes ten more forward passes, so it is done the 1st, 2nd, 4th, 8th, ... time that a layer reads.
    """

    def __init__(self) -> None:
        #: For each layer, the number of calls with gradients in which it has read values of the records.
        self._reads: Counter[str] = Counter()

    def check(self, forward: Forward, scope: Scope, arguments: Any, may_rerun: bool) -> str | None:
        """Check the call that `scope` describes, if a check is due. Raise if one record changes another's results.

        Return a doubt if a check is due and cannot be made, or if the results depend on a record's place.
        """
        if scope.batch is None or scope.batch.records < 2:  # Copies of one record would pass any check.
            return None
        readers = list(scope.escapes) or [f"the model ({type(scope.root).__name__})"]
        layers = ", ".join(readers)
        reads = _READS if scope.escapes else _MEASURES
        if not torch.is_grad_enabled():
            # Running the model again could change its arguments, such as the cache in text generation.
            were_checked = all(self._reads[layer] > 0 for layer in scope.escapes)
            if were_checked:
                return None
            return f"{layers} {reads}, in a call without gradients, which is not run again"
        padded = [canvas for canvas in scope.canvases if canvas.smallest_record() is not None]
        if padded:
            readers.append(_PADS)  # It has a count of its own, so the first batch of unequal images is checked.
        self._reads.update(readers)
        is_due = any(_is_power_of_two(self._reads[layer]) for layer in readers)
        if not is_due:
            return None
        # Records of different sizes are no reason for doubt by themselves, if the check cannot be made.
        is_needed = bool(scope.escapes or padded) or scope.relies_on_probe
        with disable_torch_function():
            is_loose = has_loose_records(arguments, scope.batch)
        if is_loose and (scope.relies_on_probe or padded):
            return f"{layers} {reads}, and they cannot be rearranged to test that, unless they are in lists in order"
        if not is_needed and (is_loose or not may_rerun or _has_joined_rows(arguments)):
            return None
        if not may_rerun:
            return f"{layers} {reads}, and under fully_shard the model cannot be run again to see what becomes of them"
        if _has_joined_rows(arguments):
            return f"{layers} {reads}, and a batch of graphs or of unequal rows cannot be rearranged to test that"
        call = _RepeatedCall(forward, scope.root, scope.batch, arguments)
        mixes = _mixes_records(call)
        if mixes is None and not is_needed:
            return None
        if mixes is None:
            return f"{layers} {reads}, and the model's results cannot be compared when it is run again"
        if mixes:
            self._reads.clear()  # So that the next call is checked, and refused, as well.
            raise DpgradError(
                f"{layers} {reads}, and through them one record changes the results of others. A loss that is divided "
                "by a count over the whole batch does that, and so does padding to the batch's largest record if it is "
                "not masked. Compute them within each record or from public data, and pad to a fixed size. "
                f"{ONE_BY_ONE}"
            )
        if padded and _padding_follows_batch(call, scope.canvases, padded[0].smallest_record()):
            return f"{layers} {_PADS}"
        if _depends_on_place(call):
            return f"{layers} {reads}, and a record's results change with its place in the batch"
        return None


def _has_joined_rows(arguments: Any) -> bool:
    """Return whether an argument has a joined batch's unequal rows, or its indices."""
    with disable_torch_function():
        tags = [tag_of(tensor) for tensor in find_tensors(arguments)]
    joined = [tag for tag in tags if isinstance(tag, Rows) and tag.batch.row_counts is not None]
    return any(rows.axis is None or rows.owners is not None or isinstance(rows.doubt, Offsets) for rows in joined)


def _is_power_of_two(count: int) -> bool:
    return count.bit_count() == 1


# --- Running the model again ---


class _RepeatedCall(NamedTuple):
    """The call of a model that is being checked."""

    forward: Forward
    root: nn.Module
    batch: Batch
    arguments: Any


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


def _results(call: _RepeatedCall, records: Tensor, scope: Scope | None = None) -> list[Tensor] | None:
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
        return not must_be_compared or _comparable_tag(output, batch) is not None


def _comparable_tag(output: Tensor, batch: Batch) -> Rows | Pooled | None:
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


def _in_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64: on its own device if that has the type, and otherwise on the CPU."""
    return tensor.double() if has_float64(tensor.device) else tensor.cpu().double()


def _finite_part(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, with zeros for NaNs and infinities.

    One such value, as in a masked logit, would otherwise hide the differences in all others.
    """
    return _in_float64(tensor).nan_to_num(nan=0, posinf=0, neginf=0)


def _any_differ(root: nn.Module, pairs: list[_Pair]) -> bool:
    """Return whether the values in any pair differ by more than the model's rounding explains."""
    tolerance = _tolerance(root)
    finite_pairs = [(_finite_part(first), _finite_part(second)) for first, second in pairs]
    return any((first - second).norm() > tolerance * first.norm() for first, second in finite_pairs)


def _padding_follows_batch(call: _RepeatedCall, canvases: list[Filling], smallest: int) -> bool:
    """Return whether the model pads its `smallest` image to another size among copies of itself.

    What more padding adds to a loss can be too little to measure while the model is untrained.
    """
    scope = Scope(call.root, call.batch, traced=True)
    place = call.batch.positions.index(smallest) if smallest in call.batch.positions else 0
    _results(call, torch.full((call.batch.size,), place, device="cpu"), scope)
    return [canvas.shape for canvas in scope.canvases] != [canvas.shape for canvas in canvases]


def _depends_on_place(call: _RepeatedCall) -> bool:
    """Return whether moving each record on by one place changes its results."""
    in_order = torch.arange(call.batch.size, device="cpu")
    moved_on = in_order.roll(1)
    original_outputs = _results(call, in_order) or []
    moved_outputs = _results(call, moved_on) or []
    with disable_torch_function():
        pairs = []
        for original, moved in zip(original_outputs, moved_outputs, strict=False):
            if original.shape != moved.shape:
                continue
            tag = _comparable_tag(original, call.batch)
            if isinstance(tag, Rows):
                pairs.append((by_record(original, tag).roll(1, 0), by_record(moved, tag)))
            elif isinstance(tag, Pooled):
                pairs.append((original, moved))
        return _any_differ(call.root, pairs)


def _mixes_records(call: _RepeatedCall) -> bool | None:
    """Return whether one record changes another's results, or None if the runs cannot be compared."""
    size = call.batch.size
    half = size // 2
    in_order = torch.arange(size, device="cpu")
    is_in_front = in_order < half
    from_other_half = torch.where(is_in_front, in_order + half, in_order % half)
    # Two halves may happen to have the same total, so each is also replaced by copies of one record.
    copies_of_one = torch.where(is_in_front, size - 1, 0)
    findings = [_halves_interact(call, from_other_half), _halves_interact(call, copies_of_one)]
    if not any(findings):
        return None if None in findings else False
    # A model whose results differ on the very same batch keeps a state, so the differences prove nothing.
    is_repeatable = _halves_interact(call, in_order) is False
    return True if is_repeatable else None


def _halves_interact(call: _RepeatedCall, replacements: Tensor) -> bool | None:
    """Return whether replacing one half of the batch changes the other's results, or None if that cannot be told.

    Record i is replaced by record `replacements[i]`. The model runs with neither, either and both halves replaced.
    """
    half = call.batch.size // 2
    in_order = torch.arange(call.batch.size, device="cpu")
    is_in_front = in_order < half
    back_replaced = torch.where(is_in_front, in_order, replacements)
    front_replaced = torch.where(is_in_front, replacements, in_order)
    runs = [_results(call, records) for records in (in_order, back_replaced, front_replaced, replacements)]
    comparable_runs = [run for run in runs if run is not None]
    if len(comparable_runs) < len(runs):
        return None
    with disable_torch_function():
        pairs = []
        for versions in zip(*comparable_runs, strict=False):
            pairs += _expected_equal(call.batch, half, *versions)
        return _any_differ(call.root, pairs)


def _expected_equal(
    batch: Batch, half: int, original: Tensor, back_replaced: Tensor, front_replaced: Tensor, both: Tensor
) -> list[_Pair]:
    """Return the pairs of values, from four runs' versions of one output, that are equal if no records interact.

    `both` is from the run with both halves replaced.
    """
    tag = _comparable_tag(original, batch)
    pairs = []
    if isinstance(tag, Rows):
        front, back = slice(half), slice(half, None)
        # Two runs, and the half in which they had the same records.
        comparisons = [
            (original, back_replaced, front),
            (original, front_replaced, back),
            (both, front_replaced, front),
            (both, back_replaced, back),
        ]
        for first, second, same_records in comparisons:
            if first.shape == second.shape == original.shape:
                pairs.append((by_record(first, tag)[same_records], by_record(second, tag)[same_records]))
    elif isinstance(tag, Pooled) and original.shape == back_replaced.shape == front_replaced.shape == both.shape:
        # Both sides add up the same four halves.
        with_neither_and_both = _in_float64(original) + _in_float64(both)
        with_either = _in_float64(back_replaced) + _in_float64(front_replaced)
        pairs.append((with_neither_and_both, with_either))
    return pairs
