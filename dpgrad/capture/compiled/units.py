"""Compiling the call of one module, or finding that it has to run eagerly.

Code between two of Dynamo's graphs would run with nothing to trace it. So a call is compiled whole or not at all. If it
is not, it runs under the eager capture, and its submodules try for themselves.
"""

import itertools
import logging
import threading
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dpgrad._base.torch_private import (
    CALL_IMPL,
    count_dispatch_modes,
    disable_torch_function,
    dual_level,
    dynamo_settings,
    forget_graphs,
    has_global_module_hooks,
    in_backward,
    in_function_transform,
    innermost_modes,
    is_recompile_limit,
    saved_tensor_hooks,
    stance_overrides_compile,
)
from dpgrad.capture.compiled.arguments import PlainArguments
from dpgrad.capture.compiled.backend import compile_graph
from dpgrad.capture.compiled.fallback import NotCompiled, NotCompiledNow, summary
from dpgrad.capture.compiled.options import CompileOptions
from dpgrad.capture.compiled.runner import progress
from dpgrad.capture.intercept import InterceptMode, thread
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import Scope
from dpgrad.tracing.unwinding import undoing

#: What `Unit.call` returns if the call has to be made eagerly.
EAGER = object()

_TOO_MANY_GRAPHS = (
    "it has reached torch's limit on recompilations (keep a number that changes from step to step in a tensor, or "
    'raise compile["recompile_limit"])'
)

_log = logging.getLogger("dpgrad")
_numbers = itertools.count()


class _Thread(threading.local):
    #: Whether this thread is inside a call that dpgrad compiles.
    is_inside = False


_thread = _Thread()


@torch.compiler.assume_constant_result
def is_own_trace() -> bool:
    """Return whether Dynamo is tracing for dpgrad, and not for a `torch.compile` that the user has put around it."""
    return _thread.is_inside


def _entry(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function that Dynamo traces."""
    if not torch.compiler.is_dynamo_compiling():
        # torch is about to run the module as it is, and dpgrad's modes are off.
        raise NotCompiledNow("torch's compiler is switched off")
    return getattr(type(module), CALL_IMPL)(module, *args, **kwargs)


def _obstacle(scope: Scope) -> str | None:
    """Return what keeps every module from running compiled at this point of a model's call, if anything does."""
    batch = scope.batch
    if not torch.is_grad_enabled() or in_backward():
        return "gradients are off, or a checkpoint is computing it again"
    if batch is None or batch.part_of is not None:
        return "it is not called on a whole batch"
    if batch.size < 2 or batch.fills is not None:
        return "the batch is too small"
    if in_function_transform() or dual_level() >= 0:
        return "it is called inside a transform of torch.func, or with forward-mode gradients"
    if scope.may_read_gradients:
        return "the model may read a gradient that comes back through it"
    if stance_overrides_compile():
        return "torch.compiler.set_stance would bypass dpgrad's backend or torch's guards"
    if has_global_module_hooks():
        return "there is a hook for all modules"
    if scope.doubt or scope.escapes:
        return "values of the records have left torch"
    if saved_tensor_hooks() is not None or scope.wrappers:
        return "it is called inside an eager checkpoint, saved-tensor hooks or a layer with a sampler"
    return None


class Unit:
    """The compiled form of one module's call."""

    def __init__(self, label: str, options: CompileOptions, logged: set[str]) -> None:
        self.label = label
        self.options = options
        self._function: Callable[..., Any] | None = None
        #: Whether Dynamo has failed on the module. Trying again in every step would take seconds each time.
        self._has_failed = False
        #: What has been logged about the model that the module is in.
        self._logged = logged

    def call(self, module: nn.Module, scope: Scope, arguments: Any, problem: str | None) -> Any:
        """Return the result of the compiled call on (args, kwargs), or `EAGER`.

        `problem` says why the module cannot be compiled as it is now, if the caller knows of a reason.
        """
        if self._has_failed:
            return EAGER
        try:
            obstacle = _obstacle(scope)
            if obstacle:
                raise NotCompiledNow(obstacle)
            if problem:
                raise NotCompiled(problem)
            return self._without_modes(module, scope, arguments)
        except NotCompiled as error:
            self._report(error)
        return EAGER

    def _report(self, error: NotCompiled) -> None:
        """Log each reason once. With `fullgraph=True`, raise for one that lies in the model."""
        reason = str(error)
        is_lasting = not isinstance(error, NotCompiledNow)
        if is_lasting and self.options.fullgraph:
            self._has_failed = False
            raise DpgradError(
                f"{self.label} cannot be compiled whole, because {reason}. Leave fullgraph=True out, so that it runs "
                "eagerly."
            ) from error
        message = f"{self.label} runs eagerly, because {reason}."
        # What holds only for one call usually holds for all the layers in it, so only the first of them is named.
        key = message if is_lasting else reason
        if key not in self._logged:
            self._logged.add(key)
            _log.log(logging.WARNING if is_lasting else logging.INFO, message)

    def _without_modes(self, module: nn.Module, scope: Scope, arguments: Any) -> Any:
        """Make the compiled call with dpgrad's modes off."""
        function_mode, tracer = innermost_modes()
        if not isinstance(function_mode, InterceptMode) or tracer is not thread.tracer or count_dispatch_modes() > 1:
            raise NotCompiledNow("another of torch's modes is on")
        assert scope.batch is not None
        plain = PlainArguments(scope.batch, is_dynamic=self.options.dynamic is not False)

        def put_back() -> None:
            _thread.is_inside = False
            now_function_mode, now_tracer = innermost_modes()
            if now_tracer is not tracer:
                tracer.__enter__()
            if now_function_mode is not function_mode:
                function_mode.__enter__()
            with disable_torch_function():
                plain.restore()

        with undoing(put_back):
            function_mode.__exit__(None, None, None)
            tracer.__exit__(None, None, None)
            with disable_torch_function():
                args, kwargs = plain.swap(arguments)
            _thread.is_inside = True
            return plain.original_of(self._compiled_call(module, args, kwargs))

    def _compiled_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._function is None:
            self._function = self._compile()
        progress.has_started = False
        try:
            with dynamo_settings(self.options.recompile_limit):
                return self._function(module, args, kwargs)
        except NotCompiled:
            raise
        except Exception as error:
            if progress.has_started:
                raise
            self._has_failed = True
            if is_recompile_limit(error):
                raise NotCompiled(_TOO_MANY_GRAPHS) from error
            raise NotCompiled(f"torch cannot compile it: {summary(error)}") from error

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps its graphs, its limit on them and the sizes that it has seen by code object and by name.
        name = f"private_call_{next(_numbers)}"
        entry = types.FunctionType(_entry.__code__.replace(co_name=name), _entry.__globals__, name)
        weakref.finalize(self, forget_graphs, entry.__code__).atexit = False
        backend = partial(compile_graph, self.options)
        return torch.compile(entry, backend=backend, fullgraph=True, dynamic=self.options.dynamic)
