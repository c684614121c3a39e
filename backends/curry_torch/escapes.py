"""Follows values that leave torch as NumPy arrays or Python numbers, and come back without their graph."""

import math
from typing import Any

import torch

from curry_core.trace import Kind, Op, Value, lineage

_DETACHED = frozenset({Kind.CUT, Kind.COPY, Kind.RESHAPE, Kind.INDEX})


class Escapes:
    def __init__(self) -> None:
        self._recent: list[tuple[Value, float | None]] = []

    def clear(self) -> None:
        self._recent.clear()

    def leave(self, op: Op, result: Any) -> Op | None:
        if not (
            op.inputs and op.inputs[0].is_float and any(value.learns for value in lineage(op.inputs[0], _DETACHED))
        ):
            return None
        op.kind = Kind.CUT
        number = result if isinstance(result, float) else None
        self._recent = [*self._recent[-7:], (op.add_output(op.inputs[0].triple, False), number)]
        return op

    def link(self, op: Op, rewraps: bool, args: tuple, results: list[torch.Tensor]) -> None:
        """Add to an operation's operands the escaped values that it evidently brings back."""
        if not self._recent or not results or not (op.kind is Kind.ARITHMETIC or (rewraps and not op.inputs)):
            return
        given = args[0] if rewraps and args and isinstance(args[0], list) else args
        numbers = [item for item in given[:64] if isinstance(item, float)]
        for value, number in self._recent:
            left = value.producer
            assert left
            if number is not None:
                returns = bool(numbers) and (left.at == op.at or any(_is_multiple(own, number) for own in numbers))
            else:
                returns = rewraps and (value.size == results[0].numel() or left.module == op.module != "")
            if returns:
                op.inputs += (value,)


def _is_multiple(number: float, escaped: float) -> bool:
    """Whether a number is the escaped one times a weight that a person would type. Round numbers prove nothing."""
    if not (escaped and math.isfinite(number / escaped)) or float(f"{number:.5g}") == number:
        return False
    return math.isclose(float(f"{number / escaped:.3g}"), number / escaped, rel_tol=1e-12)
