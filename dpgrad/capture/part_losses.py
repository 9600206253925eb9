"""Judging a step whose backward passes took their losses from chunks or single records of its batch.

No one pass can be judged alone. Together they must have counted every record alike, and must add up to the mean or the
sum that `loss_reduction` declares.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.pending import PendingGrad
from dpgrad.tracing.factors import Factor, Term, with_means_as_factors
from dpgrad.tracing.likeness import Difference, by_record, difference, is_same_weight, multiplier, terms_for_all
from dpgrad.tracing.remarks import unchecked
from dpgrad.tracing.shares import Share
from dpgrad.tracing.tags import Batch

_REMARKS = {
    Difference.LEFT_OUT: unchecked(
        "the loss is taken from records that were picked by their place in the batch, and leaves the others out"
    ),
    Difference.TREATMENT: unchecked(
        "the loss adds up records that were treated in different ways, or that count more often than others, by their "
        "place in the batch"
    ),
    Difference.WEIGHT: unchecked(
        "the loss adds up chunks or records with different weights, by their place in the batch (multiply each "
        "chunk's mean by len(chunk) / len(batch), or add up sums)"
    ),
}
_SCALED_BY_CHUNK = unchecked(
    "the model scales its loss by a number that follows the size of the chunk (have it return the plain mean or sum "
    "over the records)"
)


class Verdict(NamedTuple):
    """What a step must do about its losses on parts."""

    #: What the report must say.
    remark: str | None = None
    #: What to multiply each record's gradient by, so that all count alike.
    corrections: Sequence[float] | None = None


def judge_parts(pending: Mapping[TrackedParameter, PendingGrad], batch: Batch | None) -> Verdict:
    """Return the verdict on the `pending` gradients of a step on `batch`."""
    if batch is None or batch.part_of is not None or not batch.parts or batch.size < 2:
        return Verdict()
    all_passes = {each: tracked.conventions for tracked, grad in pending.items() for each in grad.passes or [None]}
    passes = {each: conventions for each, conventions in all_passes.items() if each is not None and each.shares}
    shares = [share for each in passes for share in each.shares if share.part is not None]
    if not shares:
        return Verdict()
    if _scales_follow_chunk_size(batch):
        return Verdict(_SCALED_BY_CHUNK)
    conventions = next(iter(passes.values()))
    terms_of_whole = [term for each in passes for share in each.shares if share.part is None for term in share.terms]

    found = difference(shares, batch)
    corrections = None
    terms = None if found else terms_for_all(shares, batch)
    if found is Difference.WEIGHT and conventions.loss_reduction == "mean":
        # A correction is for the record's whole gradient, so all of that must have come through its chunk's loss.
        has_other_losses = terms_of_whole or len(passes) < len(all_passes)
        corrected = None if has_other_losses else _as_mean_over_records(shares, batch)
        if corrected is not None:
            corrections, terms = corrected
    if terms is None:
        assert found is not None
        return Verdict(_REMARKS[found])
    if batch.piece is None:
        return Verdict(None, corrections)
    check = conventions.reduction_check
    remark = check.complaint((*terms, *terms_of_whole), batch, conventions.loss_reduction)
    chunk_count = len(by_record(shares, batch))
    # If records are also handled one at a time, a single record's divisor may be a size of its own.
    has_only_chunks = 1 < chunk_count == len(batch.parts) < batch.size
    if conventions.loss_reduction == "mean" and has_only_chunks:
        remark = remark or check.chunk_count.complaint_about_chunks(terms, batch.size, chunk_count)
    return Verdict(remark, corrections)


def _scales_follow_chunk_size(batch: Batch) -> bool:
    """Return whether a model that takes lists has scaled its loss by other numbers for chunks of other sizes."""
    by_size: dict[int, set[float]] = {}
    for part in batch.parts:
        by_size.setdefault(part.size, set()).update(part.readings.loss_scales)
    for smaller, larger in combinations(sorted(by_size), 2):
        only_smaller, only_larger = by_size[smaller] - by_size[larger], by_size[larger] - by_size[smaller]
        if smaller > 1 and only_smaller and only_larger:
            return True
        # A single record's scales may be its own, so they count only if the size explains the difference.
        for first, second in product(only_smaller, only_larger):
            if is_same_weight(first, second * larger) or is_same_weight(first, second / larger):
                return True
    return False


def _as_mean_over_records(shares: list[Share], batch: Batch) -> tuple[list[float], tuple[Term, ...]] | None:
    """Return the corrections that turn the mean of K chunks' means into the mean over the records, and its terms.

    In a chunk of n records, each has the weight 1 / (n K), where it should have 1 / B. Return None for any other loss.
    """
    records = by_record(shares, batch)
    if not all(len(set(each.parts)) == 1 for each in records):
        return None
    # Equal products could be chance. So each chunk must have both divisions, and the very same factors besides.
    constants = []
    for each in records:
        terms = [term for share in each.shares for term in with_means_as_factors(share.terms, each.parts[0].size)]
        own = [_without_divisions(term, (each.parts[0].size, len(records))) for term in terms]
        if None in own:
            return None
        constants.append(set(own))
    if any(each != constants[0] for each in constants):
        return None

    corrections = [1.0] * batch.size
    for each in records:
        chunk = each.parts[0]
        for position in chunk.positions:
            corrections[position] = chunk.size * len(records) / batch.size
    return corrections, tuple(Term(1, tuple(Factor(value, 1) for value in each or ())) for each in constants[0])


def _without_divisions(term: Term, divisors: Sequence[int]) -> tuple[float, ...] | None:
    """Return what else `term` is multiplied by, or None unless it is divided by each of `divisors`."""
    multipliers = [multiplier(factor) for factor in term.factors]
    for divisor in divisors:
        found = next((each for each in multipliers if is_same_weight(each, 1 / divisor)), None)
        if found is not None:
            multipliers.remove(found)
        elif divisor != 1:
            return None
    return tuple(sorted(each for each in multipliers if each != 1))
