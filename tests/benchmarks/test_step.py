import copy
import json

import pytest
import torch
from torch import nn

from benchmarks import memory, step, workloads
from benchmarks.contenders import BASELINE, CONTENDERS, Vmap
from benchmarks.reference import one_record_reference
from benchmarks.results import Result, markdown
from benchmarks.workloads import Workload, load_workload


@pytest.fixture
def work():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    return Workload(model, torch.randn(6, 3), torch.randint(2, (6,)))


def prepare(name, work):
    return step.prepare(name, work, one_record_reference(work))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("poisson", [False, True])
@pytest.mark.parametrize("name", [name for name in CONTENDERS if name != BASELINE])
def test_contenders_pass_the_check_and_are_then_timed_with_noise(name, poisson, work):
    work.poisson = poisson
    if name.startswith("opacus"):
        pytest.importorskip("opacus")
    result, contender = prepare(name, work)
    assert result.status == "ok", result.detail
    assert result.error < 1e-4
    gradients = []
    for _ in range(2):
        contender.step(*contender.fetch())
        gradients.append(contender.parameters["0.weight"].grad.clone())
        contender.clear()
    assert not torch.allclose(*gradients, atol=1e-3)


@pytest.mark.parametrize(("factor", "status"), [(1.1, "wrong"), (float("nan"), "wrong"), ("a string", "fails")])
def test_a_contender_that_spoils_one_small_parameter_is_marked_and_not_timed(monkeypatch, work, factor, status):
    class Spoiled(Vmap):
        def step(self, inputs, targets):
            super().step(inputs, targets)
            self.parameters["2.bias"].grad.mul_(factor)

    monkeypatch.setitem(CONTENDERS, "spoiled", Spoiled)
    result, contender = prepare("spoiled", work)
    assert (result.status, contender) == (status, None)


@pytest.mark.filterwarnings("ignore")
def test_all_contenders_get_the_same_poisson_draws_and_no_empty_one(work):
    work = Workload(work.model, work.inputs[:2], work.targets[:2], poisson=True)
    ordinary, private = (CONTENDERS[name](copy.deepcopy(work), 1.0) for name in (BASELINE, "dpgrad"))
    sizes = set()
    for _ in range(30):  # That is more than an epoch.
        inputs, targets = private.fetch()
        private.step(inputs, targets)
        private.clear()
        assert inputs.tolist() == ordinary.fetch()[0].tolist()
        sizes.add(len(inputs))
    assert len(sizes) > 2 and 0 not in sizes


def test_dense_gradients_that_would_not_fit_are_not_attempted(monkeypatch, work):
    monkeypatch.setattr(memory, "available_mib", lambda device: 0)
    assert prepare("vmap", work)[0].status == "does not fit"


def test_table_gives_medians_and_averages_only_complete_columns():
    def row(ratios, peer):
        return {BASELINE: Result(seconds=[0.01]), "dpgrad": Result(ratios=ratios), "vmap": peer}

    results = {"small_cnn": row([0.5, 1, 9], Result("wrong", "far off")), "tcn": row([4], Result(ratios=[5]))}
    text = markdown(results, "a machine")
    assert "| small_cnn | 10 ms | 1.00 (0.50–9.00) | wrong |" in text
    assert "|  | 2.00 |  |" in text
    assert "small_cnn, vmap: far off" in text


def test_batch_scale_cuts_and_repeats_the_batch():
    assert [len(load_workload("tcn", batch_scale=scale).targets) for scale in (0.001, 0.5, 3)] == [1, 16, 96]


def test_command_writes_its_results(tmp_path):
    options = "--workloads small_cnn --contenders dpgrad vmap --batch-scale 0.01 --rounds 3 --peer-seconds 0"
    step.main([*options.split(), "--skip-memory", "--output", str(tmp_path)])
    row = json.loads((tmp_path / "step.json").read_text())["results"]["small_cnn"]
    assert {name: len(result["ratios"]) for name, result in row.items()} == {BASELINE: 3, "dpgrad": 3, "vmap": 2}
    assert (tmp_path / "step.md").exists()
    assert (tmp_path / "step.png").exists()


def test_command_compiles_both_steps_when_asked(monkeypatch, tmp_path, work):
    monkeypatch.setattr(step, "load_workload", lambda *_: copy.deepcopy(work))
    step.main(["--compile", "aot_eager", "--workloads", "resnet18", "--rounds", "2", "--output", str(tmp_path)])
    row = json.loads((tmp_path / "step.json").read_text())["results"]["resnet18"]
    assert {name: len(result["ratios"]) for name, result in row.items()} == {BASELINE: 2, "dpgrad": 2}
    assert row["dpgrad"]["error"] < 1e-4
    assert "both steps compiled with aot_eager" in (tmp_path / "step.md").read_text()


@pytest.mark.skipif(not memory.can_measure("cpu"), reason="needs Linux")
def test_peak_memory_sees_the_dense_gradients(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    dense_mib = 512 * 26_010 * 4 / memory.MIB
    assert memory.peak_mib("small_cnn", "vmap", 1.0, "cpu", 1.0) > dense_mib


@pytest.mark.parametrize("name", workloads.RESIZABLE)
def test_resized_workload_has_about_that_many_more_values_and_still_runs(name):
    plain, large = (workloads.load_workload(name, batch_scale=0.01, size_scale=scale) for scale in (1, 2))
    assert 1.5 < large.inputs.numel() / plain.inputs.numel() < 2.5
    assert large.loss(large.model(large.inputs), large.targets).isfinite()
