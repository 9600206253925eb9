"""A privacy report in words: plain text, Markdown and JSON. Shortened numbers round against the user."""

import json
import math
import re
import sys
import textwrap
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import TYPE_CHECKING, Any

from dpgrad.accountants.pld import GDP_SLACK
from dpgrad.accountants.settings import Setting

if TYPE_CHECKING:
    from dpgrad.report import PrivacyReport

_WIDTH = 100
_ACCOUNTANTS = {
    "pld": "PLD (privacy loss distribution)",
    "rdp": "RDP (Rényi DP)",
    "gdp": "GDP (Gaussian DP, fitted to the privacy loss distribution)",
}
_ADJACENCIES = {
    "add-or-remove": "add or remove one row",
    "zero-out": "zero-out: one row's gradient is replaced by zero. Adding or removing a row is not covered, because "
    "with fixed-size batches that displaces other rows",
}
_SAMPLINGS = {"poisson": "Poisson", "unamplified": "unamplified (no credit for sampling)"}
_NOISE_SOURCES = {
    "os-seeded": "the engine's generator, seeded by the operating system (os-seeded)",
    "user-generator": "the caller's generator (user-generator)",
    "secure": "a cryptographic generator (secure)",
}

_Section = tuple[str, list[tuple[str, str]]]  # a heading, and (label, text) rows; no label makes a bullet


def round_up(value: float, digits: int = 4) -> str:
    """Write `value` with `digits` significant digits, never as less than it is."""
    return _rounded(value, digits, ROUND_CEILING)


def as_json(value: Any) -> str:
    """Write one key of a dict per line. Infinity becomes a string: JSON lacks it, and null might be read as 0."""
    entries = (
        f"  {json.dumps(name)}: {json.dumps('Infinity' if item == math.inf else item, allow_nan=False)}"
        for name, item in value.items()
    )
    return "{\n" + ",\n".join(entries) + "\n}"


def as_text(report: "PrivacyReport") -> str:
    sections = _sections(report)
    column = max(len(label) for _, rows in sections for label, _ in rows) + 2
    lines = [f"Privacy report: {headline(report)}"]
    for heading, rows in sections:
        lines += ["", heading]
        for label, text in rows:
            lead = f"  {label:<{column}}" if label else "  - "
            lines += textwrap.wrap(
                _printable(text), _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
            )
    return "\n".join(lines)


def as_markdown(report: "PrivacyReport") -> str:
    lines = ["## Privacy report", "", f"**{headline(report)}**"]
    for heading, rows in _sections(report):
        if rows[0][0]:
            lines += ["", f"| {heading} | |", "|:--|:--|", *(f"| {label} | {_escaped(text)} |" for label, text in rows)]
        else:
            lines += ["", f"### {heading}", "", *(f"- {_escaped(text)}" for _, text in rows)]
    return "\n".join(lines) + "\n"


def headline(report: "PrivacyReport") -> str:
    claim = f"ε = {round_up(report.epsilon)} at δ = {round_up(report.delta, 6)} after {_steps(report.steps)}"
    return claim + (", with broken assumptions" if report.broken_assumptions else "")


def _sections(report: "PrivacyReport") -> list[_Section]:
    def bullets(texts: tuple[str, ...]) -> list[tuple[str, str]]:
        return [("", text) for text in texts]

    guarantee = [
        ("Privacy unit", report.privacy_unit),
        ("Adjacency", _ADJACENCIES[report.adjacency]),
        ("Accountant", _ACCOUNTANTS.get(report.accountant, report.accountant)),
        ("Its error", _error(report)),
        ("RDP, to compare", f"ε = {round_up(report.rdp_epsilon)}"),
        ("μ-GDP", f"μ = {round_up(report.mu)}, up to a δ of {GDP_SLACK:g}"),
    ]
    attack = [
        (f"At {100 * size:g}% false positives", f"at most {round_up(round(100 * power, 11), 3)}% true positives")
        for size, power in report.attack
    ]
    training = [
        (f"Training, part {index}" if len(report.settings) > 1 else "Training", _training(setting))
        for index, setting in enumerate(report.settings, start=1)
    ]
    if report.steps > sum(setting.steps for setting in report.settings):
        sigmas, rates, _ = zip(*report.history, strict=True)
        spans = [("Noise multiplier σ", _span(sigmas)), ("Sample rate q", _span(rates))]
        training.append(("Whole history", [("Steps", f"{report.steps:,}"), *spans]))
    versions = [("Trained with", "; ".join(report.trained_with))] if report.trained_with else []
    versions.append(("Reported with", ", ".join(f"{name} {number}" for name, number in report.versions.items())))
    sections = [
        ("Broken assumptions", bullets(report.broken_assumptions)),
        ("Warnings", bullets(report.warnings)),
        ("Guarantee", guarantee),
        ("Best possible membership attack", attack),
        *training,
        ("Assumptions", bullets(report.assumptions)),
        ("Not covered", bullets(report.not_covered)),
        ("Versions", versions),
    ]
    return [section for section in sections if section[1]]


def _error(report: "PrivacyReport") -> str:
    upper, lower = report.epsilon, report.epsilon_lower_bound
    text = f"the exact ε is from {_rounded(lower, 5, ROUND_FLOOR)} to {round_up(upper, 5)}"
    if lower > 0 and upper < 2 * lower:
        text += f", so at most {round_up(max(100 * (1 - lower / upper), 0.001), 2)}% lower than stated"
    return text


def _training(setting: Setting) -> list[tuple[str, str]]:
    rows = [
        ("Steps", f"{setting.steps:,}"),
        ("Sampling", _SAMPLINGS[setting.sampling]),
        ("Sample rate q", _span(setting.sample_rate)),
        ("Dataset size N", "unknown" if setting.dataset_size is None else f"{setting.dataset_size:,}"),
    ]
    if setting.batch_size:
        rows.append(
            ("Expected batch size" if setting.sampling == "poisson" else "Batch size", _span(setting.batch_size))
        )
    included = ", including the cost of adapting C" if setting.clipping == "adaptive" else ""
    return [
        *rows,
        ("Noise multiplier σ", _span(setting.noise_multiplier) + included),
        ("Clipping norm C", f"{_span(setting.max_grad_norm)} ({setting.clipping})"),
        ("Noise source", _NOISE_SOURCES[setting.noise_source]),
    ]


def _span(values: tuple[float, ...]) -> str:
    def number(value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else "∞" if value >= sys.float_info.max else f"{value:.6g}"

    least, most = number(min(values)), number(max(values))
    return least if least == most else f"between {least} and {most}"


def _steps(count: int) -> str:
    return f"{count:,} step{'' if count == 1 else 's'}"


def _rounded(value: float, digits: int, rounding: str) -> str:
    if math.isinf(value):
        return "∞"
    # From repr, so that 0.1 is not rounded up for the excess of its binary form.
    return f"{float(Context(prec=digits, rounding=rounding).plus(Decimal(repr(value)))):.{max(digits, 7)}g}"


def _printable(text: str) -> str:
    """Drop line breaks and terminal controls, which a ledger from elsewhere could carry."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*|\[\]$]|(?<!\w)_)", r"\\\1", _printable(text)).replace("<", "&lt;")
