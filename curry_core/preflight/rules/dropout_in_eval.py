import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import active_dropout
from curry_core.preflight.rule import rule
from curry_core.syntax import search, statement_text
from curry_core.trace import Kind

_PICKS_DROPOUT_LAYERS = r"(isinstance|__name__|type)\b.*Dropout|Dropout.*__name__|(?i:drop\w*)\.train\(\)"


@rule("dropout-in-eval", under="assert_dropout_off_in_eval")
def dropout_in_eval(facts: Facts) -> Iterator[Finding]:
    """Units are dropped although the model is in evaluation mode.

    Validation and inference are then noisy, and worse than the model really is. Where the line says
    `training=True` it may be Monte Carlo dropout, and is a warning under `curry check`. Other randomness is a note.

    Bad: `F.dropout(x, 0.5)`

    Good: `F.dropout(x, 0.5, training=self.training)`
    """
    for name in facts.dropping_in_eval:
        yield Finding("dropout is still active in evaluation mode", facts.words["dropout"], None, name)
    if facts.dropping_in_eval:
        return
    runs = facts.eval_probes + [run for run in facts.passes if run.training is False and not run.loss]
    if not runs:
        facts.need("trace", "modes")
        raise Skip("the model never ran in evaluation mode")
    for run in runs:
        dropping = active_dropout(run.ops)
        for op in dropping:
            if run in facts.passes and "layer_at" in op.attrs and next(search(_PICKS_DROPOUT_LAYERS), None):
                continue  # switched on again by hand, to sample
            explicit = facts.observed and bool(re.search(r"(training|train)=True", statement_text(op.at)))
            yield Finding(
                "dropout is still active in evaluation mode",
                facts.words["dropout"],
                op.at,
                op.module or None,
                severity=Severity.WARNING if explicit or op.attrs.get("in_library") else None,
            )
        noise = next(
            (op for op in run.ops if op.kind is Kind.RANDOM and op.module and op.outputs and op.outputs[0].size > 1),
            None,
        )
        if noise and not dropping:
            yield Finding(
                "the model draws random numbers in evaluation mode",
                "nothing, if it is meant to sample",
                noise.at,
                noise.module,
                severity=Severity.NOTE,
            )
