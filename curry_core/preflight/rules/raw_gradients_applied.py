from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import name_of, rule
from curry_core.syntax import search


@rule("raw-gradients-applied", scope="loop", explains=("update-climbs-loss",))
def raw_gradients_applied(facts: Facts) -> Iterator[Finding]:
    """Raw gradients are added to the weights in place of the optimizer's updates.

    That climbs the loss, at a learning rate of 1.

    Bad: `optax.apply_updates(params, grads)`

    Good: `optax.apply_updates(params, updates)`
    """
    facts.need("parameters")
    followed = require([p for p in facts.parameters if p.motions], "updates are applied in place here")
    raw = [p for p in followed if p.motions[0].update is not None and _same(p.motions[0].change, p.motions[0].gradient)]
    if raw := [p for p in raw if not p.passed_through]:
        yield Finding(
            "the raw gradients are added to the weights, and the optimizer's updates are ignored",
            "apply the updates that the optimizer returns",
            next(search(r"apply_updates\(.*grad"), raw[0].applied_at),
            name_of(raw),
        )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.linalg.norm(a - b) < 1e-2 * np.linalg.norm(b))
