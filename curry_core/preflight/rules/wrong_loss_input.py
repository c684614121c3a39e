from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Head
from curry_core.preflight.rule import rule
from curry_core.source import Location
from curry_core.trace import LAYERS, LAYOUT, Kind, Op, origin


@rule("wrong-loss-input", under="assert_init_loss_is_reasonable", explains=("initial-loss", "activation-on-logits"))
def wrong_loss_input(facts: Facts) -> Iterator[Finding]:
    """A loss gets logits, probabilities or log-probabilities where it expects another of the three.

    Negative log-likelihood, KL divergence and CTC expect log-probabilities. Binary cross-entropy expects
    probabilities, and its with-logits form expects logits. Log-probabilities are valid logits.

    Bad: `nll_loss(logits, labels)`, `binary_cross_entropy_with_logits(logits.sigmoid(), labels)`

    Good: `nll_loss(logits.log_softmax(-1), labels)`, `binary_cross_entropy_with_logits(logits, labels)`
    """
    for run in facts.with_known_loss():
        for head in run.heads:
            op, made = head.op, head.op.maker_of_input
            if made is None or not head.prediction.learns:
                continue
            squashed = made.kind in (Kind.SIGMOID, Kind.SOFTMAX)
            if op.kind is Kind.BCE_LOGITS and (squashed or made.kind is Kind.LOG_SOFTMAX):
                yield _finding(head, made, "logits", f"remove the {made.name}: the loss applies its own sigmoid")
            elif op.kind in (Kind.NLL, Kind.KL) and squashed:
                yield _finding(head, made, "log-probabilities", f"use log_softmax in place of {made.name}")
            elif op.kind in (Kind.NLL, Kind.KL) and made.kind in LAYERS | {Kind.RELU, Kind.TANH}:
                yield _finding(head, made, "log-probabilities", "apply log_softmax first, or use cross_entropy", op.at)
            elif op.kind is Kind.BCE and made.kind in LAYERS:
                yield _finding(head, made, "probabilities", "use the with-logits form of the loss", op.at)
            elif op.kind is Kind.KL and head.target and not op.attrs.get("log_target", True):
                target = origin(head.target, LAYOUT | {Kind.CUT}).producer
                if target and target.kind in LAYERS | {Kind.LOG_SOFTMAX}:
                    yield _finding(
                        head, target, "probabilities as its target", "use softmax, or log_target=True", op.at
                    )
        names = {op.name for op in run.tail if op.kind not in LAYOUT | {Kind.REDUCE}}
        if (
            run.hand_written_labels
            and {"neg"} <= names <= {"neg", "mul", "div", "add"}
            and any(other.loss_value is not None and other.loss_value < 0 for other in facts.training())
            and run.loss
            and run.loss.producer
        ):
            message = "this negative log-likelihood is taken of raw logits, so it falls without bound"
            yield Finding(message, "apply log_softmax first", run.loss.producer.at, severity=Severity.WARNING)
        for op in run.tail:
            made = op.maker_of_input
            if made and made.kind is Kind.SIGMOID and op.kind in (Kind.SIGMOID, Kind.LOG_SIGMOID):
                yield Finding("sigmoid is applied twice on the way to the loss", "remove one of them", made.blame)


def _finding(head: Head, made: Op, expects: str, fix: str, at: Location | None = None) -> Finding:
    return Finding(
        f"{head.op.name} expects {expects}, but is given the output of {made.name}",
        fix,
        at or made.blame,
        made.module or None,
        (f"it comes from {made.blame}" if at else f"reaches {head.op.name} at {head.op.at}",),
    )
