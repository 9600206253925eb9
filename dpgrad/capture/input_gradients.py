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
from dpgrad.tracing.scope import where
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Rows, Tag

#: The key under which `note_tagged_copy` writes in a node's metadata.
_COPIED_ARGUMENT = "dpgrad copied argument"


def note_tagged_copy(copy: Tensor, tag: Tag | None) -> None:
    """Remember that a model was given `copy`, with `tag`, in place of an untagged argument."""
    if copy.grad_fn is not None and isinstance(tag, Rows) and not tag.guess:
        copy.grad_fn.metadata[_COPIED_ARGUMENT] = (tag, copy.shape)  # type: ignore[index]


def rows_as_argument(tensor: Tensor, roots: Sequence[Tensor]) -> Rows | None:
    """Return the rows of the gradient of `roots` for an untagged `tensor`, if a model has given that rows.

    They are in doubt unless the tensor reaches `roots` only as a model's own argument.
    """
    own_node = get_gradient_edge(tensor).node
    nodes = {node for root in roots if root.grad_fn is not None for node in history(root.grad_fn)}
    copies = [node for node in nodes if _COPIED_ARGUMENT in node.metadata and own_node in history(node)]
    rows = None
    for node in copies:
        tag, shape = node.metadata[_COPIED_ARGUMENT]
        rows = tag if rows is None else rows.join(tag)
        if rows is None or shape != tensor.shape:
            return None
    if rows is None:
        return None
    users = [node for node in nodes if any(earlier is own_node for earlier, _ in node.next_functions)]
    if all(node in copies for node in users):
        return rows
    return rows.doubted(
        f"{where()} takes a gradient for a tensor that does not come from the records, through operators that were "
        "applied to it outside the model"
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
