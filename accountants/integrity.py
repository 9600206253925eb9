"""Telling a damaged ledger from a whole one: by its checksum, and by whether its settings fit its history."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dpgrad.accountants.history import Row, may_be_compacted

if TYPE_CHECKING:
    from dpgrad.accountants.settings import Setting

_CHECKED_KEYS = ("format", "version", "trained_with", "settings", "broken", "accountant", "run")


def checksum(state: Mapping[str, Any]) -> str:
    """Return a digest of a ledger's values. Layout, encoding, the order of keys and 1 for 1.0 make no difference."""
    values = {key: state.get(key) for key in _CHECKED_KEYS}
    accountant = dict(state["accountant"])
    # As bytes, because writing out the numbers of a long schedule is slow.
    history = np.array(accountant.pop("history"), dtype="<f8").tobytes()
    others = json.loads(json.dumps(values | {"accountant": accountant}, default=repr), parse_int=float)
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode() + history).hexdigest()


def contradiction(settings: Collection["Setting"], history: Sequence[Row]) -> str | None:
    """Return how `settings` contradict `history`, if they do. The history may have more steps, which were imported."""
    described, total = sum(setting.steps for setting in settings), sum(row[2] for row in history)
    if described > total:
        return f"It describes {described} steps, but its history has only {total}."
    found = _mismatch(settings, history, rounded=False)
    one_kind = described == total and len({(*each.noise_multiplier, *each.sample_rate) for each in settings}) == 1
    constant = one_kind and all(_is_constant(setting) for setting in settings)
    if found and not constant and may_be_compacted(history):
        return _mismatch(settings, history, rounded=True)
    return found


def _is_constant(setting: "Setting") -> bool:
    return len(set(setting.noise_multiplier)) == len(set(setting.sample_rate)) == 1


def _mismatch(settings: Collection["Setting"], history: Sequence[Row], rounded: bool) -> str | None:
    """Look for each setting's steps in the history. If that is `rounded`, its σ may be lower and its q higher."""
    sigmas, rates, steps = np.array(history, dtype=float).reshape(-1, 3).T
    of_any_setting = np.zeros(len(history), dtype=bool)
    for setting in settings:
        (least_sigma, most_sigma), (least_rate, most_rate) = setting.noise_multiplier, setting.sample_rate
        fits = (sigmas <= most_sigma) & (rates >= least_rate)
        if not rounded:
            fits &= (sigmas >= least_sigma) & (rates <= most_rate)
        # Each end of a range is there because some step had it.
        ends = [sigmas <= least_sigma, rates >= most_rate]
        if not rounded:
            ends += [sigmas == most_sigma, rates == least_rate]
        if steps[fits].sum() < setting.steps or not all((fits & end).any() for end in ends):
            return (
                f"It describes {setting.steps} steps with σ from {least_sigma!r} to {most_sigma!r} and q from "
                f"{least_rate!r} to {most_rate!r}, which its history does not have."
            )
        of_any_setting |= fits
    if steps[of_any_setting].sum() < sum(setting.steps for setting in settings):
        return "Its history has too few steps with the σ and q that its settings describe."
    return None
