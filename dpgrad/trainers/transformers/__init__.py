"""DP-SGD in Hugging Face's `Trainer`."""

import copy
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from dpgrad.data.records import records_of
from dpgrad.engine import PrivacyEngine
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.mechanisms.clipping import AdaptiveClipping
from dpgrad.trainers.draws import Draws, untraced_copy
from dpgrad.trainers.session import (
    Settings,
    TrainerSession,
    engine_or_default,
    in_newest_format,
    missing_extra_error,
    no_ledger_error,
)

try:
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint
except ModuleNotFoundError as error:
    raise missing_extra_error("transformers", error) from error

from dpgrad.trainers.transformers.checks import check_arguments, check_trainer

__all__ = ["PrivateTrainer"]

if not hasattr(Trainer, "get_resumed_dataloader"):
    raise ImportError("PrivateTrainer needs transformers 5.26 or later. Run: pip install --upgrade transformers")

_STATE_FILE, _LEDGER_FILE = "privacy_state.pt", "privacy_ledger.json"
_TIMINGS = ("train_runtime", "train_samples_per_second", "train_steps_per_second")
_PUBLIC_LOGS = ("epoch", "step", "learning_rate", "epsilon", *_TIMINGS)


def _read_state(checkpoint: str) -> dict[str, Any]:
    path = Path(checkpoint, _STATE_FILE)
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"resume_from_checkpoint={checkpoint!r} is not a folder. Check the path.")
    if not path.exists():
        raise no_ledger_error(checkpoint)
    try:
        state = torch.load(path, weights_only=True, map_location="cpu")
        global_step, session_state = state["global_step"], dict(state["run"])
    except Exception as error:
        raise InvalidArgumentError(f"{path} is truncated or damaged. Resume from another checkpoint.") from error
    return {"global_step": global_step, "run": in_newest_format(session_state)}


class _Events(TrainerCallback):
    """Lets the trainer act at the points of its loop that have no method to override."""

    def __init__(self, trainer: "PrivateTrainer") -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer._running().must_stop():
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"


