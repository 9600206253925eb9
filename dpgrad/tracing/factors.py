"""What the records' terms have been multiplied by on their way into a loss.

This is what tells a mean from a sum: `losses.sum() / len(x)` is a mean, and `losses.sum() / 64` is not.
"""

from typing import NamedTuple

from torch import Tensor

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.axis_rules import AVERAGED, loss_reduction
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import notes_on
from dpgrad.tracing.tags import Pooled, Rows, Tag

_KEY = "_dpgrad_factors"
_ADDING = frozenset(
    {"add", "sub", "rsub", "neg", "sum", "nansum", "mean"}
    | {"stack", "cat", "clone", TO_COPY, "copy", "where", "masked_fill", "index"}
)
_PRODUCTS = frozenset({"dot", "mv", "mm", "bmm"})
# A residual stream would collect terms without end.
_MOST = 64


class Factor(NamedTuple):
    """A multiplier, or with a `power` of -1 a divisor. A tensor is read only if its value comes to matter."""

    value: float | Tensor
    power: int


class Term(NamedTuple):
    """One of the terms that a loss adds up."""

    #: How often a mean over the records has divided it by their number.
    means: int = 0
    factors: tuple[Factor, ...] = ()


Terms = tuple[Term, ...]
_PLAIN: Terms = (Term(),)
MEAN: Terms = (Term(means=1),)


def terms_of(tensor: Tensor) -> Terms:
    """Return the terms in `tensor`. Anything but adding and scaling starts afresh."""
    return notes_on(tensor).get(_KEY, _PLAIN)


def set_terms(tensor: Tensor, terms: Terms) -> None:
    """Give `terms` to everything in the tensor's storage."""
    if terms is _PLAIN:
        notes_on(tensor).pop(_KEY, None)
    else:
        notes_on(tensor)[_KEY] = terms


def merged(*each: Terms) -> Terms:
    """Return the terms of a sum."""
    if all(terms is each[0] for terms in each):
        return each[0]
    unique = {id(term): term for terms in each for term in terms}
    return tuple(unique.values())[-_MOST:]


def _times(first: Terms, second: Terms) -> Terms:
    if first is _PLAIN or second is _PLAIN:
        return second if first is _PLAIN else first
    return tuple(Term(a.means + b.means, (a.factors + b.factors)[-_MOST:]) for a in first for b in second)[-_MOST:]


def _product(call: Operation, inputs: list[Input], constants: list[Constant]) -> Terms:
    def power(name: str) -> int:
        return -1 if (call.operator.name, name) == ("div", "other") else 1

    terms = _PLAIN
    for given in inputs:
        if power(given.name) == 1:
            terms = _times(terms, terms_of(given.tensor))
        elif isinstance(given.tag, Pooled):  # A count to which every record adds the same.
            terms = _times(terms, MEAN)
    factors = [Factor(value, power(name)) for name, value in call.values.items() if type(value) in (int, float)]
    # A model's gains and masks scale no loss, and must not be kept alive.
    kept = [constant for constant in constants if current.scope is None or constant.tensor.numel() == 1]
    factors += [Factor(constant.tensor.detach(), power(constant.name)) for constant in kept]
    return _times(terms, (Term(0, tuple(factors)),)) if factors else terms


def terms_after(call: Operation, inputs: list[Input], constants: list[Constant], tag: Tag) -> Terms:
    """Return the terms in a call's result, which has `tag`."""
    name, pools = call.operator.name, isinstance(tag, Pooled)
    if name in ("mul", "div") or (pools and name in _PRODUCTS):
        return _product(call, inputs, constants)
    terms = _PLAIN
    if name in _ADDING:
        # Beside a term that trains something, one that does not is only a shift.
        summands = [given for given in inputs if given.tensor.requires_grad] or inputs
        terms = merged(*(terms_of(given.tensor) for given in summands))
    averages = pools and (name == "mean" or loss_reduction(call) == AVERAGED)
    return _times(terms, MEAN) if averages and isinstance(inputs[0].tag, Rows) else terms
