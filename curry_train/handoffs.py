"""Following a crash upstream from Python, and trying shapes before any run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from curry_core.backend import Surveyor
from curry_core.finding import Finding, Report
from curry_core.handoff import shape_cases
from curry_core.handoff.crash import Crash
from curry_core.handoff.pin import listening
from curry_core.handoff.survey import add_row, diagnose_crash
from curry_core.handoff.walk import remarks
from curry_core.plugins import backends
from curry_train.report.result import Result
from curry_train.report.terminal import render, render_survey


@dataclass
class Survey:
    rows: list[dict] = field(default_factory=list)  # one for each `handoff` call
    findings: list[Finding] = field(default_factory=list)  # a crash, or a float16 overflow
    remarks: list[str] = field(default_factory=list)  # implicit broadcasts, bare squeezes, scattered moves

    def __str__(self) -> str:
        return render(Report(self.findings)) if self.findings else "\n".join([*render_survey(self.rows), *self.remarks])

    def _repr_html_(self) -> str:
        return Result(self.findings, Report(self.findings))._repr_html_()


@contextmanager
def survey() -> Iterator[Survey]:
    """Record the handoffs inside the block. If it crashes in a tensor operation, print the walk upstream.

    The error is raised on as it was.
    """
    found = Survey()
    with ExitStack() as stack:
        stack.enter_context(listening(partial(add_row, found.rows)))
        watchers = [stack.enter_context(backend.survey()) for backend in backends() if isinstance(backend, Surveyor)]
        error: Exception | None = None
        try:
            yield found
        except Exception as raised:
            error = raised
            raise
        finally:
            stack.close()
            crashes: list[Crash] = [crash for watcher in watchers for crash in watcher.crashes(error)]
            found.remarks = [remark for watcher in watchers for remark in remarks(watcher.ops())]
            blamed = [None] if hasattr(error, "hypothesis") or not crashes else crashes
            found.findings = list(filter(None, (diagnose_crash(error, crash, found.rows) for crash in blamed)))
            if found.findings:
                print(found, file=sys.stderr)


def check_shapes(build_model: Callable[[], Any], inputs: Any, **sizes: tuple[int, ...]) -> Result:
    """Run a model on shapes alone, with no weights and no GPU. Returns the errors found.

    build_model: makes the model. It is called with allocation switched off.
    inputs: one input, a tuple of them, or a dict of keyword arguments. Each is a `Triple` with named axes, such as
        `Triple("batch seq", "int64", "cuda")`; a shape alone, for float32; or an example array, batch first.
    sizes: the lengths to try for a named axis, the usual one first: `seq=(128, 1, 512)`.
    """
    report = shape_cases.try_shapes(build_model, inputs, sizes)
    return Result([finding for finding in report.findings if finding.severity == "error"], report)
