from collections.abc import Iterator

from curry_core.finding import Finding, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule


@rule("gradient-sync-bypassed", scope="loop")
def gradient_sync_bypassed(facts: Facts) -> Iterator[Finding]:
    """The training pass goes around the wrapper that averages gradients across ranks.

    Each rank then trains a model of its own. Evaluating through the inner module is correct.

    Bad: `model.module(x)`

    Good: `model(x)`
    """
    if facts.bypassed_sync is None:
        raise Skip("the model is not wrapped for data parallelism")
    for at in facts.bypassed_sync[:1]:
        yield Finding(
            "this forward pass bypasses gradient synchronisation", "call the wrapper, not its inner module", at
        )
