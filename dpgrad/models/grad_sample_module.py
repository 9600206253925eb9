"""A wrapper that shows each record's gradient in `p.grad_sample`."""

from typing import Any, Self

from torch import nn

from dpgrad._base.torch_private import MODULE_REGISTRIES, converter_of
from dpgrad.capture.other_optimizers import stop_watching_if_none_is_private
from dpgrad.capture.parameters import Conventions
from dpgrad.capture.validation import ModuleValidator
from dpgrad.capture.wrapping import unwrap, wrap


class GradSampleModule(nn.Module):
    """Wraps `module` so that a backward pass fills `p.grad_sample`, [B, *p.shape], with each record's own gradient.

    These have no noise. Backward passes over one batch add up until `zero_grad`; `p.grad` stays zero. The wrapper has
    the module's attributes and `state_dict` keys. Private training does not need it.

    Args:
        module: The model. It is changed in place until `to_standard_module`, and its gradients are dropped.
        batch_first: Whether the records are on the first axis of the inputs, or on the second.
        loss_reduction: Whether the loss is the "mean" or the "sum" of the records' terms. Under "mean", the gradients
            are multiplied by the size of the batch, so that each is that of the record's own term.

    Raises:
        DpgradError: `ModuleValidator` finds a problem in `module`, or an argument is invalid.
    """

    _module: nn.Module

    def __init__(self, module: nn.Module, batch_first: bool = True, loss_reduction: str = "mean") -> None:
        super().__init__()
        if isinstance(module, GradSampleModule):
            module = module_inside(module)
        ModuleValidator.validate(module, strict=True)
        wrap(module, Conventions(batch_first, loss_reduction, exposed=True))
        # The wrapper shares the module's dicts of parameters, buffers and children, so that their names stay the same.
        # It writes to `vars`, because an assignment would register the module as a child.
        for name in (*MODULE_REGISTRIES, "training"):
            vars(self)[name] = vars(module)[name]
        vars(self)["_module"] = module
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
        # torch calls this for `.to()`, `.double()` and the like.
        converter_of(self._module)(*args, **kwargs)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop `p.grad_sample` as well as `p.grad`.

        Args:
            set_to_none: Whether `p.grad` becomes None, or zeros. `p.grad_sample` becomes None either way.
        """
        super().zero_grad(set_to_none)
        for parameter in self.parameters():
            vars(parameter)["grad_sample"] = None

    def to_standard_module(self) -> nn.Module:
        """Stop taking per-record gradients, and return the module as it was."""
        unwrap(self._module)
        stop_watching_if_none_is_private()
        return self._module


def module_inside(wrapper: GradSampleModule) -> nn.Module:
    """Return the module that `wrapper` wraps. As a method, this would hide that module's attribute of the same name."""
    return wrapper._module
