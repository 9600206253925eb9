"""Judge tiny models of transformers and timm, each in a process of its own, and print the table of outcomes.

Findings are appended to a file as they come, so an interrupted sweep goes on where it stopped. The exit status is 1 if
any model was silently wrong or crashed.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.model_sweep.judge import Job, judge
from benchmarks.sweep_outcomes import Finding, Outcome, has_faults, listing, table

_LIBRARIES = ("transformers", "timm")
# Each model's process is a fork, and inherits these instead of importing them again.
_SLOW_IMPORTS = {
    "transformers": ("transformers.models.llama.modeling_llama", "transformers.models.bert.modeling_bert"),
    "timm": (),
}

Builders = list[Callable[[], Job]]


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_sweep", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="the cases, such as 'transformers/*moe*' or timm/vgg"
    )
    parser.add_argument("--libraries", nargs="+", choices=_LIBRARIES, default=_LIBRARIES)
    parser.add_argument("--findings", type=Path, default=Path("results/model_sweep.jsonl"), help="the file of findings")
    parser.add_argument(
        "--again", nargs="+", type=Outcome, default=[], help="judge the cases with these outcomes again"
    )
    parser.add_argument("--records", type=int, default=3, help="the number of records in the step")
    parser.add_argument("--seconds", type=int, default=120, help="the processor time that one model may take")
    parser.add_argument("--gib", type=int, default=8, help="the memory that one model may take")
    return parser.parse_args(arguments)


def _cases(options: argparse.Namespace) -> dict[str, Callable[[], Builders]]:
    """Return the selected cases, by name."""
    cases: dict[str, Callable[[], Builders]] = {}
    for library in options.libraries:
        jobs = importlib.import_module(f"benchmarks.model_sweep.{library}_jobs")
        for module in ("dpgrad.engine", "torch._dynamo", *_SLOW_IMPORTS[library]):
            importlib.import_module(module)
        for architecture in jobs.architectures():
            name = f"{library}/{architecture}"
            if any(fnmatchcase(name, pattern) for pattern in options.patterns):
                cases[name] = partial(jobs.builders, architecture, options.records)
    return cases


def _judge_within_limits(builders: Callable[[], Builders], options: argparse.Namespace, parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (options.seconds, options.seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (options.gib << 30, options.gib << 30))
    parent.send(judge(builders(), before_private_step=lambda: parent.send(None)))


def _judge_in_fork(builders: Callable[[], Builders], options: argparse.Namespace) -> Finding:
    """Judge one case in a process of its own, so that it can neither stop the sweep nor affect another case."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_judge_within_limits, args=(builders, options, sender))
    process.start()
    sender.close()
    # If the process dies, that is dpgrad's fault only once the private step has begun.
    outcome_of_death = Outcome.LEFT_OUT
    try:
        while (finding := receiver.recv()) is None:
            outcome_of_death = Outcome.CRASH
    except EOFError:
        finding = Finding(outcome_of_death, "its process ran out of time or memory, or died")
    process.join()
    return Finding(*finding)


def _read_findings(path: Path) -> dict[str, Finding]:
    """Return the latest finding for each case in the file."""
    findings = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        name, outcome, detail = json.loads(line)
        findings[name] = Finding(Outcome(outcome), detail)
    return findings


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    # Some default configurations would fetch a backbone's from the hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    cases = _cases(options)
    gc.freeze()  # A fork's collector would otherwise copy every page that holds an object.

    options.findings.parent.mkdir(parents=True, exist_ok=True)
    findings = _read_findings(options.findings)
    for name, builders in cases.items():
        if name in findings and findings[name].outcome not in options.again:
            continue
        findings[name] = _judge_in_fork(builders, options)
        with options.findings.open("a") as file:
            print(json.dumps([name, *findings[name]]), file=file)
        print(f"{name}: {findings[name].outcome}", file=sys.stderr)
    gc.unfreeze()

    selected = {name: findings[name] for name in cases}
    print(listing(selected), table(selected), sep="\n\n")
    return int(has_faults(selected.values()))


if __name__ == "__main__":
    sys.exit(main())
