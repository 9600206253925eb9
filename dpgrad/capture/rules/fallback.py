"""Exact gradients for a call that has no rule: its own backward, once for each record."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import substitute, tensors_in
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.call import CapturedCall, is_in_place
from dpgrad.capture.sources import Source
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, widen
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Rows, keep_record
from dpgrad.tracing.tracer import untraced


class _Saved(int):
    """The place of a tensor among those that a tap has saved."""


class _StandIn(torch.autograd.Function):
    """A source's value, at which gradients stop.

    It hangs on the source's parameters. A leaf of its own would look like a tensor from outside the model, and
    a result whose guessed rows are taken back could then not become a source.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _filled(value: Any, saved: list[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_filled(item, saved) for item in value)
    return saved[value] if isinstance(value, _Saved) else value


def _tap_output(call: CapturedCall, place: int, out: Tensor, stand_ins: dict[Source, Tensor]) -> Tensor:
    rows = tag_of(out)
    if not out.requires_grad or not isinstance(rows, Rows):
        return out
    edge, leaves = torch.autograd.graph.get_gradient_edge(out), list(stand_ins.values())
    given = {
        id(tensor): (tensor, tag)
        for tensor in call.tensors
        if isinstance(tag := tag_of(tensor), Rows) and not tag.guess and tensor.is_floating_point()
    }
    tags, func = [tag for _, tag in given.values()], call.func
    # Each of the records' tensors is replaced by its number, so that the rule keeps none alive.
    template = substitute(
        lambda t: _Saved(list(given).index(id(t))) if id(t) in given else stand_ins.get(call.sources.get(id(t)), t),  # type: ignore[arg-type]
        (call.args, tuple(call.kwargs.items())),
    )

    def alone(record: int, saved: tuple[Tensor, ...]) -> Tensor:
        """Make the call again, with ones for the other records."""
        own = [
            torch.where(keep_record(torch.ones_like(t), tag, record) > 0, t, 1)
            for t, tag in zip(saved, tags, strict=True)
        ]
        args, named = _filled(template, own)
        with torch.enable_grad(), untraced(), disable_torch_function():
            return tensors_in(func(*args, **dict(named)))[place]

    def rule(grad: Tensor, *saved: Tensor) -> list[SampleGrads]:
        found = [widen(leaf.new_zeros(rows.batch.size, *leaf.shape)) for leaf in leaves]
        for record in range(rows.batch.size):
            own = keep_record(grad, rows, record)
            # Reusing the call's graph keeps whatever it drew at random.
            parts = torch.autograd.grad([edge], leaves, [own], retain_graph=True, allow_unused=True)
            # But there, zero times another record's NaN spoils this one's gradient.
            if not all(part is None or part.to_dense().isfinite().all() for part in parts):
                again = alone(record, saved)
                parts = torch.autograd.grad([again], leaves, [own.to(again.dtype)], allow_unused=True)
            for grads, part in zip(found, parts, strict=True):
                if part is not None:
                    grads[record] = part.to_dense()
        return [DenseGrads(grads) for grads in found]

    with untraced():  # Copies, because the call itself may not mind if they are overwritten.
        copies = [tensor.detach().clone() for tensor, _ in given.values()]
    return tap(out, rows, list(stand_ins), rule, *copies)


def _through_a_copy(call: CapturedCall) -> Tensor | None:
    """Capture an in-place call, whose result cannot be tapped where it lies."""

    def on_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = target.clone()
        call.func(copy, *args, **kwargs)
        return copy

    target = call.args[0].copy_(record_by_record(CapturedCall(on_copy, call.args, call.kwargs, call.sources)))
    return None if call.func is Tensor.__setitem__ else target


def record_by_record(call: CapturedCall) -> Any:
    """Capture any call. Its backward costs as much as one ordinary backward for each record.

    Where the result has no rows, the sources stay attached, and their guards refuse any gradient through it.
    """
    if is_in_place(call.func) and isinstance(call.args[0], Tensor):
        return call.func(*call.args, **call.kwargs) if call.sources_among(call.args[0]) else _through_a_copy(call)
    with untraced():
        stand_ins = {
            source: _StandIn.apply(source.tensor.detach(), *source.leaves(source.tracked_parameters))
            for source in call.sources.values()
        }
    result = call.run(stand_ins.__getitem__)
    if any(out.requires_grad and out.numel() and not isinstance(tag_of(out), Rows) for out in tensors_in(result)):
        # Often the records lent only a shape or a type, as in `weight.type_as(x)`.
        return call.func(*call.args, **call.kwargs)
    places = count()
    return substitute(lambda out: _tap_output(call, next(places), out, stand_ins), result)
