from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.trace import Kind


@rule("activation-on-logits", Severity.WARNING, under="assert_init_loss_is_reasonable")
def activation_on_logits(facts: Facts) -> Iterator[Finding]:
    """An activation stands between the last layer and a loss that expects logits.

    ReLU stops the gradient of every negative logit; sigmoid and tanh cap the model's confidence. A tanh that
    is scaled up again (soft capping) is correct.

    Bad: `return F.relu(self.fc(x))`

    Good: `return self.fc(x)`
    """
    expect_logits = (Kind.CROSS_ENTROPY, Kind.BCE_LOGITS, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP)
    for run in facts.with_known_loss():
        for op in run.tail:
            made = op.maker_of_input if op.kind in expect_logits else None
            if made and made.kind in (Kind.RELU, Kind.SMOOTH_RELU, Kind.SIGMOID, Kind.TANH):
                yield Finding(
                    f"the logits pass through {made.name} before the loss",
                    "remove the activation after the last layer",
                    made.blame,
                    made.module or None,
                    (f"reaches {op.name} at {op.at}",),
                )
