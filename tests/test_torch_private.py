"""What dpgrad relies on in torch's private interfaces. Run this file first on a new version of torch."""

import ast
import copy
import pickle
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dpgrad._base import torch_private as private
from dpgrad.capture.table_rules import TABLE_RULES
from tests.private_names import is_operator, private_torch_names, words_in_strings

ROOT = Path(__file__).parent.parent
TRACING = ROOT / "dpgrad" / "tracing"
MODULE = ROOT / "dpgrad" / "_base" / "torch_private.py"
SOURCES = sorted(path for top in ("dpgrad", "grad_samplers", "accountants") for path in (ROOT / top).rglob("*.py"))
aten = torch.ops.aten


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_runs(script):
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Functions(TorchFunctionMode):
    """Records each torch function, with its arguments."""

    def __init__(self):
        self.calls = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls[func] = args
        return func(*args, **(kwargs or {}))

    def by_name(self):
        return {func.__name__: args for func, args in self.calls.items()}


class Operators(private.TorchDispatchMode):
    """Records each operator's name, spelled as in the tracer."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__.rstrip("_"))
        return func(*args, **(kwargs or {}))


class Heard(Exception):
    pass


class HearsFunctions(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise Heard


class HearsOperators(Tensor):
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise Heard


def who_hears_a_function(block):
    """Return whether a mode, and whether a subclass, hears of a torch function inside `block()`."""
    plain, subclassed = torch.ones(1), torch.ones(1).as_subclass(HearsFunctions)
    with Functions() as mode, block():
        torch.neg(plain)
    try:
        with block():
            torch.neg(subclassed)
    except Heard:
        return torch.neg in mode.calls, True
    return torch.neg in mode.calls, False


# --- Torch functions ---


def test_torch_functions_can_be_hidden_from_modes_and_subclasses():
    assert who_hears_a_function(private.disable_torch_function) == (False, False)


def test_torch_functions_can_be_hidden_from_subclasses_alone():
    assert who_hears_a_function(private.disable_subclass_torch_function) == (True, False)


@pytest.mark.parametrize("disable", [private.disable_torch_function, private.disable_subclass_torch_function])
def test_torch_functions_can_be_turned_back_on_inside_either_block(disable):
    with disable():
        assert who_hears_a_function(private.enable_torch_function) == (True, True)


def test_only_the_block_that_hides_everything_counts_as_disabled():
    assert not private.is_torch_function_disabled()
    with private.disable_subclass_torch_function():
        assert not private.is_torch_function_disabled()
    with private.disable_torch_function():
        assert private.is_torch_function_disabled()


def test_setting_the_earlier_state_undoes_a_block_that_has_not_ended():
    subclassed = torch.ones(1).as_subclass(HearsFunctions)
    state = private.get_torch_function_state()
    with private.disable_torch_function():
        private.set_torch_function_state(state)
        with pytest.raises(Heard):
            torch.neg(subclassed)


def test_a_subclass_without_a_torch_function_has_plain_results():
    class Quiet(Tensor):
        __torch_function__ = private.no_torch_function

    assert type(torch.ones(1).as_subclass(Quiet) + 1) is Tensor


def test_a_function_mode_can_be_left_without_its_exit():
    depth = private.count_function_modes()
    mode = Functions().__enter__()
    depth_inside = private.count_function_modes()
    private.pop_function_mode()
    torch.ones(1)
    assert (depth_inside, private.count_function_modes(), mode.calls) == (depth + 1, depth, {})


def test_the_default_devices_mode_is_told_from_other_function_modes():
    assert private.only_default_device_modes()
    with torch.device("cpu"):
        assert private.count_function_modes() == 1
        assert private.only_default_device_modes()
        with Functions():
            assert not private.only_default_device_modes()


# --- The dispatcher ---


def test_a_dispatch_mode_sees_the_operators_of_both_passes_in_its_own_thread():
    x = leaf(2)
    with Operators() as mode:
        x.sigmoid().sum().backward()
        other = threading.Thread(target=x.cos)
        other.start()
        other.join()
    assert isinstance(mode, private.TorchDispatchMode)
    assert {"sigmoid", "sigmoid_backward"} <= set(mode.names)
    assert "cos" not in mode.names


def test_operators_can_be_hidden_from_modes_and_subclasses_while_autograd_goes_on():
    x, subclassed = leaf(1), private.make_subclass(HearsOperators, torch.ones(1))
    with Operators() as mode, private.disable_torch_dispatch():
        product = x * subclassed
    assert mode.names == []
    assert product.grad_fn is not None
    with pytest.raises(Heard):
        x * subclassed


def test_dispatch_is_disabled_while_torch_reads_a_list_of_tensors():
    answers = []

    class Number(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            answers.append(private.is_torch_dispatch_disabled())
            return super().__torch_function__(func, types, args, kwargs)

    number = torch.tensor(1.0).as_subclass(Number)
    float(number)
    assert answers == [False]
    torch.tensor([number, number])
    assert answers[-1] is True


def test_a_dispatch_mode_can_be_left_without_its_exit():
    depth, flags = private.count_dispatch_modes(), private.get_dispatch_mode_flags()
    mode = Operators().__enter__()
    depth_inside = private.count_dispatch_modes()
    private.pop_dispatch_mode()
    flags_left_behind = private.get_dispatch_mode_flags()
    private.set_dispatch_mode_flags(flags)
    torch.ones(1)
    assert (depth_inside, private.count_dispatch_modes(), mode.names) == (depth + 1, depth, [])
    assert all(flags_left_behind)
    assert not any(private.get_dispatch_mode_flags())
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_schema_tells_the_arguments_their_defaults_and_which_are_written():
    schema = private.schema_of(aten.add.out)
    arguments = {argument.name: argument for argument in schema.arguments}
    assert schema.name == "aten::add"
    assert list(arguments) == ["self", "other", "alpha", "out"]
    assert arguments["alpha"].has_default_value() and arguments["alpha"].default_value == 1
    assert arguments["self"].alias_info is None and not arguments["self"].is_out
    assert arguments["out"].alias_info.is_write and arguments["out"].is_out
    assert [str(argument.type) for argument in private.schema_of(aten.sum.dim_IntList).arguments[:3]] == [
        "Tensor",
        "Optional[List[int]]",
        "bool",
    ]


def test_a_composite_operator_reaches_a_mode_whole_only_in_inference_mode_and_can_be_decomposed():
    x = torch.randn(2, 2)
    with Operators() as usual:
        F.linear(x, x)
    with torch.inference_mode(), Operators() as inferring:
        F.linear(x, x)
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.mm.default)
    assert "linear" not in usual.names and inferring.names == ["linear"]
    torch.testing.assert_close(aten.linear.default.decompose(x, x), x @ x.T)


def test_a_composite_operator_may_also_have_a_kernel_of_its_own():
    cpu = torch.device("cpu")
    assert private.is_composite(aten.silu_backward.default) and private.has_own_kernel(aten.silu_backward.default, cpu)
    assert not private.has_own_kernel(aten.linear.default, cpu)


def test_each_form_of_a_custom_operator_gives_its_name():
    @torch.library.custom_op("dpgrad_tests::named", mutates_args=())
    def named(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    forms = [named, torch.ops.dpgrad_tests.named, torch.ops.dpgrad_tests.named.default]
    assert [private.operator_name_of(form) for form in forms] == ["dpgrad_tests::named"] * 3
    assert private.operator_name_of(torch.add) is None


# --- Assignment to `.data` ---


def test_the_compatibility_question_is_the_one_that_assigning_data_asks():
    target, dense, sparse = torch.ones(2), torch.ones(3), torch.ones(2).to_sparse()
    assert private.can_assign_data(target, dense) and not private.can_assign_data(target, sparse)
    target.data = dense
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        target.data = sparse


def test_a_kernel_hears_of_a_subclass_being_assigned_to_data_and_nothing_else_does():
    # In a process of its own, because in this one dpgrad has registered its kernel.
    script = """
