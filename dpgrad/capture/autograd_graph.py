"""Reading the autograd graph behind a tensor."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from dpgrad._base.torch_private import (
    grad_metadata_of,
    saved_by,
)

_COPIES = ("ToCopyBackward0", "CloneBackward0", "AliasBackward0")


_RESHAPES = ("ViewBackward", "UnsafeViewBackward", "UnsqueezeBackward", "SqueezeBackward")


_LOOKUP = "dpgrad lookup"


def history(node: Any, through_empty: bool = True) -> Iterator[Any]:
    """Yield each autograd node that `node` reaches, itself included.

    Without `through_empty`, paths through a tensor with no elements are left out. They carry only zeros.
    """
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        if not through_empty and all(0 in result.shape for result in grad_metadata_of(node)):
            continue
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def transposes_leaf(tensor: Tensor) -> bool | None:
    """Return whether `tensor` is the transpose of a parameter, or None if it is more than a copy or a transpose."""
    node: Any = tensor.grad_fn
    flipped = False
    while not hasattr(node, "variable"):
        name = node.name()
        if tensor.ndim == 2 and name == "TBackward0":
            flipped = not flipped
        elif tensor.ndim == 2 and name == "TransposeBackward0":
            flipped ^= (saved_by(node, "dim0") - saved_by(node, "dim1")) % 2 == 1
        elif tensor.ndim == 2 and name == "PermuteBackward0":
            flipped ^= saved_by(node, "dims")[0] % 2 == 1
        elif name not in _COPIES:
            return None
        node = node.next_functions[0][0]
    return flipped if node.variable.device == tensor.device and not tensor.is_complex() else None


def note_lookup(
    rows: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> None:
    """Remember which `rows` of a table all records share, so that their gradients need not fill the table."""
    node: Any = rows.grad_fn
    node.metadata[_LOOKUP] = indices.clone(), padding_idx, scale_grad_by_freq


def noted_lookup(node: Any) -> tuple[Any, ...] | None:
    """Return the table's edge and what `note_lookup` remembered, for `node` or the node that it only reshapes."""
    while node is not None and (node.name() in _COPIES or node.name().startswith(_RESHAPES)):
        node = node.next_functions[0][0]
    if node is None or _LOOKUP not in node.metadata:
        return None
    return GradientEdge(*node.next_functions[0]), *node.metadata[_LOOKUP]
