import math
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Draw, Facts, require
from curry_core.preflight.passes import SCORING_WORDS
from curry_core.preflight.rule import grouped, name_of, rule
from curry_core.syntax import loops_around, statement_text, words


@rule("random-key-reused", scope="loop", explains=("same-batch",))
def random_key_reused(facts: Facts) -> Iterator[Finding]:
    """A random key or seed is used again, at every step or by two layers.

    The same key gives the same numbers, so a dropout mask or a noise sample never changes.
    A constant key folded with the step number is correct.

    Bad: `train_step(state, batch, key)` with one `key` throughout

    Good: `key, step_key = jax.random.split(key)` before each step
    """
    facts.need("state")
    facts.need_steps(3)
    draws = require([draw for draw in facts.draws if draw.keys], "no key or seed is given while training")
    constant = [draw for draw in draws if _is_constant(draw, facts.steps)]
    for draw in constant[:1]:
        yield Finding(
            f"every step draws the same random numbers here: {draw.name} {facts.words['same_key']}",
            facts.words["new_key"],
            draw.stack[0] if draw.stack else None,
            evidence=tuple(f"called from {at}" for at in draw.stack[1:4]),
            severity=Severity.ERROR if draw.in_loss and draw.name == "bernoulli" else Severity.WARNING,
        )
    inside = [draw for draw in draws if draw.in_loss and draw not in constant and len(draw.keys) > 1]
    for same in grouped(inside, lambda draw: (draw.in_loss, draw.name, frozenset(draw.keys))).values():
        if len(same) > 1:
            yield Finding(
                f"{len(same)} draws in one step share a key, so their random numbers are the same",
                "split the key, and give each draw its own part",
                same[1].stack[0] if same[1].stack else None,
                evidence=tuple(f"first drawn at {at}" for at in same[0].stack[:1]),
                severity=Severity.WARNING,
            )
    yield from _shared_at_initialisation(facts, [draw for draw in draws if not draw.in_loss])


def _shared_at_initialisation(facts: Facts, draws: list[Draw]) -> Iterator[Finding]:
    learning = [p for p in facts.parameters if p.first_digest and p.nonzero_gradient]
    twins = [group for group in grouped(learning, lambda p: (p.model, p.first_digest)).values() if len(group) > 1]
    for group in twins[:1]:
        own = [draw for draw in draws if draw.keys[0][0] == 0 and math.prod(draw.shape) == math.prod(group[0].shape)]
        for first, second, *_ in [same for same in grouped(own, lambda draw: draw.keys[0]).values() if same[1:]][:1]:
            # The key is shared where the two calls part, or else in the loop that repeats one of them.
            apart = [b for a, b in zip(first.stack[::-1], second.stack[::-1]) if a != b]
            repeated = [at for at in second.stack if " for " in f" {statement_text(at)}" or loops_around(at)]
            yield Finding(
                f"{name_of(group)} are initialised from one key, so they start with the same weights",
                "split the key, and give each layer its own part",
                next(iter([*apart, *repeated, *second.stack]), None),
                severity=Severity.WARNING,
            )


def _is_constant(draw: Draw, steps: int) -> bool:
    rounds = {step for step, _ in draw.keys}
    by_round = {frozenset(key for _, key in keys) for keys in grouped(draw.keys, lambda pair: pair[0]).values()}
    if len(rounds) == 1:
        return bool(draw.in_loss) and len(draw.keys) >= max(8, steps) and len({key for _, key in draw.keys}) == 1
    if not draw.in_loss and words(draw.stack) & SCORING_WORDS:
        return False  # validation noise is often fixed on purpose
    if draw.name == "permutation":
        return len(by_round) == 1  # an epoch's order
    followed = min(steps, max(20, *rounds))  # only a draw's first keys are kept
    return len(by_round) == 1 and len(rounds) >= (3 if draw.in_loss else max(3, 0.4 * followed))
