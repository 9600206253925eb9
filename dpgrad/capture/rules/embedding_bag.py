"""EmbeddingBag, whose records are told apart by offsets and not by an axis.

Its input is one flat list of *entries*, each an index with an optional weight. `offsets` says where each *bag* of
entries starts, and the output has a row for each bag.
"""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.devices import upload
from dpgrad._base.torch_private import embedding_bag_with_details
from dpgrad.capture.call import CapturedCall
from dpgrad.capture.rules.layers import ids_by_record
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.embedding import lookup_grads
from dpgrad.grad_samplers.sample_grads import SampleGrads, widen
from dpgrad.tracing.joined_rows import Offsets, owners_of_counts
from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag, by_record, leading_rows, rows_with_owners
from dpgrad.tracing.tracer import untraced

# The values of `torch.embedding_bag`'s `mode`. The sum is 0.
_MEAN = 1
_MAX = 2


def _bag_of_each_entry(offsets: Tensor, entries: int, bags: int) -> Tensor:
    """Return the number of the bag that each entry is in."""
    positions = torch.arange(entries, device=offsets.device)
    starts = offsets[:bags].contiguous()
    return torch.bucketize(positions, starts, right=True) - 1


def _batch_of_bags(known_rows: list[Rows], bags: int) -> Batch | None:
    """Return the batch whose records have an equal share of the bags each, or None if there is no such batch."""
    if known_rows:
        batch = known_rows[0].batch
        return batch if batch.size <= 1 or bags % batch.size == 0 else None
    # No argument has rows, so only one bag for each of the model's records is accepted.
    if current.scope is None or current.scope.batch is None:
        return None
    batch = current.scope.batch
    return batch if batch.size <= 1 or bags == batch.size else None


def _bag_rows(entry_tags: list[Tag | None], offsets_tag: Tag | None, bag_of: Tensor, bags: int) -> Rows | None:
    """Return the bags' rows if each bag can be shown to hold entries of one record, and otherwise None.

    `entry_tags` are the tags of the indices and, if there are any, of their weights. `bag_of` is on the CPU.
    """
    known_rows = [tag for tag in (*entry_tags, offsets_tag) if isinstance(tag, Rows)]
    doubt = next((tag.doubt for tag in known_rows if tag.doubt and not _are_offsets(tag, offsets_tag)), None)
    joined_rows = _joined_bag_rows(entry_tags, offsets_tag, bag_of, bags)
    if joined_rows is not None:
        return joined_rows.doubted(doubt)
    batch = _batch_of_bags(known_rows, bags)
    if batch is None:
        return None
    bags_per_record = bags // max(batch.size, 1)
    rows = leading_rows(batch, inner=bags_per_record).doubted(doubt)

    entry_owners = rows.row_owners(bags)[bag_of]
    if not all(_fits_owners(tag, batch, entry_owners) for tag in entry_tags):
        return None
    # Indices with rows have just been checked entry by entry. For others, tagged offsets must fit the records.
    if isinstance(entry_tags[0], Rows) or offsets_tag is None:
        return rows
    if not isinstance(offsets_tag, Rows):
        return None
    if offsets_tag.guess and offsets_tag.axis is None:
        return rows  # The loader's offsets that include the end, which have no row for each record.
    return None if rows.join(offsets_tag) is None else rows


def _joined_bag_rows(entry_tags: list[Tag | None], offsets_tag: Tag | None, bag_of: Tensor, bags: int) -> Rows | None:
    """Do `_bag_rows` for a joined batch, whose records have as many bags as they have rows in one of its parts."""
    ids_tag = entry_tags[0]
    if not isinstance(ids_tag, Rows) or ids_tag.batch.size < 2 or ids_tag.batch.row_counts is None:
        return None
    batch = ids_tag.batch
    if isinstance(offsets_tag, Rows) and offsets_tag.batch is batch and not offsets_tag.guess:
        candidates = [offsets_tag.row_owners(bags)]
    else:
        candidates = [owners_of_counts(counts) for counts in ids_tag.batch.row_counts if counts.sum() == bags]
    for owners in candidates:
        if all(_fits_owners(tag, batch, owners[bag_of]) for tag in entry_tags):
            return rows_with_owners(batch, 0, owners)
    return None


def _are_offsets(rows: Rows, offsets_tag: Tag | None) -> bool:
    """Return whether the only doubt about `rows` is that they are offsets, which is how the call uses them."""
    return rows is offsets_tag and isinstance(rows.doubt, Offsets)


def _fits_owners(tag: Tag | None, batch: Batch, entry_owners: Tensor) -> bool:
    """Return whether entries with `tag` can come from the records of `batch` that `entry_owners` names."""
    if isinstance(tag, Rows):
        return batch.join(tag.batch) is not None and torch.equal(tag.row_owners(len(entry_owners)), entry_owners)
    return tag is None or (isinstance(tag, Mixed) and tag.concatenated)


def _shared_within_bags(grads: Tensor, takes_part: Tensor, bag_of: Tensor, bags: int) -> Tensor:
    """Return the entries' `grads`, with each bag's divided equally among its entries for which `takes_part` is True."""
    counted = takes_part.to(grads.dtype)
    counts = counted.new_zeros(bags, counted.shape[1]).index_add_(0, bag_of, counted)
    return grads * counted / counts[bag_of].clamp(min=1)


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
    entry_tensors = [indices] if per_sample_weights is None else [indices, per_sample_weights]
    with untraced():
        bags = len(offsets) - 1 if include_last_offset else len(offsets)
        bag_on_host = _bag_of_each_entry(values_on_host(offsets), len(indices), bags)
        bag_of = upload(bag_on_host, offsets.device)
        rows = _bag_rows([tag_of(tensor) for tensor in entry_tensors], tag_of(offsets), bag_on_host, bags)
        if rows is None or not call.are_shared(weight):
            return None
        out, offset_to_bag, bag_sizes, max_indices = embedding_bag_with_details(
            call.detach(weight),
            indices,
            offsets,
            scale_grad_by_freq,
            mode,
            False,  # sparse
            per_sample_weights,
            include_last_offset,
            padding,
        )
        entry_owners = rows.row_owners(bags)[bag_on_host]
        entry_rows = rows_with_owners(rows.batch, 0, entry_owners)
        if entry_rows is None:  # There are no entries.
            entry_rows = Rows(rows.batch, None)
    rows.batch.used = True
    set_tag(out, rows)
    table_size = len(weight)

    def rule(grad: Tensor, max_ids: Tensor, ids: Tensor, entry_weights: Tensor | None = None) -> list[SampleGrads]:
        grads = widen(grad)[bag_of]  # Each entry starts with its bag's gradient.
        if mode == _MEAN:
            is_not_padding = (ids != padding)[:, None]
            grads = _shared_within_bags(grads, is_not_padding, bag_of, bags)
        elif mode == _MAX:
            # In each column, the id with the largest value gets the gradient. It may be in the bag more than once.
            is_largest = ids[:, None] == max_ids[bag_of]
            grads = _shared_within_bags(grads, is_largest, bag_of, bags)
        if entry_weights is not None:
            grads = grads * entry_weights[:, None]
        ids = ids_by_record(ids, entry_rows)
        return [lookup_grads(ids, by_record(grads, entry_rows), table_size, padding, scale_grad_by_freq)]

    out = tap(out, rows, call.sources_among(weight), rule, max_indices, *entry_tensors)
    return out, offset_to_bag, bag_sizes, max_indices
