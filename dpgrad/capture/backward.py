"""Checking the loss as a backward pass begins, and tagging the gradients that the pass leaves for the training loop."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function, in_backward
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.first_order_only import refusing_first
from dpgrad.capture.guesses import guard_recomputed_guesses
from dpgrad.capture.input_gradients import (
    gradient_of_no_records,
    is_on_empty_draw,
    refuse_computed_weights,
    tag_of_gradient_for,
)
from dpgrad.capture.lone.gradients import LonePass
from dpgrad.capture.parameters import discard_gradients, find_tracked
from dpgrad.capture.passes import UNSEEN, Pass, follow_into_later_passes, run_as, running_pass
from dpgrad.capture.shared.scaling import own_terms, without_shared
from dpgrad.capture.sources import reaches_records
from dpgrad.errors import DpgradError
from dpgrad.tracing.doubts import some_records
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.factors import Terms, merged, set_terms, terms_of
from dpgrad.tracing.lone import lone_rows_among, tag_with
from dpgrad.tracing.recipes import forget_poolings
from dpgrad.tracing.remedies import DEFAULT_REMEDY
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.shares import Share, shares_in
from dpgrad.tracing.storage import SCRAMBLED, fills_storage, is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, is_private, leading_rows
from dpgrad.tracing.tracer import Tracer, untraced

#: The key in an autograd node's `metadata` that marks the node as an output of a wrapped model.
FROM_MODEL = "dpgrad"
BACKWARD_CALLS = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})

# What each of `BACKWARD_CALLS` names the gradients that the pass starts from.
_GRADIENT_KEYWORDS = ("gradient", "grad_tensors", "grad_outputs")


def mixing_error(tag: Mixed) -> DpgradError:
    """Return the error that refuses a gradient through a value with `tag`."""
    place = " in the model's output or the loss" if tag is SCRAMBLED else ""
    remedy = tag.remedy or DEFAULT_REMEDY
    return DpgradError(f"The gradient cannot be split by record: {tag.reason}{place}. {remedy}")


# --- Judging a pass ---


def _as_loss(root: Tensor, gradient: Tensor | None) -> Tensor:
    """Return a tensor that is tagged as the number which `root.backward(gradient)` differentiates."""
    if gradient is None or gradient.shape != root.shape or root.layout is not torch.strided:
        return root
    with Tracer():
        return (root * gradient.detach().to(root.device)).sum()


def _reaches_a_model(root: Tensor) -> bool:
    """Return whether a gradient from `root` gets to a wrapped model's output, to a tap or to a private parameter."""
    if root.grad_fn is None:
        return False
    for node in history(root.grad_fn):
        is_model_output = FROM_MODEL in node.metadata
        is_tap = hasattr(node, "tapped_rows")
        leaf = getattr(node, "variable", None)  # Only the node that accumulates into a leaf's `.grad` has one.
        if is_model_output or is_tap or find_tracked(leaf) is not None:
            return True
    return False


def _doubt_about(root: Tensor, tag: Tag | None) -> str | None:
    """Return why a pass from `root`, whose loss has `tag`, is unchecked, or None if it is not."""
    if tag is None or not is_private(tag):
        return UNSEEN if reaches_records(root) else None
    if isinstance(tag, Mixed):
        return None
    return tag.doubt


def _settled(tag: Pooled, trains_a_model: bool) -> Tag:
    """Return the tag of a loss whose means have assumed even divisors: `Mixed` if one is now found to have had none."""
    with untraced():
        failed = [each for each in tag.assumptions if each.fails(trains_a_model)]
    return Mixed(failed[0].reason) if failed else tag


def _judge(roots: list[Tensor], gradients: Sequence[Tensor | None], trains: bool) -> Pass:
    """Return what the tags say of a pass from `roots`. Raise if it `trains` a wrapped model on mixed records."""
    terms_by_loss = []
    shares: list[Share] = []
    doubt = None
    mixed = None
    for root, gradient in zip(roots, gradients, strict=False):
        loss = _as_loss(root, gradient)
        tag = tag_of(loss)
        if isinstance(tag, Pooled) and tag.assumptions:
            tag = _settled(tag, trains_a_model=trains and _reaches_a_model(root))
        if isinstance(tag, Mixed):
            if trains and _reaches_a_model(root):
                raise mixing_error(tag)
            mixed = tag
        elif tag is not None and is_private(tag):
            terms_by_loss.append(terms_of(loss))
            own_shares = shares_in(loss, tag)
            if own_shares is None:
                tag = tag.doubted(some_records(where()))
            shares += [share for share in own_shares or () if not share.is_zero]
        doubt = doubt or _doubt_about(root, tag)
    terms: Terms = merged(*terms_by_loss) if terms_by_loss else ()
    if any(term.shared is not None for term in terms):
        terms = without_shared(terms)
        shares = [share._replace(terms=own) for share in shares if (own := own_terms(share.terms))]
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    has_parts = any(share.part is not None for share in shares)
    return Pass(terms, doubt, mixed, roots=nodes, shares=tuple(shares) if has_parts else ())


