"""Turn the gradients of rows into those of privacy units, each of which is the sum of its rows'.

A row's gradient in factors is a sum of terms. So is a unit's: it has the terms of all its rows. Its norm is therefore
computed, and checked or bounded, as that of one long record is. The weighted sum needs no units at all, because each
row can be given its unit's weight.

The work for a norm from factors grows with the square of the number of terms. So a unit with many rows is made dense.
That depends on its own number of rows alone, because on a GPU the two forms are clipped a little differently.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from dpgrad.grad_samplers.bounded import BoundedGrads
from dpgrad.grad_samplers.conv import cheaper_dense_route, take_route
from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.grad_samplers.conv.kernels import FusedGrads
from dpgrad.grad_samplers.conv.shape import ConvFactors
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.experts import ExpertGrads
from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.linear import OuterGrads, is_dense_smaller
from dpgrad.grad_samplers.merge import TiedGrads
from dpgrad.grad_samplers.row_maps import RowMappedGrads
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, MovedGrads, SampleGrads, record_chunks
from dpgrad.grad_samplers.short_units import MOST_TERMS, short_unit_estimate
from dpgrad.grad_samplers.stacked import StackedGrads
from dpgrad.grad_samplers.units import EqualUnits, Units

# The forms that `_joined` takes.
_IN_TERMS = (OuterGrads, StackedGrads, BoundedGrads, TiedGrads, GhostGrads, RowMappedGrads)


def unit_sums(rows: SampleGrads, units: Units, elements: int) -> SampleGrads:
    """Return the gradients of `units`, given those of their `rows`, each of which has `elements` values."""
    if type(rows) is MovedGrads:
        return MovedGrads(unit_sums(rows.grads, units, elements), rows.axis)
    if type(rows) is ExpertGrads:
        return rows.of_units(units)
    if type(rows) is ChunkedGrads:
        elements = rows.elements
    if units.row_order is not None:
        rows = _reordered(rows, units.row_order, elements)

    if isinstance(rows, DenseGrads):
        return DenseGrads(units.add_up(rows.stored))
    if type(rows) is LookupGrads:
        apart = rows.without_repeats_in(units.owners(rows.ids.device))
        return _DisjointUnits(apart, units, elements)
    if type(rows) is FusedGrads:
        # Its norm bounds its sum only because one kernel rounds both alike. So the units get their own sums.
        parts = [(equal.units, FusedGrads(_joined_factors(rows.factors, equal))) for equal in units.by_size]
        return _one_after_another(parts)
    if type(rows) is TiedGrads:
        rows = TiedGrads(rows.lookup.without_repeats_in(units.owners(rows.lookup.ids.device)), rows.outer)
    if type(rows) in _IN_TERMS:
        return _from_terms(rows, units, elements)
    return _from_dense_chunks(rows, units, elements)


def bounded_forms(grads: SampleGrads) -> Sequence[SampleGrads]:
    """Return the gradients from which the norms of `grads` come, if those are bounds. That may be `grads` itself."""
    if type(grads) is _UnitsInParts:
        return [form for _, part in grads.parts for form in bounded_forms(part)]
    if type(grads) is _BoundedUnits:
        return grads.joined
    return [grads] if grads.is_bounded else []


def _reordered(rows: SampleGrads, order: Sequence[int], elements: int) -> SampleGrads:
    """Return a copy of the gradients, in which row i is row `order[i]` of `rows`."""
    everything = slice(0, len(order))
    singles = EqualUnits(everything, everything, size=1, order=torch.tensor(order, device="cpu"))
    if isinstance(rows, DenseGrads):
        return DenseGrads(singles.split(rows.stored).squeeze(1))
    if type(rows) is LookupGrads:
        return _reordered_lookup(rows, singles)
    if type(rows) is TiedGrads:
        return TiedGrads(_reordered_lookup(rows.lookup, singles), _joined_outer(rows.outer, singles))
    if type(rows) is FusedGrads:
        return FusedGrads(_joined_factors(rows.factors, singles))
    if type(rows) in _IN_TERMS:
        return _joined(rows, singles)

    def compute(chunk: slice) -> Tensor:
        return torch.cat([rows.materialize(slice(row, row + 1)) for row in order[chunk]])

    return ChunkedGrads(compute, len(order), elements)


def _reordered_lookup(rows: LookupGrads, singles: EqualUnits) -> LookupGrads:
    return LookupGrads(singles.join_terms(rows.ids), singles.join_terms(rows.rows), rows.table_size, rows.row_shape)


# --- Any form, through its dense gradients ---


def _from_dense_chunks(rows: SampleGrads, units: Units, elements: int) -> SampleGrads:
    """Return the units' gradients, from a bounded number of materialised rows at a time."""
    if len(record_chunks(units.row_count, elements)) == 1:
        return DenseGrads(units.add_up(rows.materialize(slice(0, units.row_count))))
    elements_of_largest_unit = elements * max(units.sizes)
    return ChunkedGrads(
        lambda chosen: _materialize(rows, units, chosen, elements), len(units), elements_of_largest_unit
    )


