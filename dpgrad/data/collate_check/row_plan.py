"""Predicting the rows of a joined batch from its records' shapes, so that only a few must be collated alone.

A *plan* is learnt from the batches in which every record was collated alone. For each part it has the *formulas* that
have given every record's number of rows so far. Whatever does not go by the plan is checked in full again.
"""

from typing import Any, NamedTuple

import numpy as np

from dpgrad.data.batch_parts import Ownership, PartRows, Path
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.joined_check import Explained, Single, collated_alone, indexed_first
from dpgrad.data.collate_check.row_owners import (
    blocks_in,
    has_own_rows,
    in_record_order,
    owners_in_blocks,
    shifts_of,
    targets_of,
)
from dpgrad.data.collate_check.trials import Trials

# A plan is used once it has held for this many records.
_LEAST_EVIDENCE = 64
# A batch of up to this many records is checked in full, which costs little more.
_SMALL_BATCH = 8


class _Formula(NamedTuple):
    """A record has `factor` times as many rows as the length at `position` of its extents, or just `factor` rows."""

    position: int | None
    factor: int

    def counts(self, extents: np.ndarray) -> np.ndarray:
        lengths = np.ones(len(extents), np.int64) if self.position is None else extents[:, self.position]
        return self.factor * lengths


class _PartPlan(NamedTuple):
    formulas: frozenset[_Formula]
    #: How often its rows run through the records.
    blocks: int
    #: Whether it holds indices that have been offset, and if so, whether by one amount for each record.
    is_offset: bool
    has_one_offset: bool


