"""Wrapping a model in place: its class, attributes and state stay as they are."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_tensors
from dpgrad._base.torch_private import (
    CALL_IMPL,
    CALL_OVERRIDE,
    buffers_of,
    callback_of,
    disable_torch_function,
    dynamo_callback,
    in_backward,
    never_compile,
    next_sequence_number,
    parameters_of,
    submodules_of,
)
from dpgrad.capture.backward import follow_leaves
from dpgrad.capture.compiled.modules import CompiledModule
from dpgrad.capture.compiled.options import CompileOptions, options_in_force
from dpgrad.capture.compiled.units import EAGER, is_own_trace
from dpgrad.capture.empty_batch import run_empty
from dpgrad.capture.escape_probe import Probe
from dpgrad.capture.inputs import Path, declare_batch, doubt_about_arguments, known_batch, write_back
from dpgrad.capture.intercept import intercepted
from dpgrad.capture.kept_numbers import KeptNumbers
from dpgrad.capture.lone.calls import LoneCalls
from dpgrad.capture.lone.finding import LoneCall
from dpgrad.capture.outside_meetings import Meeting, find_meeting
from dpgrad.capture.parameters import Conventions, TrackedParameter, find_tracked, set_aside
from dpgrad.capture.part_calls import call_on_parts
from dpgrad.capture.recomputation import outside_checkpoint, run_in_scope
from dpgrad.capture.results import hand_out
from dpgrad.capture.rules.registered import call_with_sampler, has_sampler
from dpgrad.capture.settings import Settings
from dpgrad.capture.shared.meetings import with_public_sources
from dpgrad.capture.shared.public_passes import doubt_about_public_rows, note_tagged_call, note_untagged_call
from dpgrad.capture.traced_tensors import Traced
from dpgrad.capture.unattributed import judge_ordinary_gradient
from dpgrad.capture.validation import CHECKED_LAYERS, describe_layer, layer_problem
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import DpgradError
from dpgrad.tracing.late_checks import LateChecks
from dpgrad.tracing.origins import loop_draws_nothing, note_accelerators
from dpgrad.tracing.scope import Scope, current
from dpgrad.tracing.state_writes import guarded, state_error
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Batch, is_private
from dpgrad.tracing.unwinding import unwinding

# A layer, the prefix of its buffers' names, and the buffers that it had before a call.
_SavedBuffers = tuple[nn.Module, str, dict[str, Tensor | None]]


@dataclass(eq=False)
class _Model:
    """What the wrapped layers of one model share."""

    conventions: Conventions
    settings: Settings
    lone_calls: LoneCalls
    #: The batch of the latest call, for a checkpoint that recomputes a layer on untagged arguments.
    last_batch: Batch | None = None
    probe: Probe = field(default_factory=Probe)
    kept_numbers: KeptNumbers = field(default_factory=KeptNumbers)
    late_checks: LateChecks = field(default_factory=LateChecks)
    #: The reasons that have been logged for running its layers eagerly.
    logged: set[str] = field(default_factory=set)


class _Call:
    """What runs when a wrapped module is called.

    It is stored as the module's `_compiled_call_impl`, so that it surrounds the module's hooks as well as its forward.
    torch leaves that attribute out of pickles and copies, which are therefore clean models.
    """

    def __init__(self, module: nn.Module, path: str, model: _Model) -> None:
        self.module_reference = weakref.ref(module)  # Weak, so that deleting a model frees it at once.
        self.path = path
        self._prefix = f"{path}." if path else ""
        self.model = model
        self.label = describe_layer(path, module)
        self._is_scripted = isinstance(module, torch.jit.ScriptModule)
        self.tracked_parameters: list[TrackedParameter] = []
        #: The arguments that have been found not to hold records: see `declare_batch`.
        self._shared_arguments: set[Path] = set()
        #: None unless the module is to be compiled.
        self.compiled: CompiledModule | None = None

    @property
    def module(self) -> nn.Module:
        module = self.module_reference()
        assert module is not None
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        # An RNN has its own `__getstate__`, which keeps the attribute. There, this object is unpickled as None.
        return type(None), ()

    def compile_with(self, options: CompileOptions | None) -> None:
        """Have the module compiled, and from the next `refresh` on those inside it. None changes nothing."""
        if options is not None and not self._is_scripted:
            self.compiled = CompiledModule(self.label, not self.path, options, self.model.logged)

    def refresh(self, buffers_before: list[_SavedBuffers]) -> None:
        """Track new parameters, wrap new submodules, and guard the parameters that have been unfrozen.

        Each layer that has buffers is added to `buffers_before`. This runs for every layer in every step.
        """
        module = self.module
        prefix = self._prefix
        if self._is_scripted:
            self.tracked_parameters = self._track_scripted(module, prefix, buffers_before)
            return
        tracked_parameters = []
        for name, parameter in parameters_of(module).items():
            if parameter is not None:
                tracked_parameters.append(self._track(parameter, prefix + name))
        self.tracked_parameters = tracked_parameters
        buffers = buffers_of(module)
        if buffers:
            buffers_before.append((module, prefix, dict(buffers)))
        compiled = self.compiled
        if compiled is not None:
            compiled.refresh(module)
        for name, child in submodules_of(module).items():
            if child is None:
                continue
            call: Any = vars(child).get(CALL_OVERRIDE)
            is_wrapped = type(call) is _Call and call.model is self.model and call.module_reference() is child
            if not is_wrapped:
                if isinstance(child, torch.jit.ScriptModule):
                    tracked_parameters += self._track_scripted(child, f"{prefix}{name}.", buffers_before)
                    continue
                call = _install(child, prefix + name, self.model)
            if compiled is not None and call.compiled is None:
                call.compile_with(compiled.options)
            call.refresh(buffers_before)
            if compiled is not None:
                compiled.include(call.compiled)

    def _track_scripted(
        self, module: nn.Module, prefix: str, buffers_before: list[_SavedBuffers]
    ) -> list[TrackedParameter]:
        """Do `refresh` for TorchScript, whose layers cannot be wrapped. Return all the parameters in it."""
        for path, layer in module.named_modules():
            layer_prefix = f"{prefix}{path}." if path else prefix
            buffers_before.append((layer, layer_prefix, dict(buffers_of(layer).items())))
        tracked_parameters = [self._track(parameter, prefix + name) for name, parameter in module.named_parameters()]
        for tracked in tracked_parameters:
            tracked.is_scripted = True
        return tracked_parameters

    def _track(self, parameter: Tensor, name: str) -> TrackedParameter:
        """Return the `TrackedParameter` of `parameter`, made if need be, and guarded as a part of this model."""
        tracked = find_tracked(parameter)
        if tracked is None and self.model.conventions.sharded and not is_sharded(parameter):
            # It was gathered outside a unit's forward, as by `unshard()`, and stands in for the shard of its name.
            for earlier in self.tracked_parameters:
                if earlier.name == name and is_sharded(earlier.parameter):
                    tracked = earlier
                    tracked.stand_in(parameter)
                    break
        if tracked is None:
            tracked = TrackedParameter(parameter, name, self.model.conventions, judge_ordinary_gradient)
        tracked.conventions = self.model.conventions
        tracked.guard()
        return tracked

    @never_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if is_own_trace():  # The module becomes a part of its parent's graph.
                module = self.module_reference()
                return getattr(type(module), CALL_IMPL)(module, *args, **kwargs)
            return self._leave_compiler(None, args, kwargs)  # This breaks the user's graph.
        callback = dynamo_callback()
        if callback is not None:
            return self._leave_compiler(callback, args, kwargs)
        return self._enter(args, kwargs)

    @torch.compiler.disable
    def _leave_compiler(self, callback: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call from inside the user's own `torch.compile`, whose options dpgrad takes over."""
        if self.compiled is None and callback:
            self.compile_with(options_in_force(callback))
            with disable_torch_function():
                self.refresh([])
        return self._enter(args, kwargs)

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = current.scope
        if scope is None:
            return unwinding(self._outermost, args, kwargs)
        return self._call(scope, args, kwargs)

    def _call(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module as one layer of the call that `scope` describes."""
        module: Any = self.module_reference()
        if isinstance(module, CHECKED_LAYERS):
            problem = layer_problem(self.label, module, scope.is_lone or self.model.lone_calls.link.is_expected)
            if problem:
                raise DpgradError(problem)
        scope.layers.append(self.label)
        try:
            is_captured = scope.traced and not scope.is_lone
            if has_sampler(module) and is_captured:
                return call_with_sampler(module, args, kwargs)
            if self.compiled is not None and is_captured:
                result = self.compiled.call(module, scope, (args, kwargs), self.model.conventions.sharded)
                if result is not EAGER:
                    return result
            return getattr(type(module), CALL_IMPL)(module, *args, **kwargs)
        finally:
            scope.layers.pop()

    def _in_scope(self, scope: Scope, arguments: Any) -> Any:
        """Run the module on (args, kwargs), with `scope` as the current one."""
        args, kwargs = arguments
        if not scope.traced:
            return run_in_scope(scope, self._call, scope, args, kwargs)
        try:
            return run_in_scope(scope, intercepted, self._call, scope, args, kwargs)
        except RuntimeError as error:
            if scope.refusal is None or scope.refusal is error:
                raise
            raise scope.refusal from None  # TorchScript has replaced it by an error of its own.

    def _outermost(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that comes from outside any wrapped model: find its records, trace it and hand out its result."""
        arguments = args, kwargs
        may_train = torch.is_grad_enabled() or self.module.training
        must_trace = may_train or any(isinstance(tensor, Traced) for tensor in find_tensors(arguments))
        if not must_trace:
            return self._in_scope(Scope(self.module, None, traced=False), arguments)
        with disable_torch_function():
            public_doubt = None
            if current.drawn is not None and current.drawn.public_calls:
                arguments, public_doubt = with_public_sources(arguments)
            known = known_batch(arguments)
        if in_backward():  # A checkpoint is recomputing.
            return self._recompute(known or self.model.last_batch, arguments)

        with disable_torch_function():
            buffers_before: list[_SavedBuffers] = []
            self.refresh(buffers_before)
            given = find_tensors(arguments)
            follow_leaves(given)
            meeting = find_meeting(given)
            lone_call = self.model.lone_calls.find(arguments, known)
        if lone_call is not None:
            return _watched(self._call_on_lone_record(lone_call, arguments, buffers_before), meeting)

        with disable_torch_function():
            # This comes first, since the next line notes the arguments that it does not doubt as public.
            doubt_if_shared = doubt_about_public_rows(arguments) if known is None else None
            doubt = doubt_about_arguments(arguments, known) or self.model.settings.doubt(self.module) or public_doubt
            batch_first = self.model.conventions.batch_first
            if known is not None:
                known.late_checks = self.model.late_checks
            batch, tagged_arguments = declare_batch(self.module, arguments, batch_first, self._shared_arguments)
            if known is not None:
                note_tagged_call(known, arguments)
            elif batch is not None:
                doubt = note_untagged_call(batch, arguments, doubt, doubt_if_shared)
        self.model.late_checks.calls += 1
        if batch is not None:
            batch.late_checks = self.model.late_checks
        self.model.last_batch = batch
        current.last_batch = batch

        scope = Scope(self.module, batch, traced=True, doubt=doubt)
        try:
            result = loop_draws_nothing(self._forward, scope, tagged_arguments)
        finally:
            _refuse_private_buffers(buffers_before)
        if known is not None:
            write_back(arguments, tagged_arguments)
        with disable_torch_function():
            return _watched(hand_out(result, scope, self.label), meeting)

    def _recompute(self, batch: Batch | None, arguments: Any) -> Any:
        """Make a call on `batch` again, for a checkpoint around it."""
        scope = Scope(self.module, batch, traced=True)
        if batch is None or batch.size:
            return self._in_scope(scope, arguments)
        with outside_checkpoint():  # As in the first call: see `run_empty`.
            return self._in_scope(scope, arguments)

    def _call_on_lone_record(self, call: LoneCall, given: Any, buffers_before: list[_SavedBuffers]) -> Any:
        """Do the rest of `_outermost` for a lone record, whose gradient is the ordinary one. `given` is as it came."""
        self.model.last_batch = current.last_batch = call.record
        scope = Scope(self.module, call.record, traced=True)
        try:
            result = self.model.lone_calls.run(self._in_scope, scope, call, self.label)
        finally:
            _refuse_private_buffers(buffers_before)
        write_back(given, call.arguments)
        with disable_torch_function():
            return hand_out(result, scope, self.label)

    def _forward(self, scope: Scope, arguments: Any) -> Any:
        """Run the model, on stand-ins if its batch is empty, and probe it if it has read values out of torch."""
        sharded = self.model.conventions.sharded
        if scope.batch is not None and scope.batch.size == 0:
            return run_empty(self._in_scope, scope, arguments, once=sharded)
        result = call_on_parts(self._in_scope, scope, arguments)
        scope.last_node = next_sequence_number() - 1
        if scope.escapes or scope.records_differ:
            doubt = self.model.probe.check(self._in_scope, scope, arguments, may_rerun=not sharded)
            scope.doubt = scope.doubt or doubt
        if scope.batch is not None and scope.batch.part_of is not None:
            doubt = self.model.kept_numbers.check(self._in_scope, scope, arguments, may_rerun=not sharded)
            scope.doubt = scope.doubt or doubt
        return result


def _watched(result: Any, meeting: Meeting | None) -> Any:
    """Return a model's `result`, with its gradients watched if the model's arguments made a `meeting`."""
    if meeting is not None:
        with disable_torch_function():
            meeting.watch(find_tensors(result), is_model=True)
    return result


class _RootCall:
    """Stored as the root's `_call_impl`, without which torch.compile would go straight to its forward."""

    def __init__(self, call: _Call) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy gets the module's ordinary method in place of this object.
        return getattr, (self.call.module, CALL_IMPL)

    @never_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def _refuse_private_buffers(before: list[_SavedBuffers]) -> None:
    """Put back each buffer that has been replaced by values computed from the records, and raise."""
    names = []
    with disable_torch_function():
        for layer, prefix, buffers in before:
            for name, buffer in buffers_of(layer).items():
                if buffer is not None and buffer is not buffers.get(name) and is_private(tag_of(buffer)):
                    buffers_of(layer)[name] = buffers.get(name)
                    names.append(prefix + name)
    if names:
        raise state_error(names[0], "The model")


def _install(module: nn.Module, path: str, model: _Model) -> _Call:
    """Wrap the calls of one module, in place of any earlier wrapping."""
    call = _Call(module, path, model)
    earlier = getattr(module, CALL_OVERRIDE)
    if isinstance(earlier, _Call):
        call.tracked_parameters = earlier.tracked_parameters
    else:
        call.compile_with(options_in_force(callback_of(earlier)))  # `module.compile()` keeps its result there.
    vars(module)[CALL_OVERRIDE] = call  # TorchScript allows no assignment.
    return call


def wrap(module: nn.Module, conventions: Conventions, compile_options: CompileOptions | None = None) -> None:
    """Capture per-record gradients of `module` from now on, and drop any gradient that it holds."""
    settings = Settings(module)
    call = _install(module, "", _Model(conventions, settings, LoneCalls(conventions, settings)))
    call.compile_with(compile_options)
    vars(module)[CALL_IMPL] = _RootCall(call)
    call.refresh([])  # This wraps all submodules.
    guarded.add(module)
    note_accelerators(module)
    for parameter in module.parameters():
        parameter.grad = None


def unwrap(module: nn.Module) -> None:
    """Undo `wrap`, and drop the layers' tensor attributes that were computed from records."""
    guarded.discard(module)
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            tracked = find_tracked(parameter)
            if tracked is not None:
                tracked.detach()
        _remove_calls(layer)
        _drop_kept_activations(layer)


def _drop_kept_activations(layer: nn.Module) -> None:
    """Set to None each attribute that is a tensor computed from records, since such a tensor has no noise."""
    attributes = vars(layer)
    with disable_torch_function():
        kept = [name for name, value in attributes.items() if isinstance(value, Tensor) and is_private(tag_of(value))]
    attributes.update(dict.fromkeys(kept, None))


def _remove_calls(layer: nn.Module) -> dict[str, Any]:
    """Remove the attributes through which the layer's calls are wrapped, and return them by name."""
    removed = {}
    for name in (CALL_OVERRIDE, CALL_IMPL):
        if name in vars(layer):
            removed[name] = vars(layer).pop(name)
    return removed


@contextmanager
def wrapped_as(module: nn.Module, conventions: Conventions | None) -> Iterator[None]:
    """Inside the block, wrap `module` with `conventions`, or leave it unwrapped if they are None.

    Its own wrapping and gradients come back afterwards.
    """
    calls = {layer: _remove_calls(layer) for layer in module.modules()}
    grads = {parameter: parameter.grad for parameter in module.parameters()}
    was_guarded = module in guarded
    try:
        with set_aside(list(grads)):
            try:
                for parameter in grads:
                    parameter.grad = None
                if conventions is not None:
                    wrap(module, conventions)
                yield
            finally:
                unwrap(module)
    finally:
        if was_guarded:
            guarded.add(module)
        for layer, attributes in calls.items():
            vars(layer).update(attributes)
        for parameter, grad in grads.items():
            parameter.grad = grad
