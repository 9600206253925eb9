"""When the gradients that are pulled back from a computed source are too large to hold for every record.

In each function, `together` are all parameters of the source, and `weight` has its shape and type.
"""

from torch import Tensor

from dpgrad.capture.parameters import TrackedParameter

# The limits count the values of pulled-back gradients over all records.
_NORMALISED_LIMIT = 1 << 18
_DENSE_TABLE_LIMIT = 1 << 22
_DENSE_LIMIT = 1 << 25
# Probing takes some work for each weight, which fewer records would not repay.
_FEWEST_RECORDS = 8


def is_worth_probing(weight: Tensor, together: list[TrackedParameter], records: int) -> bool:
    """Return whether to test if `weight` is normalised row by row: see `normalised_weights.py`."""
    if together[0].conventions.sharded:
        return False  # The test reads the parameter, which may no longer be whole.
    if any(tracked.looked_up for tracked in together):
        return False  # A table's gradients touch few of its rows, and the test would fill them all.
    return records >= _FEWEST_RECORDS and records * weight.numel() >= _NORMALISED_LIMIT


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
