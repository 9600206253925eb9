import json

import pytest
import torch

from benchmarks import host
from benchmarks.contenders import BASELINE
from benchmarks.deep_workloads import DEEP_WORKLOADS, load_deep_workload
from benchmarks.host_contenders import HOST_CONTENDERS, Dpgrad, StepTime, turn_off_dropout


@pytest.fixture
def run(tmp_path):
    """Return a function that runs the command briefly on `tabular`, and returns the results by contender."""
    threads = torch.get_num_threads()

    def run(*contenders):
        output = tmp_path / "host.json"
        options = f"--workloads tabular --warm-up 1 --steps 3 --contenders {' '.join(contenders)}"
        host.main([*options.split(), "--output", str(output)])
        return json.loads(output.read_text())["tabular"]

    yield run
    torch.set_num_threads(threads)


def test_command_times_and_checks_each_contender(run, capsys):
    pytest.importorskip("opacus")
    names = ["dpgrad", "opacus-hooks", "opacus-ghost", "opacus-ew"]
    row = run(*names)
    assert [len(result["times"]) for result in row.values()] == [3] * 5
    assert all(row[name]["error"] < 1e-4 for name in names)
    assert "| tabular | opacus-ghost |" in capsys.readouterr().out


def test_a_compiled_contender_is_timed_and_checked(run):
    result = run("dpgrad-aot_eager")["dpgrad-aot_eager"]
    assert result["status"] == "ok", result["detail"]
    assert len(result["times"]) == 3 and result["error"] < 1e-4


@pytest.mark.parametrize(("factor", "status"), [(1.1, "wrong"), ("a string", "fails")])
def test_a_contender_that_spoils_one_parameter_is_marked_and_has_no_times(run, monkeypatch, factor, status):
    class Spoiled(Dpgrad):
        def clipped_sum(self, batch):
            sums = super().clipped_sum(batch)
            sums["4.weight"].mul_(factor)
            return sums

    monkeypatch.setitem(HOST_CONTENDERS, "spoiled", Spoiled)
    result = run("spoiled")["spoiled"]
    assert (result["status"], result["times"]) == (status, [])


def test_table_gives_the_median_ratio_and_the_ratio_of_the_means():
    def result(*totals):
        return host.HostResult(times=[StepTime(total, 0, 0) for total in totals])

    row = {BASELINE: result(0.01, 0.01, 0.01), "dpgrad": result(0.02, 0.02, 0.08), "peer": host.HostResult("fails")}
    assert "| gpt2 | 10.0 ms | 2.00 (4.00) | fails |" in host.markdown({"gpt2": row}, "a machine")


@pytest.mark.parametrize("name", DEEP_WORKLOADS)
def test_a_deep_workloads_loss_is_the_mean_of_its_records_losses(name):
    pytest.importorskip("peft")
    work = load_deep_workload(name)
    turn_off_dropout(work.model)
    batch = work.prepare([column[:3] for column in work.data], 0)
    with torch.no_grad():
        torch.testing.assert_close(work.loss(work.model, *batch), work.record_losses(work.model, *batch).mean())
