"""The noise that a mechanism adds to each step's sum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from dpgrad.mechanisms.randomness import Randomness


class Noise(Protocol):
    """A kind of noise. It may have a state, which is secret unless the user has given a seed."""

    @property
    def source(self) -> str:
        """Where its random bits come from: "os-seeded", "user-generator" or "secure"."""

    def next_step(self, rank: int, std: float) -> Callable[[list[Tensor]], None]:
        """Return a function that adds this rank's noise for one step to tensors, in place."""

    def skip_steps(self, steps: int) -> None:
        """Move past the noise of a ledger's first `steps` steps, so that a restarted run never repeats any."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class IndependentNoise:
    """Gaussian noise that is independent between elements, ranks and steps."""

    randomness: Randomness

    @property
    def source(self) -> str:
        return self.randomness.name

    def next_step(self, rank: int, std: float) -> Callable[[list[Tensor]], None]:
        return partial(self.randomness.spawn(rank).add_noise, std=std)

    def skip_steps(self, steps: int) -> None:
        self.randomness.skip_steps(steps)

    def state_dict(self) -> dict[str, Any]:
        return self.randomness.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.randomness.load_state_dict(state)
