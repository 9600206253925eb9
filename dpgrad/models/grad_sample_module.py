"""Per-record gradients for their own sake."""

from typing import Any, Self

from torch import nn

from dpgrad._base.torch_private import MODULE_REGISTRIES, converter_of
from dpgrad.capture.other_optimizers import stop_watching_if_none_is_private
from dpgrad.capture.parameters import Conventions
from dpgrad.capture.validation import ModuleValidator
from dpgrad.capture.wrapping import unwrap, wrap


class GradSampleModule(nn.Module):
    """Wraps `module` so that a backward pass fills `p.grad_sample`, [B, *p.shape], with each record's own gradient.

    These have no noise. Backward passes over one batch add up until `zero_grad`; `p.grad` stays zero.
    """

    _module: nn.Module

    def __init__(self, module: nn.Module, batch_first: bool = True, loss_reduction: str = "mean") -> None:
        super().__init__()
        module = module._module if isinstance(module, GradSampleModule) else module
        ModuleValidator.validate(module, strict=True)
        wrap(module, Conventions(batch_first, loss_reduction, exposed=True))
        # Shared, not registered as a child, so that parameter names stay the same.
        shared = (*MODULE_REGISTRIES, "training")
        vars(self).update({name: vars(module)[name] for name in shared}, _module=module)
        self.zero_grad()

    def __getattr__(self, name: str) -> Any:
        if "_module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self._module.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        converter_of(self._module)(*args, **kwargs)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop `p.grad_sample` as well as `p.grad`."""
        super().zero_grad(set_to_none)
        for parameter in self.parameters():
            vars(parameter)["grad_sample"] = None

    def to_standard_module(self) -> nn.Module:
        """Stop taking per-record gradients, and return the module as it was."""
        unwrap(self._module)
        stop_watching_if_none_is_private()
        return self._module
