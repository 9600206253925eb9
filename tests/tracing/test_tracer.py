"""A tag is a claim: changing one record changes only the rows that the tag gives to it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dpgrad._base.containers import tensors_in
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, by_record, keep_record, leading_rows
from dpgrad.tracing.tracer import Tracer

N = 4
ORDER = torch.tensor([2, 0, 3, 1])
MATRIX = torch.linspace(-1, 2, N * N).view(N, N).cos()


def assigned(index, value):
    def assign(x):
        out = torch.zeros(N, N, N, N)
        out[index(x)] = value(x)
        return out

    return assign


# Each takes an [N, N, N, N] tensor, and comes with the axes on which it must be seen to keep records apart.
OPERATIONS = {
    "pointwise": (lambda x: (F.gelu(x) * x.sigmoid() + MATRIX).clamp(min=0.1).double(), "0123"),
    "against its transpose": (lambda x: x + x.mT, "01"),
    "reductions": (
        lambda x: (x.sum(1), x.amax(1, keepdim=True), x.var(1), x.median(1), x.logsumexp(1), x.norm(dim=1)),
        "023",
    ),
    "two axes": (lambda x: (x.mean((0, 2)), x.flip(0, 2), x.roll((1, 1), (0, 2)), x.rot90(1, (0, 2))), "13"),
    "along an axis": (
        lambda x: (x.softmax(2), x.cumsum(2), x.sort(2), x.topk(2, 2), F.glu(x, 2), torch.fft.rfft(x, dim=2)),
        "013",
    ),
    "whole": (lambda x: (x.max(), x.roll(1), x.unique(), x.flatten().sort(), x.take(ORDER), x.histc()), ""),
    "gather": (lambda x: (x.gather(3, x.argsort(3)), x.scatter(3, x.argsort(3), x)), "012"),
    "short gather": (lambda x: x.gather(3, torch.zeros(2, N, N, 1, dtype=torch.long)), "12"),
    "matmul": (lambda x: (x @ MATRIX, F.linear(x, MATRIX, MATRIX[0]), x @ MATRIX[0]), "012"),
    "matmul on the left": (lambda x: MATRIX @ x, "013"),
    "gram": (lambda x: (x @ x.mT, torch.cdist(x, x), torch.linalg.inv(x), torch.linalg.svdvals(x), x.tril()), "01"),
    "einsum": (lambda x: torch.einsum("abcd,de,abcf->bfea", x, MATRIX, x), "01"),
    "bilinear": (lambda x: F.bilinear(x, x, MATRIX.expand(2, N, N)), "012"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), "01"),
    "convolution": (
        lambda x: (F.conv2d(x, MATRIX[..., None, None], padding=1), F.conv_transpose2d(x, MATRIX[..., None, None])),
        "0",
    ),
    "pooling": (
        lambda x: (
            F.max_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, 2),
            F.adaptive_max_pool2d(x, 2),
            F.interpolate(x, 8, mode="bicubic"),
        ),
        "01",
    ),
    "pooling in 3d": (
        lambda x: (F.avg_pool3d(x, 3, 1, 1), F.pixel_shuffle(x, 2), F.unfold(x, 2), F.channel_shuffle(x, 2)),
        "0",
    ),
    "padding": (lambda x: (F.pad(x, (1, -1)), F.pad(x, (2, 2), value=1.0)), "012"),
    "reflection": (lambda x: [F.pad(x, (2, 2, 2, 2), mode) for mode in ("reflect", "replicate", "circular")], "01"),
    "layer norm": (lambda x: (F.layer_norm(x, (N, N)), F.rms_norm(x, (N, N))), "01"),
    "group norm": (lambda x: (F.group_norm(x, 2), F.instance_norm(x)), "0"),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), "1"),
    "eval batch norm": (lambda x: F.batch_norm(x, MATRIX[0], MATRIX[0].abs()), "0123"),
    "lookup": (
        lambda x: (
            F.embedding(x.argmax(3), MATRIX),
            MATRIX[x.argmax(3)],
            F.one_hot(x.argmax(3), N),
            torch.bucketize(x, ORDER.sort()[0]),
        ),
        "012",
    ),
    "permuted": (lambda x: (x[ORDER], x[:, ORDER], x.index_select(2, ORDER), x[:, ORDER, :, ORDER[:, None]]), "0123"),
    "paired indices": (lambda x: x[ORDER, :, ORDER.flip(0)], "0123"),
    "masked": (lambda x: (x[x > 0], x.masked_select(x > 0), x[x[..., 0, 0] > 0]), "01"),
    "ranked": (lambda x: x[x[:, 0, 0, 0].argsort()[:2]], ""),
    "joined": (
        lambda x: (
            torch.cat([x, x.cos()], 1),
            torch.stack([x, MATRIX.expand_as(x)], 2),
            x.repeat(2, 1, 2, 1),
            x.repeat_interleave(2, 3),
        ),
        "0123",
    ),
    "assigned slice": (assigned(lambda x: (slice(None), 1), lambda x: x[:, 2]), "023"),
    "assigned permutation": (assigned(lambda x: ORDER, lambda x: x[ORDER]), "0123"),
    "assigned elsewhere": (assigned(lambda x: ORDER, lambda x: x), "123"),
    "assigned mask": (assigned(lambda x: x > 0, lambda x: x[x > 0]), "0123"),
    "added at indices": (lambda x: x.index_add(0, ORDER % 2, x), "123"),
    "losses": (
        lambda x: (F.cross_entropy(x, x.argmin(1), reduction="none"), F.huber_loss(x, x.flip(1), reduction="none")),
        "023",
    ),
    "diagonals": (
        lambda x: (torch.diag_embed(x), x.diagonal(0, 2, 3), torch.linalg.cross(x[..., :3], x[..., 1:])),
        "01",
    ),
    "sampling a grid": (lambda x: F.grid_sample(x, x[..., :2], align_corners=False), "0"),
}


def traced(operation, x, axis):
    x = x.clone()
    set_tag(x, leading_rows(Batch(N), axis))
    with Tracer():
        return tensors_in(operation(x))


def rows_of(out, record):
    rows = tag_of(out)
    if rows.axis is None:
        return out.flatten()[: out.numel() * (rows.only == record)]
    return out.movedim(rows.axis, 0)[rows.row_owners(out.shape[rows.axis]) == record].flatten()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", OPERATIONS)
def test_rows_depend_on_their_own_record_alone(name, axis):
    operation, separable = OPERATIONS[name]
    x = torch.randn(N, N, N, N)
    for changed in range(N):
        other = x.clone()
        other.select(axis, changed).normal_(1, 3)
        for before, after in zip(traced(operation, x, axis), traced(operation, other, axis), strict=True):
            tags = [tag_of(before), tag_of(after)]
            assert None not in tags
            if all(isinstance(tag, Rows) and not tag.batch.part_of for tag in tags):
                for record in set(range(N)) - {changed}:
                    torch.testing.assert_close(rows_of(before, record), rows_of(after, record))
            else:
                assert str(axis) not in separable


@st.composite
def view_of(draw, x):
    axis, other = (draw(st.integers(0, x.ndim - 1)) for _ in range(2))
    size, start = x.shape[axis], draw(st.integers(0, x.shape[axis] - 1))
    factor = draw(st.sampled_from([k for k in range(1, x.numel() + 1) if x.numel() % k == 0]))
    return draw(st.sampled_from([
        lambda: x.transpose(axis, other),
        lambda: x.reshape(factor, -1),
        lambda: x.flatten(min(axis, other), max(axis, other)),
        lambda: x.unflatten(axis, (math.gcd(size, factor), -1)),
        lambda: x.select(axis, start)[None],
        lambda: x.movedim(axis, 0)[start % 3 :: 1 + other] if start % 3 < size else x,
        lambda: x.narrow(axis, start, (size - start + 1) // 2),
        lambda: x.unfold(axis, min(2, size), 1 + other),
        lambda: x[None].expand(2, *x.shape),
        lambda: x.diagonal(0, axis, other) if axis != other else x,
        lambda: x.contiguous() + 0,
    ]))()  # fmt: skip


@settings(max_examples=600)
@given(data=st.data(), shape=st.lists(st.integers(2, 4), min_size=1, max_size=3))
def test_any_chain_of_views_knows_its_records_or_says_that_it_does_not(data, shape):
    axis = data.draw(st.integers(0, len(shape) - 1))
    x = torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - axis - 1)).expand(shape).contiguous()
    set_tag(x, leading_rows(Batch(shape[axis]), axis))
    for _ in range(data.draw(st.integers(1, 4))):
        with Tracer():
            x = data.draw(view_of(x))
    rows = tag_of(x)
    assert rows is not None
    if isinstance(rows, Rows):
        records, batch = torch.arange(rows.batch.size), rows.batch
        while batch.part_of:
            batch, records = batch.part_of[0], torch.tensor(batch.part_of[1])[records]
        assert by_record(x, rows).reshape(len(records), -1).eq(records[:, None]).all()


def test_uneven_rows_are_split_by_record_with_zeros_for_padding():
    rows, values = Rows(Batch(3), 1, 1, torch.tensor([2, 0, 2])), torch.tensor([[1, 2, 3]])
    assert by_record(values, rows).tolist() == [[[2, 0]], [[0, 0]], [[1, 3]]]
    assert keep_record(values, rows, 2).tolist() == [[1, 0, 3]]
