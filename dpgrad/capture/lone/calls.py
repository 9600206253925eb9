"""A model's call on a lone record: running it, and tying the results to that record."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import find_tensors
from dpgrad._base.torch_private import base_of, disable_torch_function, next_sequence_number
from dpgrad.capture.backward import mixing_error
from dpgrad.capture.empty_batch import run_empty
from dpgrad.capture.lone.empty import run_on_stand_ins
from dpgrad.capture.lone.finding import LoneCall, find_call
from dpgrad.capture.lone.gradients import LonePass, owner_of_running_pass
from dpgrad.capture.lone.link import link_of
from dpgrad.capture.lone.state import StateWatch
from dpgrad.capture.parameters import Conventions
from dpgrad.capture.passes import running_pass
from dpgrad.capture.settings import Settings
from dpgrad.tracing.lone import carried_over
from dpgrad.tracing.remarks import unchecked
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import is_tagged, set_tag
from dpgrad.tracing.tags import Batch, leading_rows


class LoneCalls:
    """Finds and makes one model's calls on lone records."""

    def __init__(self, conventions: Conventions, settings: Settings) -> None:
        self._conventions = conventions
        self._settings = settings
        self._batch_axis = 0 if conventions.batch_first else 1
        self.link = link_of(conventions)
        self._state_watch = StateWatch()

    def find(self, arguments: Any, known: Batch | None) -> LoneCall | None:
        """Return the call on (args, kwargs), or None if it is no lone record's. `known` is the batch in their tags."""
        call = find_call(self.link, arguments, known, self._batch_axis)
        if call is None:
            self.link.last_given = None
        elif call.is_given:
            self.link.last_given = call.record
        return call

    def run(self, forward: Forward, scope: Scope, call: LoneCall, label: str) -> Any:
        """Return the model's result, which on an empty draw has no records. `label` names the model in messages."""
        self._report_rewritten_state(scope.root, call.record)
        sharded = self._conventions.sharded
        watched = partial(self._state_watch.run, forward, sharded)
        if call.is_given and call.record.size == 0:
            on_stand_ins = partial(run_on_stand_ins, watched, self._batch_axis, sharded)
            result = run_empty(on_stand_ins, scope, call.arguments, once=sharded)
        else:
            result = watched(scope, call.arguments)
            scope.last_node = next_sequence_number() - 1
        with disable_torch_function():
            if call.is_given:
                self._tie_to_record(result, scope, call.record, label)
            if call.doubt is not None:
                _report_when_trained(result, call.record, call.doubt)
        return result

    def _report_rewritten_state(self, root: nn.Module, record: Batch) -> None:
        """Report it if the record has left torch in the loop, and the model's state may have been set from it."""
        if record.left is None:
            return
        with disable_torch_function():
            name = self._settings.rewritten_state(root, expected=self._state_watch.updated_by_calls)
        if name is not None:
            doubt = f"{record.left}, and the model's {name!r} has been given a value that dpgrad has not followed"
            record.piece.draw.note_broken(unchecked(doubt))

    def _tie_to_record(self, result: Any, scope: Scope, record: Batch, label: str) -> None:
        """Make sure that the gradient of a model's `result` counts for `record`, and for no other.

        The tags do that, unless the model or the loss computes outside torch.
        """
        # The model is held weakly. It may keep a result, and Python cannot collect a cycle through autograd's graph.
        hook = unserializable_hook(partial(self._on_gradient, weakref.ref(scope.root), record, label))
        for out in _differentiable(result):
            # A single number may be a penalty on the weights, which `add_penalty` takes only without a tag.
            if scope.escapes and out.ndim and not is_tagged(out):
                set_tag(out, leading_rows(record))
            out.register_hook(hook)

    def _on_gradient(self, root: "weakref.ref[nn.Module]", record: Batch, label: str, grad: Tensor) -> None:
        """Check a backward pass as it reaches a result on `record`. Raise if it is another record's."""
        self.link.last_differentiated = record
        owner = owner_of_running_pass(self.link)
        if owner is not None and owner is not record:
            raise mixing_error(carried_over(f"the loss on the results of {label}"))
        backward_pass, model = running_pass(), root()
        if isinstance(backward_pass, LonePass) and model is not None and self._conventions not in backward_pass.checks:
            backward_pass.checks[self._conventions] = self._state_watch.begin_backward(model)


def _report_when_trained(result: Any, record: Batch, doubt: str) -> None:
    """Report the `doubt` once a backward pass reaches a model's `result`. An evaluation may be on any rows."""
    note_broken = record.piece.draw.note_broken

    @unserializable_hook
    def report(grad: Tensor) -> None:
        note_broken(unchecked(doubt))

    for out in _differentiable(result):
        out.register_hook(report)


def _differentiable(result: Any) -> list[Tensor]:
    """Return the tensors in a model's `result` that the call has computed, and that a backward pass can reach."""
    return [out for out in find_tensors(result) if out.grad_fn is not None and not _is_view_of_leaf(out)]


def _is_view_of_leaf(tensor: Tensor) -> bool:
    """Return whether `tensor` may share its memory, and so its tag, with a parameter."""
    base = base_of(tensor)
    return base is not None and base.grad_fn is None
