"""One pass over the private loader: which of its batches were stepped on, and which were left out.

The accounting needs one step on each whole draw, whatever its size. A pass cannot see why a batch got no step, so it
goes by the order of events and by the line of code that asked for each batch. It stays quiet about what is as likely
to be a peek, an evaluation or a prefetch.
"""

import sys
from collections import deque
from itertools import count, islice, takewhile
from threading import get_ident
from traceback import walk_stack
from typing import TYPE_CHECKING

from dpgrad.data.draws import Draw
from dpgrad.tracing.tags import Batch

if TYPE_CHECKING:
    from dpgrad.data.progress import Progress

#: Puts in order what happens in all loaders and optimizers.
tick = count().__next__

# A list of batches may be shuffled. Few shuffles start with this many draws in their first order.
_IN_ORDER = 4
# Enough frames to reach the training loop through dpgrad's own, a progress bar's and a few generators'.
_CALLERS = 16

_EMPTY_SKIPPED = (
    "An empty batch got no step, so the number of steps depends on the draws, which ε does not cover. "
    "Call optimizer.step() for every batch, also an empty one."
)
SKIPPED = (
    "A drawn batch was skipped. If that depends on its size or its records, the steps are not on Poisson samples, "
    "which ε does not cover. Call backward() and optimizer.step() for every batch, whatever its size. To leave "
    "records out, filter the dataset."
)
DROPPED = (
    "A draw was left before its last piece, so its partial sum was dropped. Large draws are lost more often than "
    "small ones, which ε does not cover. Step on every piece from one pass over the loader, and leave the loop only "
    "`if optimizer.released`."
)
STOPPED_AT_LENGTH = (
    "A loop stopped after len(loader) batches, but len(loader) counts draws, and the loader yields each in pieces. "
    "The rest of the epoch was lost, and the number of steps depends on the draws, which ε does not cover. Let the "
    "loop run to its end, or count a step only `if optimizer.released`."
)


def _call_site() -> int:
    """Return a number that is the same each time that one loop asks for a batch, and differs between loops."""
    callers = islice(walk_stack(sys._getframe(1)), _CALLERS)
    return hash(tuple((frame.f_code.co_filename, line) for frame, line in callers))


