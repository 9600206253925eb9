"""The call of a wrapped model that this thread is in, if any."""

import inspect
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from dpgrad.tracing.tags import Batch, Rows, Tag


@dataclass
class Scope:
    """One outermost call of a wrapped module."""

    root: nn.Module
    batch: Batch | None
    traced: bool
    #: The names of the modules that are running, outermost first.
    layers: list[str] = field(default_factory=list)
    #: The layers that have read numbers of the records out of torch.
    escapes: dict[str, None] = field(default_factory=dict)
    #: Whether they have read whole tensors, as `.numpy()` does and `.item()` does not, and whether any of real numbers.
    left_in_bulk: bool = False
    left_as_reals: bool = False
    #: The layer that has since used a tensor that was made outside torch.
    came_back: str | None = None
    #: A doubt about all of the call's results.
    doubt: str | None = None
    #: The sequence number of the last autograd node that the call made.
    last_node: int | None = None


#: Calls the module in the given scope, on (args, kwargs).
Forward = Callable[[Scope, Any], Any]


class Read(NamedTuple):
    """A number that was read from a whole batch."""

    number: float
    reader: str
    #: Whether it is neither a sum nor a mean over the records, as a maximum is. Logs seldom read such a number.
    is_mixed: bool
    #: False for a total to which the records are known to add different amounts.
    is_even: bool


class _Current(threading.local):
    scope: Scope | None = None
    #: Whether the running call can be made again without its guesses.
    may_retry = False
    #: Set when a tensor that carries gradients turns out not to have the rows guessed for it.
    misguessed = False
    #: The batch of the last outermost call.
    last_batch: Batch | None = None
    #: The private loader's batch that was last worked on.
    drawn: Batch | None = None
    #: The last few numbers that were read from a whole batch since the last backward pass.
    numbers: Sequence[Read] = ()


current = _Current()


def note_work_on(batch: Batch) -> bool:
    """Take what happens next to concern `batch`, if the private loader drew it. Return whether it did."""
    whole = batch.whole
    if whole.draw is None:
        return False
    current.drawn = whole
    return True


def drawn_batch(tag: Tag | None) -> Batch | None:
    """Return the private loader's batch that a value with `tag` comes from, or else the one that is being worked on."""
    if isinstance(tag, Rows) and note_work_on(tag.batch):
        return current.drawn
    batch = current.drawn
    if batch is None or batch.draw is None or batch.draw.spent:
        return None
    return batch


def user_frame() -> FrameType | None:
    """Return the innermost frame that is running neither dpgrad's code nor torch's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("dpgrad", "torch"):
        frame = frame.f_back
    return frame


def where() -> str:
    """Name the running layer, or outside a model the user's line of code, for a message."""
    scope = current.scope
    if scope is not None and scope.layers:
        return scope.layers[-1]
    frame = user_frame()
    if frame is None:
        return "the code around the model"
    return f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"
