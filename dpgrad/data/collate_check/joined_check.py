"""Checking a batch in which a record may have any number of rows, and finding the record of each row.

Every record is collated alone. That gives its number of rows in each part, and the values to look for in the batch.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from dpgrad.data.batch_parts import Ownership, PartRows, Path
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.replays import groups_of, with_others_replaced
from dpgrad.data.collate_check.row_owners import has_own_rows, owners_by_value, shifts_of, targets_of, usual_owners
from dpgrad.data.collate_check.trials import Trials


class Explained(NamedTuple):
    """What is known of a batch's rows."""

    ownership: Ownership
    #: The parts that do not hold just what the records give them alone.
    others: set[Path]


class Single(NamedTuple):
    """What a record gets alone."""

    columns: Columns
    #: Its rows or items in each part that grows.
    shares: dict[Path, Any]


def collated_alone(trials: Trials, place: int, real: Columns, rewind: bool) -> Single | None:
    """Return what the record at `place` gets without the others, or None if the function fails on it."""
    record = trials.records[place]
    single = trials.columns([record], rewind, size=1)
    if single is not None and _has_axes_of(single, real):
        return Single(single, {path: single.values_at(path) for path in single.growing})
    # Many functions squeeze or refuse a batch of one.
    pair = trials.columns([record, record], rewind=False, size=2)
    return None if pair is None else Single(pair, {path: pair.first_half(path) for path in pair.growing})


def indexed_first(all_counts: list[np.ndarray], parts: dict[Path, PartRows]) -> tuple[np.ndarray, ...]:
    """Return `all_counts`, starting with those of the rows that an index among `parts` points into.

    If two parts have the same total by chance, a new tensor of that size more likely goes with the indexed one.
    """
    indexed = {id(counts) for rows in parts.values() for counts in rows.targets}
    return tuple(sorted(all_counts, key=lambda counts: id(counts) not in indexed))


