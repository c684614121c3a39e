from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Event, Facts
from curry_core.preflight.rule import rule


@rule("gradients-cleared-before-step", scope="loop", explains=("clipping-misplaced", "identical-units"))
def gradients_cleared_before_step(facts: Facts) -> Iterator[Finding]:
    """Gradients are cleared between backward and the step.

    The optimizer has nothing to apply, or only the last of the batches that were meant to accumulate.

    Bad: `loss.backward(); optimizer.zero_grad(); optimizer.step()`

    Good: `loss.backward(); optimizer.step(); optimizer.zero_grad()`
    """
    events = facts.loop(steps=2)
    for optimizer in facts.optimizers:
        own = [event for event in events if optimizer in event.optimizers and not event.in_closure]
        ends = [i for i, event in enumerate(own) if event.kind == "step"]
        rounds = [own[start + 1 : end + 1] for start, end in zip([-1, *ends], ends)]
        losses = [found for found in map(_what_is_lost, rounds) if found]
        if len(losses) < max(2, len(rounds) / 2):
            continue
        zero, everything = losses[0]
        if everything:
            yield Finding(
                "the gradients are cleared before the step, so the optimizer has nothing to apply",
                "clear the gradients after the step, or before backward",
                zero.at,
                evidence=(f"{len(losses)} of {len(rounds)} steps had no gradient",),
            )
        else:
            yield Finding(
                "the gradients are cleared while they accumulate, so only the last batch of each step counts",
                "clear the gradients only when the optimizer has stepped",
                zero.at,
                severity=Severity.WARNING,
            )


def _what_is_lost(events: list[Event]) -> tuple[Event, bool] | None:
    backwards = [i for i, event in enumerate(events) if event.kind == "backward"]
    zeros = [i for i, event in enumerate(events) if event.kind == "zero"]
    if not backwards or not zeros or any(event.scaled for event in events):
        return None
    if zeros[-1] > backwards[-1]:
        return (events[zeros[-1]], True) if events[-1].empty else None
    one_loss = len({events[i].at for i in backwards}) == 1 and len(events[backwards[0]].optimizers) == 1
    return (events[zeros[-1]], False) if one_loss and zeros[-1] > backwards[0] else None
