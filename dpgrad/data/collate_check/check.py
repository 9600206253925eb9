"""Checking, by its results, that a collate function treats each record on its own.

Some records of every batch are collated again without the others, and must get the rows that they have in the batch.
The check runs where the collate function does, on copies, and puts back the state that its calls change.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dpgrad._base.containers import copied, shared_tables
from dpgrad.data.batch_parts import EVERY_PART, Checked, Finding, Findings, Path
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.spot_check import SpotCheck
from dpgrad.data.collate_check.state import Snapshot
from dpgrad.data.collate_check.trials import Trials
from dpgrad.data.collation import PROBE_SIZES, BatchLayout

# How many records are collated again in an ordinary batch, and in a thorough check.
_SPOTS = 2
_THOROUGH_SPOTS = 64
# The loader's probes are among the first batches.
_FIRST_BATCHES = 4


class CheckedCollate:
    """Calls `collate`, and returns its batch with the findings. `name` says what it is, in a finding."""

    def __init__(self, collate: Callable[[list[Any]], Any], name: str) -> None:
        self._collate, self._name = collate, name
        self._layout: BatchLayout | None = None
        self._state: Snapshot | None = None
        self._calls = 0
        self._has_findings = False
        #: Whether the function changes the records that it is given, and whether it writes each batch over the last.
        self._changes_records = self._reuses_memory = False
        #: The parts that have been seen to depend on chance.
        self._random_parts: set[Path] = set()
        self._unrepeatable: set[Path] = set()
        self._shared: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._collate, self._name)

    def __call__(self, records: Any) -> Checked:
        if not isinstance(records, list) or len(records) < 2:
            return Checked(self._collate(records), {})
        self._calls += 1
        thorough = self._has_findings or self._calls <= _FIRST_BATCHES or self._calls.bit_count() == 1
        given = list(records)
        if thorough:
            self._shared = shared_tables(records)
        spare = [copied(record, self._shared) for record in records] if thorough or self._changes_records else given
        before = Snapshot.of(self._collate) if thorough or self._state is None else self._state.again()
        value = self._collate(records)
        trials = Trials(self._collate, spare, before, before.again(), self._unrepeatable)
        # The call may have stored new objects, such as a generator that it makes when it first needs one.
        self._state = Snapshot.of(self._collate) if trials.keeps_state else before
        trials.draws_randomly |= self._state.generators > before.generators
        trials.shared = self._shared
        kept = copied(value, self._shared) if thorough or self._reuses_memory else value
        try:
            with np.errstate(all="ignore"):
                if thorough:
                    self._changes_records |= not all(map(same, given, spare))
                    self._reuses_memory |= trials.writes_over(value)
                trials.copies_results = self._reuses_memory
                findings = self._findings(trials, kept, thorough)
        except Exception:  # A batch may hold anything, and one that cannot be compared must still be trained on.
            findings = {EVERY_PART: Finding(f"{self._name} returns values that cannot be compared between batches")}
        finally:
            trials.finish()
        self._has_findings |= bool(findings)
        return Checked(kept if self._reuses_memory else value, findings)

    def _findings(self, trials: Trials, value: Any, thorough: bool) -> Findings:
        self._layout = trials.layout = self._layout or _learn_layout(trials)
        if self._layout is None:
            return {
                EVERY_PART: Finding(f"{self._name} fails on a batch of two or three records, so it cannot be checked")
            }
        real, drawn = Columns(self._layout, value, trials.records), len(trials.records)
        count = _THOROUGH_SPOTS if thorough or real.size != drawn else _SPOTS
        # A generator of its own, so that the program's random streams stay as they are.
        spots = random.Random(self._calls).sample(range(drawn), min(count, drawn))
        spots += [place for place, record in enumerate(trials.records) if record is None and place not in spots]
        return SpotCheck(trials, real, self._name, self._random_parts).findings(spots)


def _learn_layout(trials: Trials) -> BatchLayout | None:
    """Return the layout of the batches, from the first record that the function does not fail on or leave out."""
    layout = None
    for record in trials.records[:_THOROUGH_SPOTS]:
        try:
            two, three = (trials.call([record] * size) for size in PROBE_SIZES)
        except Exception:
            continue
        layout = BatchLayout.between(two, three)
        if not layout.is_fixed():
            break
    return layout
