"""Warning when an ordinary optimizer steps on what private training has touched."""

import warnings
from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dpgrad.capture.parameters import find_tracked, outsiders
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


def _allow_updates(optimizer: Optimizer) -> None:
    """Let the optimizer's step run on the placeholders, which would otherwise take it for a hand-written update."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            if isinstance(p.grad, PendingGrad):
                p.grad.update_reported = True
                if p.grad.on_read is not None:  # So that the report hears of it, if no private step follows.
                    p.grad.on_read()


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for p in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
        tracked, grad = find_tracked(p), p.grad
        if tracked is None:
            if grad is not None and (report := outsiders.pop(p, None)):
                report(_TRAINED_OPENLY)
        elif grad.batch is not None if isinstance(grad, PendingGrad) else grad is None and tracked.claim() is None:
            _allow_updates(optimizer)
            warnings.warn(_NOTHING_TO_APPLY.format(tracked.name), PrivacyWarning, stacklevel=3)
            return


@cache
def watch_other_optimizers() -> None:
    """Check every optimizer's step from now on. None is changed."""
    register_optimizer_step_pre_hook(_check)
