"""The backend that dpgrad gives Dynamo. It proves a graph, rewrites it, and hands it on to the user's backend."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from dpgrad._base.torch_private import active_fake_mode, inherit_dynamo_notes, keeping_saved_tensors
from dpgrad.capture.compiled.fallback import NotCompiled, summary
from dpgrad.capture.compiled.graphs import describe, example_of, flattened
from dpgrad.capture.compiled.inputs import InputKinds
from dpgrad.capture.compiled.options import CompileOptions
from dpgrad.capture.compiled.plan import Plan
from dpgrad.capture.compiled.proof import prove
from dpgrad.capture.compiled.rewrite import rewritten
from dpgrad.capture.compiled.runner import GraphRunner
from dpgrad.capture.compiled.sizes import SYMBOLIC, Symbols, expression, shape_of


def compile_graph(options: CompileOptions, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Return what Dynamo calls in place of its graph. If the graph cannot be compiled, that raises `NotCompiled`.

    Dynamo keeps it under the graph's guards either way. So a graph that fails is not judged again in every step, and
    the model's other graphs are not affected.
    """
    try:
        return _compiled(options, module, examples)
    except NotCompiled as error:
        return partial(_decline, str(error))
    except Exception as error:
        return partial(_decline, f"its graph failed to compile: {summary(error)}")


def _decline(reason: str, *inputs: Any) -> NoReturn:
    raise NotCompiled(reason)


def _compiled(options: CompileOptions, module: fx.GraphModule, examples: Sequence[Any]) -> GraphRunner:
    graph = flattened(module)  # This is a copy, since Dynamo reads its own graph afterwards.
    nodes = graph.find_nodes(op="placeholder")
    inputs = [example.node.hint if isinstance(example, torch.SymInt) else example for example in examples]
    kinds = InputKinds(inputs)
    if any(size.free_symbols for position in kinds.parameters for size in shape_of(example_of(nodes[position]))):
        raise NotCompiled("the shape of a parameter has changed")
    _equate_batch_sizes(nodes, kinds.axes)
    symbols = Symbols(nodes)
    _check_symbols(graph, symbols)

    proof = prove(graph, inputs, kinds.axes)
    plan = Plan(graph, proof, kinds, symbols)
    records = next(iter(kinds.axes.items()))
    new_module = rewritten(graph, proof, records, plan.extras)
    inherit_dynamo_notes(module, new_module)
    new_examples = _new_examples(examples, plan)
    detached = {nodes[position].name for position in kinds.parameters}
    for node, example in zip(new_module.graph.find_nodes(op="placeholder"), new_examples, strict=True):
        if example_of(node) is None or node.name in detached:
            node.meta["example_value"] = example
    with keeping_saved_tensors():
        return GraphRunner(options.backend(new_module, new_examples), plan)


def _new_examples(examples: Sequence[Any], plan: Plan) -> list[Any]:
    """Return the example inputs of the rewritten graph: the old ones with the parameters detached, and the carriers."""
    new_examples = list(examples)
    mode = active_fake_mode(examples)
    assert mode is not None
    with mode:
        for position in plan.kinds.parameters:
            new_examples[position] = mode.from_tensor(examples[position], static_shapes=True).detach()
        for shape, dtype, device in plan.carriers:
            strides = [0] * len(shape)
            new_examples.append(torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=True))
    return new_examples


def _equate_batch_sizes(nodes: Sequence[fx.Node], axes: dict[int, int]) -> None:
    """Tell Dynamo that all inputs have the same number of records. It then uses one symbol, and guards on that."""
    first, *others = [example_of(nodes[position]).shape[axis] for position, axis in axes.items()]
    if not all(bool(size == first) for size in others):
        raise NotCompiled("its arguments have different numbers of rows")


def _check_symbols(graph: fx.Graph, symbols: Symbols) -> None:
    """Raise if a size or a number in the graph is read from a tensor's values."""
    for node in graph.nodes:
        example = example_of(node)
        for value in example if isinstance(example, (list, tuple)) else [example]:
            numbers = value.shape if isinstance(value, Tensor) else [value]
            if not all(symbols.knows(expression(number)) for number in numbers if isinstance(number, SYMBOLIC)):
                raise NotCompiled(f"the result of {describe(node)} has a size or a number that depends on values")
