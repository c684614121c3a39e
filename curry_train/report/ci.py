"""Findings for CI systems: GitHub annotations and SARIF."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from curry_core.finding import Finding, Report, Severity
from curry_train import __version__


def _text(finding: Finding) -> str:
    return "\n".join([finding.message, *finding.evidence, f"fix: {finding.remediation}"])


def _relative(file: str) -> str:
    return Path(os.path.relpath(file, os.environ.get("GITHUB_WORKSPACE"))).as_posix()


def _escape(text: str, also: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in "%\r\n" + also else c for c in text)


def github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        place = {"file": _relative(finding.at.file), "line": str(finding.at.line)} if finding.at else {}
        properties = ",".join(f"{k}={_escape(v, ':,')}" for k, v in (place | {"title": f"curry {finding}"}).items())
        level = "notice" if finding.severity is Severity.NOTE else finding.severity
        lines.append(f"::{level} {properties}::{_escape(_text(finding))}")
    return "\n".join(lines)


def sarif(report: Report) -> dict[str, Any]:
    def result(finding: Finding) -> dict[str, Any]:
        places = [
            {
                "physicalLocation": {
                    "artifactLocation": {"uri": quote(_relative(at.file))},
                    "region": {"startLine": at.line},
                }
            }
            for at in filter(None, [finding.at])
        ]
        return {
            "ruleId": finding.code,
            "level": finding.severity,
            "message": {"text": _text(finding)},
            "locations": places,
        }

    rules = [{"id": code} for code in dict.fromkeys(finding.code for finding in report.findings)]
    driver = {"name": "curry", "version": __version__, "rules": rules}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": list(map(result, report.findings))}],
    }
