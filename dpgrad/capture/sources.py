"""Tensors that are computed from parameters alone, and the way from their gradients back to the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpgrad.capture.slots import Slot, diverting, slot_of
from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers.embedding import lookup_grads
from dpgrad.grad_samplers.linear import transposed
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, SampleGrads, record_chunks, widen
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch

_COPIES = ("ToCopyBackward0", "CloneBackward0", "AliasBackward0")
_RESHAPES = ("ViewBackward", "UnsafeViewBackward", "UnsqueezeBackward", "SqueezeBackward")
_LOOKUP = "dpgrad lookup"
_DENSE_LIMIT = 1 << 25


class UntraceableError(Exception):
    """A tensor without a tag turns out to have been computed from records."""


@dataclass(eq=False)
class Source:
    """A tensor that all records share, with the parameters that it comes from."""

    tensor: Tensor
    slots: list[Slot]
    #: None unless the tensor is its one parameter, or a copy of it; then whether it is transposed.
    flipped: bool | None
    #: Whether its history has taps, which cannot be differentiated for many records at once.
    tapped: bool = False
    #: What autograd knows each parameter as, if that is not the parameter itself.
    stand_ins: dict[Slot, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._node = self.tensor.grad_fn
        self._lookup = None if self.flipped is not None else _lookup(self._node)

    def leaves(self, slots: list[Slot]) -> list[Tensor]:
        """Return the tensors through which autograd reaches `slots`."""
        return [self.stand_ins.get(slot, slot.parameter) for slot in slots]

    def deliver(self, batch: Batch, grads: SampleGrads, inputs: list[Tensor]) -> None:
        """Hand each parameter its share of the tensor's per-record gradients."""
        if self.flipped is not None:
            self.slots[0].deliver(batch, transposed(grads) if self.flipped else grads, inputs)
            return
        if self.tensor.grad_fn is not self._node:
            self.slots[0].refuse(
                f"A tensor computed from {self.slots[0].name} was changed in place after it had been used. "
                "Write that change out of place."
            )
        if self._lookup is not None:
            ids, *options = self._lookup
            rows = grads.materialize().reshape(batch.size, ids.numel(), self.slots[0].parameter.shape[1])
            table = lookup_grads(
                ids.reshape(1, -1).expand(batch.size, -1), rows, len(self.slots[0].parameter), *options
            )
            self.slots[0].deliver(batch, table, [])
            return
        elements = sum(slot.parameter.numel() for slot in self.slots)
        largest = max(elements, self.tensor.numel())
        if len(self.slots) <= 2 and not self.slots[0].conventions.sharded and batch.size * elements > _DENSE_LIMIT:
            for slot in self.slots:
                slot.deliver(batch, ChunkedGrads(partial(self._pull_one, grads, slot), batch.size, largest), inputs)
            return
        pulled = [self._pull(grads.materialize(chunk), self.slots) for chunk in record_chunks(batch.size, largest)]
        for slot, chunks in zip(self.slots, zip(*pulled, strict=True), strict=True):
            slot.deliver(batch, DenseGrads(torch.cat(chunks)), [])

    def _pull_one(self, grads: SampleGrads, slot: Slot, records: slice) -> Tensor:
        return self._pull(grads.materialize(records), [slot])[0]

    def _pull(self, grads: Tensor, slots: list[Slot]) -> Sequence[Tensor]:
        """Return each slot's [n, *shape] gradients from the tensor's."""
        if not len(grads):
            return [leaf.new_zeros(0, *leaf.shape) for leaf in self.leaves(slots)]
        if not self.tapped and len(grads) > 1:
            try:
                with diverting(self.slots):
                    found = self._differentiate(grads, slots, batched=True)
                if all(grad is not None for grad in found):
                    return found
            except RuntimeError:
                pass  # Some backward functions cannot be batched. A real failure recurs below.
        return [torch.stack(each) for each in zip(*(self.pull_back(grad, slots) for grad in grads), strict=True)]

    def pull_back(self, grad: Tensor, slots: list[Slot]) -> list[Tensor]:
        """Return each slot's gradient from one gradient of the tensor."""
        with diverting(self.slots) as collected:
            found = self._differentiate(grad, slots, batched=False)
        totals = []
        for slot, leaf, direct in zip(slots, self.leaves(slots), found, strict=True):
            total = widen(torch.zeros_like(leaf) if direct is None else direct.to_dense())
            for part in collected[self.slots.index(slot)]:
                total = total + part.weighted_sum(torch.ones_like(part.squared_norms()))
            totals.append(total)
        return totals

    def _differentiate(self, grad: Tensor, slots: list[Slot], batched: bool) -> tuple[Any, ...]:
        parameters = self.leaves(slots)
        with torch._C.DisableTorchFunctionSubclass():
            edge: Any = self.tensor if batched else torch.autograd.graph.get_gradient_edge(self.tensor)
            grad = grad.to(self.tensor.dtype)
        # A checkpoint may recompute inside, and must be captured as it was the first time.
        with torch._C._EnableTorchFunction():
            return torch.autograd.grad(
                [edge], parameters, [grad], retain_graph=True, allow_unused=True, is_grads_batched=batched
            )


