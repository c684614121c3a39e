"""The options that every command shares: what to check, and where the report goes."""

import json
import re
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from curry_core.config import ConfigError, load_config, parse_config
from curry_core.finding import Report
from curry_core.record.reader import RecordError
from curry_train.report import ci, terminal


class Refusal(click.ClickException):
    exit_code = 2


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (ConfigError, RecordError, OSError) as error:
        raise Refusal(str(error)) from None


def split_codes(values: tuple[str, ...]) -> list[str]:
    return [code for value in values for code in re.split(r"[,\s]+", value) if code]


class Output:
    def __init__(
        self,
        json_path: Path | None = None,
        html_path: Path | None = None,
        style: str = "text",
        select: tuple[str, ...] = (),
        ignore: tuple[str, ...] = (),
        verbose: bool = False,
        **overrides: int | None,
    ) -> None:
        self.json_path, self.html_path, self.style, self.verbose = json_path, html_path, style, verbose
        with refusing():
            table = asdict(load_config())
            table |= {
                "select": split_codes(select) or table["select"],
                "ignore": [*table["ignore"], *split_codes(ignore)],
            }
            self.config = parse_config(table | {key: value for key, value in overrides.items() if value})

    @property
    def script_stdout(self) -> Any:
        """SARIF needs standard output to itself."""
        return sys.stderr if self.style == "sarif" else None

    def emit(
        self, report: Report, record: Any = None, more: dict[str, Any] | None = None, shown: Container[tuple] = ()
    ) -> None:
        """`shown` are the findings that were printed as they were raised."""
        new = [
            finding
            for finding in report.sorted().findings
            if (finding.code, finding.where, finding.severity) not in shown
        ]
        text = terminal.render(report, colour=True, skipped=self.verbose, findings=new)
        if not self.verbose and any(check.status == "skipped" for check in report.checks):
            text += " (--verbose says why)"
        click.echo(f"\n{text}", err=self.style == "sarif")
        if self.style != "text":
            click.echo(ci.github(report) if self.style == "github" else json.dumps(ci.sarif(report), indent=1))
        with refusing():
            if self.json_path:
                _write(self.json_path, json.dumps(report.to_json() | (more or {}), indent=1))
            if self.html_path:
                from curry_train.report.html import render_page

                _write(self.html_path, render_page(report, record))
                click.echo(f"curry: wrote {self.html_path}", err=True)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
