"""Making a checkpoint's recomputation see what its first run saw.

A non-reentrant checkpoint runs its function again in the backward pass, and hands the tensors that are saved there to
the first run's autograd nodes, in order. A captured call saves other tensors than an ordinary one. So if the two runs
were captured differently, a node would get another node's tensor, and torch notices that only if the shapes differ.
By then the model's call has ended. So each such checkpoint in a model is given a function that brings its scope back.

A reentrant checkpoint differentiates its own recomputation, so its two runs need not match. It gets its scope back only
inside a layer with a sampler, whose parameters must be detached again.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dpgrad._base.containers import find_tensors, tensors_in
from dpgrad._base.torch_private import (
    disable_torch_function,
    in_backward,
    is_checkpoint_hook,
    next_sequence_number,
    saved_tensor_hooks,
    sequence_number_of,
    wrap_recomputation,
    wrap_reentrant_recomputation,
)
from dpgrad.capture.autograd_graph import history
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.tracing.scope import Scope, current, where
from dpgrad.tracing.storage import is_tagged, set_tag
from dpgrad.tracing.tags import Batch, leading_rows
from dpgrad.tracing.unwinding import undoing, unwinding

#: `intercepted(function, *args)` returns `function(*args)`, capturing and tracing every torch call in it.
_Intercepted = Callable[..., Any]


def run_in_scope(scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, with `scope` as the current one."""
    outer_scope = current.scope

    def leave() -> None:
        current.scope = outer_scope

    hooks = saved_tensor_hooks()
    if hooks is not None and is_checkpoint_hook(hooks[0]):
        # A checkpoint around the model's call makes that whole call again, and may also hold code of the training loop.
        scope.checkpoint_hooks.add(hooks[0])
    with undoing(leave):
        current.scope = scope
        return function(*args)


def outside_checkpoint() -> AbstractContextManager[Any]:
    """Return a context in which autograd keeps its tensors, although a checkpoint around it would recompute them.

    A model runs on stand-ins for an empty draw, which a recomputation of its call would not have.
    """
    if saved_tensor_hooks() is None:
        return nullcontext()
    return saved_tensors_hooks(_detached, _detached)


def _detached(tensor: Tensor) -> Tensor:
    with disable_torch_function():
        return tensor.detach()  # A node that held its own result would never be freed.


def follow_checkpoint(scope: Scope, pack_hook: Any, intercepted: _Intercepted) -> None:
    """If `pack_hook` is that of a checkpoint that has just begun, have the checkpoint recompute as in `scope`."""
    if not scope.traced or not is_checkpoint_hook(pack_hook) or pack_hook in scope.checkpoint_hooks:
        return
    scope.checkpoint_hooks.add(pack_hook)
    wrap_recomputation(pack_hook, _bringing_back(scope, intercepted))


def follow_reentrant_checkpoints(
    scope: Scope, intercepted: _Intercepted, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `function(*args, **kwargs)`, and have each reentrant checkpoint that it makes recompute as in `scope`.

    Such a checkpoint turns no hooks on, so it is found afterwards, among the autograd nodes that the call has made.
    """
    first_number = next_sequence_number()
    input_nodes = {tensor.grad_fn for tensor in find_tensors((args, kwargs))}

    def is_before_call(node: Any) -> bool:
        # Each thread counts its own nodes, so an earlier node from another thread may have any number.
        is_numbered_in_call = first_number <= sequence_number_of(node) < next_sequence_number()
        return node in input_nodes or not is_numbered_in_call

    wrapper = _bringing_back(scope, intercepted)
    result = function(*args, **kwargs)
    for out in tensors_in(result):
        if out.grad_fn is not None:
            for node in history(out.grad_fn, stops_at=is_before_call):
                wrap_reentrant_recomputation(node, wrapper)
    return result


def _bringing_back(scope: Scope, intercepted: _Intercepted) -> Callable[..., Any]:
    """Return a function that calls `recompute(*args, **kwargs)` in a scope like the one that `scope` is now."""
    # The model is held weakly. It may keep an activation, and Python cannot collect a cycle through autograd's graph.
    root_reference = weakref.ref(scope.root)
    # These are read now, because the scope changes as the model goes on.
    batch = scope.batch
    escapes = dict(scope.escapes)
    wrappers = scope.wrappers

    def recompute_in_scope(recompute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        root = root_reference()
        if root is None:
            root = nn.Module()  # The model is gone, so it has no state left to guard.
        if batch is not None and batch.size == 1:
            _tag_copied_inputs(args, batch)
        for wrapper in reversed(wrappers):
            recompute = partial(wrapper, recompute)
        same_scope = Scope(root, batch, traced=True, escapes=dict(escapes))
        return unwinding(run_in_scope, same_scope, intercepted, partial(recompute, **kwargs), *args)

    return recompute_in_scope


def _tag_copied_inputs(args: tuple[Any, ...], one_record: Batch) -> None:
    """Tag each input that has no tag although its history leads to records, as a saved-tensor hook's copy does.

    With one record, there is no axis to find.
    """
    with disable_torch_function():
        for tensor in tensors_in(args):
            if is_tagged(tensor) or not tensor.requires_grad:
                continue
            try:
                find_source(tensor)
            except UntraceableError:
                set_tag(tensor, leading_rows(one_record))


def refuse_offloaded_input(untagged: list[Tensor]) -> None:
    """Refuse a recomputed call that applies a source to records which are among its `untagged` tensors.

    The first run captured that call. A hook that has saved a copy of the checkpoint's input has since lost its tag.
    """
    if not in_backward() or saved_tensor_hooks() is None:
        return
    for tensor in untagged:
        source = None
        with suppress(UntraceableError):
            source = find_source(tensor) if tensor.requires_grad else None
        if source is not None:
            source.tracked_parameters[0].refuse(
                f"A checkpoint recomputes {where()} on a copy of its input that dpgrad has not followed, so "
                f"{source.name} would get a wrong gradient. Saved-tensor hooks, such as save_on_cpu, make such copies. "
                "Use either the hooks or the checkpoint, but not the one around the other."
            )
