"""Finding which record each row of a joined part came from, given the rows that each record gets alone.

*Owners* are a vector with the record of each row. They are accepted only if they give every record the rows that it has
alone, in the same order. Equal rows may leave a choice, and then any choice is right: each record has its own values.

Throughout, `rows` is a part of the real batch with its rows on axis 0, and `alone` has that part for each record.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dpgrad.data.collate_check.columns import in_a_corner, same

# The most blocks that are tried. Any more are found by `owners_by_value`.
_MOST_BLOCKS = 16


def owners_in_blocks(counts: np.ndarray, blocks: int) -> np.ndarray:
    """Return the owners of `blocks` runs through the records, such as all chosen answers and then all rejected ones."""
    one_block = np.repeat(np.arange(len(counts)), counts // blocks)
    return np.tile(one_block, blocks)


def usual_owners(counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the usual ways to lay out records that have `counts` rows, starting with one record after another."""
    common_factor = int(np.gcd.reduce(counts))
    for blocks in range(1, _MOST_BLOCKS + 1):
        if blocks == 1 or (common_factor and common_factor % blocks == 0):
            yield owners_in_blocks(counts, blocks)


def blocks_in(owners: np.ndarray, counts: np.ndarray) -> int | None:
    """Return in how many equal blocks `owners` run through the records, or None if they are laid out otherwise."""
    for blocks in range(1, _MOST_BLOCKS + 1):
        if np.array_equal(owners_in_blocks(counts, blocks), owners):
            return blocks
    return None


def in_record_order(rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return the first record's rows, then the second's, and so on."""
    return rows[owners.argsort(kind="stable")]


def has_own_rows(rows: np.ndarray, alone: list[np.ndarray], owners: np.ndarray) -> bool:
    """Return whether `owners` give each record the rows that it has alone, up to rounding and padding."""
    by_record = in_record_order(rows, owners)
    with_rows = [own for own in alone if len(own)]
    if not with_rows:
        return True
    if all(own.shape[1:] == rows.shape[1:] for own in with_rows):
        return same(by_record, np.concatenate(with_rows))
    # Position ids go on counting in their padding. That tells nothing about the others if all rows are the same.
    are_all_equal = bool((rows == rows[0]).all())
    rows_alone = (row for own in with_rows for row in own)
    for row, row_alone in zip(by_record, rows_alone, strict=True):
        if not same(row, row_alone, padded=True) and not (are_all_equal and in_a_corner(row, row_alone)):
            return False
    return True


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Return where each record's rows start, if records with `counts` rows are laid end to end."""
    return counts.cumsum() - counts


def shifts_of(rows: np.ndarray, alone: list[np.ndarray], owners: np.ndarray) -> np.ndarray | None:
    """Return what has been added to each row, as to a graph's edges: [rows, columns that differ from each other].

    Return None if the rows cannot be subtracted.
    """
    with_rows = [own for own in alone if len(own)]
    if rows.dtype.kind not in "iuf" or not rows.size or any(own.shape[1:] != rows.shape[1:] for own in with_rows):
        return None
    shifts = rows.astype(np.float64)
    shifts[owners.argsort(kind="stable")] -= np.concatenate(with_rows)
    shifts = shifts.reshape(len(rows), -1)
    if (shifts == shifts[:, :1]).all():
        return shifts[:, :1]
    return np.unique(shifts, axis=1)


def targets_of(shifts: np.ndarray, owners: np.ndarray, all_counts: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return those of `all_counts` whose starts have been added to a part, or none if anything else has been added."""
    targets = []
    for column in shifts.T:
        if not column.any():
            continue
        fitting = [counts for counts in all_counts if np.array_equal(starts_of(counts)[owners], column)]
        if not fitting:
            return ()
        targets += fitting
    return tuple(targets)


def owners_by_value(rows: np.ndarray, alone: list[np.ndarray]) -> np.ndarray | None:
    """Return likely owners for rows in any order, as after sorting, by looking each one up. The caller tests them."""
    if not rows.size:
        return None
    is_padded = any(len(own) and own.shape[1:] != rows.shape[1:] for own in alone)
    # Padding is at the end or at the start of most rows.
    flat = rows.reshape(len(rows), -1)
    fills = [_most_common(flat[:, -1]), _most_common(flat[:, 0])] if is_padded else [None]
    for fill in fills:
        keys = [_key(row, fill) for row in rows]
        keys_alone = [[_key(row, fill) for row in own.astype(rows.dtype)] for own in alone]
        owners = _deal_out(keys, keys_alone)
        if owners is not None:
            return owners
    return None


def _most_common(values: np.ndarray) -> np.generic:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


def _key(row: np.ndarray, fill: np.generic | None) -> bytes:
    """Return the values of `row` without its padding."""
    return row.tobytes() if fill is None else row[row != fill].tobytes()


def _deal_out(keys: list[bytes], keys_alone: list[list[bytes]]) -> np.ndarray | None:
    """Give each row to a record whose next row it equals. Return None if there is no such record."""
    taken = [0] * len(keys_alone)
    waiting_for: dict[bytes, list[int]] = defaultdict(list)
    for record, own in enumerate(keys_alone):
        if own:
            waiting_for[own[0]].append(record)

    def run_length(record: int, start: int) -> int:
        """Return for how many rows, from `start` on, the batch goes on as `record` does."""
        length = 0
        for own_key in keys_alone[record][taken[record] :]:
            if start + length == len(keys) or keys[start + length] != own_key:
                break
            length += 1
        return length

    owners: list[int] = []
    for position, key in enumerate(keys):
        candidates = waiting_for[key]
        if not candidates:
            return None
        if owners and owners[-1] in candidates:
            record = owners[-1]
        else:
            runs = [run_length(candidate, position) for candidate in candidates]
            record = candidates[runs.index(max(runs))]
        candidates.remove(record)
        owners.append(record)
        taken[record] += 1
        if taken[record] < len(keys_alone[record]):
            waiting_for[keys_alone[record][taken[record]]].append(record)
    return np.array(owners, dtype=np.int64)
