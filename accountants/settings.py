"""Settings: how the steps in a ledger were taken, as far as a privacy report states it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeAlias, TypeVar

from dpgrad.accountants.checks import check_count, check_noise, check_number, check_rate, check_text
from dpgrad.errors import InvalidArgumentError

_SAMPLINGS = ("poisson", "unamplified")
_NOISE_SOURCES = ("os-seeded", "user-generator", "secure")

_Number = TypeVar("_Number", int, float)

#: Steps with the same key are described by one setting.
SettingKey: TypeAlias = tuple[str, str, str, int | None, bool]


@dataclass(frozen=True)
class Setting:
    """All steps that were taken one way. A number that a schedule can change is kept as a span, (least, most)."""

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
    def key(self) -> SettingKey:
        return self.sampling, self.clipping, self.noise_source, self.dataset_size, self.batch_size is None

    @property
    def least_sigma(self) -> float:
        return self.noise_multiplier[0]

    @property
    def most_rate(self) -> float:
        return self.sample_rate[1]

    def joined(self, other: "Setting") -> "Setting":
        """Return the setting of these steps and those of `other`, which has the same key."""
        batch_size = None
        if self.batch_size is not None and other.batch_size is not None:
            batch_size = _joined_span(self.batch_size, other.batch_size)
        return Setting(
            sampling=self.sampling,
            clipping=self.clipping,
            noise_source=self.noise_source,
            dataset_size=self.dataset_size,
            steps=self.steps + other.steps,
            noise_multiplier=_joined_span(self.noise_multiplier, other.noise_multiplier),
            sample_rate=_joined_span(self.sample_rate, other.sample_rate),
            max_grad_norm=_joined_span(self.max_grad_norm, other.max_grad_norm),
            batch_size=batch_size,
        )

    def as_entry(self) -> dict[str, Any]:
        """Return the setting in the plain types that `check_setting` reads."""
        entry = asdict(self)
        for name, value in entry.items():
            if isinstance(value, tuple):
                entry[name] = list(value)
        return entry


_FIELDS = tuple(field.name for field in fields(Setting))


def check_setting(entry: Any) -> Setting:
    """Return the setting that the mapping `entry` describes, or raise if a field is missing or bad."""
    if not isinstance(entry, Mapping) or not entry.keys() >= set(_FIELDS):
        raise InvalidArgumentError(f"Each setting must have the keys {', '.join(_FIELDS)}.")
    sampling = _check_choice("sampling", entry["sampling"], _SAMPLINGS)
    noise_source = _check_choice("noise_source", entry["noise_source"], _NOISE_SOURCES)
    noise_multiplier = _check_span("noise_multiplier", entry["noise_multiplier"], check_noise)
    sample_rate = _check_span("sample_rate", entry["sample_rate"], check_rate)
    max_grad_norm = _check_span("max_grad_norm", entry["max_grad_norm"], _check_norm)
    batch_size = entry["batch_size"]
    if batch_size is not None:
        batch_size = _check_span("batch_size", batch_size, _check_batch_size)
    if sampling == "unamplified" and sample_rate != (1, 1):
        raise InvalidArgumentError("Unamplified sampling claims no amplification, so its sample_rate must be 1.")
    clipping = check_text("clipping", entry["clipping"])
    dataset_size = entry["dataset_size"]
    if dataset_size is not None:
        dataset_size = check_count("dataset_size", dataset_size)
    return Setting(
        sampling=sampling,
        clipping=clipping,
        noise_source=noise_source,
        dataset_size=dataset_size,
        steps=check_count("steps", entry["steps"], least=1),
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        max_grad_norm=max_grad_norm,
        batch_size=batch_size,
    )


def _joined_span(first: tuple[_Number, _Number], second: tuple[_Number, _Number]) -> tuple[_Number, _Number]:
    return min(first[0], second[0]), max(first[1], second[1])


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {choices}, not {value!r:.60}.")
    return str(value)


def _check_span(name: str, span: Any, check_end: Callable[[Any], _Number]) -> tuple[_Number, _Number]:
    if isinstance(span, list | tuple) and len(span) == 2:
        least = check_end(span[0])
        most = check_end(span[1])
        if least <= most:
            return least, most
    raise InvalidArgumentError(f"{name} must be [least, most], not {span!r:.60}.")


def _check_norm(value: Any) -> float:
    norm = check_number("max_grad_norm", value, "a number, 0 or more", lambda x: x >= 0)
    return min(norm, sys.float_info.max)  # JSON has no infinity.


def _check_batch_size(value: Any) -> int:
    return check_count("batch_size", value)
