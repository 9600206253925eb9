"""Models in `DistributedDataParallel`, whose own reduction of gradients must not run."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpgrad._base.containers import map_tensors
from dpgrad._base.torch_private import delayed_parameters_of
from dpgrad.distributed.ranks import Ranks
from dpgrad.errors import DpgradError


class DifferentiallyPrivateDistributedDataParallel(DistributedDataParallel):
    """`DistributedDataParallel` under Opacus's name. It adds nothing: `make_private` takes torch's class too.

    Args:
        model: The model that each rank holds a copy of.
        **options: The keyword arguments of `DistributedDataParallel`, such as `device_ids`.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)


class _LocalForward:
    """Replaces the wrapper's `forward`. It sends nothing, so ranks may make different numbers of passes."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy of the wrapper gets the ordinary `forward` of its class.
        return getattr, (self.wrapper, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper.device_ids:
            device = torch.device(self.wrapper.device_type, self.wrapper.device_ids[0])
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return self.wrapper.module(*args, **kwargs)


def ranks_of(wrapper: DistributedDataParallel) -> Ranks:
    """Return the ranks that hold the wrapper's replicas. Raise if it has an option that defeats clipping."""
    if wrapper.mixed_precision is not None or delayed_parameters_of(wrapper):
        raise DpgradError(
            "DistributedDataParallel's mixed_precision and delay_all_reduce_named_params handle gradients before they "
            "are clipped. Leave them out; autocast works."
        )
    return Ranks.of(wrapper.process_group, wrapper.device)


def take_over(wrapper: DistributedDataParallel) -> None:
    """Keep the wrapper from reducing gradients and from sending buffers."""
    vars(wrapper)["forward"] = _LocalForward(wrapper)


def hand_back(wrapper: DistributedDataParallel) -> None:
    """Undo `take_over`."""
    if isinstance(vars(wrapper).get("forward"), _LocalForward):
        del wrapper.forward
