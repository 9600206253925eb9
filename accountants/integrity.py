"""Telling a damaged ledger from a whole one: by its checksum, and by whether its settings fit its history."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dpgrad.accountants.history import Row, may_be_compacted, total_steps
from dpgrad.accountants.settings import Setting

# A missing key counts as None. So a key that a later format adds must not be checked for earlier versions, or the
# checksums in their files would no longer match.
_CHECKED_KEYS = ("format", "version", "trained_with", "settings", "broken", "accountant", "run")
_CHECKED_SINCE_VERSION_2 = ("unit",)


def checksum(state: Mapping[str, Any]) -> str:
    """Return a digest of a ledger's values. Layout, encoding, the order of keys and 1 for 1.0 make no difference."""
    accountant = dict(state["accountant"])
    # The history is hashed as bytes, because writing out the numbers of a long schedule is slow.
    history_bytes = np.array(accountant.pop("history"), dtype="<f8").tobytes()
    keys = _CHECKED_KEYS if state.get("version") == 1 else _CHECKED_KEYS + _CHECKED_SINCE_VERSION_2
    values = {key: state.get(key) for key in keys}
    values["accountant"] = accountant
    # A round trip through JSON turns each integer into a float.
    values = json.loads(json.dumps(values, default=repr), parse_int=float)
    value_bytes = json.dumps(values, sort_keys=True).encode()
    return hashlib.sha256(value_bytes + history_bytes).hexdigest()


def contradiction(settings: Collection[Setting], history: Sequence[Row]) -> str | None:
    """Return how `settings` contradict `history`, if they do. The history may have more steps, which were imported."""
    described = sum(setting.steps for setting in settings)
    total = total_steps(history)
    if described > total:
        return f"It describes {described} steps, but its history has only {total}."
    mismatch = _mismatch(settings, history, rounded=False)
    if mismatch is None:
        return None
    # A long history may have been compacted, which rounds it. That never happens to one with a single row.
    single_row = described == total and _have_one_sigma_and_rate(settings)
    if not single_row and may_be_compacted(history):
        return _mismatch(settings, history, rounded=True)
    return mismatch


def _have_one_sigma_and_rate(settings: Collection[Setting]) -> bool:
    sigmas: set[float] = set()
    rates: set[float] = set()
    for setting in settings:
        sigmas.update(setting.noise_multiplier)
        rates.update(setting.sample_rate)
    return len(sigmas) == 1 and len(rates) == 1


def _mismatch(settings: Collection[Setting], history: Sequence[Row], rounded: bool) -> str | None:
    """Look for each setting's steps in the history. If that is `rounded`, its σ may be lower and its q higher."""
    sigmas, rates, steps = np.array(history, dtype=float).reshape(-1, 3).T
    fits_any_setting = np.zeros(len(history), dtype=bool)
    for setting in settings:
        least_sigma, most_sigma = setting.noise_multiplier
        least_rate, most_rate = setting.sample_rate
        # The rows that can be this setting's.
        fits = (sigmas <= most_sigma) & (rates >= least_rate)
        if not rounded:
            fits &= (sigmas >= least_sigma) & (rates <= most_rate)
        # Each end of a span is there because some step had that value, so some row must be at it.
        at_ends = [sigmas <= least_sigma, rates >= most_rate]
        if not rounded:
            at_ends += [sigmas == most_sigma, rates == least_rate]
        has_all_ends = all((fits & at_end).any() for at_end in at_ends)
        if steps[fits].sum() < setting.steps or not has_all_ends:
            return (
                f"It describes {setting.steps} steps with σ from {least_sigma!r} to {most_sigma!r} and q from "
                f"{least_rate!r} to {most_rate!r}, which its history does not have."
            )
        fits_any_setting |= fits
    if steps[fits_any_setting].sum() < sum(setting.steps for setting in settings):
        return "Its history has too few steps with the σ and q that its settings describe."
    return None
