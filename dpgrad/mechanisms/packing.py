"""Joining the small per-record gradients of many parameters, so that they take one norm and one sum.

Dense ones, such as those of biases and gains, are laid side by side. Factored ones of one shape are stacked. A tiny
table or a tiny head is made dense first, which takes fewer calls than its factors would.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.shards import is_sharded
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.merge import TiedGrads
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.grad_samplers.stacked import StackedGrads

#: Copying this many values costs about as much as the calls that it saves.
SMALL = 1 << 16
# The same, for values that must also be computed.
_TINY = 1 << 14

#: Each parameter's per-record gradients, with the factor that undoes the loss's mean and any loss scaling.
ScaledGrads = dict[Tensor, tuple[SampleGrads, Any]]


class Pack(NamedTuple):
    """The per-record gradients of one or more parameters. Times `scale`, they are those of each record's own loss."""

    parameters: list[Tensor]
    grads: SampleGrads
    scale: Any

    def sums(self, scaled_weights: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Return each parameter with its weighted sum. `scaled_weights` are the records' weights times `scale`.

        The sums of one pack may share their memory.
        """
        first = self.parameters[0]
        if scaled_weights.device != first.device and not is_sharded(first):
            scaled_weights = scaled_weights.to(first.device)
        total = self.grads.weighted_sum(scaled_weights)
        if len(self.parameters) == 1:
            return [(first, total)]
        totals = total.unbind() if type(self.grads) is StackedGrads else split_like(total, self.parameters)
        return zip(self.parameters, totals, strict=True)


def split_like(flat: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cut `flat`, which must not be used again, into consecutive tensors with the shapes of `parameters`.

    They share its memory, but autograd does not take them for views. A view in `p.grad` would refuse `detach_()`.
    """
    pieces = flat.unsafe_split_with_sizes([p.numel() for p in parameters])
    for p, piece in zip(parameters, pieces, strict=True):
        axes = p.ndim
        if axes > 1:
            piece.resize_(*p.shape)  # Not `resize_as_`, which a sharded parameter refuses.
        elif axes == 0:
            piece.squeeze_()
    return pieces


def pack(parameters: list[Tensor], grads: ScaledGrads) -> list[Pack]:
    """Take the gradients of `parameters` out of `grads`, and join the small ones that are alike.

    The packs are in the order of their first parameters.
    """
    alike: dict[object, tuple[list[Tensor], list[Any], Any]] = {}
    for p in parameters:
        entry = grads.pop(p, None)
        if entry is None:
            continue
        sample, scale = entry
        if type(sample) is not DenseGrads and _is_cheaper_dense(sample, p):
            sample = DenseGrads(sample.materialize())
        kind = (_kind_of(sample) or id(p), id(scale))  # One that cannot be joined is a kind of its own.
        if kind not in alike:
            alike[kind] = ([], [], scale)
        members, samples, _ = alike[kind]
        members.append(p)
        samples.append(sample)
    return [Pack(members, _joined(samples), scale) for members, samples, scale in alike.values()]


def _is_cheaper_dense(sample: SampleGrads, parameter: Tensor) -> bool:
    """Return whether `sample` is a tiny table's gradients, or a tiny matrix's with one term for each record."""
    if type(sample) is OuterGrads:
        records, terms, _ = sample.left.shape
        return terms == 1 and records * parameter.numel() <= _TINY
    lookup = sample.lookup if type(sample) is TiedGrads else sample
    return type(lookup) is LookupGrads and lookup.ids.shape[0] * parameter.numel() <= _TINY


def _kind_of(sample: SampleGrads) -> tuple[object, ...] | None:
    """Return what other gradients must have in common with `sample` to be joined with it, or None if none may be."""
    if type(sample) is DenseGrads:
        rows = sample.grads
        return (rows.dtype, rows.device) if rows.numel() <= SMALL else None
    if type(sample) is OuterGrads:
        records, terms, m = sample.left.shape
        n = sample.right.shape[2]
        # The sum counts too, because it is copied out of the stack before it gets its noise.
        if records * terms * (m + n) <= SMALL and m * n <= SMALL:
            return (sample.left.dtype, sample.left.device, records, terms, m, n)
    return None


def _joined(samples: list[Any]) -> SampleGrads:
    """Return `samples`, which are of one kind, as the gradients of one tensor. The list is emptied to free them."""
    joined: SampleGrads
    if len(samples) == 1:
        joined = samples[0]
    elif type(samples[0]) is OuterGrads:
        joined = StackedGrads(samples)
    else:
        joined = DenseGrads(torch.cat([_as_matrix(sample.grads) for sample in samples], 1))
    samples.clear()
    return joined


def _as_matrix(rows: Tensor) -> Tensor:
    """Return [B, ...] `rows` as [B, n]."""
    axes = rows.ndim
    if axes == 2:
        return rows
    return rows.flatten(1) if axes > 2 else rows.unsqueeze(1)
