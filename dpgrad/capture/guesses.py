"""Giving tensors guessed rows, and taking them back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import substitute, tensors_in
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.call import CapturedCall, uncaptured
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.rules.broadcasts import guess_expansion
from dpgrad.capture.taps import spread
from dpgrad.tracing.doubts import unchecked
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, is_private, leading_rows
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing


def for_one_record(call: CapturedCall, batch: Batch) -> Any:
    """Give a result the guess that it would have in a larger batch, so that it can pass through a Function."""
    rows = leading_rows(batch, guess=True)

    def guessed(out: Tensor) -> Tensor:
        if out.requires_grad and tag_of(out) is None:
            out = out.clone()
            set_tag(out, rows)
        return out

    return substitute(guessed, call.run(lambda source: spread(source, rows, 0, 0)))


def expanded(call: CapturedCall, batch: Batch) -> Any:
    if batch.size == 1:
        return for_one_record(call, batch)
    result = uncaptured(call)
    originals = call.tensors if isinstance(result, (list, tuple)) else call.tensors[:1]
    outputs = [
        guess_expansion(call.among(original)[0], out, batch) if call.among(original) else out
        for original, out in zip(originals, tensors_in(result), strict=True)
    ]
    return type(result)(outputs) if isinstance(result, (list, tuple)) else outputs[0]


def without_guesses(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    meets_records = any(is_private(tag_of(tensor)) for tensor in tensors_in((*args, *kwargs.values())))

    def untag(tensor: Tensor) -> Tensor:
        tag = tag_of(tensor)
        if tag is None or is_private(tag):
            return tensor
        with untraced():
            shared = tensor.clone()
        guard_lost_guess(shared, meets_records)
        return shared

    return substitute(untag, args), substitute(untag, kwargs)


def try_guesses(attempt: Callable[[], Any]) -> tuple[Any, bool]:
    """Return what `call` returns, and whether the guessed rows of its arguments held."""
    before = {"may_retry": current.may_retry, "misguessed": current.misguessed}
    with undoing(lambda: vars(current).update(before)):
        current.may_retry, current.misguessed = True, False
        return attempt(), not current.misguessed


def guard_lost_guess(tensor: Tensor, meets_records: bool) -> None:
    """Keep an ordinary gradient of `tensor` from being split by the rows that it no longer has.

    A captured call treats it as a source, whose gradients are pulled back with the parameters diverted. Any other
    gradient is a sum over records, which the taps in its history would deal out to the records row by row.
    """
    if tensor.grad_fn is None or (current.scope is None and not meets_records):
        return
    leaves = [node.variable for node in history(tensor.grad_fn) if hasattr(node, "variable")]
    tracked_parameters, place = list(filter(None, map(find_tracked, leaves))), where()

    @unserializable_hook
    def check(grad: Tensor | None) -> None:
        for tracked in tracked_parameters:
            if grad is None or tracked.diverted is not None:
                continue
            if meets_records:
                tracked.refuse(
                    f"{place} gives all records a tensor that is computed both from {tracked.name} and from a "
                    "trainable tensor outside the private model. Make that one a parameter of the model, or detach it."
                )
            # It may still be right, as for the mean of a loss term that is the same for each record.
            tracked.remark(unchecked(f"{place} pools a trainable tensor that has as many rows as the batch"))

    tensor.register_hook(check)
