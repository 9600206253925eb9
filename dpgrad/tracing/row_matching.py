"""Lining up the rows of a call's inputs, for the rules in index_rules.py and joining_rules.py."""

from collections.abc import Sequence

from dpgrad.tracing.operation import Input
from dpgrad.tracing.tags import Mixed, Rows, Tag

#: A rule's answer when it finds no rows for the output. Compare with `is`. The caller chooses the tag and its reason.
UNKNOWN = Mixed("")


def input_tag(inputs: list[Input], tensor: object) -> Tag | None:
    """Return the tag that `tensor` has among `inputs`, or None if it is not one of them."""
    for given in inputs:
        if given.tensor is tensor:
            return given.tag
    return None


def join_rows(tags: Sequence[Tag | None]) -> Tag | None:
    """Return the rows that all `tags` agree on, or `UNKNOWN`. None is skipped, and is the result if nothing is left."""
    joined = None
    for tag in tags:
        if tag is None:
            continue
        if not isinstance(tag, Rows):
            return UNKNOWN
        joined = tag if joined is None else joined.join(tag)
        if joined is None:
            return UNKNOWN
    return joined


def shift_axis(tag: Tag | None, by: int) -> Tag | None:
    """Return `tag` with its row axis `by` places further right. A tag without a row axis stays as it is."""
    if isinstance(tag, Rows) and tag.axis is not None:
        return tag.on(tag.axis + by)
    return tag
