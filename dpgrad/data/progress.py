"""How far training has come through a private loader: its passes, and the batches that steps were credited to."""

import math
import warnings
from collections import deque
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch

from dpgrad.data import matching
from dpgrad.data.collation import BatchLayout
from dpgrad.data.draws import Draw
from dpgrad.data.loader_pass import SKIPPED, LoaderPass, tick
from dpgrad.distributed.ranks import ALONE, Ranks
from dpgrad.errors import DpgradError, PrivacyWarning
from dpgrad.mechanisms.account import Account
from dpgrad.tracing.tags import Batch

# A finished pass is forgotten after about this many more batches, so that evaluations do not pile up.
_REMEMBERED = 100_000
# Sizes must fall on two sides of a line with a chance below one in this many, to show that a loop goes by them.
_ODDS = 2000


@dataclass
class _Sizes:
    """The number and the range of some draws' sizes."""

    count: int = 0
    least: float = math.inf
    most: float = -math.inf

    def add(self, size: int) -> None:
        self.count, self.least, self.most = self.count + 1, min(self.least, size), max(self.most, size)

    def is_apart_from(self, other: "_Sizes") -> bool:
        """Return whether all of these are larger than all of the others, or all smaller, and hardly by chance."""
        apart = self.most < other.least or other.most < self.least
        return apart and math.comb(self.count + other.count, self.count) > _ODDS


