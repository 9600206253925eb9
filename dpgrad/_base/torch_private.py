"""The private torch names that dpgrad uses, each under a plain name. No other module may use one directly.

torch may change these in any release. tests/test_torch_private.py has a test of the behaviour that dpgrad relies on for
each, so run it first when trying a new version of torch.

Nearly all are aliases or `attrgetter`s, not Python functions. Many run for every operator, where a function would cost
a call and add one more place at which Ctrl-C can strike.

Three kinds of private name have to stay where they are used. The same file tests them:

- what a subclass overrides: `Module._apply`, `_BatchNorm._check_input_dim` and `Optimizer._step_supports_amp_scaling`;
- the ATen operators that are keys of the rule tables in tracing/. If torch renames one, it has no rule and is refused;
- the names of autograd's nodes, such as "TBackward0". If torch renames one, a slower, general method takes over.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._vmap_internals import _vmap
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import _python_dispatch

# --- Torch functions ---
# torch documents how to define `__torch_function__`, but not how to switch it off or to inspect the stack of modes.

#: A block in which no `__torch_function__` is called, of a mode or of a tensor subclass.
disable_torch_function = torch._C.DisableTorchFunction
#: A block in which modes still see torch functions, but tensor subclasses do not. Where the block only hands a call on,
#: the public `torch.overrides.redispatch_function` is the candidate to replace it, but torch 2.11 does not have that.
disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
#: A block that turns torch functions back on inside either of those.
enable_torch_function = torch._C._EnableTorchFunction
#: Return whether `disable_torch_function` is in force. `disable_subclass_torch_function` does not count.
is_torch_function_disabled = torch._C._is_torch_function_all_disabled
#: Get and set which of the three blocks is in force, to repair the state if an interrupt has kept one from ending.
get_torch_function_state = torch._C._get_torch_function_state  # type: ignore[attr-defined]
set_torch_function_state = torch._C._set_torch_function_state  # type: ignore[attr-defined]
#: The `__torch_function__` of a subclass that wants none. The inherited one would wrap every result in the subclass.
no_torch_function: Any = torch._C._disabled_torch_function_impl
#: Return how many torch function modes are on in this thread.
count_function_modes = torch._C._len_torch_function_stack
#: Take the innermost torch function mode off the stack, without calling its `__exit__`.
pop_function_mode = torch._C._pop_torch_function_stack


def only_default_device_modes() -> bool:
    """Return whether each torch function mode that is on, if any, is that of `set_default_device` or `with device`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return all(type(mode).__module__ == "torch.utils._device" for mode in modes)  # torch imports that on first use.


# --- The dispatcher ---
# Only a dispatch mode sees each ATen operator. torch documents such modes, but keeps them in a private module.

#: The base class of dispatch modes.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
#: A block in which no `__torch_dispatch__` is called, of a mode or of a tensor subclass.
disable_torch_dispatch = torch._C._DisableTorchDispatch
#: Return whether torch has suspended `__torch_dispatch__`, as while it reads the list in `torch.tensor([a, b])`.
is_torch_dispatch_disabled = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Python)
#: Return how many dispatch modes are on in this thread.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
#: Take the innermost dispatch mode off the stack, without calling its `__exit__`.
pop_dispatch_mode = partial(torch._C._pop_torch_dispatch_stack, None)
#: An operator overload's schema: its name, its arguments, and which of those it writes to.
schema_of: Callable[[Any], Any] = attrgetter("_schema")

_MODE_FLAGS = [
    name for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_") and isinstance(value, bool)
]
#: Return the global flags that a dispatch mode sets on entry. torch.compile does nothing while they are set.
get_dispatch_mode_flags: Callable[[], tuple[bool, ...]] = partial(attrgetter(*_MODE_FLAGS), _python_dispatch)


def set_dispatch_mode_flags(flags: tuple[bool, ...]) -> None:
    """Put back what `get_dispatch_mode_flags` returned, if an interrupt has kept a mode's `__exit__` from doing so."""
    vars(_python_dispatch).update(zip(_MODE_FLAGS, flags, strict=True))
    with _python_dispatch.BaseTorchDispatchMode():
        pass  # Leaving a mode hands the flags on to torch's C++ side.


