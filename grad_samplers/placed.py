"""Putting the gradients of parts of a batch at their records' positions in the whole.

No part is padded to the batch's size. So B parts of one record each take the memory of one batch, and not of B.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.devices import upload
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, per_row, wide_type


class PartGrads(NamedTuple):
    """The gradients of some records of a batch. Row i of `grads` is that of the record at `positions[i]`."""

    positions: Sequence[int]
    grads: SampleGrads


def _index_of(positions: Sequence[int], device: torch.device) -> slice | Tensor:
    """Return what picks `positions` from a tensor on `device`."""
    if isinstance(positions, range):
        return slice(positions.start, positions.stop, positions.step)
    return upload(torch.tensor(positions, device="cpu"), device)


class PlacedGrads(SampleGrads):
    """The gradients of `parameter` for `records` records, from `parts` that share no record. The others have zeros."""

    def __init__(self, parts: Sequence[PartGrads], records: int, parameter: Tensor) -> None:
        self.parts = parts
        self._records = records
        self._parameter = parameter
        self.is_bounded = any(part.grads.is_bounded for part in parts)

    @property
    def record_count(self) -> int:
        return self._records

    def squared_norms(self) -> Tensor:
        own_norms = [part.grads.squared_norms() for part in self.parts]
        # The margin of clipping follows the norms' type, so that must be the least precise one in use.
        squared = min(own_norms, key=Tensor.element_size).new_zeros(self._records)
        for part, norms in zip(self.parts, own_norms, strict=True):
            squared[_index_of(part.positions, squared.device)] = norms.to(squared.dtype)
        return squared

    def weighted_sum(self, weights: Tensor) -> Tensor:
        def sum_of(part: PartGrads) -> Tensor:
            return part.grads.weighted_sum(weights[_index_of(part.positions, weights.device)].contiguous())

        first, *others = self.parts
        total = sum_of(first)
        for part in others:
            total += sum_of(part)
        return total

    def materialize(self, records: slice = slice(None)) -> Tensor:
        wanted = range(self._records)[records]
        parameter = self._parameter
        dense = torch.zeros(len(wanted), *parameter.shape, dtype=wide_type(parameter), device=parameter.device)
        for part in self.parts:
            for rows in _stretches(part.positions, wanted):
                places = [wanted.index(position) for position in part.positions[rows]]
                dense[_index_of(places, dense.device)] = part.grads.materialize(rows).to(dense.dtype)
        return dense


def _stretches(positions: Sequence[int], wanted: range) -> Iterator[slice]:
    """Yield each longest stretch of `positions` in which all are `wanted`."""
    start = None
    for row, position in enumerate(positions):
        if position in wanted and start is None:
            start = row
        elif position not in wanted and start is not None:
            yield slice(start, row)
            start = None
    if start is not None:
        yield slice(start, len(positions))


def place(parts: Sequence[PartGrads], records: int, parameter: Tensor) -> list[SampleGrads]:
    """Return gradients for all `records` records that add up to `parts`. Unless parts overlap, there is just one."""
    summands = []
    for disjoint in _disjoint_sets(parts):
        joined = _join_alike(disjoint)
        is_whole = len(joined) == 1 and list(joined[0].positions) == list(range(records))
        summands.append(joined[0].grads if is_whole else PlacedGrads(joined, records, parameter))
    return summands


def add_placed(total: Tensor | None, dense: Tensor, positions: Sequence[int], records: int) -> Tensor:
    """Add the [n, ...] gradients `dense` in place to the `positions` of `total`, or of zeros for `records` records."""
    if total is None:
        total = dense.new_zeros(records, *dense.shape[1:])
    total[_index_of(positions, total.device)] += dense
    return total


def _disjoint_sets(parts: Sequence[PartGrads]) -> list[list[PartGrads]]:
    """Sort `parts` into sets within which no two share a record."""
    sets: list[tuple[set[int], list[PartGrads]]] = []
    for part in parts:
        found = next((each for each in sets if each[0].isdisjoint(part.positions)), None)
        if found is None:
            found = (set(), [])
            sets.append(found)
        taken, members = found
        taken.update(part.positions)
        members.append(part)
    return [members for _, members in sets]


def _tensors_of(grads: SampleGrads) -> tuple[Tensor, ...]:
    """Return the [B, ...] tensors that are all that `grads` hold of their records, or none if that is not known."""
    if type(grads) is DenseGrads:
        return (grads.stored,)
    if type(grads) is OuterGrads:
        return grads.left, grads.right
    if type(grads) is LookupGrads:
        return grads.ids, grads.rows
    return ()


def _with_tensors(like: Any, tensors: list[Tensor]) -> SampleGrads:
    """Return gradients of the same form as `like`, given what `_tensors_of` is to return for them."""
    if type(like) is OuterGrads:
        return OuterGrads(tensors[0], tensors[1], like.shape)
    if type(like) is LookupGrads:
        return LookupGrads(tensors[0], tensors[1], like.table_size, like.row_shape)
    return DenseGrads(tensors[0])


def _join_alike(parts: list[PartGrads]) -> list[PartGrads]:
    """Join those of the disjoint `parts` that have the same form and sizes, so that they take one norm and one sum."""
    by_form: dict[object, list[PartGrads]] = {}
    for part in sorted(parts, key=lambda part: part.positions[0]):
        layouts = tuple((tensor.shape[1:], tensor.dtype) for tensor in _tensors_of(part.grads))
        form = (type(part.grads), layouts) if layouts else id(part)
        by_form.setdefault(form, []).append(part)
    return [members[0] if len(members) == 1 else _joined(members) for members in by_form.values()]


def _joined(parts: list[PartGrads]) -> PartGrads:
    """Return `parts`, which are alike, as one whose positions rise."""
    positions = [position for part in parts for position in part.positions]
    tensors = [torch.cat(same) for same in zip(*(_tensors_of(part.grads) for part in parts), strict=True)]
    rising = sorted(positions)
    if positions != rising:
        order = _index_of(sorted(range(len(positions)), key=positions.__getitem__), tensors[0].device)
        tensors = [tensor[order] for tensor in tensors]
    return PartGrads(rising, _with_tensors(parts[0].grads, tensors))


class _RescaledGrads(SampleGrads):
    """Record b's gradient in `grads` times `factors[b]`, which is positive."""

    def __init__(self, grads: SampleGrads, factors: Tensor) -> None:
        self._grads = grads
        self._factors = factors
        self.is_bounded = grads.is_bounded

    @property
    def record_count(self) -> int:
        return len(self._factors)

    def squared_norms(self) -> Tensor:
        squared = self._grads.squared_norms()
        return squared * self._factors.to(squared.dtype).square()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._grads.weighted_sum(weights * self._factors.to(weights.dtype))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        dense = self._grads.materialize(records)
        return dense * per_row(self._factors[records].to(dense.dtype), dense)


def rescaled(grads: SampleGrads, factors: Sequence[float], parameter: Tensor) -> SampleGrads:
    """Return the `grads` of `parameter`, with each record's times its own of the positive `factors`."""
    on_host = torch.tensor(factors, dtype=wide_type(parameter), device="cpu")
    scaled = _RescaledGrads(grads, upload(on_host, parameter.device))
    return DenseGrads(scaled.materialize()) if type(grads) is DenseGrads else scaled
