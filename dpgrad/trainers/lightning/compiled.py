"""Training a `LightningModule` that the user has passed through `torch.compile`."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.compile import from_compiled, to_uncompiled


def take_compiler(module: LightningModule) -> Any:
    """Undo Lightning's compilation of `module`, and return the function that compiles a module alike, or None.

    Lightning compiles all of `training_step`, but dpgrad must see the records on their way to the model and the loss.
    """
    context = module._compiler_ctx
    if context is None:
        return None
    to_uncompiled(module)
    return context["dynamo_ctx"]


def give_back_compiler(module: LightningModule, compiler: Any) -> None:
    """Compile `module` again, as it was before `take_compiler` returned `compiler`."""
    from_compiled(compiler(module))
