"""`curry watch`, `curry diagnose` and `curry report`."""

import json
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import click

from curry_core.config import refuse_unknown
from curry_core.finding import Finding, Severity
from curry_core.health.flags import Flag
from curry_core.health.judge import diagnose_attempts
from curry_core.record.reader import RecordError, read_record
from curry_train.cli.launch import Launch, on_signals
from curry_train.cli.output import Output, Refusal, refusing, split_codes
from curry_train.report.terminal import render_finding


def run_watch(script: tuple[str, ...], record: Path | None, stop_on: tuple[str, ...], output: Output) -> int:
    with refusing():
        refuse_unknown(split_codes(stop_on), Flag.__members__, "flag")
    folder = record or Path(".curry", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    shown: set[tuple] = set()
    with tempfile.NamedTemporaryFile(prefix="curry-flags-") as flags:
        settings = {
            "command": "watch",
            "record": str(folder.absolute()),
            "flags": flags.name,
            "stop_on": split_codes(stop_on),
        }
        launch = Launch(script, output.config, {}, output.script_stdout, **settings)
        pending, status = b"", None
        # Ctrl-C at a terminal reaches the script by itself.
        with on_signals(
            lambda number: (
                launch.process.send_signal(number) if number != signal.SIGINT or not launch.has_terminal else None
            )
        ):
            while status is None:
                with suppress(subprocess.TimeoutExpired):
                    status = launch.process.wait(0.25)
                *lines, pending = (pending + flags.read()).split(b"\n")
                for finding in (Finding.from_json(json.loads(line)) for line in lines):
                    if (key := (finding.code, finding.where, finding.severity)) not in shown:
                        shown.add(key)
                        click.echo(f"\n{render_finding(finding, colour=True)}\n", err=True)
    try:
        attempts = read_record(folder, launch.name)
    except (RecordError, OSError):
        attempts = []
    report = diagnose_attempts(attempts, output.config, folder)
    if not attempts:
        report.summary = "no record was made: no training step was seen, or the folder could not be written."
    try:
        output.emit(report, attempts, shown=shown)
    except Refusal as refusal:
        refusal.show()
    return status if status >= 0 else 128 - status


def run_diagnose(record: Path, output: Output) -> int:
    with refusing():
        attempts = read_record(record)
    report = diagnose_attempts(attempts, output.config, record)
    output.emit(report, attempts)
    return 1 if report.of(Severity.ERROR) else 0
