from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("state-discarded", scope="loop")
def state_discarded(facts: Facts) -> Iterator[Finding]:
    """Optimizer state or running statistics are computed, but never reach the next step.

    Moments and schedules stay at step 0; evaluation normalises with the initial mean and variance.
    An optimizer that is built inside the loop over batches is a warning.

    Bad: `updates, _ = tx.update(grads, opt_state)`

    Good: `updates, opt_state = tx.update(grads, opt_state)`, and return `opt_state` from the step
    """
    facts.need("state")
    facts.need_steps(3)
    for state in require(facts.states, "no state is handed from step to step"):
        afresh = state.changes and len(state.given) >= 3 and len(set(state.given)) == 1
        if afresh and state.kind == "optimizer object":
            message = "the optimizer is built anew for each step, so its momentum and averages are lost"
            yield Finding(message, "build it once, before the loop", state.at, severity=Severity.WARNING)
        elif afresh:
            what = "the optimizer's state" if state.kind == "optimizer" else "the batch statistics"
            yield Finding(
                f"each step starts {what} afresh: the new values are thrown away",
                "keep the values that this call returns, and pass them to the next step",
                state.at,
                evidence=(f"{len(state.given)} steps were given the same values",),
            )
