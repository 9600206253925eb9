"""What a user's own sampler is given, and what it cannot cover."""

import pytest
import torch
from torch import nn

import dpgrad
from tests.toy_models import reals


class FirstStepGain(nn.Module):
    """Scales the first time step of a [time, records, features] input. Its sampler must know which axis is which."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(reals(3))

    def forward(self, x):
        return torch.cat([x[:1] * self.gain, x[1:]])


@dpgrad.register_grad_sampler(FirstStepGain)
def first_step_grads(layer, activations, backprops):
    return {layer.gain: activations[0][:, 0] * backprops[:, 0]}


def test_sampler_gets_the_axes_of_its_forward_pass_after_another_model_has_taken_the_layer():
    layer, x = FirstStepGain(), reals(5, 1, 3)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.gain)

    time_major = dpgrad.GradSampleModule(nn.Sequential(layer), batch_first=False, loss_reduction="sum")
    loss = time_major(x).square().sum()
    dpgrad.GradSampleModule(nn.Sequential(layer), batch_first=True, loss_reduction="sum")
    loss.backward()

    torch.testing.assert_close(layer.gain.grad_sample, expected.unsqueeze(0))


class Gain(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.gain = nn.Parameter(reals(3))
        self.listed = [self.gain]
        self.side_result = 0

    def forward(self, x):
        return self.body(self, x)


@dpgrad.register_grad_sampler(Gain)
def gain_grads(layer, activations, backprops):
    return {layer.gain: activations[0] * backprops}


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


def keeps_a_side_result(layer, x):
    layer.side_result = (x + layer.gain).square()
    return x * layer.gain


def reads_a_list(layer, x):
    return x * layer.listed[0]


def recomputes_by_itself(layer, x):
    return Recompute.apply(lambda x: x * layer.gain, x)


def verify_gain(body):
    def loss(model, x):
        return (model(x) + model[1].side_result).square().mean()

    return dpgrad.verify(nn.Sequential(nn.Linear(3, 3), Gain(body)).double(), loss, reals(5, 3))


@pytest.mark.parametrize("body", [keeps_a_side_result, reads_a_list, recomputes_by_itself])
def test_verify_finds_a_use_of_a_parameter_that_a_right_sampler_does_not_cover(body):
    verify_gain(lambda layer, x: x * layer.gain)
    with pytest.raises(dpgrad.DpgradError, match=r"1\.gain by"):
        verify_gain(body)
