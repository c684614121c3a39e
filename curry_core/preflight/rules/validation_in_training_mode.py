from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import HELD_OUT_WORDS, active_dropout
from curry_core.preflight.rule import rule
from curry_core.syntax import words
from curry_core.trace import Kind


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
    for run in facts.evaluations():
        if run.training is False or any(
            run.rows == other.rows != () for other in trained if abs(other.step - run.step) <= 1
        ):
            continue
        dropout = active_dropout(run.ops)
        norms = [op for op in run.ops if op.kind is Kind.BATCH_NORM and op.attrs["active"]]
        if (dropout or norms) and not words(run.stack) & {"mc", "monte", "uncertainty"}:
            op = (dropout or norms)[0]
            scored = any(head.target and head.target.is_data for head in run.heads)
            yield Finding(
                "validation runs in training mode: " + ("dropout is on" if dropout else "batch statistics are updated"),
                f"{facts.words['to_eval']} before validating",
                run.at,
                op.module or None,
                tuple(f"called from {at}" for at in run.stack[1:3]),
                severity=None if scored and words(run.stack) & HELD_OUT_WORDS else Severity.WARNING,
            )
