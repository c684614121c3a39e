"""Judges samples one by one. A live run and `diagnose` both use it, so they agree."""

from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np

from curry_core.config import Config
from curry_core.finding import Check, Finding, Report, Severity, Skip, merge
from curry_core.health.flags import Flag
from curry_core.health.rules import EXPLAINS, RULES
from curry_core.health.window import Window
from curry_core.record.schema import Attempt, Layer, NonFinite, Sample
from curry_core.source import Location

MAX_LAYERS_A_FLAG = 8


class Judge:
    def __init__(self, config: Config, layers: list[Layer]) -> None:
        self.config = config
        self.raised: dict[tuple, Finding] = {}
        self.unseen: dict[str, str] = {}
        self.non_finite: NonFinite | None = None
        size = max(2, int(config.thresholds.window))
        self._window = Window(layers, config.thresholds, self.unseen, deque(maxlen=size), deque(maxlen=size))
        self._reasons: dict[str, str | None] = {}  # why a flag was skipped; None once it has looked
        self._unjudged = 0

    def add(self, sample: Sample) -> list[Finding]:
        window = self._window
        gap = sample.step - window.step if window.recent else 0
        window.recent.append(sample)
        if len(window.first) < (window.recent.maxlen or 0):
            window.first.append(sample)
        if not np.isnan(sample.columns["update_rank"]).all() or sample.masks.get("unheard"):
            window.deep.append(sample)
        if sample.input_costs:
            window.probes.append(sample)
        self._unjudged += 1
        # Under dense sampling each window is judged once, rather than at every step.
        return self.judge() if gap > 4 or sample.step <= 32 or self._unjudged >= len(window.first) else []

    def add_non_finite(self, event: NonFinite) -> list[Finding]:
        earlier = self.judge()
        self.non_finite = event
        flag = Flag.NAN if event.value == "NaN" else Flag.INF
        at = Location(event.file, event.line) if event.file and event.line else None
        message = f"{event.value} first appears at step {event.step}, in {event.place}"
        return earlier + self._keep(
            [Finding(message, flag.about, at, None, (), flag.name, Severity.ERROR, steps=(event.step, event.step))]
        )

    def judge(self) -> list[Finding]:
        if not self._unjudged or self.non_finite:
            return []
        self._unjudged, new = 0, []
        for flag, rule in RULES.items():
            try:
                with np.errstate(all="ignore"):
                    new += self._keep(list(rule(self._window)) if self.config.enables(flag.name) else [])
                self._reasons[flag.name] = None
            except Skip as skip:
                if self._reasons.get(flag.name, "") is not None:
                    self._reasons[flag.name] = str(skip)
        return new

    def _keep(self, findings: list[Finding]) -> list[Finding]:
        new = []
        for finding in filter(self.config.keeps, findings):
            key = (
                finding.code,
                finding.where if finding.code in _BY_LAYER else None,
                finding.detail if isinstance(finding.detail, str) else None,
            )
            if earlier := self.raised.get(key):
                self.raised[key] = replace(earlier, steps=(earlier.steps[0], finding.steps[1]))
                if earlier.severity is finding.severity or finding.severity is Severity.NOTE:
                    continue
            others = self.raised.values()
            explained = any(
                finding.code in EXPLAINS.get(o.code, ())
                and (o.where == finding.where or o.code != "DEAD" or finding.code not in _BY_LAYER)
                for o in others
            )
            if earlier or not (explained or sum(other.code == finding.code for other in others) >= MAX_LAYERS_A_FLAG):
                self.raised[key] = finding
                new.append(finding)
        return new

    def report(self) -> Report:
        failed = {finding.code for finding in self.raised.values() if finding.severity is not Severity.NOTE}
        looked = bool(self._window.first or self.non_finite)
        reasons = self._reasons | (dict.fromkeys(("NAN", "INF")) if looked else {})
        default = self.unseen.get(
            "anything", "the run turned non-finite first" if self.non_finite else "no training step was seen"
        )
        checks = [
            Check(name, "failed")
            if name in failed
            else Check(name, "skipped", why)
            if (why := reasons.get(name, default))
            else Check(name, "passed")
            for name in Flag.__members__
            if self.config.enables(name)
        ]
        if looked and "anything" in self.unseen:
            checks.append(Check("the rest of the run", "skipped", default))
        return Report(list(self.raised.values()), checks)


_BY_LAYER = frozenset({"DEAD", "SATURATED", "DEAD_CHANNELS", "IGNORED_CHANNELS", "LEAKAGE"})


def diagnose_attempt(attempt: Attempt, config: Config) -> Report:
    judge = Judge(config, attempt.layers)
    judge.unseen |= attempt.unseen
    first = min(attempt.non_finite.values(), key=lambda event: event.step, default=None)
    for sample in attempt.samples:
        if first is None or sample.step < first.step:
            judge.add(sample)
    judge.add_non_finite(first) if first else judge.judge()
    report = judge.report()
    if first and len(attempt.ranks) > 1:
        ranks = tuple(sorted(rank for rank, event in attempt.non_finite.items() if event.step == first.step))
        report.findings = [replace(f, ranks=ranks) if f.severity is Severity.ERROR else f for f in report.findings]
    return report


def diagnose_attempts(attempts: list[Attempt], config: Config, folder: Path) -> Report:
    reports = [diagnose_attempt(attempt, config) for attempt in attempts]
    for attempt, report in zip(attempts, reports) if len(attempts) > 1 else ():
        report.findings = [replace(f, evidence=(*f.evidence, f"in attempt {attempt.number}")) for f in report.findings]
    findings = [finding for report in reports for finding in report.findings]
    steps = sum(
        max([s.step for s in a.samples[-1:]] + [e.step for e in a.non_finite.values()], default=0) for a in attempts
    )
    ranks = max((len(attempt.ranks) for attempt in attempts), default=1)
    summary = f"sampled up to step {steps}" + (f" on {ranks} ranks" if ranks > 1 else "") + f", recorded in {folder}."
    return Report(findings, merge(reports).checks or Judge(config, []).report().checks, summary).sorted()
