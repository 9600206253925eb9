"""Tagging each part of a collated batch with its records, and noting what cannot be tagged.

The tracer follows the records from these tags on. Only dense and sparse tensors can have one. If other values of the
records reach the training loop, the batch notes why, and a step that may have used them is reported as unchecked.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import SCALARS, children, members, replaced, shared_tables
from dpgrad._base.torch_private import base_of
from dpgrad.capture.stand_ins import StandIn, offer, packed_rows, record_rows
from dpgrad.capture.traced_tensors import watch
from dpgrad.data.batch_parts import (
    Finding,
    Findings,
    Kind,
    Ownership,
    Part,
    PartRows,
    Path,
    can_be_tagged,
    emptied,
    is_collection,
    is_dense,
    is_irregular,
)
from dpgrad.data.no_numbers import NoScalarTensors, no_numbers
from dpgrad.data.no_tensors import NoTensors
from dpgrad.tracing.joined_rows import joined_rows, offsets_into
from dpgrad.tracing.remedies import ONE_BY_ONE, ONE_BY_ONE_FOR_TOTALS
from dpgrad.tracing.storage import fills_storage, set_tag
from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag, leading_rows

_COLLATE_REMEDY = (
    "Compute each record's values in the dataset, from that record and public data alone. Mixup and CutMix across the "
    "batch really couple the records, and one record in each piece would turn them off rather than fix them. "
    f"For anything else: {ONE_BY_ONE_FOR_TOTALS}"
)
_CONCATENATED = Mixed(
    "the collate function joins the records end to end, in rows that are not those which each record gets alone",
    concatenated=True,
    remedy=f"Compute each record's rows in the dataset, and have the collate function only join them. {ONE_BY_ONE}",
)
_NOT_TENSORS = "the collate function returns the records' values as numbers, arrays or objects, and not as tensors"
_IRREGULAR = "the collate function returns nested tensors, or sparse ones that cannot be checked"
_CHANGING = "the collate function returns batches that differ in structure"


class Tagger:
    """Tags the parts of one batch, in the light of what the check of the collate function found."""

    def __init__(self, batch: Batch, parts: list[Part], findings: Findings, ownership: Ownership | None) -> None:
        self._batch = batch
        self._findings = findings
        #: The parts of a joined batch whose rows are known. In an empty draw, these are the rows of the stand-ins.
        self._joined = {} if ownership is None else ownership.parts
        self._bounds = frozenset() if ownership is None else ownership.bounds
        if ownership is not None:
            batch.row_counts = tuple(map(torch.from_numpy, ownership.row_counts))
        #: The large tables that the records of the list being tagged share, by `id`.
        self._tables: dict[int, Any] = {}
        #: Whether any value has been left without a tag.
        self.opaque = False
        #: Why every part is in doubt, if it is.
        self._doubt = _doubt_about_whole_batch(parts, findings)
        if batch.size:
            batch.left = self._doubt
        else:
            offer(batch)

    def tagged(self, part: Part) -> Any:
        """Return what the training loop gets for `part`."""
        value = part.value
        finding = self._findings.get(part.path)
        if part.kind is Kind.ITEMS and len(value) == self._batch.size:
            return self._tagged_items(part)
        if part.kind is Kind.PACKED and (part.records == self._batch.size or self._has_known_owners(part)):
            return self._tagged_packed(part, finding)

        mixes_records = finding is not None and finding.certain
        if can_be_tagged(value) and (self._has_records(part) or mixes_records):
            return self._with_tag(value, self._tag_for(part), finding)

        self.opaque = True
        is_harmless_constant = part.kind is Kind.FIXED and finding is None and _is_plain_constant(value)
        if part.kind is Kind.UNKNOWN:
            self._note_untagged(value, finding, _CHANGING)
        elif not is_harmless_constant:
            self._note_untagged(value, finding)
        return value

    def emptied(self, part: Part) -> Any:
        """Return what the training loop gets for `part` in an empty draw.

        The part holds two copies of a record. They are cut out, and kept as a stand-in for the model to run on.
        """
        empty = self.tagged(part._replace(value=emptied(part)))
        if part.kind is Kind.ITEMS and type(empty) in (list, tuple) and part.value:
            empty = self._with_item_type(empty, part.value[0])
        if part.kind not in (Kind.FIXED, Kind.UNKNOWN):
            stand_in = StandIn(_last_name_in(part.path), empty, part.value, part.axis, *self._owners_and_doubt(part))
            self._batch.stand_ins.append(stand_in)
        return empty

    def _owners_and_doubt(self, part: Part) -> tuple[Tensor | None, str | None]:
        """Return the record of each row of a joined `part` and the doubt about those rows, or None for each."""
        rows = self._joined.get(part.path)
        return (None, None) if rows is None else (torch.from_numpy(rows.owners), _doubt_about_offsets(rows))

    def _with_item_type(self, empty: Any, item: Any) -> Any:
        """Return an empty list or tuple from which torch makes a tensor of the type that items like `item` give."""
        if is_dense(item):
            empty_class = NoTensors if item.ndim else NoScalarTensors
            return empty_class(empty, item, self._batch)
        if isinstance(item, (int, np.integer, np.bool_)):
            return no_numbers(empty, item)
        return empty

    def _has_known_owners(self, part: Part) -> bool:
        """Return whether the record of each row of `part` is known, however many rows it has."""
        return self._batch.size == 1 or part.path in self._joined

    def _has_records(self, part: Part) -> bool:
        """Return whether `part` is known to hold the records' values."""
        if part.kind is Kind.UNKNOWN:
            # With one record, `squeeze` may have removed the axis that the layout expects.
            return self._batch.size == 1
        return part.kind is not Kind.FIXED

    def _constant_tag(self) -> Rows:
        """Return the tag of offsets and sizes. They count as constants, and are not taken for rows by their size."""
        return Rows(self._batch, None, guess=True)

    def _tag_for(self, part: Part) -> Tag | None:
        """Return the tag that a dense tensor gets if nothing was found wrong with it."""
        if part.kind is Kind.BOUNDS or part.path in self._bounds:
            return self._constant_tag()
        if self._batch.size > 1 and part.path in self._joined:
            part_rows = self._joined[part.path]
            rows = joined_rows(self._batch, part.axis, torch.from_numpy(part_rows.owners))
            return None if rows is None else rows.doubted(_doubt_about_offsets(part_rows))
        if self._batch.size <= 1 or part.records == self._batch.size:
            return leading_rows(self._batch, part.axis)
        return _CONCATENATED

    def _with_tag(self, tensor: Tensor, tag: Tag | None, finding: Finding | None, in_record: bool = False) -> Tensor:
        """Return a tensor with the values of `tensor`, and with `tag` unless `finding` overrules it.

        `in_record` says that `tensor` is inside an item of a list of records.
        """
        doubt = self._doubt if finding is None else finding.reason
        if finding is not None and finding.certain:
            tag = Mixed(finding.reason, remedy=_COLLATE_REMEDY)
        elif doubt is not None and isinstance(tag, Rows):
            tag = tag._replace(doubt=doubt)

        # A tag covers the whole storage, so a tensor is copied if the dataset or anything else may share its memory.
        owns_storage = base_of(tensor) is None and fills_storage(tensor)
        may_be_shared = in_record or finding is not None or self._batch.size == 1 or not is_dense(tensor)
        tagged = tensor.detach()
        if may_be_shared or not owns_storage:
            tagged = tagged.clone()
            if is_dense(tensor) and tensor.is_cpu and tensor.is_pinned():
                tagged = tagged.pin_memory()  # Or else an upload with `non_blocking` would block.

        is_custom_subclass = type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter)
        if is_custom_subclass:
            tagged.__class__ = type(tensor)
            tagged.__dict__ = dict(vars(tensor))
        set_tag(tagged, tag)
        return watch(tagged.requires_grad_(tensor.requires_grad))

    def _tagged_packed(self, part: Part, finding: Finding | None) -> PackedSequence:
        """Tag the data of a packed sequence with its records, and its sizes and indices as constants."""
        batch = self._batch
        packed = part.value
        sequence_owners, _ = self._owners_and_doubt(part)
        rows = packed_rows(packed, batch, sequence_owners)
        # Its data has any number of rows for each record, which makes the batch a joined one.
        batch.row_counts = batch.row_counts or ()
        if rows is not None and batch.size > 1:
            batch.row_counts += (torch.bincount(rows.row_owners(len(packed.data)), minlength=batch.size),)
        fields: list[Tensor | None] = [self._with_tag(packed.data, rows, finding)]
        for tensor in packed[1:]:
            fields.append(None if tensor is None else self._with_tag(tensor, self._constant_tag(), None))
        return PackedSequence._make(fields)

    def _tagged_items(self, part: Part) -> Any:
        """Tag the tensors in each item of a list with that item's record."""
        items = members(part.value) or {}
        if all(type(item) in SCALARS for item in items.values()):
            self.opaque = True
            self._note_untagged(part.value, self._findings.get(part.path))
            return part.value
        self._tables = shared_tables(items.values())
        changes = {}
        for record, (key, item) in enumerate(items.items()):
            rows = record_rows(self._batch, record)
            changes[key] = self._tagged_item(item, rows, part.path, keys=())
        return replaced(part.value, changes)

    def _tagged_item(self, value: Any, rows: Rows, list_path: Path, keys: Path) -> Any:
        """Tag the tensors in `value`, to which `keys` lead within one record of the list at `list_path`."""
        # A finding is about one field of the records, or about the whole list.
        field_path = (*list_path, *keys[:1])
        finding = self._findings.get(field_path) or self._findings.get(list_path)
        is_table = id(value) in self._tables  # Tagging it would take a copy for each record.
        if is_dense(value) and not is_table:
            return self._with_tag(value, rows, finding, in_record=True)

        items = None if is_table else children(value)
        if not items or SCALARS.issuperset(map(type, items.values())):
            self.opaque = True
            self._note_untagged(value, finding)
            return value
        # `children` leaves out an object's attributes that lead to no tensor. They still reach the training loop.
        for name, attribute in (members(value) or {}).items():
            if name not in items:
                self.opaque = True
                self._note_untagged(attribute, finding)
        changes = {}
        for key, item in items.items():
            tagged = self._tagged_item(item, rows, list_path, (*keys, key))
            if tagged is not item:
                changes[key] = tagged
        return replaced(value, changes)

    def _note_untagged(self, value: Any, finding: Finding | None, reason: str | None = None) -> None:
        """Note that `value` holds something of the records, and reaches the training loop without a tag."""
        batch = self._batch
        if not batch.size or value is None:
            return
        if finding is not None:
            batch.left = finding.reason
        elif _is_text(value):
            batch.has_text = True
        elif batch.left is None:
            usual_reason = _IRREGULAR if is_irregular(value) else _NOT_TENSORS
            batch.left = reason or usual_reason


