"""Making a non-reentrant checkpoint's recomputation see what its first run saw.

Such a checkpoint runs its function again in the backward pass, and hands the tensors that are saved there to the first
run's autograd nodes, in order. A captured call saves other tensors than an ordinary one. So if the two runs were
captured differently, a node would get another node's tensor, and torch notices that only if the shapes differ.

By then the model's call has ended. So each checkpoint inside a model is given a function that brings its scope back.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import in_backward, saved_tensor_hooks, wrap_recomputation
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.tracing.scope import Scope, current, where
from dpgrad.tracing.unwinding import undoing, unwinding

#: `intercepted(function, *args)` returns `function(*args)`, capturing and tracing every torch call in it.
_Intercepted = Callable[..., Any]


def run_in_scope(scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, with `scope` as the current one."""
    outer_scope = current.scope

    def leave() -> None:
        current.scope = outer_scope

    hooks = saved_tensor_hooks()
    if hooks is not None:
        # A checkpoint around the model's call makes that whole call again, and may also hold code of the training loop.
        scope.seen_hooks[id(hooks[0])] = hooks
    with undoing(leave):
        current.scope = scope
        return function(*args)


def follow_checkpoint(scope: Scope, hooks: tuple[Any, Any], intercepted: _Intercepted) -> None:
    """If the saved-tensor `hooks` are those of a checkpoint that has just begun, have it recompute as in `scope`."""
    pack_hook, _ = hooks
    if id(pack_hook) in scope.seen_hooks or not scope.traced:
        return
    scope.seen_hooks[id(pack_hook)] = hooks
    # The scope itself is not kept. It changes as the model goes on, and it keeps the checkpoint alive.
    root = scope.root
    batch = scope.batch
    escapes = dict(scope.escapes)

    def recompute_in_scope(recompute: Callable[..., Any], *args: Any) -> Any:
        same_scope = Scope(root, batch, traced=True, escapes=dict(escapes))
        return unwinding(run_in_scope, same_scope, intercepted, recompute, *args)

    wrap_recomputation(pack_hook, recompute_in_scope)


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
