"""`verify_step` fails a loop or a model that mixes records, and passes one that does not."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import dpgrad
from dpgrad import DpgradError, verify_step
from dpgrad.grad_samplers.sample_grads import DenseGrads
from tests.step_check.loop_cases import MIXING, RIGHT, on_losses, ordinary, standardised
from tests.step_check.subjects import Apply, loader, mlp, private, table
from tests.step_check.verdicts import assert_passes, failure


@pytest.mark.parametrize("name", MIXING)
def test_a_loop_that_mixes_records_is_reported_with_a_multiple_above_one(name):
    assert failure(mlp(), loader(), MIXING[name])[0] > 1


def test_the_multiple_is_what_training_gives():
    def clipped_sum(data):
        _, model, optimizer, drawn = private(
            copy.deepcopy(start), DataLoader(data, len(data)), noise_multiplier=0.0, max_grad_norm=0.01
        )
        with warnings.catch_warnings(action="ignore"):
            for batch in drawn:
                step(model, batch)
                optimizer.step()
        return model.weight.grad * len(data) / 0.01

    start = nn.Linear(1, 1, bias=False)
    ones = TensorDataset(torch.ones(9, 1))

    def step(model, batch):  # The ninth record turns the other eight around.
        (model(batch[0]) * (1 if len(batch[0]) < 9 else -1)).mean().backward()

    moved = float((clipped_sum(ones) - clipped_sum(Subset(ones, range(8)))).norm())
    multiple, message = failure(start, DataLoader(ones, 9), step, max_grad_norm=0.01)
    assert multiple == pytest.approx(moved, abs=0.01) == pytest.approx(17, abs=0.01)
    assert "at C = 0.01" in message


@pytest.mark.parametrize(("declared", "reduce"), [("mean", torch.sum), ("sum", torch.mean)])
def test_a_wrong_loss_reduction_is_named(declared, reduce):
    multiple, message = failure(mlp(), loader(), on_losses(reduce), loss_reduction=declared)
    assert multiple > 1
    assert f'loss_reduction="{declared}"' in message


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), Apply(standardised), Apply(lambda x: x / x.abs().max().item())])
def test_mixing_in_a_model_is_measured_although_training_refuses_it(layer):
    multiple, message = failure(mlp(layer), loader(), ordinary)
    assert multiple > 1
    assert "Training refuses this loop too" in message


def test_a_refused_loop_that_mixes_nothing_gets_the_refusal():
    def penalised(model, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        model[0].weight.square().sum().backward()

    with pytest.raises(DpgradError, match=r"No record was seen to change another.*add_penalty"):
        verify_step(mlp(), loader(), penalised)


@pytest.mark.parametrize("least", [5, 14])
def test_leaving_out_small_batches_is_found(least):
    def step(model, batch):
        if len(batch[0]) >= least:
            ordinary(model, batch)

    multiple, message = failure(mlp(), loader(), step)
    assert multiple > 1 and f"a batch of {least - 1} " in message


def test_several_rows_for_each_record_are_found():
    def step(model, batch):
        x, y = (torch.from_numpy(np.tile(part.numpy().T, 3).T) for part in batch)
        ordinary(model, (x, y))

    assert failure(mlp(), loader(), step)[0] > 2


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize(
    "wrong", [lambda grads: 2 * grads, lambda grads: grads.mean(0).expand_as(grads) if len(grads) == 4 else grads]
)
def test_a_wrong_rule_is_found_also_if_only_at_one_batch_size(wrong):
    kind = type("Ruled", (Gain,), {})
    dpgrad.register_grad_sampler(kind)(lambda layer, inputs, backprops: {layer.gain: wrong(inputs[0] * backprops)})
    assert failure(kind(), loader(), ordinary)[0] > 0.1


def test_norms_that_are_too_small_are_found(monkeypatch):
    monkeypatch.setattr(DenseGrads, "squared_norms", lambda self: self.grads.flatten(1).square().sum(1) / 4)
    assert failure(Gain(), loader(), ordinary)[0] > 1


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loop_passes(name):
    assert_passes(mlp(nn.Dropout(0.3)), loader(), RIGHT[name])


def test_autocast_hides_no_summed_loss():
    def step(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            on_losses(torch.sum)(model, batch)

    assert failure(mlp(), loader(), step)[0] > 1


def test_a_record_on_the_kink_of_a_relu_passes():
    def rounded(x):  # As a kernel may round differently at another batch size.
        return x + (1e-8 if len(x) % 2 else -1e-8)

    model = nn.Sequential(nn.Linear(1, 2), Apply(rounded), nn.ReLU(), nn.Linear(2, 3))
    model[0].weight.data, model[0].bias.data = torch.ones(2, 1), torch.tensor([-1.0, 1.0])
    assert_passes(model, DataLoader(TensorDataset(torch.ones(12, 1), torch.arange(12) % 3), 8), ordinary)


def test_a_model_too_large_to_keep_whole_gets_the_same_verdicts():
    model = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))
    assert_passes(model, loader(), ordinary)
    assert failure(model, loader(), MIXING["weak"])[0] > 1


def test_class_weights_in_a_models_own_loss_pass_both_checks():
    class Weighted(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y, torch.tensor([1.0, 50.0, 2.0]))

    assert_passes(Weighted(4, 3), loader(), lambda model, batch: model(*batch).backward())
    assert dpgrad.verify(Weighted(4, 3), lambda model, x, y: model(x, y), *table()[:6]).error < 1e-4
