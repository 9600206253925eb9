"""A layer's call on a single record in fp16, whose gradients are computed in float32.

With several records, a layer's rule adds each one's terms up in float32. A single record's ordinary gradient would be
in fp16, and could overflow. Whether a record is dropped would then depend on whether another goes through the call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import substitute
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.call import CapturedCall, run_uncaptured
from dpgrad.capture.second_order import SecondOrder
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, widen
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Rows, by_record
from dpgrad.tracing.tracer import untraced


class _Position(int):
    """A placeholder for a tensor: its position among those that the tap has saved."""


def may_use_fp16(call: CapturedCall) -> bool:
    """Return whether the ordinary gradient of one of the call's sources may be computed in fp16."""
    for source in call.sources.values():
        kind = source.tensor.device.type
        is_lowered = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is torch.float16
        if is_lowered or source.tensor.dtype is torch.float16:
            return True
    return False


def capture_widened(call: CapturedCall, rows: Rows) -> Any:
    """Capture a call that has one result and draws no random numbers. The backward pass makes it again in float32."""
    func = call.func
    positions = {id(tensor): position for position, tensor in enumerate(call.tensors)}
    template = substitute(lambda tensor: _Position(positions[id(tensor)]), (call.args, tuple(call.kwargs.items())))
    source_positions = [positions[key] for key in call.sources]

    def run_again(saved: Sequence[Tensor], leaf_positions: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Return the call's result in float32, and the arguments at `leaf_positions`, which it gives gradients."""
        tensors = [widen(tensor).detach() if tensor.is_floating_point() else tensor for tensor in saved]
        leaves = [tensors[position].requires_grad_() for position in leaf_positions]
        args, keyword_items = _filled(template, tensors)
        return func(*args, **dict(keyword_items)), leaves

    def record_grads(result: Tensor, leaves: list[Tensor], grad: Tensor) -> list[SampleGrads]:
        grads = torch.autograd.grad([result], leaves, [grad.to(result.dtype)], materialize_grads=True)
        return [DenseGrads(by_record(each.detach().to_dense(), rows)) for each in grads]

    def rule(grad: Tensor, *saved: Tensor) -> list[SampleGrads]:
        with torch.enable_grad(), untraced(), disable_torch_function():
            out, leaves = run_again(saved, source_positions)
            return record_grads(out, leaves, grad)

    def derivative(position: int, direction: Tensor, grad: Tensor, *saved: Tensor) -> list[SampleGrads]:
        with torch.enable_grad(), untraced(), disable_torch_function():
            out, (x, *leaves) = run_again(saved, [position, *source_positions])
            # If only a bias is trained, the input's gradient has a history through `grad` alone.
            grad = grad.to(out.dtype).detach().requires_grad_()
            (input_grad,) = torch.autograd.grad([out], [x], [grad], create_graph=True)
            return record_grads(input_grad, leaves, direction)

    # Inputs and running statistics are copied, because the call's own backward may allow them to be overwritten.
    # A source is too large to copy. Through `.data`, a later lookup with `max_norm` may still rescale it.
    with untraced():
        saved = [tensor.data if call.source_of(tensor) else tensor.clone() for tensor in call.tensors]
    out = call.run()
    if tag_of(out) is None:  # It is a view of a source, as `table[index]` is for a single index, and must remain one.
        return run_uncaptured(call)
    sources = list(call.sources.values())
    return tap(out, rows, sources, rule, *saved, second_order=SecondOrder(len(sources), derivative))


def _filled(template: Any, tensors: list[Tensor]) -> Any:
    """Return `template` with one of the `tensors` in place of each `_Position`."""
    if type(template) in (list, tuple):
        return type(template)(_filled(item, tensors) for item in template)
    return tensors[template] if isinstance(template, _Position) else template
