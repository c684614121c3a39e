import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.syntax import search

_OTHER_STEPPERS = re.compile(r"(?i)opt|scaler|env|solver|adam|sgd")


@rule("schedule-stalls", Severity.WARNING, scope="loop")
def schedule_stalls(facts: Facts) -> Iterator[Finding]:
    """A learning-rate scheduler is never stepped, or is written in steps and stepped once an epoch.

    The rate then stays where it began, which after a warm-up is near zero.

    Bad: `OneCycleLR(optimizer, 0.1, total_steps=epochs * len(loader))`, stepped after every epoch

    Good: the same, stepped after every batch
    """
    facts.need_steps(5)
    for schedule in require([s for s in facts.schedules if s.made_at and s.rates], "no scheduler object was made"):
        epochs = max((loader.epochs for loader in facts.loaders if loader.steps_per_batch), default=0)
        if schedule.in_steps and 0 < schedule.calls < min(epochs + 1, len(schedule.rates) / 4):
            yield Finding(
                "this schedule is written in steps, but is stepped once an epoch",
                "step it after every step of the optimizer",
                schedule.at,
                evidence=(f"it is made at {schedule.made_at}",),
            )
        elif not schedule.calls and facts.training()[0].in_users_loop and not _may_be_stepped_later():
            yield Finding("this scheduler is never stepped", "call its step() in the training loop", schedule.made_at)


def _may_be_stepped_later() -> bool:
    owners = [owner for at in search(r"\.step\b") for owner in re.findall(r"([\w\[\]'\"]*)\.step\b", at.text)]
    return any("sched" in owner.lower() or not _OTHER_STEPPERS.search(owner) for owner in owners)
