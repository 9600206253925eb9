"""Per-record gradients of an [E, M, N] stack of matrices, one for each expert, when each row goes to one expert.

A *cell* is one record's rows for one expert. Its gradient is a sum of outer products, as a linear layer's is. Cells
differ in length, so experts whose longest cells are about as long are padded to one length and form a *block*.

A short cell stays in factors, and a long one is made dense, which is then smaller. On a device, only the norm of
factors carries a bound on rounding. Each cell's own length decides its form, so that how a record is clipped does not
depend on where the other records' rows went.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad._base.devices import upload
from dpgrad.grad_samplers.bounded import BoundedGrads, takes_bounds
from dpgrad.grad_samplers.linear import OuterGrads, in_one_type, is_dense_smaller
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.grad_samplers.stacked import StackedGrads
from dpgrad.grad_samplers.units import Units


class Routing(NamedTuple):
    """Where each of S rows belongs. Both tensors are on the host."""

    #: [S], from 0 to `expert_count` - 1.
    experts: Tensor
    #: [S], from 0 to `record_count` - 1.
    records: Tensor
    expert_count: int
    record_count: int


class Block(NamedTuple):
    """The gradients of L of the experts."""

    #: [L] different numbers, on the gradients' device.
    experts: Tensor
    #: Those of an [L, M, N] stack.
    grads: SampleGrads


class ExpertGrads(SampleGrads):
    """The gradients to which row s adds the outer product of `left[s]` and `right[s]`, in its cell of `routing`.

    `left` is [S, M] and `right` is [S, N], with S > 0.
    """

    def __init__(self, left: Tensor, right: Tensor, routing: Routing) -> None:
        self.is_bounded = takes_bounds(left)
        self.left, self.right = in_one_type(left, right, keep_narrow=self.is_bounded)
        self.routing = routing
        self.shape = (routing.expert_count, left.shape[1], right.shape[1])

    @classmethod
    def joined(cls, parts: Sequence["ExpertGrads"]) -> "ExpertGrads":
        """Return the sum of `parts`, in which each cell has all of their rows."""
        experts = torch.cat([part.routing.experts for part in parts])
        records = torch.cat([part.routing.records for part in parts])
        left = torch.cat([part.left for part in parts])
        right = torch.cat([part.right for part in parts])
        return cls(left, right, parts[0].routing._replace(experts=experts, records=records))

    def of_units(self, units: Units) -> "ExpertGrads":
        """Return the gradients of `units`, each of which is the sum of its records'."""
        unit_of_record = units.owners(torch.device("cpu"))
        if units.row_order is not None:
            unit_of_record = unit_of_record[torch.tensor(units.row_order, device="cpu").argsort()]
        owners = unit_of_record[self.routing.records]
        return ExpertGrads(self.left, self.right, self.routing._replace(records=owners, record_count=len(units)))

    @cached_property
    def blocks(self) -> list[Block]:
        """Each cell with any rows is in just one of these."""
        return list(_blocks(self.left, self.right, self.routing))

    @property
    def record_count(self) -> int:
        return self.routing.record_count

    def squared_norms(self) -> Tensor:
        return torch.stack([block.grads.squared_norms() for block in self.blocks]).sum(0)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._placed((block.grads.weighted_sum(weights) for block in self.blocks), axis=0)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self._placed((block.grads.materialize(records) for block in self.blocks), axis=1)

    def _placed(self, parts: Iterator[Tensor], axis: int) -> Tensor:
        """Return the sum of one part for each block, with the block's experts at their places along `axis`."""
        total = None
        for block, part in zip(self.blocks, parts, strict=True):
            if total is None:
                total = part.new_zeros(*part.shape[:axis], *self.shape)
            total.index_add_(axis, block.experts, part)
        assert total is not None
        return total


def _positions_in_cells(cells: Tensor, lengths: Tensor) -> Tensor:
    """Return how many earlier rows are in the same cell as each row, given each row's cell and each cell's length."""
    order = cells.argsort(stable=True)
    starts = lengths.cumsum(0) - lengths
    positions = torch.empty_like(cells)
    positions[order] = torch.arange(len(cells), device="cpu") - starts[cells[order]]
    return positions


def _experts_by_block(lengths: Tensor) -> Iterator[Tensor]:
    """Yield the experts of each block, given the [E, B] `lengths` of cells. Their longest differ by less than twice."""
    longest = lengths.amax(1)
    size_classes = longest.double().log2().ceil()
    for size_class in size_classes[longest > 0].unique():
        yield (size_classes == size_class).nonzero()[:, 0]


def _stack_grads(left: Tensor, right: Tensor, is_dense: bool) -> SampleGrads:
    """Return the gradients of an [L, M, N] stack, given its [L, B, T, M] and [L, B, T, N] factors."""
    if is_dense:
        matrices = OuterGrads(left.flatten(0, 1), right.flatten(0, 1)).materialize()
        return DenseGrads(matrices.unflatten(0, left.shape[:2]).transpose(0, 1).contiguous())
    if takes_bounds(left):
        return BoundedGrads(left.unbind(), right.unbind())
    return StackedGrads.of_factors(left, right)


def _blocks(left: Tensor, right: Tensor, routing: Routing) -> Iterator[Block]:
    """Yield the blocks of `ExpertGrads(left, right, routing)`."""
    m, n = left.shape[1], right.shape[1]
    experts, records, expert_count, record_count = routing
    cells = experts * record_count + records
    lengths = torch.bincount(cells, minlength=expert_count * record_count)
    positions = _positions_in_cells(cells, lengths)
    lengths = lengths.view(expert_count, record_count)
    longest_in_factors = _longest_in_factors(m, n, left.element_size())

    for is_dense in (False, True):
        has_this_form = (lengths > longest_in_factors) == is_dense
        own_lengths = lengths * has_this_form
        for members in _experts_by_block(own_lengths):
            terms = int(own_lengths[members].max())
            rows = (torch.isin(experts, members) & has_this_form[experts, records]).nonzero()[:, 0]
            layers = torch.searchsorted(members, experts[rows])
            places = (layers * record_count + records[rows]) * terms + positions[rows]
            # One upload serves for all three.
            indices = upload(torch.cat([rows, places, members]), left.device)
            rows, places, members = indices.split([len(rows), len(rows), len(members)])
            sizes = (len(members), record_count, terms)
            factors = [_padded(factor[rows], places, sizes) for factor in (left, right)]
            yield Block(members, _stack_grads(factors[0], factors[1], is_dense))


def _longest_in_factors(m: int, n: int, itemsize: int) -> int:
    """Return the most rows with which a cell takes fewer bytes in factors than as a dense [M, N] gradient."""
    terms = m * n * max(itemsize, 4) // ((m + n) * itemsize)
    return terms - 1 if is_dense_smaller(terms, m, n, itemsize) else terms


def _padded(rows: Tensor, places: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    """Return [*sizes, width] zeros, with the [n, width] `rows` at `places` along the first three axes, flattened."""
    padded = rows.new_zeros(*sizes, rows.shape[1])
    padded.flatten(0, 2).index_copy_(0, places, rows)
    return padded
