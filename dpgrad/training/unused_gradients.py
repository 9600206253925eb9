"""Warning of a loop that runs backward again and again on a private model, and never takes the private step."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from dpgrad.capture.parameters import Conventions, TrackedParameter
from dpgrad.capture.pending import PendingGrad
from dpgrad.data.progress import Progress
from dpgrad.tracing.tags import Batch

# How many batches may give a model gradients between two of its steps. In a GAN, the discriminator gets them from its
# own batch and from the generator's step. The latter are dropped, and may be logged.
_ALLOWED_BATCHES = 2

_NEVER_STEPPED = (
    "Gradients were dropped without a private step, so they trained nothing. Until that step, p.grad holds only a "
    "placeholder of zeros. After each backward(), call the step() of the optimizer that make_private returned."
)


class _Watch:
    """Counts the batches whose gradients one model has got since its last step."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._has_stepped = False
        #: The latest of those batches.
        self.batch: Batch | None = None
        #: How many of them seem to have come from the loader.
        self._drawn_batches = 0
        #: How many of them had their placeholders in `p.grad` read, as an update by hand does.
        self._read_batches = 0
        self._latest_was_read = False

    def note_step(self) -> None:
        """Start counting again."""
        self._has_stepped = True
        self.batch = None
        self._drawn_batches = 0
        self._read_batches = 0

    def note_read(self) -> None:
        """Note that the loop has read a placeholder of the latest batch."""
        if not self._latest_was_read:
            self._latest_was_read = True
            self._read_batches += 1

    def note_report(self) -> None:
        """Report a model whose placeholders were read, and that has never had a step."""
        # After a step, one read is more likely to be for a log.
        if self._read_batches and not self._has_stepped:
            self.progress.note_broken(_NEVER_STEPPED)

    def note_gradients(self, batch: Batch) -> None:
        """Note that a parameter has got gradients from `batch`, and report if too many batches have had no step."""
        earlier = self.batch
        if batch is earlier:
            return
        self.batch = batch
        self._latest_was_read = False
        # One draw may be followed by several passes over made-up inputs of one size, as in a GAN. They count once.
        is_like_earlier = earlier is not None and batch.moment == earlier.moment and batch.size == earlier.size
        if batch.piece is not None or not is_like_earlier:
            self._drawn_batches += 1
        allowed_drawn = _ALLOWED_BATCHES
        if self._has_stepped:
            # A trained model may go over the loader for its inputs' gradients, as an adversarial evaluation does.
            allowed_drawn += self.progress.epoch_pieces
        if self._read_batches >= _ALLOWED_BATCHES or self._drawn_batches > allowed_drawn:
            self.progress.note_broken(_NEVER_STEPPED)


#: The watch on each private model. A model is known by its `Conventions`.
_watches: WeakKeyDictionary[Conventions, _Watch] = WeakKeyDictionary()


def _observe(model: Conventions, grad: PendingGrad) -> None:
    """Tell the watch on a parameter's model of its per-record gradients, and of any later read of their placeholder."""
    watch = _watches.get(model)
    if watch is not None and grad.batch is not None:
        grad.on_read = watch.note_read
        watch.note_gradients(grad.batch.whole)


def watch_for_steps(model: Conventions, progress: Progress) -> None:
    """Report to `progress` from now on if the model's gradients keep going unused."""
    _watches[model] = _Watch(progress)
    TrackedParameter.observer = _observe


def report_unused(progress: Progress) -> None:
    """Report to `progress` if its model's placeholders have been read, and it has never had a private step."""
    for watch in list(_watches.values()):
        if watch.progress is progress:
            watch.note_report()


def got_gradients(models: Iterable[Conventions]) -> list[Batch]:
    """Return the batch whose gradients each of `models` has got last, if that was since its last step."""
    batches = []
    for model in models:
        watch = _watches.get(model)
        if watch is not None and watch.batch is not None:
            batches.append(watch.batch)
    return batches


def note_step(models: Iterable[Conventions]) -> None:
    """Note that a private optimizer has been stepped on each of `models`."""
    for model in models:
        if model in _watches:
            _watches[model].note_step()
