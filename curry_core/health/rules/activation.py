from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding
from curry_core.health.flags import Flag
from curry_core.health.window import NO_ACTIVATIONS, Window

FEWEST_ROWS = 32


def dead(window: Window) -> Iterator[Finding]:
    """Most of a layer's outputs are zero.

    `dead_share` of its channels never fire on a sampled batch, twice within the window: a layer that dies one
    step in four is dead. Batches under 32 rows are pooled over the window. Sparse layers, whose channels take
    turns, are correct.
    """
    rows = window.column("rows")
    quiet = window.measured(window.column("quiet") / rows, "activations", NO_ACTIVATIONS)
    pooled = window.always("silent", window.recent)
    for index in np.flatnonzero((quiet > max(0.9, window.limits.dead_share)).sum(0) >= 2).tolist():
        layer = window.layers[index]
        shares = [
            sample.masks["silent"][index].bit_count() / max(1, layer.channels)
            for sample, count, share in zip(window.recent, rows[:, index], quiet[:, index])
            if index in sample.masks.get("silent", {})
            and (count >= FEWEST_ROWS or (share == 1 and layer.channels >= 16))
        ]
        bits, covered = pooled.get(index, (0, 0))
        shares += [bits.bit_count() / max(1, layer.channels)] * 2 * bool(covered >= 2 * FEWEST_ROWS)
        if layer.hidden and sum(share >= window.limits.dead_share for share in shares) >= 2:
            evidence = (
                f"{max(shares):.0%} of its channels never fire; "
                f"{np.nanmax(quiet[:, index]):.0%} of its outputs are zero"
            )
            yield window.finding(
                Flag.DEAD,
                index,
                f"the activation after layer {layer.name} is dead",
                evidence,
                shown_by=quiet[:, index] > 0.9,
            )


def saturated(window: Window) -> Iterator[Finding]:
    """Most of a hidden tanh's or sigmoid's outputs are pinned where the derivative is nothing.

    `saturated_share` of them have under 1% of the largest derivative, twice within the window. A model's own
    output may saturate.
    """
    shares = window.measured(window.column("saturated") / window.column("rows"), "activations", NO_ACTIVATIONS)
    for index in np.flatnonzero((shares >= window.limits.saturated_share).sum(0) >= 2).tolist():
        if (layer := window.layers[index]).hidden:
            evidence = f"{np.nanmax(shares[:, index]):.0%} of its outputs pass almost no gradient"
            yield window.finding(
                Flag.SATURATED,
                index,
                f"the {layer.activation} after layer {layer.name} is saturated",
                evidence,
                shown_by=shares[:, index] >= window.limits.saturated_share,
            )
