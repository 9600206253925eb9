"""Models under `fully_shard`, which computes with gathered stand-ins of the optimizer's parameters."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dpgrad._base.torch_private import disable_torch_function, forward_pre_hooks_of, parameters_of
from dpgrad.capture.parameters import find_tracked
from dpgrad.distributed.ranks import Ranks, world_size
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import DpgradError


def _units(module: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [layer for layer in module.modules() if fsdp and isinstance(layer, fsdp.FSDPModule)]


class _LinkStandIns:
    """A hook that runs just after a unit has gathered its parameters."""

    def __init__(self, unit: nn.Module) -> None:
        self._places = [
            (parameters_of(layer), name, p)
            for layer in unit.modules()
            for name, p in parameters_of(layer).items()
            if p is not None and is_sharded(p)
        ]

    def __call__(self, unit: nn.Module, args: Any) -> None:
        with disable_torch_function():
            for parameters, name, sharded in self._places:
                gathered, tracked = parameters.get(name), find_tracked(sharded)
                if gathered is not None and tracked is not None and not is_sharded(gathered):
                    tracked.stand_in(gathered)


def put_away(module: nn.Module) -> None:
    """Have `module.parameters()` be the shards, and not what a pass has left gathered."""
    for unit in _units(module):
        unit.reshard()


def _is_data_parallel(parameter: Any) -> bool:
    *replicated, last = parameter.placements
    return (
        parameter.device_mesh.size() == world_size()
        and len(replicated) <= 1
        and type(last).__name__ == "Shard"
        and all(placement.is_replicate() for placement in replicated)
    )


def ranks_of(module: nn.Module) -> Ranks | None:
    """Return the ranks that share the model, if it is sharded."""
    put_away(module)
    managed = {p for unit in _units(module) for p in unit.parameters()}
    sharded: dict[str, Any] = {name: p for name, p in module.named_parameters() if is_sharded(p)}
    for name, p in sharded.items():
        if p not in managed or not _is_data_parallel(p):
            raise DpgradError(
                f"{name} is split by something other than fully_shard over all ranks, as in tensor or pipeline "
                "parallelism, so no rank would see a record's whole gradient. Use fully_shard alone."
            )
    if not sharded:
        return None
    return Ranks.of(dist.group.WORLD, torch.device(next(iter(sharded.values())).device_mesh.device_type), lockstep=True)


def take_over(module: nn.Module, ranks: Ranks) -> None:
    """Have the gradients of gathered parameters captured. The units then find none to reduce."""
    hand_back(module)
    for unit in _units(module):
        unit.register_forward_pre_hook(_LinkStandIns(unit))
    left_whole: list[Tensor] = [p.detach() for p in module.parameters() if not is_sharded(p)]
    for parameter in left_whole:
        ranks.copy_first(parameter)


def hand_back(module: nn.Module) -> None:
    """Undo `take_over`."""
    put_away(module)
    for unit in _units(module):
        for key, hook in list(forward_pre_hooks_of(unit).items()):
            if isinstance(hook, _LinkStandIns):
                del forward_pre_hooks_of(unit)[key]
