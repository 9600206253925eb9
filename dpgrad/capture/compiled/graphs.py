"""Dynamo's graph of a call, as one flat list of the torch calls that dpgrad can judge."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from dpgrad._base.torch_private import (
    API_USAGE_LOG,
    active_fake_mode,
    checkpoint_operator,
    enter_autocast,
    exit_autocast,
    has_checkpoint_policy,
    is_torch_module,
    set_grad_enabled,
)
from dpgrad.capture.compiled.fallback import NotCompiled

#: The calls with which a graph enters and leaves `no_grad` and `autocast` blocks.
STATE_CALLS = (set_grad_enabled, enter_autocast, exit_autocast)
#: The key in a node's `meta` for the checkpoint that it lies in.
CHECKPOINT = "dpgrad_checkpoint"

# These lay a tensor over its memory in any way, or act on autograd's graph and not on values.
_REFUSED_CALLS = frozenset(
    {"as_strided", "as_strided_scatter", "resize", "resize_as", "set", "requires_grad", "retain_grad", "backward"}
    | {"register_hook", "tolist", "setattr", "grad"}
)


def example_of(node: fx.Node) -> Any:
    """Return Dynamo's stand-in for a node's value. It has symbolic sizes, and no data."""
    return node.meta.get("example_value")


def argument(node: fx.Node, position: int, keyword: str = "") -> Any:
    """Return one of a node's arguments, which may be a node, or None if it is not given."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword)


def results_of(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes whose values a graph returns."""
    return list(argument(graph.output_node(), 0))


def name_of(node: fx.Node) -> str:
    """Return the name of a node's function or method, without underscores at its ends."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))
    return name.strip("_")


def layer_types_of(node: fx.Node) -> list[Any]:
    """Return the classes of the layers inside which a node's call is made, outermost first."""
    return [layer_type for _, layer_type in node.meta.get("nn_module_stack", {}).values()]


def describe(node: fx.Node) -> str:
    """Name a node's call, and the class of the layer that makes it, for a message."""
    layer_types = layer_types_of(node)
    if not layer_types:
        return f"`{name_of(node)}`"
    layer_class = layer_types[-1]
    return f"`{name_of(node)}` in {getattr(layer_class, '__name__', layer_class)}"


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Make a node's call on these values."""
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def flattened(module: fx.GraphModule) -> fx.Graph:
    """Return a copy of a graph, with the bodies of its checkpoints in line. Raise if it has a call of another kind."""
    flat = fx.Graph()
    inputs = [flat.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    flat.output(tuple(_copy_body(module, inputs, flat, None)))
    return flat


def _copy_body(module: fx.GraphModule, inputs: list[Any], flat: fx.Graph, region: str | None) -> Any:
    """Add the calls of `module` to `flat`, and return its outputs. `region` names the outermost checkpoint."""
    copies: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr") or node.target is API_USAGE_LOG:
            continue
        if node.op == "output":
            return _copied(node.args[0], copies)
        if node.target is checkpoint_operator():
            body = getattr(module, argument(node, 0).target)
            if has_checkpoint_policy(body):
                raise NotCompiled("it has a checkpoint with a context_fn")
            copies[node] = _copy_body(body, list(_copied(node.args[1:], copies)), flat, region or node.name)
        elif node.target is operator.getitem and isinstance(copies.get(node.args[0]), (tuple, list)):
            copies[node] = copies[node.args[0]][node.args[1]]  # One of a checkpoint's results.
        else:
            _check_call(node)
            copy = flat.node_copy(node, partial(_copied, copies=copies))
            copy.meta[CHECKPOINT] = region
            _spell_out_conversion(copy)
            _spell_out_expansion(copy)
            copies[node] = copy
    raise AssertionError("A graph ends in its output.")


def _copied(value: Any, copies: dict[fx.Node, Any]) -> Any:
    """Return `value` with each node in it replaced by its copy."""

    def copy_of(node: fx.Node) -> Any:
        if node not in copies:
            raise NotCompiled("torch has built a constant or another graph into its graph")
        return copies[node]

    return fx.map_arg(value, copy_of)


def _check_call(node: fx.Node) -> None:
    """Raise unless the node calls a tensor's method, or a function of torch's that only computes a result."""
    if node.target in STATE_CALLS:
        return
    if name_of(node) == "autograd_function_apply":
        raise NotCompiled("it uses a custom autograd.Function")
    if name_of(node) in ("item", "sym_size.int"):
        raise NotCompiled("it has a size or a number that depends on a tensor's values")
    is_known = node.op == "call_method" or is_torch_module(getattr(node.target, "__module__", None))
    if not is_known or name_of(node) in _REFUSED_CALLS:
        raise NotCompiled(f"it calls {describe(node)}")


def _spell_out_conversion(node: fx.Node) -> None:
    """Turn `a.type_as(b)` and `a.to(b)` into a call that names the type, so that `a` does not seem to depend on `b`."""
    if node.target not in ("type_as", "to") or len(node.args) != 2 or node.kwargs:
        return
    other = node.args[1]
    if isinstance(other, fx.Node) and isinstance(example_of(other), Tensor):
        node.target = "to"
        node.args = (node.args[0], example_of(other).device, example_of(other).dtype)


def _spell_out_expansion(node: fx.Node) -> None:
    """Turn `a.expand_as(b)` into a call that names the sizes, for the same reason."""
    if node.target != "expand_as" or len(node.args) != 2:
        return
    tensor, other = node.args
    sizes = []
    for axis, size in enumerate(example_of(argument(node, 1)).shape):
        if isinstance(size, torch.SymInt):
            with node.graph.inserting_before(node):
                size_node = node.graph.call_method("size", (other, axis))
            size_node.meta = {**node.meta, "example_value": size}
            sizes.append(size_node)
        else:
            sizes.append(size)
    node.target = "expand"
    node.args = (tensor, sizes)


# --- Putting checkpoints back ---


def run_checkpoint(body: fx.GraphModule, *inputs: Any) -> Any:
    """Return `body(*inputs)`, which is computed again in the backward pass."""
    if active_fake_mode(inputs) is not None:
        return checkpoint_operator()(body, *inputs, use_reentrant=False)
    # The backend runs the graph as it is. torch's operator would then draw other random numbers the second time.
    return checkpoint(body, *inputs, use_reentrant=False)


def with_checkpoints(flat: fx.Graph) -> fx.GraphModule:
    """Return the module for a graph, with the nodes of each checkpoint in a graph of their own. `flat` is changed."""
    bodies: dict[str, fx.GraphModule] = {}
    in_order = list(flat.nodes)  # The graph's own iterator starts again once it has ended.
    regions = [(region, list(nodes)) for region, nodes in groupby(in_order, lambda node: node.meta.get(CHECKPOINT))]
    for region, nodes in regions:
        if region is not None:
            name = f"checkpoint_{len(bodies)}"
            bodies[name] = _move_out(flat, nodes, name)
    return fx.GraphModule(bodies, flat)


def _move_out(flat: fx.Graph, nodes: list[fx.Node], name: str) -> fx.GraphModule:
    """Return a graph of `nodes`. In `flat`, replace them by a checkpoint of the attribute `name`."""
    inside = set(nodes)
    inputs = list(dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    body = fx.Graph()
    copies = {node: body.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in outputs))

    with flat.inserting_before(nodes[0]):
        results = flat.call_function(run_checkpoint, (flat.create_node("get_attr", name), *inputs))
        for position, node in enumerate(outputs):
            result = flat.call_function(operator.getitem, (results, position))
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        flat.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), body)


def as_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a plain function that calls `function`. A graph's code can name only those."""

    def bound_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return bound_call
