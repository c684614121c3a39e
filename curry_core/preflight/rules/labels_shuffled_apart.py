import itertools
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import rule
from curry_core.preflight.shuffles import shuffled_apart
from curry_core.trace import Kind, Op, Value, upstream


@rule("labels-shuffled-apart", scope="loop")
def labels_shuffled_apart(facts: Facts) -> Iterator[Finding]:
    """Inputs and labels are shuffled separately, so the labels no longer belong to the inputs.

    The loss stays at chance. Mixup, which permutes a copy of both with one order, is correct.

    Bad: `x, y = x[randperm(n)], y[randperm(n)]`

    Good: `order = randperm(n); x, y = x[order], y[order]`
    """
    message, fix = "inputs and labels are shuffled separately", "draw one order, and apply it to both"
    runs = facts.training()
    for run in facts.distinct_training():
        for head in run.heads:
            if not (run.input and head.target and head.target.is_data):
                continue
            own, theirs = ({op for _, value in run.entries for op in _orders(value)}, _orders(head.target))
            if not own & theirs and {op.outputs[0].shape for op in own} & {op.outputs[0].shape for op in theirs}:
                yield Finding(
                    message,
                    fix,
                    next(iter(theirs)).at,
                    evidence=(f"the inputs' order is drawn at {next(iter(own)).at}",),
                )
                return
            if bool(own) != bool(theirs) and _labels_look_random(runs):
                alone = next(iter(own or theirs))
                other_side = upstream([head.target if own else run.input], follow=lambda value: not value.weighted)
                # Only where the other side's history is known, and has as many rows as were shuffled.
                if any(value.shape[:1] == alone.outputs[0].shape for op in other_side for value in op.inputs):
                    evidence = (
                        f"only the {'inputs' if own else 'labels'} are shuffled, and they no longer predict the other",
                    )
                    yield Finding(message, fix, alone.at, evidence=evidence, severity=Severity.WARNING)
                    return
            loaders = {value.loader for _, value in run.entries}
            ours, other = run.input.loader, head.target.loader
            if ours and other and other not in loaders and (ours.shuffled or other.shuffled):
                yield Finding(message, "put both in one dataset", other.at, evidence=("they come from two loaders",))
                return
    for at in itertools.islice(shuffled_apart(), 1):
        if _labels_look_random(runs):
            yield Finding(
                message, fix, at, evidence=("similar inputs do not have similar labels",), severity=Severity.WARNING
            )


def _orders(value: Value) -> set[Op]:
    made = upstream([value], follow=lambda value: not value.weighted)
    return {op for op in made if op.kind is Kind.PERMUTATION}


def _labels_look_random(runs: list[Pass]) -> bool:
    """Whether inputs and labels correlate no more than they do once the labels are shuffled again."""
    pairs = [
        (run.input.sample.values, run.heads[0].target_values)
        for run in runs
        if run.input and run.input.sample and run.heads
    ]
    usable = [
        (x.reshape(len(x), -1), y.reshape(len(y), -1))
        for x, y in pairs
        if x is not None and y is not None and y.ndim and len(x) == len(y)
    ]
    if len({(x.shape[1], y.shape[1]) for x, y in usable}) != 1:
        return False
    inputs, labels = (np.concatenate(part)[:2048] for part in zip(*usable))
    if labels.dtype == np.int64:
        labels = labels[:, :1] == np.unique(labels[:, 0])[:100]
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-9)
    generator = np.random.default_rng(0)
    chance = [np.square(inputs.T @ generator.permutation(labels)).sum() for _ in range(20)]
    return len(inputs) >= 64 and bool(np.square(inputs.T @ labels).sum() < np.mean(chance) + 5 * np.std(chance))
