"""Joining the small per-record gradients of many parameters, so that they take one norm and one sum.

Dense ones, such as those of biases and gains, are laid side by side. Factored ones of one shape are stacked. A tiny
table or a tiny head is made dense first, which takes fewer calls than its factors would.

On a GPU, a launch costs as much as copying many megabytes. So gradients of any size are joined there, in packs that
each take a small share of the memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from dpgrad.distributed.shards import is_sharded
from dpgrad.grad_samplers.bounded import BoundedGrads, least_room
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.merge import TiedGrads
from dpgrad.grad_samplers.sample_grads import DenseGrads, JoinedGrads, SampleGrads
from dpgrad.grad_samplers.stacked import StackedGrads
from dpgrad.grad_samplers.unit_sums import bounded_forms, unit_sums
from dpgrad.grad_samplers.units import Units

#: Copying this many values costs about as much as the calls that it saves.
SMALL = 1 << 16
# The same, for values that must also be computed.
_TINY = 1 << 14
# On a GPU, a stack of factors holds at most this share of all the gradients' bytes. Its sum takes about as much again.
_PACK_SHARE = 1 / 8
# The sum of dense gradients needs no temporaries, so their packs may be this many times as large.
_DENSE_PACK_FACTOR = 2

#: Each parameter's per-record gradients, with the factor that undoes the loss's mean and any loss scaling.
ScaledGrads = dict[Tensor, tuple[SampleGrads, Any]]


class Pack(NamedTuple):
    """The per-record gradients of one or more parameters. Times `scale`, they are those of each record's own loss."""

    parameters: list[Tensor]
    grads: SampleGrads
    scale: Any
    #: The class of the joined gradients of the rows, which says how a sum is divided between the parameters.
    joined_as: type[SampleGrads]

    def sums(self, scaled_weights: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Return each parameter with its weighted sum. `scaled_weights` are the records' weights times `scale`.

        The sums of one pack may share their memory.
        """
        first = self.parameters[0]
        if scaled_weights.device != first.device and not is_sharded(first):
            scaled_weights = scaled_weights.to(first.device)
        total = self.grads.weighted_sum(scaled_weights)
        if self.joined_as is BoundedGrads:
            return [(p, matrix.view(p.shape)) for p, matrix in zip(self.parameters, total, strict=True)]
        if len(self.parameters) == 1:
            return [(first, total)]
        totals = total.unbind() if self.joined_as is StackedGrads else split_like(total, self.parameters)
        return zip(self.parameters, totals, strict=True)


def split_like(flat: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cut `flat`, which must not be used again, into consecutive tensors with the shapes of `parameters`.

    They share its memory, but autograd does not take them for views. A view in `p.grad` would refuse `detach_()`.
    """
    pieces = flat.unsafe_split_with_sizes([p.numel() for p in parameters])
    is_on_device = not flat.is_cpu
    for p, piece in zip(parameters, pieces, strict=True):
        axes = p.ndim
        if axes > 1 and is_on_device and p.is_contiguous():
            piece.as_strided_(p.shape, p.stride())  # Unlike `resize_`, this does not go through the device's allocator.
        elif axes > 1:
            piece.resize_(*p.shape)  # Not `resize_as_`, which a sharded parameter refuses.
        elif axes == 0:
            piece.squeeze_()
    return pieces


def pack(parameters: list[Tensor], grads: ScaledGrads, units: Units | None = None) -> list[Pack]:
    """Take the gradients of `parameters` out of `grads`, and join the small ones that are alike.

    The packs are in the order of their first parameters. With `units`, they hold the sum of each unit's rows.
    """
    is_on_cpu = all(p.is_cpu for p in parameters)
    room = least_room() if is_on_cpu else _room(grads[p][0] for p in parameters if p in grads)
    packs = [_pack_of(members, units) for members in _sorted_out(parameters, grads, room)]
    forms = [form for each in packs if each.grads.is_bounded for form in bounded_forms(each.grads)]
    stacks = [stack for form in forms if (stack := _stack_in(form)) is not None]
    BoundedGrads.measure_together(stacks, room)
    return packs


@dataclass
class _Members:
    """What is to become one pack."""

    scale: Any
    parameters: list[Tensor] = field(default_factory=list)
    samples: list[SampleGrads] = field(default_factory=list)
    device_bytes: int = 0


def _pack_of(members: _Members, units: Units | None) -> Pack:
    """Return the pack of `members`. Its units are added up at once, so that its dense rows are freed early."""
    rows = _joined(members.samples)
    if units is None:
        return Pack(members.parameters, rows, members.scale, type(rows))
    elements = sum(p.numel() for p in members.parameters)
    return Pack(members.parameters, unit_sums(rows, units, elements), members.scale, type(rows))


def _sorted_out(parameters: list[Tensor], grads: ScaledGrads, room: int) -> list[_Members]:
    """Take the gradients out of `grads`, and group those that are alike. A stack may take `room` bytes of a GPU."""
    groups: list[_Members] = []
    latest_of_kind: dict[object, _Members] = {}
    for p in parameters:
        entry = grads.pop(p, None)
        if entry is None:
            continue
        sample, scale = entry
        if type(sample) is not DenseGrads and _is_cheaper_dense(sample, p):
            sample = DenseGrads(sample.materialize())
        size = _device_bytes(sample)
        most_bytes = room * _DENSE_PACK_FACTOR if type(sample) is DenseGrads else room
        shared_traits = _kind_of(sample) if size <= most_bytes else None
        # One that cannot be joined is a kind of its own.
        kind = (shared_traits or id(p), id(scale))
        group = latest_of_kind.get(kind)
        if group is None or group.device_bytes + size > most_bytes:
            group = latest_of_kind[kind] = _Members(scale)
            groups.append(group)
        group.parameters.append(p)
        group.samples.append(sample)
        group.device_bytes += size
    return groups


def _room(samples: Iterable[SampleGrads]) -> int:
    """Return how many bytes of a GPU one pack of `samples` may take."""
    return max(int(_PACK_SHARE * sum(map(_device_bytes, samples))), least_room())


def _device_bytes(sample: SampleGrads) -> int:
    """Return the size of dense gradients or of outer products' factors on a GPU, and 0 for anything else."""
    if type(sample) is DenseGrads:
        return 0 if sample.stored.is_cpu else sample.stored.nbytes
    outer = sample.outer if type(sample) is TiedGrads else sample
    if type(outer) is OuterGrads and outer.is_bounded:
        return outer.left.nbytes + outer.right.nbytes
    return 0


def _stack_in(grads: SampleGrads) -> BoundedGrads | None:
    if type(grads) is TiedGrads and grads.is_bounded:
        return grads.outer.bounded
    return grads if type(grads) is BoundedGrads else None


def _is_cheaper_dense(sample: SampleGrads, parameter: Tensor) -> bool:
    """Return whether `sample` is a tiny table's gradients, or a tiny matrix's with one term for each record."""
    if sample.is_bounded:
        return False  # A dense norm has no bound added, so the number of records must not decide between the two.
    if type(sample) is OuterGrads:
        records, terms, _ = sample.left.shape
        return terms == 1 and records * parameter.numel() <= _TINY
    lookup = sample.lookup if type(sample) is TiedGrads else sample
    return type(lookup) is LookupGrads and lookup.ids.shape[0] * parameter.numel() <= _TINY


def _kind_of(sample: SampleGrads) -> tuple[object, ...] | None:
    """Return what other gradients must have in common with `sample` to be joined with it, or None if none may be."""
    if type(sample) is DenseGrads:
        rows = sample.stored
        return (rows.dtype, rows.device) if rows.numel() <= SMALL or not rows.is_cpu else None
    if type(sample) is OuterGrads:
        records, terms, m = sample.left.shape
        n = sample.right.shape[2]
        # The sum counts too, because it is copied out of the stack before it gets its noise.
        is_small = records * terms * (m + n) <= SMALL and m * n <= SMALL and sample.shape is None
        if is_small or sample.is_bounded:
            return (sample.left.dtype, sample.left.device, records, terms, m, n)
    return None


def _joined(samples: list[Any]) -> SampleGrads:
    """Return `samples`, which are of one kind, as the gradients of one tensor. The list is emptied to free them."""
    joined: SampleGrads
    if type(samples[0]) is OuterGrads and samples[0].is_bounded:
        joined = BoundedGrads([sample.left for sample in samples], [sample.right for sample in samples])
    elif len(samples) == 1:
        joined = samples[0]
    elif type(samples[0]) is OuterGrads:
        joined = StackedGrads(samples)
    else:
        joined = JoinedGrads([_as_matrix(sample.stored) for sample in samples])
    samples.clear()
    return joined


def _as_matrix(rows: Tensor) -> Tensor:
    """Return [B, ...] `rows` as [B, n]."""
    axes = rows.ndim
    if axes == 2:
        return rows
    return rows.flatten(1) if axes > 2 else rows.unsqueeze(1)