def operator_name_of(value: object) -> str | None:
    """Return "namespace::name" for anything from `torch.ops` or `torch.library.custom_op`, and otherwise None."""
    if isinstance(value, torch.library.CustomOpDef):
        return value._qualname
    if isinstance(value, torch._ops.OpOverloadPacket):
        return value._qualified_op_name
    if isinstance(value, torch._ops.OpOverload):
        return value._schema.name
    return None


def is_composite(operator: Any) -> bool:
    """Return whether an operator overload is written in terms of other operators.

    The overload's own `has_kernel_for_dispatch_key` also counts decompositions in Python, which eager mode never runs.
    """
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def has_own_kernel(operator: Any, device: torch.device) -> bool:
    """Return whether an operator overload has a kernel that was written for this kind of device."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


# --- Assignment to `.data` ---
# `target.data = source` calls no `__torch_function__` or `__torch_dispatch__` of `source`. Its only trace is one
# operator, which asks whether the two tensors are compatible.

#: Ask that question. It must be asked inside `skip_data_assignment_kernel` from within the kernel below.
can_assign_data = torch._has_compatible_shallow_copy_type
# Every tensor whose class defines `__torch_dispatch__` has this dispatch key.
_SUBCLASS_KEY = torch._C.DispatchKey.PythonTLSSnapshot
#: A block in which `can_assign_data` gives torch's own answer.
skip_data_assignment_kernel = partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_SUBCLASS_KEY))


def register_data_assignment_kernel(kernel: Callable[[Tensor, Tensor], bool]) -> torch.library.Library:
    """Have `kernel(target, source)` answer `can_assign_data` if either tensor's class defines `__torch_dispatch__`.

    The kernel stays registered for as long as the returned library lives.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, _SUBCLASS_KEY.name)
    return library


# --- Tensors and storages ---

#: How often a tensor or a view of it has been written to in place. The public interface can only increment this.
version_of: Callable[[Tensor], int] = attrgetter("_version")
#: The tensor that a view was taken from, or None for a tensor that is not a view.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
#: The hooks that `register_hook` has put on a tensor, by handle id, or None. A handle can only remove its own hook.
backward_hooks_of: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
#: `make_subclass(cls, tensor, requires_grad=False)` returns an alias that is a leaf. `as_subclass` returns a view.
make_subclass = Tensor._make_subclass
#: Exchange all that two tensors are in C++. `torch.utils.swap_tensors` also swaps their classes and attributes, and
#: refuses a tensor that has a weak reference.
swap_tensor_contents = torch._C._swap_tensor_impl
#: The address of a storage's C++ object. `data_ptr()` does not tell empty storages apart, and changes on a resize.
storage_address: Callable[[UntypedStorage], int] = attrgetter("_cdata")
#: Return how many tensors and Python storage objects use the storage at a `storage_address`.
storage_use_count = torch._C._storage_Use_Count

# --- Autograd ---

#: Turn gradients on or off. `torch.set_grad_enabled` and `no_grad` call this, so it is what a torch function mode sees.
set_grad_enabled = torch._C._set_grad_enabled
#: Return whether forward-mode gradients are on. Nothing else shows that a custom `autograd.Function` is running.
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
#: Return whether one of `torch.func`'s transforms, such as `vmap`, is running. Their tensors have no storage.
in_function_transform = torch._C._are_functorch_transforms_active
#: Return how many `forward_ad.dual_level` blocks are open, less one.
dual_level: Callable[[], int] = partial(attrgetter("_current_level"), forward_ad)
#: Return whether the running backward pass will reach a node. It raises for a leaf that `autograd.grad` was asked for.
will_execute_node = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
#: A node's number. Each thread numbers its nodes in the order in which it makes them.
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
#: Return the number that this thread's next node will get.
next_sequence_number = torch.autograd._get_sequence_nr
#: The `shape`, `dtype` and `device` of each gradient that a node takes: one for each output of its forward operator.
grad_metadata_of: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")
#: The `vmap` behind `autograd.grad(is_grads_batched=True)`. That option itself does not accept a `GradientEdge`.
autograd_vmap = _vmap
#: Return the innermost (pack, unpack) hooks for saved tensors, or None. The public interface can only set them.
saved_tensor_hooks: Callable[[], tuple[Any, Any] | None] = partial(
    torch._C._autograd._top_saved_tensors_default_hooks, True
)


