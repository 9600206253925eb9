from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import dpgrad
from dpgrad.accountants import get_noise_multiplier, get_steps
from dpgrad.errors import InvalidArgumentError
from dpgrad.trainers.session import VERSION
from tests.toy_models import table
from tests.trainers.lightning_runs import (
    ROWS,
    Checkpoint,
    Classifier,
    PrivacyCallback,
    Rows,
    every_step,
    fit,
    loader,
    pl,
    plain,
    trainer_for,
    variant,
)
from tests.trainers.plain_loop import DELTA, assert_poisson_ledger, assert_same_weights, privacy

torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning"),
    pytest.mark.filterwarnings("error:You're resuming"),
]


@pytest.mark.parametrize("physical", [None, 1, 3])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_update_equals_the_plain_loop(batch_size, physical, recwarn):
    module, engine, trainer = fit(data=loader(batch_size, shuffle=True), private={"max_physical_batch_size": physical})
    steps = 2 * len(loader(batch_size))
    expected = plain(steps, batch_size)
    assert 0 in expected.sizes if batch_size == 1 else max(expected.sizes) > 3
    assert_same_weights(module, expected.model)
    assert_poisson_ledger(engine, 0.8, batch_size / ROWS, steps)
    assert trainer.global_step == steps
    assert sum(module.sizes) == sum(expected.sizes)
    assert max(module.sizes) <= (physical or ROWS)
    assert not [
        warning for warning in recwarn if "`None`" in str(warning.message) or "lr_scheduler" in str(warning.message)
    ]


def test_data_module_with_workers_and_transfer_hooks_keeps_poisson_sampling():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(num_workers=1)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 4, batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].to("cpu", copy=True) / 4, batch[1]

    module, engine, _ = fit(data=Data(), private={"max_physical_batch_size": 2}, max_steps=4)
    assert_same_weights(module, plain(4).model)
    assert_poisson_ledger(engine, 0.8, 1 / 3, 4)


def test_logs_and_checkpoints_do_not_depend_on_the_pieces(tmp_path):
    found = []
    for physical in (None, 1):
        logger, folder = Rows(), tmp_path / str(physical)
        saver = Checkpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        fit(saver, private={"max_physical_batch_size": physical}, logger=logger, log_every_n_steps=1)
        loops = {path.name: torch.load(path, weights_only=True)["loops"] for path in folder.iterdir()}
        found.append((logger.rows, loops))
    (whole_rows, whole_loops), (rows, loops) = found
    assert sorted(loops) == ["step=2.ckpt", "step=4.ckpt", "step=6.ckpt"]
    assert loops == whole_loops
    assert rows == [pytest.approx(row) for row in whole_rows]
    expected = plain(6)
    assert list(logger.column("records").values()) == [size for size in expected.sizes if size]
    assert logger.column("loss_step")[0] == pytest.approx(expected.losses[0])


def test_empty_draw_logs_no_training_metric():
    logger = Rows()
    fit(data=loader(1), logger=logger, log_every_n_steps=1, max_epochs=1)
    sizes = plain(ROWS, 1).sizes
    assert 0 in sizes[1:]
    assert logger.column("records") == {step: size for step, size in enumerate(sizes) if size}
    assert len(logger.column("epsilon")) == ROWS


def test_epsilon_is_queried_only_when_it_is_logged():
    queries = []

    class Engine(dpgrad.PrivacyEngine):
        def get_epsilon(self, delta):
            queries.append(self.accountant.steps)
            return super().get_epsilon(delta)

    logger = Rows()
    _, engine, _ = fit(
        data=loader(1), private={"engine": Engine("rdp")}, logger=logger, log_every_n_steps=5, max_epochs=1
    )
    assert queries == [5, 10, 12]
    assert list(logger.column("epsilon")) == [4, 9, 11]
    assert logger.column("epsilon")[11] == engine.get_epsilon(DELTA)


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({"max_epochs": 2}, 6), ({"max_steps": 4}, 4), ({"max_epochs": 2, "limit_train_batches": 2}, 4)],
)
def test_target_epsilon_is_met_after_the_real_number_of_steps(limits, steps):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == steps
        return Classifier.configure_optimizers(self)

    private = {"noise_multiplier": None, "target_epsilon": 3.0, "max_physical_batch_size": 2}
    module, engine, _ = fit(module=variant(configure_optimizers=configure_optimizers), private=private, **limits)
    sigma = get_noise_multiplier(target_epsilon=3, target_delta=DELTA, sample_rate=1 / 3, steps=steps, accountant="rdp")
    assert_poisson_ledger(engine, sigma, 1 / 3, steps)
    assert_same_weights(module, plain(steps, noise_multiplier=sigma).model)


