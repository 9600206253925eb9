"""The sweep over torch's samples tells separable calls from others without dpgrad, and notices a wrong step."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import operator_sweep
from benchmarks.operator_samples import Sample
from benchmarks.operator_sweep import judge
from benchmarks.sweep_outcomes import Outcome
from dpgrad.tracing import axis_rules

pytestmark = pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")


def sample(function, *shapes):
    tensors = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    return Sample(function, tensors, {})


@pytest.mark.parametrize(
    ("function", "shapes", "axis", "is_separable", "outcome"),
    [
        (lambda x: x.cumsum(1), [(3, 4)], 0, True, Outcome.EXACT),
        (lambda x: x.cumsum(1), [(3, 4)], 1, False, Outcome.REFUSED),
        (torch.mm, [(3, 3), (3, 3)], 0, True, Outcome.EXACT),
        (F.mse_loss, [(3, 4), (3, 4)], 0, True, Outcome.EXACT),
        (nn.Linear(4, 2, dtype=torch.float64), [(3, 4)], 0, True, Outcome.EXACT),
        (nn.BatchNorm1d(4, dtype=torch.float64), [(3, 4, 2)], 0, False, Outcome.REFUSED),
        (lambda x: x * torch.arange(1, len(x) + 1)[:, None], [(3, 4)], 0, False, Outcome.REPORTED),
        (lambda x: F.nll_loss(x, x.argmax(1), torch.ones(4).double()), [(3, 4)], 0, False, Outcome.LEFT_OUT),
        (F.dropout, [(3, 4)], 0, False, Outcome.LEFT_OUT),
        (lambda x: x.view(12), [(3, 4)], 0, False, Outcome.LEFT_OUT),
        (lambda x: x.expand(3, 4), [(3, 1)], 0, False, Outcome.LEFT_OUT),
    ],
)
def test_a_case_is_measured_and_judged(function, shapes, axis, is_separable, outcome):
    case = judge(sample(function, *shapes), axis)
    assert (case.is_separable, case.finding.outcome) == (is_separable, outcome), case.finding.detail


@pytest.mark.parametrize(("answer", "outcome"), [(lambda: 0, Outcome.SILENTLY_WRONG), (lambda: 1 / 0, Outcome.CRASH)])
def test_a_faulty_rule_is_found(answer, outcome, monkeypatch):
    monkeypatch.setitem(axis_rules.AXIS_RULES, "logcumsumexp", lambda *call: answer())
    assert judge(sample(lambda x: x.logcumsumexp(0), (3, 4)), 0).finding.outcome is outcome


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kernel_that_kills_its_process_costs_only_its_own_case():
    cases = {"dies": (sample(lambda x: os._exit(1), (3, 4)), 0), "works": (sample(torch.cos, (3, 4)), 0)}
    outcomes = {name: case.finding.outcome for name, case in operator_sweep.judge_all(cases).items()}
    assert outcomes == {"dies": Outcome.LEFT_OUT, "works": Outcome.EXACT}


def test_the_command_skips_what_its_file_has(tmp_path):
    pytest.importorskip("expecttest")
    path = tmp_path / "sweep.json"
    setup = {"torch": torch.__version__, "samples": 1, "axes": 1}
    path.write_text(json.dumps({"setup": setup, "results": {"cos": {"earlier": [True, ["refused", "as saved"]]}}}))
    # Importing torch's databases changes its settings, so that takes a process of its own.
    options = ["--only", "cos", "select_scatter", "nn.Linear", "--samples=1", "--axes=1", "--list", f"--resume={path}"]
    command = [sys.executable, "-m", "benchmarks.operator_sweep", *options]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "| exact | 2 | 66.7% |" in run.stdout
    assert "refused: cos, earlier: as saved" in run.stdout
    assert json.loads(path.read_text())["results"].keys() == {"cos", "select_scatter", "nn.Linear"}
