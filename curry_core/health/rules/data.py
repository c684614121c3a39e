from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.health.flags import Flag
from curry_core.health.window import Window


def _shares(window: Window) -> dict[str, float]:
    """Each input's part of all that shuffling costs. Empty while the model has learned too little to tell."""
    if len(window.probes) < 3:
        raise Skip(
            window.unseen.get("inputs", "it takes a model with several inputs, and three probes of it after step 40")
        )
    costs = {
        name: abs(float(np.mean([p.input_costs.get(name, 0) for p in window.probes])))
        for name in window.probes[-1].input_costs
    }
    total, losses = sum(costs.values()), window.losses(window.probes)
    if not total > 0.25 * abs(np.mean(losses or [0])):
        raise Skip("the model doesn't depend on its inputs enough yet to weigh them")
    return {name: cost / total for name, cost in costs.items()}


def ignored_input(window: Window) -> Iterator[Finding]:
    """Taking this input away costs nothing.

    A probe shuffles each input across a real batch, in turn, and measures the loss again. Over three probes,
    this one's cost is under `ignored_input_share` of all the inputs' together. The probe leaves no trace.
    """
    for name, share in _shares(window).items():
        if share < window.limits.ignored_input_share:
            yield window.finding(
                Flag.IGNORED_INPUT,
                None,
                f"the model ignores its input {name}",
                f"it accounts for {share:.2%} of what the inputs are worth",
                detail=name,
            )


def sole_reliance(window: Window) -> Iterator[Finding]:
    """One of several inputs carries everything.

    It accounts for `sole_reliance_share` of what shuffling the inputs costs. A note: it may be right.
    """
    for name, share in _shares(window).items():
        if share > window.limits.sole_reliance_share:
            evidence = f"it accounts for {share:.1%} of what the inputs are worth"
            yield window.finding(
                Flag.SOLE_RELIANCE,
                None,
                f"the model relies on {name} alone",
                evidence,
                detail=name,
                severity=Severity.NOTE,
            )
