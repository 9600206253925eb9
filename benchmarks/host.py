"""The host's time for a private step on deep, narrow models, as a multiple of the non-private eager step.

python -m benchmarks.host                                  # dpgrad and Opacus, eagerly
python -m benchmarks.host --compiled --workloads gpt2      # also dpgrad under aot_eager and Inductor

Times are CPU time on one thread. The contenders take turns on the same Poisson draws. Afterwards each one, with its
caches and compiled graphs as they are, is checked against one-record autograd on the next draw. Dropout is turned off
for that, so a model with dropout is compiled once more.
"""

import argparse
import copy
import gc
import itertools
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from torch import Tensor

from benchmarks.contenders import BASELINE
from benchmarks.deep_workloads import DEEP_WORKLOADS, DeepWorkload, load_deep_workload
from benchmarks.draws import drawn_rows
from benchmarks.host_contenders import COMPILED, HOST_CONTENDERS, HostContender, StepTime, turn_off_dropout
from benchmarks.reference import TOLERANCE, Reference, reference_of
from benchmarks.results import describe_failure, hardware, table_of


@dataclass
class HostResult:
    """One contender on one workload."""

    status: str = "ok"  # or "wrong", "fails", "not installed"
    detail: str = ""
    error: float | None = None
    #: By the clock, since Inductor compiles in other processes.
    warm_up_seconds: float = 0.0
    times: list[StepTime] = field(default_factory=list)

    @property
    def totals(self) -> list[float]:
        return [sum(parts) for parts in self.times]


Row = dict[str, HostResult]  # by contender


class Race:
    """The contenders on one workload. One that raises drops out, and its result says why."""

    def __init__(self, work: DeepWorkload, names: Sequence[str]) -> None:
        self.work = work
        self.row: Row = {name: HostResult() for name in names}
        self._draws: Iterator[tuple[int, Tensor]] = enumerate(drawn_rows(len(work.data[0]), work.batch_size))
        self._bound = self._reference(step=0, rows=torch.arange(work.batch_size), bound=None).bound
        self._contenders: dict[str, HostContender] = {}
        self._for_each(self._build)

    def warm_up(self, steps: int) -> None:
        for step, rows in itertools.islice(self._draws, steps):
            self._for_each(partial(self._warm_up, step, rows))

    def time(self, steps: int) -> None:
        for step, rows in itertools.islice(self._draws, steps):
            # Reversing every other round evens out what one contender leaves in the caches for the next.
            self._for_each(partial(self._time, step, rows), reverse=step % 2 == 1)

    def check(self) -> None:
        step, rows = next(self._draws)
        self._for_each(partial(self._check, step, rows, self._reference(step, rows, self._bound)))

    def _for_each(self, action: Callable[[str], None], reverse: bool = False) -> None:
        names = [name for name, result in self.row.items() if result.status == "ok"]
        for name in reversed(names) if reverse else names:
            try:
                action(name)
            except Exception as failure:  # whatever a contender raises is a finding
                if name == BASELINE:
                    raise
                self.row[name] = HostResult(*describe_failure(failure))

    def _build(self, name: str) -> None:
        self._contenders[name] = HOST_CONTENDERS[name](self.work, self._bound)

    def _batch(self, step: int, rows: Tensor, name: str) -> Sequence[Tensor]:
        return self.work.prepare(self._contenders[name].fetch(rows), step)

    def _warm_up(self, step: int, rows: Tensor, name: str) -> None:
        start = time.perf_counter()
        self._contenders[name].timed_step(self._batch(step, rows, name))
        self.row[name].warm_up_seconds += time.perf_counter() - start

    def _time(self, step: int, rows: Tensor, name: str) -> None:
        self.row[name].times.append(self._contenders[name].timed_step(self._batch(step, rows, name)))

    def _check(self, step: int, rows: Tensor, reference: Reference, name: str) -> None:
        if name == BASELINE:
            return
        error = reference.error_of(self._contenders[name].clipped_sum(self._batch(step, rows, name)))
        self.row[name].error = error
        if error > TOLERANCE:
            self.row[name] = HostResult("wrong", f"a parameter's clipped sum is {error:.1%} off", error)

    def _reference(self, step: int, rows: Tensor, bound: float | None) -> Reference:
        model = copy.deepcopy(self.work.model)
        turn_off_dropout(model)
        batch = self.work.prepare([column[rows] for column in self.work.data], step)
        return reference_of(model, partial(self.work.loss, model), batch, bound)


