"""Einsums and matrix products in which a source is one of the operands."""

import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpgrad.capture.call import CapturedCall, rows_of
from dpgrad.capture.rules.broadcasts import row_leader
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.contraction import contract
from dpgrad.grad_samplers.linear import matrix_grads
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads
from dpgrad.tracing.tags import Rows, by_record

Operand = tuple[str, Tensor]


def _spell_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str, str]:
    """Return each operand's letters and the result's, without ellipses, and one letter that none of them uses."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    widths = [operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)]
    dots = spare[1 : 1 + max(widths)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    terms = [term.replace("...", dots[len(dots) - width :]) for term, width in zip(terms, widths, strict=True)]
    return terms, result.replace("...", dots), spare[0]


def _outer(term: str, first: Operand, second: Operand, factored: bool) -> SampleGrads | None:
    """Return a matrix's gradients in factors, if one of its axes is on each of two [B, ...] tensors."""
    for (left_term, left), (right_term, right) in ((first, second), (second, first)):
        common = left_term.replace(term[0], "")
        if (
            len(common) == len(left_term) - 1
            and sorted(common + term[1]) == sorted(right_term)
            and term[1] not in common
        ):
            left = left.permute([left_term.index(letter) for letter in common + term[0]])
            right = right.permute([right_term.index(letter) for letter in common + term[1]])
            if left.shape[:-1] == right.shape[:-1]:
                return matrix_grads(left, right, factored=factored)
    return None


def _tap_product(call: CapturedCall, equation: str, operands: Sequence[Tensor], bias: Any = None) -> Tensor | None:
    terms, result, record = _spell_out(equation, operands)
    leader = row_leader(operands)
    rows = rows_of(leader)
    if rows is None or any(len(set(term)) < len(term) for term in terms) or not call.shared(bias):
        return None
    letter = next(term[rows.axis or 0] for term, operand in zip(terms, operands, strict=True) if operand is leader)
    places = [place for place, operand in enumerate(operands) if call.among(operand)]
    long = [
        letter in term and operand.shape[term.index(letter)] > 1 for term, operand in zip(terms, operands, strict=True)
    ]
    if letter not in result or any(long[place] for place in places):
        return None
    sources, biases = call.among(*operands), call.among(bias)
    # Copied, so that the rule keeps no operand alive.
    shapes = [operand.shape for operand in operands]

    def split(term: str, tensor: Tensor, rows: Rows = rows) -> Operand:
        return record + term, by_record(tensor, rows.on(term.index(letter)))

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        dtype = torch.float64 if grad.dtype == torch.float64 else torch.float32
        given = [
            split(t, x.to(dtype)) if has else (t, x.to(dtype)) for t, x, has in zip(terms, saved, long, strict=True)
        ]
        upstream = split(result, grad.to(dtype))
        for place, source in zip(places, sources, strict=True):
            others, term, shape = [upstream, *given[:place], *given[place + 1 :]], terms[place], shapes[place]
            if len(others) == 2 and len(term) == 2 and min(shape) > 1:
                outer = _outer(term, others[0], others[1], source.tracked_parameters[0].looked_up)
                if outer is not None and outer.materialize(slice(0)).shape[1:] == shape:
                    yield outer
                    continue
            inputs = ",".join(letters for letters, _ in others)
            kept = "".join(axis for axis, size in zip(term, shape, strict=True) if size > 1 and axis in inputs)
            grads = contract(f"{inputs}->{record}{kept}", *[tensor for _, tensor in others])
            sizes = [grads.shape[1 + kept.index(axis)] if axis in kept else 1 for axis in term]
            yield DenseGrads(grads.reshape(len(grads), *sizes).expand(-1, *shape))
        for _ in biases:
            yield DenseGrads(contract(f"{upstream[0]}->{record}{result[-1]}", upstream[1]))

    return tap(call.run(), rows, sources + biases, rule, *operands)


def _einsum(call: CapturedCall, equation: Any, *operands: Any) -> Tensor | None:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    return _tap_product(call, equation, operands) if isinstance(equation, str) else None


def _matmul(call: CapturedCall, *args: Tensor, **named: Tensor) -> Tensor | None:
    if named:
        return None
    left, right = args[:: -1 if call.func is Tensor.__rmatmul__ else 1]
    i, k = "i" * (left.ndim > 1), "k" * (right.ndim > 1)
    return _tap_product(call, f"...{i}j,...j{k}->...{i}{k}", (left, right))


def _bilinear(call: CapturedCall, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    return _tap_product(call, "...i,...j,kij->...k", (input1, input2, weight), bias)


def _tensordot(call: CapturedCall, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor | None:
    if isinstance(dims, Tensor):
        return None
    pairs = zip(range(-dims, 0), range(dims), strict=True) if isinstance(dims, int) else zip(*dims, strict=True)
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for first, second in pairs:
        right[second] = left[first]
    result = [letter for letter in left + right if (letter in left) != (letter in right)]
    return _tap_product(call, f"{''.join(left)},{''.join(right)}->{''.join(result)}", (a, b))


def _inner(call: CapturedCall, input: Tensor, other: Tensor) -> Tensor | None:
    return _tensordot(call, input, other, ([-1], [-1])) if input.ndim and other.ndim else None


PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    torch.einsum: _einsum,
    torch.bilinear: _bilinear,
    torch.tensordot: _tensordot,
    **dict.fromkeys((torch.inner, Tensor.inner), _inner),
    **{getattr(owner, name): _matmul for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "mv")},
    Tensor.__matmul__: _matmul,
    Tensor.__rmatmul__: _matmul,
}
