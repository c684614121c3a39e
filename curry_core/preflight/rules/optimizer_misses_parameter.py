import math
import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, Parameter, require
from curry_core.preflight.rule import name_of, rule
from curry_core.syntax import words


@rule(
    "optimizer-misses-parameter",
    under="assert_optimizer_groups_cover_all_params",
    explains=(
        "optimizer-holds-stale-parameter",
        "unused-layer",
        "gradients-not-cleared",
        "identical-units",
        "update-climbs-loss",
        "clipping-misplaced",
    ),
)
def optimizer_misses_parameter(facts: Facts) -> Iterator[Finding]:
    """A parameter receives a gradient, but no optimizer holds it.

    It keeps its initial value for the whole run, while the loss still falls. Layers in a plain list, and
    layers replaced after the optimizer was built, end up this way; so do the leaves that `optax.masked`
    leaves out, whose raw gradients are then added to them. Under `curry check`, a whole model
    that no optimizer holds, such as a teacher, is a note.

    Bad: `optimizer = Adam(model.parameters()); model.fc = nn.Linear(512, 10)`

    Good: `model.fc = nn.Linear(512, 10); optimizer = Adam(model.parameters())`
    """
    facts.need("parameters")
    require(facts.optimizers or [p for p in facts.parameters if p.moved], "there is no optimizer to compare with")
    if passed := [p for p in facts.parameters if p.passed_through]:
        yield Finding(
            f"the optimizer leaves out {name_of(passed)}, and passes its raw gradients on as updates",
            f"to freeze them, {facts.words['freeze']}; a mask alone leaves the other gradients untouched",
            next((optimizer.at for optimizer in passed[0].optimizers), None),
            passed[0].module,
        )
    tried = any(run.loss for run in facts.passes)
    loose = [p for p in facts.parameters if p.in_model and p.trainable and not p.optimizers and not p.moved]
    missed = [p for p in loose if (p.nonzero_gradient or not tried) and (facts.optimizers or not p.motions)]
    stale = [p for p in facts.parameters if p.optimizers and not p.in_model]
    suspects = stale or [p for p in facts.parameters if len(p.optimizers) > 1 or p.model in {m.model for m in missed}]
    built_at = next((o.at for p in suspects for o in p.optimizers[::-1]), next((o.at for o in facts.optimizers), None))
    if unregistered := [p for p in missed if not p.registered]:
        yield Finding(
            f"{name_of(unregistered)} is not registered with the model, so it is never trained",
            "hold layers in a ModuleList or ModuleDict, and weights in a Parameter",
            unregistered[0].at,
            unregistered[0].module,
        )
    if not (missed := [p for p in missed if p.registered]):
        return
    replaced = [p for p in stale if not p.has_gradient]
    trained_models = {p.model for p in facts.parameters if p.optimizers or p.moved}
    severity = Severity.ERROR
    if facts.observed and not replaced:
        missed = [p for p in missed if p.model in trained_models] or missed
        on_purpose = facts.loaded or (missed[0].model not in trained_models and _is_reference(missed, facts))
        severity = Severity.NOTE if on_purpose else Severity.WARNING
    yield Finding(
        f"{name_of(missed)} gets gradients, but no optimizer holds it, so it never changes",
        f"{facts.words['hold']}; if they are meant to stay fixed, {facts.words['freeze']}",
        built_at or missed[0].at,
        missed[0].module,
        (
            f"{sum(math.prod(p.shape) for p in missed):,} weights"
            + (f", made at {at}" if (at := missed[0].at) else ""),
            *([f"the optimizer holds {len(replaced)} tensors that the model no longer has"] if replaced else []),
        ),
        severity=severity,
    )


def _is_reference(missed: list[Parameter], facts: Facts) -> bool:
    """Whether a model without an optimizer looks like a teacher, a target network or a fixed feature extractor."""
    trained = {p.shape for p in facts.parameters if p.optimizers}
    named = words([at for p in missed if (at := p.at)]) | set(re.findall("[a-z]+", missed[0].model.lower()))
    fixed = {"teacher", "target", "ref", "reference", "frozen", "ema", "vgg", "perceptual", "pretrained", "fixed"}
    return all(p.shape in trained for p in missed) or bool(named & fixed) or all(p.in_eval for p in missed)
