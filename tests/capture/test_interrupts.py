"""After Ctrl-C at any line of a forward or backward pass, the next step is right."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import dpgrad
from dpgrad.capture.parameters import find_tracked
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize
from tests.toy_models import Lambda, reals

pytestmark = pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")

# dpgrad's tracing, and the Python with which torch switches modes and gradients on and off for it.
WATCHED = (
    *(str(Path(dpgrad.__file__).parent / folder) for folder in ("capture", "tracing")),
    *(module.__file__ for module in (contextlib, _python_dispatch, torch.overrides, torch.autograd.grad_mode)),
)


class Gain(nn.Linear):
    pass


@dpgrad.register_grad_sampler(Gain)
def gain_sampler(layer, activations, backprops):
    return {layer.weight: backprops[:, :, None] * activations[0][:, None]}


def forward(m, x):
    h = checkpoint(m.a, x, use_reentrant=False) + m.token.expand(len(x), -1)
    return m.gain(F.linear(F.relu(h), m.w.tanh()))


def loss(model, x, y):
    return F.cross_entropy(model(x * 2), y)


class Interrupter:
    """Raises KeyboardInterrupt at the first line that it has not interrupted before.

    A line that enters or leaves a `with` block is new for each function that has such a block.
    """

    def __init__(self):
        self.done = set()

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        is_switch = frame.f_code.co_name in ("__enter__", "__exit__")
        place = frame.f_code, frame.f_lasti, frame.f_back.f_code if is_switch else None
        if event in ("call", "line") and place not in self.done:
            self.done.add(place)
            raise KeyboardInterrupt
        return self


def switches():
    return (
        torch.is_grad_enabled(),
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        _python_dispatch.is_in_torch_dispatch_mode(),
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_step_after_an_interrupt_at_any_line_is_right():
    model = Lambda(forward, a=nn.Linear(4, 3), token=(1, 3), w=(3, 3), gain=Gain(3, 3, bias=False)).double()
    batch = [reals(2, 4), torch.tensor([0, 2])]
    expected = clipped_mean(one_record_grads(model, loss, batch), 0.1)
    model, optimizer, loader = privatize(model, batch, 0.1)
    interrupter, before, parameters, interrupts = Interrupter(), switches(), list(model.parameters()), []
    while True:
        optimizer.zero_grad()
        given, tracer, seen = next(iter(loader)), sys.gettrace(), len(interrupter.done)
        try:
            sys.settrace(interrupter)
            loss(model, *given).backward()
        except KeyboardInterrupt as interrupt:
            interrupts = [interrupt]  # A notebook keeps the last traceback, and with it every frame's variables.
        finally:
            sys.settrace(tracer)
        if len(interrupter.done) == seen:
            break
        assert switches() == before, interrupts
        assert all(
            now is old and find_tracked(old).diverted is None
            for now, old in zip(model.parameters(), parameters)  # noqa: B905
        )
        optimizer.zero_grad()
        loss(model, *next(iter(loader))).backward()
        optimizer.step()
        assert_same({name: p.grad for name, p in model.named_parameters()}, expected)
    assert len(interrupter.done) > 500
