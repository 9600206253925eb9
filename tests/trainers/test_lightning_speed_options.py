"""`pad_to_multiple_of` and `compile` in Lightning."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.trainers.lightning_runs import (
    ROWS,
    Classifier,
    PrivacyCallback,
    Rows,
    every_step,
    fit,
    loader,
    plain,
    variant,
)
from tests.trainers.plain_loop import assert_poisson_ledger, assert_same_weights, privacy

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")]


@pytest.mark.parametrize(("batch_size", "physical"), [(1, None), (5, None), (5, 5)])
def test_padded_run_has_the_plain_loops_weights_and_counts_of_records(batch_size, physical):
    logger = Rows()
    private = {"max_physical_batch_size": physical, "pad_to_multiple_of": 4}
    module, engine, _ = fit(data=loader(batch_size), private=private, logger=logger, log_every_n_steps=1, max_steps=6)
    expected = plain(6, batch_size)
    assert_same_weights(module, expected.model)
    assert_poisson_ledger(engine, 0.8, batch_size / ROWS, 6)
    assert set(module.sizes) <= ({4} if physical else {4, 8, 12})
    assert logger.column("records") == {step: size for step, size in enumerate(expected.sizes) if size}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("gives_size", [False, True])
def test_logged_loss_includes_the_copies_and_is_weighted_by_real_records(reduction, gives_size):
    means, outputs, logger = [], [], Rows()

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y, reduction=reduction)
        size = len(x) if gives_size else None
        self.log("loss", loss, on_step=False, on_epoch=True, reduce_fx=reduction, batch_size=size)
        means.append(loss.item() / (len(x) if reduction == "sum" else 1))
        return loss

    def on_train_batch_end(self, output, batch, batch_idx):
        outputs.append(output["loss"].item())

    module = variant(training_step=training_step, on_train_batch_end=on_train_batch_end)
    fit(module=module, private={"loss_reduction": reduction, "pad_to_multiple_of": 16}, logger=logger, max_epochs=1)
    sizes = plain(3).sizes
    totals = [mean * size for mean, size in zip(means, sizes, strict=True)]
    assert outputs == pytest.approx(means if reduction == "mean" else totals)
    (for_epoch,) = logger.column("loss").values()
    assert for_epoch == pytest.approx(sum(totals) / (sum(sizes) if reduction == "mean" else 1))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_module_can_log_the_unpadded_loss(reduction):
    def training_step(self, batch, batch_idx):
        x, y, numbers = batch
        losses = F.cross_entropy(self.net(x), y, reduction="none")
        n = len(numbers.unique())
        self.log("loss", getattr(losses[:n], reduction)(), batch_size=n, reduce_fx=reduction)
        return losses.mean()

    logger = Rows()
    data = DataLoader(TensorDataset(*loader().dataset.tensors, torch.arange(ROWS)), 5)
    private = {"pad_to_multiple_of": 4, "max_physical_batch_size": 4}
    module = variant(training_step=training_step)
    fit(module=module, data=data, private=private, logger=logger, log_every_n_steps=1, max_steps=4)
    expected = plain(4, 5)
    sums = [loss * size for loss, size in zip(expected.losses, expected.sizes, strict=True)]
    assert list(logger.column("loss").values()) == pytest.approx(expected.losses if reduction == "mean" else sums)
    assert_same_weights(module, expected.model)


def test_unpadded_run_resumes_with_padding(tmp_path):
    fit(every_step(tmp_path), max_steps=2)
    module, _, _ = fit(private={"pad_to_multiple_of": 8}, ckpt_path=tmp_path / "step=2.ckpt", max_steps=5)
    assert_same_weights(module, plain(5).model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of must be"),
        ({"pad_to_multiple_of": 8, "max_physical_batch_size": 4}, "larger than max_physical_batch_size"),
        ({"compile": "inductor"}, "compile must be"),
    ],
)
def test_bad_values_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        PrivacyCallback(**privacy(**options))


@pytest.mark.parametrize("by_user", [False, True])
def test_compiled_run_has_the_plain_loops_weights(by_user):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    module = Classifier()
    if by_user:
        _, engine, _ = fit(module=torch.compile(module, backend=backend), max_steps=3)
    else:
        _, engine, _ = fit(module=module, private={"compile": {"backend": backend}}, max_steps=3)
    assert_same_weights(module, plain(3).model)
    assert_poisson_ledger(engine, 0.8, 1 / 3, 3)
    assert (module._compiler_ctx is not None) == by_user
    assert len(graphs) == 1
