"""Tagging each part of a collated batch with its records, and noting what cannot be tagged."""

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
from dpgrad.data.batch_parts import Finding, Findings, Kind, Part, Path, emptied, is_collection
from dpgrad.data.no_numbers import NoScalarTensors, no_numbers
from dpgrad.data.no_tensors import NoTensors
from dpgrad.tracing.storage import fills_storage, set_tag
from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag, leading_rows

_CONCATENATED = Mixed(
    "the collate function joins the records end to end, as for graphs, and not along an axis with one row each",
    concatenated=True,
)
_NOT_TENSORS = "the collate function returns the records' values as numbers, arrays or objects, and not as tensors"
_IRREGULAR = "the collate function returns sparse or nested tensors"
_CHANGING = "the collate function returns batches that differ in structure"


class Tagger:
    """Tags the parts of one batch."""

    def __init__(self, batch: Batch, parts: list[Part], findings: Findings) -> None:
        self._batch, self._findings = batch, findings
        self._tables: dict[int, Any] = {}
        #: Whether any value has been left without a tag.
        self.opaque = False
        # What has no rows cannot carry a doubt, so the rest of the batch does.
        carriers = {part.path for part in parts if _can_carry(part, findings)}
        lists = {part.path for part in parts if part.kind is Kind.ITEMS}
        homeless = [found for path, found in findings.items() if path not in carriers and path[:-1] not in lists]
        self._doubt = homeless[0].reason if homeless else None
        if batch.size:
            batch.left = self._doubt
        else:
            offer(batch)

    def tagged(self, part: Part) -> Any:
        """Return what the training loop gets for `part`."""
        value, finding = part.value, self._findings.get(part.path)
        if part.kind is Kind.ITEMS and len(value) == self._batch.size:
            return self._tagged_items(part)
        if part.kind is Kind.PACKED and part.records == self._batch.size:
            data = self._with_tag(value.data, packed_rows(value, self._batch), finding)
            rest = (None if tensor is None else self._with_tag(tensor, self._as_constant, None) for tensor in value[1:])
            return PackedSequence._make((data, *rest))
        # With one record, `squeeze` may have removed the axis.
        has_records = part.kind is not Kind.FIXED and (part.kind is not Kind.UNKNOWN or self._batch.size == 1)
        if _is_dense(value) and (has_records or (finding and finding.certain)):
            return self._with_tag(value, self._rows(part), finding)
        self.opaque = True
        if part.kind is Kind.UNKNOWN:
            self._note_untagged(value, finding, _CHANGING)
        elif part.kind is not Kind.FIXED or finding is not None or not _is_plain_constant(value):
            self._note_untagged(value, finding)
        return value

    def emptied(self, part: Part) -> Any:
        """Return `part`, which holds two copies of a record, with no records. The copies are kept as a stand-in."""
        empty = self.tagged(part._replace(value=emptied(part)))
        if part.kind is Kind.ITEMS and type(empty) in (list, tuple) and part.value:
            empty = self._knowing_its_items(empty, part.value[0])
        if part.kind not in (Kind.FIXED, Kind.UNKNOWN):
            name = next((key for key in reversed(part.path) if isinstance(key, str)), None)
            self._batch.stand_ins.append(StandIn(name, empty, part.value, part.axis))
        return empty

    def _knowing_its_items(self, empty: Any, item: Any) -> Any:
        """Return an empty list or tuple from which torch makes a tensor of the type that items like `item` give."""
        if _is_dense(item):
            return (NoTensors if item.ndim else NoScalarTensors)(empty, item, self._batch)
        return no_numbers(empty, item) if isinstance(item, (int, np.integer, np.bool_)) else empty

    @property
    def _as_constant(self) -> Rows:
        """The tag of offsets and sizes. They count as constants, and are not taken for rows by their size."""
        return Rows(self._batch, None, guess=True)

    def _rows(self, part: Part) -> Tag:
        if part.kind is Kind.BOUNDS:
            return self._as_constant
        if self._batch.size <= 1 or part.records == self._batch.size:
            return leading_rows(self._batch, part.axis)
        return _CONCATENATED

    def _with_tag(self, tensor: Tensor, tag: Tag | None, finding: Finding | None, shared: bool = False) -> Tensor:
        """Return a tensor with the values of `tensor`, and with `tag` unless `finding` overrules it."""
        doubt = self._doubt if finding is None else finding.reason
        if finding is not None and finding.certain:
            tag = Mixed(finding.reason)
        elif doubt is not None and isinstance(tag, Rows):
            tag = tag._replace(doubt=doubt)
        # The tag covers the whole storage, which must therefore not be the dataset's.
        is_own = base_of(tensor) is None and fills_storage(tensor) and not (shared or finding or self._batch.size == 1)
        own = tensor.detach() if is_own else tensor.detach().clone()
        if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter):
            own.__class__, own.__dict__ = type(tensor), dict(vars(tensor))
        set_tag(own, tag)
        return watch(own.requires_grad_(tensor.requires_grad))

    def _tagged_items(self, part: Part) -> Any:
        """Tag the tensors in each item of a list with that item's record."""
        items = members(part.value) or {}
        if all(type(item) in SCALARS for item in items.values()):
            self.opaque = True
            self._note_untagged(part.value, self._findings.get(part.path))
            return part.value
        self._tables = shared_tables(items.values())
        changes = {
            key: self._tagged_item(item, record_rows(self._batch, record), part.path, part.path)
            for record, (key, item) in enumerate(items.items())
        }
        return replaced(part.value, changes)

    def _tagged_item(self, value: Any, rows: Rows, path: Path, root: Path) -> Any:
        """Tag what is at `path` in one record of the list at `root`."""
        finding = self._findings.get(path[: len(root) + 1]) or self._findings.get(root)
        is_table = id(value) in self._tables  # Tagging it would take a copy for each record.
        if _is_dense(value) and not is_table:
            return self._with_tag(value, rows, finding, shared=True)
        items = None if is_table else children(value)
        if not items or SCALARS.issuperset(map(type, items.values())):
            self.opaque = True
            self._note_untagged(value, finding)
            return value
        for name, hidden in (members(value) or {}).items():
            if name not in items:
                self.opaque = True
                self._note_untagged(hidden, finding)
        changed = {key: self._tagged_item(item, rows, (*path, key), root) for key, item in items.items()}
        return replaced(value, {key: item for key, item in changed.items() if item is not items[key]})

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
            batch.left = reason or (_IRREGULAR if isinstance(value, Tensor) and not _is_dense(value) else _NOT_TENSORS)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _can_carry(part: Part, findings: Findings) -> bool:
    """Return whether what was found about `part` will be noticed if `part` is used."""
    finding = findings.get(part.path)
    if part.kind in (Kind.FIXED, Kind.JOINED) and finding is not None:
        return finding.certain and _is_dense(part.value)
    return True


def _is_plain_constant(value: Any) -> bool:
    """Return whether the check of the collate function could compare `value`, which has no rows, between batches."""
    if is_collection(value):
        return not len(value)
    return (
        type(value) in SCALARS
        or isinstance(value, (np.ndarray, np.generic, torch.dtype, torch.device))
        or _is_dense(value)
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind in "US":
        return True
    if is_collection(value):
        return all(map(_is_text, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, (str, bytes))
