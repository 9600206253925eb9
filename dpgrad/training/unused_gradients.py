"""Warning of a loop that runs backward again and again on a private model, and never takes the private step."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from dpgrad.capture.parameters import Conventions, find_tracked
from dpgrad.capture.pending import PendingGrad
from dpgrad.data.progress import Progress
from dpgrad.tracing.tags import Batch

# A GAN's generator step drops one batch's gradients between two steps, and may log them.
_ALLOWED = 2

_NEVER_STEPPED = (
    "Gradients were dropped without a private step, so they trained nothing. Until that step, p.grad holds only a "
    "placeholder of zeros. After each backward(), call the step() of the optimizer that make_private returned."
)


class _Watch:
    """Counts the batches whose gradients one model has got since its last step."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._has_stepped = False
        self.batch: Batch | None = None
        #: How many of them seem to be drawn ones.
        self._drawn = 0
        #: How many of them had their placeholders read, as an update by hand does.
        self._read = 0
        self._was_read = False

    def note_step(self) -> None:
        self._has_stepped, self.batch, self._drawn, self._read = True, None, 0, 0

    def note_read(self) -> None:
        if not self._was_read:
            self._was_read = True
            self._read += 1

    def note_report(self) -> None:
        # After a step, one read is more likely to be for a log.
        if self._read and not self._has_stepped:
            self.progress.note_broken(_NEVER_STEPPED)

    def note_gradients(self, batch: Batch) -> None:
        earlier = self.batch
        if batch is earlier:
            return
        self.batch, self._was_read = batch, False
        # Several passes over made-up inputs, as for a generator, may follow one draw. They are all of one size.
        is_like_earlier = earlier is not None and (batch.moment, batch.size) == (earlier.moment, earlier.size)
        self._drawn += batch.piece is not None or not is_like_earlier
        # A trained model may go over the loader for its inputs' gradients, as an adversarial evaluation does.
        allowed = _ALLOWED + (self.progress.epoch_pieces if self._has_stepped else 0)
        if self._read >= _ALLOWED or self._drawn > allowed:
            self.progress.note_broken(_NEVER_STEPPED)


_watches: WeakKeyDictionary[Conventions, _Watch] = WeakKeyDictionary()


def _observe(grad: PendingGrad) -> None:
    parameter = grad.parameter()
    tracked = None if parameter is None else find_tracked(parameter)
    watch = None if tracked is None else _watches.get(tracked.conventions)
    if watch is not None and grad.batch is not None:
        grad.on_read = watch.note_read
        watch.note_gradients(grad.batch)


def watch_for_steps(model: Conventions, progress: Progress) -> None:
    """Report to `progress` from now on if the model's gradients keep going unused."""
    _watches[model] = _Watch(progress)
    PendingGrad.observer = _observe


def report_unused(progress: Progress) -> None:
    """Report to `progress` if its model's placeholders have been read, and it has never had a private step."""
    for watch in list(_watches.values()):
        if watch.progress is progress:
            watch.note_report()


def got_gradients(models: Iterable[Conventions]) -> list[Batch]:
    """Return the batch whose gradients each of `models` has got last, if that was since its last step."""
    return [batch for model in models if model in _watches and (batch := _watches[model].batch)]


def note_step(models: Iterable[Conventions]) -> None:
    """Note that a private optimizer has been stepped on each of `models`."""
    for model in models:
        if model in _watches:
            _watches[model].note_step()
