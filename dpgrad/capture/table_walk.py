"""Taking the gradients of a computed table's looked-up rows back towards its parameters, without filling the table.

Autograd would make one gradient of the whole table for each record. This walks the same graph with only the rows that
each record has looked up, for as long as the nodes work row by row.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.checkpoint import CheckpointError

from dpgrad._base.torch_private import grad_metadata_of, sequence_number_of
from dpgrad.capture.table_rules import TABLE_RULES, Link
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import summed_to, transposed
from dpgrad.grad_samplers.picked import Picked
from dpgrad.grad_samplers.sample_grads import SampleGrads, wide_type

#: Gradients, with the place in the graph that they have reached.
Reached = tuple[GradientEdge, SampleGrads]


def empty_at(edge: GradientEdge) -> Tensor:
    """Return a tensor that takes no memory, with the shape, type and device of the gradient at `edge`."""
    found: Any = grad_metadata_of(edge.node)[edge.output_nr]
    return torch.empty((), dtype=found.dtype, device=found.device).expand(found.shape)


def _powers_of_two(like: Tensor) -> Tensor:
    """Return fixed, irregular numbers by which any other is multiplied without rounding."""
    generator = torch.Generator(like.device).manual_seed(0)
    exponents, signs = torch.randint(4, (2, *like.shape), generator=generator, dtype=torch.int8, device=like.device)
    return ((signs % 2 * 2 - 1) * 2**exponents).to(like.dtype)


def _backward(node: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    found = node(grad)
    return found if isinstance(found, tuple) else (found,)


def _slopes(node: Any) -> list[Tensor | None]:
    """Return, for each input, the tensor by which the node's backward multiplies; None if it does anything else.

    So work elementwise operators and reductions along the last axes. A probe tells them from the rest, to the last bit.
    """
    like = empty_at(GradientEdge(node, 0))
    ones, probe = like.new_ones(()).expand(like.shape), _powers_of_two(like)
    slopes: list[Tensor | None] = []
    for slope, probed in zip(_backward(node, ones), _backward(node, probe), strict=True):
        multiplies = False
        if slope is not None and probed is not None and not slope.is_sparse and slope.ndim >= like.ndim:
            factor = probe.view(*like.shape, *[1] * (slope.ndim - like.ndim))
            fits = all(size in (1, other) for size, other in zip(factor.shape, slope.shape, strict=True))
            multiplies = fits and bool(((probed == slope * factor.to(slope)) | slope.isnan()).all())
        slopes.append(slope if multiplies else None)
    return slopes


def _fitted(grads: Picked, like: Tensor) -> Picked | SampleGrads:
    """Sum `grads` over the axes along which a tensor like `like` was broadcast."""
    values = grads.values.to(like.device, wide_type(like))
    axis = grads.axis - (grads.ndim - like.ndim)
    if axis < 0 or like.shape[axis] == 1:
        return summed_to(values, like.shape)
    shape = torch.Size([*like.shape[:axis], grads.ids.shape[1], *like.shape[axis + 1 :]])
    return Picked(grads.ids.to(like.device), summed_to(values, shape).grads, axis)


def _past_transpose(edge: GradientEdge, grads: SampleGrads) -> Reached:
    """Take gradients that are complete past a transpose, as of a projection's weight, which keeps them in factors."""
    node: Any = edge.node
    if node.name() == "TBackward0" and empty_at(edge).ndim == 2:
        return GradientEdge(*node.next_functions[0]), transposed(grads)
    return edge, grads


class TableWalk:
    """The walk from one table. It may be made with several gradients."""

    def __init__(self, table: GradientEdge) -> None:
        self._table = table
        self._slopes: dict[Any, list[Tensor | None]] = {}
        #: The machine epsilon of the narrowest type on the way.
        self._rounding = 0.0

    def ends(self, grads: LookupGrads) -> list[Reached]:
        """Return where `grads` get to: parameters, small tensors, and nodes that do not work row by row."""
        waiting = [(self._table, Picked.of(grads))]
        ends: list[Reached] = []
        while waiting:
            # The latest node goes first, so that all gradients of a node have arrived when its turn comes.
            waiting.sort(key=lambda item: sequence_number_of(item[0].node))
            edge, picked = waiting.pop()
            like = empty_at(edge)
            self._rounding = max(self._rounding, torch.finfo(like.dtype).eps)
            earlier = self._step(edge, picked)
            if earlier is None:
                ends.append((edge, picked.as_grads(like.shape[picked.axis])))
            for target, found in earlier or ():
                if isinstance(found, Picked):
                    _add_to(waiting, target, found)
                else:
                    ends.append(_past_transpose(target, found))
        return ends

    def probe(self) -> LookupGrads:
        """Return the gradients of one made-up record that has looked up every row."""
        like = empty_at(self._table)
        ids = torch.arange(len(like), device=like.device)
        return LookupGrads(ids[None], _powers_of_two(like).view(1, len(like), -1), len(like), like.shape[1:])

    def agrees(self, parts: list[SampleGrads], expected: Tensor) -> bool:
        """Return whether one record's `parts` add up to `expected` in each row, but for the rounding on the way."""
        difference = -expected
        for part in parts:
            difference += part.materialize()[0]
        rows = len(expected) if expected.ndim else 1
        errors, sizes = (tensor.reshape(rows, -1).norm(torch.inf, dim=1) for tensor in (difference, expected))
        # A row may nearly cancel, and is then held to the size of a typical one.
        typical = sizes[sizes > 0].median().nan_to_num()
        return not (errors > max(self._rounding**0.5, 16 * self._rounding) * (sizes + typical)).any()

    def _step(self, edge: GradientEdge, grads: Picked) -> list[tuple[GradientEdge, Picked | SampleGrads]] | None:
        """Return the gradients of the inputs of the node at `edge`, or None if the walk ends there."""
        node: Any = edge.node
        if hasattr(node, "variable") or isinstance(node, torch.autograd.function.BackwardCFunction):
            return None
        rule = TABLE_RULES.get(node.name(), self._elementwise)
        earlier = []
        for place, (other, number) in enumerate(node.next_functions):
            if other is None:
                continue
            link, target = Link(node, edge.output_nr, place), GradientEdge(other, number)
            like = empty_at(target)
            if not like.numel():
                continue
            try:
                found = None if like.is_complex() else rule(link, grads)
            except CheckpointError:  # A checkpoint hands out each saved tensor once in a backward pass.
                return None
            if found is None:
                return None
            if isinstance(found, Picked):
                found = _fitted(found, like)
            earlier.append((target, found))
        return earlier

    def _elementwise(self, link: Link, grads: Picked) -> Picked | None:
        if len(grad_metadata_of(link.node)) > 1:
            return None
        if link.node not in self._slopes:
            self._slopes[link.node] = _slopes(link.node)
        slope = self._slopes[link.node][link.input]
        if slope is None or slope.shape[grads.axis] != link.output_shape[grads.axis]:
            return None
        grads = grads.holding(grads.values[(..., *[None] * (slope.ndim - grads.ndim))])
        return grads.holding(grads.values * grads.take(slope))


def _add_to(waiting: list[tuple[GradientEdge, Picked]], edge: GradientEdge, grads: Picked) -> None:
    """Add `grads` to those that wait at the same places, or else to the list."""
    for position, (other_edge, other) in enumerate(waiting):
        if other_edge == edge and other.ids is grads.ids and other.axis == grads.axis:
            waiting[position] = edge, other.holding(other.values + grads.values)
            return
    waiting.append((edge, grads))
