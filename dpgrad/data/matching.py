"""Finding the drawn batch behind a step that no tag leads back from, by its size and the order of the batches.

Tokenising strings, or a trip through NumPy, loses the tags, and a step without a backward pass has none. The loop may
have fetched any number of batches ahead, but it uses them in order. So each pass has a batch that is next in line.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from dpgrad.data.loader_pass import LoaderPass
from dpgrad.tracing.tags import Batch

# Of a finished pass that no step has used, only so many batches can be credited out of turn. It may have been an
# evaluation, and a long one has a batch of every size.
_OUT_OF_TURN = 4


def has_left_torch(drawn: Batch) -> bool:
    """Return whether values of the batch are known to be where no tag can follow them."""
    return bool(drawn.piece.opaque or drawn.has_text or drawn.left)


def may_have_left_torch(drawn: Batch) -> bool:
    """Return whether an untagged input can have come from the batch."""
    # A batch that was only peeked at must not lend its sampling to another loader's.
    draw = drawn.piece.draw
    peeked = draw.abandoned and not draw.source.stepped_pieces
    read = drawn.used or drawn.left is not None or not drawn.size
    return drawn.piece.opaque or drawn.has_text or (read and not peeked)


def _by_likelihood(passes: Sequence[LoaderPass], last: Batch | None) -> list[LoaderPass]:
    """Return the passes that have batches waiting, first the one that the next step is most likely to use."""
    current = None if last is None else last.piece.draw.source
    trains_without_grad = last is not None and last.piece.draw.fetched_without_grad
    # A prefetcher starts a pass from the loop that ended the one before, and uses the older batches first. If another
    # loop starts it, the one before was more likely an evaluation.
    queued, left_behind = set(), set()
    for earlier, later in pairwise(passes):
        if earlier.waiting and not earlier.running and not earlier.left_early:
            if later.first_site == earlier.site:
                queued.add(later)
            else:
                left_behind.add(earlier)

    def unlikelihood(each: LoaderPass) -> tuple[bool, ...]:
        assert each.latest is not None
        evaluates = each.latest.piece.draw.fetched_without_grad and not trains_without_grad
        at_first_batch = each.paused_here and each.yielded == 1 and each not in queued
        just_began = at_first_batch and (current is None or current.in_lockstep)
        return evaluates, each.left_early, each is not current, each in left_behind, not just_began

    return sorted((each for each in passes if each.waiting and each.latest is not None), key=unlikelihood)


def _next_in_line(source: LoaderPass, any_batch: bool) -> Iterator[Batch]:
    """Yield the pass's first waiting batch, and the one after each that the loop may rightly have left out."""
    for batch in list(source.waiting):
        if any_batch or may_have_left_torch(batch):
            yield batch
            draw = batch.piece.draw
            evaluated = draw.fetched_without_grad and source.stepped_pieces
            if not (draw.may_be_peek or draw.given_up or evaluated):
                return


def _successor(batch: Batch) -> Batch | None:
    waiting = list(batch.piece.draw.source.waiting)
    return waiting[waiting.index(batch) + 1] if batch in waiting[:-1] else None


def expected(passes: Sequence[LoaderPass], last: Batch | None, rivals: Sequence[Batch], any_batch: bool) -> list[Batch]:
    """Return the batches that the next step can use without skipping one, the likeliest first.

    The last step was credited to `last`, but may have used one of `rivals`. With `any_batch`, the batch need not
    have been read.
    """
    continuing, starting = [], []
    for source in _by_likelihood(passes, last):
        for batch in _next_in_line(source, any_batch):
            if last is not None and source is last.piece.draw.source and not source.left_early:
                continuing.append(batch)
            elif not batch.piece.number or (last is not None and batch.piece.draw is last.piece.draw):
                starting.append(batch)
    successors = [batch for batch in map(_successor, rivals) if batch and (any_batch or may_have_left_torch(batch))]
    return list(dict.fromkeys([*continuing, *starting, *successors]))


def out_of_turn(passes: Sequence[LoaderPass], last: Batch | None, size: int) -> Batch | None:
    """Return a batch of `size` for a loop that has skipped or reordered some, if there is one."""
    takes_the_latest = last is None or last.piece.draw.source.in_lockstep
    for source in _by_likelihood(passes, last):
        fitting = [batch for batch in list(source.waiting) if batch.size == size and may_have_left_torch(batch)]
        if source.latest in fitting and source.paused_here and takes_the_latest:
            return source.latest
        if last is not None and last.size == size:
            continue  # The loop may be using its last batch again, which earns no amplification.
        if not source.running and not source.stepped_pieces:
            recent = list(source.waiting)[-_OUT_OF_TURN:] if source is passes[-1] else []
            fitting = [batch for batch in fitting if batch in recent]
        if fitting:
            return fitting[0]
    return None
