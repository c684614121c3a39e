from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, rule

FEWEST_TRANSITIONS = 128


@rule("bootstrap-mask-inverted", Severity.WARNING, scope="loop")
def bootstrap_mask_inverted(facts: Facts) -> Iterator[Finding]:
    """A temporal-difference target keeps the next state's value only where the episode has ended.

    It shows as a mask beside the discount that is zero for nearly all transitions.

    Bad: `reward + gamma * next_value * done`

    Good: `reward + gamma * next_value * (1 - done)`
    """
    masks = [
        (op, value.sample.values.ravel())
        for run in facts.training()
        for op, value in run.discount_factors
        if value.sample and value.sample.values is not None
    ]
    for same in grouped(require(masks, "no discounted target was seen"), lambda pair: pair[0].at).values():
        values = np.concatenate([values for _, values in same])
        kept = np.mean(values != 0)
        if len(values) >= FEWEST_TRANSITIONS and len(np.unique(values)) <= 2 and kept < 0.2:
            yield Finding(
                f"the next state's value is masked out for {1 - kept:.0%} of the transitions",
                "multiply by 1 where the episode goes on, and by 0 where it has ended",
                same[0][0].at,
            )
