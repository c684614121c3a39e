from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("sampler-epoch-not-set", Severity.WARNING, scope="loop")
def sampler_epoch_not_set(facts: Facts) -> Iterator[Finding]:
    """A distributed sampler is never told the epoch, so every epoch has the same order.

    Bad: `for epoch in range(n): for batch in loader: ...`

    Good: `for epoch in range(n): sampler.set_epoch(epoch); for batch in loader: ...`
    """
    loaders = [loader for loader in facts.loaders if len(loader.sampler_epochs) > 1 and loader.steps_per_batch]
    for loader in require(loaders, "no distributed sampler reached a second epoch"):
        if len(set(loader.sampler_epochs)) == 1:
            yield Finding(
                "every epoch replays the same batches in the same order",
                "call sampler.set_epoch(epoch) at the start of each epoch",
                loader.fetched_at,
            )
