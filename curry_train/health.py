"""Watching a run from Python, and judging a record."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from curry_core.backend import Recorder
from curry_core.config import ConfigError, load_config, parse_groups, refuse_unknown
from curry_core.finding import Finding
from curry_core.health.flags import Flag
from curry_core.health.judge import diagnose_attempts
from curry_core.health.run import Run
from curry_core.health.thresholds import Thresholds
from curry_core.plugins import backends
from curry_core.record.reader import read_record
from curry_train.report.result import Result
from curry_train.report.terminal import render_finding


@contextmanager
def watch(
    model: Any = None,
    optimizer: Any = None,
    *,
    record: Path | str | None = None,
    every: int | None = None,
    thresholds: Thresholds | None = None,
    groups: dict[str, dict[str, Any]] | None = None,
    on_flag: Callable[[Finding], Any] | None = None,
    stop_on: Iterable[Flag | str] | Flag | str = (),
    tensorboard: Any = None,
) -> Iterator[Run]:
    """Watch the training inside the block. It changes nothing about it. `run.flags` has what was raised.

    model, optimizer: PyTorch's; found by watching if left out. A JAX step that was jitted before the block
        is passed through `run.wrap(step)`.
    record: a folder for the record. Without one, flags are raised but nothing is kept.
    every: sample every so many steps. The default samples densely at first, then backs off.
    groups: channels that should stay separate, for LEAKAGE: `{"encoder.fc": {"style": (0, 8), "content": (8, 16)}}`.
    on_flag: called once with each finding. stop_on: flags that end the run with `FlagRaised`.
    tensorboard: a `SummaryWriter` for the flags and headline statistics.
    """
    if every is not None and every < 1:
        raise ConfigError(f"every must be at least 1, not {every}")
    config = load_config()
    config = replace(
        config,
        every=every or config.every,
        thresholds=thresholds or config.thresholds,
        groups=parse_groups(groups or config.groups),
    )
    names = list(map(str, [stop_on] if isinstance(stop_on, Flag | str) else stop_on))
    refuse_unknown(names, Flag.__members__, "flag")
    run = Run(None if record is None else Path(record).absolute(), config, filter(None, [_show, on_flag]), names)
    if tensorboard is not None:
        run.on_flag.append(
            lambda finding: tensorboard.add_text(
                f"curry/{finding.code}", f"```\n{render_finding(finding)}\n```", run.step
            )
        )
        run.on_sample.append(
            lambda step, values: [
                tensorboard.add_scalar(f"curry/{name}", value, step) for name, value in values.items()
            ]
        )
    with ExitStack() as stack:
        stack.callback(run.close)
        for backend in backends():
            if isinstance(backend, Recorder):
                with run.guarded():
                    stack.enter_context(backend.record(run, model, optimizer))
        yield run


def _show(finding: Finding) -> None:
    if finding.ranks in ((), (0,)) or finding.code in ("NAN", "INF"):
        print(f"\n{render_finding(finding)}\n", file=sys.stderr)


def diagnose(record: Path | str, thresholds: Thresholds | None = None) -> Result:
    """The findings of a record, finished or live. It needs no framework."""
    config = load_config()
    report = diagnose_attempts(
        read_record(record), replace(config, thresholds=thresholds or config.thresholds), Path(record)
    )
    return Result(report.findings, report)
