from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("gradients-summed", Severity.WARNING, scope="ranks")
def gradients_summed(facts: Facts) -> Iterator[Finding]:
    """The gradients of a mean loss are summed over the devices, rather than averaged.

    The step then grows with the number of devices.

    Bad: `jax.lax.psum(grads, "batch")`, or `all_reduce(p.grad)` with no division

    Good: `jax.lax.pmean(grads, "batch")`, or `all_reduce(p.grad, ReduceOp.AVG)`
    """
    replicas = [replica for replica in facts.replicas if replica.local_gradient and replica.applied_gradient]
    require(replicas[1:], "no gradients of a mean loss are combined by hand across replicas")
    total = np.sum([replica.local_gradient for replica in replicas], axis=0)
    if np.linalg.norm(total - replicas[0].applied_gradient) < 1e-3 * np.linalg.norm(total):
        yield Finding(
            f"the gradients are summed over {len(replicas)} replicas, though each is already a mean",
            facts.words["average"],
            replicas[0].summed_at or replicas[0].at,
            ranks=tuple(replica.rank for replica in replicas),
        )
