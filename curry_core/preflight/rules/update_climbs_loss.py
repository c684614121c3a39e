from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, name_of, rule
from curry_core.syntax import words
from curry_core.trace import LOSSES

_LOSS_WORDS = {"loss", "error", "cost", "mse", "nll", "xent"}
_GAIN_WORDS = {"elbo", "objective", "reward", "likelihood"}


@rule("update-climbs-loss", Severity.WARNING, scope="loop")
def update_climbs_loss(facts: Facts) -> Iterator[Finding]:
    """The weights move up the gradient while the loss rises, or weight decay makes them grow.

    A sign is missing, or the decay stands after the step that flips the sign. Maximising an objective
    with a hand-written ascent is correct.

    Bad: `optax.chain(optax.scale_by_adam(), optax.scale(lr))`

    Good: `optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(wd), optax.scale(-lr))`
    """
    facts.need("parameters")
    facts.need_steps(3)
    followed = require([p for p in facts.parameters if p.motions], "updates are applied in place here")
    for at, group in grouped(followed, lambda p: p.optimizers[0].at if p.optimizers else p.applied_at).items():
        slopes = np.array([sum(m.change @ m.gradient for m in step) for step in zip(*(p.motions for p in group))])
        said = words({run.loss_at for run in facts.passes if run.loss_at})
        is_loss = said & _LOSS_WORDS or any(head.op.kind in LOSSES for run in facts.passes[:4] for head in run.heads)
        maximising = said & _GAIN_WORDS or not is_loss
        if (slopes > 0).sum() >= max(2, 0.9 * (slopes != 0).sum()) and not maximising:
            yield Finding(
                "every update moves the weights up the gradient, so the loss rises",
                "subtract the gradient: scale by minus the learning rate, once",
                at,
                evidence=(f"{(slopes > 0).sum()} of {len(slopes)} steps went uphill",),
            )
        elif growing := [p for p in group if (p.decay or 0) > 0]:
            yield Finding(
                f"weight decay makes {name_of(growing)} grow",
                "add the decay before the step that scales by minus the learning rate",
                at,
                evidence=(f"with no gradient, each step multiplies the weights by 1 + {growing[0].decay:.1e}",),
                severity=Severity.ERROR,
            )
