"""`pad_to_multiple_of` and `compile` in Hugging Face's trainer."""

import os
from unittest import mock

import pytest
import torch

from dpgrad.capture.compiled.runner import GraphRunner
from tests.trainers.plain_loop import assert_poisson_ledger, assert_same_weights
from tests.trainers.transformers_runs import ROWS, TOLERANCE, PrivateTrainer, build, gpt2, hf, plain, train

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # `torch_compile=True` may leave its settings there.
        yield
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


class Losses(hf.TrainerCallback):
    def __init__(self):
        self.logged = []

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.logged.append(logs["loss"])


@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, 1), (3, 1), (3, 2)])
def test_padded_run_has_the_plain_loops_weights(batch_size, accumulation):
    model, sizes = gpt2(), []
    model.lm_head.register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    changes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation, "max_steps": 4}
    trainer = train({"pad_to_multiple_of": 2}, {"model": model}, **changes)
    assert_same_weights(model, plain(4, batch_size * accumulation).model, TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, batch_size * accumulation / ROWS, 4)
    assert set(sizes) <= ({2} if accumulation > 1 else {2, 4, 6, 8})


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_logged_loss_includes_the_copies_and_is_weighted_by_real_records(reduction):
    means, losses = [], Losses()

    class Recording(PrivateTrainer):
        def compute_loss(self, model, inputs, **options):
            mean = model(**inputs).loss
            means.append(mean.item())
            return mean if reduction == "mean" else mean * len(inputs["labels"])

    private = {"pad_to_multiple_of": 16, "loss_reduction": reduction}
    train(private, {"callbacks": [losses]}, Recording, max_steps=3, logging_steps=1)
    totals = [mean * size for mean, size in zip(means, plain(3).sizes, strict=True)]
    assert losses.logged == pytest.approx(means if reduction == "mean" else totals)


def test_multiple_must_fit_in_an_accumulated_batch():
    with pytest.raises(ValueError, match="larger than max_physical_batch_size=4"):
        build({"pad_to_multiple_of": 8}, gradient_accumulation_steps=2)


@pytest.mark.parametrize("by_arguments", [False, True])
def test_compiled_run_has_the_plain_loops_weights(by_arguments, monkeypatch):
    proved = mock.create_autospec(GraphRunner.__init__, side_effect=GraphRunner.__init__)
    monkeypatch.setattr(GraphRunner, "__init__", proved)
    torch.compiler.reset()
    if by_arguments:
        trainer = train(torch_compile_backend="eager", max_steps=2)
    else:
        trainer = train({"compile": {"backend": "eager"}}, max_steps=2)
    assert_same_weights(trainer.model, plain(2).model, TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 0.5, 2)
    assert proved.called
