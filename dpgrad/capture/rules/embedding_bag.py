"""EmbeddingBag, whose records are told apart by offsets and not by an axis."""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import embedding_bag_with_details
from dpgrad.capture.call import CapturedCall
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.embedding import lookup_grads
from dpgrad.grad_samplers.sample_grads import SampleGrads, widen
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, by_record, leading_rows, rows_with_owners
from dpgrad.tracing.tracer import untraced

_MEAN, _MAX = 1, 2


def _bag_rows(entry_tags: list[Tag | None], offsets: Tag | None, bag_of: Tensor, bags: int) -> Rows | None:
    """Return the bags' rows, if each bag can be shown to hold entries of one record."""
    known = [tag for tag in (*entry_tags, offsets) if isinstance(tag, Rows)]
    batch = known[0].batch if known else current.scope and current.scope.batch
    if not batch or (batch.size > 1 and (bags % batch.size or (not known and bags != batch.size))):
        return None
    doubt = next((tag.doubt for tag in known if tag.doubt), None)
    rows = leading_rows(batch, inner=bags // max(batch.size, 1))._replace(doubt=doubt)
    owners = rows.row_owners(bags)[bag_of.cpu()]
    for tag in entry_tags:
        if isinstance(tag, Rows):
            if not (batch.join(tag.batch) and torch.equal(tag.row_owners(len(owners)), owners)):
                return None
        elif tag is not None and not (isinstance(tag, Mixed) and tag.concatenated):
            return None
    if isinstance(offsets, Rows) and offsets.guess and offsets.axis is None:
        return rows  # The loader's offsets that include the end, which have no row for each record.
    if isinstance(offsets, Rows):
        return rows if isinstance(entry_tags[0], Rows) or rows.join(offsets) else None
    return rows if offsets is None or isinstance(entry_tags[0], Rows) else None


def embedding_bag(
    call: CapturedCall,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Capture and tag `torch.embedding_bag`. Return None if its bags cannot be traced to records."""
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    factors = [] if per_sample_weights is None else [per_sample_weights]
    with untraced():
        bags = len(offsets) - include_last_offset
        bag_of = (
            torch.bucketize(torch.arange(len(indices), device=offsets.device), offsets[:bags].contiguous(), right=True)
            - 1
        )
        rows = _bag_rows([tag_of(tensor) for tensor in (indices, *factors)], tag_of(offsets), bag_of, bags)
        if rows is None or not call.are_shared(weight):
            return None
        out, *details = embedding_bag_with_details(
            call.detach(weight), indices, offsets, scale_grad_by_freq, mode, False, per_sample_weights,
            include_last_offset, padding,
        )  # fmt: skip
        entries = rows_with_owners(rows.batch, 0, rows.row_owners(bags)[bag_of.cpu()]) or Rows(rows.batch, None)
    rows.batch.used = True
    set_tag(out, rows)
    table_size = len(weight)

    def rule(grad: Tensor, ids: Tensor, winners: Tensor, *factors: Tensor) -> list[SampleGrads]:
        grads = widen(grad)[bag_of]
        if mode in (_MEAN, _MAX):
            # A bag's gradient is shared among its entries, or among the repeats of its largest one.
            counted = (ids[:, None] == winners[bag_of] if mode == _MAX else (ids != padding)[:, None]).to(grads.dtype)
            totals = counted.new_zeros(bags, counted.shape[1]).index_add_(0, bag_of, counted)
            grads = grads * counted / totals[bag_of].clamp(min=1)
        for factor in factors:
            grads = grads * factor[:, None]
        ids = by_record(ids.long() + 1, entries) - 1
        return [lookup_grads(ids, by_record(grads, entries), table_size, padding, scale_grad_by_freq)]

    return tap(out, rows, call.sources_among(weight), rule, indices, details[2], *factors), *details
