"""The backward pass of single autograd nodes, for gradients that touch only a few rows of a table.

A rule gives the gradients of one of the node's inputs, or None if they cannot be kept that small. They may still have
the axes along which that input was broadcast.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import grad_metadata_of, saved_by
from dpgrad.grad_samplers.linear import matrix_grads
from dpgrad.grad_samplers.picked import Picked
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads


class Link(NamedTuple):
    """The way from one output of a node to one of its inputs."""

    node: Any
    output: int
    input: int

    @property
    def output_shape(self) -> torch.Size:
        # A node's own inputs are the gradients of the forward pass's outputs.
        return torch.Size(grad_metadata_of(self.node)[self.output].shape)

    @property
    def input_shape(self) -> torch.Size:
        earlier, number = self.node.next_functions[self.input]
        return torch.Size(grad_metadata_of(earlier)[number].shape)


TableRule = Callable[[Link, Picked], Picked | SampleGrads | None]


def _signed(number: int) -> int:
    """Return a saved integer with its sign. A node reports a negative one as a large positive one."""
    return number - (1 << 64) if number >= 1 << 63 else number


def _saved_axis(link: Link, ndim: int, name: str = "dim") -> int:
    return _signed(saved_by(link.node, name)) % ndim


def _unchanged(link: Link, grads: Picked) -> Picked:
    return grads


def _reshape(link: Link, grads: Picked) -> Picked | None:
    before, after = link.input_shape, link.output_shape
    for axis, length in enumerate(before):
        if length == after[grads.axis] and before[:axis].numel() == after[: grads.axis].numel():
            records, count = grads.ids.shape
            return Picked(grads.ids, grads.values.reshape(records, *before[:axis], count, *before[axis + 1 :]), axis)
    return None


def _matrix_transpose(link: Link, grads: Picked) -> Picked:
    return grads.permuted(range(grads.ndim)[::-1])


def _transpose(link: Link, grads: Picked) -> Picked:
    first, second = (_saved_axis(link, grads.ndim, name) for name in ("dim0", "dim1"))
    order = list(range(grads.ndim))
    order[first], order[second] = second, first
    return grads.permuted(order)


def _permute(link: Link, grads: Picked) -> Picked:
    order = [_signed(axis) % grads.ndim for axis in saved_by(link.node, "dims")]
    return grads.permuted([order.index(axis) for axis in range(grads.ndim)])


def _slice(link: Link, grads: Picked) -> Picked:
    axis, node = _saved_axis(link, grads.ndim), link.node
    start, end = [
        None if bound is None else _signed(bound) for bound in (saved_by(node, "start"), saved_by(node, "end"))
    ]
    length = link.input_shape[axis]
    return grads.sent_to(axis, torch.arange(length)[start : end : saved_by(node, "step")], length)


def _shifted(link: Link, grads: Picked, axis: int, offset: int) -> Picked:
    """Return the gradients of an input whose index `offset + i` is the output's index i."""
    return grads.sent_to(axis, torch.arange(link.output_shape[axis]) + offset, link.input_shape[axis])


def _split(link: Link, grads: Picked) -> Picked:
    axis = _saved_axis(link, grads.ndim)
    return _shifted(link, grads, axis, sum(piece.shape[axis] for piece in grad_metadata_of(link.node)[: link.output]))


def _select(link: Link, grads: Picked) -> Picked:
    axis = _saved_axis(link, grads.ndim + 1)
    length = link.input_shape[axis]
    widened = Picked(grads.ids, grads.values.unsqueeze(axis + 1), grads.axis + (axis <= grads.axis))
    return widened.sent_to(axis, torch.tensor([_signed(saved_by(link.node, "index")) % length]), length)


def _pad(link: Link, grads: Picked) -> Picked:
    for from_end, before in enumerate(saved_by(link.node, "pad")[::2]):
        grads = _shifted(link, grads, grads.ndim - 1 - from_end, -_signed(before))
    return grads


def _cat(link: Link, grads: Picked) -> Picked | None:
    # The node does not tell the sizes of frozen pieces. So it cuts up a tensor that holds each place's number.
    axis = _saved_axis(link, grads.ndim)
    shape = link.output_shape
    numbers = torch.arange(shape[axis], dtype=torch.float64).view(-1, *[1] * (grads.ndim - 1 - axis))
    pieces = link.node(numbers.expand(shape))
    piece = pieces[link.input] if isinstance(pieces, tuple) else pieces
    if piece is None or not piece.numel():
        return None
    return _shifted(link, grads, axis, -int(piece[(0,) * piece.ndim]))


def _index_select(link: Link, grads: Picked) -> Picked:
    axis = _saved_axis(link, grads.ndim)
    return grads.sent_to(axis, saved_by(link.node, "index").long().flatten(), link.input_shape[axis])


def _index(link: Link, grads: Picked) -> Picked | None:
    *skipped, index = saved_by(link.node, "indices")
    if index is None or index.ndim != 1 or any(other is not None for other in skipped):
        return None
    length = link.input_shape[len(skipped)]
    return grads.sent_to(len(skipped), torch.arange(length, device=index.device)[index], length)


