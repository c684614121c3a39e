from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Head, Pass
from curry_core.preflight.rule import rule
from curry_core.trace import Kind

IGNORE_LABEL = 255


@rule("index-out-of-range", under="assert_init_loss_is_reasonable", explains=("initial-loss",))
def index_out_of_range(facts: Facts) -> Iterator[Finding]:
    """An index or a target lies outside its range, and the framework says nothing.

    JAX clamps such an index or fills in its row, and one-hot encodes it as all zeros. Binary cross-entropy
    takes targets outside 0 to 1, and is then unbounded below. A label of 255 is taken as padding, and
    so are negative ones if the loss is masked.

    Bad: `table[ids]` with 64 rows and ids up to 99; targets of -1 and 1 for a binary cross-entropy

    Good: a table with a row for every id; targets of 0 and 1
    """
    for run in facts.training():
        for op, largest, rows in run.lookups:
            if largest >= rows and not (op.kind is not Kind.EMBEDDING and largest == IGNORE_LABEL):
                yield Finding(
                    f"an index of {largest} is used where there are only {rows} entries",
                    f"make room for {largest + 1} entries, or number the ids from 0",
                    op.at,
                    op.module or None,
                )
        for head in run.heads:
            sample = head.target.sample if head.target else None
            soft = head.target is not None and head.target.is_float and head.op.kind is Kind.CROSS_ENTROPY
            binary = head.op.kind in (Kind.BCE, Kind.BCE_LOGITS)
            masked_later = (
                sample and not head.op.attrs.get("mean") and (sample.high == IGNORE_LABEL or sample.low <= -10)
            )
            if sample and head.op.kind is Kind.CROSS_ENTROPY and not soft and _counts_negative_labels(run, head):
                yield Finding(
                    f"the labels go down to {sample.low:g}, and nothing masks them out of the loss",
                    "number the classes from 0, or multiply the loss by a mask",
                    head.op.at,
                    severity=Severity.WARNING,
                )
            if sample and (binary or soft) and not masked_later and (sample.low < -1e-3 or sample.high > 1.001):
                yield Finding(
                    f"{head.op.name} needs targets from 0 to 1, but they run from {sample.low:g} to {sample.high:g}",
                    "map the targets to the range 0 to 1",
                    head.op.at,
                )


def _counts_negative_labels(run: Pass, head: Head) -> bool:
    """A loss that reduces by itself has a label to ignore, and refuses other negative ones."""
    labels = head.target_values
    if "mean" in head.op.attrs or labels is None or not (labels < 0).any() or head.target is not head.op.inputs[1]:
        return False
    return not any(sum(bool(v.shape) for v in op.inputs) > 1 for op in run.tail if op.order > head.op.order)
