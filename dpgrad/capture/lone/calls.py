"""A model's call on a lone record: finding that record, and tying the results to it."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.torch_private import base_of, disable_torch_function, next_sequence_number
from dpgrad.capture.backward import mixing_error
from dpgrad.capture.empty_batch import run_empty
from dpgrad.capture.gaps import find_gaps
from dpgrad.capture.lone.empty import run_on_stand_ins
from dpgrad.capture.lone.gradients import LonePass, owner_of_running_pass
from dpgrad.capture.lone.link import LoneLink, link_of
from dpgrad.capture.lone.state import StateWatch
from dpgrad.capture.parameters import Conventions, find_tracked
from dpgrad.capture.passes import running_pass
from dpgrad.capture.settings import Settings
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.lone import carried_over, is_lone
from dpgrad.tracing.remarks import unchecked
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import is_tagged, set_tag
from dpgrad.tracing.tags import Batch, leading_rows

_FETCHED_AHEAD = "the loop fetches ahead, and the model's input was matched to a drawn record by its order alone"


class LoneCall(NamedTuple):
    """A call of a model while the loop works on a lone record."""

    record: Batch
    #: The call's (args, kwargs), with tagged copies of the tensors that may have been made from the record.
    arguments: Any
    #: Whether the model is given the record. If not, the call is a term of that record's loss on other data.
    is_given: bool


class LoneCalls:
    """Finds and makes one model's calls on lone records."""

    def __init__(self, conventions: Conventions, settings: Settings) -> None:
        self._conventions = conventions
        self._settings = settings
        self.link = link_of(conventions)
        self._state_watch = StateWatch()

    def find(self, arguments: Any, known: Batch | None) -> LoneCall | None:
        """Return the call on (args, kwargs), or None if it is no lone record's. `known` is the batch in their tags."""
        call = _find_call(self.link, arguments, known)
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
            axis = 0 if self._conventions.batch_first else 1
            result = run_empty(partial(run_on_stand_ins, watched, axis, sharded), scope, call.arguments, once=sharded)
        else:
            result = watched(scope, call.arguments)
            scope.last_node = next_sequence_number() - 1
        if call.is_given:
            with disable_torch_function():
                self._tie_to_record(result, scope, call.record, label)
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
        for out in find_tensors(result):
            if out.grad_fn is None or _is_view_of_leaf(out):
                continue
            # A single number may be a penalty on the weights, which `add_penalty` takes only without a tag.
            if scope.escapes and out.ndim and not is_tagged(out):
                set_tag(out, leading_rows(record))
            out.register_hook(hook)

    def _on_gradient(self, root: "weakref.ref[nn.Module]", record: Batch, label: str, grad: Tensor) -> None:
        """Check a backward pass as it reaches a result on `record`. Raise if it is another record's."""
        owner = owner_of_running_pass(self.link)
        if owner is not None and owner is not record:
            raise mixing_error(carried_over(f"the loss on the results of {label}"))
        backward_pass, model = running_pass(), root()
        if isinstance(backward_pass, LonePass) and model is not None and self._conventions not in backward_pass.checks:
            backward_pass.checks[self._conventions] = self._state_watch.begin_backward(model)


def _find_call(link: LoneLink, arguments: Any, known: Batch | None) -> LoneCall | None:
    """Go by the tags if there are any, and otherwise by the piece that is waiting for its step."""
    if known is not None:
        if not is_lone(known):
            return None
        return LoneCall(known, _with_record_tags(arguments, known), is_given=True)
    if link.waiting() is None:
        return None
    has_gaps = bool(find_gaps(arguments, stand_ins=[], offset_paths=[]))
    record = link.waiting(is_empty=has_gaps)
    assert record is not None
    is_given = _is_out_of_sight(record) if record.size else has_gaps
    if is_given and record.size and torch.is_grad_enabled() and not link.is_latest(record):
        record.piece.draw.note_broken(unchecked(_FETCHED_AHEAD))
    return LoneCall(record, _with_record_tags(arguments, record), is_given)


def _is_out_of_sight(record: Batch) -> bool:
    """Return whether the loop has values of the record that no tag follows, such as text or arrays."""
    return bool(record.piece.opaque or record.has_text or record.left)


def _with_record_tags(arguments: Any, record: Batch) -> Any:
    """Return `arguments` with tagged copies of their untagged tensors, if those may have been made from `record`."""
    if not record.size or not _is_out_of_sight(record):
        return arguments
    copies: dict[int, Tensor] = {}  # Arguments that were one object stay one.

    def tagged(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or find_tracked(tensor) is not None
        if is_weight or is_tagged(tensor):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()  # A tag covers a whole storage, which may be a whole dataset.
            set_tag(copies[id(tensor)], leading_rows(record))
        return follow(copies[id(tensor)])

    return map_tensors(tagged, arguments)


def _is_view_of_leaf(tensor: Tensor) -> bool:
    """Return whether `tensor` may share its memory, and so its tag, with a parameter."""
    base = base_of(tensor)
    return base is not None and base.grad_fn is None
