from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.syntax import loops_around

COLLAPSED = 0.01
EARLY_STEPS = 16


@rule("schedule-collapses", Severity.WARNING, scope="loop")
def schedule_collapses(facts: Facts) -> Iterator[Finding]:
    """The learning rate falls below 1% of its peak within the first epoch or early in the run, and training goes on.

    Usually a schedule written in epochs is stepped after every batch. Restarts and cycles are correct,
    and so is a decay over the only epoch.

    Bad: `StepLR(optimizer, step_size=30)`, stepped after every batch

    Good: the same, stepped after every epoch
    """
    facts.need("loop")
    facts.need_steps(3)
    loader = next((loader for loader in facts.loaders if loader.steps_per_batch and loader.batches), None)
    epoch = round((loader.batches or 0) * loader.steps_per_batch) if loader else None
    validated = [run.step for run in facts.passes if not run.loss and run.step and run.is_validation]
    # Without a loader, a validation that training goes on after marks the end of an epoch.
    in_batches = len({run.rows for run in facts.passes if run.loss}) > 1
    ends = [step for step in validated if step + 2 <= facts.steps and in_batches]
    for schedule in require([s for s in facts.schedules if s.at or len(set(s.rates)) > 1], "the rate never changed"):
        rates = np.array(schedule.rates)
        if schedule.cyclic or len(rates) < 3 or not rates.max() > 0:
            continue
        low = np.flatnonzero(rates < COLLAPSED * np.maximum.accumulate(rates))
        if not len(low):
            continue
        first = int(low[0])
        if loader and epoch:
            collapsed = first <= epoch and (loader.epochs > 1 or first < epoch / 2)
        else:
            horizon = min(ends or [*validated, EARLY_STEPS])
            collapsed = first <= horizon and (bool(ends) or not facts.finished) and first + 4 <= facts.steps
        stays_low = len(low) > (len(rates) - first) / 2 or first < (epoch or facts.steps) / 2
        hasty = schedule.in_epochs and not schedule.in_steps and in_batches and _is_early(first, epoch, facts)
        if (collapsed or hasty) and stays_low:
            yield Finding(
                "the learning rate collapses " + ("within the first epoch" if collapsed else "early in the run"),
                "step the schedule once per epoch, or give its lengths in steps",
                schedule.at if facts.training()[0].in_users_loop else schedule.made_at or schedule.at,
                evidence=(
                    f"it falls from {rates[:first].max():.1e} to {rates[first]:.1e} by step {first + 1}",
                    *([f"an epoch has {epoch} steps"] if epoch else []),
                ),
            )


def _is_early(step: int, epoch: int | None, facts: Facts) -> bool:
    if facts.rounds is None:
        return not facts.training()[0].in_users_loop and step < 3 * (epoch or 0)
    nested = sum(len(loops_around(at)) for at in facts.training()[0].stack) > 1
    return step < (facts.rounds * epoch / 4 if nested and epoch else facts.rounds / 10)
