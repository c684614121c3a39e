from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Draw, Facts, require
from curry_core.preflight.passes import SCORING_WORDS
from curry_core.preflight.rule import grouped, rule
from curry_core.syntax import words


@rule("random-key-reused", scope="loop")
def random_key_reused(facts: Facts) -> Iterator[Finding]:
    """A random key is used again, at every step or by two layers.

    The same key gives the same numbers, so a dropout mask or a noise sample never changes.
    A constant key folded with the step number is correct.

    Bad: `train_step(state, batch, key)` with one `key` throughout

    Good: `key, step_key = jax.random.split(key)` before each step
    """
    facts.need("state")
    facts.need_steps(3)
    draws = require([draw for draw in facts.draws if draw.keys], "no random numbers are drawn from explicit keys")
    constant = [draw for draw in draws if _is_constant(draw, facts.steps)]
    for draw in constant[:1]:
        yield Finding(
            f"every step draws the same random numbers here: {draw.name} always gets the same key",
            "split the key for each step, or fold the step number into it",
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