def in_backward() -> bool:
    """Return whether this thread is running a backward pass, which includes a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def is_checkpoint_hook(pack_hook: Any) -> bool:
    """Return whether `pack_hook` is the one that a non-reentrant checkpoint has on during its first run."""
    return getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook.")


def wrap_recomputation(pack_hook: Any, wrapper: Callable[..., Any]) -> None:
    """Have the non-reentrant checkpoint that owns `pack_hook` call `wrapper(recompute, *args)` to recompute.

    The public way is the checkpoint's `context_fn`, which only the code that makes the checkpoint can pass.
    """
    frame = inspect.getclosurevars(pack_hook).nonlocals["frame"]
    frame.recompute_fn = partial(wrapper, frame.recompute_fn)


def wrap_reentrant_recomputation(node: Any, wrapper: Callable[..., Any]) -> None:
    """Do as `wrap_recomputation` does, if the autograd `node` is a reentrant checkpoint's that has no wrapper yet."""
    if hasattr(node, "run_function") and not hasattr(node, "has_wrapper"):
        node.run_function = partial(wrapper, node.run_function)
        node.has_wrapper = True


def saved_by(node: Any, name: str) -> Any:
    """Return the argument or result called `name` that a built-in autograd node has saved for its backward pass.

    A negative integer comes back as its unsigned 64-bit value. Only a custom Function has public `saved_tensors`.
    """
    return getattr(node, f"_saved_{name}")


def saved_without_hooks(node: Any, name: str) -> Any:
    """Return `saved_by(node, name)`, or None if there is none, it has been freed, or a hook would have to unpack it.

    A checkpoint's hook would recompute its whole function.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and raw.unpack_hook is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        return None


# --- Modules ---
# `named_parameters()` and its kin are slower, leave out duplicates and None, and give nothing that can be written to.

#: A module's own parameters, buffers and children by name: the very dicts in which it keeps them.
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
submodules_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
#: The names of a module's buffers that its `state_dict` leaves out.
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
#: The attributes that hold all that a module has registered. Two modules that share them have one `state_dict`.
MODULE_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
#: A module's hooks, by handle id. Nothing public lists them.
forward_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
forward_pre_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
#: The name of the method that runs a module's hooks and its `forward`.
CALL_IMPL = "_call_impl"
#: The name of an attribute that, if set, `module(...)` calls instead. Unlike a hook it surrounds the whole call, and
#: torch leaves it out of pickles and copies.
CALL_OVERRIDE = "_compiled_call_impl"
#: The method through which a module's `to()`, `cuda()`, `double()` and the like all convert its tensors.
converter_of: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_apply")
#: The base classes of all batch norms and of all instance norms, including the lazy ones and other libraries'.
BatchNormBase = _BatchNorm
InstanceNormBase = _InstanceNorm


# --- The compiler ---
# Dynamo takes a second to import, so what needs it is a function here.


def bound_backend(backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> Any:
    """Return the callable `(graph_module, example_inputs)` that torch.compile makes of these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


#: Return what Dynamo calls for each new frame in this thread. It is None outside `torch.compile`.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
#: The calls that stand in Dynamo's graphs for the start and the end of an autocast block.
enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
#: A call in Dynamo's graphs that only counts the use of an interface.
API_USAGE_LOG = torch._C._log_api_usage_once
#: Return the mode in which Dynamo's stand-ins for these inputs are made, or None if no compiler is running.
active_fake_mode = torch._guards.detect_fake_mode

_TORCH_MODULES = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "math", "builtins"}
    | {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
)
#: Return whether a `__module__` is one of those of torch's ordinary functions on tensors, or of Python's on numbers.
is_torch_module: Callable[[Any], bool] = _TORCH_MODULES.__contains__