def test_raising_the_limit_during_training_cannot_pass_the_target():
    def extend(trainer, module):
        trainer.fit_loop.max_epochs = 5

    private = {"noise_multiplier": None, "target_epsilon": 3.0, "engine": dpgrad.PrivacyEngine("rdp")}
    with pytest.raises(dpgrad.BudgetExceededError, match="covers 6 steps"):
        fit(pl.callbacks.LambdaCallback(on_train_epoch_start=extend), private=private)
    assert private["engine"].get_epsilon(DELTA) <= 3


def test_budget_stops_training_with_a_last_checkpoint(tmp_path):
    def limited():
        return {"engine": dpgrad.PrivacyEngine("rdp", max_epsilon=10, delta=DELTA), "max_physical_batch_size": 2}

    steps = get_steps(target_epsilon=10, target_delta=DELTA, noise_multiplier=0.8, sample_rate=1 / 3, accountant="rdp")
    with pytest.warns(dpgrad.PrivacyWarning, match=f"stops after {steps} steps"):
        module, engine, trainer = fit(Checkpoint(tmp_path, "{step}"), private=limited(), max_epochs=-1)
    assert trainer.global_step == engine.accountant.steps == steps
    assert_same_weights(module, plain(steps).model)
    with pytest.raises(dpgrad.BudgetExceededError):
        fit(private=limited(), max_epochs=-1, ckpt_path=tmp_path / f"step={steps}.ckpt")
    with pytest.warns(dpgrad.PrivacyWarning), pytest.raises(dpgrad.BudgetExceededError):
        fit(private=limited(), min_epochs=50, max_epochs=-1)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 8}])
@pytest.mark.parametrize("noise", [{}, {"noise_multiplier": None, "target_epsilon": 3.0}])
def test_resume_from_any_step_or_epoch_equals_an_uninterrupted_run(tmp_path, limit, noise):
    private = noise | {"max_physical_batch_size": 2}
    epochs = Checkpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, whole_engine, _ = fit(every_step(tmp_path), epochs, private=private, **limit)
    for name in ("step=1", "step=3", "step=5", "epoch=0", "epoch=2"):
        module, engine, _ = fit(private=private, ckpt_path=tmp_path / f"{name}.ckpt", **limit)
        assert_same_weights(module, whole, 0)
        assert engine.ledger.state_dict() == whole_engine.ledger.state_dict()


def test_resuming_for_longer_adds_noise_to_keep_the_target(tmp_path):
    private = {"noise_multiplier": None, "target_epsilon": 3.0}
    fit(every_step(tmp_path), private=private, max_steps=4)
    _, engine, _ = fit(private=private, max_steps=9, ckpt_path=tmp_path / "step=2.ckpt")
    (before, _, done), (after, _, more) = engine.accountant.history
    assert (done, more) == (2, 7)
    assert after > before
    assert 2.99 < engine.get_epsilon(DELTA) <= 3


def test_resume_takes_changed_settings_and_unseeded_runs_draw_anew(tmp_path):
    fit(every_step(tmp_path), private={"noise_generator": None}, max_steps=2)
    private = {"noise_generator": None, "noise_multiplier": 2.0, "max_grad_norm": 0.5}
    (first, engine, trainer), (second, _, _) = [
        fit(private=private, max_steps=4, ckpt_path=tmp_path / "step=2.ckpt") for _ in range(2)
    ]
    assert engine.accountant.history == [(0.8, 1 / 3, 2), (2.0, 1 / 3, 2)]
    assert trainer.optimizers[0].max_grad_norm == 0.5
    assert not torch.equal(first.net[0].weight, second.net[0].weight)


@pytest.mark.parametrize("weights_only", [False, True])
def test_resume_without_a_ledger_is_refused(tmp_path, weights_only):
    trainer = fit()[2] if weights_only else trainer_for(pl.Callback())
    if not weights_only:
        trainer.fit(Classifier(), loader())
    trainer.save_checkpoint(tmp_path / "bare.ckpt", weights_only=weights_only)
    with pytest.raises(dpgrad.DpgradError, match="no privacy ledger"):
        fit(ckpt_path=tmp_path / "bare.ckpt", max_epochs=3)


def test_saved_state_has_the_format_version(tmp_path):
    fit(every_step(tmp_path), max_steps=1)
    checkpoint = torch.load(tmp_path / "step=1.ckpt", weights_only=True)
    assert checkpoint["callbacks"]["dpgrad"]["version"] == VERSION


