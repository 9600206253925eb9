"""A captured call on a part of a batch, which counts as one step of that part's treatment whatever its rule does."""

from collections.abc import Callable
from typing import Any

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.call import CapturedCall, is_in_place
from dpgrad.tracing.shares import part_of
from dpgrad.tracing.storage import shares_storage, tag_of
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.treatments import set_treatment, treatment_by_call


def capture_on_part(call: CapturedCall, capture: Callable[[], Any]) -> Any:
    """Return `capture()`, which makes `call` on a part of the model's batch. Its rule may skip the tracer."""
    if is_in_place(call.func):
        return capture()
    # A parameter is known by its identity. Any other shared tensor, such as one row of a table, is known by its values.
    parameters = {key: source for key, source in call.sources.items() if source.flipped is not None}
    name = (call.func, *(id(source.tracked_parameters[0]) for source in parameters.values()))
    operands = [tensor for tensor in call.tensors if id(tensor) not in parameters]
    numbers = [value for value in (*call.args, *call.kwargs.values()) if type(value) is float]
    with disable_torch_function(), untraced():
        treatment = treatment_by_call(name, operands, numbers)
    result = capture()
    for out in tensors_in(result):
        if part_of(tag_of(out)) is not None and not shares_storage(out, call.tensors):
            set_treatment(out, treatment)
    return result
