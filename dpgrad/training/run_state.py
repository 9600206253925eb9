"""The part of a run's state that is dpgrad's own: the ledger, σ, C, their schedules and the place in the epoch."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dpgrad._base.checks import finite_number
from dpgrad.accountants import Ledger
from dpgrad.accountants.durable import DurableLedger
from dpgrad.accountants.history import continues
from dpgrad.accountants.integrity import checksum
from dpgrad.distributed.ranks import ALONE
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.training.ledger_keeper import LedgerKeeper
from dpgrad.training.optimizer import DPOptimizer

FORMAT, VERSION = "dpgrad-checkpoint", 1
_SCHEDULED = {"noise_multiplier": "noise", "max_grad_norm": "grad_clip"}


@dataclass
class Run:
    """What tells an engine's history from any other."""

    name: str
    #: How often `make_private` has been called.
    rounds: int = 0
    #: How many of the ledger's steps came from a checkpoint.
    loaded_steps: int = 0
    #: How many steps the ledger has at the end of the epochs that `make_private_with_epsilon` chose σ for.
    planned_end: int | None = None


def check_format(state: Any, source: object) -> None:
    """Raise unless `state` is in a format that this version reads."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise InvalidArgumentError(
            f"{source} is not a dpgrad checkpoint. Load weights with module.load_state_dict, and an Opacus "
            "accountant's state with engine.ledger.load_state_dict."
        )
    if state.get("version") != VERSION:
        raise InvalidArgumentError(
            f"{source} has format version {state.get('version')!r}, and this dpgrad reads up to {VERSION}. "
            "Upgrade dpgrad."
        )


def _checked_ledger(state: Mapping[str, Any]) -> Ledger:
    expected = state["run"].get("ledger_checksum")  # dpgrad 0.1 wrote none.
    return Ledger.from_state_dict(state["ledger"] if expected is None else {**state["ledger"], "checksum": expected})


@dataclass
class RunState:
    """Takes and restores the state of one engine, and of one of its optimizers if given."""

    ledger: Ledger
    run: Run
    optimizer: DPOptimizer | None
    schedulers: dict[str, Any]

    def __post_init__(self) -> None:
        self.schedulers = {name: scheduler for name, scheduler in self.schedulers.items() if scheduler is not None}
        if self.optimizer is not None:
            keeper = getattr(self.optimizer, "_supervisor", None)
            if not isinstance(keeper, LedgerKeeper) or keeper.ledger is not self.ledger:
                raise InvalidArgumentError("optimizer must be the one that this engine's make_private returned.")
            self._loader = keeper.loader
            self.schedulers |= {_SCHEDULED[name]: each for name, each in self.optimizer._schedulers.items()}

    def _sampling(self) -> dict[str, Any]:
        """Return the settings without which a position in the epoch means nothing."""
        loader = self._loader
        return {"records": len(loader._pool), "sample_rate": loader.sample_rate, "steps": len(loader)}

    def _place(self) -> list[int]:
        ranks = ALONE if self.optimizer is None else self.optimizer._ranks
        return [ranks.rank, ranks.size]

    def state(self) -> dict[str, Any]:
        ledger = self.ledger.state_dict()
        durable_name = self.ledger.run_name if isinstance(self.ledger, DurableLedger) else None
        state = {
            "format": FORMAT,
            "version": VERSION,
            "run": {
                "name": durable_name or self.run.name,
                "rounds": self.run.rounds,
                "planned_end": self.run.planned_end,
                # For trainers' files and the user's own, which torch.load reads without checking.
                "ledger_checksum": checksum(ledger),
            },
            "ledger": ledger,
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.schedulers.items()},
            "private": None,
        }
        if self.optimizer is not None:
            seeded = self.optimizer._randomness.name == "user-generator"
            cuda = torch.cuda.get_rng_state_all() if seeded and torch.cuda.is_initialized() else []
            state["private"] = {
                "noise_multiplier": float(self.optimizer.noise_multiplier),
                "max_grad_norm": float(self.optimizer.max_grad_norm),
                "overflow_evidence": self.optimizer._overflows.evidence,
                "noise": self.optimizer._randomness.state_dict(),
                "sampling": self._sampling(),
                "position": self._loader._position(),
                "torch_random": [torch.get_rng_state(), *cuda] if seeded else [],
                "rank": self._place(),
            }
        return state

    def _restore(self, state: Mapping[str, Any], history: bool) -> None:
        """Load `state`. Without `history`, the ledger and the random streams go on from where they are."""
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(state["schedulers"][name])
        if self.optimizer is not None:
            private = state["private"]
            self.optimizer.noise_multiplier = finite_number("noise_multiplier", private["noise_multiplier"], zero=True)
            self.optimizer.max_grad_norm = finite_number("max_grad_norm", private["max_grad_norm"])
            self.optimizer._overflows.evidence = float(private["overflow_evidence"])
            if history:
                self.optimizer._randomness.load_state_dict(private["noise"])
                self._loader._seek(private["position"], private["sampling"] == self._sampling())
                # Another rank's state would give this one the same dropout masks.
                if private["torch_random"] and private["rank"] == self._place():
                    torch.set_rng_state(private["torch_random"][0])
                    torch.cuda.set_rng_state_all(private["torch_random"][1 : 1 + torch.cuda.device_count()])
        if history:
            if not isinstance(self.ledger, DurableLedger):  # That one cannot be rolled back, so it comes last.
                self.ledger.load_state_dict(state["ledger"])
            self.run.name = str(state["run"]["name"])
            self.run.rounds = max(int(state["run"]["rounds"]), self.run.rounds)

    def _takes_over(self, saved: Ledger, run_name: str) -> bool:
        """Return whether to go on from the saved place in the epoch, or raise if the two ledgers do not fit."""
        if isinstance(self.ledger, DurableLedger):
            self.ledger.check_related(saved, run_name)
            return not self.ledger.own_steps
        own, theirs = self.ledger.accountant, saved.accountant
        related = run_name == self.run.name
        untouched = own.steps == self.run.loaded_steps
        if untouched and (not own.steps or (related and continues(theirs.history, own.history))):
            return True
        if related and continues(own.history, theirs.history):
            return False
        raise DpgradError("This engine's ledger has steps that the checkpoint does not know of. Use a new engine.")

    def _join_file(self, ledger: DurableLedger, saved: Ledger, run_name: str) -> None:
        """Put the checkpoint's steps in the ledger's file, under the name that its run goes by."""
        if saved.accountant.steps and not ledger.accountant.steps:
            ledger.run_name = run_name
        ledger.load_state_dict(saved.state_dict())

    def _draw_afresh(self) -> None:
        """Keep the place in the epoch, but not its seeded draws, which the steps lost in a crash have used."""
        sampling = self._loader._randomness
        sampling.skip_steps(self.ledger.accountant.steps)
        self._loader._seek(self._loader._position() | {"stream": sampling.state_dict()}, True)

    def load(self, state: Mapping[str, Any], source: object) -> None:
        """Go on from `state`. If this raises, nothing has changed."""
        check_format(state, source)
        before = copy.deepcopy(self.state())
        history = False
        try:
            saved, run_name = _checked_ledger(state), str(state["run"]["name"])
            takes_over = self._takes_over(saved, run_name)
            if self.optimizer is not None:
                if state["private"] is None:
                    raise DpgradError("It was saved without an optimizer. Load it without one.")
                if unmatched := sorted(state["schedulers"].keys() ^ self.schedulers.keys()):
                    raise DpgradError(
                        f"Only one of the saved run and this one has a {unmatched[0]}_scheduler. Match them."
                    )
            history = takes_over
            self._restore(state, history)
        except Exception as error:
            self._restore(before, history)
            reason = (
                str(error) if isinstance(error, DpgradError) else f"It does not fit this model and optimizer: {error!r}"
            )
            raise InvalidArgumentError(f"Cannot load {source}. {reason}") from error
        if isinstance(self.ledger, DurableLedger):
            self._join_file(self.ledger, saved, run_name)
        if history:
            self.run.loaded_steps = saved.accountant.steps
            if self.optimizer is not None and self.ledger.accountant.steps > saved.accountant.steps:
                self._draw_afresh()
        if self.optimizer is not None:
            self.optimizer._abandon()
            self.optimizer.zero_grad()
