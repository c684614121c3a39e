"""What the trainers' callbacks share: preflight at the start, and a watch from then on."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from curry_core.health.run import Run
from curry_train.health import watch
from curry_train.infra.preflight import PreflightResult, run_preflight


class TrainerGuard:
    """block: raise the first `PreflightError`, rather than only printing it. Other keywords go to `watch`."""

    def __init__(self, block: bool = True, **watching: Any) -> None:
        self.block, self.watching = block, watching
        self.preflight: PreflightResult | None = None
        self.run: Run | None = None
        self._open = ExitStack()

    def begin(self, model: Any, optimizers: list[Any], log: Callable[[dict[str, float]], Any], **trial: Any) -> None:
        self.preflight = run_preflight(model, optimizers, **trial)
        if self.preflight or self.preflight.warnings:
            print(self.preflight, file=sys.stderr)
        if self.preflight and self.block:
            raise self.preflight[0]
        self.run = self._open.enter_context(watch(model, optimizers, **self.watching))
        self.run.on_sample.append(lambda _, values: log({f"curry/{name}": value for name, value in values.items()}))
        self.run.on_flag.append(lambda finding: log({f"curry/{finding.code}": 1.0}))

    def end(self) -> None:
        self._open.close()