def _lone_pass(roots: list[Tensor], gradients: Sequence[Tensor | None]) -> LonePass | None:
    """Return the pass from `roots` if it is a lone record's. Raise if it is that and another record's at once."""
    tags = [tag_of(tensor) for tensor in (*roots, *gradients) if tensor is not None]
    record = lone_rows_among(tags)
    if record is None:
        return None
    tag = tag_with(record, [tag for tag in tags if tag is not None and is_private(tag)], where)
    if isinstance(tag, Mixed):
        raise mixing_error(tag)
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    return LonePass(terms=(), roots=nodes, record=record.batch)


def _starting_gradients(kwargs: dict[str, Any], root_count: int) -> Sequence[Tensor | None]:
    """Return the gradient that the caller has passed for each root, or None for a root without one."""
    for keyword in _GRADIENT_KEYWORDS:
        given = kwargs.get(keyword)
        if given is not None:
            return given if isinstance(given, Sequence) else [given] * root_count
    return [None] * root_count


def _starts_from_an_edge(outputs: Any) -> bool:
    """Return whether some of the `outputs` of one of `BACKWARD_CALLS` are places in the graph, and not tensors."""
    return isinstance(outputs, Sequence) and any(isinstance(output, GradientEdge) for output in outputs)


def run_backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Judge one of `BACKWARD_CALLS`, and then make it with `call`. The results of `autograd.grad` come back tagged."""
    trains = func is not torch.autograd.grad
    with disable_torch_function():
        roots = tensors_in(args[0])
        is_nested = in_backward()
        if is_nested:
            # A reentrant checkpoint goes on with the gradients of the pass that it is part of. So that pass stays the
            # running one, and this one is judged only in order to refuse mixed records.
            backward_pass = running_pass()
            is_on_stand_ins = isinstance(backward_pass, LonePass) and backward_pass.record.size == 0
            if not is_on_stand_ins:
                _judge(roots, [None] * len(roots), trains)
            guard_recomputed_guesses(roots)
        else:
            gradients = _starting_gradients(kwargs, len(roots))
            backward_pass = _lone_pass(roots, gradients) or _judge(roots, gradients, trains)
            if _starts_from_an_edge(args[0]):
                backward_pass.doubt = UNSEEN  # An edge has no tag, so its loss may be anything.
            if not trains and not isinstance(backward_pass, LonePass):
                refuse_computed_weights(tensors_in(args[1]), roots)
        fills_unused = not trains and not kwargs.get("allow_unused") and is_on_empty_draw(roots)
    if fills_unused:
        kwargs["allow_unused"] = True  # `call` reads this very dict.
    if trains and not is_nested:
        current.numbers = ()
        if not kwargs.get("retain_graph"):
            forget_poolings()
    try:
        result = run_as(backward_pass, call)
    except BaseException as error:
        is_interrupt = not isinstance(error, Exception)
        if is_interrupt and backward_pass is not None:
            discard_gradients(backward_pass.reached)  # Only some of the parameters have got theirs.
        raise
    if isinstance(backward_pass, LonePass) and not is_nested:
        backward_pass.finish()
    if trains:
        _note_gradients_outside_model()
        return result
    inputs = args[1]
    with disable_torch_function(), untraced():
        if fills_unused:
            pairs = zip(result, inputs, strict=True)
            result = [gradient_of_no_records(tensor, roots) if grad is None else grad for grad, tensor in pairs]
        return tuple(
            _tagged_copy(grad, tensor, backward_pass, roots) for grad, tensor in zip(result, inputs, strict=True)
        )


def _note_gradients_outside_model() -> None:
    """Note that the records are out of sight if they met a tensor with an ordinary gradient, which now holds them."""
    batch = drawn_batch(None)
    if batch is not None and batch.outside_learner:
        batch.left = batch.left or batch.outside_learner


# --- Tagging the gradients that the training loop reads ---


def _tag_gradient(grad: Tensor, tensor: Tensor, passes: Sequence[Pass | None], rows: Tag | None = None) -> None:
    """Tag the gradient that `passes` have sent to `tensor`. None stands for a pass that dpgrad did not see begin.

    The gradient has the `rows` of `tensor`, by default its tag, only if no pass mixed the records.
    """
    seen_passes = [each for each in passes if each is not None]
    mixed = next((each.mixed for each in seen_passes if each.mixed is not None), None)
    rows = rows or tag_of(tensor)
    if isinstance(rows, Mixed):
        mixed = mixed or rows
    if mixed is not None or not isinstance(rows, Rows):
        set_tag(grad, mixed)
        return
    if grad.shape != tensor.shape:  # One gradient for each of several losses.
        set_tag(grad, Mixed(f"{where()} takes several gradients at once, which dpgrad cannot tell apart by record"))
        return
    set_tag(grad, rows.doubted(_first_doubt(passes, rows)))
    terms_by_pass = [each.terms for each in seen_passes if each.terms]
    if terms_by_pass:
        set_terms(grad, merged(*terms_by_pass))
    if grad.grad_fn is not None:
        follow_into_later_passes(grad, seen_passes)


def _first_doubt(passes: Sequence[Pass | None], rows: Rows) -> str | None:
    """Return the first doubt about a gradient that `passes` have sent to a tensor with `rows`."""
    for each in passes:
        if each is None:
            return UNSEEN
        if each.doubt:
            return each.doubt
        # The step checks that the parts of a loss make up the batch. It never sees those of this pass.
        if any(share.part is not None and share.part is not rows.batch for share in each.shares):
            return some_records(where())
    return None


def _tagged_copy(grad: Tensor | None, tensor: Any, backward_pass: Pass | None, roots: list[Tensor]) -> Tensor | None:
    """Return what `autograd.grad` has computed for the input `tensor`, as in adversarial training, with its tag."""
    if grad is None:
        return None
    if isinstance(backward_pass, LonePass):  # Whatever it is the gradient of, it comes from that record.
        grad = grad.clone()
        set_tag(grad, leading_rows(backward_pass.record))
        return grad
    rows = tag_of(tensor) if isinstance(tensor, Tensor) else None
    if grad.grad_fn is not None and isinstance(tensor, Tensor):
        grad = refusing_first(grad, tensor)
        rows = rows or tag_of_gradient_for(tensor, roots)
    if not is_private(rows):
        for root in roots:
            tag = tag_of(root)
            if is_private(tag):
                note_out_of_sight(tag, "takes a gradient for a tensor that does not come from the records")
        return grad
    grad = grad.clone()
    _tag_gradient(grad, tensor, [backward_pass], rows)
    return grad


@dataclass
class _Received:
    """The passes whose gradients are in one tensor's `.grad`."""

    passes: list[Pass | None]
    #: Whether one has arrived since `.grad` was last tagged.
    is_new: bool = False


