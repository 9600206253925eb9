"""The wrapper that calls a collate function and checks its batches.

Some records of every batch are collated again without the others, and must get the rows that they have in the batch.
The check runs in the same process as the collate function, works on copies, and puts back the state that its calls
change.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dpgrad._base.containers import copied, shared_tables
from dpgrad.data.batch_parts import EVERY_PART, Checked, Finding, Findings, Ownership, Path
from dpgrad.data.collate_check.columns import Columns, same
from dpgrad.data.collate_check.joined_check import Explained, JoinedCheck
from dpgrad.data.collate_check.row_order import RowOrder
from dpgrad.data.collate_check.row_plan import RowPlan
from dpgrad.data.collate_check.spot_check import SpotCheck
from dpgrad.data.collate_check.state import Snapshot
from dpgrad.data.collate_check.trials import Trials
from dpgrad.data.collation import PROBE_SIZES, BatchLayout

# How many records are collated again in an ordinary batch, and in a thorough check.
_SPOTS = 2
_THOROUGH_SPOTS = 64
# This many batches at the start get a thorough check. The loader's two probes are among them.
_FIRST_BATCHES = 4


class CheckedCollate:
    """Calls `collate`, and returns its batch with the findings. `name` is what a finding calls the function.

    With `finds_order`, it also returns which of the given records each row is.
    """

    def __init__(self, collate: Callable[[list[Any]], Any], name: str, finds_order: bool = False) -> None:
        self._collate = collate
        self._name = name
        self._finds_order = finds_order
        #: Whether the function has been seen to move records or to leave some out.
        self._moves_records = False
        self._layout: BatchLayout | None = None
        #: The last snapshot of the function's state. It saves searching for that state again in every batch.
        self._state: Snapshot | None = None
        self._calls = 0
        self._has_findings = False
        #: Whether the function has been seen to change the records that it is given.
        self._changes_records = False
        #: Whether it has been seen to write a batch over the previous one.
        self._reuses_memory = False
        #: Whether it has been seen to give a record several rows.
        self._joins_records = False
        self._plan = RowPlan()
        #: The parts that have been seen to depend on random numbers.
        self._random_parts: set[Path] = set()
        #: The parts that have come out differently for the same records and the same random state.
        self._unrepeatable: set[Path] = set()
        #: The large tables that several records refer to, by `id`. They are not copied.
        self._shared: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave what has been learnt out of pickles and copies. It refers to objects of this process."""
        return type(self), (self._collate, self._name, self._finds_order)

    def __call__(self, records: Any) -> Checked:
        if not isinstance(records, list) or len(records) < 2:
            return Checked(self._collate(records), {})
        self._calls += 1
        thorough = self._needs_thorough_check()

        # The function may change the list, or the records in it. The trials need both as they were.
        given = list(records)
        if thorough:
            self._shared = shared_tables(records)
        unchanged = given
        if thorough or self._changes_records:
            unchanged = [copied(record, self._shared) for record in records]

        value, trials = self._collate_real_batch(records, unchanged, thorough)
        # If the function reuses its memory, a trial overwrites `value`.
        kept = copied(value, self._shared) if thorough or self._reuses_memory else value
        places = None
        ownership = None
        try:
            with np.errstate(all="ignore"):
                if thorough:
                    self._note_side_effects(trials, given, value)
                trials.copies_results = self._reuses_memory
                findings, ownership = self._findings(trials, kept, thorough)
                if self._finds_order and ownership is not None:
                    is_in_order = ownership.places == tuple(range(len(trials.records)))
                    places = None if is_in_order else list(ownership.places)
                elif self._finds_order and EVERY_PART not in findings:
                    places = self._places(trials, kept, findings, thorough)
        except Exception:  # A batch may hold anything, and one that cannot be compared must still be trained on.
            findings = {EVERY_PART: Finding(f"{self._name} returns values that cannot be compared between batches")}
        finally:
            trials.finish()
        if findings:
            self._has_findings = True
        return Checked(kept if self._reuses_memory else value, findings, places, ownership)

    def _needs_thorough_check(self) -> bool:
        """Return whether this batch gets the costly check: early on, at ever longer intervals, and after a finding."""
        is_power_of_two = self._calls.bit_count() == 1
        return self._has_findings or self._calls <= _FIRST_BATCHES or is_power_of_two

    def _collate_real_batch(self, records: list[Any], unchanged: list[Any], thorough: bool) -> tuple[Any, Trials]:
        """Collate `records`. Return the batch, and the `Trials` that collate the `unchanged` ones in the same state."""
        known_state = None if thorough else self._state
        before = Snapshot.of(self._collate) if known_state is None else known_state.again()
        value = self._collate(records)
        after = before.again()
        trials = Trials(self._collate, unchanged, before, after, unrepeatable=self._unrepeatable, shared=self._shared)

        # The call may have stored new objects, such as a generator that it makes when it first needs one.
        self._state = Snapshot.of(self._collate) if trials.keeps_state else before
        if self._state.generator_count > before.generator_count:
            trials.draws_randomly = True
        return value, trials

    def _note_side_effects(self, trials: Trials, given: list[Any], value: Any) -> None:
        """Note whether the real call changed the records `given` to it, and whether a later call overwrites `value`."""
        if not all(map(same, given, trials.records)):
            self._changes_records = True
        if trials.writes_over(value):
            self._reuses_memory = True

    def _findings(self, trials: Trials, value: Any, thorough: bool) -> tuple[Findings, Ownership | None]:
        """Return what is wrong with the real batch, `value`, and each row's record if a record may have several."""
        if self._layout is None:
            self._layout = _learn_layout(trials)
        if self._layout is None:
            reason = f"{self._name} fails on a batch of two or three records, so it cannot be checked"
            return {EVERY_PART: Finding(reason)}, None
        trials.layout = self._layout
        real = Columns(self._layout, value, trials.records)

        self._joins_records |= bool(real.joined)
        if not self._joins_records:
            findings = self._spot_check(trials, real, thorough)
            # Records without rows can make up for those with several, so that the shapes give nothing away.
            if not findings or not any(0 in sizes for sizes in trials.extents):
                return findings, None
        elif not thorough:
            predicted = self._plan.predict(trials, real, self._choose_spots(trials.records, _SPOTS))
            if predicted is not None:
                return {}, predicted

        joined = JoinedCheck(trials, value)
        self._joins_records |= joined.has_several_rows
        explained = joined.explained() if self._joins_records else None
        if explained is None:
            return self._spot_check(trials, real, thorough), None
        self._plan.learn(trials, explained)
        return self._findings_on_others(trials, real, explained), explained.ownership

    def _spot_check(self, trials: Trials, real: Columns, thorough: bool) -> Findings:
        """Return what is wrong with the `real` batch, judging by some of its records."""
        left_some_out = real.size != len(trials.records)
        spots = self._choose_spots(trials.records, _THOROUGH_SPOTS if thorough or left_some_out else _SPOTS)
        return SpotCheck(trials, real, self._name, self._random_parts).findings(spots)

    def _places(self, trials: Trials, value: Any, findings: Findings, thorough: bool) -> list[int] | None:
        """Return the places of the records in the real batch, `value`. Add to `findings` if nothing shows them."""
        assert self._layout is not None
        order = RowOrder(trials, Columns(self._layout, value, trials.records), findings, self._random_parts)
        if not order.paths:
            findings[EVERY_PART] = Finding(f"{self._name} returns nothing that shows the order of its records")
            return None
        places = order.places(thorough, self._moves_records)
        self._moves_records |= places is not None
        return places

    def _findings_on_others(self, trials: Trials, real: Columns, explained: Explained) -> Findings:
        """Return what is wrong with the parts of a joined batch that do not hold just what the records have alone."""
        if not explained.others:
            return {}
        found = self._spot_check(trials, real, thorough=True)
        # The spot check can clear a part with one row for each record, as one that is padded in an unusual way.
        is_in_order = explained.ownership.places == tuple(range(len(trials.records)))
        unsure = Finding(f"{self._name} gives a record other values in its batch than alone")
        findings = {EVERY_PART: found[EVERY_PART]} if EVERY_PART in found else {}
        for path in explained.others:
            if path in found:
                findings[path] = found[path]
            elif path not in real.joined and (not is_in_order or path in explained.ownership.parts):
                findings[path] = unsure
        return findings

    def _choose_spots(self, records: list[Any], count: int) -> list[int]:
        """Return the places of the records to collate alone: `count` at random, and every record that is None."""
        # A generator of its own leaves the program's random streams as they are.
        generator = random.Random(self._calls)
        spots = generator.sample(range(len(records)), min(count, len(records)))
        # None stands for a record that failed to load, which the function may have replaced with another.
        for place, record in enumerate(records):
            if record is None and place not in spots:
                spots.append(place)
        return spots


def _learn_layout(trials: Trials) -> BatchLayout | None:
    """Return the layout of the batches, from the first record that the function does not fail on or leave out.

    It is None if the function fails on all the records that are tried.
    """
    layout = None
    for record in trials.records[:_THOROUGH_SPOTS]:
        try:
            probes = [trials.call([record] * size) for size in PROBE_SIZES]
        except Exception:
            continue
        layout = BatchLayout.between(*probes)
        # If nothing grew, the function has left this record out.
        if not layout.is_fixed():
            break
    return layout
