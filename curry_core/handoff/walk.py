"""From the operation that noticed, upstream to the line where a tensor's facts left what was meant."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from curry_core.config import CRASH_CODES
from curry_core.finding import Finding, Severity
from curry_core.handoff.backward import broken_graph
from curry_core.handoff.crash import Crash
from curry_core.handoff.refused import refused_value
from curry_core.source import Location
from curry_core.syntax import statement_text
from curry_core.trace import LAYERS, LOSSES, NORMS, Kind, Op, Value, origin, upstream

MAX_ROWS = 40
_DEVICE_ERROR = re.compile(r"device", re.I)
_DTYPE_ERROR = re.compile(
    r"dtype|scalar type|\btype\b.*\btype\b|not implemented for|an integer|integer type|Double|Half|Long"
)


@dataclass
class Suspect:
    value: Value  # the first that is wrong
    at: Location | None
    hypothesis: str
    why: str
    expected: str  # as an argument of `handoff`
    path: list[Value]


def explain(crash: Crash) -> Finding:
    op = crash.op
    error = f"{type(crash.error).__name__}: {str(crash.error).strip()}"
    evidence = [error, *(f"{op.name} at {op.at} was given {_describe(value)}" for value in op.inputs)]
    if crash.known_cause:
        message, fix, at = crash.known_cause
        return Finding(message, fix, at or op.at, None, tuple(evidence), CRASH_CODES[1], Severity.ERROR, "H2")
    if refused := refused_value(crash) or broken_graph(crash):
        return replace(refused, evidence=tuple(evidence), severity=Severity.ERROR)
    suspect = _wrong_device(crash) or _wrong_dtype(crash) or _left_earlier_batch(crash) or _wrong_dimension(crash)
    if suspect is None:
        message, fix = f"{op.name} fails on these operands", "compare them with what the operation expects"
        return Finding(message, fix, op.at, op.module or None, tuple(evidence), CRASH_CODES[0], Severity.ERROR, "H1")
    ops = upstream(op.inputs, follow=lambda value: not value.parameter)[-400:]
    assigned = re.match(r"(\w+) = ", statement_text(suspect.at))
    name = assigned[1] if assigned else "x"
    made = suspect.value.producer
    return Finding(
        suspect.why,
        f'correct it here, and pin it with curry.handoff("{name}", {name}, {suspect.expected})',
        suspect.at or op.at,
        made.module or None if made else None,
        (*evidence, *remarks(ops)),
        CRASH_CODES[suspect.hypothesis == "H2"],
        Severity.ERROR,
        suspect.hypothesis,
        survey=tuple(_survey(ops, crash, suspect)[-MAX_ROWS:]),
    )


def _describe(value: Value) -> str:
    return f"{value.triple}" + (f" ({value.parameter.name})" if value.parameter and value.parameter.name else "")


def _is_weight(value: Value) -> bool:
    return origin(value).parameter is not None


def _follow(value: Value, still_wrong: Any) -> list[Value]:
    """The chain of values that carry the fault, from the crash back to the first."""
    path = [value]
    while (op := path[-1].producer) and (
        earlier := next((v for v in op.inputs if not _is_weight(v) and still_wrong(v, path[-1], op)), None)
    ):
        path.append(earlier)
    return path


def _made_at(path: list[Value], crash: Crash) -> Location | None:
    return next((value.producer.at for value in reversed(path) if value.producer and value.producer.at), crash.op.at)


def _wrong_device(crash: Crash) -> Suspect | None:
    operands = [value for value in crash.op.inputs if value.triple.device and value.shape]
    if len({value.triple.device for value in operands}) < 2 or not _DEVICE_ERROR.search(str(crash.error)):
        return None
    right = max(operands, key=lambda value: (value.triple.device != "cpu", _is_weight(value))).triple.device
    wrong = next(value for value in operands if value.triple.device != right)
    path = _follow(wrong, lambda v, *_: v.triple.device == wrong.triple.device)
    why = f"this tensor is on {wrong.triple.device}, and meets one on {right} in {crash.op.name}"
    at = wrong.parameter.at if wrong.parameter else None
    return Suspect(path[-1], at or _made_at(path, crash), "H2", why, f'device="{right}"', path)


def _wrong_dtype(crash: Crash) -> Suspect | None:
    operands = crash.op.inputs
    if not operands or not _DTYPE_ERROR.search(str(crash.error)):
        return None
    weights = [value for value in operands if _is_weight(value)]
    wants_indices = crash.op.kind in (Kind.EMBEDDING, Kind.INDEX, Kind.CROSS_ENTROPY, Kind.NLL, Kind.ONE_HOT)
    if wants_indices:
        right, candidates = "int64", [v for v in operands[::-1] if not v.learns and not _is_weight(v)]
    else:
        right = (weights or sorted(operands, key=lambda v: (not v.learns, v.triple.dtype != "float32")))[0].triple.dtype
        candidates = list(operands)
    wrong = next((value for value in candidates if value.triple.dtype != right), None)
    if wrong is None:
        return None
    path = _follow(wrong, lambda v, *_: v.triple.dtype == wrong.triple.dtype)
    why = f"this tensor is {wrong.triple.dtype}, and {crash.op.name} needs {right}"
    return Suspect(path[-1], _made_at(path, crash), "H2", why, f'dtype="{right}"', path)


def _counterpart(op: Op, crash: Crash) -> Op | None:
    """The same operation in a batch that passed."""
    same = (o for o in reversed(crash.earlier) if (o.at, o.name, o.module) == (op.at, op.name, op.module))
    return next(
        (other for other in same if other is not op and other.outputs and len(other.inputs) == len(op.inputs)), None
    )


def _pairs(crash: Crash) -> dict[Value, Value]:
    """Each value upstream of the crash, with the value that stood in its place in a batch that passed."""
    before = _counterpart(crash.op, crash)
    if before is None or before in upstream(crash.op.inputs):
        return {}
    pairs: dict[Value, Value] = {}
    stack = list(zip(crash.op.inputs, before.inputs))
    while stack and len(pairs) < 5000:
        now, then = stack.pop()
        if now not in pairs and now is not then:
            pairs[now] = then
            if now.producer and then.producer and now.producer.name == then.producer.name:
                stack += zip(now.producer.inputs, then.producer.inputs)
    return pairs


def _left_earlier_batch(crash: Crash) -> Suspect | None:
    pairs = _pairs(crash)
    changed = {now for now, then in pairs.items() if now.shape != then.shape}
    sources = [v for v in changed if not (v.producer and changed.intersection(v.producer.inputs))]
    # The batch's own size and length may vary; anything else that changed is the fault.
    varying = {(a, b) for v in sources for a, b in zip(v.shape, pairs[v].shape) if a != b}

    def diverged(value: Value) -> bool:
        if value not in pairs:
            return False
        now, then = value.shape, pairs[value].shape
        return len(now) != len(then) or any(
            a != b and not any(a * q == b * p for p, q in varying) for a, b in zip(now, then)
        )

    wrong = next(filter(diverged, crash.op.inputs), None)
    if wrong is None:
        return None
    path = _follow(wrong, lambda value, *_: diverged(value))
    first, then = path[-1], pairs[path[-1]]
    why = f"this gives shape {first.shape}, where a batch that passed had {then.shape}"
    return Suspect(first, _made_at(path, crash), "H1", why, f"shape={(None, *then.shape[1:])}", path)


def _offending_axis(op: Op) -> tuple[Value, int, int | None] | None:
    """The operand and axis that don't fit, and the size that would."""
    data = [value for value in op.inputs if not _is_weight(value) and value.shape]
    weights = [value for value in op.inputs if _is_weight(value) and value.shape]
    if not data:
        return None
    first = data[0]
    if weights and op.kind in LAYERS | NORMS:
        axis, size = op.attrs.get("takes", (-1, weights[0].shape[0]))
        return first, axis % len(first.shape), size
    other = next((value for value in data[1:] + weights if value.shape != first.shape), None)
    if other is None:
        return first, 0, None
    if op.kind is Kind.MATMUL:
        return first, len(first.shape) - 1, other.shape[max(0, len(other.shape) - 2)]
    if op.kind in LOSSES and first.shape[0] != other.shape[0]:
        return first, 0, other.shape[0]
    if (
        other.weighted
        and not _is_weight(other)
        and other.producer
        and first.producer
        and (not first.weighted or other.producer.order > first.producer.order)
    ):
        first, other = other, first
    for back, (a, b) in enumerate(zip(first.shape[::-1], other.shape[::-1]), 1):
        if a != b and (op.kind is not Kind.ARITHMETIC or 1 not in (a, b)):
            return first, len(first.shape) - back, b
    return first, 0, None


