"""The private data loader."""

import copy
import math
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset

from dpgrad._base.checks import finite_number, positive_integer
from dpgrad.data.bulk_fetch import in_bulk
from dpgrad.data.collation import PROBE_SIZES, BatchLayout
from dpgrad.data.draws import Draw, Piece
from dpgrad.data.fixed_batches import epoch_of
from dpgrad.data.loader_pass import LoaderPass
from dpgrad.data.progress import Progress
from dpgrad.data.records import records_of
from dpgrad.data.repeats import REPEATED, has_repeats
from dpgrad.distributed.ranks import ALONE, Ranks
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.mechanisms.randomness import Randomness, create_randomness
from dpgrad.mechanisms.sampling import PoissonSampler
from dpgrad.tracing.scope import current
from dpgrad.tracing.unwinding import unwinding

_OPTIONS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip
_END = object()


class _Feed:
    """A batch sampler that hands on whatever it has been given."""

    indices: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.indices


class DPDataLoader(DataLoader[Any]):
    """A loader that draws each record independently with probability `sample_rate`. A draw may be empty.

    Its tensors are traced from here to the loss. `generator` makes the draws repeatable, and the other
    keywords are those of `DataLoader` that concern workers and collation.
    """

    _given_rate: float | None
    _limit: int | None
    _ranks: Ranks = ALONE

    def __init__(
        self, dataset: Dataset[Any], *, sample_rate: float, generator: torch.Generator | None = None, **options: Any
    ) -> None:
        for name in options.keys() - _OPTIONS:
            raise TypeError(f"DPDataLoader got an unexpected keyword argument {name!r}.")
        if finite_number("sample_rate", sample_rate) > 1:
            raise InvalidArgumentError(f"sample_rate is a probability, so it must be at most 1, not {sample_rate}.")
        original = DataLoader(dataset, **options)
        self._set_up(original, create_randomness(False, generator), True, sample_rate)
        self._warn_of_repeats()

    @classmethod
    def from_data_loader(cls, data_loader: DataLoader[Any], *, generator: torch.Generator | None = None) -> Self:
        """Return a loader with the same records, workers and length, which draws `batch_size` records on average."""
        loader = cls._like(data_loader, create_randomness(False, generator), poisson=True)
        loader._warn_of_repeats()
        return loader

    @classmethod
    def _like(cls, loader: DataLoader[Any], randomness: Randomness, poisson: bool, ranks: Ranks = ALONE) -> Self:
        private = cls.__new__(cls)
        rate = None
        if isinstance(loader, DPDataLoader):
            rate, loader = loader._given_rate, loader._original
        private._set_up(loader, randomness, poisson, rate)
        private._ranks = ranks
        return private

    def _set_up(self, original: DataLoader[Any], randomness: Randomness, poisson: bool, rate: float | None) -> None:
        pool, batch_size = records_of(original)
        if not poisson and getattr(original.sampler, "num_samples", 0) > len(pool) * (
            not getattr(original.sampler, "replacement", False)
        ):
            raise DpgradError("The sampler can put a record in one batch twice. Sample without replacement.")
        self.sample_rate = batch_size / len(pool) if rate is None else rate
        self.expected_batch_size: float = batch_size if rate is None else rate * len(pool)
        steps = len(original) if rate is None else math.ceil(round(1 / rate, 9))
        sampler = PoissonSampler(pool, self.sample_rate, steps, randomness) if poisson else original.batch_sampler
        self._options = {name: getattr(original, name) for name in _OPTIONS}
        super().__init__(original.dataset, batch_sampler=sampler, **self._options)
        vars(self)["batch_size"] = max(round(self.expected_batch_size), 1)  # Scripts read it, and torch has locked it.
        self._original, self._given_rate, self._pool, self._randomness = original, rate, pool, randomness
        self._progress, self._limit = Progress(), None
        self._feed = _Feed()
        rows, collate = in_bulk(self.dataset, self.collate_fn)
        options: dict[str, Any] = self._options | {"collate_fn": collate}
        self._fetcher = DataLoader(rows, batch_sampler=self._feed, generator=torch.Generator(), **options)

    def __len__(self) -> int:
        """Return the number of draws in an epoch, however many pieces they come in."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("dpgrad."):
            self._progress.length_was_asked = True
        return super().__len__()

    def _warn_of_repeats(self) -> None:
        if has_repeats(self.dataset, self._pool):
            self._progress.note_broken(REPEATED)

    def _split(self, max_physical_batch_size: int) -> Self:
        """Return this loader, yielding each draw in pieces."""
        split = copy.copy(self)
        split._limit = positive_integer("max_physical_batch_size", max_physical_batch_size)
        return split

    def _own_draws(self, stream: Randomness, fixed: list[list[int]] | None) -> Iterator[list[int]]:
        """Yield this rank's part of each draw. A record's rank is fixed, so ranks need not draw alike."""
        sampler: Any = self.batch_sampler
        rank, size, rows = self._ranks.rank, self._ranks.size, len(self.dataset)  # type: ignore[arg-type]
        for indices in sampler.draws(stream) if fixed is None else fixed:
            yield indices if size == 1 else [index for index in indices if index % rows % size == rank]

    def _epoch(self, source: LoaderPass) -> Iterator[tuple[Draw, int, list[int]]]:
        """Start an epoch, and return its physical batches."""
        progress = self._progress
        resume = progress.resume or {}
        done_before = resume.get("done", 0)
        if progress.account is not None and not done_before:
            self._randomness.skip_steps(progress.account.ledger.accountant.steps)
        start, stream = self._randomness.state_dict(), self._randomness.spawn()
        # Workers get their seeds from here, so that starting an epoch leaves torch's global stream alone.
        bits = stream.spawn(self._ranks.rank).poisson_indices(63, 0.5).tolist()
        assert self._fetcher.generator is not None
        self._fetcher.generator.manual_seed(sum(1 << bit for bit in bits))
        sampler: Any = self.batch_sampler
        rate = self.sample_rate if isinstance(sampler, PoissonSampler) else None
        seeded = self._randomness.name == "user-generator"
        fixed, order = (None, {"batches": None}) if rate else epoch_of(sampler, resume, seeded)
        draws, ahead = tee(islice(self._own_draws(stream, fixed), done_before, None))
        counts: Iterable[int] = (max(-(-len(indices) // self._limit), 1) if self._limit else 1 for indices in ahead)
        if self._limit and self._ranks.lockstep:
            counts = self._ranks.maximum(list(counts))
        progress.resume = None

        def pieces() -> Iterator[tuple[Draw, int, list[int]]]:
            for done, (indices, count) in enumerate(zip(draws, counts, strict=True), done_before + 1):
                draw = Draw(rate, len(indices), count, {"stream": start, "done": done} | order, source)
                # Even pieces, because a mean over a few records overflows in fp16 where one over many does not.
                for piece in range(count):
                    yield draw, piece, indices[piece * len(indices) // count : (piece + 1) * len(indices) // count]

        return pieces()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        source = self._progress.begin_pass(len(self))
        batches = self._batches(source)
        try:
            while True:
                source.note_request()
                value = unwinding(next, batches, _END)
                if value is _END:
                    break
                yield value
        except KeyboardInterrupt:
            source.give_up()
            raise
        except BaseException:  # The loop was left, or the dataset raised.
            source.end(early=True)
            raise
        source.end(early=False)

    def _batches(self, source: LoaderPass) -> Iterator[Any]:
        progress, any_record = self._progress, [int(self._pool[0])]
        (plan, ahead), seeks = tee(self._epoch(source)), progress.seeks
        probes = [] if progress.layout else [any_record * size for size in PROBE_SIZES]
        # Datasets and collate functions need not cope with no records: two are fetched, and cut out again.
        self._feed.indices = chain(probes, (indices or any_record * PROBE_SIZES[0] for _, _, indices in ahead))
        fetched = iter(self._fetcher)
        if progress.layout is None:
            with torch.random.fork_rng(devices=[]):
                progress.layout = BatchLayout.between(next(fetched), next(fetched))
        for (draw, number, indices), value in zip(plan, fetched, strict=True):
            if progress.seeks != seeks:
                raise DpgradError(
                    "A checkpoint was loaded during this pass over the loader, which could now repeat draws that "
                    "it has spent. Load it first, or start a new pass."
                )
            value, batch, opaque = progress.layout.tagged(value, len(indices))
            batch.piece = Piece(draw, number, opaque)
            progress.note_yield(batch)
            current.numbers, current.drawn = (), batch
            yield value

    def _position(self) -> dict[str, Any]:
        """Return, in plain types, where training is: just after the furthest draw that was stepped on."""
        draw = self._progress.furthest
        if self._progress.resume is not None:
            return self._progress.resume
        if draw is None or draw.number == len(self):
            return {"stream": self._randomness.state_dict(), "done": 0, "batches": None}
        return draw.position

    def _seek(self, position: dict[str, Any], same_epoch: bool) -> None:
        """Go on from `position`, or from the epoch after it if this loader's epochs are different."""
        self._randomness.load_state_dict(position["stream"])
        if not same_epoch:
            self._randomness.spawn()
        self._progress.restart(position if same_epoch else None)
