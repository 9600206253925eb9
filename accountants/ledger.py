"""The record of what training released, and its file format."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import dpgrad
from dpgrad.accountants.accountant import Accountant, check_version
from dpgrad.accountants.checks import check_count, check_noise, check_number, check_rate
from dpgrad.accountants.files import read_start, write_atomically
from dpgrad.accountants.integrity import checksum, contradiction
from dpgrad.accountants.registry import create_accountant
from dpgrad.errors import InvalidArgumentError

_FORMAT, _VERSION = "dpgrad-ledger", 1
MAX_FILE_BYTES = 32 << 20  # The longest history that an accountant stores takes about 1 MiB.
_SAMPLINGS = ("poisson", "unamplified")
_NOISE_SOURCES = ("os-seeded", "user-generator", "secure")
_REPLACED = (
    "The accountant's history was replaced after steps had been recorded, so ε may leave those steps out. "
    "Import a history before training."
)


@dataclass(frozen=True)
class Setting:
    """All steps that were taken one way. Numbers are (least, most), so schedules take no more room."""

    sampling: str
    clipping: str
    noise_source: str
    dataset_size: int | None
    steps: int
    noise_multiplier: tuple[float, float]
    sample_rate: tuple[float, float]
    max_grad_norm: tuple[float, float]
    batch_size: tuple[int, int] | None

    @property
    def key(self) -> tuple[Any, ...]:
        return self.sampling, self.clipping, self.noise_source, self.dataset_size, self.batch_size is None

    def joined(self, other: "Setting") -> "Setting":
        def span(name: str) -> Any:
            ours, theirs = getattr(self, name), getattr(other, name)
            return ours and (min(ours[0], theirs[0]), max(ours[1], theirs[1]))

        return replace(self, steps=self.steps + other.steps, **{name: span(name) for name in _SPANS})


def _check_norm(value: Any) -> float:
    norm = check_number("max_grad_norm", value, "a number, 0 or more", lambda x: x >= 0)
    return min(norm, sys.float_info.max)  # JSON has no infinity


_SPANS = {
    "noise_multiplier": check_noise,
    "sample_rate": check_rate,
    "max_grad_norm": _check_norm,
    "batch_size": lambda value: check_count("batch_size", value),
}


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
        setting = _check_setting(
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
        self._charge(setting)

    def _charge(self, setting: Setting) -> None:
        """Add the steps of `setting`, which has one σ and one q."""
        sigma, rate = setting.noise_multiplier[0], setting.sample_rate[0]
        self.accountant.step(noise_multiplier=sigma, sample_rate=rate, steps=setting.steps)
        _add(self._settings, setting)
        # Importing torch here would slow every budget query; if it trains, it is loaded already.
        torch_version = getattr(sys.modules.get("torch"), "__version__", None)
        software = f"dpgrad {dpgrad.__version__}" + (f" with torch {torch_version}" if torch_version else "")
        if software not in self._trained_with:
            self._trained_with.append(software)

    def note_broken(self, text: str) -> None:
        """Record, once, that an assumption of the guarantee was broken. The report lists it."""
        self._broken[_check_text("A broken assumption", text)] = None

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
        # Not through `history`, which would check each row of a long schedule again.
        self.accountant._rows, self.accountant._steps = other.accountant.history, other.accountant.steps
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
        check_version("ledger", state_dict.get("version"), _VERSION)
        try:
            ledger = cls(_read_accountant(state_dict.get("accountant")))
            for entry in _list_at(state_dict, "settings"):
                _add(ledger._settings, _check_setting(entry))
            for text in _list_at(state_dict, "broken"):
                ledger.note_broken(text)
            ledger._trained_with = [_check_text("A version", text) for text in _list_at(state_dict, "trained_with")]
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


def encode(state: Mapping[str, Any]) -> bytes:
    """Return the contents of a ledger's file: its state as JSON, with a checksum."""
    sealed = {**state, "checksum": checksum(state)}
    entries = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sealed.items())
    return ("{\n" + ",\n".join(entries) + "\n}\n").encode("ascii")


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return the contents of a ledger's file, unless they are more than a ledger can be."""
    try:
        contents = read_start(path, MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(contents) > MAX_FILE_BYTES:
        raise InvalidArgumentError(
            f"{path} is too large for a ledger: the limit is {MAX_FILE_BYTES >> 20} MiB. "
            "Pass a file that Ledger.save wrote."
        )
    return contents


def decode(contents: bytes, path: object, kind: type[Ledger] = Ledger) -> tuple[Ledger, dict[str, Any]]:
    """Return the ledger in a file's `contents`, and the state that it was built from."""
    if not contents:
        raise InvalidArgumentError(f"{path} is empty, so it was truncated or never written. Restore it from a copy.")
    try:
        # Given bytes, json detects byte-order marks and UTF-16, which Windows tools add.
        state = json.loads(contents, object_pairs_hook=_without_repeats)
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
    reader = create_accountant("rdp")
    reader.load_state_dict(state)
    accountant = create_accountant(state["mechanism"])
    accountant.history = reader.history
    return accountant


def _check_setting(entry: Any) -> Setting:
    names = [field.name for field in fields(Setting)]
    if not isinstance(entry, Mapping) or not entry.keys() >= set(names):
        raise InvalidArgumentError(f"Each setting must have the keys {', '.join(names)}.")
    for name, choices in (("sampling", _SAMPLINGS), ("noise_source", _NOISE_SOURCES)):
        if entry[name] not in choices:
            raise InvalidArgumentError(f"{name} must be one of {choices}, not {entry[name]!r:.60}.")
    spans: dict[str, Any] = {"batch_size": None}
    for name, check in _SPANS.items():
        span = entry[name]
        if isinstance(span, list | tuple) and len(span) == 2:
            spans[name] = (check(span[0]), check(span[1]))
            if spans[name][0] > spans[name][1]:
                raise InvalidArgumentError(f"{name} must be [least, most], not {span!r:.60}.")
        elif span is not None or name != "batch_size":
            raise InvalidArgumentError(f"{name} must be [least, most], not {span!r:.60}.")
    if entry["sampling"] == "unamplified" and spans["sample_rate"] != (1, 1):
        raise InvalidArgumentError("Unamplified sampling claims no amplification, so its sample_rate must be 1.")
    size = entry["dataset_size"]
    return Setting(
        sampling=str(entry["sampling"]),
        clipping=_check_text("clipping", entry["clipping"]),
        noise_source=str(entry["noise_source"]),
        dataset_size=None if size is None else check_count("dataset_size", size),
        steps=check_count("steps", entry["steps"], least=1),
        **spans,
    )


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgumentError(f"{name} must be some text, not {value!r:.60}.")
    return str(value)


def _list_at(state: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(state.get(key), list):
        raise InvalidArgumentError(f"{key!r} must be a list, not {state.get(key)!r:.60}.")
    return state[key]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. json would keep only the last of two histories, and so lose steps."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgumentError(f"The key {key!r:.60} appears twice. Restore the ledger from a copy.")
        found[key] = value
    return found
