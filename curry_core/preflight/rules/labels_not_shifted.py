from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("labels-not-shifted")
def labels_not_shifted(facts: Facts) -> Iterator[Finding]:
    """A causal model's targets are its own inputs, or lie two tokens ahead.

    With no shift it learns to copy. Two shifts happen when the data and the model's own loss each apply one.
    Masked models and autoencoders, which see the whole sequence, are correct.

    Bad: `cross_entropy(model(tokens), tokens)`

    Good: `cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])`
    """
    facts.need("influence")
    probed = [run for run in facts.training() if run.influence and run.influence.sees_future is not None]
    for run in require(probed, "no model was seen whose targets are its own input tokens"):
        influence = run.influence
        if not influence or influence.sees_future is not False or influence.alignments[0].shift == 1:
            continue
        unshifted = influence.alignments[0].shift == 0
        if unshifted or len(run.heads) == 1:
            yield Finding(
                "each position's target is " + ("its own input token" if unshifted else "two tokens ahead"),
                "shift the targets by one position, exactly once",
                run.blame(run.heads[0].op.at, r"labels.*(\[.*1:|roll)"),
                severity=None if unshifted else Severity.WARNING,
            )
