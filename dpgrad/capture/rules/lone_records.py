"""When a call on a single record may take its ordinary gradient.

That gradient is exact. But in fp16 it may overflow where a rule's would not, and on a device it gets no rounding bound.
What a record adds would then depend on whether another record goes through the same call.
"""

from dpgrad.capture.call import CapturedCall
from dpgrad.capture.rules.widened import may_use_fp16
from dpgrad.tracing.lone import needs_no_rules
from dpgrad.tracing.tags import Rows


def takes_ordinary_gradient(call: CapturedCall, rows: Rows) -> bool:
    """Return whether the ordinary gradient treats the one record of `rows` as every other batch would."""
    if needs_no_rules(rows.batch):
        return True  # No record is ever beside another.
    return all(source.tensor.is_cpu for source in call.sources.values()) and not may_use_fp16(call)
