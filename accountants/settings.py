"""How the steps in a ledger were taken."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from dpgrad.accountants.checks import check_count, check_noise, check_number, check_rate
from dpgrad.errors import InvalidArgumentError

_SAMPLINGS = ("poisson", "unamplified")
_NOISE_SOURCES = ("os-seeded", "user-generator", "secure")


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


def check_setting(entry: Any) -> Setting:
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
        clipping=check_text("clipping", entry["clipping"]),
        noise_source=str(entry["noise_source"]),
        dataset_size=None if size is None else check_count("dataset_size", size),
        steps=check_count("steps", entry["steps"], least=1),
        **spans,
    )


def check_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgumentError(f"{name} must be some text, not {value!r:.60}.")
    return str(value)
