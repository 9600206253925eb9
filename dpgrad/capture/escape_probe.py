"""Checking that numbers which a model reads out of torch carry no record into another's result."""

import random
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.repeatable import NoChance, leaving_no_trace
from dpgrad.capture.traced_tensors import follow
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import Forward, Scope, current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Pooled, Rows, by_record, leading_rows
from dpgrad.tracing.unwinding import undoing

_READS = "reads values of the batch out of torch, as .item(), .tolist(), .numpy() and raw kernels do"
_LEFT_OVER = "a hook has kept a tensor from one of the runs in which dpgrad checks the numbers that the model reads"


class Probe:
    """Replaces each half of a batch by copies of the other, and compares the results.

    That takes ten more forward passes, so it is done the 1st, 2nd, 4th, 8th, ... time that a layer reads.
    """

    def __init__(self) -> None:
        self._reads: Counter[str] = Counter()

    def check(self, forward: Forward, scope: Scope, arguments: Any, may_rerun: bool) -> str | None:
        """Raise if the call that `scope` describes is due for a check, and fails it.

        Return a doubt if it is due for one, and cannot be judged.
        """
        if scope.batch is None or scope.batch.size < 2:
            return None
        layers = ", ".join(scope.escapes)
        if not torch.is_grad_enabled():
            # Running the model again could spoil what it is given, as a cache in generation.
            is_known = all(self._reads[layer] for layer in scope.escapes)
            return None if is_known else f"{layers} {_READS}, in a call without gradients, which is not run again"
        self._reads.update(scope.escapes.keys())
        if all(self._reads[layer].bit_count() > 1 for layer in scope.escapes):
            return None
        if not may_rerun:
            return f"{layers} {_READS}, and under fully_shard the model cannot be run again to see what becomes of them"
        mixes = _mixes(forward, scope, scope.batch, arguments)
        if mixes is None:
            return f"{layers} {_READS}, and the model's results cannot be compared when it is run again"
        if mixes:
            self._reads.clear()
            raise DpgradError(
                f"{layers} {_READS}, and through them one record changes the results of others. Compute them within "
                "each record, or from public data."
            )
        if _depends_on_place(forward, scope, scope.batch, arguments):
            return f"{layers} {_READS}, and a record's results change with its place in the batch"
        return None


def _rearranged(tensor: Tensor, batch: Batch, records: Tensor) -> Tensor:
    """Return a copy of `tensor` in which record i has the values of `records[i]`."""
    rows = tag_of(tensor)
    if not isinstance(rows, Rows) or rows.axis is None or rows.owners is not None or not batch.join(rows.batch):
        return tensor
    split = tensor.unflatten(rows.axis, (-1, batch.size, rows.inner))
    copy = split.index_select(rows.axis + 1, records.to(tensor.device)).reshape(tensor.shape).contiguous()
    set_tag(copy, rows.doubted(_LEFT_OVER))
    return follow(copy)


def _outside_randomness() -> Any:
    return random.getstate(), repr(np.random.get_state()[2:]), np.asarray(np.random.get_state()[1]).tobytes()  # type: ignore[index]


def _results(forward: Forward, scope: Scope, batch: Batch, arguments: Any, records: Tensor) -> list[Tensor] | None:
    """Return the outputs for a batch of `records`, or None if they cannot be compared with another batch's."""
    numbers, before = current.numbers, _outside_randomness()
    attributes = [(vars(layer), dict(vars(layer))) for layer in scope.root.modules()]

    def put_back() -> None:
        current.numbers = numbers
        for own, earlier in attributes:
            own.update(earlier)

    with torch.no_grad(), leaving_no_trace(scope.root), NoChance(), undoing(put_back):
        with disable_torch_function():
            arguments = map_tensors(lambda tensor: _rearranged(tensor, batch, records), arguments)
        try:
            outputs = find_tensors(forward(Scope(scope.root, batch, traced=True), arguments))
        except Exception:
            return None
        # What a layer keeps, as it may an auxiliary loss, is a result too.
        kept = [value for own, earlier in attributes for name, value in own.items() if value is not earlier.get(name)]
        outputs += [value for value in kept if isinstance(value, Tensor)]
        # Which of those draws a record gets may well depend on the others.
        is_repeatable = _outside_randomness() == before
        return outputs if is_repeatable and all(_can_be_compared(output, batch) for output in outputs) else None