import sys, torch
from dpgrad._base import torch_private as private

class Deaf(torch.Tensor):
    __torch_function__ = __torch_dispatch__ = classmethod(lambda *args: sys.exit("the subclass was told"))

def kernel(target, source):
    heard.append((id(target), id(source)))
    with private.disable_torch_function(), private.skip_data_assignment_kernel():
        return private.can_assign_data(target, source)

heard = []
library = private.register_data_assignment_kernel(kernel)
target, source = torch.zeros(2), private.make_subclass(Deaf, torch.ones(2))
target.data = torch.zeros(2)
assert heard == [], heard
target.data = source
assert heard == [(id(target), id(source))], heard
assert target.tolist() == [1, 1]
"""
    assert_runs(script)


# --- Tensors and storages ---


def test_the_version_counts_writes_through_views_but_not_through_data():
    x = torch.ones(2)
    before = private.version_of(x)
    x[:1].add_(1)
    x.detach().add_(1)
    x.data.add_(1)
    assert (before, private.version_of(x)) == (0, 2)


def test_the_base_of_a_view_of_a_view_is_the_first_tensor():
    x = torch.ones(4)
    assert private.base_of(x) is None
    assert private.base_of(x[1:].view(3, 1)) is x


def test_autograd_calls_whatever_is_put_in_a_tensors_hooks():
    x = leaf(1)
    assert private.backward_hooks_of(x) is None
    handle = x.register_hook(lambda grad: grad * 2)
    private.backward_hooks_of(x)[handle.id] = lambda grad: grad * 3
    x.sum().backward()
    assert x.grad.item() == 3
    handle.remove()
    assert not private.backward_hooks_of(x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_make_subclass_gives_a_leaf_that_shares_memory_and_is_no_view(requires_grad):
    x = leaf(2) * 2
    alias = private.make_subclass(nn.Parameter, x, requires_grad)
    assert type(alias) is nn.Parameter and alias.data_ptr() == x.data_ptr()
    assert alias.is_leaf and alias.requires_grad == requires_grad and private.base_of(alias) is None


def test_swapping_contents_detaches_a_view_in_place_and_keeps_its_attributes():
    view = leaf(3)[1:]
    view.note, address = "kept", view.data_ptr()
    private.swap_tensor_contents(view, private.make_subclass(Tensor, view))
    assert view.grad_fn is None and private.base_of(view) is None
    assert (view.note, view.data_ptr()) == ("kept", address)


def test_aliases_have_one_storage_address_and_empty_tensors_each_their_own():
    x, empty, other_empty = torch.ones(2), torch.ones(0), torch.ones(0)
    addresses = [private.storage_address(each.untyped_storage()) for each in (x, x.data[1:], empty, other_empty)]
    assert addresses[0] == addresses[1]
    assert len(set(addresses)) == 3


def test_a_storage_is_used_by_its_python_object_and_by_each_tensor():
    x = torch.ones(2)
    storage = x.untyped_storage()
    address = private.storage_address(storage)
    assert private.storage_use_count(address) == 2
    view = x[1:]
    assert private.storage_use_count(address) == 3
    del view
    assert private.storage_use_count(address) == 2


def test_a_storage_keeps_its_python_attributes_for_as_long_as_any_tensor_uses_it():
    view = torch.ones(2).detach()[1:]
    vars(view.untyped_storage())["note"] = "kept"
    assert view.detach().untyped_storage().note == "kept"


# --- Autograd ---


def test_no_grad_reaches_a_mode_as_set_grad_enabled():
    with Functions() as mode, torch.no_grad():
        pass
    assert list(mode.calls) == [private.set_grad_enabled]
    with torch.no_grad():
        private.set_grad_enabled(True)
        assert torch.is_grad_enabled()


def test_forward_gradients_are_off_in_a_custom_function_but_not_under_no_grad():
    answers = []

    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            answers.append(private.is_forward_grad_enabled())
            return x.clone()

    Asking.apply(leaf(1))
    with torch.no_grad():
        answers.append(private.is_forward_grad_enabled())
    assert answers == [False, True]


def test_a_backward_pass_tells_whether_it_is_for_a_leaf():
    weight, x, answers = leaf(1), leaf(1), []
    accumulator = get_gradient_edge(weight).node
    out = weight * x
    out.register_hook(lambda grad: answers.append(private.will_execute_node(accumulator)))
    out.backward(retain_graph=True)
    out.backward(inputs=[x], retain_graph=True)
    torch.autograd.grad(out, x, retain_graph=True)
    assert answers == [True, False, False]
    with pytest.raises(RuntimeError, match="leaf"):
        torch.autograd.grad(out, weight)


def test_nodes_are_numbered_in_the_order_in_which_they_are_made():
    first = leaf(1).exp()
    last = first.sin()
    assert private.sequence_number_of(first.grad_fn) < private.sequence_number_of(last.grad_fn)
    assert private.sequence_number_of(last.grad_fn) == private.next_sequence_number() - 1


def test_a_node_knows_the_shape_type_and_device_of_each_output():
    x = leaf(5, 2)
    pieces = x.double().split(3)
    described = [(tuple(each.shape), each.dtype, each.device) for each in private.grad_metadata_of(pieces[0].grad_fn)]
    assert described == [((3, 2), torch.float64, x.device), ((2, 2), torch.float64, x.device)]
    assert [tuple(each.shape) for each in private.grad_metadata_of(get_gradient_edge(x).node)] == [(5, 2)]


def test_autograds_vmap_batches_gradients_from_an_edge_and_passes_none_through():
    x, unused, grads = leaf(3), leaf(1), torch.randn(4, 3)
    edge = get_gradient_edge(x.sin())

    def pull_back(grad):
        return torch.autograd.grad([edge], [x, unused], [grad], retain_graph=True, allow_unused=True)

    batched, missing = private.autograd_vmap(pull_back, allow_none_pass_through=True)(grads)
    torch.testing.assert_close(batched, grads * x.cos())
    assert missing is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_is_in_backward(reentrant):
    answers = []

    def block(x):
        answers.append(private.in_backward())
        return x.sin()

    checkpoint(block, leaf(1), use_reentrant=reentrant).backward()
    assert [*answers, private.in_backward()] == [False, True, False]


def test_the_innermost_hooks_for_saved_tensors_can_be_read():
    outer, inner = (torch.clone, torch.detach), (torch.detach, torch.clone)
    assert private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(*outer):
        with torch.autograd.graph.saved_tensors_hooks(*inner):
            assert private.saved_tensor_hooks() == inner
        assert private.saved_tensor_hooks() == outer
    assert not private.is_checkpoint_hook(outer[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_can_be_given_a_wrapper_for_its_recomputation(reentrant):
    events = []

    def wrapper(recompute, *args):
        events.append("wrapper")
        return recompute(*args)

    def block(x):
        events.append("block")
        hooks = private.saved_tensor_hooks()
        if hooks is not None and private.is_checkpoint_hook(hooks[0]):
            private.wrap_recomputation(hooks[0], wrapper)
        return x.sin()

    x = leaf(1)
    out = checkpoint(block, x, use_reentrant=reentrant)
    private.wrap_reentrant_recomputation(out.grad_fn, wrapper)
    out.backward()
    assert events == ["block", "wrapper", "block"]
    torch.testing.assert_close(x.grad, x.cos())


def test_a_checkpoint_makes_a_torch_call_before_its_own_hooks_are_on():
    hooks = []

    class NoteHooks(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            hooks.append(private.saved_tensor_hooks())
            return func(*args, **(kwargs or {}))

    x = leaf(1)
    with NoteHooks():
        checkpoint(torch.sin, x, use_reentrant=False)
    assert hooks[0] is None
    assert hooks[-1] is not None


UNSIGNED = 1 << 64
IDS = torch.tensor([2, 0])
MATRIX, SCALES = torch.arange(9.0).view(3, 3).requires_grad_(), torch.arange(1.0, 4.0).requires_grad_()
LENGTHS = SCALES.view(3, 1)
# The node that each call on a [3, 3] matrix makes, and what dpgrad reads of it: values, or a function of (x, result).
NODES = {
    "ToCopyBackward0": (lambda x: x.double(), {}),
    "CloneBackward0": (lambda x: x.clone(), {}),
    "AliasBackward0": (lambda x: x[...], {}),
    "ExpandBackward0": (lambda x: x.expand(2, 3, 3), {}),
    "ViewBackward0": (lambda x: x.view(9), {}),
    "UnsafeViewBackward0": (lambda x: x.T.reshape(9), {}),
    "ReshapeAliasBackward0": (lambda x: x.T.reshape(3, 3, 1), {}),
    "UnsqueezeBackward0": (lambda x: x.unsqueeze(0), {}),
    "SqueezeBackward0": (lambda x: x.squeeze(), {}),
    "SqueezeBackward1": (lambda x: x.squeeze(0), {}),
    "SqueezeBackward2": (lambda x: x.squeeze((0, 1)), {}),
    "TBackward0": (lambda x: x.t(), {}),
    "TransposeBackward0": (lambda x: x.transpose(0, -1), {"dim0": 0, "dim1": UNSIGNED - 1}),
    "PermuteBackward0": (lambda x: x.permute(1, 0), {"dims": (1, 0)}),
    "SplitBackward0": (lambda x: x.split(2, 1)[0], {"dim": 1}),
    "SplitWithSizesBackward0": (lambda x: x.split([1, 2], 1)[0], {"dim": 1}),
    "SliceBackward0": (lambda x: x[:, 1:3:2], {"dim": 1, "start": 1, "end": 3, "step": 2}),
    "SelectBackward0": (lambda x: x.select(1, 2), {"dim": 1, "index": 2}),
    "ConstantPadNdBackward0": (lambda x: F.pad(x, (1, 2)), {"pad": (1, 2)}),
    "CatBackward0": (lambda x: torch.cat([x, x], 1), {"dim": 1}),
    "IndexSelectBackward0": (lambda x: x.index_select(1, IDS), {"dim": 1, "index": IDS}),
    "IndexBackward0": (lambda x: x[:, IDS], {"indices": (None, IDS)}),
    "EmbeddingBackward0": (
        lambda x: F.embedding(IDS, x),
        {"indices": IDS, "padding_idx": UNSIGNED - 1, "scale_grad_by_freq": False},
    ),
    "MmBackward0": (lambda x: x @ MATRIX, {"self": lambda x, out: x, "mat2": MATRIX}),
    "BmmBackward0": (lambda x: x[None].bmm(MATRIX[None]), {"self": lambda x, out: x[None], "mat2": MATRIX[None]}),
    "AddmmBackward0": (
        lambda x: torch.addmm(SCALES, x, MATRIX, beta=2, alpha=3),
        {"mat1": lambda x, out: x, "mat2": MATRIX, "beta": 2, "alpha": 3},
    ),
    "SoftmaxBackward0": (lambda x: x.softmax(1), {"dim": 1, "result": lambda x, out: out}),
    "LogSoftmaxBackward0": (lambda x: x.log_softmax(1), {"dim": 1, "result": lambda x, out: out}),
    "NativeLayerNormBackward0": (
        lambda x: F.layer_norm(x, (3,), SCALES, eps=0),
        {
            "normalized_shape": (3,),
            "weight": SCALES,
            "input": lambda x, out: x,
            "result1": lambda x, out: x.mean(1, keepdim=True),
            "result2": lambda x, out: 1 / x.std(1, correction=0, keepdim=True),
        },
    ),
    "WeightNormInterfaceBackward0": (
        lambda x: torch._weight_norm(x, LENGTHS, 0),
        {"dim": 0, "v": lambda x, out: x, "g": LENGTHS, "result1": lambda x, out: x.norm(dim=1, keepdim=True)},
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_the_name_and_the_saved_values_that_the_rules_expect(name):
    call, saved = NODES[name]
    x = leaf(3, 3)
    out = call(x)
    assert out.grad_fn.name() == name
    for key, expected in saved.items():
        value = private.saved_by(out.grad_fn, key)
        if type(expected) is int:
            assert value == expected, key
        else:
            torch.testing.assert_close(value, expected(x, out) if callable(expected) else expected)


def test_a_saved_value_is_read_only_if_no_hook_has_packed_it():
    x = leaf(2)
    out = x * 3
    assert private.saved_without_hooks(out.grad_fn, "other") == 3
    assert private.saved_without_hooks(out.grad_fn, "mat1") is None
    out.sum().backward()
    assert private.saved_without_hooks(out.grad_fn, "other") is None
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, pytest.fail):
        assert private.saved_without_hooks((x * torch.ones(2)).grad_fn, "other") is None


def test_every_node_with_a_rule_is_tested():
    assert set(TABLE_RULES) == set(NODES)


def test_only_a_leafs_node_has_a_variable_and_a_node_can_be_called_for_its_backward():
    x = leaf(2)
    node = (x * 3).grad_fn
    assert not hasattr(node, "variable")
    assert node.next_functions[0][0].variable is x
    assert node(torch.ones(2))[0].tolist() == [3, 3]


# --- Modules ---


def test_writing_to_a_modules_own_dicts_changes_the_module():
    module = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    norm, weight, mean = module[0], torch.ones(2), torch.ones(2)
    assert private.parameters_of(norm) == {"weight": None, "bias": None}
    assert private.buffers_of(module) == {}
    private.parameters_of(norm)["weight"] = weight
    private.buffers_of(norm)["running_mean"] = mean
    private.submodules_of(module)["again"] = norm
    assert norm.weight is weight and norm.running_mean is mean and module.again is norm


def test_modules_that_share_their_registries_have_one_state():
    module, twin = nn.Linear(1, 1), nn.Module()
    vars(twin).update({name: vars(module)[name] for name in private.MODULE_REGISTRIES})
    module.child = nn.Linear(1, 1, bias=False)
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert private.unsaved_buffers_of(module) == {"unsaved"}
    assert list(twin.state_dict()) == ["weight", "bias", "saved", "child.weight"]


def test_a_modules_hooks_can_be_listed_and_deleted():
    module = nn.Identity()
    before = module.register_forward_pre_hook(lambda module, args: args[0] + 1)
    after = module.register_forward_hook(lambda module, args, out: out * 10)
    assert list(private.forward_hooks_of(module)) == [after.id]
    assert module(1) == 20
    del private.forward_pre_hooks_of(module)[before.id]
    assert module(1) == 10


def test_a_call_override_surrounds_the_hooks_and_is_left_out_of_copies():
    module = nn.Identity()
    assert getattr(module, private.CALL_OVERRIDE) is None
    setattr(module, private.CALL_OVERRIDE, lambda x: ["around", getattr(type(module), private.CALL_IMPL)(module, x)])
    assert copy.deepcopy(module)(1) == pickle.loads(pickle.dumps(module))(1) == 1
    module.register_forward_hook(lambda module, args, out: out * 10)
    assert module(1) == ["around", 10]


def test_converting_a_parent_goes_through_each_childs_converter():
    class Wrapper(nn.Module):
        def _apply(self, *args, **kwargs):
            private.converter_of(unregistered)(*args, **kwargs)
            return self

    unregistered = nn.Linear(1, 1)
    nn.Sequential(Wrapper()).double()
    assert unregistered.weight.dtype == torch.float64


def test_every_batch_norm_and_instance_norm_has_its_own_base():
    for name in dir(nn):
        if "BatchNorm" in name or "InstanceNorm" in name:
            kind = getattr(nn, name)
            assert issubclass(kind, private.BatchNormBase) == ("BatchNorm" in name), name
            assert issubclass(kind, private.InstanceNormBase) == ("InstanceNorm" in name), name


def test_a_batch_norm_that_checks_no_rank_takes_any():
    class AnyRank(private.BatchNormBase):
        def _check_input_dim(self, input):
            pass

    for shape in [(2, 3), (2, 3, 4, 4)]:
        x = torch.randn(shape)
        torch.testing.assert_close(AnyRank(3, eps=1e-12).eval()(x), x)


# --- The compiler ---


def test_a_bound_backend_gets_its_mode():
    def backend(graph, inputs, mode):
        return graph, inputs, mode

    assert private.bound_backend(backend, "fast", None, None)("graph", []) == ("graph", [], "fast")
    assert private.bound_backend("inductor", "max-autotune", None, None).config["max_autotune"]


def graphs_of(function, *inputs):
    """Return each (graph, example inputs, fake mode) that Dynamo hands a backend for one call."""
    seen = []

    def backend(graph, examples):
        seen.append((graph, examples, private.active_fake_mode(examples)))
        return graph

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return seen


def targets(graph):
    return [node.target for node in graph.graph.nodes]


def test_the_backend_of_a_running_or_a_stored_compile_is_found():
    seen = []

    @private.never_compile
    def look():
        seen.append(private.dynamo_callback())

    def backend(graph, inputs):
        return graph

    look()
    compiled = torch.compile(look, backend=backend, dynamic=True)
    compiled()
    outside, inside = seen
    assert outside is None
    for callback in (inside, private.callback_of(compiled)):
        assert private.backend_of(callback) == private.bound_backend(backend, None, None, True)
    assert private.callback_of(look) is None
    assert private.callback_of(None) is None


def test_a_stance_that_overrides_the_options_of_compile_is_told_from_one_that_does_not():
    assert not private.stance_overrides_compile()
    with torch.compiler.set_stance("eager_on_recompile"):
        assert not private.stance_overrides_compile()
    for keywords in ({"stance": "eager_then_compile"}, {"force_backend": "eager"}, {"skip_guard_eval_unsafe": True}):
        with torch.compiler.set_stance(**keywords):
            assert private.stance_overrides_compile()


def test_what_a_backend_has_saved_is_found():
    x = leaf(3)
    out = torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
    assert [tensor.data_ptr() for tensor in private.saved_by_backend(out.grad_fn)] == [x.data_ptr()]
    assert private.saved_by_backend(x.sin().grad_fn) == []


def test_a_function_whose_graphs_are_forgotten_is_compiled_again():
    def function(x):
        return x.sin()

    graphs = []
    compiled = torch.compile(function, backend=lambda graph, examples: graphs.append(graph) or graph)
    compiled(torch.ones(2))
    private.forget_graphs(function.__code__)
    compiled(torch.ones(2))
    assert len(graphs) == 2


def test_a_hook_for_all_modules_is_found():
    assert not private.has_global_module_hooks()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
        assert private.has_global_module_hooks()


def test_blocks_and_checkpoints_are_calls_in_a_graph():
    def function(x):
        nn.Identity()
        with torch.autocast("cpu"):
            x = x.sin()
        return checkpoint(torch.cos, x, use_reentrant=False)

    ((graph, _, _),) = graphs_of(function, leaf(2))
    calls = {private.API_USAGE_LOG, private.enter_autocast, private.exit_autocast, private.checkpoint_operator()}
    assert calls <= set(targets(graph))
    (body,) = graph.children()
    assert not private.has_checkpoint_policy(body)


def test_a_checkpoints_policy_is_noted_on_its_graph():
    policy = partial(create_selective_checkpoint_contexts, [aten.cos.default])
    ((graph, _, _),) = graphs_of(lambda x: checkpoint(torch.cos, x, use_reentrant=False, context_fn=policy), leaf(2))
    assert all(map(private.has_checkpoint_policy, graph.children()))


def test_a_marked_axis_is_symbolic_unless_the_code_fixes_it():
    x = leaf(3, 2)
    private.mark_dynamic(x, 0)
    ((_, examples, mode),) = graphs_of(lambda x: x.sin(), x)
    assert isinstance(examples[0], torch.SymInt)
    with mode:
        assert isinstance(torch.empty(examples[0]).size(0), torch.SymInt)
    assert private.active_fake_mode([x]) is None
    assert len(graphs_of(lambda x: x + torch.ones(3, 2), x)) == 1


def test_the_marks_that_dynamo_sets_on_a_tensor_are_recognised():
    x = leaf(3, 2)
    private.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(x, 1)
    assert vars(x)
    assert all(map(private.is_dynamo_mark, vars(x)))


def test_the_error_at_the_recompile_limit_is_recognised():
    compiled = torch.compile(lambda x, name: x + len(name), backend="eager", fullgraph=True)
    with private.dynamo_settings(1):
        compiled(leaf(2), "a")
        with pytest.raises(Exception, match="fullgraph") as caught:
            compiled(leaf(2), "bc")
    assert private.is_recompile_limit(caught.value)
    assert not private.is_recompile_limit(RuntimeError())


def test_a_copied_graph_keeps_its_parameters_static():
    ((graph, _, _),) = graphs_of(nn.Linear(2, 2), leaf(3, 2))
    new = torch.fx.GraphModule(nn.Module(), copy.deepcopy(graph.graph))
    private.inherit_dynamo_notes(graph, new)
    from torch._functorch._aot_autograd.frontend_utils import _try_get_metadata_from_dynamo

    sources, _ = _try_get_metadata_from_dynamo(new, {}.keys(), 3, [])
    assert len(set(sources)) == 3


def test_a_graph_that_keeps_its_saved_tensors_allows_a_second_pass():
    def backend(graph, examples):
        with private.keeping_saved_tensors():
            return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    loss = torch.compile(lambda x: x.sin().sin().sum(), backend=backend, dynamic=True)(leaf(3))
    loss.backward(retain_graph=True)
    loss.backward()


def test_torchs_functions_are_told_from_other_callables():
    functions = [torch.add, torch.einsum, F.linear, F.relu, torch.linalg.norm, torch.fft.rfft, torch.special.expit]
    assert all(private.is_torch_module(function.__module__) for function in functions)
    assert not any(private.is_torch_module(function.__module__) for function in (aten.add.Tensor, leaf, checkpoint))


def test_the_innermost_modes_are_found():
    assert private.innermost_modes() == (None, None)
    with Functions(), Functions() as functions, Operators() as operators:
        assert private.innermost_modes() == (functions, operators)


def test_dynamo_sees_into_attention_and_notices_a_new_hook_under_dpgrads_settings():
    attention, x = nn.MultiheadAttention(2, 1), leaf(3, 2, 2)
    with private.dynamo_settings(None):
        mask = torch.zeros(2, 3, dtype=torch.bool)
        private.mark_dynamic(mask, 0)
        ((graph, _, _),) = graphs_of(lambda x, mask: attention(x, x, x, key_padding_mask=mask), x, mask)
        layer = nn.Identity()
        compiled = torch.compile(lambda x: layer(x + 1), backend="eager")
        compiled(x)
        layer.register_forward_hook(lambda module, args, out: out * 0)
        assert not compiled(x).any()
    assert F.linear in targets(graph)
    ((graph, _, _),) = graphs_of(lambda x: attention(x, x, x), x)
    assert F.multi_head_attention_forward in targets(graph)


def test_the_module_in_a_compiled_wrapper_is_found():
    module = nn.Linear(1, 1)
    assert private.compiled_module_in(torch.compile(module, backend="eager")) is module
    assert private.compiled_module_in(nn.Sequential(module)) is None
    assert private.compiled_module_in("no module") is None


# --- Operators ---


def test_embedding_bag_tells_which_row_won_each_maximum_of_a_detached_table():
    table = torch.tensor([[1.0, 6.0], [5.0, 2.0], [3.0, 4.0]])
    ids, offsets, maximum = torch.tensor([0, 1, 2]), torch.tensor([0, 2]), 2
    out, *details = private.embedding_bag_with_details(table, ids, offsets, False, maximum, False, None, False, -1)
    assert torch.equal(out, F.embedding_bag(ids, table, offsets, mode="max"))
    assert details[2].tolist() == [[1, 0], [2, 2]]


def test_packing_and_padding_reach_the_modes_under_their_private_names():
    x = torch.ones(3, 2, 1)
    with Operators() as operators:
        packed = pack_padded_sequence(x, [3, 1])
    with Functions() as functions:
        pad_packed_sequence(packed)
    assert private.PACK_PADDED in operators.names
    assert getattr(aten, private.PACK_PADDED)(x, torch.tensor([3, 1]), False)[1].tolist() == [2, 1, 1]
    assert functions.calls[private.pad_packed][0] is packed.data


def test_a_grouped_product_reaches_both_kinds_of_mode_under_its_private_name():
    x, weight, offsets = torch.randn(3, 4), torch.randn(2, 4, 4), torch.tensor([1, 3], dtype=torch.int32)
    with Operators() as operators:
        F.grouped_mm(x, weight, offs=offsets)
    with Functions() as functions:
        F.grouped_mm(x, weight, offs=offsets)
    assert private.GROUPED_MM in operators.names
    assert functions.calls[private.grouped_mm][1] is weight
    arguments = private.schema_of(getattr(aten, private.GROUPED_MM).default).arguments
    assert [argument.name for argument in arguments[:4]] == ["self", "mat2", "offs", "bias"]


def test_torchs_own_ctc_kernel_returns_its_sums_with_the_sequences_first():
    arguments = torch.randn(5, 2, 4).log_softmax(2), torch.tensor([[1], [2]]), [5, 5], [1, 1]
    with Operators() as operators:
        nn.functional.ctc_loss(*arguments)
    assert private.CTC_LOSS in operators.names
    assert getattr(aten, private.CTC_LOSS)(*arguments)[1].shape[:2] == (2, 5)


def test_an_unsafe_view_shares_memory_though_neither_autograd_nor_its_schema_say_so():
    x = leaf(4) * 2
    with Operators() as mode:
        out = private.unsafe_view(x, (2, 2))
    assert out.data_ptr() == x.data_ptr() and out.grad_fn is not None
    assert private.base_of(out) is None and not private.unsafe_view.default.is_view
    assert mode.names == [private.UNSAFE_VIEW]


@pytest.mark.parametrize("read", [Tensor.item, float, int, bool, complex, lambda x: [0, 1][x]])
def test_every_way_to_read_one_number_is_one_operator(read):
    x = torch.tensor(1)
    with Operators() as mode:
        read(x)
    assert private.READ_SCALAR in mode.names


def test_a_conversion_is_one_operator():
    x = torch.ones(1)
    with Operators() as mode:
        x.double(), x.to(torch.int8), x.to(torch.float32)
    assert mode.names == [private.TO_COPY] * 2


def test_the_inner_index_put_takes_the_arguments_of_the_public_one():
    inner = getattr(aten, private.INDEX_PUT_IMPL + "_").default
    names, public_names = (
        [argument.name for argument in private.schema_of(each).arguments] for each in (inner, aten.index_put_.default)
    )
    assert names[: len(public_names)] == public_names
    assert inner(torch.zeros(3), [IDS], torch.tensor([1.0, 2.0])).tolist() == [2, 0, 1]


def test_each_private_operator_in_the_rule_tables_exists():
    tables = [path for path in SOURCES if path.parent == TRACING and "rules" in path.name]
    names = {word for path in tables for _, word in words_in_strings(ast.parse(path.read_text()))}
    newer = {"_upsample_lanczos2d_aa"} if torch.__version__ < "2.13" else set()
    assert "_softmax" in names
    assert {name for name in names if not is_operator(name)} <= newer


def test_functions_on_lists_of_gradients_are_named_after_those_on_one():
    weight = leaf(2)
    weight.grad = torch.ones(2)
    with Functions() as mode:
        nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
        nn.utils.clip_grad_value_([weight], 1.0, foreach=True)
        torch.optim.SGD([weight], foreach=True).zero_grad(set_to_none=False)
    assert {private.FOREACH_PREFIX + name for name in ("mul_", "clamp_min_", "zero_")} <= set(mode.by_name())


# --- Mixed precision, DistributedDataParallel and distributions ---


def test_autocast_can_be_suspended():
    x = torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        with private.disable_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_a_precision_that_nobody_has_set_follows_the_one_above_it():
    assert_runs("""
