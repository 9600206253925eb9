"""The time of a private step with a `PrivacyUnit`, over that of a row-level private step on the same rows.

python -m benchmarks.privacy_units
python -m benchmarks.privacy_units --workloads gpt2 --device cuda

Every draw takes all rows, so that both steps get the same ones. The loader's time is included. The steps take turns,
and each figure is the median of the rounds' ratios. On a CPU, the clock is the process's own.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from itertools import cycle
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from benchmarks.results import hardware
from benchmarks.workloads import WORKLOADS, Workload, load_workload

#: The units' numbers of rows, which repeat until all rows have a unit.
UNIT_SIZES = {"4 rows each": (4,), "1 to 8 rows": (1, 3, 2, 6, 4, 8, 5, 7)}
_DEFAULT_WORKLOADS = ("mlp", "small_cnn", "resnet18", "unet3d", "transformer")
_WARM_UP_STEPS = 2


def mlp() -> Workload:
    """A perceptron for tabular data, whose step is so short that the calls for the units count most."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return Workload(model, torch.randn(256, 128), torch.randint(10, (256,)))


def unit_ids(rows: int, sizes: tuple[int, ...]) -> list[int]:
    """Return the unit of each of `rows` rows. The last unit may be cut short."""
    ids: list[int] = []
    for unit, size in enumerate(cycle(sizes)):
        if len(ids) >= rows:
            break
        ids += [unit] * size
    return ids[:rows]


def stepper(work: Workload, device: str, ids: list[int] | None) -> Callable[[], float]:
    """Return a function that takes one private step, and returns its seconds. Without `ids`, it is row-level."""
    model = copy.deepcopy(work.model).to(device)
    batch_size = len(work.inputs) if ids is None else len(set(ids))
    model, optimizer, loader = dpgrad.PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(TensorDataset(work.inputs, work.targets), batch_size=batch_size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        privacy_unit=None if ids is None else dpgrad.PrivacyUnit(ids, name="patient"),
    )
    clock = time.process_time if device == "cpu" else time.perf_counter
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize

    def step() -> float:
        wait()
        start = clock()
        for inputs, targets in loader:
            work.loss(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        wait()
        return clock() - start

    return step


def compare(work: Workload, device: str, least_rounds: int, seconds: float) -> tuple[float, list[float]]:
    """Return a row-level step's seconds, and the ratio to it for each of `UNIT_SIZES`."""
    all_ids = [None, *(unit_ids(len(work.inputs), sizes) for sizes in UNIT_SIZES.values())]
    steps = [stepper(work, device, ids) for ids in all_ids]
    for step in steps * _WARM_UP_STEPS:
        step()
    rounds: list[list[float]] = []
    while len(rounds) < least_rounds or sum(map(sum, rounds)) < seconds:
        times = [0.0] * len(steps)
        # Each goes first in turn, which evens out what one leaves in the caches for the next.
        for offset in range(len(steps)):
            place = (len(rounds) + offset) % len(steps)
            times[place] = steps[place]()
        rounds.append(times)
    ratios = [median(times[place] / times[0] for times in rounds) for place in range(1, len(steps))]
    return median(times[0] for times in rounds), ratios


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.privacy_units",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    names = ["mlp", *WORKLOADS]
    add("--workloads", nargs="+", choices=names, default=_DEFAULT_WORKLOADS, metavar="NAME", help="%(choices)s")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, default=9, help="the fewest rounds on each workload (default: %(default)s)")
    add("--seconds", type=float, default=5.0, help="the least time on each workload (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be positive")

    print(f"{hardware(args.device)}\n")
    print(f"| Workload | Rows | Row-level step, ms | {' | '.join(UNIT_SIZES)} |")
    print("|---" * (3 + len(UNIT_SIZES)) + "|")
    for name in args.workloads:
        work = mlp() if name == "mlp" else load_workload(name)
        with warnings.catch_warnings(action="ignore"):
            seconds, ratios = compare(work, args.device, args.rounds, args.seconds)
        cells = " | ".join(f"{ratio:.2f}x" for ratio in ratios)
        print(f"| `{name}` | {len(work.inputs)} | {1000 * seconds:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
