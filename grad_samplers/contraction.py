"""Einsums in a cheap order of contraction, which opt_einsum plans once for all operands of similar shapes."""

from functools import lru_cache
from typing import NamedTuple

import opt_einsum
import torch
from torch import Tensor


class Step(NamedTuple):
    """One einsum of a plan. It takes its operands out of the list of tensors, and appends its result to that list."""

    #: Where its operands are in the list, in descending order, so that removing one does not move the others.
    positions: tuple[int, ...]
    equation: str


def contract(equation: str, *operands: Tensor) -> Tensor:
    """Return `torch.einsum(equation, *operands)`, contracting the operands in the cheapest order."""
    if len(operands) <= 2:  # there is only one order
        return torch.einsum(equation, *operands)
    rounded_shapes = tuple(_rounded_shape(operand) for operand in operands)
    tensors = list(operands)
    for step in _plan(equation, rounded_shapes):
        step_operands = [tensors.pop(position) for position in step.positions]
        tensors.append(torch.einsum(step.equation, *step_operands))
    return tensors[0]


def _rounded_shape(tensor: Tensor) -> tuple[int, ...]:
    """Round each size up to a power of two, so that Poisson batches of different sizes share a plan.

    Only a size of 1 becomes 1, which matters because such an axis broadcasts. A size of 0 becomes 2.
    """
    return tuple(1 << (size - 1).bit_length() for size in tensor.shape)


@lru_cache(maxsize=512)
def _plan(equation: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[Step, ...]:
    _, path = opt_einsum.contract_path(equation, *shapes, shapes=True)
    return tuple(Step(tuple(positions), step_equation) for positions, _, step_equation, *_ in path.contraction_list)
