from collections.abc import Iterator

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.influence import Touched, last_spreading_op
from curry_core.preflight.rule import rule
from curry_core.trace import Kind, Value


@rule("sees-future")
def sees_future(facts: Facts) -> Iterator[Finding]:
    """A next-token model can read the tokens that it has to predict.

    The loss falls far too low, and generation fails. A model counts as next-token when its targets are its
    inputs moved by one; the gradient from a position to later ones must then be exactly zero.

    Bad: `attention(q, k, v)`

    Good: `attention(q, k, v, is_causal=True)`
    """
    facts.need("influence")
    probed = [run for run in facts.training() if run.influence and run.influence.sees_future is not None]
    for run in require(probed, "no model was seen whose targets are its own input tokens"):
        influence = run.influence
        if not (influence and run.reads_its_targets):
            continue
        alignment, position = influence.alignments[0], influence.position or 0
        tokens = next(value for value in alignment.op.inputs if value.is_data)
        length = tokens.shape[alignment.time_axis]

        def only_past(value: Value, touched: Touched, length: int = length, position: int = position) -> bool | None:
            times = [axis for axis in touched if len(axis) == length]
            return any(not axis[position + 1 :].any() for axis in times) if times else None

        along_time = (op for op in reversed(run.live) if op.kind in (Kind.CONVOLUTION, Kind.RECURRENT, Kind.ATTENTION))
        op = found[0] if (found := last_spreading_op(run, only_past)) else next(along_time, None)
        fixes = {Kind.RECURRENT: "use a one-directional layer", Kind.CONVOLUTION: "pad on the left only"}
        yield Finding(
            "the model predicts the next token, but can see it",
            fixes.get(op.kind if op else Kind.OTHER, facts.words["causal"]),
            (op.attrs.get("layer_at") if op and op.kind in fixes else None) or (op.at if op else run.at),
            op.module or None if op else None,
            (f"the prediction at position {position} has a gradient to later positions",),
        )
