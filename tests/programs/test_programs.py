"""Random programs are exact, refused or remarked on, and the judge can tell when one is not."""

import warnings

import pytest

import dpgrad
from tests.programs import judge as verdicts
from tests.programs.generator import generate
from tests.programs.program import Program
from tests.programs.statement import Statement
from tests.programs.survey import Survey, shrink

SEEDS, CHUNK = 1000, 100


@pytest.mark.parametrize("start", range(0, SEEDS, CHUNK))
def test_random_programs_are_never_silently_wrong_and_right_ones_train(start):
    survey = Survey(range(start, start + CHUNK))
    if failures := survey.worst_first():
        pytest.fail("\n".join([*map(str, failures), survey.summary()]), pytrace=False)
    assert survey.counts[verdicts.EXACT] >= CHUNK // 5
    assert survey.counts[verdicts.REFUSED] >= CHUNK // 10


def program_of(*statements):
    return Program(seed=0, size=4, tokens=4, features=4, reduction="mean", piece_size=None, statements=statements)


# dpgrad is documented not to see this one, so it stands for a hole.
BRANCH = Statement("branch", "if len(out) > 1:\n    out = out * 2", mixes=True, place="after")


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        (Statement("tanh", "out = out.tanh()"), verdicts.EXACT),
        (Statement("centre", "out = out - out.mean(0) / 2", mixes=True), verdicts.REFUSED),
        (BRANCH, verdicts.SILENTLY_WRONG),
        (Statement("only the larger batch", "if len(out) > 4:\n    out = out * 2"), verdicts.SILENTLY_WRONG),
        (Statement("mislabelled", "out = out - out.mean(0) / 2"), verdicts.RIGHT_BUT_REFUSED),
        (Statement("needs a plain tensor", "assert type(out) is torch.Tensor"), verdicts.CRASHED),
        (Statement("always raises", "out = out.view(-1, 7)"), verdicts.INVALID),
    ],
)
def test_judge_tells_the_outcomes_apart(statement, kind):
    assert verdicts.judge(program_of(statement.at("after"))).kind == kind


def test_judge_fails_a_warning_that_the_ledger_lacks(monkeypatch):
    step = dpgrad.DPOptimizer.step

    def step_with_a_warning(optimizer):
        warnings.warn("Only said.", dpgrad.PrivacyWarning, stacklevel=1)
        step(optimizer)

    monkeypatch.setattr(dpgrad.DPOptimizer, "step", step_with_a_warning)
    assert verdicts.judge(program_of()).kind == verdicts.HALF_REMARKED


def test_shrinking_leaves_the_statement_at_fault():
    program = program_of(Statement("tanh", "x = x.tanh()", place="before"), BRANCH)
    assert shrink(program, verdicts.judge(program))[0].statements == (BRANCH,)


def test_a_seed_gives_one_program_whose_source_names_it():
    assert generate(7) == generate(7) != generate(8)
    assert generate(7).source().startswith("# Seed 7:")
