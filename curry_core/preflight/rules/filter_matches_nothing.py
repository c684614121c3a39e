from collections.abc import Iterator

from curry_core.finding import Finding, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule


@rule(
    "filter-matches-nothing", under="assert_optimizer_groups_cover_all_params", explains=("optimizer-misses-parameter",)
)
def filter_matches_nothing(facts: Facts) -> Iterator[Finding]:
    """A clause of the filter that picks the trainable parameters matches none of them.

    The layer that it was meant to name keeps its random weights. A filter that leaves layers out is correct.

    Bad: `nnx.Any(nnx.PathContains("encodr"), nnx.PathContains("head"))`

    Good: `nnx.Any(nnx.PathContains("encoder"), nnx.PathContains("head"))`
    """
    if facts.unmatched_filters is None:
        raise Skip("no filter picks the parameters")
    for clause, at, left_out in facts.unmatched_filters:
        yield Finding(
            f"{clause} matches no parameter",
            "correct the name in the filter, or remove the clause",
            at,
            evidence=(f"not trained: {', '.join(left_out[:5])}",),
        )
