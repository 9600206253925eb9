"""DP-SGD in Lightning's `Trainer`."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from dpgrad._base.containers import find_tensors
from dpgrad.engine import PrivacyEngine
from dpgrad.errors import DpgradError
from dpgrad.mechanisms.clipping import AdaptiveClipping
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import is_private
from dpgrad.trainers.draws import Draws
from dpgrad.trainers.session import (
    Settings,
    TrainerSession,
    engine_or_default,
    in_newest_format,
    missing_extra_error,
    no_ledger_error,
)

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.core.optimizer import _MockOptimizer
    from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource
except ModuleNotFoundError as error:
    raise missing_extra_error("lightning", error) from error

from dpgrad.trainers.lightning.checks import check_settings, watched_metrics
from dpgrad.trainers.lightning.logs import DrawResults
from dpgrad.trainers.lightning.steps import DrawOptimization, OptimizerView

__all__ = ["PrivacyCallback"]


class _ResumableDraws(Draws):
    """Tells Lightning that it may resume within an epoch. The position itself is saved with the ledger."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _DrawSource(_DataLoaderSource):
    """Turns the user's loader into draws. They are no `DataLoader`, so Lightning puts no sampler of its own in them."""

    def dataloader(self) -> Any:
        loader = super().dataloader()
        if not isinstance(loader, DataLoader):
            raise DpgradError(
                f"The training data is a {type(loader).__name__}, but dpgrad draws from exactly one DataLoader. "
                "Join the datasets, with ConcatDataset or StackDataset, and pass one loader."
            )
        return _ResumableDraws(loader)


class PrivacyCallback(Callback):
    """Makes every step of `fit` a DP-SGD step on a Poisson draw. `engine` keeps the ledger and the hard budget.

    Pass `noise_multiplier`, or `target_epsilon` for the least noise that meets it after the trainer's last step. ε is
    logged as "epsilon", at `delta`. The other keywords are those of `make_private`.
    """

    def __init__(
        self,
        *,
        delta: float,
        max_grad_norm: float | list[float],
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        engine: PrivacyEngine | None = None,
        max_physical_batch_size: int | None = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        clipping: str | AdaptiveClipping = "flat",
        noise_generator: torch.Generator | None = None,
    ) -> None:
        self._settings = Settings(
            delta=delta,
            max_grad_norm=max_grad_norm,
            noise_multiplier=noise_multiplier,
            target_epsilon=target_epsilon,
            max_physical_batch_size=max_physical_batch_size,
            batch_first=batch_first,
            loss_reduction=loss_reduction,
            clipping=clipping,
            noise_generator=noise_generator,
        )
        self.engine = engine_or_default(engine)
        self._run: TrainerSession | None = None
        self._resumed: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return "dpgrad"  # The same for a subclass, so that it finds the ledger.

    def state_dict(self) -> dict[str, Any]:
        return {} if self._run is None else self._run.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = in_newest_format(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        check_settings(trainer, pl_module)
        self._run, self._resumed, loop = None, None, trainer.fit_loop
        # Before configure_optimizers, which may ask for the number of steps.
        loop._data_source = _DrawSource(loop._data_source.instance, loop._data_source.name)
        loop._combined_loader = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is not None and self._resumed is None:
            raise no_ledger_error(trainer.ckpt_path)
        optimizer, loop = trainer.optimizers[0], trainer.fit_loop
        loop.setup_data()
        draws = trainer.train_dataloader
        if isinstance(optimizer, _MockOptimizer) or not isinstance(draws, Draws):
            raise DpgradError(
                "There is nothing to train privately. Return an optimizer from configure_optimizers, and leave "
                "limit_train_batches above 0."
            )
        assert trainer.model is not None
        self._run = run = TrainerSession(self.engine, self._settings, trainer.model, optimizer, draws, self._resumed)
        # Called through DistributedDataParallel, all of training_step would be taken for the model's forward.
        trainer.strategy.model = pl_module
        trainer.optimizers = [run.optimizer]
        trainer.strategy._lightning_optimizers = [
            OptimizerView._to_lightning_optimizer(run.optimizer, trainer.strategy)
        ]
        results = loop.epoch_loop._results = DrawResults(pl_module, watched_metrics(trainer), run.ranks)
        loop.epoch_loop.automatic_optimization = DrawOptimization(trainer, run, results)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run is not None
        check_settings(trainer, pl_module)  # Hooks have had their turn to change them.
        by_epochs = self._settings.target_epsilon is not None and trainer.max_epochs != -1
        if by_epochs and self._resumed and self._resumed["epoch_length"] != len(self._run.draws):
            raise DpgradError(
                "An epoch has another number of steps than in the checkpoint, so max_epochs does not say how many "
                "target_epsilon must cover. Keep the batch size, or set max_steps in place of max_epochs."
            )
        self._run.plan(max(trainer.estimated_stepping_batches - trainer.global_step, 0))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._run is not None
        if self._run.must_stop():
            trainer.should_stop = True
        # A query takes far longer than a small model's step.
        if trainer._logger_connector.should_update_logs:
            self._log_epsilon(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run is not None
        self._run.draws.check_stepped()
        self._log_epsilon(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        for key, value in checkpoint.items():
            if any(is_private(tag_of(tensor)) for tensor in find_tensors(value) if type(tensor) is not torch.Tensor):
                raise DpgradError(
                    f"The checkpoint's {key!r} holds values computed from the records, such as a loss or a persistent "
                    "metric, without noise. Keep them out of state_dict()."
                )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            self.on_fit_end(trainer, pl_module)

    def _log_epsilon(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.barebones:
            epsilon = torch.tensor(self.engine.get_epsilon(self._settings.delta), dtype=torch.float64)
            module.log("epsilon", epsilon, prog_bar=True, reduce_fx="max", sync_dist=True)