def checkpoint_operator() -> Any:
    """Return the call that stands in Dynamo's graphs for `torch.utils.checkpoint`. Its first argument is a graph."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Ask Dynamo for a symbol for the size of one axis. The code that it traces may still fix that size."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


@contextmanager
def keeping_saved_tensors() -> Iterator[None]:
    """A block, in a backend, in which a graph is compiled so that `backward(retain_graph=True)` works on it."""
    from torch._functorch import config

    with config.patch(donated_buffer=False):
        yield
    # The backward pass runs under the default setting, where only an empty list says that no tensor is overwritten.
    metadata = torch._guards.TracingContext.get().fw_metadata
    if metadata is not None and metadata.bw_donated_idxs is None:
        metadata.bw_donated_idxs = []


def saved_by_backend(node: Any) -> list[Tensor]:
    """Return the tensors that an autograd node has saved, if it stands for a graph that AOTAutograd has compiled."""
    if node.name() != "CompiledFunctionBackward":
        return []
    saved = (*node.saved_tensors, *getattr(node, "_tensors_no_vc_check", ()))
    return [tensor for tensor in saved if isinstance(tensor, Tensor)]


def has_checkpoint_policy(body: torch.fx.GraphModule) -> bool:
    """Return whether the graph of a `checkpoint_operator` was given a `context_fn`."""
    return "_checkpoint_context_fn" in body.meta


def innermost_modes() -> tuple[Any, Any]:
    """Return the innermost torch function mode and the innermost dispatch mode. Either may be None."""
    return torch.overrides._get_current_function_mode(), _python_dispatch._get_current_dispatch_mode()


def stance_overrides_compile() -> bool:
    """Return whether `torch.compiler.set_stance` replaces a compiled function's backend, `fullgraph` or guards."""
    stance = torch._dynamo.eval_frame._stance
    keeps_options = stance.stance in ("default", "force_eager", "eager_on_recompile", "fail_on_recompile")
    return not keeps_options or stance.backend is not None or stance.skip_guard_eval_unsafe


#: Return something true if there are hooks for all modules. Dynamo does not notice one that is added later.
has_global_module_hooks: Callable[[], Any] = torch.nn.modules.module._has_any_global_hook


def callback_of(compiled: Any) -> Any:
    """Return the `dynamo_callback` under which a function from `torch.compile` runs, or None for any other object."""
    if not inspect.isfunction(compiled) or not hasattr(compiled, "_torchdynamo_inline"):
        return None
    return inspect.getclosurevars(compiled).nonlocals.get("callback")


def backend_of(callback: Any) -> Any:
    """Return the `bound_backend` behind a `dynamo_callback`."""
    return torch._dynamo.eval_frame.innermost_backend(callback)


def forget_graphs(code: Any) -> None:
    """Drop what Dynamo has compiled for a code object. It would otherwise keep that until the process ends."""
    torch._dynamo.reset_code(code)


def is_dynamo_mark(name: str) -> bool:
    """Return whether a tensor's attribute is one that `mark_dynamic` or the like has set."""
    return name.startswith(("_dynamo_", "_has_dynamo_")) or name == "_specialize_on"


def is_recompile_limit(error: Exception) -> bool:
    """Return whether `error` says that a function has been compiled as often as torch allows."""
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def never_compile(function: Any) -> Any:
    """Keep Dynamo from compiling a function's own frames. Unlike `torch.compiler.disable`, it can still be traced."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def inherit_dynamo_notes(original: torch.fx.GraphModule, new: torch.fx.GraphModule) -> None:
    """Tell a backend that `new` has the inputs of Dynamo's graph, and then more. CUDA graphs copy no parameter then."""
    new.meta.update(original.meta)
    new._param_name_to_source = {}  # type: ignore[assignment]
    sources = [getattr(node, "_dynamo_source", None) for node in original.graph.find_nodes(op="placeholder")]
    for node, source in zip_longest(new.graph.find_nodes(op="placeholder"), sources):
        node._dynamo_source = source


def _check_padding_mask(key_padding_mask: Tensor, src_len: int, bsz: int) -> None:
    """What Dynamo traces in place of attention's own check, whose message it cannot trace for symbolic sizes."""
    if key_padding_mask.shape[0] != bsz or key_padding_mask.shape[1] != src_len:
        raise AssertionError("key_padding_mask has the wrong shape")


@contextmanager
def dynamo_settings(recompile_limit: int | None) -> Iterator[None]:
    """A block in which Dynamo traces as dpgrad needs it to. None keeps torch's own limit."""
    config = torch._dynamo.config
    # Transformers adds these methods to every logger, and a call of one would break the graph.
    once_only = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    settings = {
        "skip_nnmodule_hook_guards": False,  # A hook that is added later must make a guard fail.
        "specialize_float": True,  # Otherwise a float that changes is read from a tensor.
        "suppress_errors": False,
        "ignore_logger_methods": {*config.ignore_logger_methods, *once_only},
        "recompile_limit": recompile_limit or config.recompile_limit,
    }
    # Dynamo would keep attention as one call, with the uses of its parameters hidden inside.
    rules = torch._dynamo.trace_rules.get_torch_obj_rule_map()
    attention = torch.nn.functional.multi_head_attention_forward
    check_mask: Any = torch.nn.functional._check_key_padding_mask  # type: ignore[attr-defined]
    try:
        rules[attention] = torch._dynamo.variables.UserFunctionVariable
        check_mask._torchdynamo_inline = _check_padding_mask
        with config.patch(settings):
            yield
    finally:
        rules[attention] = torch._dynamo.variables.TorchInGraphFunctionVariable
        vars(check_mask).pop("_torchdynamo_inline", None)


