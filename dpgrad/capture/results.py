"""Handing a model's result to the training loop."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import children, find_tensors, replaced
from dpgrad._base.torch_private import sequence_number_of
from dpgrad.capture.backward import FROM_MODEL, mixing_error
from dpgrad.capture.traced_tensors import follow, watch
from dpgrad.tracing.doubts import came_back
from dpgrad.tracing.origins import Origin, set_origin
from dpgrad.tracing.scope import Scope, drawn_batch
from dpgrad.tracing.storage import add_doubt, fills_storage, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, is_even, is_private


def _raise_mixed(tag: Mixed, grad: Tensor) -> None:
    raise mixing_error(tag)


def _seal(out: Tensor, batch: Batch | None, label: str) -> None:
    """Make sure that no gradient comes back through an output that mixes records, even if the loss goes unseen."""
    if out.grad_fn is None:
        return
    out.grad_fn.metadata[FROM_MODEL] = True  # type: ignore[index]
    tag = tag_of(out)
    # Untraced labels are in the records' first order, and nothing else would notice.
    if (
        isinstance(tag, Rows)
        and batch
        and batch.piece is None
        and tag.slots == batch.size
        and tag.owners is not None
        and is_even(tag)
    ):
        tag = Mixed(f"{label} returns the records in another order than it was given them")
    if isinstance(tag, Mixed):
        out.register_hook(unserializable_hook(partial(_raise_mixed, tag)))


def _left(scope: Scope) -> str:
    return f"{', '.join(scope.escapes)} takes values of the records out of torch"


def _doubt_untraced(out: Tensor, scope: Scope) -> None:
    """Doubt a result that was not seen to depend on the records, from a model that took them out of torch."""
    left = _left(scope)
    guessed = tag_of(out)
    if isinstance(guessed, Rows) and fills_storage(out):
        set_tag(out, guessed._replace(guess=False, doubt=f"{left}, and the model's result is made from them"))
    elif (batch := drawn_batch(None)) is not None:
        batch.left = batch.left or left


def _doubt_about_round_trip(scope: Scope, outputs: list[Tensor]) -> str | None:
    """Return the doubt about a model that took values out of torch in bulk, and then used a tensor made outside it.

    The probe's word is taken only for integers, such as lengths, and only if it had rows to compare: a total can hide
    what changed in them.
    """
    if scope.came_back is None or not (scope.left_as_reals or any(isinstance(tag_of(out), Pooled) for out in outputs)):
        return None
    return came_back(_left(scope), scope.came_back)


def _in_plain_containers(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `change` applied to its tensors, but for those in containers that may not survive a copy."""
    if isinstance(value, Tensor):
        return change(value)
    kind = type(value)
    if kind not in (tuple, list, dict, OrderedDict) and not hasattr(kind, "_make") and not is_dataclass(kind):
        return value
    items = children(value) or {}
    changed = {key: _in_plain_containers(change, item) for key, item in items.items()}
    return replaced(value, {key: item for key, item in changed.items() if item is not items[key]})


def hand_out(result: Any, scope: Scope, label: str) -> Any:
    """Return a model's result as the training loop gets it."""
    handed: dict[int, Tensor] = {}
    outputs = find_tensors(result)
    doubt = scope.doubt or _doubt_about_round_trip(scope, outputs)
    for out in outputs:
        if id(out) in handed:
            continue
        if scope.batch is not None and scope.batch.is_empty_selection:
            set_tag(out, None)
            set_origin(out, None if out.numel() else Origin.EMPTY_SELECTION)
        if scope.escapes and not is_private(tag_of(out)):
            _doubt_untraced(out, scope)
        add_doubt(out, doubt)
        _seal(follow(out), scope.batch, label)
        # A hook on an alias would miss the gradient from whatever the model went on to compute from the original.
        is_last = out.grad_fn is not None and sequence_number_of(out.grad_fn) == scope.last_node
        handed[id(out)] = watch(out) if is_last or not out.requires_grad else out
    return _in_plain_containers(lambda out: handed.get(id(out), out), result)
