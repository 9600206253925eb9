"""Einsums and matrix products in which a source is one of the operands.

Each call is written as an einsum. An operand's gradient is then another einsum, of the output's gradient and the other
operands, and one more letter keeps the records apart in it. A *term* is the letters that name one tensor's axes.
"""

import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.capture.autocasting import as_multiplied, with_casts
from dpgrad.capture.call import CapturedCall, rows_of, rows_or_record_of
from dpgrad.capture.rules.broadcasts import row_leader
from dpgrad.capture.second_order import SecondOrder
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.contraction import contract
from dpgrad.grad_samplers.linear import matrix_grads
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, wide_type, widen
from dpgrad.tracing.tags import Rows, by_record


class _Operand(NamedTuple):
    term: str
    tensor: Tensor

    def permuted_to(self, term: str) -> Tensor:
        """Return the tensor with its axes in the order of `term`."""
        return self.tensor.permute([self.term.index(letter) for letter in term])


def _spell_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str, str]:
    """Return each operand's term and the result's, with letters for ellipses, and a letter that none of them uses."""
    inputs, arrow, result_term = equation.replace(" ", "").partition("->")
    if not arrow:
        # In einsum's implicit form, the result has the letters that occur once, in alphabetical order.
        single_letters = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
        result_term = "..." + "".join(sorted(single_letters))

    written_terms = inputs.split(",")
    ellipsis_widths = []
    for term, operand in zip(written_terms, operands, strict=True):
        named_axes = len(term.replace("...", ""))
        ellipsis_widths.append(operand.ndim - named_axes)

    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    ellipsis_letters = unused[1 : 1 + max(ellipsis_widths)]
    terms = []
    for term, width in zip(written_terms, ellipsis_widths, strict=True):
        # Broadcasting lines up the last axes, so a shorter ellipsis gets the last letters.
        last_letters = ellipsis_letters[len(ellipsis_letters) - width :]
        terms.append(term.replace("...", last_letters))
    return terms, result_term.replace("...", ellipsis_letters), unused[0]


def _outer_product_grads(term: str, first: _Operand, second: _Operand, factored: bool) -> SampleGrads | None:
    """Return a matrix's gradients as outer products of two [B, ...] operands, or None if they are not such products.

    They are if each operand has one of the two axes in the matrix's `term`, and all their other axes are the same.
    """
    row_letter = term[0]
    column_letter = term[1]
    for left, right in ((first, second), (second, first)):
        if left.term.count(row_letter) != 1:
            continue
        common = left.term.replace(row_letter, "")
        if column_letter in common or sorted(common + column_letter) != sorted(right.term):
            continue
        left_factor = left.permuted_to(common + row_letter)
        right_factor = right.permuted_to(common + column_letter)
        if left_factor.shape[:-1] == right_factor.shape[:-1]:
            return matrix_grads(left_factor, right_factor, factored=factored)
    return None


def _operand_grads(
    term: str, shape: torch.Size, others: list[_Operand], record_letter: str, factored: bool
) -> SampleGrads:
    """Return the per-record gradients of the operand with `term` and `shape`.

    `others` are the output's gradient and the remaining operands. `factored` is as for `matrix_grads`.
    """
    is_matrix = len(term) == 2 and min(shape) > 1
    if is_matrix and len(others) == 2 and not others[0].tensor.is_complex():  # Factors are real.
        outer = _outer_product_grads(term, others[0], others[1], factored)
        # Materialising no record is a free way to learn the gradients' shape.
        if outer is not None and outer.materialize(slice(0)).shape[1:] == shape:
            return outer

    inputs = ",".join(other.term for other in others)
    dtype = wide_type(others[0].tensor)
    # An axis of size 1 was broadcast, so it is summed over. Along an axis that no other tensor has, the gradient is
    # constant.
    kept = "".join(letter for letter, size in zip(term, shape, strict=True) if size > 1 and letter in inputs)
    grads = contract(f"{inputs}->{record_letter}{kept}", *[other.tensor.to(dtype) for other in others])
    kept_sizes = dict(zip(kept, grads.shape[1:], strict=True))
    sizes = [kept_sizes.get(letter, 1) for letter in term]
    return DenseGrads(grads.reshape(len(grads), *sizes).expand(-1, *shape))


class _Split(NamedTuple):
    """How the records divide a product."""

    #: The operand whose rows the result has.
    leader: Tensor
    rows: Rows
    #: The letter of the row axis, or None if the whole product belongs to one record.
    letter: str | None
    #: For each operand, whether it is divided among the records. The others are shared.
    has_rows: list[bool]


def _split_of(terms: list[str], result_term: str, operands: Sequence[Tensor]) -> _Split | None:
    """Return how the records divide a product, or None if its result does not keep them apart."""
    leader = row_leader(operands)
    if leader is None:
        return _split_of_one_record(operands)
    rows = rows_of(leader)
    assert rows is not None and rows.axis is not None
    leader_term = next(term for term, operand in zip(terms, operands, strict=True) if operand is leader)
    letter = leader_term[rows.axis]
    if letter not in result_term:
        return None
    has_rows = []
    for term, operand in zip(terms, operands, strict=True):
        has_rows.append(letter in term and operand.shape[term.index(letter)] > 1)
    return _Split(leader, rows, letter, has_rows)


