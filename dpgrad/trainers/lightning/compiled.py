"""Training a `LightningModule` that the user has passed through `torch.compile`.

Lightning then compiles all of `training_step`, but dpgrad must see the records on their way to the model and the loss.
So that is undone for the length of `fit`, and dpgrad compiles the model with the same options.
"""

from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.compile import from_compiled, to_uncompiled

from dpgrad._base.torch_private import callback_of
from dpgrad.capture.compiled.options import CompileOptions, options_in_force


class UserCompilation(NamedTuple):
    """How the user had compiled a module."""

    #: Compiles a module in the same way.
    compiler: Any
    #: None if dpgrad cannot find them out.
    options: CompileOptions | None

    @classmethod
    def take_from(cls, module: LightningModule) -> "UserCompilation | None":
        """Undo Lightning's compilation of `module` and return it. Return None if the module is not compiled."""
        context = module._compiler_ctx
        if context is None:
            return None
        options = options_in_force(callback_of(module.training_step))
        to_uncompiled(module)
        return cls(context["dynamo_ctx"], options)

    def give_back(self, module: LightningModule) -> None:
        """Compile `module` again, as it was before `take_from`."""
        from_compiled(self.compiler(module))