# The `_Received` of each tensor that `follow_leaves` has put a hook on.
_received = WeakIdKeyDictionary()


def _receive(reference: "weakref.ref[Tensor]", grad: Tensor) -> None:
    """Record that the running pass is sending a gradient to the tensor. This is the tensor's backward hook."""
    tensor = reference()
    if tensor is None:
        return
    received = _received[tensor]
    with disable_torch_function():
        earlier_grad = tensor.grad
        if earlier_grad is None:
            received.passes.clear()
        received.passes.append(running_pass())
        received.is_new = True
        # The loop may still refer to the earlier gradient, to which this pass is about to add in place.
        if earlier_grad is not None and is_tagged(earlier_grad) and not isinstance(tag_of(earlier_grad), Mixed):
            _tag_gradient(earlier_grad, tensor, received.passes)


def follow_leaves(tensors: list[Tensor]) -> None:
    """Keep track of which passes send a gradient to those of `tensors` that are tagged, and that keep it in `.grad`."""
    for tensor in tensors:
        keeps_grad = tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)
        if keeps_grad and is_tagged(tensor) and tensor not in _received:
            _received[tensor] = _Received([])
            tensor.register_hook(unserializable_hook(partial(_receive, weakref.ref(tensor))))


def tagged_grad(tensor: Tensor) -> Tensor | None:
    """Return `tensor.grad`, tagged by the passes that made it."""
    grad = tensor.grad
    if grad is None or not is_private(tag_of(tensor)):
        return grad
    received = _received.get(tensor)
    earlier_tag = tag_of(grad)
    has_new_pass = received is not None and received.is_new
    if isinstance(earlier_tag, Mixed) or (earlier_tag is not None and not has_new_pass):
        return grad  # The tag stands: the loop may have changed the gradient in place, and the tracer has seen how.
    if not fills_storage(grad) or not tensor.is_leaf:
        with untraced():
            grad = grad.clone()  # Its memory may be another gradient's too.
    elif received is not None:
        received.is_new = False
    if received is not None and received.passes:
        _tag_gradient(grad, tensor, received.passes)
    else:
        _tag_gradient(grad, tensor, [None])
    return grad
