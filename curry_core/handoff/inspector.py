"""The bookkeeping of `curry inspect`: crash, survey, prediction, one pin, outcome, verdict, in that order."""

import hashlib
from dataclasses import dataclass, field

from curry_core.finding import Finding
from curry_core.source import Location

GREEN_RUNS = 2
LIMITS = "This holds for the batches that ran and for this revision. It says nothing about what the axes mean."


class OutOfOrder(Exception):
    """The step that was asked for isn't the next one. Nothing has changed."""


@dataclass(frozen=True)
class Trial:
    """One run of the script."""

    crash: Finding | None
    failed: bool  # for any reason
    declared: list[dict]  # its handoffs, as survey rows
    sources: dict[str, list[str]]  # the user's files, by line


@dataclass
class Inspection:
    """Plain values, kept in a file between runs. It holds digests of source lines, not the lines."""

    script: list[str]
    stage: str = "new"  # then: surveyed, predicted, done
    error: str = ""
    hypothesis: str = ""
    crash_line: str = ""  # a digest, as lines move
    suspect_line: str = ""
    survey: list[dict] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)  # the tags of those that were there at the last survey
    prediction: list[str] = field(default_factory=list)
    pin: dict | None = None
    held: bool | None = None
    outcome: str | None = None  # cleared, moved or unchanged
    green: list[str] = field(default_factory=list)  # the revision of each green run in a row
    verdict: str | None = None

    def predict(self, tag: str, hypothesis: str) -> list[str]:
        if self.stage not in ("surveyed", "predicted") or self.pin:
            raise OutOfOrder("a prediction comes after the survey and before the pin; run `curry inspect train.py`")
        if hypothesis not in ("H1", "H2"):
            raise OutOfOrder("predict H1 (a wrong dimension) or H2 (a wrong device or dtype)")
        self.stage, self.prediction = "predicted", [tag, hypothesis]
        return [
            f"Prediction: {tag}, {hypothesis}.",
            f'Next: add one pin, curry.handoff("{tag}", ...) with what '
            f"you expect there, and run `curry inspect` again.",
        ]

    def advance(self, trial: Trial) -> list[str]:
        """Take in a run, and say what it means and what comes next."""
        if self.stage in ("new", "done"):
            if trial.crash is None:
                raise OutOfOrder("the script doesn't crash in a tensor operation, so there is nothing to inspect")
            return self._begin(trial)
        pins = {row["tag"]: row for row in trial.declared if row["expects"] and row["tag"] not in self.pins}
        if self.stage == "surveyed":
            if pins or trial.crash is None:
                raise OutOfOrder("predict first: `curry inspect --predict TAG H1` or H2, and only then pin or fix")
            return self._begin(trial)
        written = _count_pins(trial) - self.lines.count("pin")
        if len(pins) > 1 or (pins and written > 1):
            raise OutOfOrder(
                f"{max(len(pins), written)} pins are new; one pin a run, or the outcome can't tell which mattered"
            )
        self.pin = next(iter(pins.values()), None)
        rows = list(trial.crash.survey) if trial.crash else trial.declared
        said = _changes(self.survey, rows)
        if trial.crash or trial.failed:
            self.green = []
            return said + self._still_failing(trial, rows)
        return said + self._cleared(trial)

    def _begin(self, trial: Trial) -> list[str]:
        crash = trial.crash
        assert crash
        vars(self).update(
            vars(Inspection(self.script, "surveyed", _error_of(crash), str(crash.detail), outcome=self.outcome))
        )
        self.crash_line, self.suspect_line = _digest_at(crash.noticed_at or crash.at), _digest_at(crash.at)
        self.survey, self.lines = list(crash.survey), _line_digests(trial)
        self.pins = [row["tag"] for row in trial.declared if row["expects"]]
        return [
            "Next: say which handoff is at fault, and how: `curry inspect "
            "--predict TAG H1` (a dimension) or H2 (a device or dtype)."
        ]

    def _still_failing(self, trial: Trial, rows: list[dict]) -> list[str]:
        crash = trial.crash
        if crash and self.pin and self.pin["status"] == "diverged":
            self.outcome, self.held = "unchanged", [self.pin["tag"], crash.detail] == self.prediction
            return [
                f"Outcome: unchanged. The pin at {self.pin['at']} diverges "
                f"with {crash.detail}. {self._on_prediction()}",
                "Next: correct the tensor upstream of the pin, and run again.",
            ]
        if crash and _error_of(crash) != self.error:
            self.outcome = "moved"
            return ["Outcome: moved. This is another crash, so a new survey begins.", *self._begin(trial)]
        self.outcome = "unchanged"
        if self.pin is None:
            return ["Outcome: unchanged, and no new pin ran. Next: add one, upstream of the crash."]
        self.held = False
        said = [f"Outcome: unchanged. The pin at {self.pin['at']} matches. {self._on_prediction()}"]
        if open_rows := [row["tag"] for row in rows if row["status"] != "matching"]:
            return [
                *said,
                f"No verdict while these rows are open: {', '.join(open_rows)}.",
                *(self._begin(trial) if crash else []),
            ]
        self.stage, self.verdict = "done", "The tensors are cleared: every handoff matches, and the run still fails."
        return [
            *said,
            f"Verdict: {self.verdict} Look at the values: `curry check` for the data, `curry watch` for the run.",
            LIMITS,
        ]

    def _cleared(self, trial: Trial) -> list[str]:
        self.outcome = "cleared"
        now = _line_digests(trial)
        only_the_crash_line = (
            set(self.lines) - set(now) == {self.crash_line} != {self.suspect_line}
            and len(set(now) - set(self.lines) - {"pin"}) <= 1
        )
        unknown = [row["tag"] for row in trial.declared if row["status"] == "UNKNOWN"]
        if self.pin is None or only_the_crash_line or unknown:
            self.green = []
            if unknown:
                return [
                    f"Outcome: cleared, but there is no verdict while a row is UNKNOWN: "
                    f"{', '.join(unknown)}. Give it an expectation, or remove it."
                ]
            why = (
                "only the crash line was patched, and the fault is upstream"
                if only_the_crash_line
                else "no pin guards the handoff"
            )
            return [f"Outcome: cleared, but not complete: {why}. Next: fix and pin it where it begins."]
        revision = _digest("".join(line for lines in trial.sources.values() for line in lines))
        self.green = [*(run for run in self.green if run == revision), revision]
        self.held = self.held if self.held is not None else [self.pin["tag"], self.hypothesis] == self.prediction
        if len(self.green) < GREEN_RUNS:
            return [
                f"Outcome: cleared. {self._on_prediction()}",
                "Next: run once more, unchanged; a verdict takes two green runs.",
            ]
        self.stage, self.verdict = (
            "done",
            f"{self.hypothesis} at {self.pin['tag']} is fixed. The assertion at {self.pin['at']} now guards it.",
        )
        return [f"Verdict: {self.verdict} {self._on_prediction()}", f"Revision {revision}. {LIMITS}"]

    def _on_prediction(self) -> str:
        return f"The prediction ({', '.join(self.prediction)}) {'held' if self.held else 'did not hold'}."


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:8]


def _digest_at(at: Location | None) -> str:
    return _digest(at.text) if at else ""


def _error_of(crash: Finding) -> str:
    return _digest(crash.evidence[0] if crash.noticed_at else crash.message)


def _is_pin(line: str) -> bool:
    code = line.partition("#")[0]
    return "handoff(" in code and any(f"{word}=" in code for word in ("shape", "dtype", "device"))


def _count_pins(trial: Trial) -> int:
    return _line_digests(trial).count("pin")


def _line_digests(trial: Trial) -> list[str]:
    return [
        "pin" if _is_pin(line) else _digest(line)
        for lines in trial.sources.values()
        for line in lines
        if line.strip() and "curry_train" not in line
    ]


def _changes(before: list[dict], after: list[dict]) -> list[str]:
    earlier = {row["tag"]: row["triple"] for row in before}
    changed = {row["tag"]: row["triple"] for row in after if earlier.get(row["tag"], row["triple"]) != row["triple"]}
    return [f"Changed since the survey: {tag} was {earlier[tag]}, and is {triple}." for tag, triple in changed.items()]
