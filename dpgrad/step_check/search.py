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
from dpgrad.step_check.runs import BatchResult, NoResultError, Runner, StartingConditions, WeightNudge
from dpgrad.step_check.sandbox import UpdateInStepError
from dpgrad.step_check.trials import USUAL_SIZE, Trial, amplified_trials, first_trial, trial_of_size, trials

# The largest batch has this many records at most, and its run computes about this many numbers at most.
_MOST_RECORDS = 320
_MOST_NUMBERS = 1 << 28
# A loop that training refuses takes a run for each record of a batch, so its batches have this many at most.
_MOST_UNTRACED_RECORDS = 72
# How often a change must come back before it counts. Chance passes one round with a probability of 1/4 or less.
_ROUNDS = 10
_UNTRACED_ROUNDS = 3
# The search for a worse pair of batches ends when the sum has moved by this many times what is allowed.
_CLEAR_SEVERITY = 2.0

#: One of the `Runner`'s three methods for taking per-record gradients.
_RunMethod = Callable[[tuple[Pick, ...], StartingConditions], BatchResult]


@dataclass
class Outcome:
    """What a trial showed."""

    trial: Trial
    #: How far the clipped sum moved, in units of `bound`.
    multiple: float
    #: The clipping norm at which that was measured.
    bound: float
    #: How far the added record's own gradient moved the sum, in units of the clipping norm. A passed check reports
    #: this, because there the other records changed only by chance and rounding.
    own_multiple: float
    #: The largest change in another record's gradient, as a share of its norm.
    largest_change: float
    #: The typical factor by which the other records' norms grew.
    growth: float
    #: How many more rows the model got than the added record accounts for. Anything above 0 is a fault.
    extra_rows: int

    @property
    def severity(self) -> float:
        """How many times farther the clipped sum moved than the guarantee allows."""
        if self.trial.one_at_a_time:
            return 0.0  # Both sides have the same records, so the guarantee sets no scale.
        allowed = 1 + self.trial.replaced  # Replacing a record is removing one and adding one.
        return self.multiple / allowed


