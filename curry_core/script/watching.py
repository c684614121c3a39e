"""`curry watch` inside the script's process."""

import atexit
import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import orjson

from curry_core.backend import Recorder
from curry_core.config import parse_config
from curry_core.finding import Finding
from curry_core.health.run import Run
from curry_core.patching import Patches
from curry_core.script.boot import settings

_recorders = ExitStack()


@cache
def _run() -> Run:
    def tell(finding: Finding) -> None:
        if not run.rank or finding.code in ("NAN", "INF"):
            with suppress(OSError), open(settings()["flags"], "ab") as file:
                file.write(orjson.dumps(finding.to_json()) + b"\n")

    def finish() -> None:
        if os.getpid() == run.process:  # a forked loader worker holds a copy of the run
            _recorders.close()
            run.close()

    def on_exit(original: Any, status: int) -> None:
        finish()
        original(status)

    run = Run(
        Path(settings()["record"]), parse_config(settings()["config"]), [tell], settings()["stop_on"], settings()["id"]
    )
    atexit.register(finish)
    Patches().around(os, "_exit", on_exit)
    return run


def attach(backend: Any) -> None:
    if isinstance(backend, Recorder):
        _recorders.enter_context(backend.record(_run(), None, None))
