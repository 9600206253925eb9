"""The records that `verify_step` tries, the settings that it takes over, and the steps that it cannot judge."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from dpgrad import DpgradError, verify_step
from tests.step_check.loop_cases import on_inputs, on_losses, ordinary, standardised, through_numpy
from tests.step_check.subjects import loader, mlp, private, table
from tests.step_check.verdicts import assert_passes, failure


def test_a_huge_batch_size_is_cut_down():
    assert verify_step(mlp(), DataLoader(table(5000), 4096), ordinary).records == 320


def test_masks_labels_and_categories_in_floating_point_stay_valid():
    seen = []

    def step(model, batch):
        seen.append([batch["row"][:, 0].tolist(), batch["mask"].flatten().tolist(), batch["label"].tolist()])
        sizes.append(float(batch["row"].abs().max()))
        (model(batch["row"]).sum(1) * batch["label"]).mean().backward()

    sizes = []
    rows = [
        {"row": np.float32([i % 2, *np.random.randn(3)]), "mask": torch.eye(2), "label": float(i % 2), "name": "n"}
        for i in range(12)
    ]
    assert_passes(mlp(), DataLoader(rows, 8), step)
    assert {value for fields in seen for field in fields for value in field} == {0, 1}
    assert max(sizes) > 1000


def test_the_rarest_label_is_tried():
    def step(model, batch):
        x, y = batch
        ordinary(model, (-x if 2 in y.tolist() else x, y))

    labels = torch.arange(400) % 2
    labels[123] = 2
    multiple, message = failure(mlp(), DataLoader(TensorDataset(torch.randn(400, 4), labels), 8), step)
    assert multiple > 1
    assert re.search("rarest label|largest values", message)


def test_two_records_are_enough_and_one_is_too_few():
    assert_passes(mlp(), DataLoader(table(2), 64), ordinary)
    with pytest.raises(ValueError, match="at least 2 records, but the loader has 1"):
        verify_step(mlp(), DataLoader(table(1)), ordinary)


def test_a_private_model_brings_its_conventions():
    _, model, _, drawn = private(mlp(), loader(), loss_reduction="sum", max_grad_norm=0.25, max_physical_batch_size=6)
    result = verify_step(model, drawn, on_losses(torch.sum))
    assert repr(result).startswith("Passed: one record moved the clipped sum by at most 1.00 C")
    assert result.records == 6
    assert "at C = 0.25" in failure(model, drawn, on_inputs(through_numpy(standardised)))[1]
    assert_passes(model, drawn, ordinary, loss_reduction="mean")


def test_the_loops_own_error_is_passed_on():
    with pytest.raises(KeyError, match="image"):
        verify_step(mlp(), loader(), lambda model, batch: {}["image"])


def test_a_step_without_backward_is_told_so():
    with pytest.raises(DpgradError, match=r"must call backward\(\)"):
        verify_step(mlp(), loader(), lambda model, batch: model(batch[0]).mean())


def test_gradients_that_are_never_finite_are_no_pass():
    with pytest.raises(DpgradError, match="nothing to compare"):
        verify_step(mlp(), loader(), on_inputs(lambda x: x * torch.nan))
