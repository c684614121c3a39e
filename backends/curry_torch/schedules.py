"""The learning rate over the observed steps, and over the rest of a fast-forwarded epoch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

from curry_core.patching import Patches
from curry_core.preflight.facts import Facts, Schedule
from curry_core.source import Location, user_line
from curry_core.syntax import search, words

MAX_STEPS = 20_000
_CYCLIC = (lr_scheduler.CyclicLR, lr_scheduler.CosineAnnealingWarmRestarts)
_IN_EPOCHS = (lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR)


def _rate(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


class ScheduleWatch:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._schedules: dict[int, Schedule] = {}
        self._stepped: dict[int, list[Any]] = {}  # by optimizer: the scheduler, once for each of its steps
        self._made_at: dict[int, Location | None] = {}
        self._inside = False

    def install(self, patches: Patches) -> None:
        for kind in vars(lr_scheduler).values():
            if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
                patches.around(kind, "step", self._step)

    def note_rate(self, optimizer: Any) -> None:
        if optimizer is not None:
            self._schedules.setdefault(id(optimizer), Schedule(None, [])).rates.append(_rate(optimizer))

    def _step(self, original: Callable, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._made_at.setdefault(id(scheduler), user_line())
        if not self._inside and (schedule := self._schedules.get(id(scheduler.optimizer))):
            schedule.at, schedule.cyclic = user_line(), isinstance(scheduler, _CYCLIC)
            self._stepped.setdefault(id(scheduler.optimizer), []).extend([scheduler] * (not args and not kwargs))
        outer, self._inside = self._inside, True
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._inside = outer

    def collect(self) -> None:
        self._inside = True
        epoch = max(
            (
                round((loader.batches or 0) * loader.steps_per_batch)
                for loader in self.facts.loaders
                if loader.epochs > 1
            ),
            default=0,
        )
        for key, schedule in self._schedules.items():
            schedule.at = schedule.at or next(search(r"""\[["']lr["']\]\s*\*?="""), None)
            self.facts.schedules.append(schedule)
            stepped = self._stepped.get(key, [])
            if len(stepped) < max(2, len(schedule.rates) - 2) or self.facts.finished:
                continue
            # A schedule written in steps may end with the run, however long an epoch is: don't run it on.
            scheduler, made = stepped[-1], self._made_at.get(id(stepped[-1]))
            if isinstance(scheduler, _IN_EPOCHS) or words([made] if made else []) & {"epoch", "epochs"}:
                with warnings.catch_warnings(action="ignore"), self.facts.measuring():
                    while len(schedule.rates) < min(
                        2 * epoch, MAX_STEPS, getattr(scheduler, "total_steps", MAX_STEPS) - 2
                    ):
                        scheduler.step()
                        schedule.rates.append(_rate(scheduler.optimizer))
