"""What the Python interfaces return: a list that also prints as a report."""

from collections.abc import Iterable
from typing import Any

from curry_core.finding import Report, Severity
from curry_train.report.terminal import render


class Result(list):
    def __init__(self, items: Iterable[Any], report: Report) -> None:
        super().__init__(items)
        self.report = report
        self.warnings, self.notes = report.of(Severity.WARNING), report.of(Severity.NOTE)
        self.skipped = [check for check in report.checks if check.status == "skipped"]

    def __str__(self) -> str:
        return render(self.report)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from curry_train.report.html import render_fragment

        return render_fragment(self.report)