class PrivateTrainer(Trainer):
    """A `Trainer` whose every step is a DP-SGD step on a Poisson draw. `engine` keeps the ledger and the hard budget.

    Pass `noise_multiplier`, or `target_epsilon` for the least noise that meets it after the trainer's last step. ε is
    logged at `delta`. The other privacy keywords are those of `make_private`, and the rest are `Trainer`'s own.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        delta: float,
        max_grad_norm: float | list[float],
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        engine: PrivacyEngine | None = None,
        max_physical_batch_size: int | None = None,
        loss_reduction: str = "mean",
        clipping: str | AdaptiveClipping = "flat",
        noise_generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        if args is not None:
            check_arguments(args, max_grad_norm)  # Trainer's constructor already acts on some, such as push_to_hub.
            if args.gradient_accumulation_steps > 1:
                # Same batch and same memory, but as one draw, whose number of pieces the trainer must not count.
                args = copy.copy(args)
                if max_physical_batch_size is None:
                    max_physical_batch_size = args.per_device_train_batch_size
                args.per_device_train_batch_size *= args.gradient_accumulation_steps
                args.gradient_accumulation_steps = 1
        self._privacy = Settings(
            delta=delta,
            max_grad_norm=max_grad_norm,
            noise_multiplier=noise_multiplier,
            target_epsilon=target_epsilon,
            max_physical_batch_size=max_physical_batch_size,
            batch_first=True,
            loss_reduction=loss_reduction,
            clipping=clipping,
            noise_generator=noise_generator,
        )
        self.engine = engine_or_default(engine)
        self._draws: Draws | None = None
        self._private_run: TrainerSession | None = None
        self._resumed: dict[str, Any] | None = None
        self._in_private_training = False
        super().__init__(model, args, *others, **options)
        self._last_loss = torch.zeros((), device=self.args.device)
        self._check()

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """Train privately. The model is an ordinary one again afterwards, and another call adds to the same ledger."""
        if trial is not None:
            raise DpgradError(
                "hyperparameter_search spends budget in every trial, and may run them with separate ledgers. "
                "Tune on public data, or call train() for each setting with one shared engine."
            )
        self._check()
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir) or True  # Trainer reports that there is none.
        self._resumed = None if checkpoint is None or isinstance(checkpoint, bool) else _read_state(checkpoint)
        events = _Events(self)
        self.callback_handler.callbacks.insert(0, events)
        self._in_private_training = True
        try:
            return super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.remove_callback(events)
            if self._private_run is not None:
                self._private_run.finish()
                self._optimizer_holder().optimizer = self._private_run.optimizer.original_optimizer
            self._draws = self._private_run = None
            self._in_private_training = False

    def get_train_dataloader(self) -> Any:
        """Return the draws when the training loop asks, and an ordinary loader to anyone else."""
        if not self._in_private_training or self._draws is not None:
            return super().get_train_dataloader()
        if self.train_dataset is not None:
            records_of(DataLoader(self.train_dataset))  # type: ignore[arg-type]
        prepared = super().get_train_dataloader()
        names = ("collate_fn", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "worker_init_fn")
        self._draws = Draws(
            DataLoader(
                prepared.dataset,
                batch_size=self.args.per_device_train_batch_size * self.args.world_size,
                sampler=self._get_train_sampler(prepared.dataset),
                drop_last=self.args.dataloader_drop_last,
                multiprocessing_context=prepared.multiprocessing_context,
                **{name: getattr(prepared, name) for name in names},
            )
        )
        return self._draws

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip nothing: the draws go on from where the checkpoint left them."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Fetch a draw without counting its tokens, so that no loss can be divided by them."""
        self._running().check_planned()
        return list(islice(epoch_iterator, num_batches)), None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Run each piece of the draw that starts with `inputs`, and return the mean loss of its records."""
        run, losses, records = self._running(), [], 0
        for piece in run.draws.pieces(inputs):
            loss = super().training_step(model, piece.value, None)
            if piece.size:
                losses.append(untraced_copy(loss).float() * (piece.size if self._is_mean() else 1))
                records += piece.size
            if not piece.last:
                run.step_within_draw()
        if records:
            self._last_loss = torch.stack(losses).sum() / (records if self._is_mean() else 1)
        return self._last_loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Count nothing: the total is saved, and would reveal how many tokens were drawn."""
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add ε. Loggers get the training loss, but the history, which is saved and put in model cards, does not."""
        if not self._in_private_training:
            super().log(logs, start_time)
            return
        prefix = "eval_" if any(name.startswith("eval_") for name in logs) else ""
        logs[f"{prefix}epsilon"] = self.engine.get_epsilon(self._privacy.delta)
        position = len(self.state.log_history)
        super().log(logs, start_time)
        for entry in self.state.log_history[position:]:
            for name in [name for name in entry if name not in _PUBLIC_LOGS and not name.startswith("eval_")]:
                del entry[name]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model together with the ledger, which `dpgrad report` reads."""
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir or "")
            folder.mkdir(parents=True, exist_ok=True)
            self.engine.ledger.save(folder / _LEDGER_FILE)
        super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # First, so that no crash can leave weights beside an older ledger.
        state = {"global_step": self.state.global_step, "run": self._running().state_dict()}
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(state, folder / _STATE_FILE)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        # How far dropout has moved torch's generator from its public seed shows how many tokens were drawn.
        if self._privacy.noise_generator is not None:
            super()._save_rng_state(output_dir)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Do nothing: before the private step, `p.grad` is only a placeholder."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Likewise."""

    def _is_mean(self) -> bool:
        return self._privacy.loss_reduction == "mean"

    def _check(self) -> None:
        check_arguments(self.args, self._privacy.max_grad_norm)
        check_trainer(self)
        for cls in type(self).__mro__:
            if cls not in (PrivateTrainer, Trainer) and "get_train_dataloader" in vars(cls):
                raise DpgradError(
                    f"{cls.__name__} overrides get_train_dataloader, but dpgrad must form the batches. "
                    "Remove the override, and use train_dataset and data_collator."
                )

    def _optimizer_holder(self) -> Any:
        holder = self.optimizer
        assert isinstance(holder, AcceleratedOptimizer)
        while isinstance(holder.optimizer, AcceleratedOptimizer):
            holder = holder.optimizer
        return holder

    def _begin(self) -> None:
        """Go private, now that the trainer has built and restored its model, optimizer and schedule."""
        assert self._draws is not None and self.model_wrapped is not None
        holder, step = self._optimizer_holder(), self.state.global_step
        if self._resumed is not None and self._resumed["global_step"] != step:
            raise DpgradError(
                f"The checkpoint is at step {step}, but its {_STATE_FILE} was written at step "
                f"{self._resumed['global_step']}. Resume from a checkpoint whose files were saved together."
            )
        resumed = None if self._resumed is None else self._resumed["run"]
        run = TrainerSession(self.engine, self._privacy, self.model_wrapped, holder.optimizer, self._draws, resumed)
        self._private_run, holder.optimizer = run, run.optimizer
        self.callback_handler.optimizer = run.optimizer  # Accelerate's wrapper would keep a new σ to itself.
        run.plan(max(self.state.max_steps - step, 0))

    def _running(self) -> TrainerSession:
        if self._private_run is None:
            raise DpgradError("Private steps and their checkpoints exist only within train(). Call that instead.")
        return self._private_run
