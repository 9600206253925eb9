"""What each of two ranks runs: both trainers, against the plain loop under `DistributedDataParallel`."""

import datetime
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch.nn.parallel import DistributedDataParallel

import dpgrad
from tests.distributed.launching import run_on_this_rank
from tests.trainers import lightning_runs as pl_cases
from tests.trainers import transformers_runs as hf_cases
from tests.trainers.plain_loop import DELTA, assert_poisson_ledger, assert_same_weights


def gathered(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def assert_uneven(sizes):
    """Some step must leave one rank with nothing while the other has several pieces."""
    assert any(min(step) == 0 and max(step) > 1 for step in zip(*gathered(sizes), strict=True))


def limited():
    return {"engine": dpgrad.PrivacyEngine("rdp", max_epsilon=10, delta=DELTA)}


def lightning():
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("records", float(len(logits)), reduce_fx="sum", sync_dist=True, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def fit(*callbacks, private=None, on_step=False, **options):
        module = pl_cases.variant(training_step=training_step)
        module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, dist_sync_on_step=on_step)
        given = {"module": module, "data": pl_cases.loader(3, shuffle=True), "val": pl_cases.loader()}
        private = {"max_physical_batch_size": 1} | (private or {})
        return pl_cases.fit(*callbacks, private=private, strategy="ddp", devices=2, **given, **options)

    logger = pl_cases.Rows()
    module, engine, _ = fit(pl_cases.every_step("lightning"), logger=logger, log_every_n_steps=1)
    expected = pl_cases.plain(8, 3, wrap=DistributedDataParallel)
    assert_uneven(expected.sizes)
    assert_same_weights(module, expected.model.module)
    assert_poisson_ledger(engine, 0.8, 0.25, 8)
    totals = [sum(step) for step in zip(*gathered(expected.sizes), strict=True)]
    assert list(logger.column("records_step").values()) == [total for total in totals if total]
    resumed, engine, _ = fit(ckpt_path="lightning/step=3.ckpt")
    assert_same_weights(resumed, module, 0)
    assert_poisson_ledger(engine, 0.8, 0.25, 8)
    with pytest.warns(dpgrad.PrivacyWarning, match="stops after"):
        assert 9 < fit(private=limited(), max_epochs=-1)[1].get_epsilon(DELTA) <= 10
    with pytest.raises(dpgrad.DpgradError, match="dist_sync_on_step"):
        fit(on_step=True)


def transformers():
    def train(private=None, **options):
        sizes = {"per_device_train_batch_size": 1, "max_steps": 8, "logging_steps": 4}
        private = {"max_physical_batch_size": 1} | (private or {})
        parts = {"eval_dataset": hf_cases.texts()}
        return hf_cases.train(private, parts, ddp_backend="gloo", eval_strategy="epoch", **sizes | options)

    trainer = train(save_strategy="steps", save_steps=3)
    expected = hf_cases.plain(8, 2, wrap=DistributedDataParallel)
    assert_uneven(expected.sizes)
    assert_same_weights(trainer.model, expected.model.module, hf_cases.TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 0.25, 8)
    dist.barrier()
    resumed = train(resume="out/checkpoint-3")
    assert_same_weights(resumed.model, trainer.model, 0)
    assert_poisson_ledger(resumed.engine, 0.8, 0.25, 8)
    with pytest.warns(dpgrad.PrivacyWarning, match="stops after"):
        assert 9 < train(limited(), max_steps=50).engine.get_epsilon(DELTA) <= 10


def lightning_with_units():
    unit = dpgrad.PrivacyUnit(list("abcabdeafbac"), max_rows=3)
    private = {"privacy_unit": unit, "max_physical_batch_size": 3}
    options = {"data": pl_cases.loader(2), "private": private, "strategy": "ddp", "devices": 2}
    module, engine, _ = pl_cases.fit(pl_cases.every_step("units"), **options)
    expected = pl_cases.plain(6, 2, wrap=DistributedDataParallel, privacy_unit=unit)
    assert_same_weights(module, expected.model.module)
    assert_poisson_ledger(engine, 0.8, 2 / 6, 6)
    resumed, _, _ = pl_cases.fit(ckpt_path="units/step=2.ckpt", **options)
    assert_same_weights(resumed, module, 0)


def transformers_with_units():
    users = ["ann", "bo", "ann", "cy", "di", "ann", "bo", "ed"]
    dataset = [row | {"author": user} for row, user in zip(hf_cases.texts(), users, strict=True)]

    def train(**options):
        private = {"privacy_unit": "author", "max_physical_batch_size": 3}
        sizes = {"per_device_train_batch_size": 1, "max_steps": 8}
        return hf_cases.train(private, {"train_dataset": dataset}, ddp_backend="gloo", **sizes | options)

    trainer = train(save_strategy="steps", save_steps=4)
    expected = hf_cases.plain(8, 2, wrap=DistributedDataParallel, privacy_unit=dpgrad.PrivacyUnit(users))
    assert_same_weights(trainer.model, expected.model.module, hf_cases.TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 2 / 5, 8)
    dist.barrier()
    assert_same_weights(train(resume="out/checkpoint-4").model, trainer.model, 0)


WITH_UNITS = {"lightning_with_units": lightning_with_units, "transformers_with_units": transformers_with_units}
WITH_RECORDS = {"lightning": lightning, "transformers": transformers}
SCENARIOS = WITH_RECORDS | WITH_UNITS

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("error", dpgrad.PrivacyWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    run_on_this_rank({name: SCENARIOS[name] for name in sys.argv[2:]}, Path(sys.argv[1]))
    dist.destroy_process_group()
