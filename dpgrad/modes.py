"""Torch's switches for this thread. Ctrl-C can come between a `with` block and its exit, and leave them changed."""

from typing import Any, NamedTuple

import torch

_torch: Any = torch._C  # Its stubs leave out the state of `__torch_function__`.


class Modes(NamedTuple):
    """Whether gradients, autocast on `device`, and `__torch_function__` are on."""

    device: str
    grad: bool
    autocast: bool
    torch_function: Any

    @classmethod
    def now(cls, device: str = "cpu") -> "Modes":
        grad, autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
        return cls(device, grad, autocast, _torch._get_torch_function_state())

    def apply(self) -> None:
        _torch._set_torch_function_state(self.torch_function)
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_enabled(self.device, self.autocast)
