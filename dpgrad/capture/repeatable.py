"""Running a model again so that the runs can be compared: with fixed random values, and no lasting side effects."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.random_states import accelerators_of, get_states, seed_generators, set_states
from dpgrad._base.torch_private import TorchDispatchMode, buffers_of
from dpgrad.tracing.operation import describe

# What `NoChance` puts in place of each random operator's values.
_FIXED_VALUES = {
    "bernoulli": 1,
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like", "uniform", "normal", "exponential"), 0.5),
}
# `SameChance` gives real random values after this many constants: rejection sampling would never end on constants.
_MAX_CONSTANTS = 512
# The distance between the seeds of two runs, which leaves room for one seed for each stage and random operator.
_SEEDS_APART = 100_003


class NoChance(TorchDispatchMode):
    """Turns dropout off and replaces random values by constants, since a batch and one record would get other ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = describe(func)
        if not _is_random(func):
            return func(*args, **kwargs)
        named = dict(zip(operator.arguments, args, strict=False), **kwargs)
        rate_name = _dropout_rate_name(operator.name, named)
        if rate_name in named:
            named[rate_name] = 0.0
        if named.get("return_softmax"):
            named["return_softmax"] = False  # flash-attn returns its dropout's mask only if there is one.
        # `named` has the positional arguments first, and they must be passed by position again.
        items = list(named.items())
        new_args = [value for _, value in items[: len(args)]]
        new_kwargs = dict(items[len(args) :])
        out = func(*new_args, **new_kwargs)
        value = named.get("low", 0) if operator.name.startswith("randint") else _FIXED_VALUES.get(operator.name)
        return out if value is None else out.fill_(value)


def _is_random(func: Any) -> bool:
    """Return whether an operator draws random numbers. Custom ones, such as flash-attn's, seldom say that they do."""
    operator = describe(func)
    return operator.random or ("::" in operator.name and "dropout_p" in operator.arguments)


def _dropout_rate_name(operator: str, named: dict[str, Any]) -> str:
    """Return the name of the argument that holds the operator's dropout rate, if it has one."""
    if operator == "native_dropout":
        return "p"
    return "dropout" if "dropout" in named else "dropout_p"


def seed_everything(seed: int, devices: Collection[torch.device] = ()) -> None:
    """Seed Python, NumPy, and torch on the CPU and on the accelerators `devices`."""
    random.seed(seed)
    np.random.seed(seed)
    seed_generators(seed, devices)


class SameChance(NoChance):
    """Gives a record the same random values in different batches, as far as that can be done.

    Dropout is off. With `fixed`, a random operator gives a constant, which depends on `seed`, if one can stand for its
    values. All other values are really random, and come from `seed`.
    Two runs got the same values if their `draws` are equal.
    """

    def __init__(self, seed: int, fixed: bool, devices: Collection[torch.device]) -> None:
        super().__init__()
        self._seed = seed
        self._devices = devices
        #: Where the constants lie in an operator's range, from 0 for its low end to 1 for its high end.
        self._level = 0.75 if seed % 2 else 0.25
        self._constants_left = _MAX_CONSTANTS if fixed else 0
        #: The shape of each really random tensor, and the state of Python's and NumPy's generators after each stage.
        self.draws: list[Any] = []
        #: Whether anything but dropout was random.
        self.is_random = False

    @contextmanager
    def stage(self, number: int) -> Iterator[None]:
        """Run a block in this mode. Each `number` has random values of its own, whatever came before."""
        seed_everything(_SEEDS_APART * self._seed + number, self._devices)
        before = _host_state()
        try:
            with self:
                yield
        finally:
            after = _host_state()
            self.draws.append(after)
            if after != before:
                self.is_random = True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func):
            return func(*args, **kwargs)
        operator = describe(func)
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}  # The user's own generator must not move on.
        named = dict(zip(operator.arguments, args, strict=False), **kwargs)
        if _is_dropout(operator.name, operator.arguments, named):
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.is_random = True
        seed_generators(_SEEDS_APART * self._seed + len(self.draws), self._devices)
        constant = self._constant(operator.name, named) if self._constants_left else None
        out = func(*args, **kwargs)
        if constant is None:
            self.draws.append(getattr(out, "shape", None))
            return out
        self._constants_left -= 1
        return out.copy_(constant) if isinstance(constant, Tensor) else out.fill_(constant)

    def _constant(self, operator: str, named: dict[str, Any]) -> Any:
        """Return a value that the random operator could give, if there is one that does not depend on its shape."""
        if operator in ("rand", "rand_like", "uniform"):
            low, high = named.get("from", 0), named.get("to", 1)
            return low + self._level * (high - low)
        if operator in ("randn", "randn_like", "normal"):
            return named.get("mean", 0) + (2 * self._level - 1) * named.get("std", 1)
        if operator in ("randint", "randint_like"):
            low = named.get("low", 0)
            return low + int(self._level * (named["high"] - low))
        if operator == "bernoulli":
            return named.get("p", named["self"]) > 0
        return self._level if operator == "exponential" else None


def _is_dropout(operator: str, argument_names: Collection[str], named: dict[str, Any]) -> bool:
    """Return whether a random operator applies dropout, or makes a mask with one rate for all elements."""
    is_mask = operator == "bernoulli" and "p" in argument_names and not torch.is_tensor(named.get("p"))
    has_dropout_rate = "dropout" in argument_names or "dropout_p" in argument_names
    return is_mask or operator == "native_dropout" or has_dropout_rate


def _host_state() -> int:
    """Return a hash of the state of Python's and NumPy's generators."""
    numpy: Any = np.random.get_state()
    return hash((random.getstate(), numpy[1].tobytes(), numpy[2:]))


@contextmanager
def keeping_random_state(module: nn.Module) -> Iterator[None]:
    """Restore the random state of NumPy, of Python, and of torch on the module's devices after the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_states = get_states(accelerators_of(module))
    try:
        yield
    finally:
        set_states(torch_states)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Restore the module's buffers and the random state of torch, NumPy and Python after the block."""
    saved = []
    for layer in module.modules():
        for name, buffer in buffers_of(layer).items():
            if buffer is not None:
                saved.append((layer, name, buffer, buffer.clone()))
    try:
        with keeping_random_state(module):
            yield
    finally:
        for layer, name, buffer, value in saved:
            # The block may have written to the buffer, or put another tensor in its place.
            buffer.data = value
            buffers_of(layer)[name] = buffer
