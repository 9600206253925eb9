"""The pictures of a privacy report. They need matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri

from dpgrad.accountants import create_accountant
from dpgrad.accountants.history import Row, coarsen
from dpgrad.accountants.pld import GDP_SLACK, privacy_curve
from dpgrad.accountants.tradeoff import Curve
from dpgrad.errors import DpgradError
from dpgrad.report.text import headline, round_up

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise DpgradError("Plots need matplotlib. Install it with: pip install 'dpgrad[plot]'") from error

if TYPE_CHECKING:
    from dpgrad.report import PrivacyReport

_POINTS = 20  # in the plot of ε over the steps. Each is one query of the accountant.
_KINDS = 48  # For the points before the last, a schedule is rounded to this many kinds, which can only raise ε.
_BLUE = "#0b5cad"
_ORANGE = "#c2410c"
_GREY = "#6b7280"


class ReportFigure(Figure):
    """A figure that pyplot does not hold, so it needs no display and no closing, and that notebooks still show."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def draw_report(report: "PrivacyReport") -> Figure:
    """Draw ε over the steps, the privacy profile and the trade-off curve side by side."""
    if math.isinf(report.epsilon):
        raise DpgradError("ε is infinite, so there is nothing to plot. Train with a noise_multiplier above 0.")
    least_delta = min(GDP_SLACK, max(report.delta / 10, 1e-300))
    curve = privacy_curve(tuple(coarsen(report.history)), least_delta)
    figure = ReportFigure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(headline(report))
    spending, profile, tradeoff = figure.subplots(1, 3)
    _draw_spending(spending, report)
    _draw_profile(profile, report, curve)
    _draw_tradeoff(tradeoff, report, curve)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    return figure


def _draw_spending(axes: Axes, report: "PrivacyReport") -> None:
    # ε rises like a square root, so the points crowd towards the start.
    counts = {round(report.steps * (point / _POINTS) ** 2) for point in range(_POINTS)}
    earlier_counts = sorted(counts - {report.steps})

    def draw_line(name: str, final_epsilon: float, style: str, colour: str) -> None:
        accountant = create_accountant(name)
        epsilons = []
        for count in earlier_counts:
            accountant.history = coarsen(_first_steps(report.history, count), _KINDS)
            epsilons.append(min(accountant.get_epsilon(report.delta), final_epsilon))
        axes.plot([*earlier_counts, report.steps], [*epsilons, final_epsilon], style, color=colour, label=name.upper())

    draw_line(report.accountant, report.epsilon, "-", _BLUE)
    if report.accountant != "rdp":
        draw_line("rdp", report.rdp_epsilon, "--", _GREY)
    axes.plot([report.steps], [report.epsilon], "o", color=_ORANGE, clip_on=False)
    axes.set(title="Privacy spent", xlabel="steps", ylabel=f"ε at δ = {report.delta:g}", xlim=(0, None), ylim=(0, None))
    axes.locator_params(axis="x", nbins=5, integer=True)


def _draw_profile(axes: Axes, report: "PrivacyReport", curve: Curve) -> None:
    least_delta = min(GDP_SLACK, report.delta)
    shown = curve.deltas >= least_delta
    axes.plot(curve.epsilons[shown], curve.deltas[shown], color=_BLUE, label="upper bound")
    axes.plot([report.epsilon], [report.delta], "o", color=_ORANGE, label="reported", clip_on=False)
    axes.set(title="Privacy profile", xlabel="ε", ylabel="δ", xlim=(0, None), ylim=(least_delta, 1), yscale="log")


def _draw_tradeoff(axes: Axes, report: "PrivacyReport", curve: Curve) -> None:
    rates = np.geomspace(1e-4, 1, 200)  # of false positives
    best_attack = [curve.true_positive_rate(rate) for rate in rates]
    gaussian_attack = ndtr(ndtri(rates) + report.mu)
    axes.plot(rates, best_attack, color=_BLUE, label="best possible attack")
    axes.plot(rates, gaussian_attack, "--", color=_GREY, label=f"μ-GDP, μ = {round_up(report.mu, 3)}")
    axes.plot(rates, rates, ":", color=_GREY, label="guessing")
    reported_false_positives, reported_true_positives = zip(*report.attack, strict=True)
    axes.plot(reported_false_positives, reported_true_positives, "o", color=_ORANGE, clip_on=False)
    axes.set(title="Membership attack trade-off", xlabel="false-positive rate", ylabel="true-positive rate")
    axes.set(xscale="log", yscale="log", xlim=(1e-4, 1), ylim=(1e-4, 1.1))


def _first_steps(history: Sequence[Row], count: int) -> list[Row]:
    """Return the history as it was after `count` steps."""
    rows = []
    for sigma, rate, steps in history:
        if count <= 0:
            break
        rows.append((sigma, rate, min(steps, count)))
        count -= steps
    return rows
