"""What a sweep finds for each of its cases, and the table of those findings."""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple


class Outcome(StrEnum):
    """How a private step compares with clipped one-record autograd."""

    EXACT = "exact"
    #: Equal to it, but with a `PrivacyWarning`.
    REMARKED = "exact, with a remark"
    #: Different from it, with a `PrivacyWarning`.
    REPORTED = "wrong, with a remark"
    #: A `DpgradError`.
    REFUSED = "refused"
    SILENTLY_WRONG = "silently wrong"
    #: Any other error, in a case that works without dpgrad.
    CRASH = "crash"
    #: The case cannot be judged, because it does not work without dpgrad either. It counts in no share.
    LEFT_OUT = "left out"


class Finding(NamedTuple):
    """A case's outcome, with the error or the remark that came with it."""

    outcome: Outcome
    detail: str = ""


def describe_error(error: BaseException) -> str:
    """Return the type of `error` and the start of its message, on one line."""
    one_line = " ".join(str(error).split())
    return f"{type(error).__name__}: {one_line[:300]}"


def has_faults(findings: Iterable[Finding]) -> bool:
    """Return whether any case was silently wrong or crashed."""
    return any(finding.outcome in (Outcome.SILENTLY_WRONG, Outcome.CRASH) for finding in findings)


def table(findings: Mapping[str, Finding]) -> str:
    """Return a Markdown table of the count and the share of each outcome, given the findings by case."""
    counts = Counter(finding.outcome for finding in findings.values())
    judged = len(findings) - counts[Outcome.LEFT_OUT]
    lines = ["| Outcome | Cases | Share |", "|---|---|---|"]
    for outcome in Outcome:
        has_share = judged > 0 and outcome is not Outcome.LEFT_OUT
        share = f"{counts[outcome] / judged:.1%}" if has_share else ""
        lines.append(f"| {outcome} | {counts[outcome]} | {share} |")
    return "\n".join(lines)


def listing(findings: Mapping[str, Finding]) -> str:
    """Return a line for each case that is not exact, or only with a caveat, grouped by outcome."""
    lines = []
    for outcome in Outcome:
        for name, finding in findings.items():
            if finding.outcome is outcome and (outcome is not Outcome.EXACT or finding.detail):
                lines.append(f"{outcome}: {name}: {finding.detail}")
    return "\n".join(lines)
