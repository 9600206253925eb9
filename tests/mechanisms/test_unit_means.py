"""A privacy unit's gradient is the mean of its rows', whatever form those have, and is clipped as one vector."""

import pytest
import torch
from torch import nn

from dpgrad.grad_samplers import sample_grads
from dpgrad.grad_samplers.conv import conv_weight_grads
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.merge import TiedGrads
from dpgrad.grad_samplers.row_maps import RowMap, RowMappedGrads, RowPlanes
from dpgrad.grad_samplers.sample_grads import ChunkedGrads, DenseGrads, MovedGrads
from dpgrad.grad_samplers.unit_sums import unit_sums
from dpgrad.grad_samplers.units import Units
from dpgrad.mechanisms.clipping import ClippedSum, ClipRule
from tests.oracle import DEVICE

ON_CPU = torch.device(DEVICE).type == "cpu"
MOST_ROWS = 24
#: In the last two, the large units' outer products are dense and the small ones' are not.
SIZES = {"equal": [3, 3, 3], "one": [4], "singles": [1, 1], "sorted": [1, 1, 2, 2, 3, 9], "unsorted": [2, 9, 1, 8, 2]}


class Rows:
    """Makes the same random rows each time, and keeps those at `places`. `change` may edit each kept tensor."""

    def __init__(self, places, dtype=torch.float64, change=None):
        self.places = list(places)
        self.dtype = dtype
        self.change = change or (lambda rows: rows)
        self.generator = torch.Generator().manual_seed(0)

    def fixed(self, *shape):
        return torch.randn(*shape, generator=self.generator, dtype=torch.float64).to(self.dtype).to(DEVICE)

    def inputs(self, *shape):
        rows = torch.randn(MOST_ROWS, *shape, generator=self.generator, dtype=torch.float64)
        return rows[self.places].to(self.dtype).to(DEVICE)

    def grads(self, *shape):
        return self.change(self.inputs(*shape).cpu()).to(DEVICE)

    def ids(self, count, table_size):
        return torch.randint(table_size, (MOST_ROWS, count), generator=self.generator)[self.places].to(DEVICE)


def outer(rows, terms=2, m=20, n=30):
    return OuterGrads(rows.grads(terms, m), rows.inputs(terms, n))


def lookup(rows, table_size=700):
    return LookupGrads(rows.ids(4, 6) * 100, rows.grads(4, 30), table_size)


def ghost(rows, channels=48):
    inputs, output_grads = rows.inputs(channels, 4), rows.grads(channels, 2)
    options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "transposed": False, "route": "ghost"}
    return conv_weight_grads(inputs, output_grads, (channels, channels, 3), records=len(inputs), **options)


def row_mapped(rows, grads, shape):
    weight = rows.fixed(*shape)
    planes = RowPlanes.of(weight)
    row_map = RowMap(planes, rows.fixed(shape[0]), 0.1 * rows.fixed(shape[0], 2, 2), weight.shape)
    return RowMappedGrads(grads, planes.coordinates_of(grads), row_map)


def chunked(rows, elements):
    dense = rows.grads(3, 4)
    return ChunkedGrads(lambda chunk: dense[chunk], len(dense), elements)