def _doubt_about_offsets(rows: PartRows) -> str | None:
    """Return the doubt about a part with these `rows`, if it holds indices that have been offset."""
    if not rows.targets:
        return None
    return offsets_into(tuple(map(torch.from_numpy, rows.targets)), rows.has_one_offset)


def _doubt_about_whole_batch(parts: list[Part], findings: Findings) -> str | None:
    """Return the reason of the first finding that cannot be put on its own part, and so goes on all the others."""
    carriers = {part.path for part in parts if _can_carry(part, findings.get(part.path))}
    lists_of_records = {part.path for part in parts if part.kind is Kind.ITEMS}
    for path, finding in findings.items():
        is_field_of_records = path[:-1] in lists_of_records
        if path not in carriers and not is_field_of_records:
            return finding.reason
    return None


def _can_carry(part: Part, finding: Finding | None) -> bool:
    """Return whether a `finding` about `part` will be noticed if `part` is used."""
    if part.kind in (Kind.FIXED, Kind.JOINED) and finding is not None:
        # Such a part gets no `Rows` tag to hold a doubt. It can only be tagged as `Mixed`.
        return finding.certain and is_dense(part.value)
    return True


def _last_name_in(path: Path) -> str | None:
    """Return the innermost key or attribute of `path` that is a string."""
    for key in reversed(path):
        if isinstance(key, str):
            return key
    return None


def _is_plain_constant(value: Any) -> bool:
    """Return whether the check of the collate function could compare `value`, which has no rows, between batches."""
    if is_collection(value):
        return len(value) == 0
    return (
        type(value) in SCALARS
        or isinstance(value, (np.ndarray, np.generic, torch.dtype, torch.device, type))
        or is_dense(value)
    )


def _is_text(value: Any) -> bool:
    """Return whether `value` holds nothing but strings, bytes and None."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "US":
        return True
    if is_collection(value):
        items = value.values() if isinstance(value, Mapping) else value
        return all(_is_text(item) for item in items)
    return value is None or isinstance(value, (str, bytes))