def _embedding(link: Link, grads: Picked) -> Picked | None:
    node = link.node
    if grads.ndim != 2 or saved_by(node, "scale_grad_by_freq"):
        return None
    ids = saved_by(node, "indices").long()
    return grads.sent_to(0, torch.where(ids == _signed(saved_by(node, "padding_idx")), -1, ids), link.input_shape[0])


def _product(grads: Picked, other: Tensor, of_left: bool) -> Picked | SampleGrads | None:
    """Return the gradients of one factor of a matrix product, given the `other`."""
    row_axis, column_axis = grads.ndim - 2, grads.ndim - 1
    if grads.axis == (row_axis if of_left else column_axis):
        other = other.detach().to(grads.values).mT
        return grads.holding(grads.values @ other if of_left else other @ grads.values)
    if grads.axis not in (row_axis, column_axis):
        return None
    # The other factor has the table's rows, and this one is small.
    picked = grads.take(other).expand(len(grads.ids), *[-1] * grads.ndim)
    left, right = (grads.values.mT, picked.mT) if of_left else (picked, grads.values)
    return matrix_grads(left, right) if grads.ndim == 2 else DenseGrads(left.mT @ right)


def _mm(link: Link, grads: Picked) -> Picked | SampleGrads | None:
    of_left = link.input == 0
    return _product(grads, saved_by(link.node, "mat2") if of_left else saved_by(link.node, "self"), of_left)


def _addmm(link: Link, grads: Picked) -> Picked | SampleGrads | None:
    node, of_left = link.node, link.input == 1
    if link.input == 0:
        return grads.holding(grads.values * saved_by(node, "beta"))
    scaled = grads.holding(grads.values * saved_by(node, "alpha"))
    return _product(scaled, saved_by(node, "mat2") if of_left else saved_by(node, "mat1"), of_left)


def _softmax(link: Link, grads: Picked) -> Picked | None:
    axis = _saved_axis(link, grads.ndim)
    if axis == grads.axis:
        return None
    result = grads.take(saved_by(link.node, "result"))
    return grads.holding(result * (grads.values - (grads.values * result).sum(axis + 1, keepdim=True)))


def _log_softmax(link: Link, grads: Picked) -> Picked | None:
    axis = _saved_axis(link, grads.ndim)
    if axis == grads.axis:
        return None
    result = grads.take(saved_by(link.node, "result"))
    return grads.holding(grads.values - result.exp() * grads.values.sum(axis + 1, keepdim=True))


def _layer_norm(link: Link, grads: Picked) -> Picked | None:
    node = link.node
    axes = list(range(-len(saved_by(node, "normalized_shape")), 0))
    if grads.axis >= grads.ndim - len(axes) or link.output:
        return None
    x, mean, inverse_std = map(
        grads.take, (saved_by(node, "input"), saved_by(node, "result1"), saved_by(node, "result2"))
    )
    normalized = (x - mean) * inverse_std
    if link.input:
        return grads.holding(grads.values * normalized if link.input == 1 else grads.values)
    weight = saved_by(node, "weight")
    scaled = grads.values if weight is None else grads.values * grads.take(weight)
    along = normalized * (scaled * normalized).mean(axes, keepdim=True)
    return grads.holding((scaled - scaled.mean(axes, keepdim=True) - along) * inverse_std)


def _weight_norm(link: Link, grads: Picked) -> Picked | None:
    node = link.node
    if _saved_axis(link, grads.ndim) != grads.axis or link.output or grads.ndim == 1:
        return None
    direction, length, norm = map(grads.take, (saved_by(node, "v"), saved_by(node, "g"), saved_by(node, "result1")))
    unit = direction / norm
    along = (grads.values * unit).sum([axis + 1 for axis in range(grads.ndim) if axis != grads.axis], keepdim=True)
    return grads.holding(along if link.input else (grads.values - along * unit) * length / norm)


#: By the node's name. Elementwise nodes need no entry.
TABLE_RULES: dict[str, TableRule] = {
    **dict.fromkeys(("ToCopyBackward0", "CloneBackward0", "AliasBackward0", "ExpandBackward0"), _unchanged),
    **dict.fromkeys(("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"), _reshape),
    **dict.fromkeys(("SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2"), _reshape),
    **dict.fromkeys(("SplitBackward0", "SplitWithSizesBackward0"), _split),
    **dict.fromkeys(("MmBackward0", "BmmBackward0"), _mm),
    "TBackward0": _matrix_transpose,
    "TransposeBackward0": _transpose,
    "PermuteBackward0": _permute,
    "SliceBackward0": _slice,
    "SelectBackward0": _select,
    "ConstantPadNdBackward0": _pad,
    "CatBackward0": _cat,
    "IndexSelectBackward0": _index_select,
    "IndexBackward0": _index,
    "EmbeddingBackward0": _embedding,
    "AddmmBackward0": _addmm,
    "SoftmaxBackward0": _softmax,
    "LogSoftmaxBackward0": _log_softmax,
    "NativeLayerNormBackward0": _layer_norm,
    "WeightNormInterfaceBackward0": _weight_norm,
}
