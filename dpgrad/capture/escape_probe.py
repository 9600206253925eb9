"""Checking that numbers which a model reads out of torch carry no record into another's result.

The sizes of records that come in lists are such numbers too. No tag can follow any of them. So the model is run
again on rearranged batches, and its results are compared.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import find_tensors
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.record_lists import has_loose_records
from dpgrad.capture.reruns import (
    Pair,
    RepeatedCall,
    any_differ,
    comparable_tag,
    in_float64,
    is_power_of_two,
    results_on,
)
from dpgrad.errors import DpgradError
from dpgrad.tracing.filling import Filling
from dpgrad.tracing.joined_rows import Offsets
from dpgrad.tracing.readings import unequal_size_totals
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.scales import common_counts, divides_total_by_count, scales_follow_others
from dpgrad.tracing.scope import Forward, Scope, current
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, by_record

_READS = "reads values of the batch out of torch, as .item(), .tolist(), .numpy() and raw kernels do"
_MEASURES = "handles each record by its own sizes or values"
_PADS = (
    "pads images to a size that follows the largest in the batch, so one record may change the others' gradients "
    "(give all images one size)"
)


class Probe:
    """Checks one model, by replacing each half of a batch with copies from the other and comparing the results.

    That takes ten more forward passes, so it is done the 1st, 2nd, 4th, 8th, ... time that a layer reads. The same
    count is kept for each other reason to check, so that none goes unchecked the first time.
    """

    def __init__(self) -> None:
        #: For each layer, the number of calls with gradients in which it has read values of the records.
        self._reads: Counter[str] = Counter()
        #: For each other reason to check, the number of such calls that it has come up in.
        self._reasons: Counter[str] = Counter()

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
        if not self._is_due(scope, scope.batch, readers, bool(padded)):
            return None
        # Records of different sizes are no reason for doubt by themselves, if the check cannot be made.
        uses_sizes = bool(padded) or scope.relies_on_probe or divides_total_by_count(scope.scales, scope.batch.size)
        is_needed = bool(scope.escapes) or uses_sizes
        with disable_torch_function():
            is_loose = has_loose_records(arguments, scope.batch)
        if is_loose and uses_sizes:
            return f"{layers} {reads}, and they cannot be rearranged to test that, unless they are in lists in order"
        if not is_needed and (is_loose or not may_rerun or _has_joined_rows(arguments)):
            return None
        if not may_rerun:
            return f"{layers} {reads}, and under fully_shard the model cannot be run again to see what becomes of them"
        if _has_joined_rows(arguments):
            return f"{layers} {reads}, and a batch of graphs or of unequal rows cannot be rearranged to test that"
        call = RepeatedCall(forward, scope.root, scope.batch, arguments, scope.scales)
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

    def _is_due(self, scope: Scope, batch: Batch, readers: list[str], is_padded: bool) -> bool:
        """Count a call on `batch`, and return whether it must be checked."""
        size = batch.size
        reasons = ["pads images"] if is_padded else []
        if scope.relies_on_probe:
            reasons.append("treats records in different ways")
        # A count over the batch passes a check if all records add the same to it, so that says nothing of other counts.
        counts = common_counts(scope.scales)
        for count in counts:
            reasons.append(f"divides by {count}" if count % size else f"divides by {count // size} for each record")
        self._reads.update(readers)
        self._reasons.update(reasons)
        times = [self._reads[layer] for layer in readers] + [self._reasons[reason] for reason in reasons]
        divides_by_uneven_total = any(read.number in counts and not read.is_even() for read in current.numbers)
        divides_by_uneven_total |= not (counts - {size}).isdisjoint(unequal_size_totals(batch))
        return divides_by_uneven_total or any(map(is_power_of_two, times))


def _has_joined_rows(arguments: Any) -> bool:
    """Return whether an argument has a joined batch's unequal rows, or its indices."""
    with disable_torch_function():
        tags = [tag_of(tensor) for tensor in find_tensors(arguments)]
    joined = [tag for tag in tags if isinstance(tag, Rows) and tag.batch.row_counts is not None]
    return any(rows.axis is None or rows.owners is not None or isinstance(rows.doubt, Offsets) for rows in joined)


def _padding_follows_batch(call: RepeatedCall, canvases: list[Filling], smallest: int) -> bool:
    """Return whether the model pads its `smallest` image to another size among copies of itself.

    What more padding adds to a loss can be too little to measure while the model is untrained.
    """
    scope = Scope(call.root, call.batch, traced=True)
    place = call.batch.positions.index(smallest) if smallest in call.batch.positions else 0
    results_on(call, torch.full((call.batch.size,), place, device="cpu"), scope)
    return [canvas.shape for canvas in scope.canvases] != [canvas.shape for canvas in canvases]


def _depends_on_place(call: RepeatedCall) -> bool:
    """Return whether moving each record on by one place changes its results."""
    in_order = torch.arange(call.batch.size, device="cpu")
    moved_on = in_order.roll(1)
    original_outputs = results_on(call, in_order) or []
    moved_outputs = results_on(call, moved_on) or []
    with disable_torch_function():
        pairs = []
        for original, moved in zip(original_outputs, moved_outputs, strict=False):
            if original.shape != moved.shape:
                continue
            tag = comparable_tag(original, call.batch)
            if isinstance(tag, Rows):
                pairs.append((by_record(original, tag).roll(1, 0), by_record(moved, tag)))
            elif isinstance(tag, Pooled):
                pairs.append((original, moved))
        return any_differ(call.root, pairs)


def _mixes_records(call: RepeatedCall) -> bool | None:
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


def _halves_interact(call: RepeatedCall, replacements: Tensor) -> bool | None:
    """Return whether replacing one half of the batch changes the other's results, or None if that cannot be told.

    Record i is replaced by record `replacements[i]`. The model runs with neither, either and both halves replaced.
    """
    half = call.batch.size // 2
    in_order = torch.arange(call.batch.size, device="cpu")
    is_in_front = in_order < half
    back_replaced = torch.where(is_in_front, in_order, replacements)
    front_replaced = torch.where(is_in_front, replacements, in_order)
    batches = (in_order, back_replaced, front_replaced, replacements)
    scopes = [Scope(call.root, call.batch, traced=True) for _ in batches]
    runs = [results_on(call, records, scope) for records, scope in zip(batches, scopes, strict=True)]
    comparable_runs = [run for run in runs if run is not None]
    if len(comparable_runs) < len(runs):
        return None
    positions = call.batch.positions
    for changed, kept in ((scopes[1], positions[:half]), (scopes[2], positions[half:])):
        if scales_follow_others(call.scales, scopes[0].scales, changed.scales, kept):
            return True
    with disable_torch_function():
        pairs = []
        for versions in zip(*comparable_runs, strict=False):
            pairs += _expected_equal(call.batch, half, *versions)
        return any_differ(call.root, pairs)


def _expected_equal(
    batch: Batch, half: int, original: Tensor, back_replaced: Tensor, front_replaced: Tensor, both: Tensor
) -> list[Pair]:
    """Return the pairs of values, from four runs' versions of one output, that are equal if no records interact.

    `both` is from the run with both halves replaced.
    """
    tag = comparable_tag(original, batch)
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
        with_neither_and_both = in_float64(original) + in_float64(both)
        with_either = in_float64(back_replaced) + in_float64(front_replaced)
        pairs.append((with_neither_and_both, with_either))
    return pairs
