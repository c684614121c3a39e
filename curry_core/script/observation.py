"""One process's check: it counts steps, decides when enough was seen, judges, and hands the report to curry."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, get_args

import orjson

from curry_core.backend import ScriptObserver
from curry_core.config import parse_config
from curry_core.finding import Report
from curry_core.handoff.crash import Crash
from curry_core.handoff.survey import diagnose_crash
from curry_core.patching import Patches
from curry_core.preflight.facts import Area, Facts
from curry_core.preflight.rule import all_rules
from curry_core.preflight.runner import judge
from curry_core.script import fits, variables
from curry_core.script.boot import settings
from curry_core.script.looking_ahead import LookAhead
from curry_core.source import user_files

DEFAULT_STEPS = 20
FEWEST_STEPS = 3
SECONDS = 10.0
MAX_BACKWARDS = 200

_exit = os._exit


class Observation:
    def __init__(self) -> None:
        self.facts = Facts(observed=True)
        self.config = parse_config(settings()["config"])
        self.folder = Path(settings()["folder"])
        self.may_shorten = settings()["shorten"] and self.config.steps is None
        self.limit = self.config.steps or DEFAULT_STEPS
        self.backwards = 0  # since the last step
        self.rank: int | None = None
        self.local_ranks = 1  # how many reports to wait for
        self.shortened = False  # some loader's epoch was cut short
        self.inside_loader = False
        self.collectors: list[Callable[[], None]] = []  # they complete the facts, just before the rules run
        self.crash_finders: list[Callable[[BaseException | None], Crash | None]] = []
        self.handoffs: list[dict] = []  # the script's own `handoff` calls
        self.patches = Patches()  # they last as long as the process
        self._ahead = LookAhead(self.facts, self.finish)
        self._pid = os.getpid()
        self._started: float | None = None
        self._shown = 0.0
        self._reporting, self._reported = threading.RLock(), False
        self._error: BaseException | None = None
        self._variables: variables.Variables = []
        self._fits: list[fits.Fitted] = []
        self._hook_into_exits()

    def attach(self, backend: Any) -> None:
        if isinstance(backend, ScriptObserver):
            with self.facts.measuring(*get_args(Area)):
                backend.observe(self)

    def watch_fits(self) -> None:
        fits.watch_sklearn(self._fits)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started if self._started else 0.0

    @property
    def is_due(self) -> bool:
        steps = self.facts.steps
        if self.config.steps is None and steps >= FEWEST_STEPS and self.seconds >= SECONDS:
            return True
        # Ranks must stop at the same step, so they can't go by the clock.
        is_free = self.may_shorten and not self.shortened and self.rank is None
        return steps >= self.limit and not (is_free and self._ahead.goes_on(self.seconds))

    def saw_backward(self) -> None:
        if self._started is None:
            self._started, self._pid = time.monotonic(), os.getpid()
            (self.folder / f"training-{self._pid}").touch()
            with self.facts.measuring():
                self._variables = variables.on_stack()
                self.facts.rounds = variables.planned_rounds()
            # The trace is many small objects, and each full collection would walk the frameworks' own again.
            gc.freeze()
            gc.set_threshold(20_000)
        self.backwards += 1
        if self.seconds > self._shown + 2 and not self._ahead.began:
            self._shown = self.seconds
            if not self.rank:
                print(f"curry: step {self.facts.steps} of {self.limit}", file=sys.stderr, flush=True)

    def saw_step(self) -> None:
        self.facts.steps += 1
        self.backwards = 0

    def stop_if_due(self) -> None:
        if self.is_due:
            self.finish()
        if self.backwards >= MAX_BACKWARDS:
            self.finish(f"{MAX_BACKWARDS} backward passes brought no step")

    def finish(self, reason: str = "") -> NoReturn:
        """Report, and end the process at once: its `finally` blocks and exit handlers would only save and publish."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        try:
            self._report(stopped=True, reason=reason)
        except Exception:
            traceback.print_exc(file=sys.__stderr__)
        _exit(0)

    def _hook_into_exits(self) -> None:
        def on_error(original: Callable, kind: type, error: BaseException, frames: Any) -> None:
            self._error = error
            self._report(stopped=False)
            original(kind, error, error.with_traceback(variables.without_curry(frames)).__traceback__)

        def on_exit(original: Callable, status: int) -> None:
            self._report(stopped=False)
            original(status)

        def on_terminate(*_: Any) -> None:
            self._report(stopped=False)
            _exit(128 + signal.SIGTERM)

        self.patches.around(sys, "excepthook", on_error)
        self.patches.around(os, "_exit", on_exit)
        atexit.register(self._report, stopped=False)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)

    def _report(self, stopped: bool, reason: str = "") -> None:
        is_forked_helper = os.getpid() != self._pid
        self._ahead.end()
        if not is_forked_helper or reason:
            with self._reporting:  # another thread must not end the process while the report is being written
                if not self._reported:
                    self._reported = True
                    self._write_report(stopped, reason, is_forked_helper)

    def _write_report(self, stopped: bool, reason: str, is_forked_helper: bool) -> None:
        facts, report, crash = self.facts, Report(), None
        facts.finished = not stopped and self._error is None
        for find in self.crash_finders if not stopped else ():
            with facts.measuring():
                crash = crash or find(self._error)
        handoffs = list(self.handoffs)  # the collectors run the model again
        if not is_forked_helper:
            for collect in self.collectors:
                with facts.measuring("trace", "parameters"):
                    collect()
        trained = self._started is not None and not is_forked_helper
        if not trained and not reason:
            reason = facts.unavailable.get("loop", "")  # curry failed to follow the framework
        if trained:
            with facts.measuring("data"):
                facts.tables = dict(variables.tables(self._variables))
                facts.fits += [*fits.as_facts(self._fits), *variables.normalised_tables(self._variables)]
            if not self._error or facts.steps:
                rules = [rule for rule in all_rules() if rule.scope != "ranks" or not facts.replicas]
                report = judge(facts, rules, self.config)
        if facts.broken_contracts and not report.checks:  # the script crashed after breaking an annotation
            report = judge(facts, [rule for rule in all_rules() if rule.code == "output-shape"], self.config)
        crashed = []
        with facts.measuring():
            crashed = list(filter(None, [diagnose_crash(None if stopped else self._error, crash, handoffs)]))
        ranks = () if self.rank is None else (self.rank,)
        result = {
            "report": Report([replace(f, ranks=ranks) for f in report.findings], report.checks).to_json(),
            "crash": [replace(finding, ranks=ranks).to_json() for finding in crashed],
            "replicas": [asdict(replica) for replica in facts.replicas],
            "handoffs": handoffs,
            "files": list(user_files),
            "words": facts.words,
            "steps": facts.steps,
            "trained": trained,
            "stopped": stopped,
            "looked_ahead": self._ahead.began,
            "reason": reason,
            "cut_data_short": self.shortened and not self.inside_loader,
        }
        if trained or report.checks or crashed or reason or self.handoffs:
            draft = self.folder / f"draft-{os.getpid()}"
            draft.write_bytes(orjson.dumps(result, default=list))
            draft.rename(self.folder / f"report-{os.getpid()}")
            if stopped:
                (self.folder / f"stopped-{os.getpid()}-{self.local_ranks}").touch()


@cache
def current() -> Observation:
    return Observation()
