"""The traced operations, grouped by the call of the model that they belong to."""

from dataclasses import dataclass, field
from typing import Any

import torch

from curry_core.source import Location
from curry_core.trace import LOSSES, Kind, Op, Value
from curry_torch.arrays import triple

_HOLDS_PREDICTION = LOSSES | {Kind.LOG_SOFTMAX, Kind.LOGSUMEXP}


@dataclass(eq=False)
class Call:
    """One call of a top-level module, with the operations that follow it up to the next."""

    module: torch.nn.Module | None = None
    arguments: tuple[tuple, dict] = ((), {})
    stack: tuple[Location, ...] = ()
    training: bool | None = None
    ops: list[Op] = field(default_factory=list)
    inner: int | None = None  # how many of the operations ran inside the module
    learns: bool = False
    held: dict[Value, torch.Tensor] = field(default_factory=dict)
    tape: dict[Op, tuple] = field(default_factory=dict)

    def hold(self, op: Op, operands: list[torch.Tensor], invocation: tuple | None) -> None:
        """Keep the data that an operation was given; with its invocation, enough to run it again."""
        for index, (value, tensor) in enumerate(zip(op.inputs, operands)):
            wanted = (op.outputs and op.outputs[0].weighted) or not value.is_float
            if (not value.weighted and wanted) or (index == 0 and invocation and op.kind in _HOLDS_PREDICTION):
                self.held[value] = tensor.detach()
        if invocation:
            func, args, kwargs, mutates = invocation
            slots = {id(tensor): value for tensor, value in zip(operands, op.inputs)}
            autocast = [(d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
            self.tape[op] = func, _blank(args, slots), _blank(kwargs, slots), mutates, autocast


def _blank(nest: Any, slots: dict[int, Value]) -> Any:
    """The arguments with each tensor replaced by its value, so that the tape keeps no activation alive."""
    if isinstance(nest, torch.Tensor):
        return slots.get(id(nest)) or Value(triple(nest))
    if type(nest) in (list, tuple):
        return type(nest)([_blank(item, slots) for item in nest])
    return {key: _blank(item, slots) for key, item in nest.items()} if type(nest) is dict else nest
