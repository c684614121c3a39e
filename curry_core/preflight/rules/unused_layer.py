import math
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, Parameter
from curry_core.preflight.rule import grouped, name_of, rule
from curry_core.trace import LAYERS, LAYOUT, Kind, parameters_of, upstream


@rule("unused-layer", Severity.WARNING, under="assert_grad_flows_to_inputs")
def unused_layer(facts: Facts) -> Iterator[Finding]:
    """A trainable layer never runs, or its result is dropped.

    Often another layer is called twice in its place. Idle experts pass. A head whose output the model
    returns, and a layer in a library's model, are notes.

    Bad: `x = self.fc2(self.fc2(x))`

    Good: `x = self.fc3(self.fc2(x))`
    """
    facts.need("parameters")
    runs = facts.training()
    silent = [p for p in facts.parameters if p.in_model and p.is_meant_to_learn(facts) and not p.nonzero_gradient]
    if not silent:
        return
    reaching = [set(parameters_of(run.needed)) for run in runs]
    by_loss = grouped(zip(runs, reaching), lambda pair: pair[0].loss_at).values()
    routed = any(op.kind is Kind.ROUTE for op in runs[0].needed) or any(
        len({frozenset(used) for _, used in pairs}) > 1 for pairs in by_loss
    )
    everything = [op for run in facts.passes + facts.eval_probes for op in run.ops if op.kind not in LAYOUT]
    everything = [op for op in everything if op.module or op.kind in LAYERS]  # set-up code touches weights too
    ran = set(parameters_of(everything))
    returned = set(
        parameters_of(upstream(v for run in facts.passes for op in run.ops for v in op.outputs if v.returned))
    )
    trained_models = {p.model for p in facts.parameters if p.nonzero_gradient}
    idle = [p for p in silent if not any(p in used for used in reaching) and not (routed and p.in_collection)]

    def doubtful(p: Parameter) -> bool:
        return not p.by_user or p in returned or p.model not in trained_models

    for (computed, note), group in grouped(idle, lambda p: (p in ran, doubtful(p))).items():
        use = next((op for op in everything if any(value.parameter in group for value in op.inputs)), None)
        yield Finding(
            f"{name_of(group)} " + ("runs, but the loss does not use its result" if computed else "is never used"),
            "use it in the forward pass, or remove it",
            use.at if use else group[0].at,
            group[0].module,
            (f"{sum(math.prod(p.shape) for p in group):,} weights get no gradient",),
            severity=Severity.NOTE if note else None,
        )
