from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, name_of, rule
from curry_core.syntax import search


@rule("raw-gradients-applied", under="assert_optimizer_groups_cover_all_params", explains=("update-climbs-loss",))
def raw_gradients_applied(facts: Facts) -> Iterator[Finding]:
    """Raw gradients are added to the weights in place of the optimizer's updates.

    That climbs the loss, at a learning rate of 1. `optax.masked` does it to every leaf that it leaves out.

    Bad: `optax.apply_updates(params, grads)`, or `optax.masked(tx, mask)` to freeze layers

    Good: `optax.apply_updates(params, updates)`; freeze with `optax.multi_transform` and `optax.set_to_zero()`
    """
    facts.need("parameters")
    followed = require([p for p in facts.parameters if p.motions], "updates are applied in place here")
    raw = [p for p in followed if p.motions[0].update is not None and _same(p.motions[0].change, p.motions[0].gradient)]
    for passed, group in grouped(raw, lambda p: _same(p.motions[0].update, p.motions[0].gradient)).items():
        if passed:
            yield Finding(
                f"the optimizer passes the raw gradients of {name_of(group)} on as their updates",
                "to freeze them, give them optax.set_to_zero(): optax.masked leaves its other leaves untouched",
                next((optimizer.at for optimizer in group[0].optimizers), None),
                name_of(group),
            )
        else:
            yield Finding(
                "the raw gradients are added to the weights, and the optimizer's updates are ignored",
                "apply the updates that the optimizer returns",
                next(search(r"apply_updates\(.*grad"), group[0].applied_at),
                name_of(group),
            )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.linalg.norm(a - b) < 1e-2 * np.linalg.norm(b))
