"""The gradients of a stack of experts' matrices, against sums of outer products in float64."""

import pytest
import torch

from dpgrad.grad_samplers.experts import ExpertGrads, Routing
from dpgrad.grad_samplers.merge import merge
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.grad_samplers.unit_sums import unit_sums
from dpgrad.grad_samplers.units import Units
from tests.oracle import DEVICE

M, N = 12, 20  # In float32, a cell of 8 rows or more is smaller dense.
# For each expert, how many rows each record sends it. There are empty, short and long cells, and an idle expert.
LENGTHS = [[1, 0, 2, 0], [7, 8, 1, 0], [0, 0, 0, 0], [3, 20, 0, 0], [2, 2, 1, 0]]


def factors(lengths, dtype=torch.float32, seed=0):
    """Return the factors and the routing of cells with these [E, B] `lengths`, with the rows in a random order."""
    lengths = torch.tensor(lengths)
    generator = torch.Generator().manual_seed(seed)
    cells = torch.arange(lengths.numel()).repeat_interleave(lengths.flatten())
    cells = cells[torch.randperm(len(cells), generator=generator)]
    left, right = (torch.randn(len(cells), width, generator=generator).to(dtype) for width in (M, N))
    return left, right, Routing(cells // lengths.shape[1], cells % lengths.shape[1], *lengths.shape)


def on_device(left, right, routing):
    return ExpertGrads(left.to(DEVICE), right.to(DEVICE), routing)


def dense(left, right, routing):
    grads = torch.zeros(routing.record_count, routing.expert_count, M, N, dtype=torch.float64)
    products = left.double()[:, :, None] * right.double()[:, None]
    return grads.index_put_((routing.records, routing.experts), products, accumulate=True)


def assert_equal_to(grads, expected):
    def assert_close(found, wanted):
        assert (found.cpu().double() - wanted).norm() <= 1e-4 * wanted.norm()

    weights = torch.linspace(0.5, 2, len(expected))
    assert grads.record_count == len(expected)
    assert_close(grads.materialize(), expected)
    assert_close(grads.materialize(slice(1, 2)), expected[1:2])
    assert_close(grads.squared_norms(), expected.square().sum((1, 2, 3)))
    assert_close(grads.weighted_sum(weights.to(DEVICE)), torch.tensordot(weights.double(), expected, 1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_norms_and_sums_are_those_of_the_dense_gradients(dtype):
    given = factors(LENGTHS, dtype)
    assert_equal_to(on_device(*given), dense(*given))


def test_short_cells_stay_in_factors_beside_a_long_one():
    blocks = on_device(*factors(LENGTHS)).blocks
    dense_experts = [expert for block in blocks if type(block.grads) is DenseGrads for expert in block.experts.tolist()]
    factored = [expert for block in blocks if type(block.grads) is not DenseGrads for expert in block.experts.tolist()]
    assert sorted(dense_experts) == [1, 3]
    assert sorted(factored) == [0, 1, 3, 4]


def test_several_uses_are_added_up_before_the_norm():
    first, second = factors(LENGTHS), factors(LENGTHS[::-1], seed=1)
    merged = merge([on_device(*first), on_device(*second)], records=4, elements=len(LENGTHS) * M * N)
    assert_equal_to(merged, dense(*first) + dense(*second))


@pytest.mark.parametrize("order", [None, [2, 0, 3, 1]])
def test_a_units_records_are_added_up_before_the_norm(order):
    given = factors(LENGTHS)
    by_record = dense(*given)[order or slice(None)]
    units = unit_sums(on_device(*given), Units([2, 2], order), len(LENGTHS) * M * N)
    assert_equal_to(units, by_record.unflatten(0, (2, 2)).sum(1))


@pytest.mark.parametrize("record", [0, 1])
def test_a_record_that_is_not_finite_leaves_the_others_as_they_are(record):
    left, right, routing = factors(LENGTHS)
    expected = dense(left, right, routing)
    left[routing.records == record] = torch.nan
    grads = on_device(left, right, routing)
    is_other = torch.arange(4) != record
    assert grads.squared_norms().isfinite().tolist() == is_other.tolist()
    total = grads.weighted_sum(is_other.float().to(DEVICE))
    torch.testing.assert_close(total.cpu(), expected[is_other].sum(0).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("others", [1, 14, 15, 100])
def test_a_records_norm_does_not_depend_on_how_many_rows_the_others_send_its_expert(others):
    """The record's two terms nearly cancel, so on a device most of its norm is the bound on rounding."""
    left, right, routing = factors([[2, others]], torch.bfloat16)
    is_own = routing.records == 0
    own_left, own_right, _ = factors([[1]], torch.bfloat16, seed=1)
    left[is_own] = torch.cat([own_left, -own_left])
    right[is_own] = own_right
    right[is_own.nonzero()[0], 0] *= 1.01
    alone = on_device(left[is_own], right[is_own], Routing(routing.experts[is_own], routing.records[is_own], 1, 1))
    norm_in_batch = on_device(left, right, routing).squared_norms()[0]
    torch.testing.assert_close(norm_in_batch, alone.squared_norms()[0], rtol=1e-4, atol=0)
