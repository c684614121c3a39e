from collections.abc import Iterator

from curry_core.finding import Finding
from curry_core.preflight.facts import Event, Facts
from curry_core.preflight.rule import grouped, rule


@rule("clipping-misplaced", scope="loop")
def clipping_misplaced(facts: Facts) -> Iterator[Finding]:
    """Gradients are clipped before backward, after the step, or while they are still scaled.

    The first two clip nothing that is applied. The third shrinks every update by the loss scale.

    Bad: `clip_grad_norm_(params, 1.0); loss.backward(); optimizer.step()`

    Good: `loss.backward(); scaler.unscale_(optimizer); clip_grad_norm_(params, 1.0); scaler.step(optimizer)`
    """
    events = facts.loop(steps=2)
    clips = [i for i, event in enumerate(events) if event.kind == "clip"]
    for at, places in grouped(clips, lambda i: events[i].at).items():
        if all(events[i].scaled for i in places):
            yield Finding(
                "the gradients are clipped while the loss scale is still in them",
                "call scaler.unscale_(optimizer) before clipping",
                at,
            )
        elif len(places) > 1 and not any(_is_applied(events, i) for i in places):
            yield Finding(
                "this clips no gradient that is applied: it runs before backward or after the step",
                "clip between backward and the optimizer's step",
                at,
            )


def _is_applied(events: list[Event], index: int) -> bool:
    clip = events[index]
    if clip.empty:
        return False
    related = [(i, e) for i, e in enumerate(events) if e.kind != "clip" and e.optimizers & clip.optimizers]
    if not related:
        return True
    before = [event.kind for i, event in related if i < index]
    after = [event.kind for i, event in related if i > index]
    return "backward" in before and after[:1] == ["step"]
