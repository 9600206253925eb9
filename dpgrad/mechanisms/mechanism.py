"""A mechanism: a sampler, a noise, and the event that they earn together."""

from collections.abc import Callable
from dataclasses import dataclass

from dpgrad.accountants.events import RECORD, Adjacency, Event
from dpgrad.mechanisms.charging import BatchFacts, StepFacts, gaussian_event
from dpgrad.mechanisms.noise import IndependentNoise, Noise
from dpgrad.mechanisms.randomness import Randomness
from dpgrad.mechanisms.sampling import Sampler


@dataclass(frozen=True)
class Mechanism:
    """An event holds for one kind of sampling and noise only, so the three are always chosen together."""

    sampler: Sampler
    noise: Noise
    #: From the noise multiplier and the facts of a step to what that step is charged. It must be pure.
    event: Callable[[float, StepFacts], Event]
    #: What the guarantee protects, and how two neighbouring datasets differ in it.
    unit: str
    adjacency: Adjacency

    def planned_event(self, noise_multiplier: float, noise_discount: float) -> Event:
        """Return what the next step will be charged if it is on a fresh draw."""
        fresh_draw = BatchFacts(drawn=True, sample_rate=self.sampler.sample_rate)
        return self.event(noise_multiplier, StepFacts([fresh_draw], noise_discount))


def dp_sgd(sampler: Sampler, randomness: Randomness, unit: str = RECORD) -> Mechanism:
    """Return DP-SGD: independent Gaussian noise on each step, amplified if `sampler` makes Poisson draws."""
    return Mechanism(sampler, IndependentNoise(randomness), gaussian_event, unit, Adjacency.ADD_OR_REMOVE)