def compiled_module_in(wrapper: object) -> nn.Module | None:
    """Return the module that `torch.compile` made `wrapper` from, or None if it is no such wrapper."""
    submodules: Any = getattr(wrapper, "_modules", {})
    return submodules["_orig_mod"] if "_orig_mod" in submodules else None  # noqa: SIM401  A scripted one has no `get`.


# --- Operators that dpgrad calls or recognises ---

#: `embedding_bag` that always returns which row won each maximum. The public one may skip that for a detached table.
embedding_bag_with_details = torch._embedding_bag
#: The torch function that `pad_packed_sequence` calls, and so the one that a mode sees.
pad_packed = torch._pad_packed_sequence
#: The torch function that `F.grouped_mm` calls, and so the one that a mode sees.
grouped_mm = torch._grouped_mm
#: A reshape without a copy that autograd does not treat as a view, so a later write to it is an ordinary one.
unsafe_view = torch.ops.aten._unsafe_view

# A dispatch mode sees these names in place of the public calls. They are spelled as in the schema, less a final "_".
#: `unsafe_view`, with which `matmul` and `reshape` end.
UNSAFE_VIEW = "_unsafe_view"
#: `item()`, `float(x)`, `bool(x)` and every other way to read a tensor as one Python number.
READ_SCALAR = "_local_scalar_dense"
#: `to()` and its kin, if they copy.
TO_COPY = "_to_copy"
#: The inner operator of `x[index] = values`, which backward formulas call directly.
INDEX_PUT_IMPL = "_index_put_impl"
#: `pack_padded_sequence`. Its second result is the batch sizes.
PACK_PADDED = "_pack_padded_sequence"
#: `ctc_loss`, unless cuDNN or MIOpen computes it. Its second result has the sequences on its first axis.
CTC_LOSS = "_ctc_loss"
#: `F.grouped_mm`. Its operands are called `self`, `mat2` and `offs`.
GROUPED_MM = "_grouped_mm"

#: How the names of the torch functions begin that optimizers and `clip_grad_norm_` apply to lists of tensors.
FOREACH_PREFIX = "_foreach_"
#: The name of the torch function that `GradScaler.unscale_` calls, with (gradients, overflow flag, 1 / scale).
UNSCALE_GRADS = "_amp_foreach_non_finite_check_and_unscale_"
#: The name of the one that `GradScaler.update` calls, with (scale, count of updates, that overflow flag, ...).
UPDATE_SCALE = "_amp_update_scale_"
#: The name of the method that `ShardedGradScaler.update` calls instead on a CPU. It reads the flag with `item()`.
UPDATE_SCALE_ON_CPU = "_amp_update_scale_cpu_"

# --- Mixed precision, DistributedDataParallel and distributions ---

#: A block with autocast off on every device. `torch.autocast(enabled=False)` covers one type of device, and is slower.
disable_autocast = torch._C._DisableAutocast
#: Read and write the float32 precision of a backend's operation, such as ("cuda", "matmul"). The public attributes
#: cannot write ("mkldnn", "all"), and some of them raise once torch's test tools have been imported.
fp32_precision_of: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
set_fp32_precision: Callable[[str, str, str], object] = torch._C._set_fp32_precision_setter
#: The tensor in which a `GradScaler` counts its updates.
update_counter_of: Callable[[Any], Tensor] = attrgetter("_growth_tracker")
#: The parameters that a `DistributedDataParallel` was given as `delay_all_reduce_named_params`.
delayed_parameters_of: Callable[[Any], list[Tensor]] = attrgetter("_delay_all_reduce_params")
#: The attribute behind a `Distribution`'s `batch_shape`, which has no setter.
BATCH_SHAPE = "_batch_shape"
