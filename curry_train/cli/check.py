"""`curry check`: run the script in a child, and merge what its processes report."""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from curry_core.config import Config
from curry_core.finding import Check, Finding, Report, Severity, merge
from curry_core.source import Location
from curry_train.cli.launch import Launch, on_signals

SECONDS_FOR_OTHER_RANKS = 15
SECONDS_AFTER_INTERRUPT = 5
DRY_RUN = {
    "WANDB_MODE": "disabled",
    "WANDB_SILENT": "true",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVCLIVE_TEST": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCHDYNAMO_DISABLE": "1",  # compiling takes longer than the check, and hides the operations
    "TORCH_COMPILE_DISABLE": "1",
    "MPLBACKEND": "agg",  # a window would wait to be closed
    "PYTHONDONTWRITEBYTECODE": "1",
}


@dataclass
class Outcome:
    report: Report
    status: int
    crash: Finding | None = None
    handoffs: list[dict] = field(default_factory=list)
    failed: bool = False  # the script itself did
    files: list[str] = field(default_factory=list)  # the user's, that ran


def run_check(script: tuple[str, ...], config: Config, stdout: Any = None) -> Outcome:
    click.echo(f"curry: checking {' '.join(script)}", err=True)
    parts, status, interrupted = _run(script, config, stdout, shorten=True)
    if status and not interrupted and any(part["cut_data_short"] and not part["stopped"] for part in parts):
        click.echo(
            "curry: the script may have failed because data was skipped; checking again without skipping", err=True
        )
        parts, status, interrupted = _run(script, config, stdout, shorten=False)
    return _outcome(parts, status, interrupted, config)


def _run(script: tuple[str, ...], config: Config, stdout: Any, shorten: bool) -> tuple[list[dict], int, bool]:
    with tempfile.TemporaryDirectory(prefix="curry-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        (folder / "tmp").mkdir()
        environment = DRY_RUN | {"TMPDIR": str(folder / "tmp"), "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        extensions = {"jaxtyping": "curry_contracts.enforcing", "curry_core.handoff.pin": "curry_core.handoff.survey"}
        signals: list[int] = []
        with on_signals(signals.append):
            launch = Launch(
                script,
                config,
                environment,
                stdout,
                command="check",
                folder=str(folder),
                shorten=shorten,
                extensions=extensions,
            )
            try:
                _wait(launch, folder, signals)
                status = launch.process.poll() or 0
            finally:
                launch.kill_all()
        return [json.loads(file.read_bytes()) for file in sorted(folder.glob("report-*"))], status, bool(signals)


def _wait(launch: Launch, folder: Path, signals: list[int]) -> None:
    """Until the script ends, or every process that trains has reported, or the rest have had their time."""
    deadline, told = float("inf"), False
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            launch.process.wait(0.02)
            return
        if signals and not told:
            launch.process.terminate()
            deadline, told = time.monotonic() + SECONDS_AFTER_INTERRUPT, True
        if stopped := next(folder.glob("stopped-*"), None):
            deadline = min(deadline, time.monotonic() + SECONDS_FOR_OTHER_RANKS)
            # Ranks that never sync may be far apart: one can end before another begins.
            reports = [folder / file.name.replace("training", "report") for file in folder.glob("training-*")]
            expected = int(stopped.name.rpartition("-")[2])
            if all(map(Path.exists, reports)) and (len(reports) >= expected or expected == 1):
                return


def _outcome(parts: list[dict], status: int, interrupted: bool, config: Config) -> Outcome:
    report = merge(Report.from_json(part["report"]) for part in parts)
    trained = [part for part in parts if part["trained"]]
    stopped = any(part["stopped"] for part in parts)
    failed = bool(status) and not stopped and not interrupted
    crashes = merge(Report(list(map(Finding.from_json, part["crash"]))) for part in parts).findings if failed else []
    # Past the check's own steps, only a crash in a tensor operation counts against the script.
    gave_way = failed and not crashes and any(part["looked_ahead"] for part in parts)
    failed &= not gave_way
    if report.checks and any(part["replicas"] for part in trained):
        report = merge([report, _compare_ranks(trained, config)])
    if crashes:
        broken = any(finding.code == "output-shape" for finding in report.findings)
        report.findings[:0] = [] if broken else crashes
        report.checks.append(Check(crashes[0].code, "failed"))
    steps = max((part["steps"] for part in parts), default=0)
    reason = next((part["reason"] for part in parts if part["reason"]), "")
    reason = f"the script failed for its own reasons (status {status})" if gave_way else reason
    ran = f"{steps} step{'s' * (steps != 1)}" + (f" on {len(trained)} ranks" if len(trained) > 1 else "")
    if interrupted:
        report.summary = f"interrupted after {ran}."
    elif crashes:
        report.summary = f"the script crashed in a tensor operation after {ran}."
    elif failed:
        report.summary = f"could not check: the script failed for its own reasons (status {status}) after {ran}."
    elif not trained:
        report.summary = (
            f"could not check: {reason or 'the script ended without training, as it computed no gradient'}."
        )
    else:
        report.summary = f"checked {ran}" + (f", until {reason}." if reason else ".")
    looked = any(check.status != "skipped" for check in report.checks) and (steps or report.findings)
    code = 1 if report.of(Severity.ERROR) and not interrupted and (crashes or not failed) else 0
    if not code and (interrupted or failed or not looked):
        code = 2
    handoffs = [row for part in parts for row in part["handoffs"]]
    return Outcome(
        report,
        code,
        crashes[0] if crashes else None,
        handoffs,
        failed,
        sorted({file for part in parts for file in part["files"]}),
    )


def _compare_ranks(parts: list[dict], config: Config) -> Report:
    from curry_core.preflight.facts import Facts, Replica
    from curry_core.preflight.rule import all_rules
    from curry_core.preflight.runner import judge

    entries = sorted((entry for part in parts for entry in part["replicas"]), key=lambda entry: entry["rank"])
    places = [{k: Location(*v) for k, v in entry.items() if k.endswith("at") and v} for entry in entries]
    facts = Facts(parts[0]["words"], observed=True, replicas=[Replica(**e | p) for e, p in zip(entries, places)])
    report = judge(facts, [rule for rule in all_rules() if rule.scope == "ranks"], config)
    if any(f["code"] == "gradient-sync-bypassed" for part in parts for f in part["report"]["findings"]):
        report = replace(report, findings=[finding for finding in report.findings if finding.code != "replicas-drift"])
    return report
