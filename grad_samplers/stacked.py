"""The factors of several matrices of one shape, such as those of a transformer's blocks, taken together.

There are L matrices of shape [M, N], and each of B records has T terms for each. However large L is, their norms and
sums take the same few calls. That pays if the factors are so small that copying them costs less than a call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpgrad.grad_samplers.factored import FactoredGrads
from dpgrad.grad_samplers.linear import OuterGrads, weighted_factors
from dpgrad.grad_samplers.precision import full_precision_products


class StackedGrads(FactoredGrads):
    """The gradients of the [L, M, N] stack of the matrices, from each one's `OuterGrads`.

    The stack is one tensor like any other: a record's norm covers all L matrices, and so does the magnitude against
    which that norm is checked.
    """

    def __init__(self, layers: Sequence[OuterGrads]) -> None:
        left = torch.cat([each.left for each in layers])
        right = torch.cat([each.right for each in layers])
        self._hold(OuterGrads(left, right), len(layers))

    @classmethod
    def of_factors(cls, left: Tensor, right: Tensor) -> "StackedGrads":
        """Return the gradients whose factors are [L, B, T, M] `left` and [L, B, T, N] `right`."""
        stack = cls.__new__(cls)
        stack._hold(OuterGrads(left.flatten(0, 1), right.flatten(0, 1)), len(left))
        return stack

    def _hold(self, rows: OuterGrads, layers: int) -> None:
        #: It has L B rows: all the records of the first matrix, then those of the second, and so on.
        self.rows = rows
        self._layers = layers
        self._records = rows.left.shape[0] // layers

    @property
    def left(self) -> Tensor:
        """[L, B, T, M]"""
        return torch.unflatten(self.rows.left, 0, (self._layers, self._records))

    @property
    def right(self) -> Tensor:
        """[L, B, T, N]"""
        return torch.unflatten(self.rows.right, 0, (self._layers, self._records))

    def estimate(self) -> tuple[Tensor, Tensor]:
        squared, magnitude = self.rows.estimate()
        by_layer = (self._layers, self._records)
        return squared.view(by_layer).sum(0), magnitude.view(by_layer).sum(0)

    def contract(self, weights: Tensor) -> Tensor:
        row_weights = torch.cat([weights] * self._layers)
        return self._sum(self.rows.without_unweighted(row_weights), row_weights)

    def contract_finite(self, weights: Tensor) -> Tensor:
        return self._sum(self.rows, torch.cat([weights] * self._layers))

    def _sum(self, rows: OuterGrads, row_weights: Tensor) -> Tensor:
        left, right = weighted_factors(rows.left, rows.right, row_weights)
        _, terms, m = left.shape
        n = right.shape[2]
        count = self._records * terms
        with full_precision_products(left):
            return torch.bmm(left.reshape(self._layers, count, m).mT, right.reshape(self._layers, count, n))

    def materialize(self, records: slice = slice(None)) -> Tensor:
        left, right = self.left[:, records], self.right[:, records]
        with full_precision_products(left):
            return (left.mT @ right).transpose(0, 1)