def history(node: Any, through_empty: bool = True) -> Iterator[Any]:
    """Yield each autograd node that `node` reaches, itself included.

    Without `through_empty`, paths through a tensor with no elements are left out. They carry only zeros.
    """
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        if not through_empty and all(0 in result.shape for result in node._input_metadata):
            continue
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def reaches_records(tensor: Tensor) -> bool:
    """Return whether a gradient of `tensor` could bring a tap anything but zeros."""
    return tensor.grad_fn is not None and any(
        hasattr(node, "tapped_rows") for node in history(tensor.grad_fn, through_empty=False)
    )


def _flipped(tensor: Tensor) -> bool | None:
    """Return whether `tensor` is the transpose of a parameter, or None if it is more than a copy or a transpose."""
    node: Any = tensor.grad_fn
    flipped = False
    while not hasattr(node, "variable"):
        name = node.name()
        if tensor.ndim == 2 and name == "TBackward0":
            flipped = not flipped
        elif tensor.ndim == 2 and name == "TransposeBackward0":
            flipped ^= (node._saved_dim0 - node._saved_dim1) % 2 == 1
        elif tensor.ndim == 2 and name == "PermuteBackward0":
            flipped ^= node._saved_dims[0] % 2 == 1
        elif name not in _COPIES:
            return None
        node = node.next_functions[0][0]
    return flipped if node.variable.device == tensor.device and not tensor.is_complex() else None


def note_lookup(
    rows: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> None:
    """Remember which `rows` of a table all records share, so that their gradients need not fill the table."""
    node: Any = rows.grad_fn
    if hasattr(node.next_functions[0][0], "variable"):
        node.metadata[_LOOKUP] = indices.clone(), padding_idx, scale_grad_by_freq


def _lookup(node: Any) -> tuple[Any, ...] | None:
    """Return what `note_lookup` remembered of `node`, or of the node that it only reshapes."""
    while node is not None and (node.name() in _COPIES or node.name().startswith(_RESHAPES)):
        node = node.next_functions[0][0]
    return None if node is None else node.metadata.get(_LOOKUP)


def find_source(tensor: Tensor) -> Source | None:
    """Return the source that `tensor` is, or None if no wrapped parameter alone accounts for its gradient."""
    if tensor.grad_fn is None:
        slot = slot_of(tensor)
        return None if slot is None else Source(tensor, [slot], flipped=False, stand_ins={slot: tensor})
    try:
        return _derived_source(tensor, through_empty=True)
    except UntraceableError:
        # The sum of an empty selection has the records in its history, and yet is a constant.
        return _derived_source(tensor, through_empty=False)


def _derived_source(tensor: Tensor, through_empty: bool) -> Source | None:
    leaves: dict[Slot, Tensor] = {}
    tapped = foreign = False
    for node in history(tensor.grad_fn, through_empty):
        if hasattr(node, "variable"):
            slot = slot_of(node.variable)
            foreign |= slot is None or slot in leaves
            leaves |= {} if slot is None else {slot: node.variable}
        elif hasattr(node, "tapped_rows"):
            if not node.tapped_rows.guess:
                raise UntraceableError
            tapped = True
    # Detaching it would cut off the other leaves. Left attached, it trips the parameters' guards.
    return Source(tensor, list(leaves), _flipped(tensor), tapped, leaves) if leaves and not foreign else None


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
    grads = source.pull_back(torch.ones_like(penalty), source.slots)
    return {slot.parameter: grad for slot, grad in zip(source.slots, grads, strict=True)}
