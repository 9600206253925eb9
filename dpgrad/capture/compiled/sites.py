"""A call in a graph in which sources meet the records, and what a rule in `uses.py` makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.formulas import Formula
from dpgrad.capture.compiled.graphs import describe, example_of
from dpgrad.capture.compiled.sizes import Layout, Placed
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, wide_type


class Carrier(NamedTuple):
    """An input that is added to a graph only for its gradient, which is one of a formula's results."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Share(NamedTuple):
    """One source's per-record gradients from one use."""

    source: fx.Node
    carriers: list[Carrier]
    #: `formula(records, grad, *saved)` returns the carriers' gradients.
    formula: Formula
    #: Makes the `SampleGrads` from those gradients, followed by the ids of a lookup.
    sampler: Callable[..., SampleGrads] = DenseGrads


@dataclass
class Use:
    """A call in which sources meet the records. A tap is put on its result."""

    shares: list[Share]
    #: What the formulas need: the call's input, and perhaps some constants.
    saved: Sequence[fx.Node] = ()
    #: The ids of a lookup, with their layout. They are integers, so they leave the graph as an output.
    ids: tuple[fx.Node, Layout] | None = None
    #: If the call broadcasts its sources, the argument that has the rows, and their axis. Each source then gets a copy
    #: for each row, and the taps are put on those.
    leader: tuple[fx.Node, int] | None = None


@dataclass
class Site:
    """What a proof knows about a call that has sources among its arguments."""

    node: fx.Node
    #: The arguments' values in the proof.
    values: dict[fx.Node, Any]
    sources: list[fx.Node]
    #: The arguments that have rows.
    placed: dict[fx.Node, Placed]
    out: Placed
    #: The number of records as Dynamo knows it, and in the proof.
    records: Any
    size: int
    #: The sources that the graph has looked rows up in so far.
    tables: set[fx.Node] = field(default_factory=set)

    def is_source(self, argument: Any) -> bool:
        """Return whether `argument` is one of the call's sources."""
        return isinstance(argument, fx.Node) and argument in self.sources

    def rows_of(self, x: Any, *shared: Any) -> Placed:
        """Return the rows of the input `x`. Raise unless it alone has any, and all sources are among `shared`."""
        if list(self.placed) != [x] or not all(any(source is each for each in shared) for source in self.sources):
            raise self.declined()
        return self.placed[x]

    def declined(self) -> NotCompiled:
        """Return the error for a use that has no compiled form."""
        return NotCompiled(f"{describe(self.node)} uses a parameter in a way that has no compiled rule")

    def dense(self, source: fx.Node, formula: Callable[..., Tensor]) -> Share:
        """Return a share of dense gradients. `formula` gives them in any shape that has the records on axis 0."""
        example = example_of(source)
        carrier = Carrier((self.records, *example.shape), wide_type(example), example.device)

        return Share(source, [carrier], lambda *arguments: [formula(*arguments)])

    def terms(self, node: fx.Node, placed: Placed) -> Carrier:
        """Return the carrier for the [B, T, N] vectors that a node's value has along its last axis."""
        example = example_of(node)
        count = example.numel() // (self.records * example.shape[-1])
        return Carrier((self.records, count, example.shape[-1]), example.dtype, example.device)
