"""What the records' terms have been multiplied by on their way into a loss.

This is what tells a mean from a sum: `losses.sum() / len(x)` is a mean, and `losses.sum() / 64` is not.
"""

from typing import Any, NamedTuple

from torch import Tensor

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.axis_rules import AVERAGED, loss_reduction
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import batch_around, notes_on
from dpgrad.tracing.tags import Pooled, Rows, Tag

TERMS_KEY = "_dpgrad_factors"
# Operators that add terms up, or only copy or pick them, and so keep their factors.
_ADDING = frozenset(
    {"add", "sub", "rsub", "neg", "sum", "nansum", "mean"}
    | {"stack", "cat", "clone", TO_COPY, "copy", "where", "masked_fill", "index", "native_dropout"}
)
# Operators that weigh terms while they add them up.
_PRODUCTS = frozenset({"dot", "mv", "mm", "bmm"})
# Only this many of the latest terms, and of each one's factors, are kept. Residual connections would add ever more.
_MOST_KEPT = 64


class Factor(NamedTuple):
    """A multiplier, or with a `power` of -1 a divisor. A tensor is read only if its value comes to matter."""

    value: float | Tensor
    power: int


class Term(NamedTuple):
    """One of the terms that a loss adds up."""

    #: How often a mean over the records has divided it by their number.
    means: int = 0
    factors: tuple[Factor, ...] = ()
    #: The `SharedTerm` that it is of, if it may be in every record's loss instead of being a total over them.
    shared: Any = None


Terms = tuple[Term, ...]
#: One term that nothing has scaled. It is compared with `is`.
UNSCALED: Terms = (Term(),)
#: One term that has been divided by the number of records.
MEAN: Terms = (Term(means=1),)


def terms_of(tensor: Tensor) -> Terms:
    """Return the terms in `tensor`. The result of anything but adding and scaling is one unscaled term."""
    terms: Terms = notes_on(tensor).get(TERMS_KEY, UNSCALED)
    if terms is UNSCALED or not any(term.means for term in terms):
        return terms
    # In a chunk of a batch's gradient, the means are still over that batch.
    batch = batch_around(tensor)
    return terms if batch is None else with_means_as_factors(terms, batch.size)


def with_means_as_factors(terms: Terms, size: int) -> Terms:
    """Return `terms` with a division by `size` in place of each mean."""
    return tuple(term._replace(means=0, factors=term.factors + (Factor(size, -1),) * term.means) for term in terms)


def set_terms(tensor: Tensor, terms: Terms) -> None:
    """Give `terms` to everything in the tensor's storage."""
    if terms is UNSCALED:
        notes_on(tensor).pop(TERMS_KEY, None)
    else:
        notes_on(tensor)[TERMS_KEY] = terms


def merged(*summands: Terms) -> Terms:
    """Return the terms of a sum. A term that several summands share is kept once."""
    first = summands[0]
    for terms in summands:
        if terms is not first:
            break
    else:
        return first
    by_identity = {}
    for terms in summands:
        for term in terms:
            by_identity[id(term)] = term
    kept = tuple(by_identity.values())
    if len(kept) > _MOST_KEPT:  # A penalty on each of many parameters must not push out the records' own terms.
        kept = tuple(sorted(kept, key=lambda term: term.shared is None))
    return kept[-_MOST_KEPT:]


def multiplied(first: Terms, second: Terms) -> Terms:
    """Return the terms of a product of two sums: each term of the first times each term of the second."""
    if first is UNSCALED:
        return second
    if second is UNSCALED:
        return first
    products = []
    for left in first:
        for right in second:
            factors = left.factors + right.factors
            products.append(Term(left.means + right.means, factors[-_MOST_KEPT:], left.shared or right.shared))
    return tuple(products[-_MOST_KEPT:])


def scaled(terms: Terms, value: float | Tensor, power: int) -> Terms:
    """Return `terms` multiplied by `value`, or with a `power` of -1 divided by it."""
    return multiplied(terms, (Term(0, (Factor(value, power),)),))


def pooled_from(terms: Terms, rows: Tag) -> Terms:
    """Return the `terms` of a total over `rows`, marked as shared if those may be public."""
    public = rows.batch.public if isinstance(rows, Rows) else None
    return terms if public is None else multiplied(terms, (Term(shared=public),))


def _note_division_by_count(terms: Terms, count: Terms) -> None:
    """Tell the shared ones among `terms` that they have been divided by a count of the records, if `count` is one."""
    if any(term.shared is None for term in count):
        for term in terms:
            if term.shared is not None:
                term.shared.is_over_count = True


def _terms_of_product(call: Operation, inputs: list[Input], constants: list[Constant]) -> Terms:
    """Return the terms in the result of a multiplication or a division."""
    divisor_name = "other" if call.operator.name == "div" else None

    terms = UNSCALED
    for given in inputs:
        if given.name != divisor_name:
            terms = multiplied(terms, terms_of(given.tensor))
        elif isinstance(given.tag, Pooled):  # A count to which every record adds the same.
            terms = multiplied(terms, MEAN)
            _note_division_by_count(terms, terms_of(given.tensor))

    factors = []
    for name, value in call.values.items():
        if type(value) in (int, float):
            factors.append(Factor(value, power=-1 if name == divisor_name else 1))
    for name, tensor in constants:
        # Inside a model, a larger tensor is a gain or a mask. It scales no loss, and must not be kept alive.
        if current.scope is None or tensor.numel() == 1:
            factors.append(Factor(tensor.detach(), power=-1 if name == divisor_name else 1))
    if not factors:
        return terms
    scale = Term(factors=tuple(factors))
    return multiplied(terms, (scale,))


def terms_after(call: Operation, inputs: list[Input], constants: list[Constant], tag: Tag) -> Terms:
    """Return the terms in a call's result, which has `tag`."""
    name = call.operator.name
    is_total = isinstance(tag, Pooled)
    if name in ("mul", "div") or (is_total and name in _PRODUCTS):
        return _terms_of_product(call, inputs, constants)

    terms = UNSCALED
    if name in _ADDING:
        # Next to a summand that has a gradient, one that has none only shifts the loss, so its factors do not matter.
        with_gradient = [given for given in inputs if given.tensor.requires_grad]
        summands = with_gradient or inputs
        terms = merged(*(terms_of(given.tensor) for given in summands))
    is_mean = is_total and (name == "mean" or loss_reduction(call) == AVERAGED)
    if is_mean and isinstance(inputs[0].tag, Rows):
        return multiplied(terms, MEAN)
    return terms
