"""The training loop cannot lose the records: a value stays traced, or the step that uses it is unchecked."""

import copy
import ctypes
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Variable

from tests.loops import assert_right, assert_stopped, assert_unchecked, native_copy, train
from tests.toy_models import Lambda, classify, mlp, reals, table

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:To copy construct")


def doubled(x):
    return x * 2


def weighted_loss(logits, target, weight):
    return F.cross_entropy(logits, target, weight)


with warnings.catch_warnings(action="ignore"):
    scripted, scripted_loss = torch.jit.script(doubled), torch.jit.script(weighted_loss)


class Scan(Tensor):
    pass


class Volume(Tensor):
    def __new__(cls, data):
        return Tensor._make_subclass(cls, data)


def staged(x):
    buffer = torch.zeros(3 * len(x), *x.shape[1:], dtype=x.dtype)
    buffer[: len(x)].copy_(x)
    return buffer[: len(x)]


def by_columns(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    buffer[:, :2].copy_(x[:, :2])
    buffer[:, 2:].add_(x[:, 2:])
    return buffer


def by_records(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    for place, record in enumerate(x):
        buffer[place] = record
    return buffer


def as_data(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    buffer.data = x
    return buffer


TRACED = {
    "Variable": Variable,
    "legacy constructor": torch.DoubleTensor,
    "as_subclass": lambda x: x.as_subclass(Tensor),
    "as another class": lambda x: x.as_subclass(Scan),
    "constructor of another class": lambda x: Scan(x),
    "_make_subclass": Volume,
    "parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "torch.tensor": torch.tensor,
    "set_": lambda x: torch.empty(0, dtype=x.dtype).set_(x),
    "assigned to data": as_data,
    "parameter of a buffer": lambda x: nn.Parameter(by_columns(x), requires_grad=False),
    "vmap": torch.vmap(lambda row: row * 2),
    "TorchScript": scripted,
    "staging buffer": staged,
    "views of a buffer": by_columns,
    "buffer filled by record": by_records,
    "pad_sequence": lambda x: nn.utils.rnn.pad_sequence(list(x), batch_first=True),
    "pad_sequence, time first": lambda x: nn.utils.rnn.pad_sequence(list(x)).T,
}


def raw_copy(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def through_an_older_view(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    older = buffer[:]
    buffer.copy_(x)
    return older


def through_shared_numpy(x):
    array = np.zeros(x.shape)
    torch.from_numpy(array).copy_(x)
    return torch.tensor(array)


LOST = {
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "asarray": lambda x: torch.tensor(np.asarray(x)),
    "tolist": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "items": lambda x: torch.tensor([[value.item() for value in row] for row in x], dtype=x.dtype),
    "list of tensors": lambda x: torch.tensor([list(row) for row in x]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "dlpack": lambda x: torch.from_dlpack(x).clone(),
    "storage": lambda x: torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).view(x.shape).clone(),
    "torch.func.grad": torch.func.grad(lambda x: x.square().sum() / 2),
    "raw kernel": raw_copy,
    "compiled kernel": native_copy,
    "older view": lambda x: through_an_older_view(x).clone(),
    "memory shared with NumPy": through_shared_numpy,
}


@pytest.mark.parametrize("size", [4, 7])
@pytest.mark.parametrize("name", TRACED)
def test_alias_or_copy_of_the_input_is_exact_and_unremarked(name, size):
    assert_right(mlp(), lambda m, x, y: classify(m, TRACED[name](x), y).backward(), table(size))


@pytest.mark.parametrize("name", TRACED)
def test_statistic_of_an_alias_or_copy_is_refused(name):
    def step(model, x, y):
        classify(model, x - TRACED[name](x).mean(0), y).backward()

    assert_stopped(mlp(), step, table(), "`mean`")


@pytest.mark.parametrize("name", TRACED)
def test_statistic_of_an_alias_or_copy_of_the_output_is_refused(name):
    def step(model, x, y):
        out = model(x)
        F.cross_entropy(out - TRACED[name](out.detach()).mean(0), y).backward()

    assert_stopped(mlp(), step, table(), "`mean`")


@pytest.mark.parametrize("name", LOST)
def test_input_that_left_sight_trains_with_one_remark(name):
    assert_right(mlp(), lambda m, x, y: classify(m, LOST[name](x), y).backward(), table(), remark="verify_step")


@pytest.mark.parametrize("name", LOST)
@pytest.mark.parametrize("where", ["input", "argument", "loss"])
def test_statistic_that_left_sight_is_remarked_with_the_line(name, where):
    def step(model, x, y):
        statistic = LOST[name](x).mean(0)
        if where == "argument":
            out = model(x, statistic)
        else:
            out = model(x - statistic, 0) if where == "input" else model(x, 0) * statistic[:3]
        F.cross_entropy(out, y).backward()

    model = Lambda(lambda m, x, shift: m.a(x - shift), a=mlp())
    assert_unchecked(model, step, table(), "test_sight.py, line")


@pytest.mark.parametrize(
    "number",
    [
        lambda x: float(x.numpy().std()),
        lambda x: np.ceil(x.numpy().max()),
        lambda x: x.std().item() ** 0.5,
        lambda x: torch.tensor(x.std().item() + 1),
        lambda x: torch.tensor([x[:, column].var().item() ** 0.5 for column in range(4)]),
        lambda x: torch.tensor([x[:, column].std().item() for column in range(4)]),
    ],
)
def test_number_computed_from_the_batch_outside_torch_is_remarked(number):
    assert_unchecked(mlp(), lambda m, x, y: classify(m, x / number(x), y).backward(), table(), "then uses a value")


def test_round_number_read_from_the_batch_is_remarked():
    x = torch.arange(24.0).view(6, 4).double()
    step = lambda m, x, y: classify(m, x / x.max().item(), y).backward()  # noqa: E731
    assert_unchecked(mlp(), step, [x, torch.zeros(6).long()], "an equal one")


@pytest.mark.parametrize(
    "store",
    [
        lambda m, x: setattr(m, "shift", torch.from_numpy(x.numpy().mean(0))),
        lambda m, x: m.shift.copy_(torch.tensor(x.mean(0).tolist())),
        lambda m, x: m.shift.data.copy_(torch.from_numpy(x.numpy().mean(0))),
        lambda m, x: m.frozen.copy_(torch.from_numpy(x.numpy().mean(0))),
        lambda m, x: setattr(m, "scale", np.ceil(x.numpy().max())),
        lambda m, x: setattr(m, "scale", x.std().item() + 1e-6),
    ],
)
def test_statistic_that_comes_back_through_the_models_settings_is_remarked(store):
    model = Lambda(lambda m, x: m.a((x - m.shift - m.frozen) / m.scale), a=mlp(), frozen=(4,)).double()
    model.frozen.requires_grad_(False)
    model.register_buffer("shift", torch.zeros(4).double())
    model.scale = 2**0.5
    assert_unchecked(model, lambda m, x, y: (store(m, x), classify(m, x, y).backward()), table(), "has been given")
    assert_right(model, lambda m, x, y: (x.numpy(), classify(m, x, y).backward()), table())


def test_known_constant_that_numpy_rewrites_is_remarked():
    array = np.zeros(4)
    shift = torch.from_numpy(array)

    def step(model, x, y):
        x - shift
        array[:] = x.numpy().mean(0)
        classify(model, x - shift, y).backward()

    assert_unchecked(mlp(), step, table(), "then uses a value")


def test_values_of_a_sparse_copy_stay_traced():
    def step(model, x, y):
        classify(model, x - x.to_sparse().values().view(-1, 4).mean(0), y).backward()

    assert_stopped(mlp(), step, table(), "sparse")


def centre_by_numpy(x):
    array = x.detach().numpy()
    array -= array.mean(0)


def shift_by_pointer(x):
    ctypes.memmove(x.data_ptr(), x.data_ptr() + x[0].nbytes, x[1:].nbytes)


@pytest.mark.parametrize("write", [centre_by_numpy, shift_by_pointer])
def test_write_from_outside_torch_into_the_records_is_remarked(write):
    def before(model, x, y):
        write(x)
        classify(model, x, y).backward()

    def after(model, x, y):
        write(out := model(x).clone())
        F.cross_entropy(out, y).backward()

    assert_unchecked(mlp(), before, table(), "writes to it")
    assert_unchecked(mlp(), after, table(), "writes to it")


def test_write_by_torch_into_memory_that_numpy_shares_is_unremarked():
    assert_right(mlp(), lambda m, x, y: (x.numpy(), classify(m, x.mul_(2), y).backward()), table())


def test_argument_that_left_torch_trains_on_a_draw_of_one_record():
    model = Lambda(lambda m, x, y: F.cross_entropy(m.a(x), y), a=mlp())
    assert_right(model, lambda m, x, y: m(torch.from_numpy(x.numpy()), y).backward(), table(1))


def test_reciprocal_of_a_count_is_remarked():
    def step(model, x, y):
        (model(x).square().sum() * (1 / (x > 0).sum().item())).backward()

    _, remarks = train(mlp(), step, [torch.ones(7, 4).tril().double(), torch.zeros(7)])
    assert "count of tokens" in remarks[0]


class ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_loss_that_left_sight_is_remarked():
    def step(model, x, y):
        out = ThroughNumPy.apply(model(x))
        (out - out.mean(0)).square().mean().backward()

    assert_unchecked(mlp(), step, table(), "backward() was called on a loss")


def test_scripted_loss_cannot_hide_its_divisor():
    weight = torch.tensor([1.0, 5, 9]).double()
    assert_stopped(mlp(), lambda m, x, y: scripted_loss(m(x), y, weight).backward(), table(), "class weights")
    assert_right(mlp(), lambda m, x, y: scripted_loss(m(x), y, weight * 0 + 2).backward(), table())


@pytest.mark.parametrize("use", [lambda shift: shift, lambda shift: shift[None] * 1, nn.Parameter])
@pytest.mark.parametrize("by_function", [False, True])
def test_gradient_of_a_tensor_that_all_records_share_is_remarked(use, by_function):
    def step(model, x, y):
        shift = torch.zeros(4, dtype=x.dtype, requires_grad=True)
        used = use(shift)
        leaf = used if used.is_leaf else shift
        loss = classify(model, x + used, y)
        grad = torch.autograd.grad(loss, leaf)[0] if by_function else (loss.backward(), leaf.grad)[1]
        model.zero_grad()
        classify(model, x + grad, y).backward()

    assert_unchecked(mlp(), step, table(), "takes a gradient for a tensor")


WEIGHTS = torch.tensor([0.3, 1.1, 2.7]).double().sqrt()
LOGS = {
    "loss": lambda out, y: out.mean().item(),
    "accuracy": lambda out, y: (out.argmax(1) == y).double().mean().item(),
    "text": lambda out, y: f"{out} {out[0]} {out.sum():.2f}",
    "metric by place": lambda out, y: (out[::2].argmax(1) * torch.arange(len(out[::2]))).sum(),
}


@pytest.mark.parametrize("name", LOGS)
def test_logging_before_the_loss_raises_no_alarm(name):
    def step(model, x, y):
        out = model(x)
        LOGS[name](out, y)
        (0.1 * F.cross_entropy(out, y, WEIGHTS, reduction="none").mean() * torch.tensor(1024.0)).backward()

    assert_right(mlp(), step, table())


def test_logging_a_term_before_an_annealed_weight_raises_no_alarm():
    def step(model, x, y):
        loss = classify(model, x, y)
        loss.item()
        (loss * np.cos(0.3)).backward()

    assert_right(mlp(), step, table())


def test_predictions_kept_as_arrays_raise_no_alarm():
    def step(model, x, y):
        out = model(x)
        loss = F.cross_entropy(out, y, WEIGHTS, reduction="none").mean()
        out.detach().numpy(), y.tolist()
        (loss / 4).backward()

    assert_right(mlp(), step, table())


def test_compiled_preprocessing_stays_traced():
    torch.compiler.reset()
    centred = torch.compile(lambda x: x - x.mean(0), backend="aot_eager")
    assert_stopped(mlp(), lambda m, x, y: classify(m, centred(x), y).backward(), table(), "`mean`")
    frozen = torch.compile(nn.Linear(4, 4).double().requires_grad_(False), backend="aot_eager")
    assert_right(mlp(), lambda m, x, y: classify(m, frozen(x), y).backward(), table())


def test_pass_whose_gradients_are_dropped_leaves_no_remark():
    def step(model, x, y):
        model(x)[::2].sum().backward()
        model.zero_grad()
        classify(model, x, y).backward()

    assert_right(mlp(), step, [reals(6, 4), torch.randint(3, (6,))])
