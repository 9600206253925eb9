"""What `autograd.grad` needs in order to return an input gradient that a penalty can use.

A model's untagged argument, such as a batch of fakes, gets its rows only when the model is called. And on an empty
draw, a model's results are cut off from one another.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dpgrad.capture.autograd_graph import history
from dpgrad.errors import DpgradError
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.scope import drawn_batch, where
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_private, leading_rows

#: The key under which `note_tagged_copy` writes in a node's metadata.
_COPIED_ARGUMENT = "dpgrad copied argument"


def note_tagged_copy(copy: Tensor, tag: Tag | None) -> None:
    """Remember that a model was given `copy`, with `tag`, in place of an untagged argument."""
    if copy.grad_fn is not None and isinstance(tag, Rows) and not tag.guess:
        copy.grad_fn.metadata[_COPIED_ARGUMENT] = tag  # type: ignore[index]


def tag_of_gradient_for(untagged: Tensor, roots: Sequence[Tensor]) -> Tag | None:
    """Return the tag of the gradient of `roots` for an `untagged` tensor, or None if no records are known to matter."""
    rows = _rows_as_argument(untagged, roots)
    if rows is not None:
        return rows
    batch = drawn_batch(None)
    if batch is None or not any(is_private(tag_of(root)) for root in roots):
        return None
    if batch.size <= 1:
        return leading_rows(batch)
    takes_gradient = f"{where()} takes a gradient for a tensor that does not come from the records"
    if batch.size not in untagged.shape:
        return Mixed(f"{takes_gradient}, which adds up values of different records")
    # Only its size suggests that it has a row for each record, as a perturbation that is added to them does.
    return leading_rows(batch, untagged.shape.index(batch.size)).doubted(takes_gradient)


def _rows_as_argument(tensor: Tensor, roots: Sequence[Tensor]) -> Rows | None:
    """Return the rows that a model has given to `tensor`, if it reaches `roots` only as a model's argument."""
    edge = get_gradient_edge(tensor)
    nodes = {node for root in roots if root.grad_fn is not None for node in history(root.grad_fn)}
    rows = None
    for node in nodes:
        if (edge.node, edge.output_nr) not in node.next_functions:
            continue
        tag = node.metadata.get(_COPIED_ARGUMENT)
        if tag is None:
            return None
        rows = tag if rows is None else rows.join(tag)
        if rows is None:
            return None
    return rows


def refuse_computed_weights(inputs: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
    """Raise if one of `inputs` is computed from parameters, and a tap behind `roots` takes its gradient.

    Autograd would leave out that part of the gradient, in silence under `allow_unused=True`.
    """
    wanted = {tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None and tag_of(tensor) is None}
    if not wanted:
        return
    nodes = {node for root in roots if root.grad_fn is not None for node in history(root.grad_fn)}
    sources = [source for node in nodes if hasattr(node, "tapped_rows") for source in getattr(node, "sources", ())]
    for source in sources:
        if source.tensor.grad_fn is not None and not wanted.isdisjoint(history(source.tensor.grad_fn)):
            raise DpgradError(
                f"torch.autograd.grad() was asked for a tensor that is computed from {source.name}, as the fast "
                f"weights of meta-learning are. In a batch, its gradient adds up different records. {ONE_BY_ONE}"
            )


def is_on_empty_draw(roots: Sequence[Tensor]) -> bool:
    """Return whether the `roots` of a pass come from a batch without records."""
    tags = [tag_of(root) for root in roots]
    return bool(tags) and all(isinstance(tag, Rows) and tag.batch.size == 0 for tag in tags)


def gradient_of_no_records(tensor: Any, roots: Sequence[Tensor]) -> Tensor | None:
    """Return the gradient of an empty `tensor` that a pass has not reached, with a history that leads to `roots`."""
    if not isinstance(tensor, Tensor) or tensor.numel():
        return None
    return torch.zeros_like(tensor) + roots[0].sum().to(tensor.device, tensor.dtype)
