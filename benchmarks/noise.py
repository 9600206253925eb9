"""Time to add Gaussian noise to a model's worth of float32 values, beside the ready-made generators."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.results import hardware
from dpgrad.mechanisms.randomness import create_randomness


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.noise", description=__doc__)
    parser.add_argument("--values", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    if min(args.values, args.rounds) < 1:
        parser.error("--values and --rounds must be positive")

    tensors = list(torch.zeros(args.values).split(1_000_000))
    ziggurat = np.random.Generator(np.random.SFC64())
    sources: dict[str, Callable[[], object]] = {
        "dpgrad": lambda: create_randomness(False, None).add_noise(tensors, 1.0),
        "dpgrad, secure mode": lambda: create_randomness(True, None).add_noise(tensors, 1.0),
        "torch.randn": lambda: [x.add_(torch.randn_like(x)) for x in tensors],
        "NumPy, SFC64": lambda: [x.add_(torch.from_numpy(ziggurat.standard_normal(len(x), "f4"))) for x in tensors],
    }
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(args.rounds):
        for name, add_noise in sources.items():
            start = time.perf_counter()
            add_noise()
            seconds[name].append(time.perf_counter() - start)

    print(f"{hardware('cpu')}. {args.values:,} values, best of {args.rounds}.\n\n| source | ms |\n|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {1000 * min(times):,.0f} |")


if __name__ == "__main__":
    main()
