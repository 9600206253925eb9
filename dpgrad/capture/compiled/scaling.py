"""What a graph multiplies the records' terms by on their way to each output: see `tracing/factors.py`.

A proof finds the terms of one call. Some of their factors differ in the next: a size, a tensor, or whatever an input
was multiplied by before. So each is traced to the node that supplies it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.graphs import describe
from dpgrad.capture.compiled.sizes import is_symbolic_number
from dpgrad.capture.compiled.witness import Memory
from dpgrad.tracing.factors import Factor, Term, Terms, multiplied, set_terms, terms_of
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Pooled


class OpenFactor(NamedTuple):
    """A factor whose value is that of a node. With a `power` of 0, it is all the terms of that node, an input."""

    node: fx.Node
    power: int


class OpenTerm(NamedTuple):
    """A `Term`, some of whose factors are known only when the graph runs."""

    means: int
    factors: tuple[Factor | OpenFactor, ...]


class Scaling:
    """Follows the factors that arise in one proof."""

    def __init__(self) -> None:
        #: By `id`, each factor that has been seen, and what it stands for. That is a node if nothing is known of it.
        self._meanings: dict[int, tuple[Factor, Factor | OpenFactor | fx.Node]] = {}
        #: The nodes of the symbolic numbers that records are multiplied or divided by, each with its power.
        self.numbers: dict[OpenFactor, None] = {}

    def mark_input(self, node: fx.Node, tensor: Tensor) -> None:
        """Give an input a factor that stands for the terms which it will come with."""
        marker = Factor(1, 1)
        self._meanings[id(marker)] = marker, OpenFactor(node, 0)
        set_terms(tensor, (Term(factors=(marker,)),))

    def follow(self, node: fx.Node, arguments: dict[fx.Node, Any], out: Tensor) -> None:
        """Find out where the factors come from that a call has added to its result `out`."""
        for term in terms_of(out):
            for factor in term.factors:
                if id(factor) not in self._meanings:
                    self._meanings[id(factor)] = factor, self._meaning(node, arguments, out, factor)

    def _meaning(self, node: fx.Node, arguments: dict[fx.Node, Any], out: Tensor, factor: Factor) -> Any:
        if isinstance(factor.value, Tensor):
            memory = Memory(factor.value)
            for argument, value in arguments.items():
                if isinstance(value, Tensor) and value.numel() == 1 and Memory(value) == memory:
                    return OpenFactor(argument, factor.power)
            return node
        symbolic = [argument for argument in arguments if is_symbolic_number(argument)]
        if symbolic:
            if len(symbolic) > 1 or arguments[symbolic[0]] != factor.value:
                return node
            self.numbers[OpenFactor(symbolic[0], factor.power)] = None
            return OpenFactor(symbolic[0], factor.power)
        # A number that a loss function has worked out itself may be the batch's size.
        is_given = any(type(value) in (int, float) and value == factor.value for value in node.args)
        return factor if is_given or not isinstance(tag_of(out), Pooled) else node

    def open_terms(self, out: Tensor) -> tuple[OpenTerm, ...]:
        """Return the terms of an output for any call."""
        terms = []
        for term in terms_of(out):
            factors = []
            for factor in term.factors:
                _, meaning = self._meanings[id(factor)]
                if isinstance(meaning, fx.Node):
                    raise NotCompiled(f"{describe(meaning)} scales a result by a number that dpgrad cannot foresee")
                factors.append(meaning)
            terms.append(OpenTerm(term.means, tuple(factors)))
        return tuple(terms)


def closed_terms(terms: tuple[OpenTerm, ...], value_of: Callable[[fx.Node], Any]) -> Terms:
    """Return the terms of an output in one call, in which the nodes have these values."""
    closed: list[Term] = []
    for term in terms:
        factors = []
        inputs = []
        for factor in term.factors:
            if isinstance(factor, Factor):
                factors.append(factor)
            elif factor.power == 0:
                inputs.append(value_of(factor.node))
            else:
                factors.append(Factor(value_of(factor.node), factor.power))
        product: Terms = (Term(term.means, tuple(factors)),)
        for tensor in inputs:
            product = multiplied(terms_of(tensor), product)
        closed += product
    return tuple(closed)
