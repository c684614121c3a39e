import itertools
import math
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.trace import LAYERS, LAYOUT, Kind, Op, Value, consumers, upstream


@rule("loss-broadcast", under="assert_input_shape_contract")
def loss_broadcast(facts: Facts) -> Iterator[Finding]:
    """A column and a row of the same length broadcast into a matrix on the way to the loss.

    Every prediction is compared with every target, so the model learns their mean. An axis added on the
    same line, to build all pairs on purpose, is correct. In an accuracy or a validation loss it is a warning.

    Bad: `(prediction - target) ** 2` with shapes (B, 1) and (B,)

    Good: `(prediction.squeeze(1) - target) ** 2`
    """
    for run in facts.distinct_training():
        if run.loss is None:
            continue
        own = {value for op in run.ops for value in op.outputs}
        near = upstream([run.loss], through=lambda op: op.kind not in LAYERS, follow=own.__contains__)
        users = consumers(near)
        for op in near:
            if op.kind not in (Kind.ARITHMETIC, Kind.REGRESSION, Kind.BCE_LOGITS):
                continue
            pair = next((pair for pair in itertools.combinations(op.inputs, 2) if _explodes(*pair)), None)
            grew = pair and (op.kind is not Kind.ARITHMETIC or op.outputs[0].size > pair[0].size)
            if pair and grew and not _is_pairwise(op, pair, users):
                shape = np.broadcast_shapes(pair[0].shape, pair[1].shape)
                against_data = any(value.is_data for value in pair) and any(value.learns for value in pair)
                yield Finding(
                    f"shapes {pair[0].shape} and {pair[1].shape} broadcast to {shape} on the way to the loss",
                    "give both the same shape: squeeze the column's last axis, or add one to the row",
                    op.at,
                    op.module or None,
                    ("every sample is paired with every other sample",),
                    severity=None if against_data and op.name not in ("add", "mul", "div") else Severity.WARNING,
                )
                break
    for run in facts.passes:
        for op in run.ops if run.loss else run.tail:
            scores = op.name == "eq" or (not run.loss and op.kind is Kind.REGRESSION)
            if scores and len(op.inputs) == 2 and any(v.is_data for v in op.inputs) and _explodes(*op.inputs):
                made = max(op.inputs, key=lambda value: len(value.shape)).producer
                if not (made and made.at == op.at) and not op.attrs.get("in_library"):
                    yield Finding(
                        f"shapes {op.inputs[0].shape} and {op.inputs[1].shape} broadcast, so this score is wrong",
                        "give both the same shape: squeeze the column's last axis, or add one to the row",
                        op.at,
                        severity=Severity.WARNING,
                    )


def _explodes(a: Value, b: Value) -> bool:
    if not (a.weighted or b.weighted) or a.constant or b.constant or a.parameter or b.parameter:
        return False
    if a.size != b.size or a.size < 2 or len(a.shape) == len(b.shape):
        return False
    try:
        return math.prod(np.broadcast_shapes(a.shape, b.shape)) > a.size
    except ValueError:
        return False


def _is_a_product(value: Value) -> bool:
    made = upstream([value], through=lambda op: op.kind not in LAYERS)
    return any(op.kind is Kind.MATMUL and op.outputs[0].shape == value.shape for op in made)


def _is_pairwise(op: Op, pair: tuple[Value, ...], users: dict[Value, list[Op]]) -> bool:
    column = max(pair, key=lambda value: len(value.shape))
    made = column.producer
    widened_here = made and made.kind in LAYOUT and made.at == op.at and len(made.inputs[0].shape) < len(column.shape)
    if widened_here and op.kind is Kind.ARITHMETIC:
        return True
    # As in squared distances: the matrix goes on to meet another that was full from the start.
    return any(
        other is not value and other.shape == value.shape and _is_a_product(other)
        for value in op.outputs
        for user in users.get(value, ())
        for other in user.inputs
        if value.shape
    )
