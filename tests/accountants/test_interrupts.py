"""After Ctrl-C at any line of a charge, the step is in the ledger either whole or not at all."""

import itertools
import linecache
import sys
from pathlib import Path

import pytest

from dpgrad import accountants
from dpgrad.accountants import Ledger, RDPAccountant, accountant, reservations
from dpgrad.accountants.durable import DurableLedger
from dpgrad.accountants.events import PoissonGaussian
from dpgrad.accountants.history import covers
from tests.accountants.test_events import EVENT, FULL_BATCH, record

WATCHED = {
    str(Path(accountants.__file__).with_name(name))
    for name in ("accountant.py", "ledger.py", "durable.py", "ledger_file.py", "reservations.py")
}

every_step = pytest.mark.parametrize(
    "step",
    [{"event": EVENT}, {"event": PoissonGaussian(0.5, 0.01)}, {"event": FULL_BATCH, "sampling": "unamplified"}],
    ids=["same row", "new row", "new setting"],
)


def interrupted(ledger, step, at):
    """Record `step`, with Ctrl-C before the line number `at` that runs. Return whether there were so many lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in WATCHED:
            return None
        # A tracer can raise between a `with` block and its exit, where Python handles no signal.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not is_with and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        record(ledger, **step)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


def after_three_steps(ledger):
    return record(record(record(ledger)))


def whole_states(step):
    """Return the states of a ledger without and with `step`."""
    ledger = after_three_steps(Ledger(RDPAccountant()))
    return [ledger.state_dict(), record(ledger, **step).state_dict()]


@every_step
@pytest.mark.parametrize("max_rows", [1, accountant.MAX_ROWS], ids=["compacting", "short"])
def test_interrupted_step_is_recorded_whole_or_not_at_all(step, max_rows, monkeypatch):
    monkeypatch.setattr(accountant, "MAX_ROWS", max_rows)
    states, outcomes = whole_states(step), set()
    for line in itertools.count():
        ledger = after_three_steps(Ledger(RDPAccountant()))
        if not interrupted(ledger, step, line):
            break
        assert ledger.accountant.steps in (3, 4)
        assert ledger.state_dict() == states[ledger.accountant.steps - 3]
        outcomes.add(ledger.accountant.steps)
    assert outcomes == {3, 4}


@every_step
def test_file_has_every_step_after_an_interrupt_and_training_goes_on(step, tmp_path, monkeypatch):
    monkeypatch.setattr(reservations, "_TRAINING_PER_WRITE", 1e9)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    states = whole_states(step)
    for line in itertools.count():
        path = tmp_path / f"{line}.json"
        ledger = after_three_steps(DurableLedger(RDPAccountant(), path, None))
        if not interrupted(ledger, step, line):
            break
        assert covers(Ledger.load(path).accountant.history, ledger.accountant.history)
        assert Ledger.state_dict(ledger) == states[ledger.accountant.steps - 3]  # without settling the file
        record(ledger)
        assert covers(Ledger.load(path).accountant.history, ledger.accountant.history)
        ledger.close()
        assert Ledger.load(path).state_dict() == ledger.state_dict()
    assert line > 50
