"""Crashes where the shapes, dtypes and devices fit, and a value doesn't."""

import re

from curry_core.finding import Finding
from curry_core.handoff.crash import Crash
from curry_core.trace import Kind, origin

CODE = "index-out-of-range"
_INDEX_ERROR = re.compile(r"index (-?\d+ is )?out of (range|bounds)")


def refused_value(crash: Crash) -> Finding | None:
    op, bad = crash.op, crash.out_of_range
    if bad and op.kind is Kind.BCE:
        message = f"{op.name} expects probabilities, but {bad}"
        return Finding(message, "use the with-logits form of the loss", op.at, code="wrong-loss-input")
    if bad:
        made = origin(op.inputs[bad.operand]).producer
        shifted_at = made.at if made and made.kind is Kind.ARITHMETIC else None
        room = f"make room for {bad.found + 1:g} entries, or " if bad.found > 0 else ""
        at = shifted_at or (op.attrs.get("layer_at") if op.kind is Kind.EMBEDDING else None) or op.at
        message = f"{op.name} is given an index of {bad.found:g}, where there are {bad.highest + 1} entries"
        return Finding(message, f"{room}number the ids from 0", at, op.module or None, code=CODE)
    if "device-side assert" in str(crash.error):
        message = "an operation at or before this one gave the GPU an index out of range"
        return Finding(message, "set CUDA_LAUNCH_BLOCKING=1 and check again, to see which", op.at, code=CODE)
    if _INDEX_ERROR.search(str(crash.error)) and any("int" in value.triple.dtype for value in op.inputs[1:]):
        return Finding(f"{op.name} is given an index out of range", "number the ids from 0", op.at, code=CODE)
    return None
