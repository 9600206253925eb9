"""Accountants, budgets and ledgers take the events that they can account for, and refuse all others."""

import dataclasses
import math

import numpy as np
import pytest

from dpgrad import BudgetExceededError, DpgradError
from dpgrad.accountants import Budget, GDPAccountant, Ledger, PLDAccountant, RDPAccountant, get_steps, reservations
from dpgrad.accountants.durable import DurableLedger
from dpgrad.accountants.events import RECORD, Adjacency, PoissonGaussian
from dpgrad.report import PrivacyReport
from tests.accountants.oracles import filled
from tests.accountants.test_ledger import FIXTURE, STEP

EVENT = PoissonGaussian(STEP["noise_multiplier"], STEP["sample_rate"])
FULL_BATCH = PoissonGaussian(8.0, 1.0)
FACTS = {name: value for name, value in STEP.items() if name not in ("noise_multiplier", "sample_rate")}


@dataclasses.dataclass(frozen=True)
class Subclass(PoissonGaussian):
    pass


@dataclasses.dataclass(frozen=True)
class LookAlike:
    sigma: float
    q: float


class ClaimsEverything(RDPAccountant):
    def supports(self, event):
        return True


class FullBatchOnly(RDPAccountant):
    def supports(self, event):
        return super().supports(event) and event.q == 1


every_kind = pytest.mark.parametrize("kind", [PLDAccountant, RDPAccountant, GDPAccountant])
foreign_events = pytest.mark.parametrize("event", [Subclass(1.0, 0.01), LookAlike(1.0, 0.01), (1.0, 0.01), None])


def record(ledger, event=EVENT, **changes):
    ledger.record_event(event, **{"unit": RECORD, "adjacency": Adjacency.ADD_OR_REMOVE} | FACTS | changes)
    return ledger


@pytest.fixture(params=["in memory", "durable"])
def ledger(request, tmp_path):
    if request.param == "durable":
        return DurableLedger(RDPAccountant(), tmp_path / "ledger.json", None)
    return Ledger(RDPAccountant())


