"""Running the trials, and telling a real fault from chance and rounding."""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from dpgrad.errors import DpgradError
from dpgrad.step_check.gradients import Difference
from dpgrad.step_check.records import Pick, Records
from dpgrad.step_check.runs import NoResultError, Run, Runner, Setting
from dpgrad.step_check.sandbox import UpdateInStepError
from dpgrad.step_check.trials import USUAL_SIZE, Trial, amplified, first_trial, of_size, trials

# The largest batch has this many records at most, and its run computes about this many numbers at most.
_MOST_RECORDS, _MOST_NUMBERS = 320, 1 << 28
# A batch that dpgrad refuses takes a run for each of its records.
_MOST_UNTRACED = 72
# How often a change must come back before it counts. Chance passes one round with a probability of 1/4 or less.
_ROUNDS = 10
_UNTRACED_ROUNDS = 3
# The search for a worse pair of batches ends when the sum has moved by this many times what is allowed.
_CLEAR = 2.0


@dataclass
class Outcome:
    """What a trial showed."""

    trial: Trial
    #: How far the clipped sum moved, in units of `bound`, which is the clipping norm at which that showed best.
    multiple: float
    bound: float
    #: The same without the other records, whose changes in a trial that passes are chance and rounding.
    own_multiple: float
    #: The largest change in another record's gradient, as a share of its norm.
    change: float
    #: The typical factor by which the other records' norms grew.
    growth: float
    #: How many more rows the model got than the added record accounts for.
    extra_rows: int

    @property
    def severity(self) -> float:
        """The multiple over what is allowed: replacing a record is removing one and adding one."""
        return 0.0 if self.trial.alone else self.multiple / (1 + self.trial.replaced)


