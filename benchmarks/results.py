"""What the step benchmark found, as JSON, Markdown tables and a chart."""

import json
import math
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from benchmarks.contenders import BASELINE
from benchmarks.workloads import CORE


@dataclass
class Result:
    """One contender on one workload. Each ratio is to the non-private step of the same round."""

    status: str = "ok"  # or "wrong", "fails", "does not fit", "not installed"
    detail: str = ""
    error: float | None = None
    seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    peak_mib: float | None = None


Row = dict[str, Result]  # by contender
Results = dict[str, Row]  # by workload


def describe_failure(failure: Exception) -> tuple[str, str]:
    """Return the status and the detail for a contender that has raised `failure`."""
    status = "fails"
    if isinstance(failure, ModuleNotFoundError):
        status = "not installed"
    elif isinstance(failure, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(failure):
        status = "does not fit"
    one_line = " ".join(str(failure).split())
    return status, f"{type(failure).__name__}: {one_line[:160]}"


def hardware(device: str) -> str:
    """Describe the processor and the version of torch in one line."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{_cpu_model()} ({capability}), threads: {torch.get_num_threads()}, torch {torch.__version__}"


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if "model name" in line:
                return line.partition(":")[2].strip()
    return platform.machine()


def save(results: Results, setup: dict[str, Any], folder: Path) -> None:
    """Write step.json and step.md and, if matplotlib is installed, step.png."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = {workload: {name: asdict(result) for name, result in row.items()} for workload, row in results.items()}
    (folder / "step.json").write_text(json.dumps({"setup": setup, "results": rows}, indent=1) + "\n", "utf-8")
    (folder / "step.md").write_text(markdown(results, setup["hardware"]), "utf-8")
    if find_spec("matplotlib"):
        _chart(results, setup["hardware"], folder / "step.png")


def markdown(results: Results, machine: str) -> str:
    parts = [
        f"{machine}.",
        "Time, as a multiple of the non-private step: the median round, and the range.",
        _table(results, lambda result: f"{1000 * median(result.seconds):,.0f} ms", _time_ratio, _time_range),
    ]
    if any(row[BASELINE].peak_mib for row in results.values()):
        parts += [
            "Peak memory, as a multiple of the non-private step's.",
            _table(results, lambda result: f"{result.peak_mib or math.nan:,.0f} MiB", _memory_ratio, lambda _: ""),
        ]
    notes = [
        f"- {workload}, {name}: {result.detail}"
        for workload, row in results.items()
        for name, result in row.items()
        if result.detail
    ]
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip() + "\n"


def _time_ratio(row: Row, name: str) -> float | None:
    return median(row[name].ratios) if row[name].status == "ok" else None


def _time_range(result: Result) -> str:
    return f" ({min(result.ratios):.2f}–{max(result.ratios):.2f})"


def _memory_ratio(row: Row, name: str) -> float | None:
    peak, baseline = row[name].peak_mib, row[BASELINE].peak_mib
    return peak / baseline if peak and baseline else None


def _private_names(results: Results) -> list[str]:
    return [name for name in next(iter(results.values())) if name != BASELINE]


def _table(
    results: Results,
    absolute: Callable[[Result], str],
    ratio: Callable[[Row, str], float | None],
    spread: Callable[[Result], str],
) -> str:
    """Return a Markdown table. The baseline's cell is `absolute`, and each other cell is `ratio` and `spread`."""

    def cell(row: Row, name: str) -> str:
        value = ratio(row, name)
        if value is not None:
            return f"{value:.2f}{spread(row[name])}"
        return "not measured" if row[name].status == "ok" else row[name].status

    names = _private_names(results)
    header = ["workload", BASELINE, *names]
    lines = []
    for workload, row in results.items():
        lines.append([workload, absolute(row[BASELINE]), *(cell(row, name) for name in names)])
    core = [workload for workload in results if workload in CORE]
    if core:
        columns = [[ratio(results[workload], name) for workload in core] for name in names]
        means = [f"{geometric_mean(column):.2f}" if all(column) else "" for column in columns]
        # The core workloads come first.
        lines.insert(len(core), ["**geometric mean of the above**", "", *means])
    return table_of(header, lines)


def table_of(header: list[str], lines: list[list[str]]) -> str:
    """Return a Markdown table with these cells."""
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])


def _chart(results: Results, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    names = _private_names(results)
    figure = Figure(figsize=(8, 1.6 + len(results) * (0.15 * len(names) + 0.15)), layout="constrained")
    axes = figure.subplots()
    height = 0.85 / max(len(names), 1)
    for place, row in enumerate(results.values()):
        for index, name in enumerate(names):
            y = place + (index - (len(names) - 1) / 2) * height
            ratio = _time_ratio(row, name)
            label = row[name].status if ratio is None else f"{ratio:.2f}"
            bar_end = ratio or 1  # Bars start at 1, so a contender without a time has none.
            axes.barh(y, bar_end - 1, height, left=1, color=f"C{index}")
            axes.annotate(label, (max(bar_end, 1), y), (3, 0), textcoords="offset points", va="center", size=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(results)), list(results))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("Time of a private step, as a multiple of the non-private step (log scale)")
    axes.set_title(machine, size=9)
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=f"C{index}", label=name) for index, name in enumerate(names)]
    figure.legend(handles=handles, loc="outside upper center", ncols=max(len(names), 1), frameon=False)
    figure.savefig(path, dpi=130)
