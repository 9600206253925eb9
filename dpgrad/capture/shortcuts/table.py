"""Which torch functions have a shortcut, and when one may be taken."""

from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import (
    count_dispatch_modes,
    disable_subclass_torch_function,
    dual_level,
    in_function_transform,
    is_torch_dispatch_disabled,
    saved_tensor_hooks,
)
from dpgrad.capture.shortcuts.axes import AXIS_SHORTCUTS
from dpgrad.capture.shortcuts.constants import CONSTANT_SHORTCUTS
from dpgrad.capture.shortcuts.elementwise import ELEMENTWISE_SHORTCUTS
from dpgrad.capture.shortcuts.layers import LAYER_SHORTCUTS
from dpgrad.capture.shortcuts.losses import LOSS_SHORTCUTS
from dpgrad.capture.shortcuts.operands import Shortcut
from dpgrad.capture.shortcuts.views import VIEW_SHORTCUTS
from dpgrad.tracing.scope import Scope, current
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, Rows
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


def _is_plain_torch(dispatch_modes: int) -> bool:
    """Return whether a call would run just its own operators, seen by this many dispatch modes."""
    return (
        current.takes_shortcuts
        # Skipping the tracer would skip any other mode too, such as a FLOP counter or a selective checkpoint.
        and count_dispatch_modes() == dispatch_modes
        and not is_torch_dispatch_disabled()
        # Under a transform, a call runs more operators than its shortcut knows of, or runs them on other tensors.
        and not in_function_transform()
        and dual_level() < 0
    )


def batch_for_shortcuts(scope: Scope | None) -> Batch | None:
    """Return the batch of the running model's call, or None if the tracer has to see whatever the model does now."""
    # Only the tracer passes on a doubt about the whole call, sees values come back, or follows parts of a batch.
    if scope is None or scope.doubt or scope.left_in_bulk:
        return None
    batch = scope.batch
    if batch is None or batch.part_of is not None or not _is_plain_torch(dispatch_modes=1):
        return None
    return batch


def loss_in_loop(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the result of the training loop's call, or None, without making it, unless a loss's shortcut takes it."""
    shortcut = LOSS_SHORTCUTS.get(func)
    if shortcut is None or saved_tensor_hooks() is not None or not _is_plain_torch(dispatch_modes=0):
        return None
    with disable_subclass_torch_function(), untraced():
        rows = tag_of(args[0])
        if not isinstance(rows, Rows) or rows.batch.part_of is not None:
            return None
        loss: Tensor | None = shortcut(rows.batch, func, args, kwargs)
        return loss
