"""Time and peak memory of a private training step beside its peers, as multiples of the non-private step.

python -m benchmarks.step                       # eager steps
python -m benchmarks.step --compile inductor    # dpgrad's compiled step over the compiled non-private step

All contenders are timed on the same Poisson draws. Memory is measured on a batch of the expected size.
"""

import argparse
import copy
import gc
import math
import sys
import time
import warnings
from concurrent.futures import BrokenExecutor
from pathlib import Path

import torch

from benchmarks import memory
from benchmarks.contenders import BASELINE, CONTENDERS, Contender
from benchmarks.reference import TOLERANCE, Reference, one_record_reference
from benchmarks.results import Result, Results, Row, describe_failure, hardware, markdown, save
from benchmarks.workloads import COMPILED, RESIZABLE, WORKLOADS, Workload, load_workload

_ALWAYS_TIMED = (BASELINE, "dpgrad")
_FEWEST_ROUNDS = 2
# torch compiles again when it meets a second batch size. These steps give it room for that.
_COMPILING_STEPS = 4


def prepare(name: str, work: Workload, reference: Reference) -> tuple[Result, Contender | None]:
    """Build a contender on a copy of the workload and check it, which also warms it up. Return it only if right."""
    trainable_bytes = sum(p.nbytes for p in work.model.parameters() if p.requires_grad)
    # Dense per-record gradients, and about as much again while they are formed and clipped.
    needed_mib = 2 * len(work.inputs) * trainable_bytes / memory.MIB
    if CONTENDERS[name].dense and needed_mib > memory.available_mib(work.inputs.device.type):
        return Result("does not fit", f"needs about {needed_mib / 1024:.1f} GiB"), None
    try:
        contender = CONTENDERS[name](copy.deepcopy(work), reference.bound)
        error = None
        if name == BASELINE:
            time_step(contender)
        else:
            error = reference.error(contender)
        if work.backend is not None:
            for _ in range(_COMPILING_STEPS):
                time_step(contender)
    except Exception as failure:  # whatever a contender raises is a finding
        return Result(*describe_failure(failure)), None
    if error is not None and error > TOLERANCE:
        return Result("wrong", f"a parameter's clipped sum is {error:.1%} off", error), None
    return Result(error=error), contender


def time_step(contender: Contender) -> float:
    inputs, targets = contender.fetch()
    wait = torch.cuda.synchronize if inputs.is_cuda else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    contender.step(inputs, targets)
    contender.clear()
    wait()
    return time.perf_counter() - start


def interleave(contenders: dict[str, Contender], row: Row, rounds: int, peer_seconds: float) -> None:
    """Time one step of each contender per round, so that a change in the machine's speed affects all alike."""

    def is_due(name: str, round_index: int) -> bool:
        if row[name].status != "ok":
            return False
        if name in _ALWAYS_TIMED or round_index < _FEWEST_ROUNDS:
            return True
        return sum(row[name].seconds) < peer_seconds

    for round_index in range(rounds):
        names = [name for name in contenders if is_due(name, round_index)]
        # Reversing every other round evens out what one contender leaves in the caches for the next.
        if round_index % 2 == 1:
            names.reverse()
        for name in names:
            try:
                row[name].seconds.append(time_step(contenders[name]))
            except Exception as failure:
                if name == BASELINE:
                    raise
                row[name] = Result(*describe_failure(failure))
    for result in row.values():
        result.ratios = [ours / base for ours, base in zip(result.seconds, row[BASELINE].seconds, strict=False)]


def run_workload(workload: str, args: argparse.Namespace) -> Row:
    """Check and time each contender on one workload, and then measure its memory."""
    work = load_workload(workload, args.device, args.batch_scale, args.size_scale)
    work.poisson = not args.fixed_batch
    work.backend = args.compile
    if args.compile:
        torch.compiler.reset()  # Workloads share code, and torch limits how often a function is compiled.
    reference = one_record_reference(work)
    row: Row = {}
    contenders: dict[str, Contender] = {}
    for name in dict.fromkeys([BASELINE, *args.contenders]):
        row[name], contender = prepare(name, work, reference)
        if contender is not None:
            contenders[name] = contender
        gc.collect()
    if BASELINE not in contenders:
        raise SystemExit(f"The non-private step cannot run {workload}: {row[BASELINE].detail}")
    interleave(contenders, row, args.rounds, args.peer_seconds)

    # Free this process's tensors before other processes measure memory.
    bound = reference.bound
    del work, reference, contenders, contender
    gc.collect()
    torch.cuda.empty_cache()
    for name, result in row.items():
        if result.status == "ok" and not args.skip_memory:
            try:
                result.peak_mib = memory.peak_mib(workload, name, bound, args.device, args.batch_scale, args.size_scale)
            except BrokenExecutor:
                result.detail = "the process that measured its memory was killed"
    return row


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="%(choices)s")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME", help="%(choices)s")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, default=5, help="timed steps for each contender (default: %(default)s)")
    add(
        "--peer-seconds",
        type=float,
        default=2.0,
        help=f"after {_FEWEST_ROUNDS} rounds, drop a peer that has had this long on a workload (default: %(default)s)",
    )
    add("--batch-scale", type=float, default=1.0, help="multiply every batch size by this")
    add("--size-scale", type=float, default=1.0, help="multiply each record's length, area or volume by this")
    add("--fixed-batch", action="store_true", help="step on one batch again and again, and not on Poisson draws")
    add(
        "--compile",
        metavar="BACKEND",
        help=f"compile, and time dpgrad alone (default workloads: {', '.join(COMPILED)})",
    )
    add("--skip-memory", action="store_true", help="measure time only")
    add("--output", type=Path, default=Path("results"), help="folder for step.json, .md and .png (default: results)")
    args = parser.parse_args(argv)
    if args.rounds < 1 or not all(0 < scale < math.inf for scale in (args.batch_scale, args.size_scale)):
        parser.error("--rounds, --batch-scale and --size-scale must be positive")
    if args.workloads is None:
        args.workloads = list(COMPILED if args.compile else WORKLOADS)
    if args.compile:
        args.contenders = list(_ALWAYS_TIMED)
        args.skip_memory = True  # The compiler's own memory would be counted.
    if args.size_scale != 1:
        args.workloads = [name for name in args.workloads if name in RESIZABLE]
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; use --device cpu")
    if not args.skip_memory and not memory.can_measure(args.device):
        parser.error("peak memory on the CPU needs Linux; add --skip-memory")
    return args


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    machine = hardware(args.device)
    if args.compile:
        machine += f", both steps compiled with {args.compile}"
    setup = vars(args) | {"output": str(args.output), "hardware": machine}
    results: Results = {}
    selected = [name for name in WORKLOADS if name in args.workloads]
    for workload in selected:
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                results[workload] = run_workload(workload, args)
        except ModuleNotFoundError as error:
            print(f"{workload}: skipped without {error.name}; pip install -e '.[bench]'", file=sys.stderr)
            continue
        save(results, setup, args.output)
        print(f"{workload}: done in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if not results:
        raise SystemExit("No workload could run.")
    print(markdown(results, setup["hardware"]))


if __name__ == "__main__":
    main()
