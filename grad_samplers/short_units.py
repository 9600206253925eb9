"""The norms of privacy units that have only a few terms each, as the rows of a table give a linear layer.

Their Gram matrices are tiny, so the time goes into the calls. Units of each size take one product for each factor.
All their entries are then laid end to end, and share every other call.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dpgrad.grad_samplers.precision import full_precision_products
from dpgrad.grad_samplers.sample_grads import distrust_huge
from dpgrad.grad_samplers.units import Units

#: With more terms in a unit, its products outweigh the calls, and its entries are too many to add up one by one.
MOST_TERMS = 32


def short_unit_estimate(left: Tensor, right: Tensor, units: Units) -> tuple[Tensor, Tensor]:
    """Return `FactoredGrads.estimate` for `units`, from their rows' [L, B, T, M] and [L, B, T, N] factors on a CPU."""
    owners, diagonal, diagonal_owners = _entries(units, terms=left.shape[2])
    left_grams, right_grams = _grams(left, units), _grams(right, units)
    left_lengths, right_lengths = left_grams.index_select(1, diagonal), right_grams.index_select(1, diagonal)
    distrust_huge(left_lengths)
    distrust_huge(right_lengths)
    squared, magnitude = left.new_zeros(2, len(units))
    squared.index_add_(0, owners, left_grams.mul_(right_grams).sum(0))
    magnitude.index_add_(0, diagonal_owners, left_lengths.mul_(right_lengths).sum(0))
    return squared, magnitude


def _grams(factor: Tensor, units: Units) -> Tensor:
    """Return [L, entries]: for each of the L layers, all units' Gram matrices end to end."""
    layers, _, terms, width = factor.shape
    row_counts = [equal.rows.stop - equal.rows.start for equal in units.by_size]
    grams = []
    with full_precision_products(factor):
        for equal, rows in zip(units.by_size, factor.split_with_sizes(row_counts, 1), strict=True):
            vectors = rows.reshape(-1, equal.size * terms, width)
            grams.append(torch.bmm(vectors, vectors.mT).view(layers, -1))
    return torch.cat(grams, 1)


@lru_cache(maxsize=4)  # A piece's layers ask with the same units.
def _entries(units: Units, terms: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unit of each entry of `_grams`, the places of the entries on a diagonal, and the unit of those."""
    sides = np.array(units.sizes, dtype=np.int64) * terms
    owners = np.repeat(np.arange(len(units)), sides**2)
    first_entries = np.cumsum(sides**2) - sides**2
    place_in_matrix = np.arange(len(owners)) - first_entries[owners]
    (diagonal,) = np.nonzero(place_in_matrix % (sides[owners] + 1) == 0)
    return torch.from_numpy(owners), torch.from_numpy(diagonal), torch.from_numpy(owners[diagonal])
