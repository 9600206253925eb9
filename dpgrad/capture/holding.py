"""When the gradients that are pulled back from a computed source are too large to hold for every record.

In each function, `together` are all parameters of the source, and `weight` has its shape and type.
"""

from torch import Tensor

from dpgrad.capture.parameters import TrackedParameter

# A weight of fewer values would not repay the work of probing it.
_SMALLEST_PROBED = 1 << 13
# These limits count the values of pulled-back gradients over all records.
_DENSE_TABLE_LIMIT = 1 << 22
_DENSE_LIMIT = 1 << 25


def is_worth_probing(weight: Tensor, together: list[TrackedParameter]) -> bool:
    """Return whether to test if `weight` is normalised row by row: see `normalised_weights.py`.

    The number of records must play no part. The map that is read off may differ from autograd, as under a hook that
    replaces NaN, so one more record could otherwise change what all the others add.
    """
    if together[0].conventions.sharded:
        return False  # The test reads the parameter, which may no longer be whole.
    if any(tracked.looked_up for tracked in together):
        return False  # A table's gradients touch few of its rows, and the test would fill them all.
    return weight.numel() >= _SMALLEST_PROBED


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
