"""One step of Lightning's loop, over all the pieces of a draw."""

from collections import OrderedDict
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization

from dpgrad.errors import DpgradError
from dpgrad.trainers.draws import untraced_copy
from dpgrad.trainers.lightning.logs import DrawResults, joined
from dpgrad.trainers.session import TrainerSession
from dpgrad.training.optimizer import parts_of


class OptimizerView(LightningOptimizer):
    """What `self.optimizers()` returns. Lightning's own would keep a penalty or a new σ to itself."""

    def __setattr__(self, name: str, value: Any) -> None:
        optimizer = vars(self).get("_optimizer")
        if optimizer is not None and name in vars(optimizer):
            setattr(optimizer, name, value)
        else:
            super().__setattr__(name, value)


class DrawOptimization(_AutomaticOptimization):
    """Runs all but the last piece inside the optimizer's closure, out of sight of every counter and step hook."""

    def __init__(self, trainer: Trainer, run: TrainerSession, results: DrawResults) -> None:
        super().__init__(trainer)
        self.optim_progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        self._run, self._results = run, results

    def _training_step(self, kwargs: OrderedDict[str, Any]) -> ClosureResult:
        run, losses, first = self._run, [], None
        run.check_planned()
        for piece in run.draws.pieces(kwargs["batch"], self._transferred):
            result = self._piece(kwargs, piece.value, piece.size)
            assert result.closure_loss is not None
            first = first or result
            losses.append((untraced_copy(result.closure_loss), piece.size))
            if not piece.last:
                self.trainer.strategy.backward(result.closure_loss, run.optimizer)
                run.step_within_draw()
        self._results.end_draw()
        assert first is not None
        # Hooks get the first piece as the batch, so they get its outputs too.
        result.extra, result.loss = first.extra, joined(losses, run.settings.loss_reduction)
        return result

    def _piece(self, kwargs: OrderedDict[str, Any], batch: Any, size: int) -> ClosureResult:
        if not size:  # Few training steps are written for no records, and the optimizer adds its noise regardless.
            return ClosureResult(torch.zeros((), device=self.trainer.strategy.root_device, requires_grad=True))
        self._results.piece_size = size
        accumulator = parts_of(self._run.optimizer).accumulator
        penalty = dict(accumulator.penalty)
        result = super()._training_step(OrderedDict(kwargs, batch=batch))
        if result.closure_loss is None:
            raise DpgradError(
                "training_step returned None, so one record could drop the gradients of the others. Return a loss "
                "for every batch: a record whose gradient is not finite adds nothing anyway."
            )
        if any(penalty.get(p) is not grad for p, grad in accumulator.penalty.items()):
            raise DpgradError(
                "training_step calls add_penalty, but it does not run for an empty draw, which the weights would "
                "then reveal. Call add_penalty in on_before_optimizer_step."
            )
        return result

    def _transferred(self, batch: Any) -> Any:
        """Do for a later piece what Lightning's loop has done for the first."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)
