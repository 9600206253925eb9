"""Running the user's loop body so that it changes nothing: no weight, gradient, optimizer, ledger or random state."""

import copy
import random
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dpgrad.capture.hooks import defer_hooks
from dpgrad.capture.modules import wrapped_as
from dpgrad.capture.repeatable import leaving_no_trace
from dpgrad.errors import InvalidArgumentError
from dpgrad.optimizer import DPOptimizer
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.tracer import untraced

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_DICTS = (dict, OrderedDict)


class UpdateInStepError(InvalidArgumentError):
    """The loop body goes on to update the weights."""

    def __init__(self, how: str) -> None:
        super().__init__(f"`step` {how}. Pass the loop body only up to and including backward(). Nothing was changed.")


def _refuse_update(*args: Any, **kwargs: Any) -> NoReturn:
    raise UpdateInStepError("calls optimizer.step()")


def _ignore_write(optimizer: DPOptimizer, name: str, value: Any) -> None:
    # A scheduler keeps the real `step` in a wrapper of its own. That step sets `released` before it does anything else.
    if name == "released":
        _refuse_update()


@contextmanager
def _optimizers_held() -> Iterator[None]:
    """Refuse every optimizer's step, and keep private optimizers as they are, also between the pieces of a draw."""

    def zero_grad(optimizer: DPOptimizer, set_to_none: bool = True) -> None:
        optimizer.original_optimizer.zero_grad(set_to_none)

    # A penalty is computed from the weights alone, and is no part of the clipped sum.
    stand_ins: dict[str, Any] = {"zero_grad": zero_grad, "add_penalty": lambda optimizer, penalty: None}
    with (
        register_optimizer_step_pre_hook(_refuse_update),
        patch.multiple(DPOptimizer, step=_refuse_update, __setattr__=_ignore_write, **stand_ins),
    ):
        yield


@contextmanager
def _entries_kept(entries: dict[Any, Any]) -> Iterator[None]:
    before = dict(entries)
    try:
        yield
    finally:
        entries.update(before)
        for key in entries.keys() - before.keys():
            del entries[key]


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Restore the random state, and the model's buffers, hooks and attributes, such as its mode, after the block."""
    with ExitStack() as stack:
        for layer in model.modules():
            for entries in (vars(layer), *(value for value in vars(layer).values() if type(value) in _DICTS)):
                stack.enter_context(_entries_kept(entries))
        for parameter in model.parameters():
            stack.enter_context(_entries_kept(vars(parameter)))
            if parameter._backward_hooks is not None:
                stack.enter_context(_entries_kept(parameter._backward_hooks))
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        stack.enter_context(leaving_no_trace(model))
        yield


@contextmanager
def other_modules_kept(model: nn.Module) -> Iterator[None]:
    """Restore the gradients and buffers of the modules that the block calls beside `model`, such as a generator."""
    seen = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}

    def set_aside(layer: nn.Module, args: Any) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        with torch._C.DisableTorchFunction(), untraced():
            for parameter in layer.parameters():
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    stack.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
            for buffer in layer.buffers():
                if id(buffer) not in seen:
                    seen.add(id(buffer))
                    stack.callback(setattr, buffer, "data", buffer.data)
                    buffer.data = buffer.data.clone()

    with ExitStack() as stack, register_module_forward_pre_hook(set_aside):
        yield


@contextmanager
def sandbox(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Unwrap `model` for the block, and put everything back afterwards.

    Yields each parameter's own values. The block points `parameter.data` at copies, so that nothing can write to these.
    """
    weights: dict[Tensor, Tensor] = {parameter: parameter.data for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_optimizers_held())
        # What the tracer remembers of the batch that the user's loop may be in the middle of.
        stack.enter_context(_entries_kept(vars(current)))
        stack.callback(setattr, Batch, "yielded", Batch.yielded)
        stack.enter_context(state_kept(model))
        stack.enter_context(wrapped_as(model, None))
        for parameter, values in weights.items():
            stack.callback(setattr, parameter, "data", values)
            defer_hooks(parameter)  # In training they see only the noisy gradient.
        for attributes in map(vars, model.modules()):
            generators = {name: value for name, value in attributes.items() if type(value) in _GENERATORS}
            attributes.update(copy.deepcopy(generators))
        yield weights
