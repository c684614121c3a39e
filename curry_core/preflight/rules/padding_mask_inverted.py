from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.trace import LAYOUT, Kind, upstream

_HANDS_ON = LAYOUT | {Kind.ARITHMETIC, Kind.OTHER}


@rule("padding-mask-inverted", explains=("initial-loss",))
def padding_mask_inverted(facts: Facts) -> Iterator[Finding]:
    """An attention mask hides the real tokens, and shows only the padding.

    Libraries disagree on whether true means "attend" or "ignore".

    Bad: `attention_mask = ids == pad_id`

    Good: `attention_mask = ids != pad_id`, but `key_padding_mask = ids == pad_id`
    """
    masked = [(run, *mask) for run in facts.training() for mask in run.visible_keys]
    for run, op, mask, visible in require(masked, "no attention is masked by the batch's data"):
        for _, value in run.entries:
            tokens = value.sample.values if value.sample and not value.is_float else None
            if tokens is None or visible.shape not in (tokens.shape, tokens.shape[::-1]):
                continue
            tokens = tokens if tokens.shape == visible.shape else tokens.T
            partly = visible.any(1) & ~visible.all(1)
            shown, hidden = tokens[partly][visible[partly]], tokens[partly][~visible[partly]]
            if (
                partly.sum() > 1
                and len(np.unique(shown)) == 1
                and len(np.unique(hidden)) > 3
                and shown[0] not in hidden
            ):
                compared = [o for o in upstream([mask], lambda o: o.kind in _HANDS_ON) if o.kind is Kind.COMPARE]
                yield Finding(
                    f"the attention sees only token {shown[0]}, the padding, and none of the real tokens",
                    "invert the mask",
                    run.blame(compared[-1].at if compared else op.at, r"mask.*(==|!=|\.eq\(|\.ne\()"),
                    op.module or None,
                )
                return
