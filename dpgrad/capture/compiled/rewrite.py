"""Rewriting a proved graph so that its backward pass yields per-record gradients.

The graph is given its parameters detached, and each of their uses gets a tap. A tap's results leave the graph as the
gradients of *carriers*: added inputs that hold only zeros and take no memory. The result is an ordinary differentiable
graph, which any backend can compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from dpgrad.capture.compiled.findings import Proof
from dpgrad.capture.compiled.formulas import Formula, lined_up, mean_within_records, tap
from dpgrad.capture.compiled.graphs import CHECKPOINT, as_function, example_of, results_of, with_checkpoints
from dpgrad.capture.compiled.sites import Share, Use
from dpgrad.capture.rules.class_losses import unreduced_arguments


def rewritten(graph: fx.Graph, proof: Proof, records: tuple[int, int], extras: Sequence[fx.Node]) -> fx.GraphModule:
    """Return a new graph that computes what `graph` does.

    `records` is the position of an input that has a row for each record, and the axis of those. The carriers follow
    the inputs, in the order of the proof's shares. The values of `extras` follow the outputs.
    """
    new = fx.Graph()
    inputs = graph.find_nodes(op="placeholder")
    copies = {node: new.node_copy(node) for node in inputs}
    carriers: dict[int, list[fx.Node]] = {}
    for use in proof.uses.values():
        for share in use.shares:
            names = [f"carrier_{len(carriers)}_{index}" for index in range(len(share.carriers))]
            carriers[id(share)] = [new.placeholder(name) for name in names]

    position, axis = records
    writer = _Writer(new, copies, carriers, new.call_method("size", (copies[inputs[position]], axis)))
    results = results_of(graph)
    for node in graph.nodes:
        if node.op == "output":
            new.output(tuple(copies[result] for result in (*results, *extras)))
        elif node.op != "placeholder":
            writer.copy(node, proof)
            is_tapped = node in proof.uses and proof.uses[node].leader is None
            if is_tapped and any(results[alias] is not node for alias in proof.aliases(node, results)):
                writer.give_own_memory(node)
    return with_checkpoints(new)


def _all_results(formulas: Sequence[Formula], *arguments: Any) -> list[Tensor]:
    return [result for formula in formulas for result in formula(*arguments)]


def _mean_loss(func: Any, layout: Any, records: int, *args: Any, **kwargs: Any) -> Tensor:
    unreduced = unreduced_arguments(func, args, kwargs)
    assert unreduced is not None  # The proof has found the call to be a mean over class indices.
    return mean_within_records(func, layout, records, **unreduced)


class _Writer:
    """Adds the calls of the old graph to the new one."""

    def __init__(
        self, new: fx.Graph, copies: dict[fx.Node, fx.Node], carriers: dict[int, list[fx.Node]], records: fx.Node
    ) -> None:
        self.new = new
        self.copies = copies
        #: By the `id` of their share.
        self.carriers = carriers
        self.records = records
        #: The checkpoint that new nodes belong to.
        self.region: str | None = None

    def copy(self, node: fx.Node, proof: Proof) -> None:
        """Add one call, with its taps."""
        self.region = node.meta.get(CHECKPOINT)
        use = proof.uses.get(node)
        arguments = {argument: self.copies[argument] for argument in node.all_input_nodes}
        if node in proof.losses:
            args, kwargs = fx.map_arg((node.args, node.kwargs), arguments.__getitem__)
            loss = partial(_mean_loss, node.target, proof.losses[node])
            self.copies[node] = self._call(loss, self.records, *args, **kwargs)
        elif use is None:
            self.copies[node] = self.new.node_copy(node, arguments.__getitem__)
        elif use.leader is None:
            self.copies[node] = self._tap(self.new.node_copy(node, arguments.__getitem__), use.shares, use)
        else:
            leader, axis = use.leader
            for share in use.shares:
                copies = self._call(lined_up, arguments[share.source], arguments[leader], axis)
                arguments[share.source] = self._tap(copies, [share], use)
            self.copies[node] = self.new.node_copy(node, arguments.__getitem__)
        if example_of(node) is not None:
            self.copies[node].meta["example_value"] = example_of(node)

    def give_own_memory(self, node: fx.Node) -> None:
        """Replace the result of the use that was added last by a copy, because the graph returns a view of it.

        AOTAutograd makes such a view again outside the graph, from all the view calls that led to it. Those would
        include the tap's `detach`, and no gradient would come back through the view.
        """
        self.copies[node] = self._call(torch.clone, self.copies[node])

    def _tap(self, out: fx.Node, shares: list[Share], use: Use) -> fx.Node:
        formula = partial(_all_results, [share.formula for share in shares])
        saved = [self.copies[node] for node in use.saved]
        carriers = [carrier for share in shares for carrier in self.carriers[id(share)]]
        return self._call(partial(tap, formula), out, self.records, saved, carriers)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.new.call_function(as_function(function), args, kwargs)
        node.meta[CHECKPOINT] = self.region
        return node
