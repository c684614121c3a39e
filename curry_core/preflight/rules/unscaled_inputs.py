from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.trace import NORMS, Kind, consumers, lineage

TOO_LARGE = 30


@rule("unscaled-inputs", Severity.WARNING, explains=("initial-loss",))
def unscaled_inputs(facts: Facts) -> Iterator[Finding]:
    """The first layer gets inputs with a root mean square above 30, such as pixels from 0 to 255.

    Initialisation and learning rates assume inputs of about 1. Scaling inside the model is correct; a
    normalisation right after the first layer makes this a note.

    Bad: `model(pixels.float())`

    Good: `model(pixels.float() / 255)`
    """
    for run in facts.distinct_training():
        users = consumers(run.needed)
        for op, value in require([e for e in run.entries if e[1].sample], "the model's inputs could not be read"):
            sample = value.sample
            if not sample or op.kind in NORMS or op.kind is Kind.EMBEDDING or sample.rms < TOO_LARGE:
                continue
            following = [user for output in op.outputs for user in users.get(output, ())]
            following += [u for user in following if user.name == "add" for u in users.get(user.outputs[0], ())]
            casts = [
                v.producer
                for v in lineage(value)
                if v.producer and v.is_float and v.producer.inputs and not v.producer.inputs[0].is_float
            ]
            yield Finding(
                f"the inputs are not scaled: they run from {sample.low:.4g} to {sample.high:.4g}",
                "scale the inputs to about unit size, with statistics of the training data",
                casts[0].at if casts else run.at,
                op.module or None,
                severity=Severity.NOTE if facts.loaded or any(user.kind in NORMS for user in following) else None,
            )
