"""Proving that a graph keeps records apart: it is run once, call by call, under the tracer.

The run is a rehearsal. It is made on copies of the records, and leaves nothing behind. If it meets anything but plain
rows and totals, the graph is not compiled, and the eager capture then accepts, reports or refuses the call as usual.
"""

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import enter_autocast, exit_autocast
from dpgrad.capture.compiled.constants import is_filling, lined_up_among, must_be_read
from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.findings import LinedUp, Output, Proof
from dpgrad.capture.compiled.graphs import STATE_CALLS, argument, call, describe, example_of, name_of
from dpgrad.capture.compiled.guessing import guessed_axis, guessed_input
from dpgrad.capture.compiled.indexing import check_index
from dpgrad.capture.compiled.scaling import OpenFactor
from dpgrad.capture.compiled.sites import Site, Use
from dpgrad.capture.compiled.sizes import (
    Layout,
    Placed,
    by_chance,
    check_padding,
    check_rows,
    expression,
    place,
)
from dpgrad.capture.compiled.uses import expansion, use_at
from dpgrad.capture.compiled.witness import Memory, Witness
from dpgrad.capture.rules.class_losses import CLASS_LOSSES, class_loss, unreduced_arguments
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.scope import Scope, current
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing


class _Draw:
    """Makes the rehearsal's batch count as drawn, since the tracer checks only such a batch for places."""

    spent = False

    @property
    def draw(self) -> "_Draw":
        return self

    def note_broken(self, text: str) -> None:
        raise NotCompiled("its step would be reported")


def prove(graph: fx.Graph, inputs: Sequence[Any], axes: dict[int, int]) -> Proof:
    """Return the proof for a graph. `axes` says which `inputs` hold the records, and on which axis."""
    rehearsal = _Rehearsal(graph, axes, guesses=True)
    try:
        return rehearsal.run(inputs)
    except NotCompiled:
        if not rehearsal.has_guessed:
            raise
    return _Rehearsal(graph, axes, guesses=False).run(inputs)


