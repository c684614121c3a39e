from collections.abc import Iterator

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Head
from curry_core.preflight.rule import rule
from curry_core.trace import LAYOUT, Kind, Op, origin


@rule(
    "softmax-over-batch",
    under="assert_input_shape_contract",
    explains=("samples-mixed", "initial-loss", "sees-future", "softmax-wrong-axis"),
)
def softmax_over_batch(facts: Facts) -> Iterator[Finding]:
    """A softmax normalises over the batch axis, or over another axis than the loss's classes.

    Samples then compete with each other, and a prediction depends on what else is in the batch.

    Bad: `F.log_softmax(logits, dim=0)`

    Good: `F.log_softmax(logits, dim=-1)`
    """
    for run in facts.with_known_loss():
        for head in run.heads:
            if (op := _softmax_of(head)) and _is_over_rows(op, head):
                yield Finding(
                    f"{op.name} normalises over the samples, not over the classes",
                    "normalise over the class axis, usually the last",
                    op.blame,
                    op.module or None,
                    (f"axis {op.attrs['axis']} of shape {op.inputs[0].shape}",),
                )


def _softmax_of(head: Head) -> Op | None:
    made = head.op if head.op.kind is not Kind.NLL else origin(head.prediction, LAYOUT | {Kind.LOG}).producer
    return made if made and made.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX) and "axis" in made.attrs else None


def _is_over_rows(op: Op, head: Head) -> bool:
    shape = op.inputs[0].shape
    if len(shape) < 2 or head.target is None or not head.target.is_data:
        return False
    axis = op.attrs["axis"] % len(shape)
    if head.op.kind is Kind.NLL:
        return axis != head.axis if shape == head.prediction.shape else shape[axis] != head.classes
    labels = head.target_values
    one_hot = labels is not None and labels.shape[1:] == shape[1:] and bool((labels.sum(-1) == 1).all())
    return axis == 0 and shape[0] != shape[-1] and (head.target.shape == shape[:-1] or one_hot)
