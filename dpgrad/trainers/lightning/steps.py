"""One step of Lightning's loop, over all the pieces of a draw."""

from collections import OrderedDict
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization

from dpgrad.errors import DpgradError
from dpgrad.trainers.draws import PhysicalBatch, untraced_copy
from dpgrad.trainers.lightning.logs import DrawResults, PieceValue, joined
from dpgrad.trainers.session import TrainerSession


class OptimizerView(LightningOptimizer):
    """What `self.optimizers()` returns. Setting one of the private optimizer's attributes here sets it there.

    Lightning's own wrapper would store the value on itself, so that a new σ would never reach the step.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        optimizer = vars(self).get("_optimizer")
        if optimizer is not None and name in vars(optimizer):
            setattr(optimizer, name, value)
        else:
            super().__setattr__(name, value)


class DrawOptimization(_AutomaticOptimization):
    """Runs the pieces of a draw inside one call of the optimizer's closure, so that Lightning counts a single step.

    All pieces but the last get their backward pass and `optimizer.step()` here, where no counter or step hook sees
    them. Lightning does both for the last piece, as it would for an ordinary batch.
    """

    def __init__(self, trainer: Trainer, session: TrainerSession, results: DrawResults) -> None:
        super().__init__(trainer)
        # Keep the step counters of the object that this one replaces.
        self.optim_progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        self._session = session
        self._results = results

    def _training_step(self, kwargs: OrderedDict[str, Any]) -> ClosureResult:
        """Run the draw that begins with `kwargs["batch"]`. Return the last piece's result, for Lightning's backward."""
        session = self._session
        session.check_planned()
        losses = []
        first_result = None
        for piece in session.draws.pieces(kwargs["batch"], prepare=self._transferred):
            result = self._run_piece(kwargs, piece)
            assert result.closure_loss is not None
            if first_result is None:
                first_result = result
            loss = untraced_copy(result.closure_loss)
            if session.settings.loss_reduction == "sum":
                loss = piece.without_padding(loss)
            losses.append(PieceValue(loss, piece.size))
            if not piece.last:
                self.trainer.strategy.backward(result.closure_loss, session.optimizer)
                session.step_within_draw()
        self._results.end_draw()
        assert first_result is not None
        # The batch hooks get the first piece as the batch, so they get its outputs too, with the whole draw's loss.
        result.extra = first_result.extra
        result.loss = joined(losses, session.settings.loss_reduction)
        return result

    def _run_piece(self, kwargs: OrderedDict[str, Any], piece: PhysicalBatch) -> ClosureResult:
        """Return the result of the module's `training_step` on one piece, or a loss of 0 if the piece is empty."""
        # Few training steps are written for no records, and the optimizer adds its noise regardless.
        if piece.size == 0:
            return ClosureResult(torch.zeros((), device=self.trainer.strategy.root_device, requires_grad=True))
        self._results.piece = piece
        penalty_before = self._session.pending_penalty()
        result = super()._training_step(OrderedDict(kwargs, batch=piece.value))
        if result.closure_loss is None:
            raise DpgradError(
                "training_step returned None, so one record could drop the gradients of the others. Return a loss "
                "for every batch: a record whose gradient is not finite adds nothing anyway."
            )
        penalty_after = self._session.pending_penalty()
        if any(grad is not penalty_before.get(p) for p, grad in penalty_after.items()):
            raise DpgradError(
                "training_step calls add_penalty, but it does not run for an empty draw, which the weights would "
                "then reveal. Call add_penalty in on_before_optimizer_step."
            )
        return result

    def _transferred(self, batch: Any) -> Any:
        """Return a later piece after the conversion and the transfer hooks that Lightning's loop gives the first."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)
