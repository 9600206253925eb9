"""Separable operators that few models use are exact, and their look-alikes that mix records are not let through."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad.tracing.copied_views import COPIED_VIEWS
from tests.oracle import assert_exact, assert_exact_on_draws, charging, private_grads, privatize, squared_error

N = 4
TABLE = torch.arange(N**3, dtype=torch.float64).view(N, N, N).cos()


class Between(nn.Module):
    """A call on [B, N, N] values, between trainable layers."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.before = nn.Linear(N, N, dtype=torch.float64)
        self.after = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, x):
        return (self.call(self.before(x)) * self.after).atan()


def total(model, x):
    """The mean of each record's sum, whatever the records' numbers of rows."""
    return model(x).sum() / len(x)


def records(count=N):
    return (torch.randn(count, N, N, dtype=torch.float64),)


def per_record(h, *values):
    return torch.tensor(values).repeat(len(h))


def by_own_counts(h):
    is_kept = h[..., 0] > h[..., 1]
    return 1 + torch.segment_reduce(h[is_kept], "sum", lengths=is_kept.sum(1))


def by_summed_counts(h):
    is_kept = h[..., 0] > h[..., 1]
    return 1 + torch.segment_reduce(h[is_kept], "sum", offsets=F.pad(is_kept.sum(1).cumsum(0), (1, 0)))


def own_cuts(h):
    first = (h[..., 0] > 0).sum(1)
    return torch.stack([first, N - first], 1)


COPIES = {
    "as_strided_copy": lambda h: torch.as_strided_copy(h, (len(h), N), (N * N, N + 1)),
    "diagonal_copy": lambda h: torch.diagonal_copy(h, 0, 1, 2),
    "expand_copy": lambda h: torch.expand_copy(h, (2, -1, -1, -1)),
    "narrow_copy": lambda h: torch.narrow_copy(h, 1, 1, 2),
    "permute_copy": lambda h: torch.permute_copy(h, (2, 0, 1)),
    "select_copy": lambda h: torch.select_copy(h, 1, 2),
    "slice_copy": lambda h: torch.slice_copy(h, 2, 0, N, 2),
    "split_copy": lambda h: torch.mul(*torch.split_copy(h, 2, 1)),
    "split_with_sizes_copy": lambda h: torch.mul(*torch.split_with_sizes_copy(h, (1, 3), 2)),
    "squeeze_copy": lambda h: torch.squeeze_copy(h[None], 0),
    "t_copy": lambda h: torch.t_copy(h[:, 0]),
    "transpose_copy": lambda h: torch.transpose_copy(h, 0, 1),
    "unbind_copy": lambda h: torch.mul(*torch.unbind_copy(h, 1)[1:3]),
    "unfold_copy": lambda h: torch.unfold_copy(h, 1, 2, 1),
    "unsqueeze_copy": lambda h: torch.unsqueeze_copy(h, 0),
    "view_copy": lambda h: torch.view_copy(h.mT, (-1, N)),
    "view_as_complex_copy": lambda h: torch.view_as_complex_copy(h.detach().unflatten(2, (2, 2))).abs() * h[..., :2],
    "view_as_real_copy": lambda h: torch.view_as_real_copy(torch.complex(h, h.cos())),
}
SEPARABLE = COPIES | {
    "select_scatter": lambda h: torch.select_scatter(h, h[:, 0].cos(), 1, 2),
    "select_scatter into zeros": lambda h: torch.select_scatter(torch.zeros_like(h), h[:, 0], 2, 1),
    "slice_scatter": lambda h: torch.slice_scatter(h, h[:, :2].cos(), 1, 2),
    "diagonal_scatter": lambda h: torch.diagonal_scatter(h, h[:, 0].cos(), 0, 1, 2),
    "segments of equal length": lambda h: torch.segment_reduce(h.flatten(0, 1), "mean", lengths=per_record(h, 1, 3)),
    "a segment for each record": by_own_counts,
    "a segment for each record, by offsets": by_summed_counts,
    "segments of a record's own": lambda h: torch.segment_reduce(h.flatten(0, 1), "sum", lengths=own_cuts(h).flatten()),
    "segments along a later axis": lambda h: torch.segment_reduce(h, "sum", lengths=own_cuts(h), axis=1),
    "the hits, converted whole": lambda h: ((h > 0).nonzero().double() / 4)[:, 1] + h[h > 0],
    "the hits' places within a record": lambda h: (h > 0).nonzero()[:, 1].double() + h[h > 0],
}
MIXING = {
    "a view across records": lambda h: torch.view_copy(h.transpose(0, 1), (N, -1)).cumsum(1),
    "a diagonal across records": lambda h: torch.diagonal_copy(h, 0, 0, 1) + h[:, 0],
    "a transposed copy": lambda h: torch.transpose_copy(h, 0, 1) + h,
    "windows of records": lambda h: torch.unfold_copy(h, 0, 2, 1).prod(-1),
    "one record into another": lambda h: torch.select_scatter(h, h[0], 0, 1),
    "records across a record's rows": lambda h: torch.select_scatter(h, h[:, 0].T, 1, 1),
    "a segment of two records": lambda h: torch.segment_reduce(h, "max", lengths=torch.tensor([2, 2])),
    "shifted segments": lambda h: torch.segment_reduce(h.flatten(0, 1), "max", lengths=torch.tensor([3, 5, 4, 4])),
    "cuts by place": lambda h: torch.segment_reduce(
        h.flatten(0, 1), "max", lengths=torch.tensor([1, 3, 2, 2, 3, 1, 2, 2])
    ),
    "cuts by place along a later axis": lambda h: torch.segment_reduce(
        h, "max", lengths=torch.tensor([[1, 3], [2, 2], [3, 1], [2, 2]]), axis=1
    ),
    "another record's cuts": lambda h: torch.segment_reduce(
        h.flatten(0, 1), "sum", lengths=own_cuts(h).roll(1, 0).flatten()
    ),
}
BY_PLACE = {
    "a table under the records": lambda h: torch.select_scatter(TABLE, h[:, 0], 1, 1),
    "the hits' places, converted with the rest": lambda h: ((h > 0).nonzero().double() / 4)[:, 0] + h[h > 0],
    "the hits' places in the batch": lambda h: (h > 0).nonzero()[:, 0].double() + h[h > 0],
    "all the hits' coordinates": lambda h: torch.argwhere(h > 0) * h[h > 0][:, None],
}


