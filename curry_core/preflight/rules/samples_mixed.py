from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.influence import Touched, last_spreading_op
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import grouped, rule
from curry_core.trace import LAYOUT, Kind, Op, Value, origin


@rule("samples-mixed", explains=("sees-future", "reshape-swaps-axes", "softmax-wrong-axis"))
def samples_mixed(facts: Facts) -> Iterator[Finding]:
    """One sample's output depends on another sample's input.

    A reshape stands where a transpose was meant, or a layer takes the batch axis for time. The test is the
    gradient from one output row to the inputs, which is exactly zero in a healthy model. Batch normalisation,
    contrastive logits and graph networks mix on purpose, and pass.

    Bad: `state.view(batch, -1)` on shape (2, batch, width)

    Good: `state.transpose(0, 1).reshape(batch, -1)`
    """
    facts.need("influence")
    probed = [run for run in facts.training() if run.influence and run.influence.mixed is not None]
    for run in require(probed, "no gradient leads from a prediction back to a batch of inputs"):
        if not (run.influence and run.influence.mixed):
            continue
        batch = run.influence.batch

        def one_sample(value: Value, touched: Touched, batch: int = batch) -> bool | None:
            axes = [axis for axis in touched if len(axis) % batch == 0 and axis.any()]
            return any(axis.sum() <= len(axis) // batch for axis in axes)

        if (found := last_spreading_op(run, one_sample)) and (finding := _explain(run, *found, batch, facts)):
            yield finding


def _explain(run: Pass, op: Op, operand: Value, batch: int, facts: Facts) -> Finding | None:
    message = "each sample's output depends on other samples in the batch"
    shapes = f"{op.name} turns {operand.shape} into {op.outputs[0].shape}"
    if op.kind is Kind.RESHAPE and batch in operand.shape:
        return Finding(
            message, f"move axes with {facts.words['transpose']} before reshaping", op.at, op.module or None, (shapes,)
        )
    if op.kind in (Kind.RECURRENT, Kind.ATTENTION) and len(operand.shape) == 3 and operand.shape[0] == batch:
        evidence = (f"{op.name} reads the first axis of {operand.shape} as time", f"it is called at {op.at}")
        at = op.attrs.get("layer_at") or op.at
        return Finding(message, "pass batch_first=True, or put time first", at, op.module or None, evidence)
    if op.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX):
        return Finding(
            message, "normalise over another axis", op.blame, op.module or None, (f"{op.name} runs over the batch",)
        )
    made = origin(operand, LAYOUT | {Kind.ARITHMETIC, Kind.OTHER}).producer
    over_batch = [
        o for o in run.needed if o.kind is Kind.REDUCE and o.inputs[0].shape[:1] == (batch,) != o.outputs[0].shape[:1]
    ]
    is_batch_norm = any(
        len(same) > 1 for shape, same in grouped(over_batch, lambda o: o.outputs[0].size).items() if shape > 1
    )
    if op.kind is Kind.ARITHMETIC and made in over_batch and made.name in ("mean", "sum", "norm") and not is_batch_norm:
        evidence = (f"{made.name} reduces over the batch axis of {made.inputs[0].shape}", shapes)
        return Finding(
            message,
            "reduce over each sample's own axes",
            made.at,
            made.module or None,
            evidence[:1],
            severity=Severity.WARNING,
        )
    return None
