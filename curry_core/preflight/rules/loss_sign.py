from collections.abc import Iterator

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.syntax import words
from curry_core.trace import LAYOUT, Kind

_NEVER_NEGATIVE = (Kind.CROSS_ENTROPY, Kind.BCE, Kind.BCE_LOGITS, Kind.REGRESSION, Kind.LOG_SOFTMAX)
_ON_PURPOSE = {"attack", "adversarial", "adv", "unlearn", "forget", "ascent", "maximize", "reward", "likelihood"}


@rule("loss-sign", Severity.WARNING, scope="loop", explains=("update-climbs-loss",))
def loss_sign(facts: Facts) -> Iterator[Finding]:
    """The script minimises the negative of its only loss, so the model gets worse.

    Adversarial training, which subtracts one loss from another or has two of them, is correct, and so is a
    log-probability weighted by rewards.

    Bad: `(labels * log_softmax(logits)).sum(-1).mean()`

    Good: `-(labels * log_softmax(logits)).sum(-1).mean()`
    """
    runs = facts.training()
    run = runs[0]
    if len(facts.distinct_training()) > 1 or len(run.heads) != 1 or run.heads[0].op.kind not in _NEVER_NEGATIVE:
        raise Skip("the objective is more than one loss of a known sign")
    head = run.heads[0]
    if not (head.target and head.target.is_data and run.loss and run.loss.producer):
        raise Skip("the loss has no targets from the data")
    after = [op for op in run.tail if op.order > head.op.order]
    weighted = [op for op in after if op.kind not in LAYOUT and sum(bool(value.shape) for value in op.inputs) > 1]
    # A hand-written loss meets its labels once. Anything further may be a reward or another term.
    plain = len(weighted) <= (head.op.kind is Kind.LOG_SOFTMAX) and not any(
        sum(value.learns for value in op.inputs) > 1 or any(v.is_data and not v.shape for v in op.inputs)
        for op in after
    )
    ascends = any(m.change @ m.gradient > 0 for p in facts.parameters for m in p.motions[:1]) or facts.maximises
    negative = all(other.loss_value is not None and other.loss_value < 0 for other in runs)
    fair_targets = head.target.sample and (head.op.kind is Kind.REGRESSION or head.target.sample.low >= 0)
    places = [at for op in after if (at := op.at)]
    if plain and negative and fair_targets and not ascends and not words([*places, *run.stack]) & _ON_PURPOSE:
        flipped = next((op for op in after if op.name == "neg"), run.loss.producer)
        yield Finding(
            "the loss has the wrong sign, so training makes the model worse",
            "minimise the loss, or the negative log-likelihood",
            flipped.at,
            evidence=(f"it is {run.loss_value:.3g}, and a {head.op.name} loss is never negative",),
        )