class FaultSearch:
    """One call of `verify_step`."""

    def __init__(self, runner: Runner, records: Records, bound: float | None) -> None:
        self._runner, self._records, self._bound = runner, records, bound
        #: Why dpgrad would not train this loop. From then on, gradients come from plain autograd.
        self.refusal: DpgradError | None = None
        #: The trials that found nothing.
        self.passed: list[Outcome] = []
        self._run = lru_cache(maxsize=2)(self._run_anew)  # Most trials start from the same batch.

    @property
    def _tolerance(self) -> float:
        """The change in a gradient, as a share of its norm, that rounding explains."""
        return min(0.6 * math.sqrt(self._runner.epsilon), 0.05)

    def _run_anew(self, picks: tuple[Pick, ...], setting: Setting, way: Callable[..., Run]) -> Run:
        run = way(picks, setting)
        if not run.gradients.is_finite():
            raise NoResultError("a record's gradient was not finite")
        return run

    def _ways(self, trial: Trial) -> tuple[Callable[..., Run], Callable[..., Run]]:
        together = self._runner.private if self.refusal is None else self._runner.untraced
        return self._runner.alone if trial.alone else together, together

    def _measure(self, trial: Trial) -> Outcome:
        setting, (first_way, second_way) = Setting(trial.seed, trial.fixed), self._ways(trial)
        before, after = self._run(trial.before, setting, first_way), self._run(trial.after, setting, second_way)
        difference = Difference.between(before.gradients, after.gradients, trial.replaced)
        bound = max(difference.bounds(), key=difference.multiple)
        if self._bound is not None and difference.multiple(self._bound) > 1.05 + trial.replaced:
            bound = self._bound
        rows_before, rows_after = len(before.gradients.norms), len(after.gradients.norms)
        return Outcome(
            trial,
            difference.multiple(bound),
            bound,
            difference.own_multiple(self._bound or bound),
            difference.largest,
            difference.growth,
            extra_rows=min(rows_after - len(trial.after), rows_after - rows_before - 1),
        )

    def _try(self, trial: Trial) -> Outcome | None:
        """Return what a trial shows, or None if it gives no verdict."""
        if self.refusal is not None and (trial.alone or len(trial.after) > _MOST_UNTRACED):
            return None
        try:
            return self._measure(trial)
        except UpdateInStepError:
            raise
        except DpgradError as error:
            if self.refusal is not None:
                return None
            self.refusal = error
            return self._try(trial)
        except Exception:
            # The loop may reject an outlier, a batch of this size, or the constants in place of its random draws.
            return self._try(replace(trial, fixed=False)) if trial.fixed and self._runner.is_random else None

    def _comes_back(self, trial: Trial) -> bool:
        """Return whether the other records change in every round, which neither chance nor rounding would do."""
        rounds = _ROUNDS if self.refusal is None else _UNTRACED_ROUNDS
        try:
            return all(self._changes_in_round(trial, number) for number in range(rounds))
        except Exception:
            return False

    def _changes_in_round(self, trial: Trial, number: int) -> bool:
        """Return whether the batches differ by more than twice as much as the first one differs from itself."""
        first_way, second_way = self._ways(trial)
        epsilon = self._runner.epsilon
        # A replacement may show under its own seed only. An even step keeps the constants, which follow the parity.
        seed = trial.seed if trial.replaced else trial.seed + 2 * number
        # Other weights, so that no activation stays on the kink of a ReLU.
        setting = Setting(seed, trial.fixed, ((number, max(1e-3, 2 * epsilon)),))
        before = self._run_anew(trial.before, setting, first_way)
        after = self._run_anew(trial.after, setting, second_way)
        change = Difference.between(before.gradients, after.gradients, trial.replaced)
        if change.largest <= self._tolerance:
            return False
        # The first batch again, with other rounding, and with other draws if the second batch had other draws.
        # In a narrow type, another order of summation changes the last bit of only a few values.
        rounding = epsilon if epsilon < 1e-6 else epsilon / 16
        other_seed = seed if before.draws == after.draws else seed + 2 * _ROUNDS
        other_setting = Setting(other_seed, trial.fixed, (*setting.nudges, (_ROUNDS + number, rounding)))
        again = self._run_anew(trial.before, other_setting, first_way)
        return change.overall > 2 * Difference.between(before.gradients, again.gradients).overall

    def _worst_fault(self, candidates: list[Trial]) -> Outcome | None:
        """Return the trial that moves the sum farthest, of those in which a record changes others."""
        suspects = []
        for outcome in filter(None, map(self._try, candidates)):
            if outcome.extra_rows > 0:
                return outcome
            if outcome.change <= self._tolerance:
                self.passed.append(outcome)
            elif outcome.severity < _CLEAR:
                suspects.append(outcome)
            elif self._comes_back(outcome.trial):
                return outcome
            else:
                self.passed.append(outcome)
        for outcome in sorted(suspects, key=lambda outcome: outcome.severity, reverse=True):
            if self._comes_back(outcome.trial):
                return outcome
            self.passed.append(outcome)
        return None

    def _at_smallest_trained_size(self) -> list[Trial]:
        """Return the trial in which the loop starts to train, if it has been seen to leave out small batches."""
        added = [outcome for outcome in self.passed if not outcome.trial.alone and not outcome.trial.replaced]
        trained = min((len(outcome.trial.before) for outcome in added if outcome.multiple), default=0)
        left_out = [len(outcome.trial.after) for outcome in added if len(outcome.trial.after) < trained]
        if not left_out:
            return []

        def trains(size: int) -> bool:
            outcome = self._try(of_size(self._records, size))
            return outcome is not None and outcome.multiple > 0

        return [of_size(self._records, bisect_left(range(trained), True, lo=max(left_out), key=trains))]

    def _start(self) -> None:
        """Run one ordinary batch with real random draws. An error here is the loop's own, and is passed on."""
        batch, setting = first_trial(self._records).after, Setting(0, fixed=False)
        try:
            with suppress(NoResultError):
                self._runner.private(batch, setting)
        except UpdateInStepError:
            raise
        except DpgradError as error:
            self.refusal = error

    def find_fault(self) -> Outcome | None:
        """Return the clearest case of one record changing others, if there is any."""
        self._start()
        affordable = _MOST_NUMBERS // max(self._runner.numbers_per_record, 1)
        largest = max(min(_MOST_RECORDS if self.refusal is None else _MOST_UNTRACED, affordable), USUAL_SIZE)
        fault = self._worst_fault(list(trials(self._records, largest, self._runner.is_random)))
        fault = fault or self._worst_fault(self._at_smallest_trained_size())
        if fault is None or fault.severity >= _CLEAR or fault.extra_rows > 0:
            return fault
        louder = self._worst_fault(list(amplified(self._records, fault.trial)))
        return louder if louder is not None and louder.severity > fault.severity else fault
