"""The sweep over architectures, on a few of them and on models whose outcome is known."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.model_sweep.judge import Job, judge
from benchmarks.sweep_outcomes import Outcome


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def builder(function):
    return lambda: Job(Then(function), {"x": torch.randn(3, 4)}, lambda model, batch: model(batch["x"]).square().mean())


def fails_if_traced(h):
    if type(h) is not torch.Tensor:
        raise TypeError("not a plain tensor")
    return h


KNOWN = {
    Outcome.EXACT: torch.tanh,
    Outcome.REFUSED: lambda h: h + h.mean(0),
    Outcome.REPORTED: lambda h: h + torch.arange(len(h))[:, None],
    Outcome.SILENTLY_WRONG: lambda h: h + len(h),  # One of the assumptions in docs/guarantee.md.
    Outcome.CRASH: fails_if_traced,
    Outcome.LEFT_OUT: lambda h: h.view(7),
}


@pytest.mark.parametrize("outcome", KNOWN)
def test_each_outcome_is_recognised(outcome):
    assert judge([builder(KNOWN[outcome])]).outcome is outcome


def test_a_model_that_fix_breaks_is_judged_with_frozen_batch_norms():
    def build():
        model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4))
        return Job(model, {"x": torch.randn(3, 2, 1, 1)}, lambda model, batch: model(batch["x"]).square().mean())

    assert judge([build]) == (Outcome.EXACT, "with freeze_batch_norm=True")


def test_a_refusal_in_float64_does_not_hide_a_wrong_result():
    def wrong_or_refused(h):
        return h + (len(h) if h.dtype is torch.float32 else h.mean(0))

    assert judge([builder(wrong_or_refused)]).outcome is Outcome.SILENTLY_WRONG


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v32", "swin"])
def test_a_tiny_configuration_builds_and_is_exact(model_type):
    pytest.importorskip("transformers")
    from benchmarks.model_sweep.transformers_jobs import builders

    assert judge(builders(model_type, records=3)) == (Outcome.EXACT, "")


@pytest.mark.exhaustive
def test_the_command_judges_only_what_its_file_lacks(tmp_path):
    pytest.importorskip("transformers")
    findings = tmp_path / "findings.jsonl"
    findings.write_text(json.dumps(["transformers/bert", "refused", "earlier"]) + "\n")
    cases = ["transformers/bert", "transformers/llama"]
    options = ["--libraries", "transformers", "--findings", findings]
    command = [sys.executable, "-m", "benchmarks.model_sweep", *cases, *options]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "| exact | 1 | 50.0% |" in run.stdout
    assert "refused: transformers/bert: earlier" in run.stdout
