"""A private step through the samples of torch's OpInfo and ModuleInfo databases, against one-record autograd.

python -m benchmarks.operator_sweep                                   # every operator and module
python -m benchmarks.operator_sweep --only '*_copy' nn.GRU --list     # some, with each case that is not exact
python -m benchmarks.operator_sweep --resume sweep.json               # keep the findings, and skip what is there

A case is a sample with the records on one axis of its input. It is *separable* if, in plain torch, the batch gives the
results that its records give alone: side by side, added up or averaged. A separable case should be exact. Any other
should be refused or get a remark, unless its gradients are right all the same. The exit status is 1 if any case is
silently wrong or crashes.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from benchmarks.operator_oracle import CannotJudge, Joining, Oracle, flat_gradient, loss_of, measure
from benchmarks.operator_samples import AroundSample, Sample, batch_of, databases
from benchmarks.sweep_outcomes import Finding, Outcome, describe_error, has_faults, listing, table

TOLERANCE = 1e-9
# A fork takes longer than most operators do, so this many share one.
_ENTRIES_PER_PROCESS = 20

Result = TypeVar("Result")


class Case(NamedTuple):
    is_separable: bool
    finding: Finding


def private_step(model: nn.Module, batch: Sequence[Tensor], joining: Joining, bound: float) -> tuple[Tensor, list[str]]:
    """Return the clipped sum of a noiseless step on all of `batch`, and the remarks that it gets."""
    model = copy.deepcopy(model)
    records = len(batch[0])
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(TensorDataset(*batch), batch_size=records),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        loss_reduction="mean" if joining is Joining.MEAN else "sum",
    )
    try:
        for drawn in loader:
            loss_of(model(*drawn), joining).backward()
            optimizer.step()
        divisor = records if joining is Joining.MEAN else 1
        return flat_gradient(model) * divisor, list(engine.ledger.broken)
    finally:
        engine.detach(model)


def compare(model: nn.Module, batch: Sequence[Tensor], oracle: Oracle) -> Finding:
    """Return how a private step with C at the median norm compares with clipped one-record autograd."""
    norms = oracle.grads.norm(dim=1)
    bound = float(norms[norms > 0].quantile(0.5))
    expected = (bound / norms).clamp(max=1) @ oracle.grads
    try:
        found, remarks = private_step(model, batch, oracle.joining, bound)
    except dpgrad.DpgradError as error:
        return Finding(Outcome.REFUSED, describe_error(error))
    except Exception as error:
        return Finding(Outcome.CRASH, describe_error(error))
    error_size = float((found - expected).norm() / max(float(expected.norm()), bound))
    if error_size <= TOLERANCE:
        return Finding(Outcome.REMARKED, remarks[0]) if remarks else Finding(Outcome.EXACT)
    if remarks:
        return Finding(Outcome.REPORTED, remarks[0])
    return Finding(Outcome.SILENTLY_WRONG, f"off by {error_size:.1e}")


def _leave_out(model: nn.Module, batch: Sequence[Tensor], oracle: Oracle) -> Finding:
    """Stand in for `compare`, so that only plain torch runs."""
    return Finding(Outcome.LEFT_OUT)


Comparison = Callable[[nn.Module, Sequence[Tensor], Oracle], Finding]


def judge(sample: Sample, axis: int, comparison: Comparison = compare) -> Case:
    """Judge the first layout that is separable, or else the first in which a record can be run alone."""
    not_separable = None
    reason = ""
    for layout in sample.layouts(axis):
        model, batch = AroundSample(sample, layout), batch_of(sample, layout)
        try:
            oracle = measure(model, batch)
        except CannotJudge as error:
            reason = reason or str(error)
            continue
        if oracle.joining is not Joining.NONE:
            return Case(True, comparison(model, batch, oracle))
        not_separable = not_separable or (model, batch, oracle)
    if not_separable is None:
        return Case(False, Finding(Outcome.LEFT_OUT, reason))
    return Case(False, comparison(*not_separable))


def chosen_cases(entry: str, most_samples: int, most_axes: int) -> dict[str, tuple[Sample, int]]:
    """Return up to `most_samples` of an entry's samples with several records, evenly spaced, each with its axes."""
    torch.manual_seed(0)
    samples = enumerate(databases()[entry]())
    usable = [(number, sample) for number, sample in samples if sample.record_axes(most_axes)]
    count = min(most_samples, len(usable))
    cases = {}
    for place in range(count):
        number, sample = usable[place * len(usable) // count]
        for axis in sample.record_axes(most_axes):
            cases[f"sample {number}, axis {axis}"] = sample, axis
    return cases


def judge_entries(entries: list[str], most_samples: int, most_axes: int) -> dict[str, dict[str, Case]]:
    """Judge the cases of some operators or modules, in one other process if that lives."""

    def judge_here(entry: str) -> dict[str, Case]:
        return {name: judge(*case) for name, case in chosen_cases(entry, most_samples, most_axes).items()}

    judged = _in_own_process(lambda: {entry: judge_here(entry) for entry in entries})
    if judged is not None:
        return judged
    return {entry: judge_all(chosen_cases(entry, most_samples, most_axes)) for entry in entries}


def judge_all(cases: dict[str, tuple[Sample, int]]) -> dict[str, Case]:
    """Judge the cases in other processes, since a kernel that trusts its arguments' sizes can kill one."""
    judged = _in_own_process(lambda: {name: judge(*case) for name, case in cases.items()})
    if judged is not None:
        return judged
    return {name: _judge_alone(*case) for name, case in cases.items()}


def _judge_alone(sample: Sample, axis: int) -> Case:
    case = _in_own_process(lambda: judge(sample, axis))
    if case is not None:
        return case
    if _in_own_process(lambda: judge(sample, axis, _leave_out)) is None:
        return Case(False, Finding(Outcome.LEFT_OUT, "plain torch kills the process"))
    return Case(False, Finding(Outcome.CRASH, "the process died"))


def _in_own_process(function: Callable[[], Result]) -> Result | None:
    """Return `function()` from a fork of this process, or None if that dies."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        result: Result = receiver.recv()
    except EOFError:
        return None
    finally:
        receiver.close()
        process.join()
    return result


def _prepare_to_fork() -> None:
    """Do once what each forked process would otherwise repeat."""
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    judge(Sample(torch.cos, (torch.ones(2, 2, dtype=torch.float64, requires_grad=True),), {}), 0)  # It imports much.
    gc.freeze()  # A collection would copy every page that holds an object.


#: By operator or module, and then by the name of the case.
Results = dict[str, dict[str, Case]]


def _load(path: Path | None, setup: dict[str, object]) -> Results:
    """Return what an earlier run with the same `setup` has saved."""
    if path is None or not path.exists():
        return {}
    saved = json.loads(path.read_text())
    if saved["setup"] != setup:
        raise SystemExit(f"{path} was made with {saved['setup']}. Repeat those, or give --resume another file.")
    results: Results = {}
    for entry, cases in saved["results"].items():
        results[entry] = {}
        for name, (is_separable, (outcome, detail)) in cases.items():
            results[entry][name] = Case(is_separable, Finding(Outcome(outcome), detail))
    return results


def _save(path: Path, setup: dict[str, object], results: Results) -> None:
    unfinished = path.with_name(path.name + ".tmp")  # An interrupt must not leave half a file.
    unfinished.write_text(json.dumps({"setup": setup, "results": results}))
    unfinished.replace(path)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.operator_sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="names of operators or modules; * is a wildcard")
    add("--samples", type=int, default=6, help="the most samples of each (default: %(default)s)")
    add("--axes", type=int, default=2, help="put the records on each of the first so many axes (default: %(default)s)")
    add("--resume", type=Path, metavar="FILE", help="save the findings here, and skip the operators that it has")
    add("--list", action="store_true", help="also print the separable cases that are not exact")
    args = parser.parse_args(argv)
    if args.samples < 1 or args.axes < 1:
        parser.error("--samples and --axes must be positive")
    return args


def main(argv: list[str] | None = None) -> int:
    args = _parse(argv)
    entries = databases()
    selected = [name for name in entries if any(fnmatchcase(name, pattern) for pattern in args.only)]
    if not selected:
        raise SystemExit(f"No operator or module matches {' or '.join(args.only)}.")
    setup = {"torch": str(torch.__version__), "samples": args.samples, "axes": args.axes}
    results = _load(args.resume, setup)
    with warnings.catch_warnings(action="ignore"):
        _prepare_to_fork()
        remaining = [name for name in selected if name not in results]
        for start in range(0, len(remaining), _ENTRIES_PER_PROCESS):
            results |= judge_entries(remaining[start : start + _ENTRIES_PER_PROCESS], args.samples, args.axes)
            if args.resume is not None:
                _save(args.resume, setup, results)

    cases = {f"{entry}, {name}": case for entry in selected for name, case in results[entry].items()}
    separable = {name: case.finding for name, case in cases.items() if case.is_separable}
    others = {name: case.finding for name, case in cases.items() if not case.is_separable}
    faults = {name: case.finding for name, case in cases.items() if has_faults([case.finding])}
    print(f"torch {torch.__version__}, {len(selected)} operators and modules")
    print(f"\nSeparable cases\n\n{table(separable)}\n\nOther cases\n\n{table(others)}\n")
    print(listing(separable | faults if args.list else faults))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