def _materialize(rows: SampleGrads, units: Units, chosen: slice, elements: int) -> Tensor:
    """Return the dense gradients of the `chosen` units."""
    own_rows = units.rows_of(chosen)
    selected = units.select(chosen)
    if len(selected) != 1:
        return selected.add_up(rows.materialize(own_rows))
    # One unit's rows may be too many to hold at once.
    first, *later = [
        slice(own_rows.start + chunk.start, own_rows.start + chunk.stop)
        for chunk in record_chunks(selected.row_count, elements)
    ]
    total = rows.materialize(first).sum(0, keepdim=True)
    for chunk in later:
        total += rows.materialize(chunk).sum(0, keepdim=True)
    return total


# --- Forms that are sums of terms ---


def _from_terms(rows: SampleGrads, units: Units, elements: int) -> SampleGrads:
    """Return the units' gradients: dense for those that are cheaper so, and in the rows' factors for the others."""
    parts: list[tuple[slice, SampleGrads]] = []
    for is_dense, neighbours in groupby(units.by_size, lambda equal: _is_cheaper_dense(rows, equal)):
        stretches = list(neighbours)
        if is_dense:
            parts += [(equal.units, DenseGrads(_dense(rows, equal))) for equal in stretches]
            continue
        chosen = slice(stretches[0].units.start, stretches[-1].units.stop)
        selected = units.select(chosen)
        own_rows = rows if selected is units else _joined(rows, EqualUnits.of_single_rows(units.rows_of(chosen)))
        if isinstance(own_rows, FactoredGrads) and not own_rows.is_bounded:
            parts.append((chosen, _CheckedUnits(own_rows, selected)))
        else:
            parts.append((chosen, _BoundedUnits(own_rows, selected)))
    return _one_after_another(parts)


def _joined(rows: SampleGrads, equal: EqualUnits) -> SampleGrads:
    """Return the gradients of the units `equal`, in the form of `rows`. The factors are views wherever they can be."""
    if type(rows) is OuterGrads:
        return _joined_outer(rows, equal)
    if type(rows) is StackedGrads:
        return StackedGrads.of_factors(equal.join_terms(rows.left, axis=1), equal.join_terms(rows.right, axis=1))
    if type(rows) is BoundedGrads:
        return _joined_stack(rows, equal)
    if type(rows) is TiedGrads:
        lookup = rows.lookup.with_distinct(equal.join_terms(rows.lookup.ids), equal.join_terms(rows.lookup.rows))
        return TiedGrads(lookup, _joined_outer(rows.outer, equal))
    if type(rows) is GhostGrads:
        return GhostGrads(_joined_factors(rows.factors, equal))
    assert type(rows) is RowMappedGrads
    unmapped = _joined(rows.grads, equal)
    assert isinstance(unmapped, GhostGrads | OuterGrads)
    return RowMappedGrads(unmapped, equal.split(rows.coordinates).sum(1), rows.row_map)


def _joined_outer(rows: OuterGrads, equal: EqualUnits) -> OuterGrads:
    joined = OuterGrads(equal.join_terms(rows.left), equal.join_terms(rows.right), rows.shape)
    if rows.is_bounded:
        joined.bounded = _joined_stack(rows.bounded, equal)
    return joined


def _joined_stack(rows: BoundedGrads, equal: EqualUnits) -> BoundedGrads:
    left, right = equal.join_terms(rows.left, axis=1), equal.join_terms(rows.right, axis=1)
    return rows.with_factors(left, right, rows_each=equal.size)


def _joined_factors(factors: ConvFactors, equal: EqualUnits) -> ConvFactors:
    factors.check_unchanged()
    image, signal = (equal.split(factor).flatten(0, 2) for factor in factors.by_record())
    return ConvFactors(image, signal, replace(factors.shape, rows=factors.shape.rows * equal.size))


def _is_cheaper_dense(rows: SampleGrads, equal: EqualUnits) -> bool:
    """Return whether the units `equal` should be dense. Where norms are bounds, only their size decides that."""
    if equal.size == 1:
        return False  # Such a unit is treated as it is in a batch that has no larger ones.
    if type(rows) is OuterGrads:
        return rows.prefers_dense(equal.size)
    if type(rows) is StackedGrads:
        return rows.rows.prefers_dense(equal.size)
    if type(rows) is BoundedGrads:
        _, _, terms, m = rows.left.shape
        return is_dense_smaller(terms * equal.size, m, rows.right.shape[3], rows.left.element_size())
    if type(rows) is TiedGrads:
        return rows.outer.prefers_dense(equal.size)
    if type(rows) is GhostGrads:
        return cheaper_dense_route(_joined_factors(rows.factors, equal)) is not None
    assert type(rows) is RowMappedGrads
    return _is_cheaper_dense(rows.grads, equal)


