from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.handoff.spec import Bindings, match_shape, parse_shape
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule


@rule("output-shape", under="assert_input_shape_contract")
def output_shape(facts: Facts) -> Iterator[Finding]:
    """The model's output does not have its declared shape, or loses the batch axis.

    The declaration is `output_shape=`, or jaxtyping annotations. Without one, some axis of the output must
    follow the batch size, at the given size and at another. `curry check` enforces annotations only.

    Bad: `x.view(32, -1)`, or `x.mean(0)` where the mean over time was meant

    Good: `x.flatten(1)`, `x.mean(1)`
    """
    for message, at in facts.broken_contracts or ():
        headline, *details = message.splitlines()
        yield Finding(headline, "correct the tensor, or the annotation", at, evidence=tuple(map(str.strip, details)))
    if facts.broken_contracts is not None and (facts.broken_contracts or not facts.declared_shape):
        return
    facts.need("shapes")
    trials = require(facts.shape_trials, "no shape is declared; annotate the model with jaxtyping")
    for trial in trials:
        if trial.error:
            yield Finding(
                f"the model fails on a batch of {trial.batch}",
                "take the batch size from the input, rather than fixing it",
                trial.at,
                evidence=(trial.error,),
                severity=None if trial is trials[0] or len(trials[0].outputs) else Severity.WARNING,
            )
            return
    shapes = [[shape for shape in trial.outputs if shape] for trial in trials]
    if facts.declared_shape is not None:
        bindings: Bindings = {"batch": (trials[0].batch, "the input")}
        actual = shapes[0][0] if shapes[0] else ()
        if problem := match_shape(parse_shape(facts.declared_shape), actual, bindings, "the output"):
            yield Finding(
                f"the output has shape {actual}, but {facts.declared_shape!r} is declared",
                "correct the model's last layers, or the declaration",
                trials[0].at,
                evidence=(problem.text,),
            )
        return
    require(shapes[0], "the model returns no array with axes")
    sizes = [trial.batch for trial in trials]
    axes = (lengths for outputs in zip(*shapes) for lengths in zip(*outputs))
    if not any(
        all(n * sizes[0] == lengths[0] * size and n % size == 0 for n, size in zip(lengths, sizes)) for lengths in axes
    ):
        yield Finding(
            "the batch axis does not survive the model",
            "keep one output row per sample: check the axes of reductions and reshapes",
            trials[0].at,
            evidence=tuple(f"a batch of {size} gives {found[:1]}" for size, found in zip(sizes, shapes)),
        )
