"""Refusing writes of a lone record into saved state that the tracer cannot see.

Such a write goes through NumPy, `.item()` or a kernel. So a model's state is compared before and after each call. A
change may be harmless, as that of a counter or of spectral norm is. To tell, the model runs again on other values.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.lone.memory import MemoryWatch, attribute_marks
from dpgrad.capture.lone.reruns import Rerun
from dpgrad.capture.lone.snapshots import Snapshot, put_back_values, slots_of
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.state_writes import state_error
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import is_private
from dpgrad.tracing.tracer import untraced


class StateWatch:
    """Watches one model. A tensor is tested the 1st, 2nd, 4th, 8th, ... time that a call changes it.

    Calls in which other layers read values out of torch are counted apart. Otherwise a write in every fifth call could
    hide behind a harmless change in every call.
    """

    def __init__(self) -> None:
        #: By a tensor's name and the layers that read values, how many calls have changed that tensor.
        self._changes: Counter[tuple[str, frozenset[str]]] = Counter()
        self._memory = MemoryWatch()
        self._reads_values = False

    def run(self, forward: Forward, sharded: bool, scope: Scope, arguments: Any) -> Any:
        """Return the result of the call. If it has written the record into the model's state, undo that and raise."""
        with disable_torch_function():
            # A sharded model swaps its parameters in every call.
            before = Snapshot(dict(slots_of(scope.root, buffers_only=sharded)))
        # Only a model that is known to read values pays for this.
        marks = attribute_marks(scope.root) if self._reads_values else None
        result = forward(scope, arguments)
        self._reads_values |= bool(scope.escapes)
        with disable_torch_function():
            slots = dict(slots_of(scope.root, buffers_only=sharded))
            changed = before.changes_to(Snapshot(slots))
        call = Rerun(forward, scope, arguments, slots, before)
        # Another run would write again to a tensor that there is no copy of.
        may_rerun = not sharded and not any(before.is_uncopied(name, slots[name]) for name in changed)
        self._refuse_writes(call, changed, may_rerun)
        draw = None if scope.batch is None else scope.batch.draw
        if marks is not None and scope.escapes and may_rerun and draw is not None:
            remark = self._memory.remark(call, marks)
            if remark is not None:
                draw.note_broken(remark)
        return result

    def _refuse_writes(self, call: Rerun, changed: list[str], may_rerun: bool) -> None:
        """If it is time for a test, and one of the `changed` tensors depends on the record, undo them all and raise."""
        kinds = [(name, frozenset(call.scope.escapes)) for name in changed]
        self._changes.update(kinds)
        if not any(self._changes[kind].bit_count() == 1 for kind in kinds):
            return
        written = _written_from_record(call, changed, may_rerun)
        if written is None:
            return
        self._changes.clear()  # So that the next call is tested, and refused, as well.
        with disable_torch_function():
            put_back_values(call.slots, call.before, changed)
        raise state_error(written, "The model")

    @property
    def updated_by_calls(self) -> Collection[str]:
        """The names of the tensors that the model's own calls change, without the records as far as is known."""
        return {name for name, _ in self._changes}

    def begin_backward(self, root: nn.Module) -> Callable[[], None]:
        """Return a check for the end of a backward pass, which raises if that has changed a buffer of `root`.

        Gradients have no tags, so any change counts, unless the calls make it too: a checkpoint repeats those.
        """
        with disable_torch_function(), untraced():
            slots = dict(slots_of(root, buffers_only=True))
            before = Snapshot(slots)

        def check() -> None:
            with disable_torch_function(), untraced():
                changed = before.changes_to(Snapshot(slots))
                written = [name for name in changed if slots[name].is_saved and name not in self.updated_by_calls]
                put_back_values(slots, before, written)
            if written:
                raise state_error(written[0], "The backward pass")

        return check


def _written_from_record(call: Rerun, changed: list[str], may_rerun: bool) -> str | None:
    """Return the name of one of the `changed` tensors that depends on the record, if there is one."""
    with disable_torch_function():
        for name in changed:
            tensor = call.slots[name].tensor
            if tensor is not None and is_private(tag_of(tensor)):
                return name

    dependent, tested = _compare_reruns(call) if may_rerun else ([], [])
    if dependent:
        return dependent[0]
    # Of an untested change, the tracer's word is taken, unless it knows that values have been out of its sight.
    batch = call.scope.batch
    if not call.scope.escapes and not (batch is not None and batch.has_text):
        return None
    return next((name for name in changed if name not in tested and call.slots[name].is_saved), None)


def _compare_reruns(call: Rerun) -> tuple[list[str], list[str]]:
    """Return the tensors that come out differently for other values of the record, and those that were tested.

    A change that the model makes only once, such as an initialisation, does not recur, and so is not tested.
    """
    versions = call.versions()
    baseline = call.state_after(versions[0]) if versions else None
    if baseline is None:
        return [], []
    outcomes = [outcome for outcome in map(call.state_after, versions[1:]) if outcome is not None]
    with disable_torch_function():
        copied = baseline.values()
        dependent = [name for outcome in outcomes for name in baseline.changes_to(outcome) if name in copied]
        tested = [name for name in call.before.changes_to(baseline) if name in copied]
    return dependent, tested if outcomes else []
