import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from dpgrad import DpgradError, ModuleValidator, verify
from tests.oracle import assert_exact, assert_same, clipped_mean, one_record_grads, privatize, squared_error
from tests.toy_models import Lambda, classify, mlp, reals, table

pytestmark = pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")


def noisy():
    return nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)), nn.Dropout(0.4),
        Lambda(lambda m, x: x + torch.randn_like(x)), nn.Linear(6, 3),
    )  # fmt: skip


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, nn.CrossEntropyLoss(), classify, lambda out, *targets: F.nll_loss(out, *targets)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sound_model_passes_and_is_left_as_it_was(loss, dtype):
    model, (x, y) = noisy().to(dtype), table()
    classify(model, x.to(dtype), y).backward()
    before, grads, random = (
        copy.deepcopy(model.state_dict()),
        [p.grad for p in model.parameters()],
        torch.get_rng_state(),
    )
    result = verify(model, loss, x.to(dtype), y)
    assert (result.records, result.parameters) == (12, 4)
    assert result.error < (1e-4 if dtype == torch.float32 else 1e-9)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
    assert "_compiled_call_impl" not in vars(model)


def test_private_model_can_be_verified_in_the_middle_of_a_step():
    model, batch = mlp(), table()
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model, optimizer, loader = privatize(model, batch)
    given = next(iter(loader))
    classify(model, *given).backward()
    verify(model, F.cross_entropy, *given)
    optimizer.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_dict_inputs_and_several_inputs_are_passed_on():
    model, x = nn.Bilinear(4, 4, 2), torch.randn(3, 4)
    assert verify(model, lambda out: out.square().mean(), {"input1": x, "input2": -x}).records == 3
    assert verify(model, F.mse_loss, x, -x, torch.randn(3, 2)).records == 3


def between(function):
    return nn.Sequential(nn.Linear(4, 4), Lambda(lambda m, x: function(x)), nn.Linear(4, 3)).double()


def count_in_python(out, y):
    return F.cross_entropy(out, y, reduction="sum") / (1 + y.tolist().count(0))


@pytest.mark.parametrize(
    ("model", "loss", "match"),
    [
        (between(lambda x: x - x.mean(0)), F.cross_entropy, r"`mean` in 1 \(Lambda\)"),
        (between(lambda x: x + torch.arange(len(x))[:, None]), F.cross_entropy, "In 1, a record's output depends"),
        (between(lambda x: x / len(x)), F.cross_entropy, "In 1, a record's output depends"),
        (mlp(), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]).double()), "loss.*class weights"),
        (mlp(), count_in_python, r"The loss \(count_in_python\)"),
        (mlp(), nn.CrossEntropyLoss(reduction="sum"), "loss_reduction"),
        (mlp(), nn.CrossEntropyLoss(reduction="none"), "one number"),
        (nn.BatchNorm1d(4), F.cross_entropy, "training mode"),
    ],
)
def test_fault_is_named(model, loss, match):
    with pytest.raises(DpgradError, match=match):
        verify(model, loss, *table())
    assert all(p.grad is None for p in model.parameters())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(x.detach().cpu().numpy() * weight.detach().cpu().numpy()).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).reshape(-1, len(weight)).sum(0)


def opaque_layer(sampler):
    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4))

        def forward(self, x, factor=1.0):
            return Product.apply(x, self.gain) * factor

    dpgrad.register_grad_sampler(Opaque)(sampler)
    return Opaque()


def right_sampler(layer, activations, backprops):
    x, factor = activations
    return {layer.gain: (x * backprops * factor).reshape(len(x), -1, 4).sum(1)}


@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize(
    "forward", [lambda m, x: m.o(m.a(x), factor=3.0), lambda m, x: m.o(m.a(x).flatten(0, 1)).view_as(x) * m.o.gain]
)
def test_registered_sampler_serves_a_layer_that_cannot_be_seen_into(forward, size):
    model = Lambda(forward, a=nn.Linear(4, 4), o=opaque_layer(right_sampler)).double()
    assert_exact(model, [reals(size, 3, 4)])


@pytest.mark.parametrize(
    ("sampler", "match"),
    [
        (lambda layer, activations, backprops: {layer.gain: backprops}, "1.gain by"),
        (lambda layer, activations, backprops: {layer.gain: backprops.sum(0)}, r"shape \(12, 4\) for 1.gain"),
        (lambda layer, activations, backprops: {}, "returned None"),
    ],
)
def test_wrong_sampler_is_named(sampler, match):
    with pytest.raises(DpgradError, match=match):
        verify(nn.Sequential(nn.Linear(4, 4), opaque_layer(sampler)).double(), squared_error, reals(12, 4))


