"""What each call of a compiled graph has to do around it, worked out once from the graph's proof."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from dpgrad.capture.compiled.collector import Delivery
from dpgrad.capture.compiled.findings import Proof
from dpgrad.capture.compiled.graphs import example_of, layer_types_of, results_of
from dpgrad.capture.compiled.inputs import InputKinds
from dpgrad.capture.compiled.prologue import Prologue
from dpgrad.capture.compiled.scaling import OpenFactor
from dpgrad.capture.compiled.sites import Carrier
from dpgrad.capture.compiled.sizes import Symbols, expression, is_symbolic_number

# For how many different sizes the carriers and the numbers are kept.
_KEPT_SIZES = 128


def _may_read(graph: fx.Graph, size: Any) -> bool:
    """Return whether a graph may compute with `size`, an expression."""
    if not size.free_symbols:
        return True  # Dynamo turns a size that is fixed into a plain number, so the graph does not show it.
    numbers = [expression(example_of(node)) for node in graph.nodes if node.users and is_symbolic_number(node)]
    return any(number.free_symbols & size.free_symbols for number in numbers)


class Plan:
    """The carriers, the extra outputs and the deliveries of one graph."""

    def __init__(self, graph: fx.Graph, proof: Proof, kinds: InputKinds, symbols: Symbols) -> None:
        self.proof = proof
        self.kinds = kinds
        self.symbols = symbols
        inputs = graph.find_nodes(op="placeholder")
        #: The position of each input.
        self.positions = {node: position for position, node in enumerate(inputs)}
        position, axis = next(iter(kinds.axes.items()))
        #: Whether the traced code may have read the number of records.
        self.reads_size = _may_read(graph, expression(example_of(inputs[position]).shape[axis]))
        #: The classes of the layers whose calls are a part of the graph.
        self.layer_types = {layer_type for node in graph.nodes for layer_type in layer_types_of(node)}
        self.carriers: list[Carrier] = []
        self.deliveries: list[Delivery] = []
        #: The tensors that the rewritten graph returns after its own results.
        self.extras: list[fx.Node] = []

        parameters = [inputs[position] for position in kinds.parameters]
        sources = dict.fromkeys(share.source for use in proof.uses.values() for share in use.shares)
        computed = [source for source in sources if source not in self.positions]
        records = {inputs[position] for position in kinds.axes}
        self.prologue = Prologue(graph, computed, proof.unrepeatable | records)
        self._add_deliveries({source: position for position, source in enumerate([*parameters, *computed])})
        use_inputs = [use.ids[0] if use.ids else use.saved[0] for use in proof.uses.values() if use.ids or use.saved]
        outside = [*inputs, *results_of(graph)]
        #: The positions, among the inputs followed by the results, of those that share memory with a use's input.
        self.reads = {position for node in use_inputs for position in proof.aliases(node, outside)}

        for lined_up in proof.lined_up:
            self._extra(lined_up.constant)
        factors = [factor for output in proof.outputs for term in output.terms for factor in term.factors]
        for node in [factor.node for factor in factors if isinstance(factor, OpenFactor)]:
            if node not in self.positions and not is_symbolic_number(node):
                self._extra(node)

        self.zeros = lru_cache(_KEPT_SIZES)(self._zeros)
        self._number = lru_cache(8 * _KEPT_SIZES)(symbols.evaluate)

    def _extra(self, node: fx.Node) -> int:
        """Have the graph return a node's value, and return its position among the extra outputs."""
        if node not in self.extras:
            self.extras.append(node)
        return self.extras.index(node)

    def _add_deliveries(self, source_positions: dict[fx.Node, int]) -> None:
        for use in self.proof.uses.values():
            ids = None
            if use.ids is not None:
                node, layout = use.ids
                ids = self._extra(node), layout
            for share in use.shares:
                carriers = slice(len(self.carriers), len(self.carriers) + len(share.carriers))
                self.carriers += share.carriers
                source = source_positions[share.source]
                self.deliveries.append(Delivery(source, carriers, share.sampler, ids))

    def _zeros(self, symbol_values: tuple[int, ...]) -> list[Tensor]:
        """Return zeros in the shape of each carrier. Carriers of one shape share a tensor, which holds one value."""
        zeros: dict[Any, Tensor] = {}
        keys = [(tuple(map(expression, shape)), dtype, device) for shape, dtype, device in self.carriers]
        for key in keys:
            if key not in zeros:
                shape, dtype, device = key
                sizes = [int(self._number(size, symbol_values)) for size in shape]
                zeros[key] = torch.zeros((), dtype=dtype, device=device).expand(sizes)
        return [zeros[key] for key in keys]

    def value_of(self, inputs: Sequence[Any], extras: Sequence[Tensor], node: fx.Node) -> Any:
        """Return the value in one call of an input, a symbolic number or an extra output."""
        if node in self.positions:
            return inputs[self.positions[node]]
        if is_symbolic_number(node):
            return self._number(expression(example_of(node)), self.symbols.read(inputs))
        return extras[self.extras.index(node)]