class _Rehearsal:
    """One run of a graph under the tracer. With `guesses`, it gives rows to tensors as `guessing.py` says."""

    def __init__(self, graph: fx.Graph, axes: dict[int, int], guesses: bool) -> None:
        self.graph = graph
        self.axes = axes
        self.guesses = guesses
        self.has_guessed = False
        self.proof = Proof()
        self.values: dict[fx.Node, Any] = {}
        #: The nodes that each storage belongs to.
        self.owners: dict[Memory, list[fx.Node]] = {}
        #: The nodes that are computed from the records, and not only from guessed rows.
        self.private: set[fx.Node] = set()
        #: The nodes whose values the proof relies on, so that nothing may write to them.
        self.read_only: set[fx.Node] = set()
        self.tables: set[fx.Node] = set()
        self.autocasts: list[Any] = []

    def run(self, inputs: Sequence[Any]) -> Proof:
        """Rehearse the graph on `inputs`, and put back all that this changes."""
        self._take_inputs(inputs)
        self.witness = Witness(set(self.owners))
        before = {name: getattr(current, name) for name in ("scope", "drawn", "numbers", "place_questions")}
        devices = {value.device for value in inputs if isinstance(value, Tensor) and not value.is_cpu}
        with ExitStack() as stack:
            stack.enter_context(undoing(lambda: vars(current).update(before)))
            stack.enter_context(torch.random.fork_rng(list(devices), device_type=_device_type(devices)))
            stack.enter_context(torch.enable_grad())
            # No backward pass follows, so nothing need be kept for one.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing))
            stack.callback(self._leave_autocasts)
            current.scope = Scope(nn.Module(), self.batch, traced=True, layers=["the graph"])
            current.numbers = ()
            self._run_nodes()
        return self.proof

    def _take_inputs(self, inputs: Sequence[Any]) -> None:
        """Give the graph copies of the records, tagged with a batch of their own."""
        nodes = self.graph.find_nodes(op="placeholder")
        position, axis = next(iter(self.axes.items()))
        self.batch = Batch(inputs[position].shape[axis], piece=_Draw())
        self.symbolic_size = example_of(nodes[position]).shape[axis]
        self.records = expression(self.symbolic_size)
        for position, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
            if position in self.axes:
                value = _copy_with_strides(value)
                set_tag(value, Rows(self.batch, self.axes[position]))
                self.proof.scaling.mark_input(node, value)
                self.private.add(node)
            self._store(node, value)

    def _store(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        for tensor in tensors_in(value):
            self.owners.setdefault(Memory(tensor), []).append(node)
        if isinstance(value, Tensor):
            self.proof.memories[node] = Memory(value)

    def _leave_autocasts(self) -> None:
        while self.autocasts:
            exit_autocast(self.autocasts.pop())
        torch.clear_autocast_cache()

    def _run_nodes(self) -> None:
        last_users = {used: node for node in self.graph.nodes for used in node.all_input_nodes}
        for node in self.graph.nodes:
            if node.op == "output":
                self._finish(argument(node, 0))
            elif node.target in STATE_CALLS:
                self._change_state(node)
            elif node.op != "placeholder":
                self._run_call(node)
            for used in node.all_input_nodes:
                if last_users[used] is node:
                    del self.values[used]

    def _change_state(self, node: fx.Node) -> None:
        self.values[node] = call(node, *fx.map_arg((node.args, node.kwargs), self.values.__getitem__))
        if node.target is enter_autocast:
            self.autocasts.append(self.values[node])
        elif node.target is exit_autocast:
            self.autocasts.pop()

    # --- One call ---

    def _run_call(self, node: fx.Node) -> None:
        """Make one call, and check and note all that it does to records and sources."""
        arguments = {each: self.values[each] for each in node.all_input_nodes}
        if not self.private.isdisjoint(arguments):
            self.private.add(node)
        if node.target is operator.getitem and not isinstance(arguments.get(argument(node, 0)), Tensor):
            self._store(node, call(node, *fx.map_arg((node.args, node.kwargs), arguments.__getitem__)))
            return  # It takes one of several results, which have all been checked.

        tensors = _tensor_arguments(arguments)
        sources = [each for each, tensor in tensors.items() if tensor.requires_grad and not is_tagged(tensor)]
        if sources and self.guesses and not any(map(is_tagged, tensors.values())):
            self._guess_input(node, arguments)
            tensors = _tensor_arguments(arguments)
        tagged = {each for each, tensor in tensors.items() if is_tagged(tensor)}
        described = {each: self._placed(node, example_of(each), tensors[each]) for each in tensors if each in tagged}
        placed = {each: rows for each, rows in described.items() if rows is not None}
        constants = {each: tensor for each, tensor in tensors.items() if each not in tagged}

        uniform = {each for each, tensor in constants.items() if self._is_uniform(tensor)}
        result, questions = self._traced_call(node, arguments, placed, tagged)
        # An assignment has no result but the tensor that it writes to.
        target = argument(node, 0) if result is None and argument(node, 0) in tensors else node
        outputs = tensors_in(result if target is node else tensors[target])
        out_rows = [self._placed(node, *pair) for pair in zip(tensors_in(example_of(target)), outputs, strict=True)]
        if not any(map(is_tagged, outputs)):
            self.private.discard(node)  # It has taken only a size or a type from the records.
        if node not in self.private and any(isinstance(tag_of(out), Pooled) for out in outputs):
            raise NotCompiled(f"{describe(node)} adds up rows that are only guessed")
        self._check_sizes(node, placed, [rows for rows in out_rows if rows is not None], constants, tagged)
        # Instance norm repeats its weights for each record itself, so they are alike.
        if questions and node.target is not F.instance_norm:
            rows = next(iter(placed.values()), Placed(Layout(0, None), (self.records,), 1))
            for lined_up in lined_up_among(node, constants, rows, questions):
                if lined_up.constant not in uniform:
                    self._require_alike(node, lined_up, constants[lined_up.constant])
        for out in outputs:
            self.proof.scaling.follow(node, arguments, out)

        if sources and torch.is_grad_enabled() and any(out.requires_grad for out in outputs):
            if tagged:
                self._note_use(node, arguments, sources, placed, out_rows, is_alone=tagged == placed.keys())
            elif self.guesses:
                result = self._guess_expansion(node, arguments, sources, result)
        self._store(node, result)

    def _traced_call(
        self, node: fx.Node, arguments: dict[fx.Node, Any], placed: dict[fx.Node, Placed], tagged: set[fx.Node]
    ) -> tuple[Any, list[Any]]:
        """Return a call's result, and what the tracer asked about constants that it lined up with the rows."""
        scope = current.scope
        assert scope is not None
        scope.layers[0] = describe(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), arguments.__getitem__)
        witness = self.witness
        witness.arguments = list(_tensor_arguments(arguments).values())
        witness.counts_rows = witness.is_random = False
        if name_of(node) in ("getitem", "setitem") and argument(node, 0) in placed:
            counting = check_index(node, placed[argument(node, 0)], tagged)
            witness.counts_rows = bool(counting)
            self.read_only.update(counting)
        is_mean_loss = node.target in CLASS_LOSSES and tagged and unreduced_arguments(node.target, args, kwargs)

        questions: list[Any] = []
        current.place_questions = questions
        with witness:
            result = class_loss(node.target, args, kwargs) if is_mean_loss else call(node, args, kwargs)
        current.place_questions = None

        if scope.escapes:
            raise NotCompiled(f"{describe(node)} reads values of the records")
        if witness.is_random:
            self.proof.unrepeatable.add(node)
        if is_mean_loss:
            self._note_loss(node, placed)
        return result, questions

    def _placed(self, node: fx.Node, example: Tensor, tensor: Tensor) -> Placed | None:
        """Describe the rows of one of a call's tensors, if it has any. Raise unless its tag is of a plain kind."""
        tag = tag_of(tensor)
        if isinstance(tag, Mixed):
            raise NotCompiled(tag.reason)
        if tag is None:
            if is_tagged(tensor) or origin_of(tensor) is Origin.EMPTY_SELECTION:
                raise NotCompiled(f"{describe(node)} has an empty selection of the records")
            return None
        if tag.doubt:
            raise NotCompiled(tag.doubt)
        if isinstance(tag, Rows):
            return place(node, example, tensor, tag, self.records)
        if tag.terms is not None:
            raise NotCompiled(f"{describe(node)} counts over the whole batch")
        return None

    def _check_sizes(
        self,
        node: fx.Node,
        placed: dict[fx.Node, Placed],
        outputs: list[Placed],
        constants: dict[fx.Node, Tensor],
        tagged: set[fx.Node],
    ) -> None:
        """Raise unless a call's results have their rows at all sizes."""
        if outputs and name_of(node) in ("view_as", "reshape_as") and argument(node, 0) not in placed:
            raise by_chance(node)
        check_rows(node, list(placed.values()), outputs)
        if placed and name_of(node) in ("pad", "constant_pad_nd"):
            check_padding(node, next(iter(placed.values())))
        for constant, tensor in constants.items():
            if not is_tagged(tensor):
                continue
            # The call has written records into it. The rows of its other views have not been checked.
            if len(self.owners[Memory(tensor)]) > 1 or (tensor.requires_grad and not outputs):
                raise NotCompiled(f"{describe(node)} writes records into a view of a constant")
            if name_of(node) == "setitem" and outputs:
                check_index(node, outputs[0], tagged)
            if node in self.private:
                self.private.add(constant)

    def _is_uniform(self, constant: Tensor) -> bool:
        """Return whether the graph has filled a constant with one number, and has not written to it since."""
        memory = Memory(constant)
        return is_filling(self.owners[memory][0]) and memory not in self.witness.written

    def _require_alike(self, node: fx.Node, lined_up: LinedUp, tensor: Tensor) -> None:
        if must_be_read(node, tensor, lined_up.layout.rows(tensor, self.batch)):
            self.proof.lined_up.setdefault(lined_up, describe(node))
            self.read_only.add(lined_up.constant)

    def _note_loss(self, node: fx.Node, placed: dict[fx.Node, Placed]) -> None:
        scores = argument(node, 0, "input")
        if scores not in placed:
            raise NotCompiled(f"{describe(node)} has scores that do not come from the records")
        layout = placed[scores].layout
        self.proof.losses[node] = layout._replace(axis=max(layout.axis - 1, 0))  # The losses lack the class axis.

    # --- Sources ---

    def _site(
        self, node: fx.Node, arguments: dict[fx.Node, Any], sources: list[fx.Node], placed: Any, out: Placed
    ) -> Site:
        return Site(node, arguments, sources, placed, out, self.symbolic_size, self.batch.size, self.tables)

    def _note_use(
        self,
        node: fx.Node,
        arguments: dict[fx.Node, Any],
        sources: list[fx.Node],
        placed: dict[fx.Node, Placed],
        out_rows: list[Placed | None],
        is_alone: bool,
    ) -> None:
        """Note a call in which sources meet records. `is_alone` says that no total is among its arguments."""
        was_written = any(is_tagged(arguments[source]) for source in sources)
        if not is_alone or was_written or len(out_rows) != 1 or out_rows[0] is None:
            raise NotCompiled(f"{describe(node)} uses a parameter in a way that has no compiled rule")
        self.proof.uses[node] = use_at(self._site(node, arguments, sources, placed, out_rows[0]))

    def _guess_input(self, node: fx.Node, arguments: dict[fx.Node, Any]) -> None:
        """Replace a layer's constant input by a copy with rows, if it seems to have a row for each record."""
        constant = guessed_input(node, self.records)
        if constant is not None and not arguments[constant].requires_grad:
            self.has_guessed = True
            self._require_alike(node, LinedUp(constant, Layout(0, None)), arguments[constant])
            arguments[constant] = self._with_rows(arguments[constant], 0)

    def _guess_expansion(self, node: fx.Node, arguments: Any, sources: list[fx.Node], result: Any) -> Any:
        """Return a call's result, with rows if it seems to be a source that was copied for each record."""
        axis = guessed_axis(node, self.records)
        if axis is None or sources != [argument(node, 0)]:
            return result
        self.has_guessed = True
        self.read_only.add(node)  # Its tap must not be bypassed.
        guessed = self._with_rows(result, axis)
        out = place(node, example_of(node), guessed, Rows(self.batch, axis), self.records)
        site = self._site(node, arguments, sources, {}, out)
        self.proof.uses[node] = Use([expansion(site, sources[0], out.layout, out.shape)])
        return guessed

    def _with_rows(self, tensor: Tensor, axis: int) -> Tensor:
        with untraced():
            copy = tensor.clone(memory_format=torch.contiguous_format)
        set_tag(copy, Rows(self.batch, axis))
        return copy

    # --- The results ---

    def _finish(self, results: Sequence[fx.Node]) -> None:
        proof = self.proof
        proof.numbers = self.witness.numbers
        written = {node for memory in self.witness.written for node in self.owners.get(memory, ())}
        proof.unrepeatable |= written
        proof.outputs = [self._output(node) for node in results]
        factors = [factor for out in proof.outputs for term in out.terms for factor in term.factors]
        self.read_only.update(factor.node for factor in factors if isinstance(factor, OpenFactor))
        self.read_only.update(use.ids[0] for use in proof.uses.values() if use.ids)
        for node in self.read_only & written:
            raise NotCompiled(f"the result of {describe(node)} is changed in place")

    def _output(self, node: fx.Node) -> Output:
        value = self.values[node]
        if not isinstance(value, Tensor):
            return Output(None)
        is_view = self.owners[Memory(value)][0].op == "placeholder"
        tag = tag_of(value)
        if value.requires_grad and (is_view or tag is None):
            raise NotCompiled("it returns a view of an argument, or a tensor that is computed from parameters alone")
        if tag is None:
            if origin_of(value) not in (None, Origin.RANDOM) or is_tagged(value):
                raise NotCompiled("it returns a tensor that is empty or has not been filled")
            return Output(None, origin=origin_of(value), is_view=is_view)
        if self.has_guessed and node not in self.private:
            raise NotCompiled("it returns a tensor whose rows are only guessed")
        placed = self._placed(node, example_of(node), value)
        terms = self.proof.scaling.open_terms(value)
        assert placed is not None or isinstance(tag, Pooled)
        return Output(tag if placed is None else placed.layout, terms, is_view=is_view)  # type: ignore[arg-type]


def _tensor_arguments(arguments: dict[fx.Node, Any]) -> dict[fx.Node, Tensor]:
    """Return those of a call's arguments that are tensors. Raise if one is a whole list of another call's results."""
    tensors = {}
    for node, value in arguments.items():
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise NotCompiled("it has a sparse or nested tensor")
            tensors[node] = value
        elif tensors_in(value):
            raise NotCompiled(f"the results of {describe(node)} are passed on as a whole")
    return tensors


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """Return a copy that is laid out just as `tensor` is, so that the same calls make views of both."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((length,), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)


def _device_type(devices: set[torch.device]) -> str:
    return next(iter(devices)).type if devices else "cpu"
