import math
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Head
from curry_core.preflight.rule import rule
from curry_core.syntax import search
from curry_core.trace import LAYERS, LAYOUT, Kind, parameters_of, upstream

NOTE_FROM, ERROR_FROM = 2, 3
DEFAULT_EXCESS = 6
_OWN_INITIALISATION = r"_init\s*=|random\.normal\("


@rule("initial-loss", under="assert_init_loss_is_reasonable")
def initial_loss(facts: Facts) -> Iterator[Finding]:
    """The first loss is not finite, or far above that of a uniform guess.

    Over C classes an untrained model should start near ln C. From 2 ln C is a note, and from 3 ln C an error:
    the model starts confidently wrong, and spends its first steps shrinking its logits. With default initial weights
    the error also needs 6 above ln C. Loaded weights and contrastive losses may start anywhere.

    Bad: `nn.init.normal_(head.weight)`

    Good: `nn.init.normal_(head.weight, std=0.02)`
    """
    run = facts.training()[0]
    if run.loss_value is None:
        raise Skip("the first loss could not be read")
    if not math.isfinite(run.loss_value):
        yield Finding(
            f"the first loss is {run.loss_value}",
            "look for a log or a root of zero or less, a division by zero, or a batch with no valid target",
            run.loss.producer.at if run.loss and run.loss.producer else run.loss_at,
        )
        return
    for head in run.heads if not facts.loaded else ():
        loss = _mean_loss(head)
        uniform = math.log(head.classes or 2)
        if loss is None or not uniform or loss < NOTE_FROM * uniform:
            continue
        layer = next(
            (op for op in reversed(upstream([head.prediction], lambda op: op.kind not in LAYERS)) if op.kind in LAYERS),
            None,
        )
        weights = sorted(
            parameters_of([layer, *upstream(layer.inputs, lambda op: op.kind in LAYOUT)][:1]) if layer else [],
            key=lambda p: -len(p.shape),
        )
        severity = Severity.ERROR if head.classes else Severity.WARNING
        # Default weights over a sum of many terms, as in graph pooling, start a few nats high and train well.
        chosen = any(p.written_at not in (None, p.created_at) for p in weights) or next(
            search(_OWN_INITIALISATION), None
        )
        too_high = loss > ERROR_FROM * uniform and (chosen or loss > uniform + DEFAULT_EXCESS)
        yield Finding(
            f"the first loss is {loss:.2f}, {loss / uniform:.1f} times that of a uniform guess ({uniform:.2f})",
            "initialise the last layer with small weights, such as a standard deviation of 0.02, and scale the inputs",
            (weights[0].written_at or weights[0].created_at if weights else None) or (layer or head.op).at,
            weights[0].module if weights else None,
            severity=severity if too_high else Severity.NOTE,
        )


def _mean_loss(head: Head) -> float | None:
    scores, labels = head.scores, head.labels
    if scores is None or labels is None or head.target is None or not head.target.is_data or len(scores) < 2:
        return None
    if head.op.kind is Kind.BCE_LOGITS:
        return float((np.logaddexp(0, scores) - scores * labels).mean())
    if head.op.kind is Kind.SOFTMAX or not head.classes:
        return None
    shifted = scores - scores.max(-1, keepdims=True)
    surprise = np.log(np.exp(shifted).sum(-1, keepdims=True)) - shifted
    if labels.ndim == 1:
        return float(surprise[np.arange(len(labels)), labels].mean())
    return float((np.where(labels > 0, surprise, 0) * labels).sum() / max(labels.sum(), 1e-9))
