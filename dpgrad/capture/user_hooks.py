"""The user's own gradient hooks on private parameters. There is no gradient to give them until it has noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.torch_private import backward_hooks_of


@unserializable_hook
@dataclass
class _Deferred:
    """Takes the place of `hook` on a parameter, and does nothing when autograd calls it."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, grad: Tensor | None) -> None:
        pass


def _hooks(parameter: Any) -> dict[int, Any]:
    return backward_hooks_of(parameter) or {}


def defer_hooks(parameter: Tensor) -> None:
    """Keep autograd from calling any hook of the parameter but dpgrad's own."""
    hooks = _hooks(parameter)
    for key, hook in hooks.items():
        if isinstance(hook, _Deferred):
            continue
        is_dpgrads = getattr(hook, "__module__", "").startswith("dpgrad.")
        if not is_dpgrads:
            hooks[key] = _Deferred(hook)


def run_deferred(parameter: Tensor, grad: Tensor) -> Tensor:
    """Return `grad` as the deferred hooks change it."""
    hooks = backward_hooks_of(parameter) or {}
    for entry in [*hooks.values()]:  # A copy, since a hook may remove itself.
        if type(entry) is _Deferred:
            changed = entry.hook(grad)
            if changed is not None:
                grad = changed
    return grad


def restore_hooks(parameter: Tensor) -> None:
    """Undo `defer_hooks`."""
    hooks = _hooks(parameter)
    for key, entry in hooks.items():
        if isinstance(entry, _Deferred):
            hooks[key] = entry.hook
