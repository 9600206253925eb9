"""Tensors that are computed from parameters alone, and the way from their gradients back to the parameters."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpgrad._base.torch_private import (
    autograd_vmap,
    disable_subclass_torch_function,
    enable_torch_function,
)
from dpgrad.capture.autograd_graph import history, noted_lookup, transposes_leaf
from dpgrad.capture.parameters import TrackedParameter, diverting, find_tracked
from dpgrad.capture.table_walk import Reached, TableWalk, empty_at
from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers.embedding import LookupGrads, lookup_grads
from dpgrad.grad_samplers.linear import transposed
from dpgrad.grad_samplers.precision import full_precision
from dpgrad.grad_samplers.sample_grads import (
    ChunkedGrads,
    DenseGrads,
    MovedGrads,
    SampleGrads,
    record_chunks,
    wide_type,
    widen,
)
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch

_DENSE_LIMIT = 1 << 25
_DENSE_TABLE_LIMIT = 1 << 22


class UntraceableError(Exception):
    """A tensor without a tag turns out to have been computed from records."""


@dataclass(eq=False)
class Source:
    """A tensor that all records share, with the parameters that it comes from."""

    tensor: Tensor
    tracked_parameters: list[TrackedParameter]
    #: None unless the tensor is its one parameter, or a copy of it; then whether it is transposed.
    flipped: bool | None
    #: Whether its history has taps, which cannot be differentiated for many records at once.
    tapped: bool = False
    #: What autograd knows each parameter as, if that is not the parameter itself.
    stand_ins: dict[TrackedParameter, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._node = self.tensor.grad_fn
        self._lookup = None if self.flipped is not None else noted_lookup(self._node)

    @property
    def name(self) -> str:
        """The name of its first parameter, for messages."""
        return self.tracked_parameters[0].name

    def leaves(self, tracked_parameters: list[TrackedParameter]) -> list[Tensor]:
        """Return the tensors through which autograd reaches `tracked_parameters`."""
        return [self.stand_ins.get(tracked, tracked.parameter) for tracked in tracked_parameters]

    def deliver(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Hand each parameter its share of the tensor's per-record gradients."""
        if self.flipped is not None:
            self.tracked_parameters[0].deliver(batch, transposed(grads) if self.flipped else grads, inputs)
            return
        if self.tensor.grad_fn is not self._node:
            self.tracked_parameters[0].refuse(
                f"A tensor computed from {self.name} was changed in place after it had been used. "
                "Write that change out of place."
            )
        source = self
        if self._lookup is not None:
            edge, ids, *options = self._lookup
            table_size, width = empty_at(edge).shape
            rows = grads.materialize().reshape(batch.size, ids.numel(), width)
            grads = lookup_grads(ids.reshape(1, -1).expand(batch.size, -1), rows, table_size, *options)
            source, inputs = self._at(edge), []
        for tracked, share in source._shares(source._walk(grads), batch.size):
            tracked.deliver(batch, share, inputs)

    def note_looked_up(self) -> None:
        """Remember that the tensor is a table, so that its parameters are not copied for each record."""
        for tracked in self.tracked_parameters:
            tracked.looked_up = True

    @cached_property
    def _edge(self) -> GradientEdge:
        """Where in autograd's graph the gradients start."""
        with disable_subclass_torch_function():
            return get_gradient_edge(self.tensor)

    def _at(self, edge: GradientEdge) -> "Source":
        """Return a source that pulls gradients back from `edge`, an earlier place in the tensor's history."""
        if edge == self._edge:
            return self
        behind = {id(node.variable) for node in history(edge.node) if hasattr(node, "variable")}
        earlier = copy.copy(self)
        earlier._edge = edge
        earlier.tracked_parameters = [
            tracked for tracked in self.tracked_parameters if id(self.leaves([tracked])[0]) in behind
        ]
        return earlier

    def _walk(self, grads: SampleGrads) -> list[Reached]:
        """Take `grads` as far as they get without autograd, if they touch few rows of a table."""
        unmoved = [(self._edge, grads)]
        if not isinstance(grads, LookupGrads) or hasattr(self._edge.node, "variable") or self.tapped:
            return unmoved
        if grads.table_size <= grads.ids.shape[1] or not grads.rows.numel() or grads.rows.is_complex():
            return unmoved
        self.note_looked_up()
        walk = TableWalk(self._edge)
        # As in `_differentiate`, a checkpoint may recompute inside.
        with enable_torch_function(), full_precision(grads.rows.device):
            ends = walk.ends(grads)
            moved = any(edge != self._edge for edge, _ in ends)
            return ends if moved and self._matches_autograd(walk) else unmoved

    def _matches_autograd(self, walk: TableWalk) -> bool:
        """Return whether the walk agrees with autograd on a made-up gradient. Only autograd runs a tensor's hooks."""
        probe = walk.probe()
        shares = self._shares(walk.ends(probe), 1)
        # A small parameter's gradient is a sum over all rows, and may be nothing but rounding. So tables come first.
        tables = [tracked for tracked, share in shares if isinstance(share, (LookupGrads, MovedGrads))]
        tracked_parameters = list(dict.fromkeys(tables or [tracked for tracked, _ in shares]))
        with diverting(self.tracked_parameters):
            expected = self._differentiate(tracked_parameters, probe.rows.view(empty_at(self._edge).shape))
        return all(
            whole is not None and walk.agrees([share for owner, share in shares if owner is tracked], whole.to_dense())
            for tracked, whole in zip(tracked_parameters, expected, strict=True)
        )

    def _shares(self, reached: list[Reached], records: int) -> list[tuple[TrackedParameter, SampleGrads]]:
        """Return the parameters' gradients, from gradients at some places in the tensor's history."""
        return [share for edge, grads in reached for share in self._at(edge)._pull_all(grads, records)]

    def _pull_all(self, grads: SampleGrads, records: int) -> list[tuple[TrackedParameter, SampleGrads]]:
        if hasattr(self._edge.node, "variable"):
            return [(tracked, grads) for tracked in self.tracked_parameters]
        largest = max(
            sum(tracked.parameter.numel() for tracked in self.tracked_parameters), empty_at(self._edge).numel()
        )
        dense = [
            tracked
            for tracked in self.tracked_parameters
            if not _is_too_large(tracked, self.tracked_parameters, records)
        ]
        shares: list[tuple[TrackedParameter, SampleGrads]] = [
            (tracked, ChunkedGrads(partial(self._pull_one, grads, tracked), records, largest))
            for tracked in self.tracked_parameters
            if tracked not in dense
        ]
        # Allocated first, because a piece for each chunk would keep the chunks' room on the heap from being reused.
        pulled = [leaf.new_empty(records, *leaf.shape, dtype=wide_type(leaf)) for leaf in self.leaves(dense)]
        for chunk in record_chunks(records, largest) if dense and records else ():
            for whole, part in zip(pulled, self._pull(grads.materialize(chunk), dense), strict=True):
                whole[chunk] = part
        return shares + [(tracked, DenseGrads(whole)) for tracked, whole in zip(dense, pulled, strict=True)]

    def _pull_one(self, grads: SampleGrads, tracked: TrackedParameter, records: slice) -> Tensor:
        return self._pull(grads.materialize(records), [tracked])[0]

    def _pull(self, grads: Tensor, tracked_parameters: list[TrackedParameter]) -> Sequence[Tensor]:
        """Return each parameter's [n, *shape] gradients from the tensor's."""
        if not len(grads):
            return [leaf.new_zeros(0, *leaf.shape) for leaf in self.leaves(tracked_parameters)]
        if not self.tapped and len(grads) > 1:
            # This is what `is_grads_batched` does, which takes no edge.
            batched = autograd_vmap(partial(self._differentiate, tracked_parameters), allow_none_pass_through=True)
            try:
                with diverting(self.tracked_parameters):
                    found = batched(grads)
                if all(grad is not None for grad in found):
                    return found
            except RuntimeError:
                pass  # Some backward functions cannot be batched. A real failure recurs below.
        return [
            torch.stack(each)
            for each in zip(*(self.pull_back(grad, tracked_parameters) for grad in grads), strict=True)
        ]

    def pull_back(self, grad: Tensor, tracked_parameters: list[TrackedParameter]) -> list[Tensor]:
        """Return each parameter's gradient from one gradient of the tensor."""
        with diverting(self.tracked_parameters) as collected:
            found = self._differentiate(tracked_parameters, grad)
        totals = []
        for tracked, leaf, direct in zip(tracked_parameters, self.leaves(tracked_parameters), found, strict=True):
            total = widen(torch.zeros_like(leaf) if direct is None else direct.to_dense())
            for part in collected[self.tracked_parameters.index(tracked)]:
                total = total + part.weighted_sum(torch.ones_like(part.squared_norms()))
            totals.append(total)
        return totals

    def _differentiate(self, tracked_parameters: list[TrackedParameter], grad: Tensor) -> tuple[Any, ...]:
        with disable_subclass_torch_function():
            grad = grad.to(empty_at(self._edge).dtype)
        # A checkpoint may recompute inside, and must be captured as it was the first time.
        with enable_torch_function():
            return torch.autograd.grad(
                [self._edge], self.leaves(tracked_parameters), [grad], retain_graph=True, allow_unused=True
            )


