from collections.abc import Iterator

from curry_core.finding import Finding, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import grouped, name_of, rule


@rule("gradients-not-cleared", under="assert_zero_grad_idempotent")
def gradients_not_cleared(facts: Facts) -> Iterator[Finding]:
    """Gradients survive from one step into the next.

    Each update then applies the sum of every gradient so far. Accumulating within one step is correct.

    Bad: `loss.backward(); optimizer.step()`

    Good: `optimizer.zero_grad(); loss.backward(); optimizer.step()`
    """
    if not facts.observed:
        facts.need("loop")
        if facts.dangling is None:
            raise Skip("there is no optimizer to try; pass optimizer=")
        if facts.dangling:
            yield Finding(
                f"{name_of(facts.dangling)} still has a gradient after two zero_grad calls",
                "make zero_grad clear every parameter that the optimizer holds",
                facts.dangling[0].at,
                facts.dangling[0].name,
            )
        return
    steps = [event for event in facts.loop(steps=2) if event.kind == "step"]
    for own in grouped(steps, lambda event: event.optimizers).values():
        stale = [event for event in own if event.stale]
        if len(stale) >= min(2, len(own) - 1) > 0:
            yield Finding(
                "gradients are not cleared between steps, so they pile up",
                "clear the gradients once per step, before backward: optimizer.zero_grad()",
                stale[0].at,
                evidence=(f"{len(stale)} of {len(own)} steps applied the previous step's gradients again",),
            )
