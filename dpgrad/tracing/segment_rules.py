"""The rule for `segment_reduce`, which reduces runs of consecutive entries along one axis, called *segments*.

It takes and returns the same as the rules in index_rules.py, whose `SELECTION_RULES` lists it.
"""

import torch
from torch import Tensor

from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.row_matching import UNKNOWN, input_tag, join_rows
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Rows, Tag, is_private, leading_rows


def segment_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `segment_reduce`, if each segment lies in one record, and no other record decides where."""
    data = call.get("data")
    axis = call.get("axis") % data.ndim
    cuts = call.get("offsets") if call.get("lengths") is None else call.get("lengths")
    rows, cuts_tag = input_tag(inputs, data), input_tag(inputs, cuts)
    if not data.numel():
        return _rows_of_empty_segments(call, cuts_tag, out)
    if not isinstance(rows, Rows) or (rows.guess and is_private(cuts_tag)):
        return UNKNOWN
    if rows.axis is None or rows.axis == axis:  # A mask may have left only one record's rows.
        return _rows_of_segments(call, rows, cuts_tag) if axis == 0 else UNKNOWN
    # The cuts have the axes of the data up to `axis`, and apply alike along those behind it.
    if rows.axis > axis:
        return rows if cuts_tag is None else UNKNOWN
    if cuts_tag is None:
        values = values_on_host(cuts)
        are_cut_alike = bool((values == values.narrow(rows.axis, 0, 1)).all())
        return rows if are_cut_alike else UNKNOWN
    return join_rows([rows, cuts_tag])


def _rows_of_empty_segments(call: Operation, cuts_tag: Tag | None, out: Tensor) -> Tag | None:
    """Return the rows of the result if a mask has left no data. Its values are all the same, so any rows hold."""
    if isinstance(cuts_tag, Rows) and call.get("lengths") is not None:
        return cuts_tag
    batch = None if current.scope is None else current.scope.batch
    return leading_rows(batch) if batch is not None and len(out) == batch.size else UNKNOWN


def _rows_of_segments(call: Operation, rows: Rows, cuts_tag: Tag | None) -> Tag | None:
    """Return the rows of the result, where the segments are cut from the records' `rows` themselves."""
    if call.get("lengths") is not None:
        lengths = values_on_host(call.get("lengths")).long()
    else:
        offsets = values_on_host(call.get("offsets")).long()
        if offsets[0] != 0:
            return UNKNOWN
        lengths = offsets.diff()
    row_owners = rows.row_owners(len(call.get("data")))
    batch = rows.batch

    def fits(segments: Rows) -> bool:
        """Return whether each row falls in a segment of its own record, if the segments belong to `segments`."""
        return torch.equal(segments.row_owners(len(lengths)).repeat_interleave(lengths), row_owners)

    if bool((lengths < 0).any()) or len(lengths) < 1:
        return UNKNOWN
    # However they were computed, cuts that only part the records from each other do not change any record's result.
    one_each = leading_rows(batch, guess=rows.guess)
    if len(lengths) == batch.size and fits(one_each):
        return one_each
    # Each record may bring the lengths of its own segments.
    if isinstance(cuts_tag, Rows) and not cuts_tag.guess and call.get("lengths") is not None:
        return cuts_tag if batch.join(cuts_tag.batch) is not None and fits(cuts_tag) else UNKNOWN
    # Other cuts must be the same in every record.
    if cuts_tag is not None or len(lengths) % batch.size != 0:
        return UNKNOWN
    by_record = lengths.view(batch.size, -1)
    several_each = leading_rows(batch, inner=by_record.shape[1], guess=rows.guess)
    return several_each if bool((by_record == by_record[0]).all()) and fits(several_each) else UNKNOWN
