"""Noticing a loss that is divided by a fixed number of chunks, as in `for chunk in x.chunk(2): loss / 2`.

That is the true number in every batch but one of a single record, which then counts half as much as any other. No one
batch shows it, so the weights of such batches are compared.
"""

import math

from torch import Tensor

from dpgrad.tracing.factors import Term, Terms
from dpgrad.tracing.likeness import is_same_weight, multiplier
from dpgrad.tracing.remarks import unchecked

_FIXED_COUNT = unchecked(
    "the loss is divided by a fixed number of chunks even if a batch is too small for so many, which gives its record "
    "less weight than others (divide by len(chunks))"
)


class ChunkCountCheck:
    """Follows how much a record has counted in one model's mean losses."""

    def __init__(self) -> None:
        #: Its weight in the latest batch of one record, or zero before there is one.
        self._alone = 0.0
        #: Its weight in the latest batch of several chunks, divided by their number.
        self._over_count = 0.0

    def complaint_about_one_record(self, terms: Terms) -> str | None:
        """Return the report's remark, if any, after a loss with `terms` on a batch of one record."""
        self._alone = max(map(_weight, terms), default=0)
        return self._complaint()

    def complaint_about_chunks(self, terms: Terms, size: int, count: int) -> str | None:
        """Return the report's remark, if any, after a mean loss with `terms` on `size` records in `count` chunks."""
        weights = [_weight(term) if term.means else _weight(term) * size for term in terms]
        self._over_count = max(weights, default=0) / count
        return self._complaint()

    def _complaint(self) -> str | None:
        return _FIXED_COUNT if self._alone > 0 and is_same_weight(self._alone, self._over_count) else None


def _weight(term: Term) -> float:
    """Return the product of the plain numbers that `term` is multiplied by."""
    return abs(math.prod(multiplier(factor) for factor in term.factors if not isinstance(factor.value, Tensor)))
