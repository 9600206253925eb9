"""Giving tensors guessed rows, and removing a guess that was wrong.

Some tensors depend on no record and yet have a row for each: default position ids, or a class token that was expanded
to the batch's size. Guessing that they will be used as the records' rows keeps their parameters on the fast path. If a
call then uses such a tensor in another way, the call is made again without the guess.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import substitute, tensors_in
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.call import CapturedCall, run_uncaptured
from dpgrad.capture.parameters import TrackedParameter, find_tracked
from dpgrad.capture.rules.broadcasts import guess_expansion
from dpgrad.capture.taps import spread
from dpgrad.tracing.remarks import unchecked
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import has_lost_guess, set_tag, tag_of
from dpgrad.tracing.tags import Batch, is_private, leading_rows
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing


def guess_for_one_record(call: CapturedCall, batch: Batch) -> Any:
    """Capture a call in a batch of one, and give its result the guessed rows that it would have in a larger batch.

    The result can then pass through a custom `autograd.Function`, as it can in a larger batch.
    """
    rows = leading_rows(batch, guess=True)

    def with_guess(out: Tensor) -> Tensor:
        if out.requires_grad and tag_of(out) is None:
            out = out.clone()
            set_tag(out, rows)
        return out

    result = call.run(lambda source: spread(source, rows, 0, 0))
    return substitute(with_guess, result)


def capture_expansion(call: CapturedCall, batch: Batch) -> Any:
    """Make a call such as `expand` or `repeat`, and guess the rows of each result that is an expanded source."""
    if batch.size == 1:
        return guess_for_one_record(call, batch)
    result = run_uncaptured(call)
    # `broadcast_tensors` expands each of its arguments. The other calls expand only the first.
    has_many_outputs = isinstance(result, (list, tuple))
    originals = call.tensors if has_many_outputs else call.tensors[:1]
    outputs = []
    for original, out in zip(originals, tensors_in(result), strict=True):
        sources = call.sources_among(original)
        outputs.append(guess_expansion(sources[0], out, batch) if sources else out)
    return type(result)(outputs) if has_many_outputs else outputs[0]


def try_guesses(attempt: Callable[[], Any]) -> tuple[Any, bool]:
    """Return `attempt()`, and whether all guessed rows held while it ran."""
    before = {"may_retry": current.may_retry, "misguessed": current.misguessed}
    with undoing(lambda: vars(current).update(before)):
        current.may_retry = True
        current.misguessed = False
        result = attempt()
        return result, not current.misguessed


def without_guesses(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with an untagged copy in place of each tensor that has guessed rows."""
    tensors = tensors_in((*args, *kwargs.values()))
    meets_records = any(is_private(tag_of(tensor)) for tensor in tensors)

    def without_guess(tensor: Tensor) -> Tensor:
        tag = tag_of(tensor)
        if tag is None or is_private(tag):
            return tensor
        with untraced():
            untagged = tensor.clone()
        if meets_records:
            _on_ordinary_gradient(untagged, _refuse_shared)
        else:
            _on_ordinary_gradient(untagged, _report_pooled)
        return untagged

    return substitute(without_guess, args), substitute(without_guess, kwargs)


def refuse_ordinary_gradient(shared: Tensor) -> None:
    """Refuse any gradient of `shared`, whose history has taps, that does not come to it as to a source."""
    _on_ordinary_gradient(shared, _refuse_shared)


def refuse_ordinary_public_gradient(result: Tensor) -> None:
    """Do `refuse_ordinary_gradient` for a model's `result` on public rows that has become a source."""
    _on_ordinary_gradient(result, _refuse_public)


def guard_lost_guesses(untagged: list[Tensor]) -> None:
    """Report an ordinary gradient of each of a call's `untagged` tensors that lost its guess to a view or a write."""
    for tensor in untagged:
        if tensor.requires_grad and has_lost_guess(tensor):
            _on_ordinary_gradient(tensor, _report_changed)


def guard_recomputed_guesses(roots: list[Tensor]) -> None:
    """Report each of a reentrant checkpoint's results, the `roots`, whose rows were guessed only when it ran again.

    The first run was without gradients and guessed nothing. So the rest of the model has used such a result as a
    shared constant, and its gradient is a sum over the records.
    """
    for root in roots:
        if root.grad_fn is None or is_private(tag_of(root)):
            continue
        nodes = list(history(root.grad_fn, through_empty=False))
        has_tagged_input = any(hasattr(node, "variable") and tag_of(node.variable) is not None for node in nodes)
        taps = [node.tapped_rows for node in nodes if hasattr(node, "tapped_rows")]
        if not has_tagged_input and any(rows.guess and rows.batch.size > 1 for rows in taps):
            _on_ordinary_gradient(root, _report_recomputed)


def _on_ordinary_gradient(tensor: Tensor, respond: Callable[[TrackedParameter, str], None]) -> None:
    """If `tensor`, which has lost its guessed rows, gets an ordinary gradient, `respond` for each of its parameters.

    The taps in its history still split gradients by those rows. That is harmless if a captured call treats `tensor` as
    a source, whose gradients are pulled back with the parameters diverted. But any other gradient is a sum over
    records, which those taps would attribute to the records row by row.
    """
    if tensor.grad_fn is None:
        return
    tracked_parameters = _parameters_behind(tensor)
    place = where()

    @unserializable_hook
    def check(grad: Tensor | None) -> None:
        if grad is None:
            return
        for tracked in tracked_parameters:
            if tracked.diverted is None:
                respond(tracked, place)

    tensor.register_hook(check)


def _refuse_shared(tracked: TrackedParameter, place: str) -> None:
    tracked.refuse(
        f"{place} gives all records a tensor that is computed both from {tracked.name} and from a "
        "trainable tensor outside the private model. Make that one a parameter of the model, or detach it."
    )


def _refuse_public(tracked: TrackedParameter, place: str) -> None:
    tracked.refuse(
        f"{place} makes a term of the model's results on public rows, whose gradient for {tracked.name} does not come "
        "from the records' loss. Add the term to that loss before backward(), and detach any trainable tensor in it "
        "that is outside the private model."
    )


def _report_pooled(tracked: TrackedParameter, place: str) -> None:
    # It may still be right, as for the mean of a loss term that is the same for each record.
    tracked.remark(unchecked(f"{place} pools a trainable tensor that has as many rows as the batch"))


def _report_changed(tracked: TrackedParameter, place: str) -> None:
    tracked.remark(
        unchecked(f"{place} uses a trainable tensor that had as many rows as the batch, after a slice or a write")
    )


def _report_recomputed(tracked: TrackedParameter, place: str) -> None:
    tracked.remark(
        unchecked(
            "a reentrant checkpoint returns a trainable tensor that all records share, and that has as many rows as "
            "the batch (use_reentrant=False avoids this)"
        )
    )


def _parameters_behind(tensor: Tensor) -> list[TrackedParameter]:
    """Return the wrapped parameters that `tensor` was computed from."""
    tracked_parameters = []
    for node in history(tensor.grad_fn):
        tracked = find_tracked(node.variable) if hasattr(node, "variable") else None
        if tracked is not None:
            tracked_parameters.append(tracked)
    return tracked_parameters
