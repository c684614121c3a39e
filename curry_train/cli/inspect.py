"""`curry inspect`: runs the script, and keeps the inspection's state in a file."""

import json
import linecache
from dataclasses import asdict
from pathlib import Path

from curry_core.finding import Report
from curry_core.handoff.inspector import Inspection, OutOfOrder, Trial
from curry_train.cli.check import run_check
from curry_train.cli.output import Output, Refusal, refusing


def run_inspect(
    script: tuple[str, ...], prediction: tuple[str, str] | None, reset: bool, path: Path, output: Output
) -> int:
    """0 with a verdict, 1 while the inspection is open, 2 for a step out of order."""
    if reset:
        path.unlink(missing_ok=True)
        if not script:
            return 0
    inspection = _load(path, script)
    report, said = Report(), []
    try:
        if prediction:
            said = inspection.predict(prediction[0], prediction[1].upper())
        if script or not prediction:
            outcome = run_check(tuple(inspection.script), output.config)
            if outcome.status == 2 and not outcome.failed:
                raise Refusal(outcome.report.summary)
            report = Report([outcome.crash] if outcome.crash else [], summary=outcome.report.summary)
            said = inspection.advance(
                Trial(
                    outcome.crash,
                    outcome.failed,
                    outcome.handoffs,
                    {file: linecache.getlines(file) for file in outcome.files},
                )
            )
    except OutOfOrder as error:
        raise Refusal(str(error)) from None
    with refusing():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".draft")).write_text(json.dumps(asdict(inspection)), encoding="utf-8")
        draft.replace(path)
    report.summary = "\n".join(filter(None, [report.summary, *said]))
    shown = ("stage", "prediction", "pin", "held", "outcome", "verdict")
    output.emit(report, more={"inspection": {name: getattr(inspection, name) for name in shown}})
    return 0 if inspection.verdict else 1


def _load(path: Path, script: tuple[str, ...]) -> Inspection:
    if not path.exists():
        if not script:
            raise Refusal("no inspection is open; begin one with `curry inspect train.py`")
        return Inspection(list(script))
    try:
        inspection = Inspection(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise Refusal(f"{path} is damaged; begin again with --reset") from None
    if script and list(script) != inspection.script and inspection.stage != "done":
        raise Refusal(f"an inspection of `{' '.join(inspection.script)}` is open; finish it, or drop it with --reset")
    inspection.script = list(script) or inspection.script
    return inspection
