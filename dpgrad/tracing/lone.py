"""Tags for a *lone* record: one from a loader that never yields more than one at a time.

No operator needs a rule there. Whatever is computed from the record is that record's, unless another takes part too.
"""

from collections.abc import Callable, Sequence

from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag

_CARRIED_OVER_REMEDY = (
    "Each record's loss must be computed from that record alone, also with one record in each piece. "
    "Reset a hidden state or a cache for every record, keep no queue or running statistic of earlier records, and call "
    "backward() and optimizer.step() for every piece."
)


def is_lone(batch: Batch) -> bool:
    """Return whether `batch` is a lone record, or an empty draw of a loader that yields such."""
    return batch.size <= 1 and batch.piece is not None and batch.piece.draw.one_by_one


def needs_no_rules(batch: Batch) -> bool:
    """Return whether `batch` is lone, or stands in for an empty draw that is. Its parameters are then not captured."""
    whole = batch.whole
    return is_lone(whole if whole.fills is None else whole.fills)


def lone_rows_among(tags: Sequence[Tag | None]) -> Rows | None:
    """Return the first of `tags` that is a lone record's, if there is one."""
    for tag in tags:
        if isinstance(tag, Rows) and tag.axis is None and not tag.guess and is_lone(tag.batch):
            return tag
    return None


def carried_over(place: str) -> Mixed:
    """Return the tag of a value that `place` has computed from a lone record and from others."""
    reason = f"{place} combines a record with values that were kept from another record or batch"
    return Mixed(reason, remedy=_CARRIED_OVER_REMEDY)


def tag_with(record: Rows, tags: Sequence[Tag], where: Callable[[], str]) -> Tag:
    """Return the tag of a value that is computed from the lone `record` and from values with the private `tags`."""
    if not record.batch.size:
        return record  # An empty draw has no gradient. What a hook has kept of its stand-ins may meet it.
    for tag in tags:
        if isinstance(tag, Rows) and record.batch.join(tag.batch) is not None:
            continue
        if isinstance(tag, Mixed) and tag.remedy == _CARRIED_OVER_REMEDY:
            return tag  # It names the place where the records first met.
        return carried_over(where())
    return record