def troubled():
    layers = {"bn": nn.BatchNorm2d(6), "flat": nn.BatchNorm1d(6, track_running_stats=False)}
    return nn.ModuleDict(
        layers
        | {
            "norm": nn.InstanceNorm2d(6, track_running_stats=True),
            "table": nn.Embedding(3, 3, max_norm=1),
            "again": layers["bn"],
        }
    )


def test_validator_lists_every_problem_at_once():
    model = troubled()
    model["lazy"] = nn.LazyLinear(2)
    assert [str(problem).split()[0] for problem in ModuleValidator.validate(model)] == [
        "bn",
        "flat",
        "norm",
        "table",
        "lazy",
    ]
    with pytest.raises(DpgradError, match=r"(?s)bn.*flat.*norm.*table.*lazy"):
        ModuleValidator.validate(model, strict=True)


def test_fix_returns_a_valid_copy_with_group_norm():
    model = troubled().double()
    nn.init.normal_(model["bn"].weight)
    fixed = ModuleValidator.fix_and_validate(model)
    assert not ModuleValidator.is_valid(model)
    assert isinstance(fixed["bn"], nn.GroupNorm) and fixed["again"] is fixed["bn"]
    assert torch.equal(fixed["bn"].weight, model["bn"].weight)
    assert fixed["flat"](reals(5, 6)).std() > 0.5


def test_frozen_batch_norm_keeps_its_function_in_training_mode():
    model, x = nn.BatchNorm2d(3).double(), reals(4, 3, 2, 2)
    model(x * 3 + 1)
    fixed = ModuleValidator.fix(model, freeze_batch_norm=True).train()
    assert torch.equal(fixed(x), model.eval()(x))
    assert fixed.state_dict().keys() == model.state_dict().keys()
    assert_exact(fixed, [x])


def test_per_record_cross_entropy_averages_within_records():
    logits, weight = reals(3, 4, 2), torch.tensor([1.0, 2, 3, 4]).double()
    target = torch.tensor([[1, 3], [2, -100], [-100, -100]])
    each = -logits.log_softmax(1)
    expected = torch.stack([(2 * each[0, 1, 0] + 4 * each[0, 3, 1]) / 2, 3 * each[1, 2, 0], torch.tensor(0.0)])
    torch.testing.assert_close(dpgrad.per_record_cross_entropy(logits, target, weight, reduction="none"), expected)
    with pytest.raises(DpgradError, match="transpose"):
        dpgrad.per_record_cross_entropy(logits.mT, target)


def test_error_that_only_float32_rounding_makes_is_no_failure():
    def forward(m, x):
        # Stands for a kernel that rounds differently for one record, just where a ReLU switches.
        rounding = torch.finfo(x.dtype).eps * (1 if len(x) > 1 else -1) * (x.dtype == torch.float32)
        return m.a(x) + 0.01 * (m.a(x) - m.a(x).detach() + rounding).relu()

    model, x = Lambda(forward, a=nn.Linear(4, 2)), torch.randn(3, 4)
    assert dpgrad.verify(model, torch.mean, x).error < 1e-9
    with pytest.raises(DpgradError, match="differ from one-record"):
        dpgrad.verify(model, torch.mean, x, tolerance=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_fix_repairs_a_model_that_has_a_scripted_part():
    model = nn.Sequential(nn.BatchNorm1d(4), torch.jit.script(nn.Sequential(nn.Tanh())))
    fixed = ModuleValidator.fix(model)
    x = torch.randn(3, 4)
    assert isinstance(fixed[0], nn.GroupNorm)
    assert torch.equal(fixed[1](x), x.tanh())


@pytest.mark.parametrize("freeze", [False, True])
def test_fix_keeps_the_activation_of_timms_batch_norm(freeze):
    class BatchNormAct2d(nn.BatchNorm2d):
        def forward(self, x):
            return self.act(self.drop(super().forward(x)))

    # timm's class is known by its name, which this one borrows.
    BatchNormAct2d.forward.__module__ = "timm.layers.norm_act"
    BatchNormAct2d.forward.__qualname__ = "BatchNormAct2d.forward"
    layer = BatchNormAct2d(4)
    layer.drop, layer.act = nn.Dropout(0.0), nn.PReLU(init=0.1)
    fixed = dpgrad.ModuleValidator.fix_and_validate(layer, freeze_batch_norm=freeze).train()
    plain = dpgrad.ModuleValidator.fix(nn.BatchNorm2d(4), freeze_batch_norm=freeze)
    x = torch.randn(3, 4, 2, 2)
    assert torch.equal(fixed(x), layer.act(plain(x)))
    assert fixed.drop.training
    assert fixed.state_dict().keys() == {*plain.state_dict(), "act.weight"}
    assert dpgrad.ModuleValidator.is_valid(fixed)
