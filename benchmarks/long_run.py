"""Check that resident memory stays flat over many private steps. Needs Linux."""

import argparse
from statistics import median

from benchmarks import memory
from benchmarks.contenders import Dpgrad
from benchmarks.workloads import WORKLOADS, load_workload


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_run", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small_cnn")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-scale", type=float, default=1.0, help="multiply the batch size by this")
    parser.add_argument("--limit", type=float, default=16.0, help="MiB of growth that fail (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.steps < 10:
        parser.error("--steps must be at least 10")
    if not memory.can_measure("cpu"):
        parser.error("reading resident memory needs Linux")

    contender = Dpgrad(load_workload(args.workload, batch_scale=args.batch_scale), bound=1.0)
    resident = []
    for _ in range(args.steps):
        contender.step(*contender.fetch())
        contender.clear()
        resident.append(memory.live_resident_mib())

    # The first tenth is left out, since caches of plans and kernels fill during it.
    tenth = args.steps // 10
    early = median(resident[tenth : 2 * tenth])
    late = median(resident[-tenth:])
    print(f"{args.workload}, {args.steps:,} steps: {early:.1f} MiB in the second tenth, {late:.1f} MiB in the last")
    if late - early > args.limit:
        raise SystemExit(f"Memory grew by {late - early:.1f} MiB.")


if __name__ == "__main__":
    main()
