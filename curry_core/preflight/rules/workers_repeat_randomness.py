from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("workers-repeat-randomness", Severity.WARNING, scope="loop")
def workers_repeat_randomness(facts: Facts) -> Iterator[Finding]:
    """A loader's workers draw the same random numbers, or yield the same batches.

    Each worker starts with a copy of the dataset, its generators included.

    Bad: `self.rng = np.random.default_rng(0)` in the dataset's constructor

    Good: seed it in each worker from `torch.utils.data.get_worker_info().seed`
    """
    for loader in require([loader for loader in facts.loaders if loader.workers > 1], "no loader has several workers"):
        if loader.repeated_randomness:
            yield Finding(
                f"the loader's {loader.workers} workers repeat each other",
                "seed each worker's generator from its worker info, and give each worker its own share of a stream",
                loader.at,
                evidence=(loader.repeated_randomness,),
            )
