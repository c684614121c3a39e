from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.mode_switches import ON_PURPOSE, scored_without_switch
from curry_core.preflight.passes import HELD_OUT_WORDS, Pass, active_dropout
from curry_core.preflight.rule import rule
from curry_core.syntax import words
from curry_core.trace import Kind, Op


@rule("validation-in-training-mode", scope="loop")
def validation_in_training_mode(facts: Facts) -> Iterator[Finding]:
    """Validation runs with dropout on, or with batch normalisation in training mode.

    The scores are noisy, and the running statistics learn from the validation data. Generating samples or
    targets in training mode is correct.

    Bad: `with torch.no_grad(): validate(model)`

    Good: `model.eval()` first, and `model.train()` afterwards
    """
    facts.need("trace")
    trained = [run for run in facts.passes if run.loss]
    if not any(not run.loss and run.is_validation for run in facts.passes) and not facts.finished:
        for run in trained[-1:]:
            if run.training and _what_is_on(run) and (at := scored_without_switch(run)):
                yield Finding(
                    "this scores the model, and nothing switches it to evaluation mode first",
                    f"{facts.words['to_eval']} before validating",
                    at,
                    evidence=("read from the source: the check ended before this line ran",),
                    severity=Severity.WARNING,
                )
                return
    for run in facts.evaluations():
        if run.training is False or any(
            run.rows == other.rows != () for other in trained if abs(other.step - run.step) <= 1
        ):
            continue
        if (op := _what_is_on(run)) and not words(run.stack) & ON_PURPOSE:
            effect = "batch statistics are updated" if op.kind is Kind.BATCH_NORM else "dropout is on"
            scored = any(head.target and head.target.is_data for head in run.heads)
            yield Finding(
                f"validation runs in training mode: {effect}",
                f"{facts.words['to_eval']} before validating",
                run.at,
                op.module or None,
                tuple(f"called from {at}" for at in run.stack[1:3]),
                severity=None if scored and words(run.stack) & HELD_OUT_WORDS else Severity.WARNING,
            )


def _what_is_on(run: Pass) -> Op | None:
    norms = [op for op in run.ops if op.kind is Kind.BATCH_NORM and op.attrs["active"]]
    return next(iter(active_dropout(run.ops) + norms), None)
