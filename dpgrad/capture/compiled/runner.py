"""One call of a compiled graph: the checks before it, and the tags of its results."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from dpgrad._base.torch_private import next_sequence_number
from dpgrad.capture.compiled.collector import Collector, Run, before_graph
from dpgrad.capture.compiled.fallback import NotCompiled, NotCompiledNow
from dpgrad.capture.compiled.findings import Output
from dpgrad.capture.compiled.plan import Plan
from dpgrad.capture.compiled.reads import Reads, saved_among
from dpgrad.capture.compiled.scaling import closed_terms
from dpgrad.capture.compiled.sizes import Layout
from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.rules.registered import any_has_sampler
from dpgrad.capture.sources import Source, find_source
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.doubts import by_place
from dpgrad.tracing.escapes import could_be_read_number
from dpgrad.tracing.factors import set_terms
from dpgrad.tracing.origins import set_origin
from dpgrad.tracing.places import is_by_place
from dpgrad.tracing.scope import Scope, current, note_work_on
from dpgrad.tracing.storage import add_doubt, is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Mixed, Rows

_MOVED = Mixed("the compiler has laid two of a layer's results out in one block of memory")
_READ_GRADIENT = "the model runs a backward pass through compiled code, and may read gradients that nothing has traced"


class _Progress(threading.local):
    #: Whether this thread's call has reached its graph. From then on it cannot be made again eagerly.
    has_started = False


progress = _Progress()


class GraphRunner:
    """What Dynamo calls in place of a graph."""

    def __init__(self, compiled: Callable[..., Sequence[Any]], plan: Plan) -> None:
        self._compiled = compiled
        self._plan = plan
        #: As the plan's `reads`, with those that the backend saves. They are the same in every call.
        self._reads: set[int] | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        plan = self._plan
        scope = current.scope
        assert scope is not None and scope.batch is not None
        batch = scope.batch
        parameters = plan.kinds.check(inputs)
        # The module's own layers have been looked at already, but it may also call one that it is handed.
        if any_has_sampler(plan.layer_types):
            raise NotCompiled("it calls a layer that has a sampler")
        value_of = partial(plan.value_of, inputs, ())
        if current.numbers:
            self._check_read_numbers(value_of, batch)
        run = Run(batch, plan.deliveries, parameters, self._computed_sources(value_of))

        progress.has_started = True
        carriers = ()
        if plan.carriers:
            zeros = plan.zeros(plan.symbols.read(inputs))
            carriers = Collector.apply(run, zeros, *[inputs[position] for position in plan.kinds.parameters])
        detached = list(inputs)
        for position in plan.kinds.parameters:
            detached[position] = inputs[position].detach()
        first_node = next_sequence_number()
        results = self._compiled(*detached, *carriers)
        outputs = results[: len(plan.proof.outputs)]
        extras = [extra.detach() for extra in results[len(outputs) :]]
        run.extras = extras
        self._note_reads(run.reads, inputs, outputs, first_node)
        # The model may keep a result, which must not keep the model in turn.
        hook = partial(_before_backward, weakref.ref(scope), run.reads, parameters)
        for node in {out.grad_fn for out in outputs if isinstance(out, Tensor) and out.grad_fn is not None}:
            node.register_prehook(hook)
        self._tag(outputs, partial(plan.value_of, inputs, extras), batch)
        # Dynamo's code may go on to use an argument, as it does to return `x.shape`.
        for position in plan.kinds.axes:
            follow(inputs[position])
        return outputs

    def _note_reads(self, reads: Reads, inputs: Sequence[Any], outputs: Sequence[Any], first_node: int) -> None:
        """Add the inputs and the results that gradients are computed from to `reads`."""
        values = (*inputs, *outputs)
        if self._reads is None:
            saved = saved_among(values, outputs, first_node)
            records_and_results = {*self._plan.kinds.axes, *range(len(inputs), len(values))}
            self._reads = self._plan.reads | (saved & records_and_results)
        for position in self._reads:
            reads.add(values[position])

    def _check_read_numbers(self, value_of: Callable[[fx.Node], Any], batch: Batch) -> None:
        """Raise if the graph may compute with a number that the training loop has read from a whole batch."""
        proof = self._plan.proof
        symbolic = [("mul" if power == 1 else "div", value_of(node)) for node, power in proof.scaling.numbers]
        if could_be_read_number([*proof.numbers, *symbolic]):
            raise NotCompiledNow("it computes with a number that equals one that was read from a whole batch")

    def _computed_sources(self, value_of: Callable[[fx.Node], Any]) -> list[Source]:
        prologue = self._plan.prologue
        sources = []
        for tensor in prologue.run([value_of(node) for node in prologue.arguments]):
            source = find_source(tensor) if tensor.requires_grad else None
            if source is None:
                raise NotCompiled("a weight is not computed from the model's parameters alone")
            sources.append(source)
        return sources

    def _tag(self, outputs: Sequence[Any], value_of: Callable[[fx.Node], Any], batch: Batch) -> None:
        """Note on the results, and on the batch, all that the tracer would have."""
        proof = self._plan.proof
        batch.used = True
        batch.has_own_loss |= bool(proof.losses)
        doubt = self._doubt_about_places(value_of, batch) if note_work_on(batch) else None
        if self._plan.reads_size or proof.scaling.numbers or not all(isinstance(out, Tensor) for out in outputs):
            batch.size_read = True
            batch.counts_read.update(n for node, _ in proof.scaling.numbers if type(n := value_of(node)) is int)

        pairs = [pair for pair in zip(outputs, proof.outputs, strict=True) if isinstance(pair[0], Tensor)]
        for out, expected in pairs:
            if expected.is_view and (expected.tag is None or is_tagged(out)):
                continue
            set_origin(out, expected.origin)
            if expected.tag is not None:
                set_tag(out, expected.tag.rows(out, batch) if isinstance(expected.tag, Layout) else expected.tag)
                set_terms(out, closed_terms(expected.terms, value_of))
                add_doubt(out, doubt)
        for out, expected in pairs:
            _check_tag(out, expected, batch)
        for out, _ in pairs:
            follow(out)

    def _doubt_about_places(self, value_of: Callable[[fx.Node], Any], batch: Batch) -> str | None:
        for (node, layout), user in self._plan.proof.lined_up.items():
            constant = value_of(node)
            if is_by_place(constant, layout.rows(constant, batch), batch):
                return str(by_place(user))  # As a plain string, it cannot be dropped as the doubt about an index can.
        return None


def _before_backward(
    scope_reference: "weakref.ref[Scope]", reads: Reads, parameters: list[TrackedParameter], grads: Any
) -> Any:
    """Check a backward pass that has reached a graph's results, and return the gradients that go on."""
    reads.check()
    scope = scope_reference()
    # A scope has no last node until the model returns, so this pass is the model's own.
    if scope is not None and scope.last_node is None and scope.may_read_gradients:
        scope.doubt = scope.doubt or _READ_GRADIENT
    return before_graph(parameters, grads)


def _check_tag(out: Tensor, expected: Output, batch: Batch) -> None:
    """Take a result for mixed if it shares its memory with another, whose tag has replaced its own."""
    tag = tag_of(out)
    if isinstance(expected.tag, Layout):
        holds = isinstance(tag, Rows) and tag[:3] == expected.tag.rows(out, batch)[:3]
    else:
        holds = expected.tag is None or type(tag) is type(expected.tag)
    if not holds:
        set_tag(out, _MOVED)
