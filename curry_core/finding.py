"""What curry reports: findings, and how each check ended."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Literal

from curry_core.source import Location

SCHEMA = 1


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Skip(Exception):
    """Raised by a check that cannot look. Its text says why, and how to enable the check."""


@dataclass(frozen=True)
class Finding:
    message: str
    remediation: str
    at: Location | None = None
    where: str | None = None
    evidence: tuple[str, ...] = ()
    code: str = ""
    severity: Severity | None = None  # a rule's findings default to the rule's own
    detail: int | str | None = None  # a flag's count or input name
    steps: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    survey: tuple[dict[str, Any], ...] = ()
    noticed_at: Location | None = None  # of a crash: the operation that raised

    @property
    def file(self) -> str | None:
        return self.at.file if self.at else None

    @property
    def line(self) -> int | None:
        return self.at.line if self.at else None

    def __str__(self) -> str:
        return self.code if self.detail is None else f"{self.code}({self.detail})"

    def to_json(self) -> dict[str, Any]:
        entries = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "at"}
        entries["noticed_at"] = self.noticed_at and list(self.noticed_at)
        return {"code": self.code, "severity": self.severity, "file": self.file, "line": self.line} | entries

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> "Finding":
        own: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in entries.items()}
        file, line = own.pop("file"), own.pop("line")
        own["noticed_at"] = own["noticed_at"] and Location(*own["noticed_at"])
        own["severity"] = Severity(own["severity"])
        return cls(at=Location(file, line) if file else None, **own)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    summary: str = ""

    def of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is severity]

    def sorted(self) -> "Report":
        order = list(Severity)
        return replace(self, findings=sorted(self.findings, key=lambda f: order.index(f.severity or Severity.NOTE)))

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "summary": self.summary,
            "findings": [finding.to_json() for finding in self.findings],
            "checks": [asdict(check) for check in self.checks],
        }

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> "Report":
        findings = [Finding.from_json(finding) for finding in entries["findings"]]
        return cls(findings, [Check(**check) for check in entries["checks"]], entries["summary"])


def merge(reports: Iterable[Report]) -> Report:
    """One report from several ranks': a finding stands once, naming its ranks, and a check's worst end counts."""
    findings: dict[tuple, Finding] = {}
    checks: dict[str, Check] = {}
    weight = {"skipped": 0, "passed": 1, "failed": 2}
    for report in reports:
        for finding in report.findings:
            first = findings.setdefault(key := (finding.code, finding.at, finding.where), finding)
            findings[key] = replace(first, ranks=tuple(sorted({*first.ranks, *finding.ranks})))
        for check in report.checks:
            checks[check.name] = max(checks.get(check.name, check), check, key=lambda c: weight[c.status])
    return Report(list(findings.values()), list(checks.values())).sorted()
