"""Judging many programs, and grouping their failures by the statements that cause them."""

from collections import Counter
from dataclasses import dataclass, field

from tests.programs.generator import generate
from tests.programs.judge import FAILURES, PASSES, Verdict, judge
from tests.programs.program import Program


@dataclass
class Failure:
    """A shrunk program, and the seeds that fail through the same statements."""

    program: Program
    verdict: Verdict
    seeds: list[int] = field(default_factory=list)

    def headline(self):
        names = "; ".join(sorted(map(str, self.program.statements))) or "no statement"
        return f"{self.verdict.kind}, {len(self.seeds)} times, as seed {self.program.seed}: {names}"

    def __str__(self):
        return f"{self.headline()}\n{self.verdict.detail}\n\n{self.program.source()}"


def shrink(program, verdict):
    """Return the program without each statement that its failure does not need, and the verdict on that."""
    for statement in program.statements:
        smaller = program.only(other for other in program.statements if other is not statement)
        if (found := judge(smaller)).kind == verdict.kind:
            program, verdict = smaller, found
    return program, verdict


class Survey:
    """The verdicts on the programs of some seeds."""

    def __init__(self, seeds, shrinking=True):
        self.counts = Counter()
        #: By the kind of verdict and the statements that are left.
        self.failures = {}
        for seed in seeds:
            program = generate(seed)
            verdict = judge(program)
            self.counts[verdict.kind] += 1
            if verdict.kind in FAILURES:
                self._group(program, verdict, shrinking).seeds.append(seed)

    def _group(self, program, verdict, shrinking):
        if shrinking:
            # Most failures repeat an earlier one, which takes one run to confirm.
            for (kind, known), failure in self.failures.items():
                shared = program.only(statement for statement in program.statements if statement in known)
                if kind == verdict.kind and known == set(shared.statements) and judge(shared).kind == kind:
                    return failure
            program, verdict = shrink(program, verdict)
        return self.failures.setdefault((verdict.kind, frozenset(program.statements)), Failure(program, verdict))

    def worst_first(self):
        return sorted(self.failures.values(), key=lambda group: (FAILURES.index(group.verdict.kind), -len(group.seeds)))

    def summary(self):
        return "\n".join(f"{self.counts[kind]:7}  {kind}" for kind in (*PASSES, *FAILURES))
