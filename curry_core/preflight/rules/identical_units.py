from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, name_of, rule
from curry_core.syntax import search
from curry_core.trace import parameters_of


@rule("identical-units", scope="loop", explains=("no-gradient",))
def identical_units(facts: Facts) -> Iterator[Finding]:
    """The units of a layer, or two branches, start identical and get identical gradients.

    They stay copies of each other for ever, so the layer is one unit wide. A zero-initialised layer whose
    units get different gradients is correct.

    Bad: `nn.init.constant_(layer.weight, 0.01)` on every layer

    Good: `nn.init.kaiming_normal_(layer.weight)`
    """
    facts.need("parameters")
    facts.need_steps(5)
    require([p for p in facts.parameters if p.moved], "no weight has moved yet")
    live = {p for run in facts.distinct_training() for p in parameters_of(run.live)}
    same = [
        p
        for p in facts.parameters
        if p.identical_units
        and p in live
        and (p.in_model or p.moved or p.optimizers)
        and (p.nonzero_gradient or _all_stuck(facts))
    ]
    if same:
        yield Finding(
            f"all units of {name_of(same)} are identical, and stay so",
            "initialise the weights at random",
            same[0].written_at or same[0].at or next(search(r"(zeros|ones|full|constant)(_like)?\("), None),
            same[0].module,
        )
    digested = [p for p in facts.parameters if p.state_digest and p.moved and p not in same]
    for twins in [group for group in grouped(digested, lambda p: p.state_digest).values() if len(group) > 1][:1]:
        yield Finding(
            f"{name_of(twins)} have the same weights and the same gradients, so they never differ",
            "initialise each branch on its own, rather than copying one",
            twins[1].written_at or twins[1].at,
            twins[1].module,
            severity=Severity.WARNING,
        )


def _all_stuck(facts: Facts) -> bool:
    return not any(p.nonzero_gradient for p in facts.parameters if len(p.shape) > 1)