def test_state_of_a_newer_version_is_refused_before_any_step_or_charge(tmp_path):
    saved_module, _, _ = fit(every_step(tmp_path), max_steps=1)
    path = tmp_path / "step=1.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["callbacks"]["dpgrad"]["version"] = VERSION + 1
    torch.save(checkpoint, path)
    file_before = path.read_bytes()
    module, engine = Classifier(), dpgrad.PrivacyEngine("rdp")
    ledger_before = engine.ledger.state_dict()

    message = f"privacy state has format version {VERSION + 1}, and this dpgrad reads up to {VERSION}. Upgrade dpgrad"
    with pytest.raises(InvalidArgumentError, match=message):
        fit(every_step(tmp_path), module=module, private={"engine": engine}, max_steps=3, ckpt_path=path)

    assert engine.ledger.state_dict() == ledger_before
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == file_before
    assert module.sizes == []
    # Lightning loads the weights before any callback sees the checkpoint. The module is still an ordinary one.
    assert_same_weights(module, saved_module, 0)
    module.net(table()[0]).sum().backward()
    assert module.net[0].weight.grad.abs().sum() > 0


def test_noise_set_in_a_hook_reaches_the_ledger():
    def on_train_epoch_end(self):
        self.optimizers().noise_multiplier *= 2

    _, engine, _ = fit(module=variant(on_train_epoch_end=on_train_epoch_end))
    assert engine.accountant.history == [(0.8, 1 / 3, 3), (1.6, 1 / 3, 3)]


def test_second_fit_and_a_save_after_it_carry_the_ledger_on(tmp_path):
    module, engine, trainer = fit()
    trainer.validate(module, loader(), verbose=False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader())
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_poisson_ledger(engine, 0.8, 1 / 3, 9)
    assert_poisson_ledger(fit(ckpt_path=tmp_path / "end.ckpt", max_epochs=4)[1], 0.8, 1 / 3, 12)
    module.net(table()[0]).sum().backward()
    assert module.net[0].weight.grad.abs().sum() > 0


def test_validation_metrics_monitors_and_weight_averaging_leave_the_update_alone(tmp_path):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs.get("logits", ())) == len(batch[0])

    module = variant(training_step=training_step, on_train_batch_end=on_train_batch_end)
    module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    others = [
        Checkpoint(tmp_path, monitor="val_loss"),
        pl.callbacks.EarlyStopping("val_loss"),
        pl.callbacks.LearningRateMonitor(),
    ]
    if hasattr(pl.callbacks, "WeightAveraging"):  # New in Lightning 2.6.
        others.append(pl.callbacks.WeightAveraging(avg_fn=lambda average, current, count: current))
    logger, private = Rows(), {"max_physical_batch_size": 1}
    fit(*others, module=module, data=loader(1), val=loader(), private=private, logger=logger, val_check_interval=0.5)
    assert_same_weights(module, plain(24, 1).model)
    assert list(logger.column("val_loss")) == [5, 11, 17, 23]
    assert all(0 <= value <= 1 for value in logger.column("accuracy_epoch").values())


def test_penalty_and_learning_rate_hooks_act_once_for_each_draw():
    def penalty(module):
        return module.net[0].weight.square().sum()

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.9**self.global_step
        optimizer.step(closure)

    module = variant(
        on_before_optimizer_step=lambda self, optimizer: self.optimizers().add_penalty(penalty(self)),
        optimizer_step=optimizer_step,
        configure_optimizers=lambda self: torch.optim.Adam(self.parameters()),
    )
    fit(module=module, data=loader(1), private={"max_physical_batch_size": 1})
    assert_same_weights(module, plain(24, 1, penalty=penalty).model)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions_keep_poisson_sampling(precision):
    x, y = table(ROWS)
    data = DataLoader(TensorDataset(x.float(), y), batch_size=4)
    module, engine, _ = fit(
        module=Classifier().float(), data=data, private={"max_physical_batch_size": 2}, precision=precision
    )
    assert_poisson_ledger(engine, 0.8, 1 / 3, 6)
    assert all(p.isfinite().all() for p in module.parameters())


def plateau(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "loss_epoch"}


def penalised(self, batch, batch_idx):
    self.optimizers().add_penalty(self.net[0].weight.sum())
    return Classifier.training_step(self, batch, batch_idx)


class Remembers(pl.Callback):
    def on_before_backward(self, trainer, module, loss):
        self.loss = loss.detach()

    def state_dict(self):
        return {"loss": self.loss}


def with_methods(**methods):
    return lambda: fit(module=variant(**methods))


def with_callback(build):
    return lambda: fit(build())


def fp16():
    return pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))


def set_up_only(**options):
    """Run the callback's first hook without starting any process."""
    callback, module = PrivacyCallback(**privacy()), Classifier()
    module.trainer = trainer_for(callback, **options)
    callback.setup(module.trainer, module, "fit")


def tuner():
    return pl.tuner.Tuner(trainer_for(PrivacyCallback(**privacy())))


