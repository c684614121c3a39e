"""The learning rate over the observed steps, and over the rest of a fast-forwarded epoch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

from curry_core.patching import Patches
from curry_core.preflight.facts import Facts, Schedule
from curry_core.source import user_line
from curry_core.syntax import search, statement_text, words_in

MAX_STEPS = 20_000
FURTHER_STEPS = 2000
_CYCLIC = (lr_scheduler.CyclicLR, lr_scheduler.CosineAnnealingWarmRestarts)
_IN_EPOCHS = (lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR)


def _rate(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


class ScheduleWatch:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._schedules: dict[int, Schedule] = {}
        self._stepped: dict[int, list[Any]] = {}  # by optimizer: the scheduler, once for each of its steps
        self._inside = False

    def install(self, patches: Patches) -> None:
        for kind in vars(lr_scheduler).values():
            if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
                patches.around(kind, "step", self._step)
                patches.after(kind, "__init__", self._note_scheduler)

    def _of(self, optimizer: Any) -> Schedule:
        return self._schedules.setdefault(id(optimizer), Schedule(None, []))

    def _note_scheduler(self, scheduler: Any, /, *_: Any, **__: Any) -> None:
        schedule = self._of(scheduler.optimizer)
        schedule.made_at = user_line()
        text = statement_text(schedule.made_at)
        counts_steps = "len(" in text or bool(words_in(text) & {"steps"} and words_in(text) & {"total", "training"})
        schedule.in_steps = counts_steps or getattr(scheduler, "total_steps", 0) > 1000
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            schedule.wants_rise = scheduler.mode == "max"

    def note_rate(self, optimizer: Any) -> None:
        if optimizer is not None:
            self._of(optimizer).rates.append(_rate(optimizer))

    def _step(self, original: Callable, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._inside and (schedule := self._of(scheduler.optimizer)).rates:
            schedule.at, schedule.cyclic = user_line(), isinstance(scheduler, _CYCLIC)
            schedule.calls += 1
            self._stepped.setdefault(id(scheduler.optimizer), []).extend([scheduler] * (not args and not kwargs))
        outer, self._inside = self._inside, True
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._inside = outer

    def collect(self) -> None:
        self._inside = True
        loaders = [loader for loader in self.facts.loaders if loader.epochs > 1]
        epoch = max((round((loader.batches or 0) * loader.steps_per_batch) for loader in loaders), default=0)
        for key, schedule in self._schedules.items():
            schedule.at = schedule.at or next(search(r"""\[["']lr["']\]\s*\*?="""), None)
            self.facts.schedules.append(schedule)
            stepped = self._stepped.get(key, [])
            if len(stepped) < max(2, len(schedule.rates) - 2) or self.facts.finished:
                continue
            # A schedule written in steps may end with the run, however long an epoch is: don't run it on.
            scheduler, said = stepped[-1], words_in(statement_text(schedule.made_at))
            schedule.in_epochs = isinstance(scheduler, _IN_EPOCHS) or bool(said & {"epoch", "epochs"})
            if schedule.in_epochs:
                steps = min(max(2 * epoch, FURTHER_STEPS), MAX_STEPS, getattr(scheduler, "total_steps", MAX_STEPS) - 2)
                with warnings.catch_warnings(action="ignore"), self.facts.measuring():
                    while len(schedule.rates) < steps:
                        scheduler.step()
                        schedule.rates.append(_rate(scheduler.optimizer))
