from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, rule


@rule("ranks-share-data", Severity.WARNING, scope="ranks")
def ranks_share_data(facts: Facts) -> Iterator[Finding]:
    """Data-parallel ranks train on the same batches.

    The extra devices then add nothing. Sharded models, whose ranks may share a batch, are not judged.

    Bad: `DataLoader(dataset, shuffle=True)` with one seed on every rank

    Good: `DataLoader(dataset, sampler=DistributedSampler(dataset))`
    """
    replicas = [replica for replica in facts.replicas if len(replica.inputs) > 1]
    require(replicas[1:], "there is only one replica")
    length = min(len(replica.inputs) for replica in replicas)
    for same in grouped(replicas, lambda replica: tuple(replica.inputs[:length])).values():
        if len(same) > 1:
            yield Finding(
                f"{len(same)} ranks train on the same batches",
                "give each rank its own share of the data",
                same[0].input_at,
                ranks=tuple(replica.rank for replica in same),
            )