class Progress:
    """What a loader shares with its copies that split batches."""

    def __init__(self) -> None:
        self.layout: BatchLayout | None = None
        #: Where its steps are charged, if an engine made the loader. The engine sets the next two with it.
        self.account: Account | None = None
        #: The processes that share out its records.
        self.ranks: Ranks = ALONE
        #: Whether the dataset holds a row more than once.
        self.has_repeats = False
        #: How often a checkpoint has moved the position.
        self.seeks = 0
        #: Where the next epoch starts, after a checkpoint.
        self.resume: dict[str, Any] | None = None
        #: Whether code outside dpgrad has called `len(loader)`.
        self.length_was_asked = False
        #: The batch that was yielded last.
        self.latest: Batch | None = None
        #: The most batches that one pass has yielded.
        self.epoch_pieces = 0
        #: The spent draw that was drawn last.
        self.furthest: Draw | None = None
        self._passes: deque[LoaderPass] = deque()
        #: The batch that the last step was credited to, and when.
        self._last: Batch | None = None
        self._last_time = -1
        #: Other batches that would have fitted that step as well.
        self._rivals: list[Batch] = []
        self._reuses_batches = False
        #: The pass that the last step had used when a report was last asked for.
        self._reported_in: LoaderPass | None = None
        self._reports_within_epochs = False
        self._training_thread = get_ident()
        #: The draws that were each taken from a pass of their own, as by `next(iter(loader))`.
        self._lone_stepped, self._lone_skipped = _Sizes(), _Sizes()
        #: The draws that were stepped on, and those at which a loop was left without a step.
        self._stepped, self._left_at = _Sizes(), _Sizes()
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy of a loader may repeat its draws, so it belongs to no engine.
        return Progress, ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only a pickle of dpgrad 0.1 has a state. It is a copy like any other, so it starts afresh too.
        Progress.__init__(self)

    def note_broken(self, text: str) -> None:
        """Warn once of a broken assumption, and record it in the ledger if there is one."""
        if text in (self._warned if self.account is None else self.account.ledger.broken):
            return
        if self.account is None:
            self._warned.add(text)
        else:
            self.account.ledger.note_broken(text)
        warnings.warn(text, PrivacyWarning, stacklevel=6)

    def begin_pass(self, length: int) -> LoaderPass:
        """Return a new pass over an epoch of `length` draws."""
        new = LoaderPass(self, length)
        self._passes.append(new)
        oldest = self._passes[0]
        if not oldest.running and new.began - oldest.last_active > _REMEMBERED:
            self._forget(oldest)
        return new

    def note_yield(self, batch: Batch) -> None:
        """Note that the loop is about to get `batch`."""
        draw = batch.piece.draw
        draw.fetched_without_grad = not torch.is_grad_enabled()
        if self._last is None and not draw.source.yielded:
            draw.may_be_peek = True
        draw.source.note_yield(batch)
        self.latest, self.epoch_pieces = batch, max(self.epoch_pieces, draw.source.yielded)
        # This count tells one step's forward passes from the next one's, and another thread may yield between them.
        if get_ident() == self._training_thread:
            Batch.yielded += 1

    def restart(self, position: dict[str, Any] | None) -> None:
        """Forget every pass, and start the next one at `position`."""
        for each in list(self._passes):
            each.give_up()
        self._passes.clear()
        self.seeks += 1
        self.resume, self.furthest, self._last, self._rivals = position, None, None, []

    def claim(self, size: int) -> Batch | None:
        """Return the unused batch that an untagged input of `size` rows came from, if it can be one."""
        passes = list(self._passes)
        expected = matching.expected(passes, self._last, self._rivals, any_batch=False)
        fitting = [batch for batch in expected if batch.size == size]
        return self._choose(fitting) if fitting else matching.out_of_turn(passes, self._last, size)

    def claim_without_gradients(self) -> Batch | None:
        """Return the batch that a step with no backward pass is for. Usually the loop left out an empty one's loss."""
        expected = matching.expected(list(self._passes), self._last, self._rivals, any_batch=True)
        if empty := [batch for batch in expected if not batch.size]:
            return self._choose(empty)
        if not expected or self.latest is None:
            return None
        newest = self.latest.piece.draw.source
        takes_the_latest = newest.left_early or (newest.stepped_pieces and newest.in_lockstep)
        return self.latest if takes_the_latest and self.latest in newest.waiting else expected[0]

    def recognise(self, size: int | None, since: int) -> Batch | None:
        """As `claim`, for an optimizer that was created at the time `since`, and may train on other data altogether.

        It may also return a batch that has been used. A `size` of None stands for no backward pass.
        """

        def is_plausible(batch: Batch) -> bool:
            source = batch.piece.draw.source
            unused_list = not source.running and not source.left_early and not source.stepped_pieces
            # A list that training has gone past was an evaluation.
            fresh = source.last_active > since or (unused_list and source.last_active > self._last_time)
            return fresh and batch.size == (size or 0) and (not size or matching.has_left_torch(batch))

        expected = matching.expected(list(self._passes), self._last, self._rivals, any_batch=True)
        if fitting := list(filter(is_plausible, expected)):
            return self._choose(fitting)
        return next((batch for batch in (self.latest, self._last) if size and batch and is_plausible(batch)), None)

    def refuse_other_size(self, size: int) -> None:
        """Raise if an untagged input of `size` rows, which fits no batch, must have been made from one all the same."""
        # A loop that uses batches again has sizes that fit no unused one.
        self._reuses_batches |= self._last is not None and self._last.size == size
        newest = self._passes[-1] if self._passes else None
        if newest is None or not newest.running or self._reuses_batches:
            return
        read = list(filter(matching.may_have_left_torch, list(newest.waiting)))
        if read:
            newest.waiting.remove(read[0])
            raise DpgradError(
                f"The private loader drew {read[0].size} records, but the model was given {size} rows on "
                "its batch axis, so rows cannot be taken for records. Pass one row per record, on the axis that "
                "batch_first declares, and fold tokens or views into that axis inside the model."
            )

    def _choose(self, fitting: list[Batch]) -> Batch:
        """Return the first of the batches that fit a step, and keep the others in case the next step shows it wrong."""
        chosen, *others = fitting
        source = chosen.piece.draw.source
        passed_over = source.waiting_before(chosen)
        if passed_over and passed_over[-1] in self._rivals and self._last is not None:
            # The last steps were on these batches, and not on the ones that were credited.
            for batch in passed_over:
                source.waiting.remove(batch)
                if batch.piece.draw is not chosen.piece.draw:
                    batch.piece.draw.spent = True
            if chosen.piece.number:
                chosen.piece.draw.mistaken_for = self._last.piece.draw
                self._last.piece.draw.given_up = True
        for batch in others:
            batch.piece.draw.excused = True
        self._rivals = others
        return chosen

    def note_step(self, batch: Batch, matched: bool) -> None:
        """Note that a step is using `batch`, and report any that were left out. `matched` means that no tag said so."""
        source: LoaderPass = batch.piece.draw.source
        before: LoaderPass | None = None if self._last is None else self._last.piece.draw.source
        moved_on = before is not None and before is not source and source.began > self._last_time
        if not matched:
            self._rivals = []
        self._last, self._last_time, self._training_thread = batch, tick(), get_ident()
        batch.piece.draw.begun = True
        self._reports_within_epochs |= source is self._reported_in
        if before is not None and before is not source:
            source.follow(before)
        if before is not None and moved_on:
            before.note_moved_on()
        source.note_step(batch)
        if not self._rivals:
            self._forget_passes_before(source)

    def note_left_at(self, draw: Draw) -> None:
        """Note that a loop has fetched `draw`, and then left its pass instead of taking a step."""
        self._left_at.add(draw.size)
        # A limit on the steps does the same. Only the sizes can show `if len(x) < batch_size: break`.
        if draw.sample_rate is not None and self._left_at.is_apart_from(self._stepped):
            self.note_broken(SKIPPED)

    @property
    def is_within_draw(self) -> bool:
        """Whether a partial sum is waiting for more pieces."""
        return self._last is not None and not self._last.piece.last and not self._last.piece.draw.given_up

    def note_report(self) -> None:
        """Report what a loop that seems to have ended has left out, because the user is about to read the report."""
        if self._last is None:
            return
        self._reported_in = self._last.piece.draw.source
        # A loop that logs reports as it goes would be caught at every place where another might stop.
        if not self._reports_within_epochs:
            self._reported_in.note_pause()

    def note_spent(self, draw: Draw) -> None:
        """Note that a step has released `draw`."""
        draw.spent = True
        self._stepped.add(draw.size)
        known = self.furthest
        if known is None or (known.source.began, known.number) < (draw.source.began, draw.number):
            self.furthest = draw

    def _forget_passes_before(self, source: LoaderPass) -> None:
        """Forget the finished passes that training has gone past. Report if it has left out draws for their size."""
        if self._passes and self._passes[0] is not source:
            for each in list(self._passes):
                if each.began < source.began and not each.running:
                    self._forget(each)
                    if each.yielded == 1 and not each.stepped_pieces and each.latest is not None:
                        self._lone_skipped.add(each.latest.piece.draw.size)
        if source.left_early and source.yielded == 1 and source.latest is not None:
            draw = source.latest.piece.draw
            self._lone_stepped.add(draw.size)
            # One such draw without a step is a peek. Only the sizes can show a loop that picks among them.
            if draw.sample_rate is not None and self._lone_stepped.is_apart_from(self._lone_skipped):
                self.note_broken(SKIPPED)

    def _forget(self, finished: LoaderPass) -> None:
        try:
            self._passes.remove(finished)
        except ValueError:  # A prefetching thread was first.
            return
