"""Fast-forwarding an epoch, and stopping a shortened run before it publishes anything."""

import builtins
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from curry_core.patching import Patches
from curry_core.script import sandbox
from curry_core.script.observation import FEWEST_STEPS, Observation
from curry_core.source import is_user_file, location_of, user_frames
from curry_core.syntax import loop_around

FIRST_EPOCH_STEPS = 8
SECOND_EPOCH_STEPS = 4
TRAINING_SECONDS = 4.0
VALIDATION_BATCHES = 4
VALIDATION_SECONDS = 0.5


class Epoch:
    """One pass over a loader."""

    def __init__(self, observation: Observation, batches: int | None, forwards: Callable[[], int]) -> None:
        self.observation, self.batches, self.forwards = observation, batches, forwards
        self.yielded = 0
        self.is_cut = False
        self._first_step, self._first_forward, self._began = observation.facts.steps, forwards(), time.monotonic()

    @property
    def steps(self) -> int:
        return self.observation.facts.steps - self._first_step

    def should_skip_ahead(self) -> bool:
        observation = self.observation
        if self.is_cut or not observation.may_shorten:
            return self.is_cut
        left = None if self.batches is None else self.batches - self.yielded
        alone = observation.rank is None  # ranks must agree on where an epoch ends, so they can't go by the clock
        if self.steps:
            slow = alone and self.steps >= FEWEST_STEPS - 1 and observation.seconds > TRAINING_SECONDS
            # An epoch that ends within the check's own steps needs no shortening.
            long = left is None or left * self.steps / max(1, self.yielded) > SECOND_EPOCH_STEPS
            self.is_cut = (slow and left != 1) or (long and self.steps >= FIRST_EPOCH_STEPS)
        elif alone:
            # Only where the model runs: a pass that builds a vocabulary or statistics must see everything.
            runs_model = self.forwards() - self._first_forward >= self.yielded - 1 and not observation.backwards
            self.is_cut = (
                runs_model
                and self.yielded >= VALIDATION_BATCHES
                and time.monotonic() - self._began > VALIDATION_SECONDS
            )
        observation.shortened |= self.is_cut
        if self.is_cut and self.steps:
            _guard_the_exit(observation)
        return self.is_cut


def _guard_the_exit(observation: Observation) -> None:
    """From here on, the check ends a few steps on, or as soon as the script does more than train and validate."""
    if sandbox.on_outward_call:
        return
    observation.limit = min(observation.limit, observation.facts.steps + 1 + SECOND_EPOCH_STEPS)
    frames = list(user_frames())
    loops = [(frame, lines) for frame in frames if (lines := loop_around(location_of(frame)))]
    home: tuple[FrameType, range] | None = loops[-1] if loops else None
    if home is None and frames:
        home = frames[0], range(frames[0].f_lineno, frames[0].f_lineno + 1)

    def stop() -> None:
        observation.finish("the shortened first epoch was followed by more than validation")

    def on_print(original: Callable, /, *args: Any, **kwargs: Any) -> None:
        by_user = (
            is_user_file(sys._getframe(2).f_code.co_filename) and threading.current_thread() is threading.main_thread()
        )
        if by_user and home and not any(frame is home[0] and frame.f_lineno in home[1] for frame in user_frames()):
            stop()
        original(*args, **kwargs)

    sandbox.on_outward_call.append(stop)
    Patches().around(builtins, "print", on_print)
