"""What a step released, as an immutable value that an accountant composes, and whom its guarantee protects."""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from dpgrad.accountants.checks import check_noise, check_rate
from dpgrad.errors import InvalidArgumentError

#: The default privacy unit: the guarantee protects one record, which is one row of the dataset.
RECORD = "record"


class Adjacency(Enum):
    """How two datasets differ, for the guarantee to say that they are hard to tell apart."""

    #: One privacy unit is in one dataset and not in the other. Poisson sampling earns this.
    ADD_OR_REMOVE = "add-or-remove"
    #: One privacy unit's gradient is replaced by zero. This is all that a step without Poisson sampling earns,
    #: because adding a record to batches of a fixed size displaces others. A Poisson step earns it too.
    ZERO_OUT = "zero-out"


@dataclass(frozen=True)
class PoissonGaussian:
    """One release of a sum with Gaussian noise, over a draw that holds each privacy unit independently.

    Args:
        sigma: The noise's standard deviation, divided by the most that one unit can move the sum. At 0, ε is infinite.
        q: The probability that a unit is in the draw. At 1, no amplification by sampling is claimed.

    Raises:
        DpgradError: If `sigma` is not a finite number of 0 or more, or `q` is not from 0 to 1.
    """

    sigma: float
    q: float

    def __post_init__(self) -> None:
        # Keep plain floats. A tensor or an array could be changed in place later.
        object.__setattr__(self, "sigma", check_noise(self.sigma))
        object.__setattr__(self, "q", check_rate(self.q))


#: Anything that a mechanism can be charged for. Add a class only together with a mechanism that emits it.
Event: TypeAlias = PoissonGaussian


def require_poisson_gaussian(event: object, consumer: str) -> None:
    """Refuse any other event on behalf of `consumer`, which knows a step only by its σ and q.

    A subclass is refused too, since it may describe a mechanism that leaks more than its σ and q say.
    """
    if type(event) is not PoissonGaussian:
        raise InvalidArgumentError(
            f"{consumer} does not support the event {event!r:.80}. It takes only PoissonGaussian itself, and does "
            "not approximate one kind of event by another."
        )
