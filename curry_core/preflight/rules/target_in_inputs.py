from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import rule
from curry_core.trace import Kind, origin

FEWEST_ROWS = 64


@rule("target-in-inputs", Severity.WARNING, scope="loop")
def target_in_inputs(facts: Facts) -> Iterator[Finding]:
    """The target is one of the input's own columns, or one of the time steps in its window.

    The model learns to copy it, and scores perfectly until it meets real data. An autoencoder, whose target is
    the whole input, is correct. Only the later half of the columns count: a toy task may copy its first one.

    Bad: `x, y = table[:, :], table[:, -1]`

    Good: `x, y = table[:, :-1], table[:, -1]`
    """
    first = facts.training()[0]
    pairs = [pair for run in facts.training()[:32] if run.loss_at == first.loss_at and (pair := _pair(run))]
    pairs = require([p for p in pairs if p[0].shape[1] == pairs[0][0].shape[1]], "no small numeric inputs were read")
    inputs, targets = (np.concatenate(part).astype(np.float64) for part in zip(*pairs))
    distinct, counts = np.unique(targets, return_counts=True)
    if len(targets) < FEWEST_ROWS or len(targets) - counts.max() < FEWEST_ROWS / 4:
        raise Skip("too few different targets were seen")
    # Scaling a column doesn't hide it. A class may well follow from one flag, though.
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean()
    match = (targets @ inputs) / (np.linalg.norm(inputs, axis=0) * np.linalg.norm(targets) + 1e-30)
    columns = np.flatnonzero(match > 1 - 1e-7)
    flags_only = len(distinct) == 2 and all(len(np.unique(column)) <= 2 for column in inputs.T[:64])
    is_late = len(columns) == 1 and columns[0] >= inputs.shape[1] / 2
    if is_late and not flags_only and (target := first.heads[0].target):
        made = origin(target, frozenset({Kind.COPY, Kind.RESHAPE})).producer
        yield Finding(
            "the target is among the model's inputs",
            "leave the target's column or time step out of the inputs",
            (made.at if made else None) or first.at,
            evidence=(f"it is value {columns[0] + 1} of {inputs.shape[1]} in all {len(targets)} samples",),
        )


def _pair(run: Pass) -> tuple[np.ndarray, np.ndarray] | None:
    """The inputs as rows, and the first target of each."""
    if len(run.heads) != 1 or len(run.entries) != 1 or not (run.input and run.input.sample):
        return None
    x, y = run.input.sample.values, run.heads[0].target_values
    if x is None or y is None or x.dtype.kind != "f" or x.ndim not in (2, 3) or y.shape[:1] != x.shape[:1]:
        return None
    smaller = 3 * y.size <= x.size and y.shape[1:2] != x.shape[1:2]
    return (x.reshape(len(x), -1), y.reshape(len(y), -1)[:, 0]) if smaller and y.size else None
