"""The private loader as a trainer needs to see it: one batch for each logical step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.data.loader import DPDataLoader, stream_of
from dpgrad.data.records import records_of
from dpgrad.errors import DpgradError
from dpgrad.tracing.tags import Batch


class PhysicalBatch(NamedTuple):
    """One piece of a draw."""

    value: Any
    size: int
    last: bool


def untraced_copy(value: Tensor) -> Tensor:
    """Return a loss or a metric as an ordinary tensor, which can be added to those of other batches."""
    with disable_torch_function():
        return value.detach().clone()


class Draws:
    """Yields the first piece of each draw. The step fetches the others, so no trainer ever counts them.

    All epochs read from one endless stream. A trainer that cuts an epoch short, or resumes within one, therefore
    neither repeats a draw nor runs out.
    """

    def __init__(self, plain: DataLoader[Any]) -> None:
        _, self.batch_size = records_of(plain)
        self.plain, self.dataset = plain, plain.dataset
        self._stream: Iterator[tuple[Any, Batch]] | None = None
        self._batch: Batch | None = None

    def __len__(self) -> int:
        return len(self.plain)

    def __iter__(self) -> Iterator[Any]:
        for _ in range(len(self)):
            self.check_stepped()
            yield self._fetch()

    def open(self, loader: DPDataLoader) -> None:
        """Read from `loader`, beginning when the first batch is asked for."""

        progress = stream_of(loader).progress

        def stream() -> Iterator[tuple[Any, Batch]]:
            while True:
                for value in loader:
                    assert progress.latest is not None
                    yield value, progress.latest

        self._stream, self._batch = stream(), None

    def close(self) -> None:
        """Let go of the loader and its workers."""
        self._stream = self._batch = None

    def pieces(self, first: Any, prepare: Callable[[Any], Any] = lambda value: value) -> Iterator[PhysicalBatch]:
        """Yield `first`, which is the trainer's batch, and then the rest of its draw, each through `prepare`."""
        if self._batch is None or self._batch.piece.number or self._batch.piece.draw.spent:
            raise DpgradError(
                "A training step was given a batch that dpgrad did not just draw. Let the trainer's own loop fetch "
                "the batches, and take one step on each."
            )
        yield PhysicalBatch(first, self._batch.size, self._batch.piece.last)
        while not self._batch.piece.last:
            value = prepare(self._fetch())
            yield PhysicalBatch(value, self._batch.size, self._batch.piece.last)

    def check_stepped(self) -> None:
        """Raise unless the ledger has credited the latest draw."""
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
