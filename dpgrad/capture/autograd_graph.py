"""Reading the autograd graph behind a tensor.

A node that has the attribute `variable` accumulates the gradient of that leaf. One that has `tapped_rows` is a tap.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from dpgrad._base.torch_private import grad_metadata_of, saved_by

#: The names of the nodes that keep each value in its place, though perhaps in another type or on another device.
_COPIES = ("ToCopyBackward0", "CloneBackward0", "AliasBackward0")
#: How the names of the nodes that only reshape begin.
_RESHAPES = ("ViewBackward", "UnsafeViewBackward", "UnsqueezeBackward", "SqueezeBackward")
#: The key under which `note_lookup` writes in a node's metadata.
_LOOKUP = "dpgrad lookup"


class Lookup(NamedTuple):
    """A call of `torch.embedding` whose indices all records share."""

    table: GradientEdge
    indices: Tensor
    padding_idx: int
    scale_grad_by_freq: bool


def history(node: Any, through_empty: bool = True, stops_at: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield each autograd node that `node` reaches, itself included.

    Without `through_empty`, paths through a tensor with no elements are left out. They carry only zeros.
    A node for which `stops_at` returns True is neither yielded nor followed.
    """
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        if not through_empty and all(0 in result.shape for result in grad_metadata_of(node)):
            continue
        if stops_at is not None and stops_at(node):
            continue
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def _axes_swapped_by(node: Any, ndim: int) -> set[int] | None:
    """Return the axes that a transposing `node` moves in a tensor of `ndim` axes, or None for any other node."""

    def axis(saved: int) -> int:
        return (saved if saved < 2**63 else saved - 2**64) % ndim  # A negative axis is saved as an unsigned number.

    name = node.name()
    if name == "TBackward0":
        return {0, 1}
    if name == "TransposeBackward0":
        axes = {axis(saved_by(node, "dim0")), axis(saved_by(node, "dim1"))}
        return axes if len(axes) == 2 else set()
    if name == "PermuteBackward0":
        return {place for place, saved in enumerate(saved_by(node, "dims")) if axis(saved) != place}
    return None


def transposes_leaf(tensor: Tensor, *, stacked: bool = False) -> bool | None:
    """Return True if `tensor` is the transpose of a leaf, False if it is a copy of one, and otherwise None.

    With `stacked`, it is a stack of matrices, and each of those must be transposed. A copy that is on another device
    than the leaf, or is complex, also gives None.
    """
    ndim = 3 if stacked else 2
    node: Any = tensor.grad_fn
    flipped = False
    while node is not None and not hasattr(node, "variable"):
        if node.name() not in _COPIES:
            axes = _axes_swapped_by(node, ndim) if tensor.ndim == ndim else None
            if axes == {ndim - 2, ndim - 1}:
                flipped = not flipped
            elif axes != set():
                return None
        node = node.next_functions[0][0]
    leaf = tensor if node is None else node.variable
    if leaf.device != tensor.device or tensor.is_complex():
        return None
    return flipped


def note_lookup(
    rows: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> None:
    """Remember that `torch.embedding` looked up `rows` for all records, so that their gradients need not fill a table.

    The other arguments are those of that call. `rows` may have a tap on it, if the table is a parameter itself.
    """
    node: Any = rows.grad_fn
    node.metadata[_LOOKUP] = (indices.clone(), padding_idx, scale_grad_by_freq)


def noted_lookup(node: Any) -> Lookup | None:
    """Return the lookup that was noted for `node`, or for a node whose result it only copies or reshapes."""
    while node is not None and (node.name() in _COPIES or node.name().startswith(_RESHAPES)):
        node = node.next_functions[0][0]
    if node is None or _LOOKUP not in node.metadata:
        return None
    # A tap's first input is its call's result, and the second is the table.
    table = GradientEdge(*node.next_functions[1 if hasattr(node, "tapped_rows") else 0])
    return Lookup(table, *node.metadata[_LOOKUP])


def sole_lookup_behind(node: Any) -> Any:
    """Return the node of a noted lookup if all of the gradient of `node` goes there, and through no tap."""
    lookups = []

    def is_lookup(earlier: Any) -> bool:
        if _LOOKUP in earlier.metadata:
            lookups.append(earlier)
        return _LOOKUP in earlier.metadata

    for earlier in history(node, stops_at=is_lookup):
        if hasattr(earlier, "variable") or hasattr(earlier, "tapped_rows"):
            return None
    return lookups[0] if len(lookups) == 1 else None


def zero_leaves(tensor: Tensor) -> set[Any]:
    """Return the nodes of the leaves that a sum `tensor` began with, as `torch.tensor(0.0, requires_grad=True)` is."""
    added, used_otherwise = set(), set()
    for node in history(tensor.grad_fn) if tensor.numel() == 1 else ():
        leaves = {earlier for earlier, _ in node.next_functions if hasattr(earlier, "variable")}
        if node.name() == "AddBackward0" and not grad_metadata_of(node)[0].shape:
            added |= leaves
        else:
            used_otherwise |= leaves
    return {leaf for leaf in added - used_otherwise if _is_plain_zero(leaf.variable)}


def _is_plain_zero(leaf: Tensor) -> bool:
    """Return whether `leaf` is a zero that is no parameter. One on a device is not read, since that would wait."""
    return type(leaf) is Tensor and (not leaf.is_cpu or leaf.item() == 0)