def test_event_is_an_immutable_value():
    sigma = np.array(1.5)
    event = PoissonGaussian(sigma, 1)
    sigma[...] = 9
    assert {event} == {PoissonGaussian(1.5, 1.0)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.sigma = 9


@pytest.mark.parametrize(("sigma", "q"), [(-1, 0.1), (math.inf, 0.1), (True, 0.1), ("1", 0.1), (1, 1.5), (1, math.nan)])
def test_event_with_a_bad_number_is_refused(sigma, q):
    with pytest.raises(DpgradError, match="must be"):
        PoissonGaussian(sigma, q)


@every_kind
def test_events_and_history_are_two_views_of_the_same_steps(kind):
    accountant = kind()
    assert accountant.supports(EVENT)
    accountant.compose(EVENT)
    accountant.compose(EVENT, 4)
    accountant.compose(PoissonGaussian(0, 1), 0)
    accountant.step(noise_multiplier=8, sample_rate=1, steps=2)
    events = accountant.events
    assert accountant.history == [(1.0, 0.01, 5), (8.0, 1.0, 2)]
    assert accountant.get_epsilon(1e-5) == filled(kind, accountant.history).get_epsilon(1e-5)
    accountant.compose(FULL_BATCH)
    assert events == ((EVENT, 5), (FULL_BATCH, 2))
    assert accountant.events == ((EVENT, 5), (FULL_BATCH, 3))


@pytest.mark.parametrize("count", [-1, 1.5, True, None])
def test_bad_count_is_refused(count):
    accountant = RDPAccountant()
    with pytest.raises(DpgradError, match="count"):
        accountant.compose(EVENT, count)
    assert accountant.events == ()


@every_kind
@foreign_events
def test_accountant_refuses_an_unsupported_event(kind, event):
    accountant = filled(kind, [(2, 0.5, 4)])
    assert not accountant.supports(event)
    with pytest.raises(DpgradError, match=f"{kind.__name__} does not support"):
        accountant.compose(event)
    assert (accountant.history, accountant.steps) == ([(2, 0.5, 4)], 4)


@foreign_events
@pytest.mark.parametrize("kind", [RDPAccountant, ClaimsEverything])
def test_foreign_event_is_never_taken_for_a_poisson_one(kind, event):
    ledger, budget = Ledger(kind()), Budget(2, 1e-5)
    budget.check_event(ledger.accountant, EVENT)
    with pytest.raises(DpgradError, match="does not support"):
        budget.check_event(ledger.accountant, event)
    with pytest.raises(DpgradError, match="does not support"):
        ledger.accountant.compose(event)
    with pytest.raises(DpgradError, match="does not support"):
        record(ledger, event)
    assert ledger.state_dict() == Ledger(kind()).state_dict()


def test_accountant_that_supports_less_refuses_the_rest_before_anything_is_written(tmp_path):
    ledger = DurableLedger(FullBatchOnly(), tmp_path / "ledger.json", None)
    for charge in (
        lambda: record(ledger),
        lambda: ledger.record(**STEP),
        lambda: ledger.accountant.step(noise_multiplier=1, sample_rate=0.01),
        lambda: Budget(2, 1e-5).check_event(ledger.accountant, EVENT),
    ):
        with pytest.raises(DpgradError, match="FullBatchOnly does not support"):
            charge()
    assert not list(tmp_path.iterdir())
    assert record(ledger, FULL_BATCH).events == ((FULL_BATCH, 1),)


def test_subclass_that_overrides_step_sees_every_step_once():
    seen = []

    class Logging(RDPAccountant):
        def step(self, *, noise_multiplier, sample_rate):
            seen.append((noise_multiplier, sample_rate))
            super().step(noise_multiplier=noise_multiplier, sample_rate=sample_rate)

    ledger = record(Ledger(Logging()))
    ledger.record(**STEP)
    ledger.accountant.compose(EVENT)
    assert seen == [(1.0, 0.01)] * 3
    assert ledger.events == ((EVENT, 3),)


def test_budget_allows_exactly_the_events_that_fit():
    accountant, budget = RDPAccountant(), Budget(1.5, 1e-5)
    with pytest.raises(BudgetExceededError):
        while True:
            budget.check_event(accountant, EVENT)
            accountant.compose(EVENT)
    step = {"noise_multiplier": EVENT.sigma, "sample_rate": EVENT.q}
    assert accountant.steps == get_steps(target_epsilon=1.5, target_delta=1e-5, accountant="rdp", **step)


def test_recording_an_event_saves_what_record_does(ledger):
    by_numbers = Ledger(RDPAccountant())
    by_numbers.record(**STEP)
    assert record(ledger).state_dict() == by_numbers.state_dict()
    assert (ledger.unit, ledger.adjacency, ledger.events) == (RECORD, Adjacency.ADD_OR_REMOVE, ((EVENT, 1),))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unit": "user"}, "privacy unit is 'user'"),
        ({"adjacency": Adjacency.ZERO_OUT}, "adjacency"),
        ({"adjacency": "replace-one"}, "adjacency"),
        ({"event": LookAlike(1.0, 0.01)}, "does not support"),
        ({"sampling": "unamplified"}, "must be 1"),
    ],
)
def test_step_that_the_ledger_cannot_state_changes_nothing(ledger, tmp_path, changes, message):
    state = record(ledger).state_dict()
    files = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    with pytest.raises(DpgradError, match=message):
        record(ledger, **changes)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.json")} == files
    assert ledger.state_dict() == state


@pytest.mark.parametrize("name", ["unit", "adjacency", "events"])
def test_ledger_cannot_be_given_what_its_file_would_drop(ledger, name):
    with pytest.raises(AttributeError):
        setattr(ledger, name, "user")


@pytest.mark.parametrize("stated", list(Adjacency))
def test_one_unamplified_step_makes_the_ledger_and_its_report_zero_out(ledger, stated):
    record(ledger)
    record(ledger, FULL_BATCH, sampling="unamplified", adjacency=stated)
    record(ledger, adjacency=stated)
    assert ledger.adjacency is Ledger.from_state_dict(ledger.state_dict()).adjacency is Adjacency.ZERO_OUT
    assert PrivacyReport.from_ledger(ledger, 1e-5).adjacency == "zero-out"


def test_first_format_holds_poisson_events_about_records():
    ledger, q = Ledger.load(FIXTURE), 256 / 60000
    assert ledger.events == ((PoissonGaussian(1.1, q), 705), (PoissonGaussian(0.9, q), 470), (FULL_BATCH, 2))
    assert ledger.unit == RECORD


def test_durable_ledger_has_each_event_on_disk_and_reserves_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(reservations, "_TRAINING_PER_WRITE", 1e9)
    by_event, by_numbers = (DurableLedger(RDPAccountant(), tmp_path / name, None) for name in ("events", "numbers"))
    for step in range(1, 23):
        record(by_event)
        by_numbers.record(**STEP)
        on_disk = Ledger.load(tmp_path / "events")
        assert on_disk.state_dict() == Ledger.load(tmp_path / "numbers").state_dict()
        assert on_disk.accountant.steps >= step
    assert on_disk.accountant.steps > 22
