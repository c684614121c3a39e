"""Going on past the check's own steps, for a short while, to see a script's first validation."""

import linecache
import signal
import threading
from collections.abc import Callable

from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import SCORING_WORDS
from curry_core.script import sandbox
from curry_core.source import user_files
from curry_core.syntax import words_in

SECONDS = 3.0  # of training, the check's own steps included
STEPS_AFTER = 4
SECONDS_WITHOUT_A_STEP = 2.0


class LookAhead:
    def __init__(self, facts: Facts, finish: Callable[[], None]) -> None:
        self.facts, self.finish = facts, finish
        self.began = False

    def goes_on(self, seconds: float) -> bool:
        validated = next((run.step for run in self.facts.passes if not run.loss and run.is_validation), None)
        wanted = seconds < SECONDS if validated is None else self.facts.steps < validated + STEPS_AFTER
        if wanted and not self.began and _can_be_interrupted() and _mentions_validation():
            self.began = True
            sandbox.on_outward_call.append(self.finish)
            # What follows the last step may take any time, and never come back to curry.
            signal.signal(signal.SIGALRM, self._finish_aside)
            signal.setitimer(signal.ITIMER_REAL, max(0, SECONDS - seconds) + SECONDS_WITHOUT_A_STEP)
        return wanted and self.began

    def _finish_aside(self, *_: object) -> None:
        """On a thread of its own, which is in no framework's trace or mode. The script waits meanwhile."""
        thread = threading.Thread(target=self.finish)
        thread.start()
        thread.join()

    def end(self) -> None:
        if self.began:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _can_be_interrupted() -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and hasattr(signal, "SIGALRM") and signal.getsignal(signal.SIGALRM) is signal.SIG_DFL


def _mentions_validation() -> bool:
    code = (line.partition("#")[0] for file in list(user_files) for line in linecache.getlines(file))
    return any(words_in(line) & SCORING_WORDS for line in code)
