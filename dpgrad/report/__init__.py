"""The privacy report: the guarantee that a ledger supports, and what it rests on."""

import math
import platform
import warnings
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

import dpgrad
from dpgrad.accountants import Ledger, PLDAccountant, RDPAccountant
from dpgrad.accountants.checks import check_delta
from dpgrad.accountants.history import Row
from dpgrad.accountants.pld import GDP_SLACK
from dpgrad.accountants.settings import Setting
from dpgrad.errors import InvalidArgumentError, PrivacyWarning
from dpgrad.report.text import as_json, as_markdown, as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["PrivacyReport"]

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)

_ASSUMPTIONS = (
    "One row of the dataset is one privacy unit. A person with several rows is protected less.",
    "The loss is the declared mean or sum of one term per record. dpgrad follows the records from the dataset to the "
    "gradients, refuses what mixes them, and reports where it loses sight of them. It cannot see Python branches on a "
    "whole batch, every use of a number from .item() or of the batch's size, or what hooks and custom backward "
    "functions do.",
    "The noise, and which records were drawn, stay secret. The weights after every step may be public.",
    "The schedules of σ and q and the number of steps were not chosen by looking at the training run.",
)
_NOT_COVERED = (
    "Tuning: every other run on this data, including the choice of hyperparameters, spends more privacy.",
    "Preprocessing that looks at several records, such as normalising by the dataset's mean or building a vocabulary.",
    "Losses, accuracies, gradient norms and drawn batch sizes logged from the training data. They carry no noise.",
    "The dataset's size, which is treated as public.",
)


@dataclass(frozen=True, repr=False)
class PrivacyReport:
    """A snapshot of a run's guarantee. It prints as text and renders in notebooks. Build it with `from_ledger`."""

    epsilon: float
    delta: float
    accountant: str
    epsilon_lower_bound: float
    rdp_epsilon: float
    mu: float
    attack: tuple[tuple[float, float], ...]  # (false-positive rate, highest true-positive rate)
    privacy_unit: str
    adjacency: str
    steps: int
    settings: tuple[Setting, ...]
    history: tuple[Row, ...]
    broken_assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    not_covered: tuple[str, ...]
    trained_with: tuple[str, ...]
    versions: dict[str, str]

    @classmethod
    def from_ledger(cls, ledger: Ledger, delta: float) -> "PrivacyReport":
        """Report on everything in `ledger`. A δ of 1 / dataset size or more also gets a `PrivacyWarning`."""
        if not isinstance(ledger, Ledger):
            raise InvalidArgumentError(f"Pass a Ledger, not {ledger!r:.60}. Ledger(accountant) wraps an accountant.")
        delta = check_delta(delta)
        accountant, settings = ledger.accountant, tuple(ledger._settings.values())
        tight, renyi = PLDAccountant(), RDPAccountant()
        tight.history = renyi.history = accountant.history
        epsilon = accountant.get_epsilon(delta)
        powers = 1 - tight.get_tradeoff(_FALSE_POSITIVE_RATES)
        weak_delta = delta_warning(delta, max((setting.dataset_size or 0 for setting in settings), default=0))
        if weak_delta:
            warnings.warn(weak_delta, PrivacyWarning, stacklevel=2)
        not_covered = list(_NOT_COVERED)
        if not settings or any(setting.noise_source != "secure" for setting in settings):
            not_covered.append("Attacks on the noise's generator or floating-point form. secure_mode hardens both.")
        return cls(
            epsilon=epsilon,
            delta=delta,
            accountant=accountant.mechanism,
            epsilon_lower_bound=tight.get_epsilon_lower_bound(delta),
            rdp_epsilon=renyi.get_epsilon(delta),
            mu=tight.get_mu(),
            attack=tuple(zip(_FALSE_POSITIVE_RATES, powers.tolist(), strict=True)),
            privacy_unit="one row of the dataset",
            adjacency="zero-out" if any(setting.sampling == "unamplified" for setting in settings) else "add-or-remove",
            steps=accountant.steps,
            settings=settings,
            history=tuple(accountant.history),
            broken_assumptions=tuple(ledger.broken),
            warnings=(*filter(None, [weak_delta]), *_cautions(epsilon, accountant.steps, settings)),
            assumptions=_ASSUMPTIONS,
            not_covered=tuple(not_covered),
            trained_with=tuple(ledger._trained_with),
            versions={
                "dpgrad": dpgrad.__version__,
                "numpy": np.__version__,
                "scipy": scipy.__version__,
                "python": platform.python_version(),
            },
        )

    def to_dict(self) -> dict[str, Any]:
        """Return every field, unrounded, in plain types."""
        found = {name: _with_lists(value) for name, value in asdict(self).items()}
        found["attack"] = [{"false_positive_rate": size, "true_positive_rate": power} for size, power in self.attack]
        return {"format": "dpgrad-report", "version": 1, **found, "mu_slack": GDP_SLACK}

    def to_json(self) -> str:
        """Return `to_dict()` as strict JSON, in which an infinite number is the string "Infinity"."""
        return as_json(self.to_dict())

    def to_markdown(self) -> str:
        """Return the report as Markdown, for a model card or a review."""
        return as_markdown(self)

    def plot(self) -> "Figure":
        """Return a matplotlib figure of ε over the steps, the privacy profile and the trade-off curve."""
        from dpgrad.report.plots import draw_report

        return draw_report(self)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_markdown_(self) -> str:
        return self.to_markdown()


def delta_warning(delta: float, dataset_size: int | None) -> str | None:
    if not dataset_size or delta < 1 / dataset_size:
        return None
    return (
        f"δ = {delta:g} is not below 1/N = {1 / dataset_size:.3g} for N = {dataset_size:,} rows. Publishing a random "
        "row outright would meet such a guarantee. Choose a δ well below 1/N."
    )


def _cautions(epsilon: float, steps: int, settings: tuple[Setting, ...]) -> list[str]:
    found = []
    if math.isinf(epsilon):
        found.append("ε is infinite, so there is no guarantee: at least one step had no noise, or next to none.")
    if any(setting.noise_source == "user-generator" for setting in settings):
        found.append("The caller's generator made the noise. Anyone who knows or guesses its seed can remove it.")
    if undescribed := steps - sum(setting.steps for setting in settings):
        found.append(
            f"{undescribed:,} of the steps were imported or given straight to the accountant. They are taken on "
            "trust to have used Poisson sampling at their stated q."
        )
    return found


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_lists(item) for name, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value
