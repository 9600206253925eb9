"""A ledger that is on disk before each step's weights change, so that no crash can forget a step."""

import contextlib
import multiprocessing.util
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpgrad.accountants.accountant import Accountant
from dpgrad.accountants.budget import UNLIMITED, Budget
from dpgrad.accountants.history import covers
from dpgrad.accountants.ledger import Ledger
from dpgrad.accountants.ledger_file import LedgerFile
from dpgrad.accountants.reservations import Reservations
from dpgrad.accountants.settings import Setting
from dpgrad.errors import DpgradError, InvalidArgumentError

#: Runs an action on every rank, and raises on all of them if it fails on one.
Together = Callable[[Callable[[], None]], None]

# The ledger that last locked each path in this process. A notebook's old engine is often still alive.
_WRITERS: "weakref.WeakValueDictionary[Path, DurableLedger]" = weakref.WeakValueDictionary()


def _alone(action: Callable[[], None]) -> None:
    action()


class DurableLedger(Ledger):
    """A ledger that carries on from the file at `path`, and whose steps are never fewer there than here.

    The file is an ordinary ledger, which may also count reserved steps. This object counts only those really taken,
    so a budget never sees its own reservations. What is spent never goes down, whatever is loaded.
    """

    def __init__(self, accountant: Accountant, path: str | os.PathLike[str], budget: Budget | None) -> None:
        super().__init__(accountant)
        #: The name in this ledger's checkpoints. None for a file that `Ledger.save` wrote, which may be any run's.
        self.run_name: str | None = uuid.uuid4().hex
        #: How many steps this object has been charged.
        self.own_steps = 0
        self._budget = budget
        self._reservations = Reservations()
        self._write_seconds = 0.0
        #: Whether there is something besides steps under a reservation that the file lacks.
        self._unsaved = False
        #: Held during a charge, so that no signal handler or thread settles the file without that step.
        self._busy = threading.Lock()
        self._writes = True
        self._together: Together = _alone
        self._watch_accountant()
        # No lock yet: every rank builds an engine, and it is not known which of them will write.
        self._file = LedgerFile(path)
        if (writer := _WRITERS.get(self._file.path)) is not None:
            writer.settle()
        self._catch_up()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reservations": Reservations(), "_together": _alone, "_busy": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _busy=threading.Lock())

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Ledger:
        return Ledger.from_state_dict(state_dict)

    def open(self, writes: bool, together: Together) -> None:
        """Get ready to train. The one rank that `writes` locks the file, and takes in what was added to it."""
        self._writes, self._together = writes, together

        def take_over() -> None:
            if not writes:
                return
            self._lock()
            try:
                self._catch_up()
                self._write()
            except BaseException:
                self._file.unlock()
                raise

        together(take_over)
        # What another rank read earlier may have included steps that have been given back since.
        together(lambda: None if writes else self._catch_up())

    def settle(self) -> None:
        """Make the file say exactly what is here. If that fails, it still counts every step, and the next retries."""
        out_of_date = self._unsaved or self._reservations.held or self._changed_directly()
        if out_of_date and not self._busy.locked():
            with self._busy, contextlib.suppress(DpgradError):
                self._write_exactly()

    def close(self) -> None:
        """Give back the reserved steps, and let another process have the file."""
        if self._file.locked:
            self.settle()
            self._reservations.hold([])
            self._file.unlock()

    def note_broken(self, text: str) -> None:
        if text not in self.broken:
            super().note_broken(text)
            self._unsaved = True
            self.settle()

    def state_dict(self) -> dict[str, Any]:
        # So that the file's history always begins with that of a checkpoint.
        self.settle()
        return super().state_dict()

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(os.path.realpath(path)) == self._file.path:
            self._write_exactly()
        else:
            super().save(path)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take in a later state of this ledger. An earlier one leaves the steps as they are, and any other raises."""
        self._absorb(Ledger.from_state_dict(state_dict))
        self._unsaved = True
        self.settle()

    def check_related(self, other: Ledger, run_name: str | None) -> None:
        """Raise unless the steps of `other`, from the run `run_name`, are all here, or include all that are."""
        own, theirs = self.accountant.history, other.accountant.history
        # Two runs with the same settings have like histories, but each has spent its own steps.
        same_run = None in (run_name, self.run_name) or run_name == self.run_name
        if own and theirs and not (same_run and (covers(own, theirs) or covers(theirs, own))):
            raise InvalidArgumentError(
                f"It and the ledger {self._file.path} each have steps that the other does not know of. "
                "Use the ledger_path that it was trained with, or a new one."
            )

    def _charge(self, setting: Setting) -> None:
        with self._busy:
            self._together(lambda: self._put_on_disk(setting))
            super()._charge(setting)
            self.own_steps += 1
            self._unsaved = False
            self._reservations.note_taken(setting)
            self._watch_accountant()

    def _put_on_disk(self, step: Setting) -> None:
        if not self._writes:
            return
        up_to_date = self._file.locked and not self._unsaved and not self._changed_directly()
        if up_to_date and self._reservations.use(step):
            return
        started, allowance = time.perf_counter(), UNLIMITED
        if self._budget is not None:  # Even after a crash, the file must show an ε within the budget.
            allowance = self._budget._allowance(self.accountant, step.noise_multiplier[0], step.sample_rate[0])
        reserved = self._reservations.plan(step, self._write_seconds, allowance)
        was_locked = self._file.locked
        try:
            self._lock()
            self._write(step, *reserved)
        except BaseException:
            if not was_locked:
                self._file.unlock()
            raise
        self._reservations.hold(reserved)
        self._write_seconds = time.perf_counter() - started

    def _write_exactly(self) -> None:
        if not self._writes:
            return
        was_locked = self._file.locked
        try:
            self._lock()
            self._write()
        finally:
            if not was_locked:
                self._file.unlock()

    def _write(self, *ahead: Setting) -> None:
        """Put this ledger on disk, with the steps `ahead` added."""
        self._keep_history()
        # Wherever this is cut short, the next step finds no reservation and writes again.
        self._reservations.hold([])
        self._unsaved = True
        copy = Ledger(type(self.accountant)())
        copy._copy_from(self)
        for setting in ahead:
            copy._charge(setting)
        self._file.write(copy.state_dict() | {"run": self.run_name})
        self._unsaved = bool(ahead)
        self._watch_accountant()

    def _lock(self) -> None:
        if self._file.locked:
            return
        if (writer := _WRITERS.get(self._file.path)) is not None:
            writer.close()
        self._reservations.hold([])
        self._file.lock()
        _WRITERS[self._file.path] = self
        # Unlike atexit, this also runs when a child of multiprocessing ends.
        multiprocessing.util.Finalize(self, _close, args=(weakref.ref(self),), exitpriority=0)

    def _catch_up(self) -> None:
        """Take in what the file holds now."""
        found = self._file.read()
        if found is None:
            return
        saved, state = found
        if self.own_steps or self._unsaved or self._changed_directly():
            try:
                self._absorb(saved)
            except InvalidArgumentError as error:
                raise DpgradError(f"This engine cannot go on. {error}") from None
        else:
            self._copy_from(saved)  # This may be fewer steps, if another process has given back its reserved ones.
            self._watch_accountant()
        if saved.accountant.steps or (state.get("run") and not self.accountant.steps):
            self.run_name = state.get("run")
        self._file.mark_seen(saved)

    def _absorb(self, other: Ledger) -> None:
        self._keep_history()
        self.check_related(other, None)
        broken = other._broken | self._broken
        trained_with = list(dict.fromkeys([*self._trained_with, *other._trained_with]))
        if not covers(self.accountant.history, other.accountant.history):
            self._copy_from(other)
            self._watch_accountant()
        self._broken, self._trained_with = broken, trained_with

    def _watch_accountant(self) -> None:
        self._known_rows, self._known_steps = self.accountant._rows, self.accountant.steps

    def _changed_directly(self) -> bool:
        """Return whether the accountant has been given steps or a history behind this ledger's back."""
        return self.accountant._rows is not self._known_rows or self.accountant.steps != self._known_steps

    def _keep_history(self) -> None:
        """Undo, and refuse, a replacement of the accountant's history that has lost steps."""
        if self.accountant._rows is not self._known_rows and not covers(self.accountant._rows, self._known_rows):
            self.accountant.history = self._known_rows
            self._watch_accountant()
            raise DpgradError(
                f"The accountant was given a history that lacks steps of the ledger {self._file.path}, and they stay "
                "spent, so it has been put back. Load a saved history with engine.ledger.load_state_dict instead."
            )


def _close(reference: "weakref.ref[DurableLedger]") -> None:
    if (ledger := reference()) is not None:
        ledger.close()
