"""Crashes in the backward pass, whose cause lies in the forward pass."""

import re

from curry_core.finding import Finding
from curry_core.handoff.crash import Crash
from curry_core.trace import Op, Value, upstream

GRAPH_ERRORS = re.compile(r"graph a second time|modified by an inplace operation|does not require grad")
CODE = "broken-graph"


def broken_graph(crash: Crash) -> Finding | None:
    if not (error := GRAPH_ERRORS.search(str(crash.error))):
        return None
    recent = set(crash.earlier)  # what ran since the last backward pass
    ops = upstream(crash.op.inputs, recent.__contains__, lambda value: value.weighted)
    if "require grad" in error[0]:
        cuts = [op for op in ops if op.cuts]
        at = (cuts[-1].attrs.get("no_grad") or cuts[-1].at) if cuts else crash.op.at
        message = f"{'no_grad' if 'no_grad' in cuts[-1].attrs else cuts[-1].name} cuts the loss off" if cuts else ""
        fix = "keep the value that reaches the loss differentiable"
        return Finding(message or "the loss depends on no trainable weight", fix, at, code="gradient-cut")
    if use := next((op for op in ops if op in recent and any(_is_spent(v, recent) for v in op.inputs)), None):
        made = next(value.producer for value in use.inputs if _is_spent(value, recent))
        message = "this uses a tensor whose graph an earlier backward pass has already spent"
        return Finding(
            message, f"detach what {made.at if made else 'it'} made before using it again", use.at, code=CODE
        )
    writes = [op for op in ops if op.attrs.get("in_place") and op.inputs and op.inputs[0].learns]
    shape = re.search(r"Tensor \[([\d, ]*)\]", str(crash.error))
    fitting = [op for op in writes if shape and list(op.inputs[0].shape) == [*map(int, re.findall(r"\d+", shape[1]))]]
    if "inplace" in error[0] and fitting:
        message = f"{fitting[-1].name} overwrites a tensor that the backward pass needs"
        return Finding(message, "make a new tensor instead: `x = x + y`, not `x += y`", fitting[-1].blame, code=CODE)
    message = "the graph was spent or changed before this backward pass"
    return Finding(message, "run the forward pass again after each backward pass or step", crash.op.at, code=CODE)


def _is_spent(value: Value, recent: set[Op]) -> bool:
    return value.learns and value.producer is not None and value.producer not in recent