class LoaderPass:
    """The batches that one iterator over the loader has yielded. It may run in another thread than the steps."""

    def __init__(self, progress: "Progress", length: int) -> None:
        self.progress = progress
        #: The number of draws in an epoch.
        self._length = length
        self.began = self.last_active = tick()
        #: The batches that no step has used, oldest first. To loop over them, take a copy: another thread may add one.
        self.waiting: deque[Batch] = deque()
        self.latest: Batch | None = None
        self.yielded = 0
        #: Which loop was the first to ask for a batch, and which was the last.
        self.first_site: int | None = None
        self.site: int | None = None
        #: What `site` was at the last step.
        self._stepped_site: int | None = None
        self.running = True
        #: Whether the iterator was dropped before its end.
        self.left_early = False
        #: Whether every step so far came before the next batch was asked for.
        self.in_lockstep = True
        self.stepped_pieces = 0
        #: The pieces of the whole epochs that were trained on just before this pass.
        self._earlier_pieces = 0
        self._paused_in: int | None = None
        self._finished_draws = 0
        self._within_draw = False
        self._last_stepped: Draw | None = None
        #: Whether all batches were fetched before the first step, as by `list(loader)`.
        self._fetched_whole = False
        self._in_order = True

    @property
    def paused_here(self) -> bool:
        """Whether this thread was given the latest batch, and has not asked for another."""
        return self._paused_in == get_ident()

    def note_yield(self, batch: Batch) -> None:
        self.waiting.append(batch)
        self.latest, self.last_active = batch, tick()
        self.yielded += 1
        self._paused_in = get_ident()

    def note_request(self) -> None:
        """Note that a batch has been asked for."""
        site = _call_site()
        if self.latest is None:
            self.first_site = site
        elif site == self.site:
            self.latest.piece.draw.may_be_peek = False  # A peek has a line of its own, outside the loop.
        self.site, self._paused_in = site, None

    def end(self, early: bool) -> None:
        """Note that no more batches will come, and report what has been left out for good."""
        self.running, self.left_early, self._paused_in = False, early, None
        if early and self.latest is not None:
            piece = self.latest.piece
            piece.draw.abandoned, piece.draw.cut_short = True, not piece.last
        draw = self._last_stepped
        if draw is None or draw.given_up:
            return
        if early and self._stopped_at_length():
            self.progress.note_broken(STOPPED_AT_LENGTH)
        elif draw.pieces > 1 and not draw.spent and (draw.cut_short or self._left_nothing_for_later):
            self.progress.note_broken(DROPPED)
        elif self._left_nothing_for_later and not early:
            self._report_unfinished(draw)
            self._report_skipped(list(self.waiting), draw)
        elif self._left_nothing_for_later and self.waiting:
            self._report_last_skips(draw)
            self.progress.note_left_at(self.waiting[-1].piece.draw)

    def note_pause(self) -> None:
        """Report what the loop has left out if it has ended, although its iterator may still be alive."""
        draw = self._last_stepped
        if draw is None or draw.given_up:
            return
        if self._stopped_at_length():
            self.progress.note_broken(STOPPED_AT_LENGTH)
        elif self._left_nothing_for_later and self.waiting:
            self._report_last_skips(draw)
        elif self._finished_draws > 1:  # One step shows no order.
            self._report_gaps(draw)

    def follow(self, before: "LoaderPass") -> None:
        """Note that training has come here from `before`."""
        if not self.stepped_pieces and before._is_complete:
            self._earlier_pieces = before._earlier_pieces + before.stepped_pieces

    def give_up(self) -> None:
        """End the pass without a remark, because an interrupt or a checkpoint has ended it, and not the loop."""
        self.running, self.left_early, self._paused_in = False, True, None
        if self._last_stepped is not None and not self._last_stepped.spent:
            self._last_stepped.given_up = True
        self._last_stepped = None

    def note_step(self, batch: Batch) -> None:
        """Note that a step is using `batch`, and report the earlier ones that it passes over."""
        if batch not in self.waiting:
            return
        draw, before = batch.piece.draw, self._last_stepped
        if not self.stepped_pieces:
            self._fetched_whole = not self.running
        self.in_lockstep &= self.latest is batch and self.paused_here
        self._in_order &= before is None or before.number <= draw.number
        self.stepped_pieces += 1
        self._finished_draws += batch.piece.last
        self._within_draw = not batch.piece.last
        self._last_stepped, self._stepped_site = draw, self.site
        if before is not None and before is not draw:
            self._report_unfinished(before)
        may_be_shuffled = self._fetched_whole and not (self._in_order and self._finished_draws >= _IN_ORDER)
        passed_over = [] if may_be_shuffled else self.waiting_before(batch)
        for done in (*passed_over, batch):
            self.waiting.remove(done)
        self._report_skipped(passed_over, draw)
        fetched_just_the_length = self.left_early and self.yielded <= self._length + 1
        if fetched_just_the_length and self.stepped_pieces == self._length and self._stopped_at_length():
            self.progress.note_broken(STOPPED_AT_LENGTH)
        elif draw.cut_short:
            self.progress.note_broken(DROPPED)

    def note_moved_on(self) -> None:
        """Report what was left out, now that training has gone on to a pass that began after this one's last step."""
        draw = self._last_stepped
        if draw is None or draw.given_up:
            return
        if self._stopped_at_length():
            self.progress.note_broken(STOPPED_AT_LENGTH)
        else:
            self._report_gaps(draw)

    def waiting_before(self, batch: Batch) -> list[Batch]:
        """Return the waiting batches that are older than `batch`, which is one of them."""
        if self.waiting[0] is batch:
            return []
        return list(takewhile(lambda other: other is not batch, list(self.waiting)))

    @property
    def _is_complete(self) -> bool:
        """Whether the epoch's last draw has been stepped on, with all of its pieces."""
        return self._last_stepped is not None and self._last_stepped.number == self._length and not self._within_draw

    @property
    def _left_nothing_for_later(self) -> bool:
        """Whether the waiting batches went to a loop that steps on each at once, and not into a list or a queue."""
        return self.in_lockstep and self.site == self._stepped_site

    def _stopped_at_length(self) -> bool:
        """Return whether the loop has counted pieces up to `len(loader)`, or to some epochs times that."""
        # A limit on the steps may end a loop there by chance, but it has no need of len(loader).
        if not self.progress.length_was_asked:
            return False
        in_all = self._earlier_pieces + self.stepped_pieces
        is_at_length = self.stepped_pieces == self._length or in_all % self._length == 0
        was_split = self._finished_draws < self.stepped_pieces or self._earlier_pieces % self._length != 0
        return is_at_length and was_split and not self._is_complete

    def _report_unfinished(self, draw: Draw) -> None:
        """Report a draw that the loop has gone past, if its step began and released nothing, as after an error."""
        if not draw.spent and not draw.given_up and draw.sample_rate is not None:
            self.progress.note_broken(DROPPED if draw.pieces > 1 else SKIPPED)

    def _report_gaps(self, stepped: Draw) -> None:
        """Report the draws before `stepped` that are still waiting, unless the loop has shuffled them."""
        if self._in_order:
            earlier = [batch for batch in list(self.waiting) if batch.piece.draw.number < stepped.number]
            self._report_skipped(earlier, stepped)

    def _report_last_skips(self, stepped: Draw) -> None:
        """Report the draws that were passed over since the last step, by a loop that has not run to its end."""
        waiting = list(self.waiting)
        # A limit on the steps may fetch one batch too many. But a limit of len(loader) wants the last one too.
        final = waiting[-1].piece.draw
        is_wanted = final.number == self._length and self.progress.length_was_asked and not waiting[-1].used
        self._report_skipped([batch for batch in waiting if is_wanted or batch.piece.draw is not final], stepped)

    def _report_skipped(self, batches: list[Batch], stepped: Draw) -> None:
        """Report those of `batches` that were meant for training, as `stepped` was."""
        for batch in batches:
            draw = batch.piece.draw
            evaluated = draw.fetched_without_grad and not stepped.fetched_without_grad
            accounted_for = draw is stepped or draw.begun or draw.may_be_peek or draw.excused or draw.given_up
            # Fixed batches claim no amplification, and their sizes are public.
            if draw.sample_rate is not None and not evaluated and not accounted_for:
                self.progress.note_broken(SKIPPED if draw.size else _EMPTY_SKIPPED)
