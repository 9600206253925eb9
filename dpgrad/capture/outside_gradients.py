"""Keeping track of which ordinary parameters have values of the records in their `.grad`.

A backward pass through a call that `outside_meetings.py` has noted gives them a gradient without noise. Most GAN loops
clear that before the generator's own pass, so it is reported only if an optimizer finds it still there: see
`other_optimizers.py`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad.capture.passes import Pass, running_pass

_Report = Callable[[str], None]


@dataclass
class _Watch:
    """What is known of one parameter's `.grad`."""

    #: The function that reports to the records' ledger.
    report: _Report
    #: The last pass in which a gradient from the records has set out for the parameter.
    sender: "weakref.ref[Pass]"
    #: Whether such a gradient has been added, and `.grad` has not been found empty since.
    was_added: bool = False


#: The `_Watch` of each parameter that a gradient from the records has set out for.
_watches = WeakIdKeyDictionary()


def expect_gradient(parameter: Tensor, sender: Pass, report: _Report) -> None:
    """Note that the gradient which `sender` may add to `parameter.grad` comes through the records."""
    if parameter not in _watches:
        parameter.register_hook(unserializable_hook(partial(_before_adding, weakref.ref(parameter))))
    was_added = parameter in _watches and _watches[parameter].was_added
    _watches[parameter] = _Watch(report, weakref.ref(sender), was_added)


def _before_adding(reference: "weakref.ref[Tensor]", grad: Tensor) -> None:
    """Bring a parameter's watch up to date as autograd is about to add to its `.grad`. This is its backward hook."""
    parameter = reference()
    if parameter is None:
        return
    watch = _watches[parameter]
    backward_pass = running_pass()
    is_from_records = backward_pass is not None and backward_pass is watch.sender()
    watch.was_added = is_from_records or report_if_holding(parameter) is not None


def is_any_watched() -> bool:
    """Return whether a gradient from the records has ever set out for an ordinary parameter that is still alive."""
    return len(_watches) > 0


def is_any_holding() -> bool:
    """Return whether the `.grad` of an ordinary parameter has values of the records."""
    return any(report_if_holding(parameter) is not None for parameter in _watches)


def report_if_holding(parameter: Tensor) -> _Report | None:
    """Return the function that reports to the records' ledger, if `parameter.grad` has their values."""
    watch: _Watch | None = _watches.get(parameter)
    if watch is None or not watch.was_added or parameter.grad is None:
        return None
    return watch.report if parameter.grad.any() else None
