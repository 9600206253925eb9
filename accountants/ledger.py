"""The record of what training released, and its file format."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import dpgrad
from dpgrad.accountants.accountant import Accountant, copy_history, current_state, require_support
from dpgrad.accountants.events import RECORD, Adjacency, Event, PoissonGaussian, require_poisson_gaussian
from dpgrad.accountants.files import write_atomically
from dpgrad.accountants.integrity import checksum, contradiction
from dpgrad.accountants.ledger_json import encode, read_file, without_repeats
from dpgrad.accountants.migrations import Migration, upgrade
from dpgrad.accountants.registry import create_accountant
from dpgrad.accountants.settings import Setting, check_setting, check_text
from dpgrad.errors import InvalidArgumentError

_FORMAT, _VERSION = "dpgrad-ledger", 1
_MIGRATIONS: dict[int, Migration] = {}
_REPLACED = (
    "The accountant's history was replaced after steps had been recorded, so ε may leave those steps out. "
    "Import a history before training."
)


class Ledger:
    """An accountant, with the facts about its steps that a privacy report states. It holds nothing about the data."""

    def __init__(self, accountant: Accountant) -> None:
        if not isinstance(accountant, Accountant):
            raise InvalidArgumentError(
                f"Ledger takes an accountant, not {accountant!r:.60}. Pass create_accountant('pld'), for example."
            )
        self.accountant = accountant
        self._settings: dict[tuple[Any, ...], Setting] = {}
        self._broken: dict[str, None] = {}  # an ordered set
        self._trained_with: list[str] = []

    @property
    def broken(self) -> list[str]:
        """The assumptions that were broken, oldest first."""
        return list(self._broken)

    @property
    def unit(self) -> str:
        """What the guarantee protects: "record", the only privacy unit that a ledger's file can state."""
        return RECORD

    @property
    def adjacency(self) -> Adjacency:
        """The adjacency for which all steps so far hold: add-or-remove, or zero-out once a step is unamplified."""
        if any(setting.sampling == "unamplified" for setting in self._settings.values()):
            return Adjacency.ZERO_OUT
        return Adjacency.ADD_OR_REMOVE

    @property
    def events(self) -> tuple[tuple[Event, int], ...]:
        """The accountant's (event, count) pairs, oldest first."""
        return self.accountant.events

    def record_event(
        self,
        event: Event,
        *,
        unit: str,
        adjacency: Adjacency,
        max_grad_norm: float,
        sampling: str,
        dataset_size: int | None,
        batch_size: int | None,
        clipping: str,
        noise_source: str,
    ) -> None:
        """Charge one released step to the accountant. After Ctrl-C, it is recorded either whole or not at all.

        Args:
            event: What the step released. It must include the cost of everything that the step released.
            unit: The privacy unit that `event` is stated for. It must be the ledger's.
            adjacency: The adjacency that `event` is stated for. It must be the ledger's once this step is in it, or
                add-or-remove, which implies zero-out.
            max_grad_norm: As in `record`.
            sampling: As in `record`.
            dataset_size: As in `record`.
            batch_size: As in `record`.
            clipping: As in `record`.
            noise_source: As in `record`.

        Raises:
            DpgradError: If the accountant does not support the event, the ledger's file could not hold it, the unit
                or the adjacency does not fit, or an argument is bad. Nothing is recorded.
        """
        require_support(self.accountant, event)
        require_poisson_gaussian(event, "A ledger's file format")
        self._require_unit(unit)
        self._require_adjacency(adjacency, sampling)
        # Through `record`, so that code that overrides or wraps it sees every step.
        self.record(
            noise_multiplier=event.sigma,
            sample_rate=event.q,
            max_grad_norm=max_grad_norm,
            sampling=sampling,
            dataset_size=dataset_size,
            batch_size=batch_size,
            clipping=clipping,
            noise_source=noise_source,
        )

    def _require_unit(self, unit: str) -> None:
        if unit != self.unit:
            raise InvalidArgumentError(
                f"The step's privacy unit is {unit!r:.60} and the ledger's is {self.unit!r}. Guarantees for different "
                "units do not compose, so the step was not recorded. State its event for the ledger's unit."
            )

    def _require_adjacency(self, adjacency: Adjacency, sampling: str) -> None:
        if adjacency is Adjacency.ADD_OR_REMOVE:
            return
        # A ledger's file has no field for the adjacency. It is zero-out exactly if a step is unamplified.
        own = Adjacency.ZERO_OUT if sampling == "unamplified" else self.adjacency
        if adjacency is not own:
            raise InvalidArgumentError(
                f"The step's adjacency is {adjacency!r:.60} and the ledger's is {own!r}. Guarantees for different "
                "adjacencies do not compose, so the step was not recorded. State its event for the ledger's adjacency."
            )

    def record(
        self,
        *,
        noise_multiplier: float,
        sample_rate: float,
        max_grad_norm: float,
        sampling: str,
        dataset_size: int | None,
        batch_size: int | None,
        clipping: str,
        noise_source: str,
    ) -> None:
        """Charge one released step to the accountant. Bad arguments change nothing.

        `sampling` is "poisson", or "unamplified" with a `sample_rate` of 1. `noise_source` is "os-seeded",
        "user-generator" or "secure". `noise_multiplier` must include the cost of anything else the step released.
        """
        setting = check_setting(
            {
                "sampling": sampling,
                "clipping": clipping,
                "noise_source": noise_source,
                "dataset_size": dataset_size,
                "steps": 1,
                "noise_multiplier": (noise_multiplier,) * 2,
                "sample_rate": (sample_rate,) * 2,
                "max_grad_norm": (max_grad_norm,) * 2,
                "batch_size": None if batch_size is None else (batch_size,) * 2,
            }
        )
        require_support(self.accountant, PoissonGaussian(noise_multiplier, sample_rate))
        self._charge(setting)

    def _charge(self, setting: Setting) -> None:
        """Add the steps of `setting`, which has one σ and one q."""
        event = PoissonGaussian(setting.noise_multiplier[0], setting.sample_rate[0])
        earlier = self._settings.get(setting.key)
        joined = earlier.joined(setting) if earlier else setting
        steps_before = self.accountant.steps
        try:
            self.accountant.compose(event, setting.steps)
            self._describe(joined)
        except BaseException:
            # After Ctrl-C, the steps may be in the accountant and not yet in the settings.
            if self.accountant.steps != steps_before:
                self._describe(joined)
            raise

    def _describe(self, setting: Setting) -> None:
        """Store `setting` and the versions of the software. Doing so twice changes nothing."""
        self._settings[setting.key] = setting
        # Importing torch here would slow every budget query; if it trains, it is loaded already.
        torch_version = getattr(sys.modules.get("torch"), "__version__", None)
        software = f"dpgrad {dpgrad.__version__}" + (f" with torch {torch_version}" if torch_version else "")
        if software not in self._trained_with:
            self._trained_with.append(software)

    def note_broken(self, text: str) -> None:
        """Record, once, that an assumption of the guarantee was broken. The report lists it."""
        self._broken[check_text("A broken assumption", text)] = None

    def state_dict(self) -> dict[str, Any]:
        """Return the ledger in plain types, for JSON or `torch.load(weights_only=True)`."""
        settings, broken = list(self._settings.values()), self._broken
        if contradiction(settings, self.accountant.history):
            # Saved as it is, the ledger would be refused as damaged, and a checkpoint's weights with it.
            settings, broken = [], broken | {_REPLACED: None}
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "trained_with": list(self._trained_with),
            "settings": [
                {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(setting).items()}
                for setting in settings
            ],
            "broken": list(broken),
            "accountant": self.accountant.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the contents by a ledger's state, or by the history in a dpgrad or Opacus accountant's state.

        The accountant object stays, whichever kind wrote the state. A bad state changes nothing.
        """
        self._copy_from(Ledger.from_state_dict(state_dict))

    def _copy_from(self, other: "Ledger") -> None:
        copy_history(other.accountant, self.accountant)
        self._settings, self._broken = dict(other._settings), dict(other._broken)
        self._trained_with = list(other._trained_with)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> "Ledger":
        """Return a new ledger from what `load_state_dict` takes, with the kind of accountant that the state names."""
        if isinstance(state_dict, Mapping) and "format" not in state_dict and "mechanism" in state_dict:
            return cls(_read_accountant(state_dict))
        if not isinstance(state_dict, Mapping) or state_dict.get("format") != _FORMAT:
            raise InvalidArgumentError(
                "This is not a dpgrad ledger. Pass one that Ledger.save or Ledger.state_dict wrote, "
                "or an Opacus accountant's state."
            )
        state = upgrade("ledger", state_dict, newest=_VERSION, steps=_MIGRATIONS)
        try:
            ledger = cls(_read_accountant(state.get("accountant")))
            for entry in _list_at(state, "settings"):
                _add(ledger._settings, check_setting(entry))
            for text in _list_at(state, "broken"):
                ledger.note_broken(text)
            ledger._trained_with = [check_text("A version", text) for text in _list_at(state, "trained_with")]
            if found := contradiction(ledger._settings.values(), ledger.accountant.history):
                raise InvalidArgumentError(found)
            if "checksum" in state_dict and state_dict["checksum"] != checksum(state_dict):
                raise InvalidArgumentError("Its checksum does not match, so a value has changed since it was saved.")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"The ledger is damaged. {error} Restore it from a copy.") from None
        return ledger

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ledger as JSON. The file is either the old one or the whole new one, even after a crash."""
        contents = encode(self.state_dict())
        try:
            write_atomically(path, lambda file: file.write(contents))
        except OSError as error:
            raise InvalidArgumentError(
                f"Cannot write the ledger to {path}: {error.strerror}. Choose a file in a writable folder with room."
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Ledger":
        """Read a file that `save` wrote, or an Opacus accountant's state saved as JSON."""
        return decode(read_file(path), path, cls)[0]


def decode(contents: bytes, path: object, kind: type[Ledger] = Ledger) -> tuple[Ledger, dict[str, Any]]:
    """Return the ledger in a file's `contents`, and the state that it was built from."""
    if not contents:
        raise InvalidArgumentError(f"{path} is empty, so it was truncated or never written. Restore it from a copy.")
    try:
        # Given bytes, json detects byte-order marks and UTF-16, which Windows tools add.
        state = json.loads(contents, object_pairs_hook=without_repeats)
        return kind.from_state_dict(state), state
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{path} is truncated or is not JSON ({error}). Pass a file that Ledger.save wrote."
        ) from None


def _add(settings: dict[tuple[Any, ...], Setting], setting: Setting) -> None:
    earlier = settings.get(setting.key)
    settings[setting.key] = earlier.joined(setting) if earlier else setting


def _read_accountant(state: Any) -> Accountant:
    state = current_state(state)
    accountant = create_accountant(state["mechanism"])
    accountant.history = state["history"]
    return accountant


def _list_at(state: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(state.get(key), list):
        raise InvalidArgumentError(f"{key!r} must be a list, not {state.get(key)!r:.60}.")
    return state[key]
