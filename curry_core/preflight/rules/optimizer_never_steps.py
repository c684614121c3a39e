from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import name_of, rule


@rule("optimizer-never-steps", scope="loop", explains=("identical-units", "same-batch"))
def optimizer_never_steps(facts: Facts) -> Iterator[Finding]:
    """Gradients are computed, but their optimizer never steps.

    The weights keep their initial values. It is a warning where another optimizer does step, or where
    the gradients may still be accumulating.

    Bad: `loss.backward(); optimizer.step`

    Good: `loss.backward(); optimizer.step()`
    """
    events = facts.loop()
    for optimizer in require(facts.optimizers, "the script has no optimizer"):
        own = [event for event in events if optimizer in event.optimizers]
        backwards = [event for event in own if event.kind == "backward"]
        held = [p for p in facts.parameters if optimizer in p.optimizers]
        if optimizer.steps or len(backwards) < 3 or any(p.moved or any(o.steps for o in p.optimizers) for p in held):
            continue
        cleared = sum(event.kind == "zero" for event in own) >= 3
        # Beside an optimizer that steps, this one may start later: only a loss of its own shows that it is due.
        if facts.steps and not (len(backwards) >= 8 and (cleared or all(len(e.optimizers) > 1 for e in backwards))):
            continue
        certain = not facts.steps and not any(e.scaled for e in own) and (cleared or facts.finished)
        yield Finding(
            f"the optimizer of {name_of(held)} never steps",
            "call optimizer.step() after backward",
            backwards[0].at if not facts.steps or any(len(e.optimizers) == 1 for e in backwards) else optimizer.at,
            evidence=(f"{len(backwards)} backward passes, no step", f"it was built at {optimizer.at}"),
            severity=Severity.ERROR if certain else Severity.WARNING,
        )
