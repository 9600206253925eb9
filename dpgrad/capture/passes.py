"""What is known about the backward pass that is running. A pass that dpgrad did not see begin is unchecked."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dpgrad.capture.parameters import Conventions
from dpgrad.tracing.doubts import unchecked
from dpgrad.tracing.factors import Terms
from dpgrad.tracing.tags import Batch, Mixed
from dpgrad.tracing.unwinding import undoing

UNSEEN = (
    "backward() was called on a loss that dpgrad had not followed from the records, as happens after NumPy or a raw "
    "kernel"
)


@dataclass(eq=False)
class Pass:
    """One call of `backward` or `autograd.grad`, as judged by the tags of its losses."""

    terms: Terms
    doubt: str | None = None
    mixed: Mixed | None = None
    _remarks: dict[tuple[Conventions, Batch], str | None] = field(default_factory=dict)

    @property
    def reached(self) -> set[Conventions]:
        """The models that it has sent gradients to."""
        return {conventions for conventions, _ in self._remarks}

    def remark(self, conventions: Conventions, batch: Batch) -> str | None:
        """Return what the report must say of a step on this pass's gradients for `batch`."""
        if (conventions, batch) not in self._remarks:
            remark = None
            if self.doubt and batch.size > 1:
                remark = unchecked(self.doubt)
            elif batch.piece is not None:
                remark = conventions.reduction_check.complaint(self.terms, batch, conventions.loss_reduction)
            self._remarks[conventions, batch] = remark
        return self._remarks[conventions, batch]


#: The passes that are running, by the thread that began each.
_running: dict[int, Pass | None] = {}


def running_pass() -> Pass | None:
    """Return the pass that this thread is working for, if dpgrad saw it begin."""
    running = dict(_running)
    if (thread := threading.get_ident()) in running:
        return running[thread]
    if not isinstance(threading.current_thread(), threading._DummyThread):
        return None  # Python started this thread, so it runs the user's code, and another's pass says nothing of it.
    # A GPU's part of a pass runs in a thread of autograd's own, which does not say whom it works for.
    candidates = {id(each): each for each in running.values()}
    return candidates.popitem()[1] if len(candidates) == 1 else None


def run_as(backward_pass: Pass | None, call: Callable[[], Any]) -> Any:
    """Return what `call` returns, with `backward_pass` as the running one."""
    thread = threading.get_ident()
    outer = {thread: _running[thread]} if thread in _running else {}

    def put_back() -> None:
        _running.pop(thread, None)
        _running.update(outer)

    with undoing(put_back):
        _running[thread] = backward_pass
        return call()


def remark_on(grad: Tensor, conventions: Conventions, batch: Batch) -> str | None:
    """Return what the report must say of a step on `grad`, which has just reached a tap."""
    backward_pass = running_pass()
    if backward_pass is not None:
        return backward_pass.remark(conventions, batch)
    # A loss on an empty selection has no tag, and sends nothing but zeros.
    return unchecked(UNSEEN) if batch.size > 1 and bool(grad.any()) else None