def test_every_copied_view_has_a_case():
    assert COPIES.keys() == COPIED_VIEWS.keys()


@pytest.mark.parametrize("name", SEPARABLE)
def test_a_separable_call_gives_each_record_its_own_gradient(name):
    assert_exact(Between(SEPARABLE[name]), records(), total)
    assert_exact_on_draws(Between(SEPARABLE[name]), records(8), total)


@pytest.mark.parametrize("with_rows", [0, 1])
@pytest.mark.parametrize("call", [by_own_counts, by_summed_counts])
def test_segments_may_be_empty_in_all_records_or_all_but_one(call, with_rows):
    model, (x,) = Between(call), records()
    with torch.no_grad():
        model.before.weight.copy_(torch.eye(N))
    x[:with_rows, :, 0] = 9
    x[with_rows:, :, 0] = -9
    assert_exact(model, (x,), total)


@pytest.mark.parametrize("name", COPIES)
def test_a_copied_view_is_a_contiguous_copy_with_the_usual_values(name):
    def call(h):
        out = COPIES[name](h)
        results.append((out.detach().clone(), out.is_contiguous(), out.untyped_storage() is h.untyped_storage()))
        return out

    results = []
    model, batch = Between(call), records()
    model(*batch)
    private_grads(model, total, batch, 1.0)
    (expected, *expected_layout), (found, *found_layout) = results
    assert found.tolist() == expected.tolist()
    assert found_layout == expected_layout


def train_on_small_draws(model, dataset, loss):
    """Take steps on draws of which some are empty, and return each one's numbers of records and clipped sum."""
    steps = []
    with charging(12, 1 / 6) as engine:
        generator = torch.Generator().manual_seed(0)
        model, optimizer, loader = privatize(
            model, dataset, 0.01, batch_size=1, engine=engine, noise_generator=generator
        )
        for batch in (batch for _ in range(2) for batch in loader):
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()
            total_norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm()
            steps.append((len(batch[0]), float(total_norm)))
    return steps


@pytest.mark.parametrize("name", ["view_copy", "unbind_copy", "select_scatter", "a segment for each record"])
def test_each_record_adds_at_most_the_bound_and_an_empty_draw_nothing(name):
    steps = train_on_small_draws(Between(SEPARABLE[name]), records(6), total)
    assert {0, 1, 2} <= {size for size, _ in steps}
    assert all(norm <= 0.01 * size for size, norm in steps)


@pytest.mark.parametrize("name", MIXING)
def test_a_look_alike_that_mixes_records_is_refused(name):
    with pytest.raises(dpgrad.DpgradError, match="cannot be split by record"):
        private_grads(Between(MIXING[name]), squared_error, records(), 1.0)


@pytest.mark.parametrize("name", BY_PLACE)
def test_a_look_alike_that_treats_records_by_their_place_is_reported(name):
    with pytest.warns(dpgrad.PrivacyWarning, match="place"):
        private_grads(Between(BY_PLACE[name]), total, records(), 1.0)


def test_a_grid_with_a_copy_of_a_parameter_for_each_record_is_reported():
    def call(h):
        grids.extend(torch.meshgrid(h[:, 0, 0], model.before.bias, model.before.weight[0, :2], indexing="ij"))
        return grids[0]

    grids = []
    model = Between(call)
    with pytest.warns(dpgrad.PrivacyWarning, match="as many copies of a parameter as there are records"):
        private_grads(model, lambda model, x: model(x).sum() + grids[1].sum(), records(3), 1.0, loss_reduction="sum")


class FusedHead(nn.Module):
    """A tiny language model whose head and loss are one layer."""

    def __init__(self, chunked, frozen=False, reduction="mean"):
        super().__init__()
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2) if chunked else None
        self.embedding = nn.Embedding(7, N, dtype=torch.float64)
        self.head = nn.LinearCrossEntropyLoss(N, 7, reduction=reduction, options=options, dtype=torch.float64)
        self.head.requires_grad_(not frozen)

    def forward(self, ids, labels):
        return self.head(self.embedding(ids).flatten(0, 1), labels.flatten())


def own_loss(model, ids, labels):
    return model(ids, labels).mean()


def texts(count):
    """Ids and labels, where the records differ in how many labels count."""
    ids, labels = torch.randint(7, (2, count, N))
    labels[::2, 1:] = -100
    return ids, labels


needs_fused_head = pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="this torch lacks the layer")


@needs_fused_head
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_fused_head_and_loss_gives_each_record_its_own_gradient(chunked, frozen, reduction):
    assert_exact_on_draws(FusedHead(chunked, frozen, reduction), texts(8), own_loss)


@needs_fused_head
def test_a_fused_head_and_loss_takes_empty_draws():
    steps = train_on_small_draws(FusedHead(chunked=True), texts(6), own_loss)
    assert {0, 1, 2} <= {size for size, _ in steps}
    assert all(norm <= 0.01 * size for size, norm in steps)
