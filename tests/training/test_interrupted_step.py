"""After Ctrl-C at any line of the optimizer or the loader, the next step is right."""

import copy
import sys
import warnings
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import dpgrad
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize
from tests.toy_models import classify, table

TRACED = (str(Path(dpgrad.__file__).parent), str(Path(torch.optim.__file__).with_name("adam.py")))


class Interrupt:
    """Raises KeyboardInterrupt at the `after`-th different line that the calls through it reach."""

    def __init__(self, after):
        self.after, self.seen = after, set()

    def _trace(self, frame, event, arg):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        if event == "line":
            self.seen.add((frame.f_code, frame.f_lasti))
            if len(self.seen) > self.after:
                raise KeyboardInterrupt
        return self._trace

    def __call__(self, function, *args):
        earlier = sys.gettrace()
        sys.settrace(self._trace)
        try:
            return function(*args)
        finally:
            sys.settrace(earlier)


def call(function, *args):
    return function(*args)


def epoch(model, optimizer, loader, zero_grad=call, step=call, fetch=call):
    batches = iter(loader)
    while batch := fetch(next, batches, None):
        zero_grad(optimizer.zero_grad)
        classify(model, *batch).backward()
        step(optimizer.step)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize("where", ["step", "zero_grad", "fetch"])
def test_next_step_is_right_after_an_interrupt_at_any_line(where):
    batch, plain = table(4), nn.Linear(4, 3).double()
    for after in count():
        engine, model = dpgrad.PrivacyEngine("rdp"), copy.deepcopy(plain)
        options = {"max_physical_batch_size": 2, "noise_generator": torch.Generator().manual_seed(0)}
        adam = torch.optim.Adam(model.parameters(), 0.1)
        model, optimizer, loader = privatize(model, batch, noise=1e-3, engine=engine, optimizer=adam, **options)
        with warnings.catch_warnings(), torch.autocast("cpu"):
            # An interrupt just before a call, or just after it, looks like a loop that has left a draw.
            warnings.filterwarnings("ignore", "A draw was left")
            try:
                epoch(model, optimizer, loader, **{where: Interrupt(after)})
                break
            except KeyboardInterrupt:
                assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
            charged = engine.accountant.steps
            assert charged or torch.equal(weights(model), weights(plain))
            expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
            epoch(model, optimizer, loader)
        assert not torch.is_autocast_enabled("cpu")
        assert engine.accountant.history == [(1e-3, 1.0, charged + 1)]
        assert_same({name: p.grad for name, p in model.named_parameters()}, expected, 0.05)
    assert after > 10


@pytest.mark.filterwarnings("ignore:Gradients were dropped")
def test_interrupted_step_never_leaves_its_noise_to_the_next():
    options = {"noise": 1.0, "noise_generator": torch.Generator().manual_seed(0)}
    model, optimizer, loader = privatize(nn.Linear(1, 1), [torch.ones(2, 1)], **options)
    noises = []
    model.bias.register_hook(lambda grad: noises.append(grad.item()))
    for after in count():
        (model(next(iter(loader))[0]) * 0).mean().backward()
        try:
            Interrupt(after)(optimizer.step)
            break
        except KeyboardInterrupt:
            optimizer.zero_grad()
    assert len(set(noises)) == len(noises) > 5


@pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
def test_loop_that_goes_on_after_an_interrupt_leaves_out_the_rest_of_the_draw():
    engine, model = dpgrad.PrivacyEngine(), nn.Linear(4, 3).double()
    options = {"max_physical_batch_size": 3, "noise_generator": torch.Generator().manual_seed(0)}
    model, optimizer, loader = privatize(model, table(60), batch_size=15, engine=engine, **options)
    for place, batch in enumerate(loader):
        classify(model, *batch).backward()
        if place == 1:
            with pytest.raises(KeyboardInterrupt):
                Interrupt(40)(optimizer.step)
        else:
            optimizer.step()
    assert engine.accountant.history == [(0.0, 0.25, 3)]