def run_workload(workload: str, args: argparse.Namespace) -> Row:
    names = list(dict.fromkeys([BASELINE, *args.contenders]))
    if set(names) & set(COMPILED):
        torch.compiler.reset()  # Workloads share code, and torch limits how often a function is compiled.
    race = Race(load_deep_workload(workload), names)
    race.warm_up(args.warm_up)
    # A full collection walks all that the imports have made, and would be charged to whichever contender it hit.
    gc.collect()
    gc.freeze()
    try:
        race.time(args.steps)
    finally:
        gc.unfreeze()
    if not args.skip_check:
        race.check()
    return race.row


def markdown(results: dict[str, Row], machine: str) -> str:
    notes = [
        f"- {workload}, {name}: {result.detail}"
        for workload, row in results.items()
        for name, result in row.items()
        if result.detail
    ]
    parts = [
        f"{machine}.",
        "Host time, as a multiple of the non-private eager step on the same draws: the median step (and the mean).",
        _ratio_table(results),
        "The median milliseconds of each part of a step, and the seconds of the warm-up, which includes compiling.",
        _parts_table(results),
        "\n".join(notes),
    ]
    return "\n\n".join(parts).rstrip() + "\n"


def _ratio_table(results: dict[str, Row]) -> str:
    def cell(result: HostResult, baseline: HostResult) -> str:
        if result is baseline:
            return f"{1000 * median(result.totals):.1f} ms"
        if result.status != "ok":
            return result.status
        ratios = [ours / base for ours, base in zip(result.totals, baseline.totals, strict=True)]
        return f"{median(ratios):.2f} ({mean(result.totals) / mean(baseline.totals):.2f})"

    header = ["workload", *next(iter(results.values()))]
    lines = [[workload, *(cell(result, row[BASELINE]) for result in row.values())] for workload, row in results.items()]
    return table_of(header, lines)


def _parts_table(results: dict[str, Row]) -> str:
    lines = []
    for workload, row in results.items():
        for name, result in row.items():
            if result.status == "ok":
                parts = [f"{1000 * median(part):.2f}" for part in zip(*result.times, strict=True)]
                lines.append([workload, name, *parts, f"{result.warm_up_seconds:.1f}"])
    return table_of(["workload", "contender", *StepTime._fields, "warm-up"], lines)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.host", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    eager = [name for name in HOST_CONTENDERS if name not in COMPILED]
    add = partial(parser.add_argument, nargs="+", metavar="NAME", help="%(choices)s")
    add("--workloads", choices=DEEP_WORKLOADS, default=list(DEEP_WORKLOADS))
    add("--contenders", choices=HOST_CONTENDERS, default=eager)
    parser.add_argument("--compiled", action="store_true", help=f"add {' and '.join(COMPILED)} to the contenders")
    parser.add_argument("--warm-up", type=int, default=12, help="steps that are not timed (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=40, help="timed steps (default: %(default)s)")
    parser.add_argument("--skip-check", action="store_true", help="time only, which saves compiling a second time")
    parser.add_argument("--output", type=Path, help="write every step's times here, as JSON")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.warm_up < 0:
        parser.error("--steps must be positive, and --warm-up must not be negative")
    if args.compiled:
        args.contenders = [name for name in HOST_CONTENDERS if name in (*args.contenders, *COMPILED)]
    return args


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    torch.set_num_threads(1)
    results: dict[str, Row] = {}
    for workload in args.workloads:
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                results[workload] = run_workload(workload, args)
        except ModuleNotFoundError as error:
            print(f"{workload}: skipped without {error.name}; pip install -e '.[bench]'", file=sys.stderr)
            continue
        print(f"{workload}: done in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        if args.output:
            args.output.write_text(json.dumps(results, default=asdict) + "\n", "utf-8")
    if not results:
        raise SystemExit("No workload could run.")
    print(markdown(results, hardware("cpu")))


if __name__ == "__main__":
    main()
