"""Time per batch of the Poisson loader beside a shuffling DataLoader, as the dataset grows."""

import argparse
import gc
import time
from collections.abc import Iterator
from itertools import islice, product
from statistics import mean

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import hardware
from dpgrad import PrivacyEngine


class RowByRow(TensorDataset):
    """Stands for any other dataset: dpgrad fetches only the stock class in bulk."""


def loaders(kind: type[TensorDataset], rows: int, batch_size: int) -> dict[str, DataLoader]:
    # Tiny records, so that drawing and collating are what is timed.
    dataset = kind(torch.randn(rows, 4), torch.zeros(rows, dtype=torch.int64))
    shuffling = DataLoader(dataset, batch_size=batch_size, shuffle=True)
    model = nn.Linear(4, 2)
    *_, poisson = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=shuffling,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    return {"shuffling": shuffling, "Poisson": poisson}


def _milliseconds(loader: DataLoader) -> Iterator[float]:
    """Yield the time that each batch took, epoch after epoch."""
    start = time.perf_counter()
    while True:
        for _ in loader:
            yield 1000 * (time.perf_counter() - start)
            start = time.perf_counter()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loader", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 10_000_000])
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=300, help="batches timed from each loader")
    args = parser.parse_args(argv)
    if args.batches < 2 or not 0 < args.batch_size <= min(args.rows):
        parser.error("--batches must be at least 2, and --batch-size from 1 to the fewest --rows")

    print(f"{hardware('cpu')}. Batches of {args.batch_size:,}, the two loaders taking turns.\n")
    print("| dataset | rows | loader | first batch, ms | mean of the rest, ms |\n|---|---|---|---|---|")
    for kind, rows in product((TensorDataset, RowByRow), args.rows):
        by_name = loaders(kind, rows, args.batch_size)
        timers = [_milliseconds(loader) for loader in by_name.values()]
        # In each turn, every loader gives one batch.
        turns = islice(zip(*timers, strict=True), args.batches)
        # A collection that walks the shuffler's list of every index would be charged to whichever loader set it off.
        gc.disable()
        try:
            times_by_loader = list(zip(*turns, strict=True))
        finally:
            gc.enable()
        for name, (first, *rest) in zip(by_name, times_by_loader, strict=True):
            print(f"| {kind.__name__} | {rows:,} | {name} | {first:,.1f} | {mean(rest):.2f} |")


if __name__ == "__main__":
    main()