def _wrong_dimension(crash: Crash) -> Suspect | None:
    if (found := _offending_axis(crash.op)) is None:
        return None
    wrong, axis, size = found

    def carries(value: Value, result: Value, op: Op) -> bool:
        sets_width = op.kind in LAYERS and axis == op.attrs.get("takes", (-1,))[0] % len(wrong.shape)
        same_place = len(value.shape) == len(wrong.shape) and value.shape[axis] == wrong.shape[axis]
        widths = [v.shape[axis] for v in op.inputs if len(v.shape) == len(wrong.shape)]
        joined_elsewhere = op.kind is Kind.JOIN and sum(widths) == size
        return same_place and not (sets_width or joined_elsewhere) and op.kind is not Kind.TRANSPOSE

    path = _follow(wrong, carries) if size is not None else [wrong]
    if size is None:
        return Suspect(
            wrong, crash.op.at, "H1", f"{crash.op.name} does not fit shape {wrong.shape}", f"shape={wrong.shape}", path
        )
    if not path[-1].weighted and len(path) > 1:
        path = [value for value in path if value.weighted or value.producer in set(upstream([wrong])[-8:])] or path
    expected: list[int | None] = [None] * len(wrong.shape)
    expected[axis] = size
    why = f"axis {axis} of this {path[-1].shape} tensor is {wrong.shape[axis]}, and {crash.op.name} needs {size}"
    if size in wrong.shape:
        why += f"; axis {wrong.shape.index(size)} has that size, so two axes may be swapped"
    return Suspect(path[-1], _made_at(path, crash), "H1", why, f"shape={tuple(expected)}", path)


