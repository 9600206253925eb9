"""What a user's own sampler is given."""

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
