"""The private loader as a trainer needs to see it: one batch for each draw, however many pieces that has."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.data.loader import DPDataLoader, stream_of
from dpgrad.data.privacy_unit import PrivacyUnit, loader_over_units, units_of
from dpgrad.data.records import records_of
from dpgrad.errors import DpgradError
from dpgrad.tracing.tags import Batch


class PhysicalBatch(NamedTuple):
    """One piece of a draw, as a training step gets it."""

    #: The collated records.
    value: Any
    #: How many records there are, without the padding.
    size: int
    #: How many rows of padding follow them.
    padding: int
    #: Whether it is the draw's last piece.
    last: bool

    @classmethod
    def of(cls, value: Any, batch: Batch) -> "PhysicalBatch":
        """Return the piece that the loader has yielded as `value`, with tags that refer to `batch`."""
        return cls(value, batch.records, batch.padding, batch.piece.last)

    def without_padding(self, total: Tensor) -> Tensor:
        """Return the records' share of a `total` over all rows. It is exact for a count, and else an estimate."""
        if not self.padding:
            return total
        return total * self.size / (self.size + self.padding)


def untraced_copy(value: Tensor) -> Tensor:
    """Return a loss or a metric as an ordinary tensor, which can be added to those of other batches."""
    with disable_torch_function():
        return value.detach().clone()


def _endless_batches(loader: DPDataLoader) -> Iterator[tuple[Any, Batch]]:
    """Yield the pieces of one epoch after another, each with the `Batch` that says which draw it belongs to."""
    progress = stream_of(loader).progress
    while True:
        for value in loader:
            assert progress.latest is not None
            yield value, progress.latest


class Draws:
    """Yields the first piece of each draw. The training step fetches the others, so no trainer ever counts them.

    All epochs read from one endless stream. A trainer that cuts an epoch short, or resumes within one, therefore
    neither repeats a draw nor runs out.
    """

    def __init__(self, plain: DataLoader[Any], privacy_unit: PrivacyUnit | None = None) -> None:
        _, self.batch_size = records_of(plain)
        #: The user's own loader, which `make_private` turns into the private one.
        self.plain = plain
        self.dataset = plain.dataset
        self.privacy_unit = privacy_unit
        units = None if privacy_unit is None else units_of(privacy_unit, plain)
        #: The most rows that one privacy unit has in a draw.
        self.rows_per_unit = 1 if units is None else units.most_taken
        self._length = len(plain if units is None else loader_over_units(plain, units))
        #: The private loader's pieces, between `open` and `close`.
        self._stream: Iterator[tuple[Any, Batch]] | None = None
        #: The piece that was fetched last.
        self._batch: Batch | None = None

    def __len__(self) -> int:
        """Return the number of draws in an epoch."""
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for _ in range(len(self)):
            self.check_stepped()
            yield self._fetch()

    def open(self, loader: DPDataLoader) -> None:
        """Read from `loader`, beginning when the first batch is asked for."""
        self._stream = _endless_batches(loader)
        self._batch = None

    def close(self) -> None:
        """Let go of the loader and its workers."""
        self._stream = None
        self._batch = None

    def pieces(self, first: Any, prepare: Callable[[Any], Any] = lambda value: value) -> Iterator[PhysicalBatch]:
        """Yield the pieces of the current draw.

        Args:
            first: The batch that the trainer has fetched, which is the draw's first piece.
            prepare: Does to each later piece what the trainer has done to the first, such as moving it to the device.
        """
        if self._batch is None or self._batch.piece.number > 0 or self._batch.piece.draw.spent:
            raise DpgradError(
                "A training step was given a batch that dpgrad did not just draw. Let the trainer's own loop fetch "
                "the batches, and take one step on each."
            )
        yield PhysicalBatch.of(first, self._batch)
        while not self._batch.piece.last:
            value = prepare(self._fetch())
            yield PhysicalBatch.of(value, self._batch)

    def check_stepped(self) -> None:
        """Raise unless a step on the latest draw has been charged to the ledger."""
        if self._batch is not None and not self._batch.piece.draw.spent:
            raise DpgradError(
                "A drawn batch was skipped, or the step used other rows than its own, but the accounting needs one "
                "step on each whole draw. Do not skip batches or optimizer steps in a hook or an override, and do "
                "not slice or replace the batch. To leave records out, filter the dataset."
            )

    def _fetch(self) -> Any:
        if self._stream is None:
            raise DpgradError("These batches are drawn only during training. Iterate over your own DataLoader instead.")
        value, self._batch = next(self._stream)
        return value
