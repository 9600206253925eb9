"""A small Lightning run, and the plain loop that it must equal."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.toy_models import mlp, table
from tests.trainers.plain_loop import plain_loop, privacy

pl = pytest.importorskip("lightning.pytorch")
PrivacyCallback = pytest.importorskip("dpgrad.trainers.lightning").PrivacyCallback
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

ROWS = 12
Checkpoint = pl.callbacks.ModelCheckpoint


def loader(batch_size=4, **options):
    torch.manual_seed(2)
    return DataLoader(TensorDataset(*table(ROWS)), batch_size=batch_size, **options)


def optimizer_and_schedule(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.net = mlp()
        self.sizes = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.sizes.append(len(x))
        loss = F.cross_entropy(self.net(x.view(len(x), -1)), y)
        self.log("loss", loss, on_epoch=True)
        self.log("records", float(len(x)), reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def variant(**methods):
    return type("Variant", (Classifier,), methods)()


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass

    def column(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}


def trainer_for(callback, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    limit = {} if {"max_steps", "max_epochs"} & options.keys() else {"max_epochs": 2}
    return pl.Trainer(callbacks=[callback, *callbacks], enable_checkpointing=saves, **quiet | limit | options)


def fit(*callbacks, module=None, data=None, private=None, ckpt_path=None, val=None, **options):
    callback = PrivacyCallback(**privacy(**private or {}))
    module = Classifier() if module is None else module
    trainer = trainer_for(callback, *callbacks, **options)
    trainer.fit(module, loader() if data is None else data, val, ckpt_path=ckpt_path)
    return module, callback.engine, trainer


def plain(steps, batch_size=4, **changes):
    module = Classifier()

    def loss_of(model, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1])

    return plain_loop(module, *optimizer_and_schedule(module), loader(batch_size), loss_of, steps, **changes)


def every_step(folder):
    return Checkpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
