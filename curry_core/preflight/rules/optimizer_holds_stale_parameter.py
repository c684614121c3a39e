from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("optimizer-holds-stale-parameter", under="assert_optimizer_groups_cover_all_params")
def optimizer_holds_stale_parameter(facts: Facts) -> Iterator[Finding]:
    """An optimizer holds nothing that the model has: it was built on an earlier copy.

    Its steps change tensors that are no longer used.

    Bad: `optimizer = Adam(model.parameters()); model = copy.deepcopy(model)`

    Good: build the optimizer after the last copy or replacement
    """
    facts.need("parameters")
    for optimizer in require(facts.optimizers, "there is no optimizer to compare with"):
        held = [p for p in facts.parameters if optimizer in p.optimizers]
        stale = [p for p in held if not p.in_model and not p.has_gradient and not p.moved]
        live = {p.shape for p in facts.parameters if p.in_model and len(p.shape) > 1}
        whole = bool(stale) and len(stale) == len(held)
        if (whole and optimizer.steps) or (not facts.observed and (whole or any(p.shape in live for p in stale))):
            yield Finding(
                f"the optimizer holds {len(stale)} tensors that are not part of the model",
                facts.words["hold"],
                optimizer.at,
                severity=Severity.ERROR if whole else Severity.WARNING,
            )
