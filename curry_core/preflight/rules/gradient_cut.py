import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, Parameter
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import name_of, rule
from curry_core.source import Location
from curry_core.trace import LAYERS, LAYOUT, Kind, Op, parameters_of, upstream

FIXES = {
    "closure": "use the loss function's own argument, not the variable from the enclosing scope",
    "no_grad": "run these layers with gradients enabled",
}


@rule(
    "gradient-cut",
    under="assert_grad_flows_to_inputs",
    explains=("unused-layer", "identical-units", "updates-discarded", "gradients-cleared-before-step"),
)
def gradient_cut(facts: Facts) -> Iterator[Finding]:
    """The loss is computed from some trainable weights, but no gradient gets back to them.

    A detach, a trip through NumPy or a Python number, an argmax or a rounding lies on the way; or the loss
    function reads the outer parameters in place of its argument. Zero gradients behind a zero-initialised
    layer, target networks and weights with a second, uncut path are correct. Three partial cuts are warnings:
    a term added as a plain number, a gradient penalty with no graph, and a sample that isn't reparameterised.

    Bad: `logits = head(features.detach())`

    Good: `logits = head(features)`, and detach only the copy that is logged
    """
    facts.need("parameters")
    runs = facts.distinct_training()
    silent = {p for p in facts.parameters if p.is_meant_to_learn(facts) and not p.nonzero_gradient}
    for run in facts.training() if silent else ():
        silent -= set(parameters_of(run.live))
    yield from _starved(facts, silent)
    trained = Counter(p.shape for p in facts.parameters if p.nonzero_gradient)
    causes: dict[Location | None, tuple[Op, list[Parameter]]] = {}
    for run in runs:
        for op in reversed(run.needed):
            if silent and op.cuts and (lost := silent.intersection(parameters_of([op, *_before(op)]))):
                silent -= lost
                causes.setdefault(op.attrs.get("no_grad") or op.at, (op, []))[1].extend(lost)
    terms = [
        v.producer for run in runs for op in run.tail if op.name == "add" and not op.outputs[0].shape for v in op.inputs
    ]
    for cut in terms:
        if cut and cut.name in ("item", "to_float") and cut.at not in causes:
            message = "this term joins the loss as a plain number, so it gives no gradient"
            yield Finding(
                message, "add the tensor itself, and take .item() only for logging", cut.at, severity=Severity.WARNING
            )
    for term in (made for made in terms if made and not made.outputs[0].learns):
        behind = upstream(term.outputs, lambda op: op.kind not in LAYERS and op.kind is not Kind.CUT)
        for cut in (op for op in behind if op.name == "autograd.grad"):
            message = "this gradient joins the loss without a graph of its own, so its penalty trains nothing"
            yield Finding(message, "pass create_graph=True", cut.at, severity=Severity.WARNING)
    for draw in (draw for run in runs for draw in _unreparameterised(run) if draw.at not in causes):
        message = "this sample goes on into a network, but passes no gradient back to its distribution"
        yield Finding(message, "reparameterise it: rsample()", draw.at, severity=Severity.WARNING)
    for at, (op, found) in causes.items():
        group = [p for p in facts.parameters if p in found]
        how = "no_grad" if "no_grad" in op.attrs else op.name
        twin = not Counter(p.shape for p in group) - trained and _only_makes_targets(op, runs)
        severity = Severity.WARNING if how == "no_grad" else Severity.ERROR
        yield Finding(
            "the loss function ignores its argument and reads the outer parameters"
            if how == "closure"
            else f"{how} cuts {name_of(group)} off from the loss, so it is never trained",
            FIXES.get(how, "keep the value that reaches the loss differentiable")
            + (f"; if they are meant to stay fixed, {facts.words['freeze']}" if how != "closure" else ""),
            at,
            group[0].module,
            (f"{sum(math.prod(p.shape) for p in group):,} weights get no gradient",),
            severity=Severity.NOTE if (twin and how != "closure") or op.attrs.get("in_library") else severity,
        )


def _unreparameterised(run: Pass) -> Iterator[Op]:
    """A log-probability weighted by a reward is the other way to train a distribution, and needs no such gradient."""
    factors = (value for op in run.tail if op.name == "mul" for value in op.inputs)
    draws = [op for op in run.needed if op.name == "normal" and op.inputs and op.outputs[0].weighted]
    if not draws or any(not (v.learns or v.constant) and v.size > 1 and v.producer for v in factors):
        return
    fed = [value for op in run.live if op.kind in LAYERS for value in op.inputs[:1]]
    reaching = set(upstream(fed, lambda op: op.kind not in LAYERS and op.name not in ("detach", "data")))
    for draw in (draw for draw in draws if draw in reaching):
        if any(v.learns for op in upstream(draw.outputs, lambda op: op.kind not in LAYERS) for v in op.inputs[:1]):
            yield draw


def _starved(facts: Facts, reported: set[Parameter]) -> Iterator[Finding]:
    """Weights that get a gradient from another loss, but none from the one that their optimizer steps on."""
    events = [event for event in facts.events or () if event.kind != "clip"]
    for optimizer in facts.optimizers:
        steps = [(a, b) for a, b in pairwise(events) if b.kind == "step" and optimizer in b.optimizers]
        if len(steps) < 2 or not all(step.empty and last.kind == "backward" for last, step in steps):
            continue
        held = {p for p in facts.parameters if optimizer in p.optimizers} - reported
        for run in (run for run in facts.distinct_training() if run.loss_at == steps[0][0].at):
            for op in [op for op in run.needed if op.cuts and held.intersection(parameters_of(_before(op)))][-1:]:
                message = f"{op.name} cuts the weights that step on this loss off from it, so they are never trained"
                yield Finding(message, "keep the value that reaches the loss differentiable", op.at)


def _before(op: Op) -> list[Op]:
    return upstream(op.inputs, follow=lambda value: value.learns)


def _only_makes_targets(cut: Op, runs: list[Pass]) -> bool:
    """A target network's output reaches the loss without passing through a trained layer."""
    after = set(cut.outputs)
    for op in (op for run in runs for op in run.needed):
        if after.intersection(op.inputs):
            if op.kind in LAYERS and any(p.nonzero_gradient for p in parameters_of([op, *_weights_of(op)])):
                return False
            after.update(op.outputs)
    return True


def _weights_of(op: Op) -> list[Op]:
    return upstream(
        op.inputs,
        through=lambda made: made.kind in LAYOUT,
        follow=lambda v: bool(v.producer and v.producer.kind in LAYOUT),
    )
