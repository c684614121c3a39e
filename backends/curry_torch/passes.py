"""Cuts the traced calls into training and evaluation passes."""

from collections.abc import Callable
from typing import Any

import torch

from curry_core.preflight.facts import Facts
from curry_core.preflight.influence import measure_influence
from curry_core.preflight.passes import Pass
from curry_core.source import Location
from curry_core.trace import LAYERS, Op
from curry_torch.arrays import to_numpy
from curry_torch.calls import Call
from curry_torch.replay import probe_of
from curry_torch.tracer import Tracer


def _reader(calls: list[Call]) -> Callable:
    return {
        value: tensor for call in calls for value, tensor in call.held.items() if tensor.layout is torch.strided
    }.get


def training_pass(
    tracer: Tracer, calls: list[Call], loss: torch.Tensor, at: Location | None
) -> tuple[Pass, list[Call]]:
    """The pass that ends in this loss, and the calls that the loss doesn't use."""
    value = tracer.value_of(loss)
    needed = set(Pass([op for call in calls for op in call.ops], value).needed)
    apart = [call for call in calls[1:] if needed.isdisjoint(op for op in call.ops[: call.inner] if op.kind in LAYERS)]
    apart = apart if len(apart) < len(calls) - 1 else [call for call in apart if not call.learns]
    used = [call for call in calls[1:] if call not in apart]
    main = next((call for call in used if call.learns), used[0] if used else Call())
    ops = [op for call in calls for op in call.ops if call not in apart or op in needed or call.learns or _is_total(op)]
    run = Pass(ops, value, at, stack=main.stack, step=tracer.facts.steps, training=main.training)
    run.loss_value = float(loss.detach().float().mean()) if loss.numel() else None
    run.take_samples(_reader(calls), to_numpy, scores=tracer.taping)
    return run, apart


def _is_total(op: Op) -> bool:
    return any(value.learns for value in op.outputs)


def evaluation_pass(facts: Facts, call: Call, nearby: list[Call]) -> Pass:
    ops = [op for i, op in enumerate(call.ops) if i < (call.inner or 0) or any(value.weighted for value in op.inputs)]
    run = Pass(ops, stack=call.stack, step=facts.steps, training=call.training)
    run.take_samples(_reader([*nearby, call]), to_numpy, scores=False)
    return run


def add_influence(tracer: Tracer, run: Pass, calls: list[Call]) -> Any:
    for call in calls:
        call.held = {value: tensor for value, tensor in call.held.items() if not value.weighted}
    with tracer.facts.measuring("influence"):
        measure_influence(run, probe_of(tracer, calls), to_numpy)
