"""When the gradients that are pulled back from a computed source are too large to hold for every record.

In each function, `together` are all parameters of the source, and `weight` has its shape and type.
"""

from torch import Tensor

from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.pending import PendingGrad
from dpgrad.grad_samplers.sketched import can_sketch

# The limits count the values of pulled-back gradients over all records.
_NORMALISED_LIMIT = 1 << 18
_SKETCH_LIMIT = 1 << 21
_DENSE_TABLE_LIMIT = 1 << 22
_DENSE_LIMIT = 1 << 25
# Probing and sketching take some work for each weight, which fewer records would not repay.
_FEWEST_RECORDS = 8

#: About how many tensors of a gradient's size a pull-back has at once.
TEMPORARIES = 4


def has_gradients(tracked: TrackedParameter) -> bool:
    """Return whether another use of the parameter has given it per-record gradients already."""
    pending = tracked.parameter.grad
    return isinstance(pending, PendingGrad) and bool(pending.parts)


def is_worth_probing(weight: Tensor, together: list[TrackedParameter], records: int) -> bool:
    """Return whether to test if `weight` is normalised row by row: see `normalised_weights.py`."""
    if together[0].conventions.sharded:
        return False  # The test reads the parameter, which may no longer be whole.
    return records >= _FEWEST_RECORDS and records * weight.numel() >= _NORMALISED_LIMIT


def should_sketch(tracked: TrackedParameter, together: list[TrackedParameter], weight: Tensor, records: int) -> bool:
    """Return whether a parameter's gradients are better dropped once they are measured: see `SketchedGrads`."""
    parameter = tracked.parameter
    is_large = records >= _FEWEST_RECORDS and records * parameter.numel() > _SKETCH_LIMIT
    if not is_large or tracked.looked_up or tracked.conventions.sharded or tracked.conventions.exposed:
        return False
    # The gradients of several uses are added up record by record, so a sketch of one use would be wasted. A weight
    # that is smaller than its parameter is a piece of it, and the other pieces are usually used too.
    if has_gradients(tracked) or weight.numel() < parameter.numel():
        return False
    # The sum is pulled back during the step. By then, another optimizer could have changed the graph's weights.
    has_one_optimizer = all(other.claim() is tracked.claim() for other in together)
    return has_one_optimizer and can_sketch(parameter) and weight.dtype == parameter.dtype


def is_too_large(tracked: TrackedParameter, together: list[TrackedParameter], records: int) -> bool:
    """Return whether its gradients are better computed in chunks during the step than held for all records."""
    if tracked.conventions.sharded:
        return False  # A sharded parameter is no longer whole during the step.
    if tracked.looked_up and records * tracked.parameter.numel() > _DENSE_TABLE_LIMIT:
        return True
    # Each parameter that is computed in chunks takes two passes of its own, so this pays only if there are few.
    if len(together) > 2:
        return False
    return records * sum(other.parameter.numel() for other in together) > _DENSE_LIMIT
