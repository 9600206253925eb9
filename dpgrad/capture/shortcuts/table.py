"""Which torch functions have a shortcut, and when one may be taken."""

from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import (
    count_dispatch_modes,
    count_function_modes,
    disable_subclass_torch_function,
    dual_level,
    in_function_transform,
    only_default_device_modes,
    saved_tensor_hooks,
)
from dpgrad.capture.shortcuts.axes import AXIS_SHORTCUTS
from dpgrad.capture.shortcuts.constants import CONSTANT_SHORTCUTS
from dpgrad.capture.shortcuts.elementwise import ELEMENTWISE_SHORTCUTS
from dpgrad.capture.shortcuts.layers import LAYER_SHORTCUTS
from dpgrad.capture.shortcuts.losses import LOSS_SHORTCUTS
from dpgrad.capture.shortcuts.operands import Shortcut
from dpgrad.capture.shortcuts.views import VIEW_SHORTCUTS
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Rows
from dpgrad.tracing.tracer import untraced

#: By torch function, its shortcut. tests/capture/test_shortcuts.py compares each with the tracer.
SHORTCUTS: dict[Any, Shortcut] = {
    **VIEW_SHORTCUTS,
    **ELEMENTWISE_SHORTCUTS,
    **AXIS_SHORTCUTS,
    **LAYER_SHORTCUTS,
    **LOSS_SHORTCUTS,
    **CONSTANT_SHORTCUTS,
}


def can_take_shortcuts(dispatch_modes: int) -> bool:
    """Return whether a call would now run just its own operators, and only this many dispatch modes would see them."""
    return (
        current.takes_shortcuts
        # Skipping the tracer would skip any other mode too, such as a FLOP counter or a selective checkpoint.
        and count_dispatch_modes() == dispatch_modes
        # A function mode around the model gets the call next, and may compute anything. dpgrad's own is off by now.
        and (not count_function_modes() or only_default_device_modes())
        # Under a transform, a call runs more operators than its shortcut knows of, or runs them on other tensors.
        and not in_function_transform()
        and dual_level() < 0
    )


def loss_in_loop(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the result of the training loop's call, or None, without making it, unless a loss's shortcut takes it."""
    shortcut = LOSS_SHORTCUTS.get(func)
    if shortcut is None or saved_tensor_hooks() is not None or not can_take_shortcuts(dispatch_modes=0):
        return None
    with disable_subclass_torch_function(), untraced():
        rows = tag_of(args[0])
        if not isinstance(rows, Rows) or rows.batch.part_of is not None:
            return None
        loss: Tensor | None = shortcut(rows.batch, func, args, kwargs)
        return loss
