"""Schedules for the noise multiplier and the clipping norm. They are stepped like learning-rate schedulers."""

from collections.abc import Callable
from typing import Any, ClassVar

from dpgrad._base.checks import finite_number, positive_integer
from dpgrad.errors import InvalidArgumentError
from dpgrad.training.optimizer import DPOptimizer, parts_of


class _Scheduler:
    """Sets an attribute of the optimizer to its first value times `factor(number of calls to step)`."""

    _attribute: ClassVar[str]

    def __init__(self, optimizer: DPOptimizer, factor: Callable[[int], float]) -> None:
        if not isinstance(optimizer, DPOptimizer):
            raise InvalidArgumentError(f"{type(self).__name__} takes the optimizer that make_private returned.")
        if self._attribute == "max_grad_norm" and parts_of(optimizer).rule.adaptive:
            raise InvalidArgumentError("Adaptive clipping sets the clipping norm itself. Use it or a schedule.")
        self.optimizer, self._factor = optimizer, factor
        self.load_state_dict({"first": getattr(optimizer, self._attribute), "last_epoch": 0})
        parts_of(optimizer).schedulers[self._attribute] = self

    def step(self) -> None:
        """Move on by one. The ledger records whatever each training step really uses."""
        # How many pieces a draw has depends on its size, so a call between them must not count.
        if not parts_of(self.optimizer).accumulator.between_pieces:
            self.load_state_dict({"first": self._first, "last_epoch": self.last_epoch + 1})

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first, last_epoch = state_dict["first"], state_dict["last_epoch"]
        value = first * self._factor(last_epoch)
        value = finite_number(f"The scheduled {self._attribute}", value, zero=self._attribute == "noise_multiplier")
        self._first: float = first
        self.last_epoch: int = last_epoch
        setattr(self.optimizer, self._attribute, value)


class _Decay:
    def __init__(self, gamma: float, step_size: int) -> None:
        self.gamma, self.step_size = finite_number("gamma", gamma), positive_integer("step_size", step_size)

    def __call__(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class LambdaNoise(_Scheduler):
    """Sets the noise multiplier to its first value times `noise_lambda(epoch)`."""

    _attribute = "noise_multiplier"

    def __init__(self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float]) -> None:
        super().__init__(optimizer, noise_lambda)


class StepNoise(LambdaNoise):
    """Multiplies the noise multiplier by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float) -> None:
        super().__init__(optimizer, noise_lambda=_Decay(gamma, step_size))


class ExponentialNoise(StepNoise):
    """Multiplies the noise multiplier by `gamma` every epoch."""

    def __init__(self, optimizer: DPOptimizer, *, gamma: float) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma)


class LambdaGradClip(_Scheduler):
    """Sets the clipping norm to its first value times `scheduler_function(epoch)`."""

    _attribute = "max_grad_norm"

    def __init__(self, optimizer: DPOptimizer, *, scheduler_function: Callable[[int], float]) -> None:
        super().__init__(optimizer, scheduler_function)


class StepGradClip(LambdaGradClip):
    """Multiplies the clipping norm by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float) -> None:
        super().__init__(optimizer, scheduler_function=_Decay(gamma, step_size))


class ExponentialGradClip(StepGradClip):
    """Multiplies the clipping norm by `gamma` every epoch."""

    def __init__(self, optimizer: DPOptimizer, *, gamma: float) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma)
