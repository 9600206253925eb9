"""Running the user's loop body so that it changes nothing: no weight, gradient, optimizer, ledger or random state."""

import copy
import random
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from dpgrad._base.torch_private import backward_hooks_of, disable_torch_function
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.repeatable import cuda_devices
from dpgrad.capture.user_hooks import defer_hooks
from dpgrad.capture.wrapping import wrapped_as
from dpgrad.errors import InvalidArgumentError
from dpgrad.tracing.scope import current
from dpgrad.tracing.state_writes import guarded
from dpgrad.tracing.tags import Batch
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing
from dpgrad.training.optimizer import DPOptimizer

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


def _zero_grad(optimizer: DPOptimizer, set_to_none: bool = True) -> None:
    optimizer.original_optimizer.zero_grad(set_to_none)


_HELD_METHODS: dict[str, Any] = {
    "step": _refuse_update,
    "zero_grad": _zero_grad,
    "__setattr__": _ignore_write,
    # A penalty is computed from the weights alone, and is no part of the clipped sum.
    "add_penalty": lambda optimizer, penalty: None,
}


@contextmanager
def _optimizers_held() -> Iterator[None]:
    """Refuse every optimizer's step, and keep private optimizers as they are, also between the pieces of a draw."""
    own = dict(vars(DPOptimizer))
    hooks: list[RemovableHandle] = []

    def let_go() -> None:
        for hook in hooks:
            hook.remove()
        for name in _HELD_METHODS:
            if name in own:
                setattr(DPOptimizer, name, own[name])
            elif name in vars(DPOptimizer):
                delattr(DPOptimizer, name)

    with undoing(let_go):
        hooks.append(register_optimizer_step_pre_hook(_refuse_update))
        for name, method in _HELD_METHODS.items():
            setattr(DPOptimizer, name, method)
        yield


class _Saved:
    """Things as they are now. `restore` may be called again, as it is when Ctrl-C cuts it short."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def call(self, function: Callable[..., object], *args: Any) -> None:
        self._undos.append(partial(function, *args))

    def attribute(self, owner: Any, name: str) -> None:
        self.call(setattr, owner, name, getattr(owner, name))

    def entries(self, entries: dict[Any, Any]) -> None:
        self.call(_put_back, entries, dict(entries))

    def buffer(self, buffer: Tensor) -> None:
        """Keep the buffer's own values, and give it a copy to write to."""
        self.attribute(buffer, "data")
        buffer.data = buffer.data.clone()

    def restore(self) -> None:
        for undo in reversed(self._undos):
            undo()


def _put_back(entries: dict[Any, Any], before: dict[Any, Any]) -> None:
    entries.update(before)
    for key in entries.keys() - before.keys():
        del entries[key]


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Restore the random state, and the model's buffers, hooks and attributes, such as its mode, after the block."""
    saved = _Saved()
    with undoing(saved.restore):
        saved.call(random.setstate, random.getstate())
        saved.call(np.random.set_state, np.random.get_state())
        saved.call(torch.set_rng_state, torch.get_rng_state())
        for device in cuda_devices(model):
            saved.call(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
        for layer in model.modules():
            saved.entries(vars(layer))
            for entries in [value for value in vars(layer).values() if type(value) in _DICTS]:
                saved.entries(entries)
        for parameter in model.parameters():
            saved.entries(vars(parameter))
            saved.attribute(parameter, "requires_grad")
            hooks = backward_hooks_of(parameter)
            if hooks is not None:
                saved.entries(hooks)
        for buffer in model.buffers():
            saved.buffer(buffer)
        yield


@contextmanager
def other_modules_kept(model: nn.Module) -> Iterator[None]:
    """Restore the gradients and buffers of the modules that the block calls beside `model`, such as a generator."""
    seen = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    saved = _Saved()

    def set_aside(layer: nn.Module, args: Any) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        with disable_torch_function(), untraced():
            for parameter in layer.parameters():
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    saved.attribute(parameter, "grad")
                    parameter.grad = None
            for buffer in layer.buffers():
                if id(buffer) not in seen:
                    seen.add(id(buffer))
                    saved.buffer(buffer)

    with undoing(saved.restore):
        saved.call(register_module_forward_pre_hook(set_aside).remove)
        yield


def _saved_training(model: nn.Module) -> _Saved:
    """Return the weights, gradients and wrapping of a model that the user's loop may be in the middle of training."""
    saved = _Saved()
    saved.entries(vars(current))
    saved.attribute(Batch, "yielded")
    saved.attribute(warnings, "filters")
    if model in guarded:
        saved.call(guarded.add, model)
    for parameter in model.parameters():
        saved.attribute(parameter, "grad")
        saved.attribute(parameter, "data")
        if (tracked := find_tracked(parameter)) is not None:
            saved.call(tracked.stand_in, parameter)
    return saved


@contextmanager
def sandbox(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Unwrap `model` for the block, and put everything back afterwards. Under `unwinding`, that holds for Ctrl-C too.

    Yields each parameter's own values. The block points `parameter.data` at copies, so that nothing can write to these.
    """
    weights: dict[Tensor, Tensor] = {parameter: parameter.data for parameter in model.parameters()}
    with (
        undoing(_saved_training(model).restore),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        torch.enable_grad(),
        _optimizers_held(),
        state_kept(model),
        wrapped_as(model, None),
    ):
        for parameter in weights:
            defer_hooks(parameter)  # In training they see only the noisy gradient.
        for attributes in map(vars, model.modules()):
            generators = {name: value for name, value in attributes.items() if type(value) in _GENERATORS}
            attributes.update(copy.deepcopy(generators))
        yield weights
