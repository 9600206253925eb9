"""Whether the parts of a batch have all been treated and weighted alike, so that no record's place matters.

Records may differ for reasons of their own, as when Python loops over a record's tokens. So some comparisons are made
only between parts in which Python has seen the same: see `readings.py`.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from torch import Tensor

from dpgrad.tracing.factors import Factor, Term, with_means_as_factors
from dpgrad.tracing.origins import has_drawn_numbers
from dpgrad.tracing.shares import Share
from dpgrad.tracing.tags import Batch

# A weight may have been rounded to float32, more than once.
_ROUNDING = 1e-6


class Difference(Enum):
    """How some records have counted differently from others."""

    #: Some have no share.
    LEFT_OUT = 1
    #: Other operators or constants were applied to some, or some have more shares.
    TREATMENT = 2
    #: Their terms were multiplied by different numbers.
    WEIGHT = 3


class Alike(NamedTuple):
    """The records that are in the very same `shares`, and their `parts`, one for each share."""

    shares: list[Share]
    parts: list[Batch]


def by_record(shares: Iterable[Share], batch: Batch) -> list[Alike]:
    """Return the shares of each record of `batch`, once for all records that have the same. Some may have none."""
    of_parts = [(share, share.part) for share in shares if share.part is not None]
    indices: dict[int, list[int]] = {position: [] for position in batch.positions}
    for index, (_, part) in enumerate(of_parts):
        for position in part.positions:
            indices.setdefault(position, []).append(index)
    distinct = dict.fromkeys(map(tuple, indices.values()))
    return [Alike([of_parts[i][0] for i in own], [of_parts[i][1] for i in own]) for own in distinct]


def difference(shares: Sequence[Share], batch: Batch) -> Difference | None:
    """Return how `shares` set some records of `batch` apart, or None if they do not."""
    records = _without_empty_selections(by_record(shares, batch), batch)
    if not all(each.shares for each in records):
        return Difference.LEFT_OUT
    are_single = all(part.size == 1 for each in records for part in each.parts)
    for group in _grouped(records, _flags_read) if are_single else [records]:
        if _differ_in_treatment(group, batch):
            return Difference.TREATMENT
        if are_single:
            group = without_own_sizes(group)
        weights = [_weights(each) for each in group]
        if not all(_are_close(each, weights[0]) for each in weights):
            return Difference.WEIGHT
    return None


def _grouped(records: list[Alike], key: Callable[[Alike], Hashable]) -> list[list[Alike]]:
    groups: dict[Hashable, list[Alike]] = {}
    for each in records:
        groups.setdefault(key(each), []).append(each)
    return list(groups.values())


def _flags_read(records: Alike) -> Hashable:
    return records.parts[0].readings.flags


def _sizes(records: Alike) -> Hashable:
    return frozenset((part.size, part.readings.digest) for part in records.parts)


def _without_empty_selections(records: list[Alike], batch: Batch) -> list[Alike]:
    """Leave out the records that lack a share because a mask picked nothing of theirs. Such a sum has no tag."""
    parts_with_nothing = [part for part in batch.whole.parts if part.readings.selected_nothing]
    if not parts_with_nothing:
        return records
    with_nothing = {position for part in parts_with_nothing for position in part.positions}
    with_shares = {position for each in records for part in each.parts for position in part.positions}
    are_all_explained = with_nothing.issuperset(set(batch.positions) - with_shares)
    most = max(len(each.shares) for each in records)
    kept = []
    for each in records:
        is_explained = with_nothing.issuperset(each.parts[0].positions) if each.parts else are_all_explained
        if len(each.shares) == most or not is_explained:
            kept.append(each)
    return kept


# --- Treatments ---


def _differ_in_treatment(records: list[Alike], batch: Batch) -> bool:
    if len({len(each.shares) for each in records}) > 1:
        return True
    steps = {frozenset().union(*(share.treatment.steps for share in each.shares)) for each in records}
    digests_differ = False
    for same_sizes in _grouped(records, _sizes):
        digests = {tuple(sorted(share.treatment.digest for share in each.shares)) for each in same_sizes}
        digests_differ |= len(digests) > 1
    if len(steps) <= 1 and not digests_differ:
        return False
    if not has_drawn_numbers(batch.whole):
        return True
    # The loop may have augmented each part at random. That explains no difference from the model on.
    return len({frozenset(step for step in each if step.has_gradient) for each in steps}) > 1


# --- Weights ---


def multiplier(factor: Factor) -> float:
    """Return what `factor` multiplies by. A tensor of different values, such as weights of classes, counts as 1."""
    value = factor.value
    if isinstance(value, Tensor):
        distinct = value.unique().tolist() if value.numel() > 1 else value.flatten().tolist()
        value = distinct[0] if len(distinct) == 1 else 1
    if factor.power == 1:
        return float(value)
    return 1 / value if value else math.inf


def is_same_weight(first: float, second: float) -> bool:
    """Return whether two weights are equal but for rounding."""
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _are_close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(map(is_same_weight, first, second))


def _weights(records: Alike) -> list[float]:
    """Return the weights with which one of `records` counts, in rising order. Within a share, each is listed once."""
    weights: list[float] = []
    for share, part in zip(records.shares, records.parts, strict=True):
        own: list[float] = []
        for term in share.terms:
            weight = math.prod(map(multiplier, term.factors)) / part.size**term.means
            if not any(is_same_weight(weight, other) for other in own):
                own.append(weight)
        weights += own
    return sorted(weights)


def _factors(records: Alike) -> list[Factor]:
    return [factor for share in records.shares for term in share.terms for factor in term.factors]


def without_own_sizes(records: list[Alike]) -> list[Alike]:
    """Return single `records` without each factor that is a size of the record's own, as in `loss / len(tokens)`."""
    factors = [_factors(each) for each in records]
    if len(set(map(len, factors))) != 1:
        return records
    own_sizes: set[int] = set()
    for same_place in zip(*factors, strict=True):
        values = [factor.value for factor in same_place]
        pairs = zip(values, records, strict=True)
        are_own = all(type(value) is int and value in each.parts[0].readings.sizes for value, each in pairs)
        if are_own and len(set(values)) > 1:
            own_sizes.update(map(id, same_place))
    if not own_sizes:
        return records

    def without(term: Term) -> Term:
        return term._replace(factors=tuple(factor for factor in term.factors if id(factor) not in own_sizes))

    return [
        each._replace(shares=[share._replace(terms=tuple(map(without, share.terms))) for share in each.shares])
        for each in records
    ]


