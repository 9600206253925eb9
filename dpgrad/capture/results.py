"""Handing a model's result to the training loop."""

from collections import OrderedDict
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.torch_private import sequence_number_of
from dpgrad.capture.backward import FROM_MODEL, mixing_error
from dpgrad.capture.traced_tensors import follow, watch
from dpgrad.tracing.addresses import first_launcher
from dpgrad.tracing.doubts import came_back
from dpgrad.tracing.origins import Origin, set_origin
from dpgrad.tracing.scope import Scope, drawn_batch
from dpgrad.tracing.storage import add_doubt, fills_storage, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, is_even, is_private

_RAW_KERNEL_HINT = "(a raw kernel can be declared with dpgrad.keeps_records_apart)"


def _raise_mixed(tag: Mixed, grad: Tensor) -> None:
    raise mixing_error(tag)


def _is_reordered(rows: Rows, batch: Batch | None) -> bool:
    """Return whether `rows` has each record once, in another order, for a batch that no private loader drew."""
    if batch is None or batch.whole.piece is not None:
        return False
    return rows.slots == batch.size and rows.owners is not None and is_even(rows)


def _guard_against_mixing(out: Tensor, batch: Batch | None, label: str) -> None:
    """Make sure that no gradient comes back through an output that mixes records, even if the loss goes unseen."""
    if out.grad_fn is None:
        return
    out.grad_fn.metadata[FROM_MODEL] = True  # type: ignore[index]
    tag = tag_of(out)
    # Such a batch's labels have no tags and are in the records' first order, so nothing else would notice.
    if isinstance(tag, Rows) and _is_reordered(tag, batch):
        tag = Mixed(f"{label} returns the records in another order than it was given them")
    if isinstance(tag, Mixed):
        out.register_hook(unserializable_hook(partial(_raise_mixed, tag)))


def _describe_escapes(scope: Scope) -> str:
    return f"{', '.join(scope.escapes)} takes values of the records out of torch"


def _doubt_untraced(out: Tensor, scope: Scope) -> None:
    """Doubt a result that was not seen to depend on the records, from a model that took them out of torch."""
    escapes = _describe_escapes(scope)
    guessed = tag_of(out)
    if isinstance(guessed, Rows) and fills_storage(out):
        doubt = f"{escapes}, and the model's result is made from them {_RAW_KERNEL_HINT}"
        set_tag(out, guessed._replace(guess=False, doubt=doubt))
        return
    # There are no rows to carry a doubt, so the batch as a whole is marked as having left torch.
    batch = drawn_batch(None)
    if batch is not None:
        batch.left = batch.left or escapes


def _doubt_about_round_trip(scope: Scope, outputs: list[Tensor]) -> str | None:
    """Return the doubt about a model that took values out of torch in bulk, and then used a tensor made outside it.

    Passing the probe is enough only if those values are integers, such as lengths, and only if the probe had rows to
    compare: a total can hide what changed in them.
    """
    user = scope.came_back or first_launcher(scope.addresses)
    if user is None:
        return None
    if scope.left_as_reals or any(isinstance(tag_of(out), Pooled) for out in outputs):
        doubt = came_back(_describe_escapes(scope), user)
        return f"{doubt} {_RAW_KERNEL_HINT}"
    return None


def _is_plain_container(value: Any) -> bool:
    """Return whether `value` is a container that is known to survive a copy."""
    kind = type(value)
    is_named_tuple = hasattr(kind, "_make")
    return kind in (tuple, list, dict, OrderedDict) or is_named_tuple or is_dataclass(kind)


def hand_out(result: Any, scope: Scope, label: str) -> Any:
    """Return a model's result as the training loop gets it: with its doubts, guarded, and reporting later calls.

    `label` names the model in messages.
    """
    handed: dict[int, Tensor] = {}  # What the loop gets in place of each output, by the output's `id`.
    outputs = find_tensors(result)
    doubt = scope.doubt or _doubt_about_round_trip(scope, outputs)
    for out in outputs:
        if id(out) in handed:
            continue
        if scope.batch is not None and scope.batch.is_empty_selection:
            # The model was given no record, so its result depends on none.
            set_tag(out, None)
            set_origin(out, None if out.numel() else Origin.EMPTY_SELECTION)
        if scope.escapes and not is_private(tag_of(out)):
            _doubt_untraced(out, scope)
        add_doubt(out, doubt)
        _guard_against_mixing(follow(out), scope.batch, label)
        # A hook on an alias would miss the gradient from whatever the model went on to compute from the original.
        is_last = out.grad_fn is not None and sequence_number_of(out.grad_fn) == scope.last_node
        handed[id(out)] = watch(out) if is_last or not out.requires_grad else out
    return map_tensors(lambda out: handed.get(id(out), out), result, enters=_is_plain_container)
