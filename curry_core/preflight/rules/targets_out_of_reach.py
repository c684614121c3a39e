import math
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import rule
from curry_core.trace import LAYERS, LAYOUT, Kind, Op, Value, origin, parameters_of

RANGES = {Kind.SIGMOID: (0, 1), Kind.SOFTMAX: (0, 1), Kind.TANH: (-1, 1), Kind.RELU: (0, math.inf)}
MARGIN, SHARE = 0.2, 0.1


@rule("targets-out-of-reach", Severity.WARNING)
def targets_out_of_reach(facts: Facts) -> Iterator[Finding]:
    """The model's last activation cannot produce the values that it has to match.

    A tenth of the targets lie well outside its range. For a generator, the targets are the real samples that its
    discriminator is also given.

    Bad: `mse_loss(output.sigmoid(), standardised_targets)`

    Good: no activation on a regression's output, or targets scaled to its range
    """
    for activation, wanted in _pairs(facts.distinct_training()):
        low, high = RANGES[activation.kind]
        sample = wanted.sample
        if sample and sample.values is not None and wanted.is_float:
            outside = np.mean((sample.values < low - MARGIN) | (sample.values > high + MARGIN))
            if outside > SHARE:
                yield Finding(
                    f"{activation.name} runs from {low} to {high}, and {outside:.0%} of the targets lie outside that",
                    "remove the last activation, or scale the data to its range",
                    activation.blame,
                    activation.module or None,
                    (f"the data runs from {sample.low:.3g} to {sample.high:.3g}",),
                )


def _bounded(value: Value) -> Op | None:
    made = origin(value, LAYOUT | {Kind.CUT}).producer
    return made if made and made.kind in RANGES and value.weighted else None


def _pairs(runs: list[Pass]) -> Iterator[tuple[Op, Value]]:
    for head in (head for run in runs for head in run.heads):
        is_distance = head.op.kind is Kind.REGRESSION or head.op.name == "sub"
        if is_distance and head.target and head.target.is_data and (activation := _bounded(head.prediction)):
            yield activation, head.target
    real = {p: value for run in runs for op, value in run.entries for p in parameters_of([op])[:1] if len(runs) > 1}
    for op in (op for run in runs for op in run.needed if real and op.kind in LAYERS):
        for data in (real[p] for p in parameters_of([op])[:1] if p in real):
            activation = _bounded(op.inputs[0])
            if activation and activation.kind is not Kind.RELU and op.inputs[0].shape[1:] == data.shape[1:]:
                yield activation, data
