import math
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.trace import Kind


@rule("softmax-before-cross-entropy", under="assert_init_loss_is_reasonable", explains=("wrong-loss-input",))
def softmax_before_cross_entropy(facts: Facts) -> Iterator[Finding]:
    """The loss is given probabilities, but expects logits.

    It applies a second softmax, which flattens the gradient and puts a floor under the loss. The first loss
    still looks normal. Probabilities as targets are correct.

    Bad: `cross_entropy(logits.softmax(-1), labels)`

    Good: `cross_entropy(logits, labels)`
    """
    for run in facts.with_known_loss():
        for op in run.tail:
            if op.kind not in (Kind.CROSS_ENTROPY, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP) or not op.inputs[0].learns:
                continue
            made = op.maker_of_input
            head = next((head for head in run.heads if head.op is op), None)
            by_hand = head is not None and head.scores is not None and _are_probabilities(head.scores)
            if made and (made.kind is Kind.SOFTMAX or by_hand):
                classes = head.classes if head else None
                floor = (
                    [f"with {classes} classes the loss cannot fall below {math.log(math.e + classes - 1) - 1:.2f}"]
                    if classes
                    else []
                )
                yield Finding(
                    "the loss is given probabilities, but expects logits",
                    "pass the logits, and apply softmax only where you need probabilities",
                    made.blame,
                    made.module or None,
                    (f"reaches {op.name} at {op.at}", *floor),
                )


def _are_probabilities(scores: np.ndarray) -> bool:
    return scores.shape[-1] > 1 and bool((scores >= 0).all() and np.allclose(scores.sum(-1), 1, atol=2e-3))