def _is_too_large(tracked: TrackedParameter, together: list[TrackedParameter], records: int) -> bool:
    """Return whether its gradients are better made again in the step, in chunks, than held for all records."""
    if tracked.conventions.sharded:
        return False
    if tracked.looked_up and records * tracked.parameter.numel() > _DENSE_TABLE_LIMIT:
        return True
    # Each such parameter takes two passes of its own.
    return len(together) <= 2 and records * sum(other.parameter.numel() for other in together) > _DENSE_LIMIT


def reaches_records(tensor: Tensor) -> bool:
    """Return whether a gradient of `tensor` could bring a tap anything but zeros."""
    return tensor.grad_fn is not None and any(
        hasattr(node, "tapped_rows") for node in history(tensor.grad_fn, through_empty=False)
    )


def find_source(tensor: Tensor) -> Source | None:
    """Return the source that `tensor` is, or None if no wrapped parameter alone accounts for its gradient."""
    if tensor.grad_fn is None:
        tracked = find_tracked(tensor)
        return None if tracked is None else Source(tensor, [tracked], flipped=False, stand_ins={tracked: tensor})
    with suppress(UntraceableError):
        source = _derived_source(tensor, through_empty=True)
        if source is not None and not source.tapped:
            return source
    # The sum of an empty selection is a constant, whatever lies behind it. Finding that out takes longer.
    return _derived_source(tensor, through_empty=False)


