from collections.abc import Iterator

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import grouped, name_of, rule


@rule("frozen-weights-move", scope="loop")
def frozen_weights_move(facts: Facts) -> Iterator[Finding]:
    """Weights that were meant to be frozen still change.

    Setting `requires_grad` on a module does nothing; and momentum and weight decay keep moving a weight
    whose gradient is zero rather than absent.

    Bad: `model.backbone.requires_grad = False`

    Good: `model.backbone.requires_grad_(False)`, and leave it out of the optimizer
    """
    facts.need("parameters")
    facts.need_steps(2)
    moving = [p for p in facts.parameters if p.moves_while_frozen]
    for how, group in grouped(moving, lambda p: p.moves_while_frozen).items():
        yield Finding(
            f"{name_of(group)} is meant to be frozen, but still changes",
            f"{facts.words['freeze']}, set their gradients to None, and leave them out of the optimizer",
            group[0].frozen_at or group[0].applied_at,
            group[0].module,
            (how,),
        )
