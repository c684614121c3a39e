"""Runs a taped forward pass again, to see which inputs a prediction depends on. None of the user's code runs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from curry_core.nested import map_leaves
from curry_core.preflight.influence import Probe
from curry_core.trace import Kind, Value, upstream
from curry_torch.arrays import keep_random_state, tensors_in
from curry_torch.calls import Call
from curry_torch.tracer import Tracer


def probe_of(tracer: Tracer, calls: list[Call]) -> Probe:
    tape = {op: entry for call in calls for op, entry in call.tape.items()}
    held = {value: tensor for call in calls for value, tensor in call.held.items() if not value.weighted}
    weights = {parameter: tensor for tensor, parameter in tracer.parameters.values()}

    def probe(output: Value, index: tuple, sources: list[Value], watched: list[Value], reduce: Callable) -> dict:
        ops = [op for op in upstream([output], lambda op: op in tape, lambda value: value.weighted) if op in tape]
        last_use = {value: op for op in ops for value in op.inputs}
        known: dict[Value, torch.Tensor] = {}
        handles, found, wanted = [], {}, {*sources, *watched}

        def note(value: Value, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                found[value] = reduce(value, gradient.abs() > 0)

        def define(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            if value in sources and tensor.layout is torch.strided:
                handles.append(torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True))
                tensor = tensor + handles[-1]
            if value in wanted and tensor.requires_grad:
                tensor = tensor.view_as(tensor)
                tensor.register_hook(partial(note, value))
            known[value] = tensor
            return tensor

        def read(value: Value) -> torch.Tensor:
            if value in known:
                return known[value]
            if value.parameter:
                return weights[value.parameter].detach()
            if value in held:
                return define(value, held[value].clone() if held[value].is_inference() else held[value])
            return torch.zeros(value.shape, dtype=getattr(torch, value.triple.dtype), device=value.triple.device)

        with keep_random_state(), torch.enable_grad():
            for op in ops:
                for value, tensor in zip(op.outputs, _run(op.kind, tape[op], read)):
                    define(value, tensor)
                for value in op.inputs:
                    if last_use[value] is op and value is not output:
                        known.pop(value, None)
            row = known[output][index] if output in known else None
            if row is not None and row.requires_grad:
                torch.autograd.grad((row * torch.rand_like(row)).sum(), handles, allow_unused=True)
        return found

    return probe


def _run(kind: Kind, entry: tuple, read: Callable[[Value], torch.Tensor]) -> list[Any]:
    function, args, kwargs, mutates, autocast = entry
    args, kwargs = map_leaves(read, (args, kwargs), lambda item: isinstance(item, Value))
    if kind is Kind.DROPOUT:
        return [args[0]]
    if kind is Kind.BATCH_NORM:
        variance, mean = torch.var_mean(args[0].detach().float(), [0, *range(2, args[0].ndim)], correction=0)
        return [torch.nn.functional.batch_norm(args[0], mean, variance, kwargs.get("weight"), kwargs.get("bias"))]
    if kwargs.get("running_mean") is not None:
        kwargs |= {name: kwargs[name].clone() for name in ("running_mean", "running_var")}
    if mutates:
        args = (args[0].clone(), *args[1:])
    with ExitStack() as contexts:
        for device, dtype in autocast:
            contexts.enter_context(torch.autocast(device, dtype))
        result = function(*args, **kwargs)
    return [args[0]] if result is None else tensors_in([result])
