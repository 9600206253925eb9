"""Making a torch call on a lone record as it was written, with its parameters left attached to autograd."""

from typing import Any

from torch import nn

from dpgrad._base.containers import tensors_in
from dpgrad.capture.other_optimizers import note_outsider
from dpgrad.capture.parameters import find_tracked
from dpgrad.tracing.lone import needs_no_rules
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Rows, is_private


def lone_batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch | None:
    """Return the lone record, or the stand-ins for one, that a call works on. None if it works on any other batch."""
    scope = current.scope
    if scope is not None:
        return scope.batch if scope.is_lone else None
    for tensor in tensors_in((*args, *kwargs.values())):
        tag = tag_of(tensor)
        if isinstance(tag, Rows) and needs_no_rules(tag.batch):
            return tag.batch
    return None


def note_outside_parameters(args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch) -> None:
    """Note the parameters of no private model that meet the record in a call, since their gradients have no noise."""
    tensors = tensors_in((*args, *kwargs.values()))
    for tensor in tensors:
        is_outsider = isinstance(tensor, nn.Parameter) and tensor.requires_grad and find_tracked(tensor) is None
        if is_outsider and batch.draw is not None and any(is_private(tag_of(other)) for other in tensors):
            note_outsider(tensor, batch.draw.note_broken)
