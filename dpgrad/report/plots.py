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

_POINTS = 20  # each is one query of the accountant
_KINDS = 48  # a schedule is rounded, pessimistically, to this many kinds for the points before the last
_MAIN, _MARK, _ASIDE = "#0b5cad", "#c2410c", "#6b7280"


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
    curve = privacy_curve(tuple(coarsen(report.history)), min(GDP_SLACK, max(report.delta / 10, 1e-300)))
    figure = ReportFigure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(headline(report))
    spending, profile, tradeoff = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))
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
    counts = sorted({round(report.steps * (point / _POINTS) ** 2) for point in range(_POINTS)} - {report.steps})
    lines = [(report.accountant, report.epsilon, _MAIN, "-")]
    if report.accountant != "rdp":
        lines.append(("rdp", report.rdp_epsilon, _ASIDE, "--"))
    for name, last, colour, style in lines:
        accountant, epsilons = create_accountant(name), []
        for count in counts:
            accountant.history = coarsen(_first_steps(report.history, count), _KINDS)
            epsilons.append(min(accountant.get_epsilon(report.delta), last))
        axes.plot([*counts, report.steps], [*epsilons, last], style, color=colour, label=name.upper())
    axes.plot([report.steps], [report.epsilon], "o", color=_MARK, clip_on=False)
    axes.set(title="Privacy spent", xlabel="steps", ylabel=f"ε at δ = {report.delta:g}", xlim=(0, None), ylim=(0, None))
    axes.locator_params(axis="x", nbins=5, integer=True)


def _draw_profile(axes: Axes, report: "PrivacyReport", curve: Curve) -> None:
    least = min(GDP_SLACK, report.delta)
    shown = curve.deltas >= least
    axes.plot(curve.epsilons[shown], curve.deltas[shown], color=_MAIN, label="upper bound")
    axes.plot([report.epsilon], [report.delta], "o", color=_MARK, label="reported", clip_on=False)
    axes.set(title="Privacy profile", xlabel="ε", ylabel="δ", xlim=(0, None), ylim=(least, 1), yscale="log")


def _draw_tradeoff(axes: Axes, report: "PrivacyReport", curve: Curve) -> None:
    sizes = np.geomspace(1e-4, 1, 200)
    axes.plot(sizes, [curve.true_positive_rate(size) for size in sizes], color=_MAIN, label="best possible attack")
    axes.plot(sizes, ndtr(ndtri(sizes) + report.mu), "--", color=_ASIDE, label=f"μ-GDP, μ = {round_up(report.mu, 3)}")
    axes.plot(sizes, sizes, ":", color=_ASIDE, label="guessing")
    axes.plot(*zip(*report.attack, strict=True), "o", color=_MARK, clip_on=False)
    axes.set(title="Membership attack trade-off", xlabel="false-positive rate", ylabel="true-positive rate")
    axes.set(xscale="log", yscale="log", xlim=(1e-4, 1), ylim=(1e-4, 1.1))


def _first_steps(history: Sequence[Row], count: int) -> list[Row]:
    rows = []
    for sigma, rate, steps in history:
        if count <= 0:
            break
        rows.append((sigma, rate, min(steps, count)))
        count -= steps
    return rows
