import json
import math
import sys

import pytest

from dpgrad import DpgradError, PrivacyWarning
from dpgrad.accountants import Ledger, create_accountant
from dpgrad.report import PrivacyReport
from dpgrad.report.text import round_up
from tests.accountants.test_ledger import STEP


def trained(name="pld", steps=100, **changes):
    ledger = Ledger(create_accountant(name))
    for _ in range(steps):
        ledger.record(**{**STEP, **changes})
    return ledger


def words(report):
    return " ".join(str(report).split())


@pytest.fixture(scope="module")
def report():
    return PrivacyReport.from_ledger(trained(max_grad_norm=0.75), 1e-5)


def test_the_numbers_are_the_accountants(report):
    assert report.epsilon == trained().accountant.get_epsilon(1e-5)
    assert report.rdp_epsilon == trained("rdp").accountant.get_epsilon(1e-5)
    assert 0.998 * report.epsilon < report.epsilon_lower_bound < report.epsilon
    assert [size for size, _ in report.attack] == [0.001, 0.01, 0.1]
    assert all(size < power < math.exp(report.epsilon) * size + 1e-5 for size, power in report.attack)
    assert report.warnings == report.broken_assumptions == ()


@pytest.mark.parametrize("render", [words, PrivacyReport.to_markdown, PrivacyReport._repr_markdown_])
def test_every_form_states_what_a_reviewer_needs(report, render):
    text = render(report)
    facts = [f"ε = {round_up(report.epsilon)} at δ = 1e-05 after 100 steps", "one row of the dataset", "add or remove"]
    facts += ["Poisson", "0.75 (flat)", "PLD", "the exact ε is from", "RDP", "μ-GDP", "0.1% false", "os-seeded"]
    facts += ["Tuning", "Preprocessing", "Losses", "dataset's size", "one term per record", ".item()", "numpy"]
    assert [fact for fact in facts if fact not in text] == []


def test_json_holds_the_whole_dict(report):
    assert json.loads(report.to_json()) == report.to_dict()
    assert report.to_dict()["settings"][0]["max_grad_norm"] == [0.75, 0.75]


@pytest.mark.parametrize(("value", "text"), [(2.38201, "2.383"), (0.1, "0.1"), (99999.5, "100000"), (0.0, "0")])
def test_printed_numbers_round_up(value, text):
    assert round_up(value) == text


def test_unamplified_steps_change_the_adjacency():
    report = PrivacyReport.from_ledger(trained(sampling="unamplified", sample_rate=1, dataset_size=None), 1e-5)
    assert report.adjacency == "zero-out"
    assert "Adding or removing a row is not covered" in words(report)
    assert report.mu == pytest.approx(10)


def test_warns_when_delta_reaches_one_over_the_dataset_size():
    with pytest.warns(PrivacyWarning, match="1/N"):
        assert "not below 1/N" in words(PrivacyReport.from_ledger(trained(), 1e-3))


def test_broken_assumptions_come_first_and_cannot_inject_markup():
    ledger = trained(noise_source="user-generator")
    ledger.note_broken("Layer <b>|x\x1b[2J was odd.")
    report = PrivacyReport.from_ledger(ledger, 1e-5)
    assert str(report).splitlines()[0].endswith("with broken assumptions")
    assert "\x1b" not in str(report) and "<b>" not in report.to_markdown()
    assert "guesses its seed" in words(report)


def test_imported_steps_are_marked_as_taken_on_trust():
    report = PrivacyReport.from_ledger(Ledger.from_state_dict({"history": [(1.25, 0.01, 7)], "mechanism": "rdp"}), 1e-5)
    assert "7 of the steps were imported" in words(report)
    assert "σ 1.25" in words(report)


def test_no_noise_is_reported_as_no_guarantee():
    report = PrivacyReport.from_ledger(trained(noise_multiplier=0), 1e-5)
    assert "ε = ∞" in str(report) and "no guarantee" in words(report)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["epsilon"] == "Infinity"
    with pytest.raises(DpgradError, match="infinite"):
        report.plot()


@pytest.mark.filterwarnings("error")
def test_a_run_without_steps_reports_zero():
    report = PrivacyReport.from_ledger(trained(steps=0), 1e-5)
    assert "ε = 0 at" in str(report)
    assert len(report.plot().axes) == 3


def test_the_plots_show_the_run(report):
    figure = report.plot()
    steps, epsilons = figure.axes[0].lines[0].get_data()
    assert (steps[0], epsilons[0], steps[-1], epsilons[-1]) == (0, 0, 100, report.epsilon)
    assert epsilons[8] == trained(steps=steps[8]).accountant.get_epsilon(1e-5)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_plotting_without_matplotlib_names_the_extra(report, monkeypatch):
    monkeypatch.delitem(sys.modules, "dpgrad.report.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(DpgradError, match=r"dpgrad\[plot\]"):
        report.plot()