def _derived_source(tensor: Tensor, through_empty: bool) -> Source | None:
    leaves: dict[TrackedParameter, Tensor] = {}
    tapped = foreign = False
    for node in history(tensor.grad_fn, through_empty):
        if hasattr(node, "variable"):
            tracked = find_tracked(node.variable)
            foreign |= tracked is None or tracked in leaves
            leaves |= {} if tracked is None else {tracked: node.variable}
        elif hasattr(node, "tapped_rows"):
            if not node.tapped_rows.guess:
                raise UntraceableError
            tapped = True
    # Detaching it would cut off the other leaves. Left attached, it trips the parameters' guards.
    return Source(tensor, list(leaves), transposes_leaf(tensor), tapped, leaves) if leaves and not foreign else None


def penalty_grads(penalty: Tensor) -> dict[Tensor, Tensor]:
    """Return the gradients of a scalar that is computed from wrapped parameters and constants."""
    if not isinstance(penalty, Tensor) or penalty.numel() != 1 or not penalty.requires_grad:
        raise InvalidArgumentError("A penalty must be a tensor of one element that is computed from the parameters.")
    try:
        source = None if tag_of(penalty) else find_source(penalty)
    except UntraceableError:
        source = None
    if source is None:
        raise InvalidArgumentError(
            "This penalty depends on the records, or on tensors that need gradients and are not the private model's. "
            "Add a term that depends on records to each record's loss, and detach the other tensors."
        )
    grads = source.pull_back(torch.ones_like(penalty), source.tracked_parameters)
    return {tracked.parameter: grad for tracked, grad in zip(source.tracked_parameters, grads, strict=True)}