def _survey(ops: list[Op], crash: Crash, suspect: Suspect) -> list[dict[str, Any]]:
    """A row for each module's output upstream. Without an earlier batch to compare with, intent is unknown."""
    pairs = _pairs(crash)
    last: dict[object, Value] = {
        op.module or op.at: op.outputs[0] for op in ops if op.outputs and op.at and not _is_weight(op.outputs[0])
    }
    rows = []
    for value in sorted({*last.values(), suspect.value}, key=lambda v: v.producer.order if v.producer else -1):
        op = value.producer
        status = "diverged" if value in suspect.path else "matching" if value in pairs else "UNKNOWN"
        tag = (op.module or op.name) if op else "input"
        rows.append(
            {
                "tag": tag,
                "triple": str(value.triple),
                "status": status,
                "at": str(op.at if op and op.at else ""),
                "declared": False,
                "order": op.order if op else -1,
            }
        )
    return rows


def remarks(ops: list[Op]) -> list[str]:
    """What is worth knowing on a path: implicit broadcasts, bare squeezes and scattered moves between devices."""
    found = []
    for op in ops:
        shapes = [value.shape for value in op.inputs if value.shape and not _is_weight(value)]
        if op.kind is Kind.ARITHMETIC and len({len(shape) for shape in shapes}) > 1 and op.outputs:
            found.append(f"{op.at} broadcasts {' and '.join(map(str, shapes))} to {np.broadcast_shapes(*shapes)}")
        if op.name == "squeeze" and "squeeze()" in statement_text(op.at):
            found.append(f"the bare squeeze() at {op.at} drops the batch axis of a batch of one; name the axis")
    moves = {op.at for op in ops if op.module and op.attrs.get("moves")}
    if len(moves) > 1:
        found.append(
            f"the forward pass moves tensors between devices on {len(moves)} "
            f"lines; move the batch once, and register buffers"
        )
    return list(dict.fromkeys(found))[:8]
