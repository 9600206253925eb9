"""Saving a private run with its weights, and going on with it."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.archives import check_archive
from dpgrad._base.containers import children, find_tensors, map_tensors, replaced
from dpgrad.accountants.files import write_atomically
from dpgrad.distributed.ranks import ALONE
from dpgrad.distributed.shards import from_shard, is_sharded, shard_of
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.models import fsdp
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import is_private
from dpgrad.training.run_state import RunState

File = str | os.PathLike[str] | IO[bytes]


def _split_like(saved: Any, like: Any) -> Any:
    """Return this rank's shard of a whole saved tensor, if `like` is sharded."""
    whole = is_sharded(like) and isinstance(saved, Tensor) and not is_sharded(saved) and saved.shape == like.shape
    return from_shard(shard_of(saved, like), like) if whole else saved


@dataclass
class CheckpointContents(RunState):
    """Everything that a checkpoint covers. The file holds whole tensors, however the model is split."""

    module: nn.Module

    def __post_init__(self) -> None:
        super().__post_init__()
        #: The ranks that hold a part of the model each.
        self.holders = fsdp.ranks_of(self.module) or ALONE

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "module_state_dict": self.module.state_dict(),
            "optimizer_state_dict": None if self.optimizer is None else self.optimizer.state_dict(),
        }

    def _restore(self, state: Mapping[str, Any], with_history: bool) -> None:
        weights, own = state["module_state_dict"], self.module.state_dict()
        self.module.load_state_dict(
            replaced(weights, {name: _split_like(value, own.get(name)) for name, value in weights.items()})
        )
        if self.optimizer is not None:
            saved = state["optimizer_state_dict"]
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            split = {
                index: {name: _split_like(value, parameters[index]) for name, value in entry.items()}
                for index, entry in saved["state"].items()
                if isinstance(index, int) and is_sharded(parameters[index])
            }
            self.optimizer.load_state_dict({**saved, "state": {**saved["state"], **split}})
        super()._restore(state, with_history)


def _without_numpy(value: Any) -> Any:
    """Return `value` with Python numbers for NumPy's, as schedules compute them, which would not load safely."""
    if isinstance(value, np.generic):
        return value.item()
    items = (children(value) or {}) if isinstance(value, (Mapping, list, tuple)) else {}
    plain = {key: _without_numpy(item) for key, item in items.items()}
    return replaced(value, {key: item for key, item in plain.items() if item is not items[key]})


def _check_contents(state: dict[str, Any]) -> None:
    for key, value in state.items():
        if any(is_private(tag_of(tensor)) for tensor in find_tensors(value) if not is_sharded(tensor)):
            raise DpgradError(
                f"{key!r} holds values computed from the records, such as a loss, without noise. Leave it out."
            )
        trial = io.BytesIO()
        try:
            torch.save(map_tensors(lambda tensor: torch.empty(0), value), trial)
            torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
        except Exception as error:
            raise InvalidArgumentError(
                f"{key!r} holds an object that could not be loaded safely. "
                "Use only tensors, numbers, strings, lists and dicts."
            ) from error


def _write(path: File, state: dict[str, Any]) -> None:
    if not isinstance(path, (str, os.PathLike)):
        torch.save(state, path)
        return
    try:
        write_atomically(path, lambda file: torch.save(state, file))
    except (OSError, RuntimeError) as error:
        raise DpgradError(
            f"Cannot write the checkpoint to {path}: {error}. Choose a writable folder with room."
        ) from error


def _contents(training: CheckpointContents, extra: Mapping[str, Any]) -> dict[str, Any]:
    state = training.state()
    if taken := sorted(extra.keys() & state.keys()):
        raise InvalidArgumentError(f"checkpoint_dict uses the reserved keys {taken}. Rename them.")
    state = _without_numpy(state | dict(extra))
    _check_contents(state)
    return state


def save(path: File, training: CheckpointContents, extra: Mapping[str, Any]) -> None:
    """Write a checkpoint. A path holds either its old contents or all of the new ones, even after a crash."""
    holders = training.holders

    def gathered(tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        whole = tensor.to(holders.device).full_tensor()
        return whole.cpu() if holders.rank == 0 else tensor

    state = map_tensors(gathered, holders.together(lambda: _contents(training, extra)))
    holders.together(lambda: _write(path, state) if holders.rank == 0 else None)


def _read(path: File, mapped: bool) -> dict[str, Any]:
    try:
        if not isinstance(path, (str, os.PathLike)):
            check_archive(path, path)
            return torch.load(path, weights_only=True, map_location="cpu")
        if os.path.exists(path) and not os.path.isfile(path):
            raise InvalidArgumentError(f"Cannot read {path}: it is a folder, a pipe or a device. Check the path.")
        with open(path, "rb") as file:
            check_archive(file, path)
        return torch.load(path, weights_only=True, map_location="cpu", mmap=mapped)
    except InvalidArgumentError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InvalidArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise InvalidArgumentError(
            f"{path} is truncated, damaged or not a dpgrad checkpoint. Load another one."
        ) from error


def load(path: File, training: CheckpointContents) -> dict[str, Any]:
    """Restore a checkpoint and return its contents. If this raises, nothing has changed."""
    # Mapped, a file stays on disk but for the shards that this rank takes.
    state = _read(path, mapped=training.holders.size > 1)
    return training.load(state, path)
