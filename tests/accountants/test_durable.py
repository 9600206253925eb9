import copy
import gc
import os
import pickle
import shutil

import pytest

from dpgrad import BudgetExceededError, DpgradError
from dpgrad.accountants import Budget, Ledger, RDPAccountant, get_steps, reservations
from dpgrad.accountants.durable import DurableLedger
from dpgrad.accountants.history import covers
from tests.accountants.test_ledger import FIXTURE, STEP


@pytest.fixture(autouse=True)
def slow_disk(monkeypatch):
    """Reserve as much as is allowed, whatever this disk's speed."""
    monkeypatch.setattr(reservations, "_TRAINING_PER_WRITE", 1e9)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


@pytest.fixture
def writes(monkeypatch):
    found, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *names: (found.append(names), replace(*names)))
    return found


def opened(path, budget=None):
    return DurableLedger(RDPAccountant(), path, budget)


def charge(ledger, steps=1, **changes):
    for _ in range(steps):
        ledger.record(**STEP | changes)
    return ledger


def on_disk(path):
    return Ledger.load(path).accountant


def disk_full(descriptor):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    "changes",
    [
        lambda step: {},
        lambda step: {"noise_multiplier": 2 * 0.999**step},
        lambda step: {"noise_multiplier": 1.001**step, "max_grad_norm": 1 + step},
        lambda step: {"noise_multiplier": 1 + step % 2, "dataset_size": 1000 + step % 2},
        lambda step: {"noise_multiplier": 0.5} if step == 100 else {},
        lambda step: {"sampling": "unamplified", "sample_rate": 1} if step == 100 else {},
    ],
    ids=["constant", "falling", "rising", "two optimizers", "one low σ", "one unamplified"],
)
def test_file_always_has_every_step_and_little_more_with_few_writes(path, writes, changes):
    ledger = opened(path)
    for step in range(300):
        charge(ledger, **changes(step))
        saved, own = on_disk(path), ledger.accountant
        assert own.steps == step + 1 <= saved.steps <= 1.5 * own.steps + 1
        if step % 20 == 0:
            assert own.get_epsilon(1e-5) <= saved.get_epsilon(1e-5) <= 1.5 * own.get_epsilon(1e-5)
    assert len(writes) < 30
    ledger.close()
    assert Ledger.load(path).state_dict() == ledger.state_dict()


def test_step_with_less_noise_than_was_reserved_is_written(path):
    ledger = charge(charge(opened(path), 50), noise_multiplier=0.99)
    assert covers(on_disk(path).history, ledger.accountant.history)


def test_slow_steps_reserve_nothing(path, monkeypatch):
    monkeypatch.setattr(reservations, "_TRAINING_PER_WRITE", 1e-9)
    ledger = opened(path)
    assert [charge(ledger) and on_disk(path).steps for _ in range(8)] == list(range(1, 9))


def test_reservations_neither_refuse_a_step_that_fits_nor_exceed_the_budget(path):
    budget, step = Budget(1.5, 1e-5), {"noise_multiplier": 1.0, "sample_rate": 0.01}
    ledger, most_on_disk = opened(path, budget), 0
    with pytest.raises(BudgetExceededError):
        while True:
            budget.check(ledger.accountant, **step)
            charge(ledger)
            most_on_disk = max(most_on_disk, on_disk(path).steps)
    fitting = get_steps(target_epsilon=1.5, target_delta=1e-5, accountant="rdp", **step)
    assert ledger.accountant.steps == most_on_disk == fitting > 100


def test_reserved_steps_come_back_when_the_ledger_is_freed(path):
    ledger = charge(opened(path), 22)
    assert on_disk(path).steps > 22
    del ledger
    gc.collect()
    assert on_disk(path).steps == 22


def test_failed_write_changes_nothing_and_the_next_one_goes_on(path, monkeypatch):
    ledger = charge(opened(path), 3)
    before = ledger.state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        with pytest.raises(DpgradError, match="No space left"):
            charge(ledger)
        assert ledger.state_dict() == Ledger.load(path).state_dict() == before
    assert charge(ledger).accountant.steps == 4 <= on_disk(path).steps


def test_broken_assumption_is_on_disk_before_the_next_step(path, monkeypatch):
    ledger = charge(opened(path), 22)
    ledger.note_broken("First.")
    assert Ledger.load(path).broken == ["First."]
    charge(ledger)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        ledger.note_broken("Second.")
    charge(ledger)
    assert Ledger.load(path).broken == opened(path).broken == ["First.", "Second."]


@pytest.mark.parametrize("contents", [b"", b"{", b"{}", FIXTURE.read_bytes().replace(b"[[1.1", b"[[9.1")])
def test_damaged_file_is_refused_and_left_alone(path, contents):
    path.write_bytes(contents)
    with pytest.raises(DpgradError, match=r"ledger\.json"):
        opened(path)
    assert path.read_bytes() == contents


def test_path_that_cannot_hold_a_ledger_is_refused(tmp_path):
    for path, cause in [(tmp_path / "no" / "file", "does not exist"), (tmp_path, "regular file"), (3, "must be")]:
        with pytest.raises(DpgradError, match=cause):
            opened(path)


def test_first_format_is_carried_on(path):
    shutil.copy(FIXTURE, path)
    charge(opened(path)).close()
    assert on_disk(path).history == [*on_disk(FIXTURE).history, (1.0, 0.01, 1)]
    assert Ledger.load(path).broken == Ledger.load(FIXTURE).broken


def test_relative_path_stays_put_after_chdir(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    ledger = opened(path.name)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    charge(ledger)
    assert (on_disk(path).steps, os.listdir()) == (1, [])


@pytest.mark.parametrize(
    "second", [lambda old: opened(old._file.path), copy.deepcopy, lambda old: pickle.loads(pickle.dumps(old))]
)
def test_of_two_ledgers_in_a_process_only_the_one_that_is_up_to_date_goes_on(path, second):
    old = charge(opened(path), 22)
    old.settle()
    new = charge(second(old), 5)
    with pytest.raises(DpgradError, match="Another engine"):
        charge(old)
    charge(new).close()
    old.close()
    assert on_disk(path).steps == 28


def test_ledger_that_only_looks_gets_exact_steps_and_does_not_stop_training(path):
    training = charge(opened(path), 22)
    assert opened(path).accountant.steps == 22
    assert charge(training).accountant.steps == 23 <= on_disk(path).steps


def test_imported_history_is_kept_once_and_nothing_loaded_lowers_it(path):
    imported = {"history": [(1.3, 0.02, 70)], "mechanism": "prv"}
    opened(path).load_state_dict(imported)
    ledger = charge(opened(path), 2)
    ledger.load_state_dict(imported)
    with pytest.raises(DpgradError, match="each have steps"):
        ledger.load_state_dict({"history": [(5.0, 0.02, 100)], "mechanism": "prv"})
    ledger.accountant.load_state_dict(imported)
    with pytest.raises(DpgradError, match="put back"):
        charge(ledger)
    assert ledger.accountant.history == on_disk(path).history == [(1.3, 0.02, 70), (1.0, 0.01, 2)]


def test_steps_given_straight_to_the_accountant_are_written_with_the_next(path):
    ledger = charge(opened(path), 22)
    ledger.accountant.step(noise_multiplier=1.0, sample_rate=0.01, steps=500)
    charge(ledger)
    assert on_disk(path).steps >= 523