class FaultSearch:
    """Looks for a pair of batches in which one record changes the gradients of others.

    `bound` is the user's clipping norm, if there is one.
    """

    def __init__(self, runner: Runner, records: Records, bound: float | None) -> None:
        self._runner = runner
        self._records = records
        self._user_bound = bound
        #: Why dpgrad would not train this loop. Once it is set, gradients come from plain autograd.
        self.refusal: DpgradError | None = None
        #: The trials that found nothing.
        self.passed: list[Outcome] = []
        self._cached_run = lru_cache(maxsize=2)(self._run)  # Most trials start from the same batch.

    def find_fault(self) -> Outcome | None:
        """Return the clearest case of one record changing others, or None if no trial shows any."""
        self._run_ordinary_batch()
        candidates = list(trials(self._records, self._largest_batch(), self._runner.is_random))
        fault = self._worst_fault(candidates)
        if fault is None:
            fault = self._worst_fault(self._trials_at_smallest_trained_size())
        if fault is None or fault.severity >= _CLEAR_SEVERITY or fault.extra_rows > 0:
            return fault
        # The fault is real but weak. Look for a batch that shows it better.
        amplified = self._worst_fault(list(amplified_trials(self._records, fault.trial)))
        if amplified is not None and amplified.severity > fault.severity:
            return amplified
        return fault

    def _run_ordinary_batch(self) -> None:
        """Run one batch with real random draws. Any error but a refusal is the loop's own, and is passed on."""
        batch = first_trial(self._records).after
        try:
            with suppress(NoResultError):
                self._runner.run_private(batch, StartingConditions(seed=0, constant_draws=False))
        except UpdateInStepError:
            raise
        except DpgradError as error:
            self.refusal = error

    def _largest_batch(self) -> int:
        """Return the most records that a trial can afford, going by what the last run computed."""
        is_one_run = self.refusal is None and not self._records.one_by_one
        for_time = _MOST_RECORDS if is_one_run else _MOST_UNTRACED_RECORDS
        for_memory = _MOST_NUMBERS // max(self._runner.numbers_per_record, 1)
        return max(min(for_time, for_memory), USUAL_SIZE)

    def _worst_fault(self, candidates: list[Trial]) -> Outcome | None:
        """Return the first clear fault among `candidates`, or else the most severe one, or None.

        Confirming a change takes many runs, so weak ones are put off until no clear one has been found.
        """
        suspects = []
        for trial in candidates:
            outcome = self._try(trial)
            if outcome is None:
                continue
            if outcome.extra_rows > 0:
                return outcome
            if outcome.largest_change <= self.tolerance:
                self.passed.append(outcome)
            elif outcome.severity < _CLEAR_SEVERITY:
                suspects.append(outcome)
            elif self._is_reproducible(outcome.trial):
                return outcome
            else:
                self.passed.append(outcome)
        for outcome in sorted(suspects, key=lambda outcome: outcome.severity, reverse=True):
            if self._is_reproducible(outcome.trial):
                return outcome
            self.passed.append(outcome)
        return None

    def _trials_at_smallest_trained_size(self) -> list[Trial]:
        """Return the trial in which the loop starts to train, if it has been seen to leave out small batches."""
        additions = [outcome for outcome in self.passed if outcome.trial.adds_a_record]
        trained_sizes = [len(outcome.trial.before) for outcome in additions if outcome.multiple]
        smallest_trained = min(trained_sizes, default=0)
        tried_sizes = [len(outcome.trial.after) for outcome in additions]
        left_out_sizes = [size for size in tried_sizes if size < smallest_trained]
        if not left_out_sizes:
            return []

        def trains(size: int) -> bool:
            outcome = self._try(trial_of_size(self._records, size))
            return outcome is not None and outcome.multiple > 0

        # A binary search for the first size at which `trains` is True.
        threshold = bisect_left(range(smallest_trained), True, lo=max(left_out_sizes), key=trains)
        return [trial_of_size(self._records, threshold)]

    def _try(self, trial: Trial) -> Outcome | None:
        """Return what a trial shows, or None if it gives no verdict."""
        if self.refusal is not None and (trial.one_at_a_time or len(trial.after) > _MOST_UNTRACED_RECORDS):
            return None
        try:
            return self._measure(trial)
        except UpdateInStepError:
            raise
        except DpgradError as error:
            if self.refusal is not None:
                return None
            self.refusal = error
            return self._try(trial)  # This time with plain autograd.
        except Exception:
            # The loop may reject an outlier, a batch of this size, or the constants in place of its random draws.
            if trial.constant_draws and self._runner.is_random:
                return self._try(replace(trial, constant_draws=False))
            return None

    def _measure(self, trial: Trial) -> Outcome:
        """Run both batches of a trial, and compare their gradients."""
        conditions = StartingConditions(trial.seed, trial.constant_draws)
        method_before, method_after = self._methods_for(trial)
        before = self._cached_run(trial.before, conditions, method_before)
        after = self._cached_run(trial.after, conditions, method_after)
        difference = Difference.between(before.gradients, after.gradients, trial.replaced)
        bound = self._bound_to_report(difference, trial)

        rows_before = len(before.gradients.norms)
        rows_after = len(after.gradients.norms)
        rows_beyond_records = rows_after - len(trial.after)
        rows_gained_beyond_one = rows_after - rows_before - 1
        return Outcome(
            trial,
            multiple=difference.multiple(bound),
            bound=bound,
            own_multiple=difference.own_multiple(self._user_bound or bound),
            largest_change=difference.largest_change,
            growth=difference.growth,
            extra_rows=min(rows_beyond_records, rows_gained_beyond_one),
        )

    def _bound_to_report(self, difference: Difference, trial: Trial) -> float:
        """Return the user's clipping norm if the sum moves too far at that, and else the one that shows most."""
        most_revealing = max(difference.candidate_bounds(), key=difference.multiple)
        allowed_with_margin = 1.05 + trial.replaced
        if self._user_bound is not None and difference.multiple(self._user_bound) > allowed_with_margin:
            return self._user_bound
        return most_revealing

    def _methods_for(self, trial: Trial) -> tuple[_RunMethod, _RunMethod]:
        """Return the methods that run the trial's batches `before` and `after`."""
        whole_batch = self._runner.run_private if self.refusal is None else self._runner.run_untraced
        if trial.one_at_a_time:
            return self._runner.run_one_at_a_time, whole_batch
        return whole_batch, whole_batch

    def _run(self, picks: tuple[Pick, ...], conditions: StartingConditions, method: _RunMethod) -> BatchResult:
        """Return what `method` gives for a batch. Raise `NoResultError` if that is not finite."""
        result = method(picks, conditions)
        if not result.gradients.is_finite():
            raise NoResultError("a record's gradient was not finite")
        return result

    @property
    def tolerance(self) -> float:
        """The change in a gradient, as a share of its norm, that rounding explains."""
        return min(0.6 * math.sqrt(self._runner.epsilon), 0.05)

    def _is_reproducible(self, trial: Trial) -> bool:
        """Return whether the other records change in every round, which neither chance nor rounding would do."""
        rounds = _ROUNDS if self.refusal is None else _UNTRACED_ROUNDS
        try:
            return all(self._changes_in_round(trial, round_number) for round_number in range(rounds))
        except Exception:
            return False

    def _changes_in_round(self, trial: Trial, round_number: int) -> bool:
        """Return whether the two batches differ by more than twice as much as two runs of the first batch do."""
        method_before, method_after = self._methods_for(trial)
        epsilon = self._runner.epsilon
        # A replacement may show under its own seed only, so it keeps that. Other trials move on by an even number,
        # because the constants that replace random draws depend on whether the seed is odd.
        seed = trial.seed if trial.replaced else trial.seed + 2 * round_number
        # Each round has slightly different weights, so that no activation stays on the kink of a ReLU.
        round_nudge = WeightNudge(seed=round_number, size=max(1e-3, 2 * epsilon))
        conditions = StartingConditions(seed, trial.constant_draws, (round_nudge,))
        before = self._run(trial.before, conditions, method_before)
        after = self._run(trial.after, conditions, method_after)
        between_batches = Difference.between(before.gradients, after.gradients, trial.replaced)
        if between_batches.largest_change <= self.tolerance:
            return False

        # The control is the first batch again, with other rounding. In a narrow type, another order of summation
        # changes the last bit of only a few values, so the nudge that imitates it is smaller there.
        rounding = epsilon if epsilon < 1e-6 else epsilon / 16
        rounding_nudge = WeightNudge(seed=_ROUNDS + round_number, size=rounding)
        # It also gets other random draws if the second batch did.
        control_seed = seed if before.random_draws == after.random_draws else seed + 2 * _ROUNDS
        control_conditions = StartingConditions(control_seed, trial.constant_draws, (round_nudge, rounding_nudge))
        control = self._run(trial.before, control_conditions, method_before)
        between_runs = Difference.between(before.gradients, control.gradients)
        return between_batches.overall_change > 2 * between_runs.overall_change
