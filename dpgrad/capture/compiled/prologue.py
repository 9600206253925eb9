"""The sources of a graph that are computed from parameters, such as a transposed or a standardised weight.

A compiled graph has no autograd history inside it. So these few calls are made once more before it, eagerly, and their
per-record gradients are pulled back through that history as `capture/sources.py` does for any source.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from dpgrad.capture.autograd_graph import note_lookup
from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.graphs import STATE_CALLS, describe
from dpgrad.capture.compiled.sizes import is_symbolic_number


def _look_up(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Call `F.embedding`, and note the lookup, so that the gradients of its rows need not fill a table."""
    rows = F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if rows.requires_grad:
        note_lookup(rows, input, -1 if padding_idx is None else padding_idx % len(weight), scale_grad_by_freq)
    return rows


class Prologue:
    """Computes the `sources` of a graph from its inputs."""

    def __init__(self, graph: fx.Graph, sources: Sequence[fx.Node], excluded: set[fx.Node]) -> None:
        """`excluded` has the nodes that cannot be computed a second time."""
        needed = _ancestors(sources)
        for node in needed & excluded:
            raise NotCompiled(f"a weight is computed from {describe(node)}, which cannot be repeated")
        if sources:
            needed |= {node for node in graph.nodes if node.target in STATE_CALLS}
        #: The inputs and the symbolic numbers that `run` takes, in order.
        self.arguments = [node for node in graph.nodes if node in needed and _is_given(node)]

        prologue = fx.Graph()
        copies = {node: prologue.placeholder(node.name) for node in self.arguments}
        for node in graph.nodes:
            if node in needed and node not in copies:
                copies[node] = prologue.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
                if node.target is F.embedding:
                    copies[node].target = _look_up
        prologue.output(tuple(copies[node] for node in sources))
        self._module = fx.GraphModule(nn.Module(), prologue)

    def run(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Return the sources, given the values of `arguments`."""
        return self._module.forward(*values)


def _is_given(node: fx.Node) -> bool:
    return node.op == "placeholder" or is_symbolic_number(node)


def _ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Return `nodes` and all that they are computed from, back to the inputs and the symbolic numbers."""
    found = set(nodes)
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if not _is_given(node):
            new = set(node.all_input_nodes) - found
            found |= new
            waiting += new
    return found
