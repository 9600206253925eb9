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

_MIN_NOISE = 1e-3
_MAX_NOISE = 1e12
_NOISE_TOLERANCE = 1e-4  # relative to σ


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

    Args:
        target_epsilon: The most ε that `history` and the new steps may spend together.
        target_delta: The δ at which ε is measured.
        sample_rate: q, the probability that a record is in a draw.
        steps: The number of new steps. Give this or `epochs`.
        epochs: The number of passes. Each is ceil(1 / sample_rate) steps, as in a loader that keeps its last batch.
        accountant: The name of the accountant that must confirm the answer, as in `create_accountant`.
        history: The (σ, q, steps) rows that were spent already.

    Raises:
        DpgradError: If an argument is bad, or no σ meets the target.
    """
    target = _Target(target_epsilon, target_delta, accountant, history)
    rate = check_rate(sample_rate)
    count = count_steps(steps, epochs, rate)
    if not rate or not count:
        raise InvalidArgumentError(
            "With no steps or a sample_rate of 0 nothing is released, so no noise_multiplier follows from the "
            "target. Pass at least one step and a sample_rate above 0."
        )

    # The search needs ε to grow with its variable, so it runs over 1/σ.
    def row(inverse_sigma: float) -> Row:
        return 1 / inverse_sigma, rate, count

    start = _estimate_inverse_sigma(target, rate, count)
    inverse = target.largest(row, start, least=1 / _MAX_NOISE, most=1 / _MIN_NOISE, power=1.5)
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
    """Return the most steps that can follow `history` within the target. It is 0 if even one is too many.

    Args:
        target_epsilon: The most ε that `history` and the new steps may spend together.
        target_delta: The δ at which ε is measured.
        noise_multiplier: σ of the new steps.
        sample_rate: q of the new steps, above 0.
        accountant: The name of the accountant that must confirm the answer, as in `create_accountant`.
        history: The (σ, q, steps) rows that were spent already.

    Raises:
        DpgradError: If an argument is bad, or `history` alone exceeds the target.
    """
    target = _Target(target_epsilon, target_delta, accountant, history)
    sigma = check_noise(noise_multiplier)
    rate = check_rate(sample_rate)
    if not rate:
        raise InvalidArgumentError("With a sample_rate of 0 any number of steps is free. Pass a sample_rate above 0.")

    def row(steps: float) -> Row:
        return sigma, rate, int(steps)

    steps = target.largest(row, start=1 / rate, least=1, most=MAX_COUNT, power=0.5, whole=True)
    return 0 if steps is None else int(steps)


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

    Args:
        target_epsilon: The most ε that `history` and the new steps may spend together.
        target_delta: The δ at which ε is measured.
        noise_multiplier: σ of the new steps.
        dataset_size: The number of records. q is the batch size divided by this.
        steps: The number of new steps. Give this or `epochs`.
        epochs: The number of passes, each of ceil(dataset_size / batch size) steps.
        accountant: The name of the accountant that must confirm the answer, as in `create_accountant`.
        history: The (σ, q, steps) rows that were spent already.

    Raises:
        DpgradError: If an argument is bad, or even a batch size of 1 exceeds the target.
    """
    target = _Target(target_epsilon, target_delta, accountant, history)
    sigma = check_noise(noise_multiplier)
    size = check_count("dataset_size", dataset_size, least=1)

    def row(batch: float) -> Row:
        rate = batch / size
        return sigma, rate, count_steps(steps, epochs, rate)

    # For a fixed number of epochs, a larger batch also means fewer steps, so ε grows more slowly.
    power = 1.0 if epochs is None else 0.5
    batch = target.largest(row, start=size / 100, least=1, most=size, power=power, whole=True)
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
    exact_epochs = Fraction(str(check_positive("epochs", epochs)))  # From text, so that 0.1 is exactly a tenth.
    return check_count("steps", math.ceil(exact_epochs * per_epoch))


