"""Cutting a draw of privacy units into pieces that split no unit, and saying which rows of a piece are each unit's."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dpgrad.errors import InvalidArgumentError
from dpgrad.mechanisms.unit_sampling import DatasetUnits


class UnitRows(NamedTuple):
    """Which rows of a piece belong together. It does not say which units they are."""

    #: The name of the privacy unit.
    name: str
    #: How many rows each unit has. None if the collate function has moved or dropped rows, and they were not found.
    sizes: list[int] | None
    #: The rows of the first unit, then those of the second, and so on. None if that is the order that they are in.
    order: list[int] | None = None


def unit_rows(units: DatasetUnits, indices: list[int], places: Sequence[int] | None, records: int) -> UnitRows:
    """Return the units of a piece whose rows are the dataset's at `indices`.

    The collated batch has so many `records`. Its i-th is the one at `indices[places[i]]`, or with no `places`, the one
    at `indices[i]`.
    """
    if records != len(indices if places is None else places):
        return UnitRows(units.name, sizes=None)
    if places is None:
        return UnitRows(units.name, _unit_sizes(units, indices))
    order = sorted(range(records), key=places.__getitem__)
    sizes = _unit_sizes(units, [indices[places[row]] for row in order])
    return UnitRows(units.name, sizes, None if order == list(range(records)) else order)


def _unit_sizes(units: DatasetUnits, indices: list[int]) -> list[int]:
    """Return how many of the rows `indices` each unit has. A unit's rows must be adjacent."""
    return list(Counter(units.owners[indices].tolist()).values())


def check_unit_fits(units: DatasetUnits, max_physical_batch_size: int, piece_size: int) -> None:
    """Raise unless every unit fits in a piece. `piece_size` is what padding leaves of `max_physical_batch_size`."""
    if units.most_taken <= piece_size:
        return
    limit = f"max_physical_batch_size is {max_physical_batch_size}"
    if piece_size < max_physical_batch_size:
        limit += f", which pad_to_multiple_of rounds down to {piece_size}"
    remedy = f"Raise that, or give the PrivacyUnit max_rows={piece_size}."
    if piece_size == 1:  # That is how a model without rules trains, so the user may not be able to raise it.
        remedy += (
            f" Or make all rows of one {units.name} one item of the dataset, which the collate function joins with "
            "torch.cat, and give the PrivacyUnit an id for each item."
        )
    raise InvalidArgumentError(
        f"One {units.name} has up to {units.most_taken} rows in a step, which are clipped together and so must be in "
        f"one piece, but {limit}. {remedy}"
    )


def count_pieces(units: DatasetUnits, indices: list[int], limit: int) -> int:
    """Return how many pieces of at most `limit` rows a draw needs. An empty draw is one piece."""
    return len(_piece_sizes(_unit_sizes(units, indices), limit))


def pieces_of_units(
    units: DatasetUnits, indices: list[int], count: int, limit: int, block_size: int
) -> list[list[int]]:
    """Return a draw's `indices` in `count` pieces of whole units, each with at most `limit` rows.

    The largest piece is made as small as it can be, in blocks of `block_size`, so that the pieces are about even.
    """
    if count == 1:
        return [indices]
    sizes = _unit_sizes(units, indices)
    blocks_of_largest = math.ceil(max(sizes, default=1) / block_size)
    limits = range(blocks_of_largest * block_size, limit + 1, block_size)
    least = bisect_left(limits, True, key=lambda each: len(_piece_sizes(sizes, each)) <= count)
    piece_sizes = _piece_sizes(sizes, limits[least])
    # Another rank of a sharded model may need more pieces than this one has units for.
    pieces: list[list[int]] = [[] for _ in range(count - len(piece_sizes))]
    start = 0
    for size in piece_sizes:
        pieces.append(indices[start : start + size])
        start += size
    return pieces


def _piece_sizes(unit_sizes: list[int], limit: int) -> list[int]:
    """Return the number of rows in each piece, if each takes units in order for as long as they fit in `limit`."""
    pieces = [0]
    for size in unit_sizes:
        if pieces[-1] + size > limit:
            pieces.append(0)
        pieces[-1] += size
    return pieces
