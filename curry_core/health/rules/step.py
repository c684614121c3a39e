from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Skip
from curry_core.health.flags import Flag
from curry_core.health.window import Window, median

FEWEST_STEPS = 40
NO_UPDATES = "no update could be measured"


def stalled(window: Window) -> Iterator[Finding]:
    """The real update is far too small for its weights.

    Even the fastest matrix changes by less than `stalled_ratio` of its size per step, throughout the window,
    and the loss has fallen by under a tenth. A warm-up, whose updates keep growing, and a converged model,
    are correct. Biases and gains are left out.
    """
    ratios = window.measured(np.sqrt(window.column("update_sq") / window.column("block_sq")), "updates", NO_UPDATES)
    fastest = np.nan_to_num(ratios, posinf=1).max(1)
    ever = window.best("update ratio", fastest.max(keepdims=True))[0]
    if window.step < FEWEST_STEPS:
        raise Skip(f"it takes {FEWEST_STEPS} steps to tell a stall from a warm-up")
    weights, moving = window.column("weight_sq"), fastest[fastest > 0]
    if not len(moving):
        # Under accumulation most steps change nothing, so only the weights themselves can tell.
        is_stalled = window.step - window.recent[0].step >= FEWEST_STEPS and np.allclose(
            weights, weights[0], rtol=0, atol=0, equal_nan=True
        )
    else:
        start = np.nan_to_num(
            np.sqrt(window.column("update_sq", window.first) / window.column("block_sq", window.first)), posinf=1
        ).max()
        is_stalled = moving.max() < window.limits.stalled_ratio and not moving.max() > 2 * start
    first, now = window.losses(window.first[:4]), window.losses(window.recent)[-3:]
    learned = bool(first and now) and np.mean(now) < np.mean(first) - 0.1 * abs(np.mean(first))
    converged = bool(now) and abs(np.mean(now)) < 0.02
    if is_stalled and not converged and not (learned and (ever > window.limits.stalled_ratio or len(moving))):
        layer = int(np.nan_to_num(ratios).max(0).argmax())
        yield window.finding(
            Flag.STALLED,
            layer,
            "the weights barely move",
            f"the fastest matrix changes by {fastest.max():.1e} of its size per step",
        )


def overstepping(window: Window) -> Iterator[Finding]:
    """The real update is far too large for its weights.

    One step changes the median matrix by more than `overstepping_ratio` times its size, and the loss then
    doubles or fails to fall. Matrices that start at zero, and LBFGS, are left out.
    """
    window.need_samples(4)
    ratios = window.measured(window.update_ratios(), "updates", NO_UPDATES)
    medians = np.nan_to_num(median(ratios.T))
    peak = medians.max()
    first, later = window.losses(window.first[:1]), window.losses(window.recent)[-3:]
    if peak > window.limits.overstepping_ratio and (not first or not later or min(later) > 0.9 * first[0]):
        layer = int(np.nan_to_num(ratios).max(0).argmax())
        yield window.finding(
            Flag.OVERSTEPPING,
            layer,
            "the updates are larger than the weights",
            f"one step changed the median matrix by {peak:.2g} times its size",
            shown_by=medians > window.limits.overstepping_ratio,
        )
