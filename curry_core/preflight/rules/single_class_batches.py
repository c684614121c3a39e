from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import grouped, rule
from curry_core.trace import Kind


@rule("single-class-batches", Severity.WARNING, scope="loop")
def single_class_batches(facts: Facts) -> Iterator[Finding]:
    """Most batches hold a single class, and the class changes as the epoch goes on.

    The data is sorted by label and not shuffled, so the model forgets each class as it learns the next.

    Bad: `DataLoader(dataset, batch_size=64)` over sorted data

    Good: `DataLoader(dataset, batch_size=64, shuffle=True)`
    """
    labelled = [
        (run, head, labels if labels.ndim < 2 or labels.shape[1] == 1 else labels.argmax(1))
        for run in facts.training()
        for head in run.heads[:1]
        if head.target and head.target.is_data and (head.classes or head.op.kind in (Kind.BCE, Kind.BCE_LOGITS))
        if (labels := head.target_values) is not None and labels.ndim in (1, 2) and len(labels) >= 8
        if labels.ndim == 1 or labels.shape[1] == 1 or (head.target.is_float and head.classes)
    ]
    for same in grouped(
        require(labelled, "no batches of eight or more class labels were seen"), lambda item: item[1].op.at
    ).values():
        single = [labels.flat[0] for *_, labels in same if len(np.unique(labels)) == 1]
        run, head, _ = same[0]
        if len(single) >= max(4, 0.6 * len(same)) and (
            len(set(single)) > 1 or (len(single) == len(same) and (head.classes or 0) > 2)
        ):
            loader = head.target.loader if head.target else None
            yield Finding(
                f"{len(single)} of {len(same)} batches hold a single class",
                "shuffle the training data in every epoch",
                loader.at if loader else run.at,
            )
