"""Follows values that leave torch as NumPy arrays or Python numbers, and come back without their graph."""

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
        if not (op.inputs and op.inputs[0].is_float and any(value.learns for value in lineage(op.inputs[0], _DETACHED))):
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
                returns = bool(numbers) and ((number in numbers and number not in (0, 1)) or left.at == op.at)
            else:
                returns = rewraps and (value.size == results[0].numel() or left.module == op.module != "")
            if returns:
                op.inputs += (value,)
