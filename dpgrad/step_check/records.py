"""The records that `verify_step` tries: a dataset's own, its extremes, and rescaled copies of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, Subset

from dpgrad.capture.repeatable import seed_everything
from dpgrad.data.bulk_fetch import fetch_and_collate, fetches_records
from dpgrad.data.loader import DPDataLoader, stream_of
from dpgrad.data.records import records_of
from dpgrad.errors import InvalidArgumentError
from dpgrad.step_check.fields import Path, are_equal, copy_record, fields_of, scalable_entries, unpadded_size

# The search for extremes ends after this many records, or this many numbers.
_MOST_RECORDS, _MOST_NUMBERS = 512, 1 << 24


@dataclass(frozen=True)
class Pick:
    """A row of the dataset, with its measurements multiplied by `scale`: all of them, or those in `field`."""

    index: int
    scale: float = 1.0
    field: Path | None = None


class Records:
    """A loader's dataset and collate function. Nothing is drawn from the loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        original = stream_of(loader).original if isinstance(loader, DPDataLoader) else loader
        if isinstance(original, DataLoader) and type(original.batch_sampler) is BatchSampler:
            # A few made-up records may be fewer than the batch size, which only training has to refuse.
            original = DataLoader(original.dataset, sampler=original.batch_sampler.sampler)
            if hasattr(original.dataset, "__len__") and (count := len(original)) < 2:
                raise InvalidArgumentError(f"verify_step needs at least 2 records, but the loader has {count}.")
        pool, _ = records_of(original)
        self._dataset: Any = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        if getattr(self._dataset, "__getitems__", None) and not fetches_records(self._dataset, int(pool[0])):
            # The dataset puts the batch together itself, so its indices stand for the records.
            self.collate = partial(fetch_and_collate, self._dataset, self.collate)
            self._dataset = range(len(loader.dataset))  # type: ignore[arg-type]
        self.batch_size: int = loader.batch_size or loader.batch_sampler.batch_size  # type: ignore[union-attr]
        #: The most records that the loader ever yields at once, if it splits its draws.
        self.limit = stream_of(loader).max_piece_size if isinstance(loader, DPDataLoader) else None
        self._kept: dict[int, Any] | None = None
        places = np.random.default_rng(0).choice(len(pool), min(len(pool), _MOST_RECORDS), replace=False)
        surveyed = self._survey([int(pool[place]) for place in places])
        #: The rows that stand out, each with what for.
        self.extremes = _extremes(surveyed)
        #: The rows that were looked at, with the extremes last.
        self.indices = sorted(surveyed, key=lambda index: index in self.extremes)
        self._shapes = {index: [array.shape for array in fields.values()] for index, fields in surveyed.items()}
        columns = defaultdict(list)
        for fields in surveyed.values():
            for path, array in fields.items():
                columns[path].append(array)
        found = {path: scalable_entries(arrays) for path, arrays in columns.items()}
        #: The fields that can be rescaled, each with which of its numbers.
        self.measurements = {path: places for path, places in found.items() if np.any(places)}
        # A dataset with a generator of its own cannot be seeded, so each of its rows is read only once.
        reads = [self._read(self.indices[:8]) for _ in range(3)]
        if not are_equal(reads[1], reads[2]):
            self._kept = {}

    def _survey(self, indices: list[int]) -> dict[int, dict[Path, NDArray[Any]]]:
        surveyed, numbers = {}, 0
        for index in indices:
            surveyed[index] = fields_of(self._read([index, index])[0])  # A dataset that reads batches may need two.
            numbers += sum(array.size for array in surveyed[index].values())
            if numbers > _MOST_NUMBERS and len(surveyed) > 8:
                break
        return surveyed

    def _read(self, indices: list[int]) -> list[Any]:
        """Return copies of rows, read as a DataLoader does. A row gets the same augmentation in every batch."""
        dataset: Any = self._dataset
        while type(dataset) is Subset:
            indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
        if getattr(dataset, "__getitems__", None):
            seed_everything(0)
            return [copy_record(row, {}) for row in dataset.__getitems__(indices)]
        rows = []
        for index in indices:
            seed_everything(index % len(dataset))
            rows.append(copy_record(dataset[index], {}))
        return rows

    def fetch(self, picks: Sequence[Pick]) -> list[Any]:
        """Return the records of one batch, ready to be collated."""
        indices = [pick.index for pick in picks]
        rows = self._read(indices)
        if self._kept is not None:
            rows = [self._kept.setdefault(index, row) for index, row in zip(indices, rows, strict=True)]
        return [copy_record(row, self._factors(pick)) for row, pick in zip(rows, picks, strict=True)]

    def _factors(self, pick: Pick) -> dict[Path, Any]:
        chosen = [path for path in self.measurements if pick.scale != 1 and pick.field in (None, path)]
        return {path: np.where(self.measurements[path], pick.scale, 1.0) for path in chosen}

    def axis_sizes(self) -> list[int]:
        """Return the lengths of a typical record's axes."""
        return sorted({size for shape in self._shapes[self.indices[0]] for size in shape})

    def twin(self, index: int) -> int:
        """Return another row with the same shapes, if there is one."""
        alike = (other for other in reversed(self.indices) if self._shapes[other] == self._shapes[index])
        return next((other for other in alike if other != index), index)


def _extremes(surveyed: dict[int, dict[Path, NDArray[Any]]]) -> dict[int, str]:
    """Return the rows that are most likely to change a statistic of their batch."""
    labels = {
        index: [(path, array.item()) for path, array in fields.items() if array.size == 1 and array == np.round(array)]
        for index, fields in surveyed.items()
    }
    counts = Counter(label for own in labels.values() for label in own)

    def length(index: int) -> tuple[int, int]:
        arrays = surveyed[index].values()
        return sum(array.size for array in arrays), sum(map(unpadded_size, arrays))

    def magnitude(index: int) -> float:
        return sum(float(np.abs(array.astype(float)).max(initial=0)) for array in surveyed[index].values())

    def rarity(index: int) -> float:
        return sum(1 / counts[label] for label in labels[index])

    found = {}
    for name, score, best in (
        ("the shortest record", length, min),
        ("the longest record", length, max),
        ("the record with the rarest label", rarity, max),
        ("the record with the largest values", magnitude, max),
    ):
        scores: dict[int, Any] = {index: score(index) for index in surveyed}
        if len(set(scores.values())) > 1:
            found[best(scores, key=scores.__getitem__)] = name
    return found