def _split_of_one_record(operands: Sequence[Tensor]) -> _Split | None:
    """Return the split of a product whose operands have no row axis, or None if none of them belongs to a record."""
    has_rows = [rows_or_record_of(operand) is not None for operand in operands]
    for operand in operands:
        rows = rows_or_record_of(operand)
        if rows is not None and not rows.guess:
            return _Split(operand, rows, None, has_rows)
    return None


def _tap_product(call: CapturedCall, equation: str, operands: Sequence[Tensor], bias: Any = None) -> Tensor | None:
    """Capture a call that computes `einsum(equation, *operands) + bias`. Return None to decline it."""
    terms, result_term, record_letter = _spell_out(equation, operands)
    split = _split_of(terms, result_term, operands)
    takes_diagonal = any(len(set(term)) < len(term) for term in terms)
    if split is None or takes_diagonal or not call.are_shared(bias):
        return None
    leader, rows, row_letter, has_rows = split

    # The rule gets the shapes from here, so that it keeps no operand alive.
    shapes = [operand.shape for operand in operands]
    source_positions = [position for position, operand in enumerate(operands) if call.sources_among(operand)]
    if any(has_rows[position] for position in source_positions):
        return None
    sources = call.sources_among(*operands)
    biases = call.sources_among(bias)

    def split_by_record(term: str, tensor: Tensor) -> _Operand:
        own_rows = rows if row_letter is None else rows.on(term.index(row_letter))
        return _Operand(record_letter + term, by_record(tensor, own_rows))

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        if grad.is_complex():  # The gradient of one complex operand takes the conjugates of the others.
            saved = tuple(tensor.conj() for tensor in saved)
        inputs = []
        for term, tensor, is_split in zip(terms, saved, has_rows, strict=True):
            inputs.append(split_by_record(term, tensor) if is_split else _Operand(term, tensor))
        output_grad = split_by_record(result_term, grad)

        for position, source in zip(source_positions, sources, strict=True):
            others = [output_grad, *inputs[:position], *inputs[position + 1 :]]
            is_table = source.tracked_parameters[0].looked_up
            yield _operand_grads(terms[position], shapes[position], others, record_letter, factored=is_table)
        if biases:
            bias_equation = f"{output_grad.term}->{record_letter}{result_term[-1]}"
            yield DenseGrads(contract(bias_equation, widen(output_grad.tensor)))

    product, x = with_casts(call, leader)
    out = product.run()
    x = as_multiplied(x, out)
    saved = [x if operand is leader else call.detach(operand) for operand in operands]
    return tap(out, rows, sources + biases, rule, *saved, second_order=SecondOrder(weights=len(sources)))


# --- The rules. After `call`, each has the signature of its torch function. ---


def _einsum(call: CapturedCall, equation: Any, *operands: Any) -> Tensor | None:
    if not isinstance(equation, str):
        return None
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    return _tap_product(call, equation, operands)


def _matmul(call: CapturedCall, *args: Tensor, **kwargs: Tensor) -> Tensor | None:
    if kwargs:
        return None
    left, right = args
    if call.func is Tensor.__rmatmul__:
        left, right = right, left
    # A vector has only the axis that is summed over.
    row = "i" if left.ndim > 1 else ""
    column = "k" if right.ndim > 1 else ""
    return _tap_product(call, f"...{row}j,...j{column}->...{row}{column}", (left, right))


def _bilinear(call: CapturedCall, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    return _tap_product(call, "...i,...j,kij->...k", (input1, input2, weight), bias)


def _tensordot(call: CapturedCall, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor | None:
    if isinstance(dims, Tensor):
        return None
    if isinstance(dims, int):
        # The last `dims` axes of `a` meet the first of `b`.
        dims = (range(-dims, 0), range(dims))
    a_letters = list(string.ascii_lowercase[: a.ndim])
    b_letters = list(string.ascii_uppercase[: b.ndim])
    for a_axis, b_axis in zip(*dims, strict=True):
        b_letters[b_axis] = a_letters[a_axis]
    a_term = "".join(a_letters)
    b_term = "".join(b_letters)
    summed = set(a_term) & set(b_term)
    result_term = "".join(letter for letter in a_term + b_term if letter not in summed)
    return _tap_product(call, f"{a_term},{b_term}->{result_term}", (a, b))


def _inner(call: CapturedCall, input: Tensor, other: Tensor) -> Tensor | None:
    if input.ndim == 0 or other.ndim == 0:
        return None
    return _tensordot(call, input, other, dims=([-1], [-1]))


#: By torch function, the rule that captures it. A rule returns None to decline a call.
PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    torch.einsum: _einsum,
    torch.bilinear: _bilinear,
    torch.tensordot: _tensordot,
    **dict.fromkeys((torch.inner, Tensor.inner), _inner),
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm, torch.mv), _matmul),
    **dict.fromkeys((Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.mv), _matmul),
    **dict.fromkeys((Tensor.__matmul__, Tensor.__rmatmul__), _matmul),
}