class JoinedCheck:
    """The check of the real batch, `value`."""

    def __init__(self, trials: Trials, value: Any) -> None:
        assert trials.layout is not None
        self._trials = trials
        any_size = Columns(trials.layout, value, trials.records)
        #: What each record gets alone, by its place. Records that the function leaves out are missing.
        self._alone: dict[int, dict[Path, Any]] = {}
        self._singles: list[Columns] = []
        for place in range(len(trials.records)):
            # Each record goes on from the random state that the last one left, as in a function that loops over them.
            single = collated_alone(trials, place, any_size, rewind=place == 0)
            if single is not None and any(len(share) for share in single.shares.values()):
                self._alone[place] = single.shares
                self._singles.append(single.columns)
        self._real = Columns(trials.layout, value, trials.records, size=len(self._alone))

    @property
    def has_several_rows(self) -> bool:
        """Whether some record has more than one row in some part."""
        for shares in self._alone.values():
            if any(len(share) > 1 for path, share in shares.items() if path not in self._real.bounds):
                return True
        return False

    def explained(self) -> Explained | None:
        """Return the record of each row, in all the parts that pass. Return None if all records fail alone."""
        if not self._alone:
            has_no_rows = self._real.growing and not any(len(self._real.whole(path)) for path in self._real.growing)
            return Explained(Ownership((), {}, frozenset(), ()), others=set()) if has_no_rows else None
        given_order = list(self._alone)
        explained = self._explained_in_order(given_order, by_value=False)
        unexplained = [path for path in self._arrays if path in explained.others]
        if not unexplained:
            return explained
        # The function may have sorted the records, or their rows.
        attempts = [self._explained_in_order(given_order, by_value=True)]
        order = self._order_by_offsets() or self._order_of_records(unexplained)
        if order is not None and order != given_order:
            attempts.insert(0, self._explained_in_order(order, by_value=True))
        return min(attempts, key=lambda attempt: len(attempt.others))

    @cached_property
    def _arrays(self) -> list[Path]:
        """The parts that are arrays, those first whose rows are the least likely to be equal by chance."""
        real = self._real
        paths = [path for path in real.growing if isinstance(real.whole(path), np.ndarray)]
        return sorted(paths, key=lambda path: (real.whole(path).dtype.kind != "f", -real.whole(path).size))

    def _shares(self, path: Path, order: list[int]) -> list[Any] | None:
        """Return what each record has at `path` alone, or None unless that is the real part's type for all."""
        shares = [self._alone[place].get(path) for place in order]
        kind = type(self._real.whole(path))
        return shares if all(isinstance(share, kind) for share in shares) else None

    def _order_by_offsets(self) -> list[int] | None:
        """Return the records' places in the order of the segments that a vector of offsets marks, if one fits.

        Without the offsets, a short bag of tokens can be mistaken for the start of another.
        """
        real = self._real
        joined_arrays = [path for path in self._arrays if path in real.joined]
        for offsets_path, path in product(real.offsets, joined_arrays):
            order = self._order_of_segments(offsets_path, path)
            if order is not None:
                return order
        return None

    def _order_of_segments(self, offsets_path: Path, path: Path) -> list[int] | None:
        """Return the place of the record that each segment of the part at `path` is, or None if some is no record."""
        real = self._real
        rows = real.joined[path]
        places = list(self._alone)
        shares = self._shares(path, places)
        if shares is None:
            return None
        places_by_values: dict[bytes, list[int]] = defaultdict(list)
        for place, share in zip(places, shares, strict=True):
            places_by_values[share.astype(rows.dtype).tobytes()].append(place)

        def fitting_parts(row: int, place: int) -> int:
            """Return how many of the other parts, such as the labels, have that record's value in `row`."""
            alone = self._alone[place]
            others = [other for other in real.rows if other != offsets_path and len(alone.get(other, ()))]
            return sum(same(real.rows[other][row], alone[other][0], padded=True) for other in others)

        order = []
        for row, (start, end) in enumerate(pairwise(real.offsets[offsets_path])):
            candidates = places_by_values[rows[start:end].tobytes()]
            if not candidates:
                return None
            order.append(max(candidates, key=partial(fitting_parts, row)))
            candidates.remove(order[-1])
        return order if len(order) == len(places) else None

    def _order_of_records(self, paths: list[Path]) -> list[int] | None:
        """Return the records' places in the order in which they first appear in one of the parts at `paths`."""
        places = list(self._alone)
        for path in paths:
            rows = self._real.values_at(path)
            shares = self._shares(path, places)
            if shares is None or _counts(shares).sum() != len(rows):
                continue
            owners = owners_by_value(rows, shares)
            if owners is not None:
                records = dict.fromkeys([*owners.tolist(), *range(len(places))])
                return [places[record] for record in records]
        return None

    def _explained_in_order(self, order: list[int], by_value: bool) -> Explained:
        """Explain each part, with the records numbered in `order`. With `by_value`, rows may lie anywhere."""
        real = self._real
        shares_by_path = {path: shares for path in real.growing if (shares := self._shares(path, order)) is not None}
        all_counts = [np.ones(len(order), np.int64)]
        all_counts += [_counts(shares) for path, shares in shares_by_path.items() if path not in real.bounds]
        all_counts = list({counts.tobytes(): counts for counts in all_counts}.values())

        parts: dict[Path, PartRows] = {}
        bounds = set()
        for path in self._arrays:
            shares = shares_by_path.get(path)
            if shares is None:
                continue
            may_be_bounds = path in real.bounds or len(order) > 1  # One record's integers could be anything.
            if may_be_bounds and _are_bounds(real.values_at(path), shares):
                bounds.add(path)
            elif path not in real.bounds and _counts(shares).sum() == len(real.whole(path)):
                found = self._part_rows(path, shares, order, list(parts.values()), all_counts, by_value)
                if found is not None:
                    parts[path] = found

        others = {*real.growing, *real.fixed} - bounds - parts.keys()
        others -= {path for path, shares in shares_by_path.items() if _are_items_in_order(real.whole(path), shares)}
        others -= {path for path in real.fixed if self._is_constant_or_size(path, all_counts)}
        ownership = Ownership(tuple(order), parts, frozenset(bounds), indexed_first(all_counts, parts))
        return Explained(ownership, others)

    def _part_rows(
        self,
        path: Path,
        shares: list[np.ndarray],
        order: list[int],
        found: list[PartRows],
        all_counts: list[np.ndarray],
        by_value: bool,
    ) -> PartRows | None:
        """Return the rows of the array at `path`. Those already `found` for other parts are tried first."""
        rows = self._real.whole(path)
        counts = _counts(shares)
        candidates = list(_likely_owners(counts, found))
        for owners in candidates:
            if has_own_rows(rows, shares, owners):
                return PartRows(owners, self._targets_of_first_record(path, shares, order, all_counts))
        for owners in candidates:
            shifts = shifts_of(rows, shares, owners)
            targets = () if shifts is None else targets_of(shifts, owners, all_counts)
            if shifts is not None and targets:
                return PartRows(owners, targets, has_one_offset=shifts.shape[1] == 1)
        if not by_value:
            return None
        looked_up = owners_by_value(rows, shares)
        if looked_up is not None and has_own_rows(rows, shares, looked_up):
            return PartRows(looked_up)
        if self._trials.draws_randomly and self._depends_on_chance(path):
            for owners in candidates:
                if self._stays_in_replays(path, np.array(order)[owners]):
                    return PartRows(owners)
        return None

    def _targets_of_first_record(
        self, path: Path, shares: list[np.ndarray], order: list[int], all_counts: list[np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        """Return the targets of indices that only one record has, whose offset may be 0. Two copies of it show them."""
        (records_with_rows,) = _counts(shares).nonzero()
        if len(records_with_rows) != 1 or self._real.whole(path).dtype.kind != "i":
            return ()
        record = int(records_with_rows[0])
        pair = self._trials.columns([self._trials.records[order[record]]] * 2, size=2)
        own = shares[record]
        twice = None if pair is None else pair.whole(path)
        if twice is None or twice.shape != (2 * len(own), *own.shape[1:]):
            return ()
        shifts = np.unique(twice[len(own) :] - own)
        return tuple(counts for counts in all_counts if counts[record] and counts[record] in shifts)

    # --- Parts that depend on random numbers ---

    def _depends_on_chance(self, path: Path) -> bool:
        """Return whether the part at `path` comes out differently with new random numbers."""
        self._trials.finish()
        fresh = self._trials.columns(self._trials.records, rewind=False, size=self._real.size)
        return fresh is not None and not same(fresh.whole(path), self._real.whole(path))

    @cached_property
    def _replays(self) -> list[tuple[set[int], Columns | None]]:
        """For each group of places, the batch in which those records are kept and the others replaced."""
        records = self._trials.records
        replays = []
        for kept in groups_of(len(records)):
            replaced = with_others_replaced(records, kept, keep_shapes=True)
            replays.append((kept, self._trials.columns(replaced, size=self._real.size)))
        return replays

    def _stays_in_replays(self, path: Path, place_of_row: np.ndarray) -> bool:
        """Return whether each row at `path` stays as it is while other records than its owner are replaced."""
        rows = self._real.whole(path)
        for kept, replay in self._replays:
            replayed = None if replay is None else replay.whole(path)
            if replayed is None or replayed.shape != rows.shape:
                return False
            is_kept = np.isin(place_of_row, list(kept))
            if not same(rows[is_kept], replayed[is_kept]):
                return False
        return True

    # --- Parts without rows ---

    def _is_constant_or_size(self, path: Path, all_counts: list[np.ndarray]) -> bool:
        """Return whether a part without rows tells no more than the shapes do, as a graph's `num_nodes` does."""
        real = self._real
        if all(real.is_constant(path, single) for single in self._singles):
            return True
        value = real.fixed[path]
        values_alone: list[Any] = [single.fixed.get(path) for single in self._singles]
        if not all(isinstance(each, np.ndarray) and each.shape == () for each in (value, *values_alone)):
            return False
        for counts in all_counts:
            if sorted(counts) == sorted(values_alone) and value in (counts.sum(), counts.max()):
                return True
        return False


def _has_axes_of(single: Columns, real: Columns) -> bool:
    """Return whether no array in the batch of one record has lost an axis."""
    for path in real.growing:
        if isinstance(real.whole(path), np.ndarray) and np.ndim(single.whole(path)) != real.whole(path).ndim:
            return False
    return True


def _counts(shares: list[Any]) -> np.ndarray:
    return np.array([len(share) for share in shares], np.int64)


def _likely_owners(counts: np.ndarray, found: list[PartRows]) -> Iterator[np.ndarray]:
    """Yield the owners to try. Labels often fit several, so those of a part with as many rows come first."""
    seen = set()
    like_others = [part.owners for part in found if np.array_equal(np.bincount(part.owners, None, len(counts)), counts)]
    for owners in (*like_others, *usual_owners(counts)):
        if owners.tobytes() not in seen:
            seen.add(owners.tobytes())
            yield owners


def _are_bounds(values: np.ndarray, shares: list[np.ndarray]) -> bool:
    """Return whether `values` say where each of the records' segments starts, and where the last one ends."""
    if any(each.ndim != 1 or each.dtype.kind != "i" or not len(each) or each[0] != 0 for each in (values, *shares)):
        return False
    lengths = np.concatenate([np.diff(share) for share in shares])
    return bool(len(lengths)) and np.array_equal(np.diff(values), lengths)


def _are_items_in_order(items: Any, shares: list[Any]) -> bool:
    """Return whether `items` is a list that has each record's one item, in order."""
    if not isinstance(items, list) or len(items) != len(shares) or any(len(share) != 1 for share in shares):
        return False
    return all(same(item, share[0], padded=True) for item, share in zip(items, shares, strict=True))
