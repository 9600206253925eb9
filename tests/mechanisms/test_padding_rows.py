"""Rows of padding count for nothing, whatever they hold."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpgrad import PrivacyEngine
from dpgrad.grad_samplers.embedding import LookupGrads
from dpgrad.grad_samplers.linear import OuterGrads
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.mechanisms.clipping import ClippedSum, ClipRule

RULES = ["flat", "per_layer", "per_group", "automatic", "adaptive"]
RECORDS = 4


def clip(clipping, records, filling, padding):
    """Return the sums, the counts and what `add` returns, for `records` records and then rows of `filling`."""
    generator = torch.Generator().manual_seed(0)

    def rows(*shape):
        real = torch.randn(RECORDS, *shape, generator=generator, dtype=torch.float64)
        real[0] *= 1e-3  # This one is not clipped.
        return torch.cat([real[:records], real.new_full((padding, *shape), filling)])

    ids = torch.arange(2).expand(records + padding, 2)
    samples = {
        nn.Parameter(torch.zeros(3)): DenseGrads(rows(3)),
        nn.Parameter(torch.zeros(5, 6)): OuterGrads(rows(2, 5), rows(2, 6)),
        nn.Parameter(torch.zeros(7, 3)): LookupGrads(ids, rows(2, 3), 7),
    }
    first, *others = samples
    rule, bound = ClipRule.parse(clipping, 1.0)
    clipped = ClippedSum(rule, rule.groups([{"params": [first]}, {"params": others}]), bound, divisor=2.0)
    finite = clipped.add({p: (sample, 1) for p, sample in samples.items()}, padding)
    return [clipped.sums[p] for p in samples], clipped.take_counts(like=first), finite


@pytest.mark.parametrize("clipping", RULES)
@pytest.mark.parametrize("filling", [0.0, 1e-4, 50.0, float("inf"), float("nan")])
def test_padding_changes_neither_the_sum_nor_the_counts(clipping, filling):
    torch.testing.assert_close(clip(clipping, RECORDS, filling, 3), clip(clipping, RECORDS, filling, 0))


@pytest.mark.parametrize("clipping", RULES)
def test_a_batch_of_padding_alone_adds_nothing(clipping):
    sums, counts, finite = clip(clipping, 0, float("nan"), 3)
    assert not any(total.any() for total in sums)
    assert counts.tolist() == [0, 0]
    assert finite.all()


def test_more_padding_than_rows_is_refused():
    weight = nn.Parameter(torch.zeros(2))
    rule, bound = ClipRule.parse("flat", 1.0)
    clipped = ClippedSum(rule, rule.groups([{"params": [weight]}]), bound, divisor=1.0)
    with pytest.raises(ValueError, match="cannot have 3 rows of padding"):
        clipped.add({weight: (DenseGrads(torch.ones(2, 2)), 1)}, padding=3)


def test_the_optimizer_leaves_out_its_batchs_padding_without_a_warning():
    data = torch.tensor([[0.1, 0.2], [0.3, 0.4], [float("nan"), 1.0]])
    model = nn.Linear(2, 1, bias=False)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(TensorDataset(data), batch_size=3),
        noise_multiplier=0.0,
        max_grad_norm=10.0,
        loss_reduction="sum",
    )
    (weight,) = model.parameters()
    for (batch,) in loader:
        model(batch).sum().backward()
        weight.grad.batch.padding = 1
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*not finite")
            optimizer.step()
    torch.testing.assert_close(weight.grad, torch.tensor([[0.4, 0.6]]))
