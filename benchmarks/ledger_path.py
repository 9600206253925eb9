"""What `ledger_path` adds to training: the time spent charging steps, as a share of the same run's whole time."""

import argparse
import tempfile
import time
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import hardware
from dpgrad import PrivacyEngine


def charging_share(path: Path | None, steps: int, last_noise: float) -> tuple[float, float]:
    """Train a small network while σ goes from 2 to `last_noise`. Return the share, and the seconds of a step."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    records = TensorDataset(torch.randn(20_000, 64), torch.randint(10, (20_000,)))
    engine = PrivacyEngine(max_epsilon=50.0, delta=1e-5, ledger_path=path)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(records, batch_size=128),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )
    record = engine.ledger.record
    charging = 0.0

    def timed_record(**step: Any) -> None:
        nonlocal charging
        start = time.perf_counter()
        record(**step)
        charging += time.perf_counter() - start

    engine.ledger.record = timed_record
    endless_batches = chain.from_iterable(repeat(loader))
    start = time.perf_counter()
    for step, (x, y) in enumerate(islice(endless_batches, steps)):
        optimizer.noise_multiplier = 2.0 * (last_noise / 2.0) ** (step / steps)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    engine.detach(model)
    return charging / seconds, seconds / steps


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ledger_path", description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--folder", type=Path, help="where to write (default: the system's temporary folder)")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be positive")

    print(f"{hardware('cpu')}. {args.steps:,} steps.\n")
    print("| σ | ms a step | ledger in memory | with ledger_path | added |\n|---|---|---|---|---|")
    for name, last_noise in (("constant", 2.0), ("new at every step", 1.0)):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            in_memory, _ = charging_share(None, args.steps, last_noise)
            on_disk, seconds = charging_share(Path(folder, "ledger.json"), args.steps, last_noise)
        print(f"| {name} | {1000 * seconds:.1f} | {in_memory:.2%} | {on_disk:.2%} | {on_disk - in_memory:.2%} |")


if __name__ == "__main__":
    main()