def _dense(rows: SampleGrads, equal: EqualUnits) -> Tensor:
    """Return the dense gradients of the units `equal`, without those of their rows."""
    if type(rows) is RowMappedGrads:
        return rows.row_map.apply(_dense(rows.grads, equal))
    if type(rows) is GhostGrads:
        factors = _joined_factors(rows.factors, equal)
        route = cheaper_dense_route(factors)
        assert route is not None
        return take_route(route, factors.image, factors.signal, factors.shape).materialize()
    # A stack comes with its layers outermost in memory. The norm and the sum would each copy that.
    return _joined(rows, equal).materialize().contiguous()


# --- The forms that units' gradients take ---


class _CheckedUnits(FactoredGrads):
    """Units in their rows' factors. One whose terms cancel, within a row or between rows, is materialised."""

    def __init__(self, rows: FactoredGrads, units: Units) -> None:
        self._rows = rows
        self._units = units

    def estimate(self) -> tuple[Tensor, Tensor]:
        rows = self._rows
        if isinstance(rows, OuterGrads | StackedGrads) and rows.left.numel() and rows.right.numel():
            left, right = (rows.left, rows.right) if rows.left.ndim == 4 else (rows.left[None], rows.right[None])
            if max(self._units.sizes) * left.shape[2] <= MOST_TERMS:
                return short_unit_estimate(left, right, self._units)
        estimates = []
        for equal in self._units.by_size:
            joined = _joined(self._rows, equal)
            assert isinstance(joined, FactoredGrads)
            estimates.append(joined.estimate())
        squares, magnitudes = zip(*estimates, strict=True)
        return _concatenated(squares), _concatenated(magnitudes)

    def contract(self, weights: Tensor) -> Tensor:
        return self._rows.contract(self._units.spread(weights))

    def contract_finite(self, weights: Tensor) -> Tensor:
        return self._rows.contract_finite(self._units.spread(weights))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return _materialize_joined(self._rows, self._units, records)


class _BoundedUnits(SampleGrads):
    """Units in their rows' factors, with norms that are raised by a bound on rounding errors."""

    is_bounded = True

    def __init__(self, rows: SampleGrads, units: Units) -> None:
        self._rows = rows
        self._units = units
        self.joined = [_joined(rows, equal) for equal in units.by_size]

    def squared_norms(self) -> Tensor:
        return _concatenated([each.squared_norms() for each in self.joined])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._rows.weighted_sum(self._units.spread(weights))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return _materialize_joined(self._rows, self._units, records)


def _materialize_joined(rows: SampleGrads, units: Units, chosen: slice) -> Tensor:
    """Return the dense gradients of the `chosen` units, from their joined terms."""
    own_rows = _joined(rows, EqualUnits.of_single_rows(units.rows_of(chosen)))
    stretches = units.select(chosen).by_size
    if not stretches:
        return own_rows.materialize()
    return _concatenated([_joined(own_rows, equal).materialize() for equal in stretches])


class _DisjointUnits(SampleGrads):
    """Units in which no two rows have a gradient at the same place. So their squared norms add up, and none cancel."""

    def __init__(self, rows: SampleGrads, units: Units, elements: int) -> None:
        self._rows = rows
        self._units = units
        self._elements = elements

    def squared_norms(self) -> Tensor:
        return self._units.add_up(self._rows.squared_norms())

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._rows.weighted_sum(self._units.spread(weights))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return _materialize(self._rows, self._units, records, self._elements)


class _UnitsInParts(SampleGrads):
    """Consecutive `parts` of the units, each with a form of its own."""

    def __init__(self, parts: list[tuple[slice, SampleGrads]]) -> None:
        self.parts = parts
        self.is_bounded = any(grads.is_bounded for _, grads in parts)

    def squared_norms(self) -> Tensor:
        return torch.cat([grads.squared_norms() for _, grads in self.parts])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        (first_units, first_grads), *later = self.parts
        total = first_grads.weighted_sum(weights[first_units])
        for units, grads in later:
            if type(grads) is DenseGrads:
                grads.add_weighted_sum(total, weights[units])
            else:
                total += grads.weighted_sum(weights[units])
        return total

    def materialize(self, records: slice = slice(None)) -> Tensor:
        last_units, _ = self.parts[-1]
        start, stop, _ = records.indices(last_units.stop)
        dense = []
        for units, grads in self.parts:
            own_start = min(max(start, units.start), units.stop)
            own_stop = min(max(stop, own_start), units.stop)
            dense.append(grads.materialize(slice(own_start - units.start, own_stop - units.start)))
        return torch.cat(dense)


def _one_after_another(parts: Sequence[tuple[slice, SampleGrads]]) -> SampleGrads:
    if len(parts) > 1:
        return _UnitsInParts(list(parts))
    _, only = parts[0]
    return only


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
