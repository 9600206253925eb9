"""The modules that users put around a model."""

from dataclasses import dataclass

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpgrad._base.torch_private import compiled_module_in
from dpgrad.capture.compiled.options import CompileOptions
from dpgrad.capture.other_optimizers import stop_watching_if_none_is_private
from dpgrad.capture.parameters import Conventions
from dpgrad.capture.wrapping import unwrap, wrap
from dpgrad.distributed.ranks import ALONE, SEVERAL_RANKS, Ranks, world_size
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.models import ddp, fsdp
from dpgrad.models.grad_sample_module import GradSampleModule, module_inside


@dataclass
class Wrapped:
    """A model, and what is around it: `GradSampleModule`, `DistributedDataParallel` and `torch.compile`.

    `Wrapped(module)` takes off these wrappers, in whatever order they were put on.
    """

    #: The model inside all the wrappers.
    model: nn.Module
    #: Whether one of them is a `GradSampleModule`, which shows the gradients in `p.grad_sample`.
    exposed: bool = False
    #: The `DistributedDataParallel` among them, if any.
    replicas: DistributedDataParallel | None = None

    def __post_init__(self) -> None:
        while True:
            if isinstance(self.model, GradSampleModule):
                self.exposed = True
                self.model = module_inside(self.model)
            elif isinstance(self.model, DistributedDataParallel):
                self.replicas = self.model
                self.model = self.model.module
            elif (compiled := compiled_module_in(self.model)) is not None:
                self.model = compiled
            else:
                return

    def ranks(self) -> Ranks:
        """Return the processes that train the model together. Raise if it is wrapped in an unsupported way."""
        if not isinstance(self.model, nn.Module):
            raise InvalidArgumentError(f"The module must be a torch.nn.Module, not {type(self.model).__name__}.")
        sharded_ranks = fsdp.ranks_of(self.model)
        has_inner_ddp = any(isinstance(layer, DistributedDataParallel) for layer in self.model.modules())
        has_ddp_and_fsdp = sharded_ranks is not None and self.replicas is not None
        if has_inner_ddp or has_ddp_and_fsdp:
            raise DpgradError("DistributedDataParallel must be around the whole model, and not beside fully_shard.")
        if self.replicas is not None:
            return ddp.ranks_of(self.replicas)
        if sharded_ranks is not None:
            return sharded_ranks
        if world_size() > 1:
            raise DpgradError(SEVERAL_RANKS)
        return ALONE

    def capture(self, conventions: Conventions, ranks: Ranks, compile_options: CompileOptions | None = None) -> None:
        """Take per-record gradients from now on, and leave their exchange to the optimizer."""
        wrap(self.model, conventions, compile_options)
        if self.replicas is not None:
            ddp.take_over(self.replicas)
        elif ranks.lockstep:
            fsdp.take_over(self.model, ranks)

    def detach(self) -> None:
        """Undo `capture`."""
        if self.replicas is not None:
            ddp.hand_back(self.replicas)
        fsdp.hand_back(self.model)
        unwrap(self.model)
        stop_watching_if_none_is_private()