class RowPlan:
    """The plan of one collate function."""

    def __init__(self) -> None:
        self._parts: dict[Path, _PartPlan] = {}
        self._bounds: frozenset[Path] = frozenset()
        #: How many extents a record has.
        self._width: int | None = None
        #: The number of records for which the plan has held, or None once it has failed.
        self._evidence: int | None = 0

    def learn(self, trials: Trials, explained: Explained) -> None:
        """Take in a batch that was checked in full."""
        ownership = explained.ownership
        if self._evidence is None or len(ownership.places) != len(trials.records):
            return  # A batch that lacks some records says nothing about those that have all.
        extents = self._extents(trials)
        is_in_order = list(ownership.places) == sorted(ownership.places)
        if extents is None or explained.others or not is_in_order or trials.draws_randomly:
            self._evidence = None
            return
        self._width = extents.shape[1]
        self._bounds = ownership.bounds
        for path, rows in ownership.parts.items():
            counts = np.bincount(rows.owners, minlength=len(extents))
            blocks = blocks_in(rows.owners, counts)
            if blocks is None:
                self._evidence = None
                return
            if counts.any():
                formulas = _formulas(counts, extents)
                self._learn_part(path, _PartPlan(formulas, blocks, bool(rows.targets), rows.has_one_offset))
        self._evidence += len(extents)

    def _learn_part(self, path: Path, new: _PartPlan) -> None:
        old = self._parts.get(path, new)
        # Equal rows can make several blocks look like one, and equal offsets can make several look like one.
        self._parts[path] = _PartPlan(
            old.formulas & new.formulas,
            max(old.blocks, new.blocks),
            old.is_offset or new.is_offset,
            old.has_one_offset and new.has_one_offset,
        )

    def _extents(self, trials: Trials) -> np.ndarray | None:
        """Return [records, extents], or None unless all records have as many extents as the earlier ones."""
        widths = {len(extents) for extents in trials.extents}
        if len(widths) != 1 or self._width not in (None, *widths):
            return None
        return np.array(trials.extents, np.int64)

    def predict(self, trials: Trials, real: Columns, spots: list[int]) -> Ownership | None:
        """Return the ownership by the plan, or None unless it holds, also for the records at `spots` alone."""
        size = len(trials.records)
        has_evidence = self._evidence is not None and self._evidence >= _LEAST_EVIDENCE
        if not has_evidence or size <= _SMALL_BATCH or real.size != size or trials.draws_randomly:
            return None
        counts_by_path = self._counts(trials, real)
        if counts_by_path is None:
            return None
        distinct = {counts.tobytes(): counts for counts in (np.ones(size, np.int64), *counts_by_path.values())}
        all_counts = list(distinct.values())

        # The last record has the largest offsets.
        singles = {}
        for place in sorted({*spots, size - 1}):
            single = collated_alone(trials, place, real, rewind=True)
            if single is None or single.shares.keys() != set(real.growing):
                return None
            singles[place] = single
        parts = {}
        for path, counts in counts_by_path.items():
            rows = self._part_rows(path, real, counts, singles, all_counts)
            if rows is None:
                return None
            parts[path] = rows
        others = [path for path in (*real.growing, *real.fixed) if path not in parts]
        if not all(self._holds(path, real, singles, all_counts) for path in others):
            return None
        if not self._holds_in_reverse(trials, real, parts):
            return None
        return Ownership(tuple(range(size)), parts, self._bounds, indexed_first(all_counts, parts))

    def _holds_in_reverse(self, trials: Trials, real: Columns, parts: dict[Path, PartRows]) -> bool:
        """Return whether the plan gives every record the same rows when the records are collated in reverse.

        That finds a rare record which is moved, or has other rows than planned, even if it is not collated alone.
        """
        size = len(trials.records)
        reverse = trials.columns(trials.records[::-1])
        if reverse is None:
            return False
        for path, rows in parts.items():
            if rows.targets:
                continue  # Offsets change with the order. Each entry is checked when it is used as an index.
            values = real.whole(path)
            reverse_values = reverse.whole(path)
            if np.shape(reverse_values) != values.shape:
                return False
            counts = np.bincount(rows.owners, minlength=size)
            reverse_owners = size - 1 - owners_in_blocks(counts[::-1], self._parts[path].blocks)
            if not same(in_record_order(values, rows.owners), in_record_order(reverse_values, reverse_owners)):
                return False
        return True

    def _counts(self, trials: Trials, real: Columns) -> dict[Path, np.ndarray] | None:
        """Return each record's number of rows in each array, if all formulas agree with each other and the batch."""
        extents = self._extents(trials)
        if extents is None:
            return None
        counts_by_path = {}
        for path, plan in self._parts.items():
            predictions = [formula.counts(extents) for formula in plan.formulas]
            if not predictions or any((other != predictions[0]).any() for other in predictions[1:]):
                return None
            counts = predictions[0]
            if path not in real.growing or counts.sum() != len(real.whole(path)) or (counts % plan.blocks).any():
                return None
            counts_by_path[path] = counts
        return counts_by_path

    def _part_rows(
        self, path: Path, real: Columns, counts: np.ndarray, singles: dict[int, Single], all_counts: list[np.ndarray]
    ) -> PartRows | None:
        """Return the planned rows of the array at `path`, if they give the `singles` their own."""
        plan = self._parts[path]
        owners = owners_in_blocks(counts, plan.blocks)
        shares = [single.shares[path] for single in singles.values()]
        if [len(share) for share in shares] != counts[list(singles)].tolist():
            return None
        is_sampled = np.isin(owners, list(singles))
        sampled_rows = real.whole(path)[is_sampled]
        if not plan.is_offset:
            return PartRows(owners) if has_own_rows(sampled_rows, shares, owners[is_sampled]) else None
        shifts = shifts_of(sampled_rows, shares, owners[is_sampled])
        targets = () if shifts is None else targets_of(shifts, owners[is_sampled], all_counts)
        return PartRows(owners, targets, plan.has_one_offset) if targets else None

    def _holds(self, path: Path, real: Columns, singles: dict[int, Single], all_counts: list[np.ndarray]) -> bool:
        """Return whether a part that has no plan of its own is right: offsets, a constant, a size or a list."""
        value = real.values_at(path)
        if path in self._bounds:
            return value[0] == 0 and any(np.array_equal(np.diff(value), counts) for counts in all_counts)
        if path in real.fixed:
            if all(real.is_constant(path, single.columns) for single in singles.values()):
                return True
            values_alone: list[Any] = [single.columns.fixed.get(path) for single in singles.values()]
            fitting = [counts for counts in all_counts if np.array_equal(counts[list(singles)], values_alone)]
            return any(value in (counts.sum(), counts.max()) for counts in fitting)
        if not isinstance(value, list):
            return False
        return all(same(value[place], single.shares[path][0], padded=True) for place, single in singles.items())


def _formulas(counts: np.ndarray, extents: np.ndarray) -> frozenset[_Formula]:
    """Return all the formulas that give records with these `extents` their `counts` of rows."""
    largest = counts.argmax()
    candidates = [_Formula(None, int(counts[largest]))]
    for position, length in enumerate(extents[largest].tolist()):
        if length:
            candidates.append(_Formula(position, int(counts[largest]) // length))
    return frozenset(formula for formula in candidates if np.array_equal(formula.counts(extents), counts))
