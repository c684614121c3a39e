from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Skip
from curry_core.health.flags import Flag
from curry_core.health.window import Window, median


def vanishing(window: Window) -> Iterator[Finding]:
    """The gradient fades on its way back, so the early layers go quiet while the last learns.

    The first two layers' median gradient norm is under `vanishing_ratio` of the last two's, and the middle
    layer's lies between them. A sudden drop, as behind a zero-initialised layer, is no such profile.
    """
    window.need_samples(4)
    norms = np.sqrt(median(window.column("gradient_sq")))
    models: dict[str, list[int]] = {}
    for index, layer in sorted(enumerate(window.layers), key=lambda pair: pair[1].depth):
        if norms[index] > 0:
            models.setdefault(layer.model, []).append(index)
    if not (deep := [order for order in models.values() if len(order) >= 4]):
        raise Skip("a profile over depth takes four layers with gradients")
    for order in deep:
        early, middle, late = norms[order[:2]].max(), norms[order[len(order) // 2]], norms[order[-2:]].max()
        if early < window.limits.vanishing_ratio * late and 5 * early < middle < late / 5:
            evidence = f"gradient norms from first layer to last: {early:.1e}, {middle:.1e}, {late:.1e}"
            yield window.finding(
                Flag.VANISHING, order[0], "the gradient vanishes before it reaches the first layers", evidence
            )


def exploding(window: Window) -> Iterator[Finding]:
    """The gradients are so large that the next step won't be a step.

    Their norm has grown by `exploding_growth` over the run's first, and the loss has grown tenfold too.
    A norm that is large from the start, as with targets in real units, is correct.
    """
    window.need_samples(2)
    squares = window.column("gradient_sq")
    start = np.nansum(window.column("gradient_sq", window.first[:2]), 1)
    first, peak = np.sqrt(start[0] or start.max()), np.sqrt(np.nansum(squares, 1).max())
    losses, peaks = window.losses(window.first[:1]), [s.peak_loss for s in window.recent if s.peak_loss is not None]
    if (
        first > 0
        and peak > window.limits.exploding_growth * first
        and (not losses or not peaks or max(peaks) > 10 * abs(losses[0]))
    ):
        layer = int(np.nan_to_num(squares).max(0).argmax())
        yield window.finding(
            Flag.EXPLODING, layer, "the gradients explode", f"their norm grew from {first:.2g} to {peak:.2g}"
        )


def missing_normalisation(window: Window) -> Iterator[Finding]:
    """The signal grows from layer to layer, with no normalisation to bring it back.

    A layer's input is `signal_gain` times the size that the signal had after the last normalisation upstream,
    or at the model's input. Only growth counts, and only growth past a size of 1.
    """
    sizes = np.sqrt(median(window.column("input_sq") / window.column("input_count")))
    window.measured(sizes, "activations", "no layer's input could be seen")
    start: dict[int, float] = {}
    for index, layer in sorted(enumerate(window.layers), key=lambda pair: pair[1].depth):
        earlier = start.get(layer.upstream, np.nan) if layer.upstream is not None else np.nan
        start[index] = sizes[index] if np.isnan(earlier) else earlier
        if (gain := sizes[index] / max(start[index], 1)) > window.limits.signal_gain:
            message = f"the signal has grown {gain:,.0f}-fold when it reaches layer {layer.name}"
            yield window.finding(
                Flag.MISSING_NORMALISATION,
                index,
                message,
                f"root mean square {start[index]:.2g}, then {sizes[index]:.2g}",
            )
            return
