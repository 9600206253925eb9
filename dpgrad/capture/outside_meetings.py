"""Noting the calls in which the records meet a result of ordinary parameters, such as a generator's fakes.

A gradient that goes back through such a call depends on the records, and reaches those parameters without noise. That
is so whether or not the pass trains a private model. A model's whole call counts as one call.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpgrad._base.torch_private import grad_metadata_of
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.outside_gradients import expect_gradient
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.passes import running_pass
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, BatchDraw, Rows

# How the names of some autograd nodes begin. The gradients that these pass on do not depend on their operands' values.
_SUMS = ("AddBackward", "SubBackward", "RsubBackward")
_LINEAR = (*_SUMS, "NegBackward", "SumBackward", "MeanBackward", "AliasBackward", "ViewBackward", "StackBackward")
_SCALINGS = ("MulBackward", "DivBackward")


class Meeting(NamedTuple):
    """A call that is given records of `draw`, and a result of the ordinary `parameters`."""

    parameters: list[Tensor]
    draw: BatchDraw

    def watch(self, outputs: list[Tensor], is_model: bool = False) -> None:
        """Watch the gradients that go back through the call's `outputs`."""
        for out in outputs:
            tag = tag_of(out)
            # It has not if the records gave only their type or shape, as in `fake.type_as(x)`.
            has_records = _drawn_batch_of(out) is not None if isinstance(tag, Rows) else tag is not None
            if has_records and out.grad_fn is not None:
                is_sum = not is_model and out.grad_fn.name().startswith(_SUMS)
                _watch(out.grad_fn, self.parameters, self.draw, is_sum)


def find_meeting(given: list[Tensor]) -> Meeting | None:
    """Return the meeting among a call's tensors, if any. Ask before the call, which may write to one of them."""
    if len(given) < 2:
        return None
    results = [tensor for tensor in given if tensor.grad_fn is not None and _drawn_batch_of(tensor) is None]
    batch = _batch_that_meets(results, given) if results else None
    if batch is None or batch.draw is None:
        return None
    parameters = [parameter for result in results for parameter in _ordinary_parameters_behind(result)]
    return Meeting(parameters, batch.draw) if parameters else None


def _drawn_batch_of(tensor: Tensor) -> Batch | None:
    """Return the private loader's batch whose rows `tensor` has, if any."""
    rows = tag_of(tensor)
    if isinstance(rows, Rows) and not rows.guess and rows.batch.whole.piece is not None:
        return rows.batch.whole
    return None


def _batch_that_meets(results: list[Tensor], given: list[Tensor]) -> Batch | None:
    """Return the drawn batch whose rows or statistics are among the `given`, beside the `results`."""
    for tensor in given:
        batch = _drawn_batch_of(tensor)
        if batch is not None:
            return batch
    # A statistic's tag names no batch. One with a gradient may be a critic's loss on the fakes alone.
    has_statistic = any(_is_statistic(tensor) and not tensor.requires_grad for tensor in given)
    return current.drawn if has_statistic and any(tag_of(result) is None for result in results) else None


def _is_statistic(tensor: Tensor) -> bool:
    tag = tag_of(tensor)
    return tag is not None and not isinstance(tag, Rows)


def _ordinary_parameters_behind(result: Tensor) -> Iterator[Tensor]:
    for node in history(result.grad_fn):
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and find_tracked(leaf) is None:
            yield leaf


def _watch(node: Any, parameters: list[Tensor], draw: BatchDraw, is_sum: bool) -> None:
    """Have each pass through `node` note that what it sends to `parameters` comes from the records of `draw`."""
    mark = object()  # The hook must not hold the node that holds it.
    node.metadata[mark] = True

    def on_gradients(grads: tuple[Tensor | None, ...]) -> None:
        backward_pass = running_pass()
        if backward_pass is None or all(grad is None for grad in grads):
            return
        # In `critic(x).mean() - critic(fake).mean()`, the records' term does not change the gradient of the other.
        if is_sum and _is_only_added_up(mark, backward_pass.roots):
            return
        for parameter in parameters:
            if parameter.requires_grad:  # One that has been frozen since the forward pass gets no gradient.
                expect_gradient(parameter, backward_pass, draw.note_broken)

    node.register_prehook(on_gradients)


def _is_only_added_up(mark: object, roots: list[Any]) -> bool:
    """Return whether nothing but sums and plain factors lie between the `roots` and the node that has `mark`."""
    sums = {node for root in roots for node in history(root, stops_at=lambda node: not _is_linear(node))}
    operands = {earlier for node in sums for earlier, _ in node.next_functions if earlier is not None}
    terms = {*roots, *operands} - sums
    is_inside_a_term = any(mark in node.metadata for term in terms for node in history(term))
    return any(mark in node.metadata for node in sums) and not is_inside_a_term


def _is_linear(node: Any) -> bool:
    if not node.name().startswith(_SCALINGS):
        return node.name().startswith(_LINEAR)
    is_one_number = all(not result.shape for result in grad_metadata_of(node))
    factor_has_gradient = any(earlier is not None for earlier, _ in node.next_functions[1:])
    return is_one_number and not factor_has_gradient
