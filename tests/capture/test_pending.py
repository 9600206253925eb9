"""The placeholder in `p.grad`, whose zeros are kept from step to step."""

import torch
from torch import nn

from dpgrad.capture.pending import PendingGrad, Zeros


def next_placeholder(parameter, zeros):
    parameter.grad = None
    return PendingGrad.on(parameter, zeros)


def test_placeholder_inherits_nothing_from_an_earlier_one():
    parameter, zeros = nn.Parameter(torch.ones(2, 3)), Zeros()
    earlier = next_placeholder(parameter, zeros)
    earlier.fault = "a fault"
    earlier[0, 0].add_(5)
    later = next_placeholder(parameter, zeros)
    assert later.fault is None
    assert not later.any()


def test_placeholder_follows_its_parameters_dtype_and_shape():
    parameter, zeros = nn.Parameter(torch.ones(2, 3)), Zeros()
    for value in (torch.ones(2, 3), torch.ones(2, 3).double(), torch.ones(4).double()):
        parameter.grad = None
        parameter.data = value
        placeholder = next_placeholder(parameter, zeros)
        assert (placeholder.shape, placeholder.dtype) == (value.shape, value.dtype)


def test_zeros_made_in_inference_mode_are_not_kept():
    parameter, zeros = nn.Parameter(torch.ones(2)), Zeros()
    with torch.inference_mode():
        zeros.like(parameter)
    assert not next_placeholder(parameter, zeros).is_inference()
