"""Running a model again, with nothing left to chance and nothing left behind."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import TorchDispatchMode, buffers_of
from dpgrad.tracing.operation import describe

_FIXED_DRAWS = {
    "bernoulli": 1,
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like", "uniform", "normal", "exponential"), 0.5),
}
# A loop that draws until it likes the result would never end on constants.
_MOST_CONSTANTS = 512
_SEEDS_APART = 100_003


class NoChance(TorchDispatchMode):
    """Replaces random draws by constants, since a batch and a single record would draw differently."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = describe(func)
        named = dict(zip(operator.arguments, args, strict=False), **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        rate = "p" if operator.name == "native_dropout" else "dropout" if "dropout" in named else "dropout_p"
        named |= {rate: 0.0} if rate in named else {}
        out = func(*list(named.values())[: len(args)], **dict(list(named.items())[len(args) :]))
        value = named.get("low", 0) if operator.name.startswith("randint") else _FIXED_DRAWS.get(operator.name)
        return out if value is None else out.fill_(value)


def seed_everything(seed: int, devices: Collection[int] = ()) -> None:
    """Seed Python, NumPy, and torch on the CPU and on the CUDA `devices`."""
    random.seed(seed)
    np.random.seed(seed)
    _seed_torch(seed, devices)


def _seed_torch(seed: int, devices: Collection[int]) -> None:
    # torch.manual_seed would also seed the devices whose state nobody restores.
    torch.default_generator.manual_seed(seed)
    for device in devices:
        torch.cuda.default_generators[device].manual_seed(seed)


def cuda_devices(module: nn.Module) -> list[int]:
    """Return the CUDA devices that hold the module's parameters."""
    return list({parameter.device.index for parameter in module.parameters() if parameter.is_cuda})


class SameChance(NoChance):
    """Gives a record the same random values in different batches, as far as that can be done.

    Dropout is off. With `fixed`, the draws that a constant can stand for are constants, which depend on `seed`.
    All others are real and come from `seed`. Two runs got the same values if their `draws` are equal.
    """

    def __init__(self, seed: int, fixed: bool, devices: Collection[int]) -> None:
        super().__init__()
        self._seed, self._devices = seed, devices
        self._level = 0.75 if seed % 2 else 0.25
        self._constants_left = _MOST_CONSTANTS if fixed else 0
        #: The shape of each of torch's real draws, and the state that Python's and NumPy's draws ended in.
        self.draws: list[Any] = []
        #: Whether anything but dropout was random.
        self.is_random = False

    @contextmanager
    def stage(self, number: int) -> Iterator[None]:
        """Run a block in this mode. Each `number` has draws of its own, whatever was drawn before."""
        seed_everything(_SEEDS_APART * self._seed + number, self._devices)
        before = _host_state()
        try:
            with self:
                yield
        finally:
            self.draws.append(_host_state())
            self.is_random |= self.draws[-1] != before

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        operator = describe(func)
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}  # The user's own generator must not move on.
        named = dict(zip(operator.arguments, args, strict=False), **kwargs)
        is_mask = operator.name == "bernoulli" and "p" in operator.arguments and not torch.is_tensor(named.get("p"))
        if is_mask or operator.name == "native_dropout" or {"dropout", "dropout_p"} & set(operator.arguments):
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.is_random = True
        _seed_torch(_SEEDS_APART * self._seed + len(self.draws), self._devices)
        constant = self._constant(operator.name, named) if self._constants_left else None
        out = func(*args, **kwargs)
        if constant is None:
            self.draws.append(getattr(out, "shape", None))
            return out
        self._constants_left -= 1
        return out.copy_(constant) if isinstance(constant, Tensor) else out.fill_(constant)

    def _constant(self, operator: str, named: dict[str, Any]) -> Any:
        """Return a value that the draw could have had, if there is one that does not depend on its shape."""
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


def _host_state() -> int:
    numpy: Any = np.random.get_state()
    return hash((random.getstate(), numpy[1].tobytes(), numpy[2:]))


@contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Restore the module's buffers and the random state of torch, NumPy and Python after the block."""
    saved = [
        (layer, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in buffers_of(layer).items()
        if buffer is not None
    ]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=cuda_devices(module)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for layer, name, buffer, value in saved:
            buffer.data = value
            buffers_of(layer)[name] = buffer
