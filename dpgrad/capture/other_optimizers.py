"""Warning when an ordinary optimizer steps on a private parameter, or on another that was trained on the records.

torch has one list of hooks for all optimizers of a process. dpgrad's hook goes into it with the first private
optimizer, and comes out when the last private model is detached. After that, it stays or comes back only for a
parameter that has met a private loader's records with gradients on, because the ledger must say if it is updated.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad.capture.outside_gradients import is_any_holding, is_any_watched, report_if_holding
from dpgrad.capture.parameters import TrackedParameter, find_tracked, is_any_tracked
from dpgrad.capture.pending import PendingGrad
from dpgrad.errors import PrivacyWarning

_NOTHING_TO_APPLY = (
    "This optimizer has no gradient to apply to {}, which is in a private model. Put all of the model's trainable "
    "parameters in the optimizer that is passed to make_private, and step the one that it returns."
)
_TRAINED_OPENLY = (
    "A parameter outside the private model was trained on the private loader's records, without clipping or noise. "
    "ε covers neither it nor any weight whose gradient depends on it. Make it part of the module that is passed to "
    "make_private, or freeze it."
)
_NOT_DETACHED = (
    "A parameter outside the private model was trained on a gradient that came through the private loader's records, "
    "without clipping or noise. ε covers neither it nor any weight whose gradient depends on it. Detach what it "
    "computes before that meets the records, as with fake.detach() in a gradient penalty's interpolates. A loss "
    "that compares the two must train a model that is passed to make_private."
)

#: Each parameter of no private model that has met drawn records, with the function that reports to their ledger.
_outsiders = WeakIdKeyDictionary()
_hook: RemovableHandle | None = None
#: Whether a detach has ever removed the hook.
_was_removed = False


def watch_other_optimizers() -> None:
    """Check every optimizer's step from now on, if any model is private. No optimizer is changed."""
    global _hook
    if _hook is None and is_any_tracked():
        _hook = register_optimizer_step_pre_hook(_check)


def stop_watching_if_none_is_private() -> None:
    """Remove the hook if the model that has just been detached was the last private one."""
    global _hook, _was_removed
    if _hook is None or is_any_tracked():
        return
    # A gradient without noise that is still waiting for its step must be reported when that comes.
    if is_any_holding() or any(parameter.grad is not None for parameter in _outsiders):
        return
    for parameter in _outsiders:
        _watch_again_on_gradient(parameter)
    hook = _hook
    _was_removed = True
    _hook = None  # First, so that Ctrl-C cannot leave a removed hook that passes for an installed one.
    hook.remove()


def note_outsider(parameter: Tensor, report: Callable[[str], None]) -> None:
    """Note that a parameter of no private model has met drawn records. If it is then updated, call `report`."""
    _outsiders[parameter] = report
    # A loop may go on training on the private loader after the last detach, and its ledger must say so.
    _watch_again()


def _watch_again() -> None:
    """Bring the hook back if a detach has removed it."""
    global _hook
    if _hook is None and _was_removed:
        _hook = register_optimizer_step_pre_hook(_check)


def _watch_again_on_gradient(parameter: Tensor) -> None:
    """Bring the hook back when `parameter` next gets a gradient, which may come from a loss that already exists."""
    if not parameter.requires_grad:
        return

    @unserializable_hook
    def on_gradient(grad: Tensor) -> None:
        handle.remove()
        _watch_again()

    handle = parameter.register_hook(on_gradient)


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Warn if the step that `optimizer` is about to take misses a private gradient or uses one without noise."""
    has_outsiders = len(_outsiders) > 0 or is_any_watched()
    for p in _parameters(optimizer):
        if type(p.grad) is Tensor and not has_outsiders:
            continue  # Nearly every parameter: it has a gradient to apply, and that cannot be one without noise.
        if not p.requires_grad:
            continue
        tracked = find_tracked(p)
        if tracked is None:
            _report_outsider(p)
        elif _is_left_out(tracked, p.grad):
            _allow_updates(optimizer)
            warnings.warn(_NOTHING_TO_APPLY.format(tracked.name), PrivacyWarning, stacklevel=3)
            return


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _report_outsider(parameter: Tensor) -> None:
    """Report a parameter of no private model that is about to be updated on a gradient from drawn records."""
    if parameter.grad is not None and parameter in _outsiders:
        report = _outsiders.pop(parameter)
        report(_TRAINED_OPENLY)
    elif (report := report_if_holding(parameter)) is not None:
        report(_NOT_DETACHED)


def _is_left_out(tracked: TrackedParameter, grad: Tensor | None) -> bool:
    """Return whether a private parameter has no noisy gradient for the optimizer that is about to step."""
    if isinstance(grad, PendingGrad):
        return grad.batch is not None
    return grad is None and tracked.claim() is None


def _allow_updates(optimizer: Optimizer) -> None:
    """Let the optimizer's step run on the placeholders, which would otherwise take it for a hand-written update."""
    for p in _parameters(optimizer):
        if isinstance(p.grad, PendingGrad):
            p.grad.update_reported = True
            if p.grad.on_read is not None:  # So that the report says so, if no private step follows.
                p.grad.on_read()
