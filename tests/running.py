"""Running the `curry` command on a script, as a user would."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

CURRY = [sys.executable, "-m", "curry_train"]


@dataclass
class Ran:
    status: int
    output: str
    report: dict
    source: str

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "note"]

    @property
    def codes(self):
        return [finding["code"] for finding in self.alarms]

    def blamed(self, code):
        (finding,) = [finding for finding in self.alarms if finding["code"] == code]
        return self.source.splitlines()[finding["line"] - 1]

    def status_of(self, code):
        return next(check["status"] for check in self.report["checks"] if check["name"] == code)


def curry(folder, command, *args, source=None, **options):
    script, report = Path(folder, "train.py"), Path(folder).with_suffix(".json")
    if source is not None:
        script.write_text(textwrap.dedent(source), encoding="utf-8")
    report.unlink(missing_ok=True)
    arguments = [*CURRY, command, "--json", str(report), *map(str, args or ["train.py"])]
    done = subprocess.run(
        arguments, cwd=folder, capture_output=True, text=True, errors="replace", timeout=240, **options
    )
    found = json.loads(report.read_text()) if report.exists() else {}
    assert "the rule itself failed" not in str(found), found
    return Ran(
        done.returncode, done.stdout + done.stderr, found, script.read_text(encoding="utf-8") if script.exists() else ""
    )


def edited(source, *edits):
    """The source with each (old, new) applied. An edit that no longer fits fails the test."""
    for old, new in zip(edits[::2], edits[1::2]):
        assert old in source, old
        source = source.replace(old, new)
    return source


def bare(folder):
    """What the script prints without curry."""
    return subprocess.check_output([sys.executable, "train.py"], cwd=folder, text=True)


def assert_one_finding(folder, code, line, script, *edits):
    ran = curry(folder, "check", source=edited(script, *edits))
    assert ran.codes == [code], ran.output
    assert line in ran.blamed(code), ran.output
    assert ran.status == (ran.alarms[0]["severity"] == "error")
