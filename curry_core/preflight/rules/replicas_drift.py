from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("replicas-drift", scope="ranks")
def replicas_drift(facts: Facts) -> Iterator[Finding]:
    """Replicas of one model hold different weights.

    The gradients are not averaged, so each replica learns from its own share of the data. Replicas that
    differ from the start, as an ensemble's do, are a note.

    Bad: `grads = jax.grad(loss)(params)` under `pmap`, applied as they are

    Good: `grads = jax.lax.pmean(grads, "batch")`
    """
    first, *others = require([r for r in facts.replicas if len(r.weights) > 1][:None], "there is only one replica")
    require(others, "there is only one replica")
    apart = {
        r.rank: [
            not np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
            for a, b in zip(first.weights, r.weights)
            if len(a) == len(b)
        ]
        for r in others
    }
    drifting = [rank for rank, steps in apart.items() if steps and all(steps[len(steps) // 2 :])]
    if drifting:
        from_start = apart[drifting[0]][0]
        yield Finding(
            "the replicas' weights " + ("differ from the start" if from_start else "drift apart"),
            "start every replica from the same weights" if from_start else facts.words["average"],
            first.at,
            evidence=(
                f"replica {drifting[0]} differs from replica {first.rank} "
                f"from step {apart[drifting[0]].index(True) + 1}",
            ),
            ranks=(first.rank, *drifting),
            severity=(Severity.WARNING if first.applied_gradient == others[0].applied_gradient != [] else Severity.NOTE)
            if from_start
            else None,
        )
