"""What a proof has shown about a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from dpgrad.capture.compiled.scaling import OpenTerm, Scaling
from dpgrad.capture.compiled.sites import Use
from dpgrad.capture.compiled.sizes import Layout
from dpgrad.capture.compiled.witness import Memory
from dpgrad.tracing.origins import Origin
from dpgrad.tracing.tags import Pooled


class Output(NamedTuple):
    """What one of a graph's results depends on."""

    #: Its rows, a total's tag, or None if it depends on no record.
    tag: Layout | Pooled | None
    terms: tuple[OpenTerm, ...] = ()
    origin: Origin | None = None
    #: Whether it is a view of an input, and so has that one's tag already.
    is_view: bool = False


class LinedUp(NamedTuple):
    """A constant that a call lines up with the rows, such as a mask. Each call must show that its rows are alike."""

    constant: fx.Node
    layout: Layout


@dataclass
class Proof:
    """What a rehearsal has shown."""

    uses: dict[fx.Node, Use] = field(default_factory=dict)
    #: The model's own mean cross-entropies, each with the layout of its tokens' losses.
    losses: dict[fx.Node, Layout] = field(default_factory=dict)
    #: Each such constant, with the name of the first call that uses it.
    lined_up: dict[LinedUp, str] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    scaling: Scaling = field(default_factory=Scaling)
    #: The Python numbers that operators are given, each with the operator's name.
    numbers: set[tuple[str, float]] = field(default_factory=set)
    #: The nodes whose values are drawn at random, or are written to. They cannot be computed a second time.
    unrepeatable: set[fx.Node] = field(default_factory=set)
    #: The memory of each node whose value is a tensor.
    memories: dict[fx.Node, Memory] = field(default_factory=dict)

    def aliases(self, node: fx.Node, others: Sequence[fx.Node]) -> list[int]:
        """Return the positions of those `others` that share their memory with `node`, a tensor."""
        memory = self.memories[node]
        return [position for position, other in enumerate(others) if self.memories.get(other) == memory]
