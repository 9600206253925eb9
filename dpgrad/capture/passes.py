"""What is known about the backward pass that is running. A pass that dpgrad did not see begin is unchecked."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad._base.torch_private import in_backward
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.reduction import ReductionCheck
from dpgrad.tracing.factors import Terms
from dpgrad.tracing.remarks import unchecked
from dpgrad.tracing.scope import in_autograd_thread
from dpgrad.tracing.shares import Shares
from dpgrad.tracing.tags import Batch, Mixed
from dpgrad.tracing.unwinding import undoing

if TYPE_CHECKING:
    from dpgrad.capture.parameters import Conventions

#: The doubt about a pass that dpgrad did not see begin, or whose loss has no tag.
UNSEEN = (
    "backward() was called on a loss that dpgrad had not followed from the records, as happens after NumPy or a raw "
    "kernel"
)
_SCALED_INPUT_GRADIENT = (
    "The loss uses an input gradient of a mean over the records, or of another total that is scaled by the size of the "
    "batch. Each record's penalty then depends on the number of records drawn, which ε does not cover. Differentiate "
    "the sum, as in torch.autograd.grad(out.sum(), x, create_graph=True)."
)


@dataclass(eq=False)
class Pass:
    """One call of `backward` or `autograd.grad`, as judged by the tags of its losses."""

    #: The terms that its losses add up.
    terms: Terms
    #: Why a step on its gradients is unchecked, if it is.
    doubt: str | None = None
    #: The tag of a loss that mixes records, if it has one and was not refused.
    mixed: Mixed | None = None
    #: The autograd nodes of its losses, until it ends.
    roots: list[Any] = field(default_factory=list)
    #: The terms of each earlier pass whose input gradient it differentiates, as the pass of a gradient penalty does.
    earlier_terms: list[Terms] = field(default_factory=list)
    #: What its losses add up, if any of them comes from parts of a batch. The step judges those: see `part_losses.py`.
    shares: Shares = ()
    #: The remark for each model and batch, which is worked out once, however many taps ask for it.
    _remarks: dict[tuple[Conventions, Batch], str | None] = field(default_factory=dict)

    @property
    def reached(self) -> set[Conventions]:
        """The models that it has sent gradients to."""
        return {conventions for conventions, _ in self._remarks}

    def remark(self, conventions: Conventions, batch: Batch) -> str | None:
        """Return what the report must say of a step on this pass's gradients for `batch`."""
        batch = batch.whole
        key = (conventions, batch)
        if key not in self._remarks:
            self._remarks[key] = self._find_remark(conventions, batch)
        return self._remarks[key]

    def uses_more_than_signs_of(self, mark: object) -> bool:
        """Return whether it reaches the node that has `mark` in its metadata, other than through `sign`."""
        for root in self.roots:
            nodes = history(root, stops_at=lambda node: node.name() == "SignBackward0")
            if any(mark in node.metadata for node in nodes):
                return True
        return not self.roots

    def note_earlier(self, terms_by_pass: list[Terms]) -> None:
        """Note that it differentiates a gradient that passes with these terms have computed."""
        self.earlier_terms += terms_by_pass
        for key, remark in self._remarks.items():
            self._remarks[key] = remark or _remark_on_earlier(terms_by_pass, *key)

    def _find_remark(self, conventions: Conventions, batch: Batch) -> str | None:
        if self.doubt and batch.size > 1:
            return unchecked(self.doubt)
        if batch.piece is None:
            return None
        terms = () if self.shares else self.terms
        complaint = conventions.reduction_check.complaint(terms, batch, conventions.loss_reduction)
        return complaint or _remark_on_earlier(self.earlier_terms, conventions, batch)


# Each model's check of the earlier passes. Its check of the losses must not take their factors for a loss's own.
_earlier_checks: WeakKeyDictionary[Conventions, ReductionCheck] = WeakKeyDictionary()


def _remark_on_earlier(terms_by_pass: list[Terms], conventions: Conventions, batch: Batch) -> str | None:
    """Return the remark on a penalty on the gradients of these passes, unless each differentiated a plain sum."""
    if not terms_by_pass or batch.piece is None:
        return None
    check = _earlier_checks.setdefault(conventions, ReductionCheck())
    is_scaled = any(check.complaint(terms, batch, "sum", _SCALED_INPUT_GRADIENT) for terms in terms_by_pass)
    return _SCALED_INPUT_GRADIENT if is_scaled else None


#: The passes that are running, by the thread that began each.
_running: dict[int, Pass | None] = {}


def running_pass() -> Pass | None:
    """Return the pass that this thread is working for, if dpgrad saw it begin."""
    thread = threading.get_ident()
    if thread in _running:
        return _running[thread]
    if not in_autograd_thread():
        return None  # Python started this thread, so it runs the user's code, and another's pass says nothing of it.
    # A GPU's part of a pass runs in a thread of autograd's own, which does not say which pass it works for. So that
    # is known only if there is just one.
    distinct_passes = set(_running.copy().values())  # A copy, since other threads may change it.
    return distinct_passes.pop() if len(distinct_passes) == 1 else None


def run_as(backward_pass: Pass | None, call: Callable[[], Any]) -> Any:
    """Return what `call` returns, with `backward_pass` as the running one."""
    thread = threading.get_ident()
    is_nested = thread in _running
    outer_pass = _running.get(thread)

    def put_back() -> None:
        _running.pop(thread, None)
        if is_nested:
            _running[thread] = outer_pass
        elif backward_pass is not None and not in_backward():
            backward_pass.roots = []  # A gradient's tag may keep the pass, which must not keep the graph.

    with undoing(put_back):
        _running[thread] = backward_pass
        return call()


def remark_on(grad: Tensor, conventions: Conventions, batch: Batch) -> str | None:
    """Return what the report must say of a step on `grad`, which has just reached a tap."""
    backward_pass = running_pass()
    if backward_pass is not None:
        return backward_pass.remark(conventions, batch)
    # A loss on an empty selection has no tag, and sends nothing but zeros.
    return unchecked(UNSEEN) if batch.whole.size > 1 and bool(grad.any()) else None


def follow_into_later_passes(grad: Tensor, passes: Sequence[Pass]) -> None:
    """Have each pass that differentiates the input gradient `grad` judge the terms of the `passes` that made it.

    The terms on `grad` itself do not suffice, since a norm drops them.
    """
    terms_by_pass = [terms for each in passes for terms in (each.terms, *each.earlier_terms)]
    has_mean = any(term.means for terms in terms_by_pass for term in terms)
    mark = object()  # The hook must not hold the node that holds it.
    grad.grad_fn.metadata[mark] = True  # type: ignore[union-attr, index]

    @unserializable_hook
    def note(direction: Tensor | None) -> None:
        later_pass = running_pass()
        if direction is None or later_pass is None:
            return
        # An adversarial step along `grad.sign()` is the same at any scale.
        if not has_mean or later_pass.uses_more_than_signs_of(mark):
            later_pass.note_earlier(terms_by_pass)

    grad.register_hook(note)
