"""Judging a backward pass as it begins, and tagging the gradients that it leaves for the training loop."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function, in_backward
from dpgrad.capture.parameters import discard_gradients, find_tracked
from dpgrad.capture.passes import UNSEEN, Pass, run_as, running_pass
from dpgrad.capture.sources import history, reaches_records
from dpgrad.errors import DpgradError
from dpgrad.tracing.doubts import some_records
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.factors import merged, set_terms, terms_of
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.storage import SCRAMBLED, fills_storage, is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_private
from dpgrad.tracing.tracer import Tracer, untraced

#: The key under which an autograd node says that it belongs to a wrapped model.
FROM_MODEL = "dpgrad"
BACKWARD_CALLS = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})

_GRADIENT_KEYWORDS = ("gradient", "grad_tensors", "grad_outputs")


def mixing_error(tag: Mixed) -> DpgradError:
    """Return the refusal of a gradient through a value with `tag`."""
    where = " in the model's output or the loss" if tag is SCRAMBLED else ""
    return DpgradError(
        f"The gradient cannot be split by record: {tag.reason}{where}. Each record must go through the model and the "
        "loss on its own, on the axis that batch_first declares, and meet the others only in the final mean or sum. "
        "Rewrite that step to work within a record."
    )


def _as_loss(root: Tensor, gradient: Tensor | None) -> Tensor:
    """Return a tensor that is tagged as the number which `root.backward(gradient)` differentiates."""
    if gradient is None or gradient.shape != root.shape or root.layout is not torch.strided:
        return root
    with Tracer():
        return (root * gradient.detach().to(root.device)).sum()


def _reaches_a_model(root: Tensor) -> bool:
    return root.grad_fn is not None and any(
        FROM_MODEL in node.metadata or hasattr(node, "tapped_rows") or find_tracked(getattr(node, "variable", None))
        for node in history(root.grad_fn)
    )


def _doubt_about(root: Tensor, tag: Tag | None) -> str | None:
    if tag is None or not is_private(tag):
        return UNSEEN if reaches_records(root) else None
    if isinstance(tag, Rows) and tag.batch.part_of is not None:
        return tag.doubt or some_records(where())
    return None if isinstance(tag, Mixed) else tag.doubt


def _judge(roots: list[Tensor], gradients: Sequence[Tensor | None], trains: bool) -> Pass:
    """Return what the tags say of a pass from `roots`. Raise if it `trains` a wrapped model on mixed records."""
    terms, doubt, mixed = [], None, None
    for root, gradient in zip(roots, gradients, strict=False):
        loss = _as_loss(root, gradient)
        tag = tag_of(loss)
        if isinstance(tag, Mixed):
            if trains and _reaches_a_model(root):
                raise mixing_error(tag)
            mixed = tag
        elif is_private(tag):
            terms.append(terms_of(loss))
        doubt = doubt or _doubt_about(root, tag)
    return Pass(merged(*terms) if terms else (), doubt, mixed)


def run_backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Judge one of `BACKWARD_CALLS`, and then make it with `call`."""
    trains = func is not torch.autograd.grad
    with disable_torch_function():
        roots = tensors_in(args[0])
        given = next((kwargs[name] for name in _GRADIENT_KEYWORDS if kwargs.get(name) is not None), None)
        gradients = given if isinstance(given, Sequence) else [given] * len(roots)
        is_nested = in_backward()
        if is_nested:
            # A reentrant checkpoint goes on with the gradients of the pass that it is part of.
            _judge(roots, [None] * len(roots), trains)
            backward_pass = running_pass()
        else:
            backward_pass = _judge(roots, gradients, trains)
    if trains and not is_nested:
        current.numbers = ()
    try:
        result = run_as(backward_pass, call)
    except BaseException as error:
        if backward_pass is not None and not isinstance(error, Exception):
            discard_gradients(backward_pass.reached)  # Half of them would be missing.
        raise
    if trains:
        if (batch := drawn_batch(None)) is not None and batch.outside_learner:
            batch.left = batch.left or batch.outside_learner
        return result
    with disable_torch_function(), untraced():
        return tuple(
            _tagged_copy(grad, given, backward_pass, roots) for grad, given in zip(result, args[1], strict=True)
        )


def _tag_gradient(grad: Tensor, given: Tensor, passes: Sequence[Pass | None]) -> None:
    """Tag the gradient that `passes` have sent to `given`. It has the rows of `given` only if none of them mixed."""
    known = [each for each in passes if each is not None]
    mixed = next((each.mixed for each in known if each.mixed), None)
    rows = tag_of(given)
    if mixed is not None or not isinstance(rows, Rows):
        set_tag(grad, mixed)
    elif grad.shape != given.shape:  # One gradient for each of several losses.
        set_tag(grad, Mixed(f"{where()} takes several gradients at once, which dpgrad cannot tell apart by record"))
    else:
        doubts = [UNSEEN if each is None else each.doubt for each in passes]
        set_tag(grad, rows.doubted(next(filter(None, doubts), None)))
        if terms := [each.terms for each in known if each.terms]:
            set_terms(grad, merged(*terms))


def _tagged_copy(grad: Tensor | None, given: Any, backward_pass: Pass | None, roots: list[Tensor]) -> Tensor | None:
    """Return a result of `autograd.grad`, as adversarial training takes it, with its tag."""
    if grad is None:
        return None
    if not isinstance(given, Tensor) or not is_private(tag_of(given)):
        for tag in filter(is_private, map(tag_of, roots)):
            note_out_of_sight(tag, "takes a gradient for a tensor that does not come from the records")
        return grad
    grad = grad.clone()
    _tag_gradient(grad, given, [backward_pass])
    return grad


@dataclass
class _Received:
    """The passes whose gradients are in one tensor's `.grad`."""

    passes: list[Pass | None]
    #: Whether one has arrived since `.grad` was last tagged.
    is_new: bool = False


_received = WeakIdKeyDictionary()


def _receive(reference: "weakref.ref[Tensor]", grad: Tensor) -> None:
    tensor = reference()
    if tensor is None:
        return
    received = _received[tensor]
    with disable_torch_function():
        held = tensor.grad
        if held is None:
            received.passes.clear()
        received.passes.append(running_pass())
        received.is_new = True
        # The loop may hold on to the gradient, to which this pass is about to add.
        if held is not None and is_tagged(held) and not isinstance(tag_of(held), Mixed):
            _tag_gradient(held, tensor, received.passes)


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
    received, earlier = _received.get(tensor), tag_of(grad)
    if isinstance(earlier, Mixed) or (earlier is not None and not (received and received.is_new)):
        return grad  # The loop may have changed it in place, and the tracer has seen how.
    if not fills_storage(grad) or not tensor.is_leaf:
        with untraced():
            grad = grad.clone()  # Its memory may be another gradient's too.
    elif received:
        received.is_new = False
    _tag_gradient(grad, tensor, received.passes if received and received.passes else [None])
    return grad