def _can_be_compared(output: Tensor, batch: Batch) -> bool:
    """Return whether an output either can be compared between runs, or need not be."""
    with disable_torch_function():
        has_rows = isinstance(tag_of(output), Rows) and output.is_floating_point()
        return not has_rows or _output_tag(output, batch) is not None


def _output_tag(output: Tensor, batch: Batch) -> Rows | Pooled | None:
    """Return the tag of an output that can be compared between runs: a total, or the batch's rows in order."""
    tag = tag_of(output)
    if tag is None and output.shape[:1] == (batch.size,):
        tag = leading_rows(batch)
    if not output.is_floating_point() or not isinstance(tag, (Rows, Pooled)):
        return None
    return tag if isinstance(tag, Pooled) or (tag.owners is None and tag.batch.size == batch.size) else None


def _any_differ(root: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> bool:
    sizes = [p.element_size() for p in root.parameters() if p.is_floating_point()]
    narrow = min(sizes, default=4) < 4 or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    tolerance = 5e-2 if narrow else 1e-4
    # One NaN or infinity, as in a masked logit, must not hide what the other values do.
    finite = [(a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)) for a, b in pairs]
    return any((a - b).norm() > tolerance * a.norm() for a, b in finite)


def _depends_on_place(forward: Forward, scope: Scope, batch: Batch, arguments: Any) -> bool:
    """Return whether moving each record on by one place changes its results."""
    own = torch.arange(batch.size, device="cpu")
    runs = [_results(forward, scope, batch, arguments, records) or [] for records in (own, own.roll(1))]
    with disable_torch_function():
        pairs = []
        for original, moved in zip(*runs, strict=False):
            tag = _output_tag(original, batch) if original.shape == moved.shape else None
            if isinstance(tag, Rows):
                pairs.append((by_record(original, tag).roll(1, 0), by_record(moved, tag)))
            elif tag is not None:
                pairs.append((original, moved))
        return _any_differ(scope.root, pairs)


def _differences(batch: Batch, half: int, runs: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Return the pairs of values that are equal if no record affects another."""
    pairs = []
    for original, first, second, swapped in zip(*runs, strict=False):
        tag = _output_tag(original, batch)
        if isinstance(tag, Rows):
            front, back = slice(half), slice(half, None)
            alike = [
                (original, first, front),
                (original, second, back),
                (swapped, second, front),
                (swapped, first, back),
            ]
            pairs += [
                (by_record(a, tag)[kept], by_record(b, tag)[kept])
                for a, b, kept in alike
                if a.shape == b.shape == original.shape
            ]
        elif isinstance(tag, Pooled) and original.shape == first.shape == second.shape == swapped.shape:
            pairs.append((original.double() + swapped, first.double() + second))
    return pairs


def _mixes(forward: Forward, scope: Scope, batch: Batch, arguments: Any) -> bool | None:
    """Return whether one record changes another's results, or None if the runs cannot be compared."""
    half, own = batch.size // 2, torch.arange(batch.size, device="cpu")

    def differ(other: Tensor) -> bool | None:
        orders = [own, torch.where(own < half, own, other), torch.where(own < half, other, own), other]
        runs = [_results(forward, scope, batch, arguments, records) for records in orders]
        if any(run is None for run in runs):
            return None
        with disable_torch_function():
            return _any_differ(scope.root, _differences(batch, half, [run or [] for run in runs]))

    # Two halves may happen to have the same total, so each is also replaced by copies of one record.
    replacements = torch.where(own < half, own + half, own % half), torch.where(own < half, batch.size - 1, 0)
    findings = [differ(other) for other in replacements]
    if not any(findings):
        return None if None in findings else False
    # A model that differs from itself keeps a state of its own, and proves nothing.
    return True if differ(own) is False else None