REFUSALS = {
    "accumulate_grad_batches": partial(fit, accumulate_grad_batches=2),
    "gradient_clip_val": partial(fit, gradient_clip_val=1.0),
    "overfit_batches": partial(fit, overfit_batches=1),
    "limit_train_batches": partial(fit, limit_train_batches=0),
    "reload_dataloaders_every_n_epochs": partial(fit, reload_dataloaders_every_n_epochs=1),
    "16-mixed": lambda: fit(plugins=fp16()),
    "plugin Own": lambda: fit(plugins=type("Own", (pl.plugins.Precision,), {})()),
    "strategy Own": lambda: fit(strategy=type("Own", (pl.strategies.SingleDeviceStrategy,), {})()),
    "ddp_spawn": lambda: set_up_only(strategy="ddp_spawn", devices=2),
    "strategy ModelParallelStrategy": lambda: set_up_only(strategy=pl.strategies.ModelParallelStrategy(), devices=2),
    "no limit": partial(fit, private={"noise_multiplier": None, "target_epsilon": 1.0}, max_epochs=-1),
    "BatchSizeFinder": lambda: tuner().scale_batch_size(variant(batch_size=4, train_dataloader=lambda self: loader())),
    "LearningRateFinder": lambda: tuner().lr_find(Classifier(), loader()),
    "StochasticWeightAveraging": with_callback(lambda: pl.callbacks.StochasticWeightAveraging(0.1)),
    "GradientAccumulationScheduler": with_callback(lambda: pl.callbacks.GradientAccumulationScheduler({1: 2})),
    "SpikeDetection": with_callback(pl.callbacks.SpikeDetection),
    "EarlyStopping reads 'loss'": with_callback(lambda: pl.callbacks.EarlyStopping("loss")),
    "ModelCheckpoint reads 'loss'": with_callback(lambda: Checkpoint(monitor="loss")),
    "ModelCheckpoint reads 'loss_step'": with_callback(lambda: Checkpoint(filename="{epoch}-{loss_step:.2f}")),
    "ReduceLROnPlateau reads 'loss_epoch'": with_methods(configure_optimizers=plateau),
    "'callbacks' holds values computed from the records": lambda: fit(Remembers(), Checkpoint()),
    "automatic_optimization": with_methods(automatic_optimization=False),
    "dataloader_iter": with_methods(training_step=lambda self, dataloader_iter: None),
    "configure_gradient_clipping": with_methods(configure_gradient_clipping=lambda self, optimizer, **options: None),
    "configure_optimizers": with_methods(configure_optimizers=lambda self: None),
    "returned None": with_methods(training_step=lambda self, batch, batch_idx: None),
    "on_before_optimizer_step": with_methods(training_step=penalised),
    "batch was skipped": with_methods(on_train_batch_start=lambda self, batch, batch_idx: -1),
    "optimizer steps in a hook": with_methods(optimizer_step=lambda self, epoch, index, optimizer, closure: closure()),
    "exactly one DataLoader": lambda: fit(data={"a": loader(), "b": loader()}),
    "WeightedRandomSampler": lambda: fit(data=loader(sampler=WeightedRandomSampler([1.0] * ROWS, ROWS))),
    "either noise_multiplier or target_epsilon": partial(fit, private={"target_epsilon": 1.0}),
    "PrivacyEngine": partial(fit, private={"engine": "rdp"}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unsafe_setting_is_refused_by_name(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dpgrad.DpgradError, match=message):
        REFUSALS[message]()


def test_step_on_a_slice_of_the_draw_is_charged_and_refused():
    engine = dpgrad.PrivacyEngine("rdp")
    module = variant(training_step=lambda self, batch, i: Classifier.training_step(self, [t[:2] for t in batch], i))
    with pytest.warns(dpgrad.PrivacyWarning), pytest.raises(dpgrad.DpgradError, match="do not slice"):
        fit(module=module, data=loader(ROWS), private={"engine": engine, "max_physical_batch_size": 4})
    assert engine.accountant.history == [(0.8, 1.0, 1)]


def test_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="poison_sampling"):
        PrivacyCallback(**privacy(), poison_sampling=False)


def test_target_with_another_batch_size_needs_max_steps(tmp_path):
    target = {"noise_multiplier": None, "target_epsilon": 3.0}
    fit(every_step(tmp_path), private=target)
    resumed = {"data": loader(6), "private": target, "ckpt_path": tmp_path / "step=3.ckpt"}
    with pytest.raises(dpgrad.DpgradError, match="max_steps"):
        fit(**resumed)
    assert fit(**resumed, max_steps=7)[1].get_epsilon(DELTA) == pytest.approx(2.995, abs=0.005)


def test_pieces_of_one_train_a_scripted_layer_as_the_plain_loop_trains_its_source():
    module = Classifier()
    module.net = torch.jit.script(module.net)
    _, engine, _ = fit(module=module, data=loader(1, shuffle=True), private={"max_physical_batch_size": 1})
    assert_same_weights(module, plain(2 * ROWS, 1).model)
    assert_poisson_ledger(engine, 0.8, 1 / ROWS, 2 * ROWS)
