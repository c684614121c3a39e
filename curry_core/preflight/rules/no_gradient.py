from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import name_of, rule
from curry_core.trace import parameters_of


@rule("no-gradient", Severity.WARNING, scope="loop")
def no_gradient(facts: Facts) -> Iterator[Finding]:
    """Every weight matrix is connected to the loss, and its gradient is exactly zero at every step.

    Usually weights start at zero before a ReLU, or something multiplies the loss by zero.

    Bad: `init.zeros_(weight)` in every layer

    Good: `init.kaiming_normal_(weight)`
    """
    facts.need("parameters")
    facts.need_steps(5)
    live = {p for run in facts.distinct_training() for p in parameters_of(run.live)}
    graded = [p for p in facts.parameters if p in live and p.has_gradient and len(p.shape) > 1]
    matrices = require(graded, "no matrix's gradient was seen")
    if not any(p.nonzero_gradient for p in matrices):
        uniform = next((p for p in matrices if p.identical_units), None)
        yield Finding(
            f"the gradients of {name_of(matrices)} are exactly zero at every step",
            "initialise the weights at random" if uniform else "look for a factor of zero, or units that are all off",
            (uniform.written_at or uniform.at if uniform else None) or facts.training()[0].loss_at,
            (uniform or matrices[0]).module,
        )