import torch
from dpgrad._base import torch_private as private
for above, precision in [(("generic", "all"), "tf32"), (("cuda", "all"), "ieee")]:
    private.set_fp32_precision(*above, precision)
    assert private.fp32_precision_of("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision == precision
""")


def scaled_backward(optimizer_class, factor=1.0):
    weight, scaler = leaf(1), torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    scaler.scale(weight * factor).backward()
    return weight, optimizer_class([weight]), scaler


def test_a_scaler_unscales_through_one_function_and_backs_off_if_its_flag_is_set_later():
    weight, optimizer, scaler = scaled_backward(torch.optim.SGD)
    with Functions() as mode:
        scaler.unscale_(optimizer)
    grads, overflow, inverse_scale = mode.by_name()[private.UNSCALE_GRADS]
    assert grads[0] is weight.grad and (overflow.item(), inverse_scale.item()) == (0, 0.25)
    overflow.fill_(1)
    scaler.update()
    assert scaler.get_scale() == 2


def test_a_scaler_leaves_unscaling_and_skipping_to_an_optimizer_that_asks_for_it():
    seen = []

    class Asking(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            seen.append((self.grad_scale.item(), weight.grad.item()))

    for factor in (1.0, torch.inf):
        weight, optimizer, scaler = scaled_backward(Asking, factor)
        scaler.step(optimizer)
        assert "grad_scale" not in vars(optimizer)
    assert seen == [(4, 4), (4, torch.inf)]


@pytest.mark.parametrize(("discounted", "scale"), [(0, 8), (1, 4)])
def test_a_step_taken_off_the_count_in_a_scalers_update_does_not_count_towards_growth(discounted, scale):
    class Discounting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == private.UPDATE_SCALE:
                args[1].sub_(discounted)
            return func(*args, **(kwargs or {}))

    _, optimizer, scaler = scaled_backward(torch.optim.SGD)
    scaler.step(optimizer)
    with Discounting():
        scaler.update()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == scale


def test_a_sharded_scaler_on_a_cpu_reads_its_flag_once_and_then_counts_the_update():
    seen = []

    class Flag(torch.Tensor):
        def item(self):
            seen.append(private.update_counter_of(scaler).item())
            return 0.0

    scaler = ShardedGradScaler("cpu")
    scaler.scale(leaf(1))
    getattr(scaler, private.UPDATE_SCALE_ON_CPU)(torch.zeros(1).as_subclass(Flag))
    assert seen == [0]
    assert private.update_counter_of(scaler).item() == 1


def test_ddp_tells_which_parameters_it_reduces_late(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        layer = nn.Linear(1, 1)
        usual = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        delaying = nn.parallel.DistributedDataParallel(
            layer, delay_all_reduce_named_params=[("bias", layer.bias)], param_to_hook_all_reduce=layer.weight
        )
        assert not private.delayed_parameters_of(usual)
        assert [id(each) for each in private.delayed_parameters_of(delaying)] == [id(layer.bias)]
    finally:
        dist.destroy_process_group()


def test_a_distributions_batch_shape_can_be_replaced():
    normal = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    setattr(normal, private.BATCH_SHAPE, torch.Size([0]))
    assert normal.batch_shape == (0,)


# --- The module is complete, and so is this file ---


def test_the_module_imports_no_more_of_torch_than_torch_does():
    assert_runs("""
import sys, torch
before = set(sys.modules)
import dpgrad._base.torch_private
added = [name for name in set(sys.modules) - before if name.startswith("torch")]
assert not added, added
""")


def test_every_name_in_the_module_is_used_by_a_test():
    defined = set()
    for node in ast.parse(MODULE.read_text()).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            defined.update(target.id for target in getattr(node, "targets", None) or [node.target])
    tests = [
        node for node in ast.parse(Path(__file__).read_text()).body if getattr(node, "name", "").startswith("test")
    ]
    tested = {name for test in tests for name in re.findall(r"\bprivate\.(\w+)", ast.unparse(test))}
    assert {name for name in defined if not name.startswith("_")} == tested


def test_no_other_source_file_uses_a_private_torch_name():
    # A subclass has to spell out what it overrides. Each of these has a test above.
    overrides = ("def _apply(", "def _check_input_dim(", "_step_supports_amp_scaling = True")
    uses = []
    for path in SOURCES:
        if path == MODULE:
            continue
        source = path.read_text()
        for line, name in sorted(private_torch_names(source, operators=path.parent != TRACING)):
            if not source.splitlines()[line - 1].strip().startswith(overrides):
                uses.append(f"{path.relative_to(ROOT)}:{line}: {name}")
    assert not uses, "Give these a name in torch_private.py, and a test here:\n" + "\n".join(uses)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C.DisableTorchFunction()", {"_C"}),
        ("import torch.nn.functional as F\nF._anything", {"_anything"}),
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils._pytree import tree_map", {"_pytree"}),
        ("from torch.nn.modules.conv import _ConvNd", {"_ConvNd"}),
        ("tensor._version, f(x)._base, self.scaler._growth_tracker", {"_version", "_base", "_growth_tracker"}),
        ("node._saved_dim, getattr(node, f'_saved_{name}')", {"_saved_dim", "_saved_"}),
        ("vars(layer)['_modules']", {"_modules"}),
        ("name == '_local_scalar_dense'", {"_local_scalar_dense"}),
        ("from torch import nn\nclass A(nn.Module):\n def _call_impl(self): self._buffers", {"_call_impl", "_buffers"}),
        ("class A:\n def f(self, x): self._version = x._version", {"_version"}),
        ("class A:\n def f(self): self._version = 1; return self._version", set()),
        ("from dpgrad._base import checks\n'''_version'''\nrows._replace(), loader._pool, torch.__version__", set()),
    ],
)
def test_the_search_finds_torchs_private_names_and_no_others(source, names):
    assert {name for _, name in private_torch_names(source)} == names


def test_in_function_transform_is_true_only_inside_one():
    seen = []
    torch.vmap(lambda row: seen.append(private.in_function_transform()) or row)(torch.ones(2, 3))
    assert seen == [True] and not private.in_function_transform()


def test_dual_level_is_negative_only_outside_forward_mode():
    with torch.autograd.forward_ad.dual_level():
        assert private.dual_level() == 0
    assert private.dual_level() < 0
