from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import rule
from curry_core.trace import LAYOUT, Kind, Op, Value, consumers, origin, upstream

_UNIFORM = ("rand", "rand_like", "uniform")


@rule("wrong-noise", Severity.WARNING)
def wrong_noise(facts: Facts) -> Iterator[Finding]:
    """Noise that should be Gaussian is uniform, or the noise to predict is not the noise that was added.

    It covers a variational model's reparameterisation, and a diffusion model's target.

    Bad: `mean + torch.rand_like(mean) * (0.5 * log_variance).exp()`

    Good: the same with `randn_like`
    """
    runs = [run for run in facts.distinct_training() if any(op.kind is Kind.RANDOM for op in run.needed)]
    for run in require(runs, "the loss uses no noise"):
        for draw in _reparameterised(run):
            if draw.name in _UNIFORM:
                yield _not_gaussian(draw, "a learned standard deviation scales it")
        for head in run.heads:
            target = origin(head.target).producer if head.target and head.classes is None else None
            if not (target and target.kind is Kind.RANDOM and (added := _added_to_the_input(run, head.prediction))):
                continue
            if target not in added and target.outputs[0].shape == added[0].outputs[0].shape:
                yield Finding(
                    "the target is fresh noise, not the noise that was added to the input",
                    "draw the noise once, and use it for both",
                    max(target, added[0], key=lambda op: op.order).at,
                    evidence=(f"the input's is drawn at {added[0].at}, and the target's at {target.at}",),
                )
            elif target in added and target.name in _UNIFORM:
                yield _not_gaussian(target, "it is a denoising model's target")


def _not_gaussian(draw: Op, why: str) -> Finding:
    message = f"{draw.name} draws uniform noise between 0 and 1, where Gaussian noise is expected"
    return Finding(message, "draw from a normal distribution", draw.at, draw.module or None, (why,))


def _reparameterised(run: Pass) -> Iterator[Op]:
    users = consumers(run.live)
    for op in run.live:
        makers = {made.name: made for value in op.inputs if (made := origin(value).producer)}
        shifted = any(user.name == "add" for value in op.outputs for user in users.get(value, ()))
        if op.name == "mul" and shifted and makers.keys() & {"exp", "softplus", "sqrt"}:
            yield from (made for made in makers.values() if made.kind is Kind.RANDOM)


def _added_to_the_input(run: Pass, prediction: Value) -> list[Op]:
    """The draws of the prediction's shape that are blended with other data by amounts that vary between samples."""
    blends = upstream([value for _, value in run.entries], lambda op: op.kind in LAYOUT | {Kind.ARITHMETIC, Kind.JOIN})
    scaled = [op for op in blends if op.name == "mul" and sum(bool(value.shape) for value in op.inputs) == 2]
    draws = (origin(value).producer for op in scaled for value in op.inputs if value.shape == prediction.shape)
    return [draw for draw in draws if draw and draw.kind is Kind.RANDOM] if len(scaled) > 1 else []
