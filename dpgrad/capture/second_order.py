"""Per-record gradients of a loss on an input gradient, such as a gradient penalty.

A captured call runs with its weight detached. So the input gradient that its backward pass computes, `grad @ weight`
for a linear layer, uses the weight without a tap. Under `create_graph=True`, the call's tap therefore adds a *zero
term* to that input gradient: zeros, whose autograd node is a tap of its own.

Say the call's rule is `rule(grad, x)`, and a later pass sends `direction` to the input gradient of `x`. The weight's
per-record gradients are then the derivative of `rule(grad, x)` as `x` moves along `direction`. For a rule that is
linear in `x`, that is just `rule(grad, direction)`.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_subclass_torch_function
from dpgrad.capture.delivery import Rule, deliver, deliver_no_records, leaves_of, wanted_sources
from dpgrad.capture.first_order_only import refusing_zeros
from dpgrad.capture.sources import Source
from dpgrad.grad_samplers.sample_grads import SampleGrads
from dpgrad.tracing.tags import Rows
from dpgrad.tracing.tracer import untraced


class SecondOrder(NamedTuple):
    """How the gradients of a call's inputs depend on its sources. The inputs are the tensors that its tap saves."""

    #: They depend on this many of the sources, counted from the first. The others are biases.
    weights: int
    #: `derivative(position, direction, grad, *saved)` gives the weights' results of the rule, differentiated as
    #: `saved[position]` moves along `direction`. It is None if those results are linear in each saved tensor.
    derivative: Callable[..., Iterable[SampleGrads]] | None = None


#: For a layer that is linear in its input, and whose first source is its weight.
LINEAR = SecondOrder(weights=1)
#: For a layer whose only source is its bias.
BIAS_ONLY = SecondOrder(weights=0)


class _Use(NamedTuple):
    """One captured call's use of its weights."""

    rows: Rows
    weights: Sequence[Source]
    rule: Rule
    derivative: Callable[..., Iterable[SampleGrads]] | None


class _ZeroTerm(torch.autograd.Function):
    """Zeros that stand for the weights' part in the gradient of `operands[position]`.

    The operands are the arguments of the call's rule: the gradient of its output, and then the saved tensors.
    """

    @staticmethod
    def forward(ctx: Any, zeros: Tensor, use: _Use, position: int, count: int, *tensors: Tensor) -> Tensor:
        """`tensors` are the leaves of the weights, followed by `count` operands."""
        ctx.tapped_rows = use.rows  # Code that walks the graph recognises a tap by this attribute.
        ctx.use = use
        ctx.position = position
        ctx.count = count
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[-count:])
        return zeros.detach()

    @staticmethod
    def backward(ctx: Any, direction: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        use = ctx.use
        no_grads = (None,) * len(ctx.needs_input_grad)
        wanted = wanted_sources(ctx, use.weights)
        if direction is None:
            return no_grads
        empty_batch = use.rows.batch.fills
        if empty_batch is not None:
            deliver_no_records(wanted, empty_batch, direction)
            return no_grads

        operands = ctx.saved_tensors
        if wanted:
            with torch.no_grad():
                _deliver_derivative(use, wanted, operands, ctx.position, direction)
        if not torch.is_grad_enabled():
            return no_grads  # The term is zero whatever its operands are, so their gradients are zero too.
        return (*no_grads[: -ctx.count], *_next_terms(use, operands, ctx.position, direction))


def _deliver_derivative(
    use: _Use, wanted: list[Source], operands: Sequence[Tensor], position: int, direction: Tensor
) -> None:
    """Give the `wanted` weights the derivative of the rule, as `operands[position]` moves along `direction`."""

    def rule(direction: Tensor, *operands: Tensor) -> Iterable[SampleGrads]:
        if use.derivative is not None:
            return use.derivative(position - 1, direction, *operands)
        # A rule yields the weights' gradients first, so those of the biases are never computed.
        return islice(use.rule(*_replaced(operands, position, direction)), len(use.weights))

    deliver(use.weights, wanted, use.rows.batch, rule, direction, operands)


def _next_terms(use: _Use, operands: Sequence[Tensor], position: int, direction: Tensor) -> list[Tensor | None]:
    """Return the gradient of each operand of a zero term, in a pass that builds a graph for yet another one."""
    with disable_subclass_torch_function(), untraced():
        if use.derivative is not None:
            name = use.weights[0].name
            leaves = leaves_of(use.weights)
            return [refusing_zeros(each, name, leaves, order=3) if each.requires_grad else None for each in operands]
        operands = _replaced(operands, position, direction)
        terms: list[Tensor | None] = []
        for other, operand in enumerate(operands):
            has_term = other != position and operand.requires_grad
            terms.append(_zero_term(use, operands, other) if has_term else None)
        return terms


def _replaced(operands: Sequence[Tensor], position: int, operand: Tensor) -> list[Tensor]:
    return [*operands[:position], operand, *operands[position + 1 :]]


def _zero_term(use: _Use, operands: Sequence[Tensor], position: int) -> Tensor:
    """Return the zeros to add to the gradient of `operands[position]`. They take no memory."""
    operand = operands[position]
    zeros = torch.zeros((), dtype=operand.dtype, device=operand.device).expand(operand.shape)
    if use.derivative is None:
        operands = _replaced(operands, position, zeros)  # The operand itself is not needed again.
    term: Tensor = _ZeroTerm.apply(zeros, use, position, len(operands), *leaves_of(use.weights), *operands)
    return term


def zero_terms(
    rows: Rows, sources: Sequence[Source], rule: Rule, second_order: SecondOrder, grad: Tensor, saved: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return what a tap that has received `grad` must add to the gradient of each tensor that it has `saved`."""
    use = _Use(rows, sources[: second_order.weights], rule, second_order.derivative)
    operands = [grad, *saved]
    with disable_subclass_torch_function(), untraced():
        return [
            _zero_term(use, operands, position) if tensor.requires_grad and use.weights else None
            for position, tensor in enumerate(saved, start=1)
        ]