def terms_for_all(shares: Sequence[Share], batch: Batch) -> tuple[Term, ...]:
    """Return the terms that all records of `batch` have in `shares`, as if one loss had been taken on all at once.

    A factor that only some records have is left out. It is taken to come from the record itself.
    """
    records = [each for each in by_record(shares, batch) if each.shares]
    if not records:
        return ()
    are_single = all(part.size == 1 for each in records for part in each.parts)
    in_common = reduce(and_, map(_multiplier_counts, records)) if are_single else None
    typical = max(records, key=lambda each: (len(each.shares), each.parts[0].size))
    terms = []
    for share, part in zip(typical.shares, typical.parts, strict=True):
        for term in with_means_as_factors(share.terms, part.size):
            terms.append(term if in_common is None else _with_only(term, in_common))
    return tuple(terms)


def _multiplier_counts(records: Alike) -> Counter[float]:
    """Return the most times that each number multiplies one term of `records`."""
    counts = (Counter(map(multiplier, term.factors)) for share in records.shares for term in share.terms)
    return reduce(or_, counts, Counter())


def _with_only(term: Term, allowed: Counter[float]) -> Term:
    """Return `term` with each multiplier at most as often as `allowed`. A record's own size may equal the batch's."""
    left = allowed.copy()
    factors = []
    for factor in term.factors:
        number = multiplier(factor)
        if left[number] > 0:
            left[number] -= 1
            factors.append(factor)
    return term._replace(factors=tuple(factors))
