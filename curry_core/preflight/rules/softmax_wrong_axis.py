from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import rule
from curry_core.trace import Kind, Op, origin

_PASSES_ON = frozenset({Kind.COPY, Kind.DROPOUT})


@rule("softmax-wrong-axis", Severity.WARNING, explains=("sees-future", "no-gradient"))
def softmax_wrong_axis(facts: Facts) -> Iterator[Finding]:
    """A softmax runs over an axis of length one, or over another axis than its result is then used along.

    Attention weights must sum to one over the keys, and class probabilities over the classes.

    Bad: `scores.softmax(-2) @ values`

    Good: `scores.softmax(-1) @ values`
    """
    for run in facts.distinct_training():
        for op, problem in (*_of_one(run), *_in_attention(run), *_beside_the_loss(run)):
            evidence = (f"axis {op.attrs['axis']} of shape {op.inputs[0].shape}",)
            severity = Severity.ERROR if any(other.reads_its_targets for other in facts.passes) else None
            fix = "normalise over the other axis"
            yield Finding(f"{op.name} {problem}", fix, op.blame, op.module or None, evidence, severity=severity)


def _axis(op: Op) -> int | None:
    """A softmax's axis, from the end."""
    rank = len(op.inputs[0].shape) if op.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX) and "axis" in op.attrs else 0
    return op.attrs["axis"] % rank - rank if rank and op.inputs[0].learns else None


def _of_one(run: Pass) -> Iterator[tuple[Op, str]]:
    for head in run.heads:
        made = origin(head.prediction).producer
        if made and (axis := _axis(made)) and made.inputs[0].shape[axis] == 1:
            yield made, "runs over a single value, so its result is a constant"


def _in_attention(run: Pass) -> Iterator[tuple[Op, str]]:
    for product in run.live:
        if product.attrs.get("in_library") or any(origin(value).parameter for value in product.inputs):
            continue
        for index, summed in product.attrs.get("contracts", {}).items():
            weights = product.inputs[index]
            made = origin(weights, _PASSES_ON).producer
            # Only self-attention: slots, capsules and clusters compete for their inputs on purpose.
            if made and _axis(made) not in (None, summed) and weights.shape.count(weights.shape[summed]) > 1:
                scores = origin(made.inputs[0], _PASSES_ON | {Kind.ARITHMETIC}).producer
                if scores and not any(origin(value).parameter for value in scores.inputs):
                    yield made, "does not run over the keys, so the attention weights don't sum to one"


def _beside_the_loss(run: Pass) -> Iterator[tuple[Op, str]]:
    for head in run.heads:
        shape = head.prediction.shape
        if head.op.kind is Kind.CROSS_ENTROPY and head.target and not head.target.is_float and len(shape) > 2:
            for op in run.tail:
                if (axis := _axis(op)) and op.inputs[0] is head.prediction and shape[axis] != head.classes:
                    yield op, f"does not run over the classes, which {head.op.name} reads along axis {head.axis}"
