"""Running rules over facts."""

from collections.abc import Iterable
from dataclasses import replace

from curry_core.config import Config
from curry_core.finding import Check, Finding, Report, Severity, Skip
from curry_core.preflight.facts import Facts, brief
from curry_core.preflight.rule import Rule


def judge(facts: Facts, rules: Iterable[Rule], config: Config) -> Report:
    """A rule that cannot look, or that raises, is skipped with the reason; the others still run."""
    chosen = [rule for rule in rules if config.enables(rule.code)]
    found: dict[str, list[Finding]] = {}
    skipped: dict[str, str] = {}
    for rule in chosen:
        try:
            findings = [replace(f, code=rule.code, severity=f.severity or rule.severity) for f in rule.judge(facts)]
            found[rule.code] = _one_a_line([finding for finding in findings if config.keeps(finding)])
        except Skip as skip:
            skipped[rule.code] = str(skip)
        except Exception as error:
            facts.lose(error)
            skipped[rule.code] = f"the rule itself failed, which is worth reporting to its authors: {brief(error)}"
    for rule in chosen:
        for symptom in rule.explains if _failed(found.get(rule.code, [])) else ():
            if found.get(symptom):
                del found[symptom]
                skipped[symptom] = f"what it sees follows from {rule.code}; fix that first"
    checks = [
        Check(rule.code, "failed" if _failed(found[rule.code]) else "passed")
        if rule.code in found
        else Check(rule.code, "skipped", skipped[rule.code])
        for rule in chosen
    ]
    return Report([finding for findings in found.values() for finding in findings], checks)


def _failed(findings: list[Finding]) -> bool:
    return any(finding.severity is not Severity.NOTE for finding in findings)


def _one_a_line(findings: list[Finding]) -> list[Finding]:
    kept: dict[object, Finding] = {}
    for finding in findings:
        kept.setdefault((finding.severity, finding.at or finding.where), finding)
    return list(kept.values())
