"""Findings as text."""

import re
from collections import Counter

from curry_core.finding import Finding, Report, Severity

_COLOURS = {Severity.ERROR: "1;31", Severity.WARNING: "1;33", Severity.NOTE: "1;36"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _plain(text: str) -> str:
    """Source lines and error texts stay text: they can't move the cursor."""
    return _CONTROL.sub("?", text)


def render_finding(finding: Finding, colour: bool = False) -> str:
    label = _plain(f"{finding.severity}[{finding}]")
    label = f"\x1b[{_COLOURS[finding.severity or Severity.NOTE]}m{label}\x1b[0m" if colour else label
    gutter = " " * len(str(finding.line or "  "))
    lines = []
    if finding.at:
        lines.append(f"{gutter}--> {finding.at}")
        lines += [f"{finding.line} | {text}"] if (text := finding.at.text) else []
    details = list(finding.evidence)
    if finding.ranks:
        details.append(f"on rank{'s' * (len(finding.ranks) > 1)} {ranks_text(finding.ranks)}")
    lines += [f"{gutter} = " + detail.replace("\n", f"\n{gutter}   ") for detail in details]
    lines += [f"{gutter} | {row}" for row in render_survey(finding.survey)]
    if finding.remediation != "nothing":
        lines.append(f"{gutter} = fix: {finding.remediation}")
    return f"{label}: " + _plain("\n".join([finding.message, *lines]))


def ranks_text(ranks: tuple[int, ...]) -> str:
    return ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


def render_survey(rows: tuple[dict, ...] | list[dict]) -> list[str]:
    cells = [[row["status"], row["tag"], row["triple"], row["at"]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


def tally(report: Report) -> str:
    found = Counter(finding.severity for finding in report.findings)
    ends = Counter(check.status for check in report.checks)
    counts = ", ".join(f"{found[s]} {s}{'s' * (found[s] != 1)}" for s in Severity if found[s]) or "no findings"
    return f"{counts}; {ends['passed']} checks passed, {ends['failed']} failed, {ends['skipped']} skipped"


def render(report: Report, colour: bool = False, skipped: bool = True, findings: list[Finding] | None = None) -> str:
    parts = [
        render_finding(finding, colour) for finding in (report.sorted().findings if findings is None else findings)
    ]
    reasons: dict[str | None, list[str]] = {}
    for check in report.checks if skipped else ():
        if check.status == "skipped":
            reasons.setdefault(check.reason, []).append(check.name)
    if reasons:
        parts.append(
            _plain("\n".join(["skipped:", *(f"  {', '.join(names)}: {reason}" for reason, names in reasons.items())]))
        )
    parts.append(_plain(" ".join(filter(None, ["curry:", report.summary, tally(report) if report.checks else ""]))))
    return "\n\n".join(parts)