FORMS = {
    "dense": lambda rows: [DenseGrads(rows.grads(3, 4).mT)],
    "large dense": lambda rows: [DenseGrads(rows.grads(15_000))],
    "dense side by side": lambda rows: [DenseGrads(rows.grads(3)), DenseGrads(rows.grads()), DenseGrads(rows.grads(2))],
    "outer": lambda rows: [outer(rows)],
    "outer of one term": lambda rows: [outer(rows, terms=1, m=90, n=100)],
    "outer of many terms": lambda rows: [outer(rows, terms=17, m=120, n=110)],
    "outer with a shape": lambda rows: [OuterGrads(rows.grads(2, 20), rows.inputs(2, 30), (20, 10, 3))],
    "stacked": lambda rows: [outer(rows) for _ in range(3)],
    "lookup": lambda rows: [lookup(rows)],
    "moved lookup": lambda rows: [MovedGrads(lookup(rows), 1)],
    "moved outer": lambda rows: [MovedGrads(outer(rows), 1)],
    "tied": lambda rows: [TiedGrads(lookup(rows), outer(rows, terms=4, m=700))],
    "convolution": lambda rows: [ghost(rows)],
    "narrow convolution": lambda rows: [ghost(rows, channels=2)],
    "chunks of units": lambda rows: [chunked(rows, elements=sample_grads.largest_temporary() // 7)],
    "chunks of rows": lambda rows: [chunked(rows, elements=sample_grads.largest_temporary() // 2)],
}
if ON_CPU:  # No other device keeps a normalised weight's gradients in factors.
    FORMS["normalised matrix"] = lambda rows: [row_mapped(rows, outer(rows), (20, 30))]
    FORMS["normalised filters"] = lambda rows: [row_mapped(rows, ghost(rows), (48, 48, 3))]
    FORMS["normalised narrow filters"] = lambda rows: [row_mapped(rows, ghost(rows, channels=2), (2, 2, 3))]


def every_form(rows):
    return [grads for build in FORMS.values() for grads in build(rows)]


def unit_means(samples, sizes):
    """Return each parameter's [U, *shape] gradients, from those of its dense rows."""
    dense = [grads.materialize().cpu().double()[: sum(sizes)] for grads in samples]
    return [torch.stack([unit.mean(0) for unit in rows.split(sizes)]) for rows in dense]


def norms_of(means):
    return torch.cat([mean.reshape(len(mean), -1) for mean in means], 1).norm(dim=1)


def clipped_sums(means, bound):
    weights = (bound / norms_of(means)).clamp(max=1)
    return [torch.tensordot(weights, mean, 1) for mean in means]


def clip(samples, sizes, bound, clipping="flat", padding=0, row_order=None):
    """Return the sums, the counts and what `add` returns."""
    parameters = [nn.Parameter(torch.zeros_like(grads.materialize(slice(0, 1))[0])) for grads in samples]
    rule, bound = ClipRule.parse(clipping, bound)
    clipped = ClippedSum(rule, rule.groups([{"params": parameters}]), bound, divisor=1.0)
    grads = {p: (sample, 1) for p, sample in zip(parameters, samples, strict=True)}
    finite = clipped.add(grads, padding, unit_sizes=sizes, row_order=row_order)
    sums = [clipped.sums[p].cpu().double() for p in parameters]
    return sums, clipped.take_counts(like=parameters[0]).tolist(), finite.tolist()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def length(tensors):
    return float(torch.cat([tensor.flatten() for tensor in tensors]).norm())


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clipped_means_of_its_units(form, sizes):
    means = unit_means(FORMS[form](Rows(range(sum(sizes)))), sizes)
    bound = 0.99 * float(norms_of(means).median())
    sums, _, finite = clip(FORMS[form](Rows(range(sum(sizes)))), sizes, bound)
    assert_close(sums, clipped_sums(means, bound))
    assert finite == [True] * len(sizes)


@pytest.mark.parametrize("form", FORMS)
def test_any_units_can_be_materialised(form):
    sizes = SIZES["unsorted"]
    for grads in FORMS[form](Rows(range(sum(sizes)))):
        (means,) = unit_means([grads], sizes)
        expected = torch.stack([mean * size for mean, size in zip(means, sizes, strict=True)])
        summed = unit_sums(grads, Units(sizes), means[0].numel())
        for chosen in (slice(None), slice(1, 4), slice(2, 3)):
            assert_close(summed.materialize(chosen).cpu(), expected[chosen])


@pytest.mark.parametrize("form", FORMS)
def test_a_units_rows_may_lie_apart(form):
    sizes = [1, 2, 9]
    order = torch.randperm(sum(sizes)).tolist()
    sums, _, _ = clip(FORMS[form](Rows(range(sum(sizes) + 2))), sizes, 1.0, padding=2, row_order=order)
    assert_close(sums, clipped_sums(unit_means(FORMS[form](Rows(order)), sizes), 1.0))


def test_an_order_that_repeats_a_row_is_refused():
    with pytest.raises(ValueError, match="each of the units' 3 rows once"):
        clip(FORMS["dense"](Rows(range(3))), [1, 2], 1.0, row_order=[0, 1, 1])


def test_each_layer_is_clipped_to_its_own_bound():
    sizes = SIZES["sorted"]
    means = unit_means(every_form(Rows(range(sum(sizes)))), sizes)
    bound = 50.0
    sums, _, _ = clip(every_form(Rows(range(sum(sizes)))), sizes, bound, "per_layer")
    assert_close(sums, [clipped_sums([mean], bound / len(means) ** 0.5)[0] for mean in means])


def test_adaptive_clipping_counts_units():
    sizes = SIZES["sorted"]
    norms = norms_of(unit_means(every_form(Rows(range(sum(sizes)))), sizes)).sort().values
    _, counts, _ = clip(every_form(Rows(range(sum(sizes)))), sizes, float(norms[3:5].mean()), "adaptive")
    assert counts == [0, 4 - len(sizes) / 2]


@pytest.mark.parametrize("filling", [50.0, float("inf"), float("nan")])
@pytest.mark.parametrize("sizes", [[1, 2, 9], []])
def test_rows_of_padding_are_in_no_unit(sizes, filling):
    rows = sum(sizes)

    def fill(grads):
        grads[rows:] = filling
        return grads

    sums, counts, finite = clip(every_form(Rows(range(rows + 3), change=fill)), sizes, 1.0, "adaptive", padding=3)
    assert finite == [True] * len(sizes)
    assert counts == [0, -len(sizes) / 2]
    if sizes:
        assert_close(sums, clipped_sums(unit_means(every_form(Rows(range(rows))), sizes), 1.0))
    else:
        assert length(sums) == 0


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("form", FORMS)
def test_one_row_that_is_not_finite_drops_its_unit_and_no_other(form, value):
    def spoil(grads):
        grads[[1, 6]] = value
        return grads

    sums, counts, finite = clip(FORMS[form](Rows(range(16), change=spoil)), [2, 2, 9, 3], 1.0)
    assert finite == [False, True, False, True]
    assert counts[0] == 2
    assert_close(sums, clipped_sums(unit_means(FORMS[form](Rows([2, 3, 13, 14, 15])), [2, 3]), 1.0))


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6, 0.0])
@pytest.mark.parametrize("form", FORMS)
def test_a_unit_whose_rows_cancel_adds_at_most_the_bound(form, gap):
    def oppose(grads):
        grads[0] *= 1e4
        grads[1] *= -1e4 * (1 + gap)
        grads[2] = 0
        return grads

    sums, _, _ = clip(FORMS[form](Rows([0, 0, 1], torch.float32, oppose)), [2, 1], 1e-4)
    assert length(sums) <= 1e-4 * (1 + 1e-4)


def test_a_huge_factor_cannot_hide_a_large_gradient_behind_one_whose_squares_underflow():
    rows = Rows(range(3), torch.float32)
    grads = OuterGrads(rows.grads(1, 90) * 1e-24, rows.inputs(1, 100) * 1e17)
    sums, _, _ = clip([grads], [2, 1], 1e-9)
    assert length(sums) <= 2e-9


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_more_unit_adds_its_own_share_and_changes_no_other(size, dtype):
    """On a device, that fails if the new unit changes the others' form, and with it the bound in their norms."""

    def sums_of(places, sizes):
        samples = [
            grads for form in ("outer", "stacked", "tied", "lookup") for grads in FORMS[form](Rows(places, dtype))
        ]
        return clip(samples, sizes, 1.0)[0]

    for others in ([1, 1], [1, 2]):
        rows = sum(others)
        without = sums_of(range(rows), others)
        alone = sums_of(range(rows, rows + size), [size])
        together = sums_of(range(rows + size), [*others, size])
        assert length(alone) <= 1
        assert (
            length([both - first - second for both, first, second in zip(together, without, alone, strict=True)]) < 1e-6
        )


@pytest.mark.parametrize(
    ("sizes", "padding", "message"),
    [
        ([2, 1], 0, "do not make a batch of 4"),
        ([2, 2], 1, "do not make a batch of 4"),
        ([1, 1], 0, "do not make a batch of 4"),
        ([4, 0], 0, "at least one row"),
    ],
)
@pytest.mark.parametrize("form", ["dense", "outer", "lookup", "tied", "convolution", "chunks of rows"])
def test_sizes_that_do_not_fit_the_rows_are_refused(form, sizes, padding, message):
    with pytest.raises(ValueError, match=message):
        clip(FORMS[form](Rows(range(4))), sizes, 1.0, padding=padding)