def _estimate_inverse_sigma(target: "_Target", rate: float, steps: int) -> float:
    """Estimate 1/σ from the central limit theorem for Gaussian DP: μ = q sqrt(steps (exp(1/σ²) - 1))."""
    log_inverse_delta = -math.log(target.delta)
    roots = math.sqrt(log_inverse_delta + target.epsilon) + math.sqrt(log_inverse_delta)
    mu = math.sqrt(2) * target.epsilon / roots
    # That μ comes from a loose bound on ε, so the target allows a somewhat larger one.
    mu_over_rate = min(1.25 * mu / rate, 1e100)
    return math.sqrt(math.log1p(mu_over_rate**2 / steps))


class _Bracket:
    """What a search knows of the largest x in [least, most] that meets its target."""

    def __init__(self, least: float, most: float, whole: bool) -> None:
        self._least = least
        self._most = most
        self._whole = whole
        #: The largest x that is known to meet the target, and the least that is known not to.
        self.fits: float | None = None
        self.fails: float | None = None
        # The range left to try. It keeps clear of `fits` and `fails` by the tolerance, so that the bracket closes
        # once the search has converged.
        self._low = least
        self._high = most

    @property
    def is_closed(self) -> bool:
        return self._low > self._high or self.fits == self._most or self.fails == self._least

    def nearest_untried(self, x: float) -> float:
        x = min(max(x, self._low), self._high)
        return math.floor(x) if self._whole else x

    def note_fit(self, x: float) -> None:
        self.fits = x
        self._low = x + 1 if self._whole else min(x * (1 + _NOISE_TOLERANCE / 2), self._most)

    def note_failure(self, x: float) -> None:
        self.fails = x
        self._high = x - 1 if self._whole else max(x / (1 + _NOISE_TOLERANCE / 2), self._least)


class _Target:
    """An (ε, δ) to meet, with what was spent already."""

    def __init__(self, epsilon: float, delta: float, accountant: str, history: Iterable[Row]) -> None:
        self.epsilon = check_positive("target_epsilon", epsilon)
        self.delta = check_delta(delta, "target_delta")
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

        ε grows roughly like x**power, so secant steps on logarithms, from `start`, need few queries. If `whole`,
        only whole numbers are tried.
        """
        bracket = _Bracket(least, most, whole)
        previous: tuple[float, float] | None = None
        x = start
        queries = 0
        while True:
            x = bracket.nearest_untried(x)
            epsilon = epsilon_of(self._accountant, [*self._history, row(x)], self.delta)
            queries += 1
            if epsilon <= self.epsilon:
                bracket.note_fit(x)
            else:
                bracket.note_failure(x)
            if bracket.is_closed:
                return bracket.fits

            # Take a secant step, with the power that the last two queries show. Early steps are kept short.
            overshoot = self._log_overshoot(epsilon)
            if previous is not None:
                previous_x, previous_overshoot = previous
                rise = overshoot - previous_overshoot
                if math.isfinite(rise):
                    power = max(rise / math.log1p((x - previous_x) / previous_x), 1e-3)
            previous = (x, overshoot)
            log_step = min(max(-overshoot / power, -queries), queries)
            x *= math.exp(log_step)

            # Bisect instead if that left the bracket, and at every other query of a search that is slow to converge.
            if bracket.fits and bracket.fails:
                is_slow = queries > 8 and queries % 2 == 1
                if is_slow or not bracket.fits < x < bracket.fails:
                    x = math.sqrt(bracket.fits * bracket.fails)

    def _log_overshoot(self, epsilon: float) -> float:
        """Return the log of the new steps' share of `epsilon`, over the share that the target leaves them.

        Shares add roughly in squares, so the ratio is sqrt((epsilon² - spent²) / (target² - spent²)).
        """
        if epsilon <= self._spent or self._spent == self.epsilon:
            return math.inf if epsilon > self.epsilon else -math.inf
        ratio_of_differences = (epsilon - self._spent) / (self.epsilon - self._spent)
        ratio_of_squares = ratio_of_differences * (epsilon + self._spent) / (self.epsilon + self._spent)
        return 0.5 * math.log(max(ratio_of_squares, 1e-300))
