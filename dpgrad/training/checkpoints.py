"""Writing and reading checkpoint files, which hold a private run together with its weights."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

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
    """Return this rank's shard of `saved` if it is the whole of the sharded tensor `like`, and otherwise `saved`."""
    if not is_sharded(like):
        return saved
    is_whole_tensor = isinstance(saved, Tensor) and not is_sharded(saved) and saved.shape == like.shape
    if not is_whole_tensor:
        return saved
    return from_shard(shard_of(saved, like), like)


def _load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load whole `weights` into a module that may be sharded."""
    current = module.state_dict()
    split = {name: _split_like(value, current.get(name)) for name, value in weights.items()}
    # `replaced` keeps the layers' version numbers, which a state_dict has as an attribute.
    module.load_state_dict(replaced(weights, split))


def _load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Load a state with whole tensors, such as Adam's moments, into an optimizer whose parameters may be sharded."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = dict(saved["state"])
    for index, entry in saved["state"].items():
        if isinstance(index, int) and is_sharded(parameters[index]):
            state[index] = {name: _split_like(value, parameters[index]) for name, value in entry.items()}
    optimizer.load_state_dict({**saved, "state": state})


@dataclass
class CheckpointContents(RunState):
    """Everything that a checkpoint covers. The file holds whole tensors, however the model is sharded."""

    module: nn.Module

    def __post_init__(self) -> None:
        super().__post_init__()
        #: The ranks that each hold a shard of the model. If it is not sharded, that is this process alone.
        self.holders = fsdp.ranks_of(self.module) or ALONE

    def state(self) -> dict[str, Any]:
        """Return the run's state, with the module's and the optimizer's. Sharded tensors are not gathered yet."""
        return super().state() | {
            "module_state_dict": self.module.state_dict(),
            "optimizer_state_dict": None if self.optimizer is None else self.optimizer.state_dict(),
        }

    def _restore(self, state: Mapping[str, Any], with_history: bool) -> None:
        _load_weights(self.module, state["module_state_dict"])
        if self.optimizer is not None:
            _load_optimizer_state(self.optimizer, state["optimizer_state_dict"])
        super()._restore(state, with_history)


def _without_numpy(value: Any) -> Any:
    """Return `value` with Python numbers in place of NumPy's.

    Schedules often compute NumPy numbers, and `torch.load(weights_only=True)` refuses them.
    """
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, (Mapping, list, tuple)):
        return value
    items = children(value) or {}
    changes = {}
    for key, item in items.items():
        converted = _without_numpy(item)
        if converted is not item:
            changes[key] = converted
    return replaced(value, changes)


def _check_has_no_private_values(key: str, value: Any) -> None:
    """Raise if the checkpoint's entry `key` has a tensor that was computed from the records."""
    for tensor in find_tensors(value):
        if not is_sharded(tensor) and is_private(tag_of(tensor)):
            raise DpgradError(
                f"{key!r} holds values computed from the records, such as a loss, without noise. Leave it out."
            )


def _check_loads_safely(key: str, value: Any) -> None:
    """Raise unless `torch.load(weights_only=True)` could read the checkpoint's entry `key`."""
    trial = io.BytesIO()
    try:
        # Only the objects around the tensors are in question, so the trial need not copy the weights.
        with_empty_tensors = map_tensors(lambda tensor: torch.empty(0), value)
        torch.save(with_empty_tensors, trial)
        torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
    except Exception as error:
        raise InvalidArgumentError(
            f"{key!r} holds an object that could not be loaded safely. "
            "Use only tensors, numbers, strings, lists and dicts."
        ) from error


def _write(path: File, state: dict[str, Any]) -> None:
    """Write `state` to an open file, or atomically to a path."""
    if not isinstance(path, (str, os.PathLike)):
        torch.save(state, path)
        return
    try:
        write_atomically(path, lambda file: torch.save(state, file))
    except (OSError, RuntimeError) as error:
        raise DpgradError(
            f"Cannot write the checkpoint to {path}: {error}. Choose a writable folder with room."
        ) from error


def _checked_state(contents: CheckpointContents, extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a checkpoint is to hold, or raise if any of it must not or cannot be saved."""
    state = contents.state()
    reserved = sorted(extra.keys() & state.keys())
    if reserved:
        raise InvalidArgumentError(f"checkpoint_dict uses the reserved keys {reserved}. Rename them.")
    state = _without_numpy(state | dict(extra))
    for key, value in state.items():
        _check_has_no_private_values(key, value)
        _check_loads_safely(key, value)
    return state


def save(path: File, contents: CheckpointContents, extra: Mapping[str, Any]) -> None:
    """Write a checkpoint, with the user's own entries `extra`. If the model is sharded, all its ranks must call this.

    Even after a crash, a path holds either its old contents or all of the new ones.
    """
    holders = contents.holders
    is_writer = holders.rank == 0

    def gathered(tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        whole = tensor.to(holders.device).full_tensor()  # Every rank takes part, but only the writer keeps the result.
        return whole.cpu() if is_writer else tensor

    def write_on_one_rank() -> None:
        if is_writer:
            _write(path, whole_state)

    own_state = holders.together(lambda: _checked_state(contents, extra))
    whole_state = map_tensors(gathered, own_state)
    holders.together(write_on_one_rank)


def _read(path: File, mapped: bool) -> dict[str, Any]:
    """Return a checkpoint's contents, or raise if it is missing or damaged. With `mapped`, a path is memory-mapped."""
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


def load(path: File, contents: CheckpointContents) -> dict[str, Any]:
    """Restore a checkpoint into `contents`, and return what the file holds. If this raises, nothing has changed."""
    # With memory mapping, each rank of a sharded model loads only its own shards.
    state = _read(path, mapped=contents.holders.size > 1)
    return contents.load(state, path)
