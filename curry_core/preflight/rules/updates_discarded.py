from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, rule


@rule("updates-discarded", scope="loop", explains=("state-discarded", "random-key-reused", "identical-units"))
def updates_discarded(facts: Facts) -> Iterator[Finding]:
    """Each step starts from the same weights: the new ones are thrown away, or made afresh.

    This includes a model that is changed in place inside a transform that doesn't carry the change out.

    Bad: `new_state, loss = train_step(state, batch)`

    Good: `state, loss = train_step(state, batch)`
    """
    facts.need("parameters")
    followed = require([p for p in facts.parameters if p.motions], "updates are applied in place here")
    for at, group in grouped(followed, lambda p: p.applied_at).items():
        due = [sum(bool(_proposal(m.update, m.gradient)) for m in p.motions) for p in group]
        by_hand = all(m.update is None for p in group for m in p.motions)
        # Without an optimizer's word, gradients may be accumulating.
        if max(due) >= (2 if not by_hand else 8 if facts.finished else 150) and not any(p.moved for p in group):
            yield Finding(
                "the weights never change: every step starts from the same ones",
                "return the new weights from the step and pass them to the next; "
                "a model that is updated in place needs its library's own transforms",
                at,
                evidence=(f"{max(due)} steps computed an update, and none reached the next step",),
                severity=Severity.WARNING if by_hand and not facts.finished else Severity.ERROR,
            )


def _proposal(update: np.ndarray | None, gradient: np.ndarray) -> bool:
    return bool(np.abs(gradient if update is None else update).max(initial=0) > 1e-6)
