"""Solve for the σ, the steps or the batch size that meets a target (ε, δ).

Each answer was itself put through the accountant and found to meet the target, so none overshoots.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction

from dpgrad.accountants.accountant import epsilon_of
from dpgrad.accountants.checks import MAX_COUNT, check_count, check_delta, check_noise, check_positive, check_rate
from dpgrad.accountants.history import Row, check_history
from dpgrad.accountants.registry import create_accountant
from dpgrad.errors import InvalidArgumentError

_MIN_NOISE, _MAX_NOISE = 1e-3, 1e12
_NOISE_TOLERANCE = 1e-4


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    steps: int | None = None,
    epochs: float | None = None,
    accountant: str = "pld",
    history: Iterable[Row] = (),
) -> float:
    """Return the least σ, to 0.01%, with which `history` and the new steps together meet the target.

    Give `steps` or `epochs`. An epoch is ceil(1 / sample_rate) steps, as in a loader that keeps its last batch.
    """
    target = _Target(target_epsilon, target_delta, accountant, history)
    rate = check_rate(sample_rate)
    count = count_steps(steps, epochs, rate)
    if not rate or not count:
        raise InvalidArgumentError(
            "With no steps or a sample_rate of 0 nothing is released, so no noise_multiplier follows from the "
            "target. Pass at least one step and a sample_rate above 0."
        )
    # The search wants ε to grow with its variable, so it runs over 1/σ. The start is the central-limit estimate.
    log_delta = -math.log(target.delta)
    mu = math.sqrt(2) * target.epsilon / (math.sqrt(log_delta + target.epsilon) + math.sqrt(log_delta))
    start = math.sqrt(math.log1p(min(1.25 * mu / rate, 1e100) ** 2 / count))
    inverse = target.largest(lambda x: (1 / x, rate, count), start, 1 / _MAX_NOISE, 1 / _MIN_NOISE, power=1.5)
    if inverse is None:
        raise InvalidArgumentError(
            f"No noise_multiplier up to {_MAX_NOISE:g} reaches ε = {target.epsilon:g} at δ = {target.delta:g} with "
            f"the {accountant!r} accountant. Raise target_epsilon or target_delta."
        )
    return 1 / inverse


def get_steps(
    *,
    target_epsilon: float,
    target_delta: float,
    noise_multiplier: float,
    sample_rate: float,
    accountant: str = "pld",
    history: Iterable[Row] = (),
) -> int:
    """Return the most steps that can follow `history` within the target. It is 0 if even one is too many."""
    target = _Target(target_epsilon, target_delta, accountant, history)
    sigma, rate = check_noise(noise_multiplier), check_rate(sample_rate)
    if not rate:
        raise InvalidArgumentError("With a sample_rate of 0 any number of steps is free. Pass a sample_rate above 0.")
    return int(target.largest(lambda x: (sigma, rate, int(x)), 1 / rate, 1, MAX_COUNT, power=0.5, whole=True) or 0)


def get_batch_size(
    *,
    target_epsilon: float,
    target_delta: float,
    noise_multiplier: float,
    dataset_size: int,
    steps: int | None = None,
    epochs: float | None = None,
    accountant: str = "pld",
    history: Iterable[Row] = (),
) -> int:
    """Return a batch size that meets the target while the next larger one does not, or `dataset_size`.

    With `steps` it is the largest. With `epochs` a larger one may also fit, where an epoch loses a step.
    """
    target = _Target(target_epsilon, target_delta, accountant, history)
    sigma, size = check_noise(noise_multiplier), check_count("dataset_size", dataset_size, least=1)

    def row(batch: float) -> Row:
        return sigma, batch / size, count_steps(steps, epochs, batch / size)

    batch = target.largest(row, size / 100, 1, size, power=1.0 if epochs is None else 0.5, whole=True)
    if batch is None:
        raise InvalidArgumentError(
            f"Even a batch size of 1 exceeds ε = {target.epsilon:g} at δ = {target.delta:g}. "
            "Raise noise_multiplier or target_epsilon, or train for less long."
        )
    return int(batch)


def count_steps(steps: int | None, epochs: float | None, rate: float) -> int:
    """Return `steps`, or the steps in `epochs` passes at this sample rate. Exactly one of them must be given."""
    if (steps is None) == (epochs is None):
        raise InvalidArgumentError("Give the length of training as either steps or epochs, not both or neither.")
    if steps is not None:
        return check_count("steps", steps)
    if rate < 1 / MAX_COUNT:
        raise InvalidArgumentError(f"An epoch never ends at a sample_rate of {rate:g}. Raise it, or give steps.")
    per_epoch = math.ceil((1 - 1e-15) / rate)  # 1 / (1 / 49) is a little above 49
    return check_count("steps", math.ceil(Fraction(str(check_positive("epochs", epochs))) * per_epoch))


class _Target:
    """An (ε, δ) to meet, with what was spent already."""

    def __init__(self, epsilon: float, delta: float, accountant: str, history: Iterable[Row]) -> None:
        self.epsilon, self.delta = check_positive("target_epsilon", epsilon), check_delta(delta, "target_delta")
        self._accountant = create_accountant(accountant)
        self._history = check_history(history)
        self._spent = epsilon_of(self._accountant, self._history, self.delta)
        if self._spent > self.epsilon:
            raise InvalidArgumentError(
                f"Earlier steps have spent ε = {self._spent:.6g} at δ = {self.delta:g}, which is more than the "
                f"target of {self.epsilon:g}. The target is for all steps together: raise it."
            )

    def largest(
        self, row: Callable[[float], Row], start: float, least: float, most: float, *, power: float, whole: bool = False
    ) -> float | None:
        """Return the largest x in [least, most] for which `row(x)` meets the target, or None.

        ε grows roughly like x**power, so secant steps on logarithms need few queries.
        """
        fits: float | None = None
        fails: float | None = None
        previous: tuple[float, float] | None = None
        low, high, x, queries = least, most, start, 0
        while True:
            x = min(max(x, low), high)
            x = math.floor(x) if whole else x
            epsilon = epsilon_of(self._accountant, [*self._history, row(x)], self.delta)
            # The next query moves by at least the tolerance, which closes the bracket once the secant has converged.
            if epsilon <= self.epsilon:
                fits, low = x, x + 1 if whole else min(x * (1 + _NOISE_TOLERANCE / 2), most)
            else:
                fails, high = x, x - 1 if whole else max(x / (1 + _NOISE_TOLERANCE / 2), least)
            if low > high or fits == most or fails == least:
                return fits
            queries += 1
            miss = self._miss(epsilon)
            if previous and math.isfinite(miss - previous[1]):
                power = max((miss - previous[1]) / math.log1p((x - previous[0]) / previous[0]), 1e-3)
            previous = x, miss
            x *= math.exp(min(max(-miss / power, -1.0 * queries), 1.0 * queries))
            if fits and fails and (not fits < x < fails or (queries > 8 and queries % 2)):
                x = math.sqrt(fits * fails)

    def _miss(self, epsilon: float) -> float:
        """Return the log of how far the new steps are over their share. Shares add roughly in squares."""
        if epsilon <= self._spent or self._spent == self.epsilon:
            return math.inf if epsilon > self.epsilon else -math.inf
        squares = (epsilon - self._spent) / (self.epsilon - self._spent) * (epsilon + self._spent)
        return 0.5 * math.log(max(squares / (self.epsilon + self._spent), 1e-300))
