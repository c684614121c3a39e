"""Values that an operation refuses. A GPU refuses later, gives no cause, and ends CUDA for the process."""

import torch

from curry_core.handoff.crash import OutOfRange
from curry_core.trace import Kind
from curry_torch.op_kinds import Function, argument

WITH_RANGE = frozenset({Kind.EMBEDDING, Kind.CROSS_ENTROPY, Kind.NLL, Kind.ONE_HOT, Kind.BCE})


def out_of_range(function: Function, args: tuple, kwargs: dict) -> OutOfRange | None:
    kind = function.kind
    operand = int(kind in (Kind.CROSS_ENTROPY, Kind.NLL))
    if kind not in WITH_RANGE or len(args) <= operand or type(values := args[operand]) is not torch.Tensor:
        return None
    if values.is_meta or not values.numel() or values.is_floating_point() != (kind is Kind.BCE):
        return None
    if kind is Kind.BCE:
        highest = 1
    elif kind is Kind.ONE_HOT:
        highest = argument(args, kwargs, 1, "num_classes", -1) - 1
    elif kind is Kind.EMBEDDING:
        highest = len(args[1]) - 1 if args[1].ndim == 2 and args[1].is_floating_point() else -1
    else:
        fits = len(args) == 2 and args[0].ndim > 1 and values.shape == args[0].shape[:1] + args[0].shape[2:]
        highest = args[0].shape[1] - 1 if fits else -1
        values = values.masked_fill(values.long() == kwargs.get("ignore_index", -100), 0)
    low, high = torch.stack(values.detach().aminmax()).tolist()
    if highest < 0 or not (low < 0 or high > highest):
        return None
    return OutOfRange(operand, high if high > highest else low, highest)
