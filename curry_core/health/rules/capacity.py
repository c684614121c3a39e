from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.health.flags import Flag
from curry_core.health.window import NO_ACTIVATIONS, Window, median

FEWEST_ROWS = 256
FEWEST_STEPS = 100


def dead_channels(window: Window) -> Iterator[Finding]:
    """Some channels never fire across the window, in a layer that is alive.

    It takes 256 rows to say so. From `dead_channel_share` of the layer it is a note, since healthy ReLU
    layers commonly lose that much; from `dead_channel_warning_share` it is a warning.
    """
    window.measured(window.column("quiet"), "activations", NO_ACTIVATIONS)
    covered = {
        index: bits for index, (bits, rows) in window.always("silent", window.recent).items() if rows >= FEWEST_ROWS
    }
    if not covered:
        raise Skip(f"the window covers fewer than {FEWEST_ROWS} rows")
    window.need_samples(4)
    for index, bits in covered.items():
        layer, count = window.layers[index], bits.bit_count()
        if layer.hidden and count and count >= window.limits.dead_channel_share * layer.channels:
            severity = (
                Severity.WARNING
                if count >= window.limits.dead_channel_warning_share * layer.channels
                else Severity.NOTE
            )
            message = f"{count} of {layer.channels} channels after layer {layer.name} never fire"
            yield window.finding(Flag.DEAD_CHANNELS, index, message, detail=count, severity=severity)


def ignored_channels(window: Window) -> Iterator[Finding]:
    """Some channels are alive, but get no gradient back: nothing after them reads them.

    `ignored_channel_share` of a layer's channels had a gradient of exactly zero throughout the window. Dead
    channels don't count. It is a note: a layer that is sliced on purpose looks the same.
    """
    covered = {
        index: bits for index, (bits, rows) in window.always("unheard", window.deep).items() if rows >= FEWEST_ROWS
    }
    if not covered:
        raise Skip(window.unseen.get("activations", f"no activation's gradient was seen over {FEWEST_ROWS} rows"))
    silent = window.always("silent", window.deep)
    for index, bits in covered.items():
        layer, count = window.layers[index], (bits & ~silent.get(index, (0, 0))[0]).bit_count()
        if len(window.deep) >= 4 and count and count >= window.limits.ignored_channel_share * layer.channels:
            message = f"{count} of {layer.channels} channels after layer {layer.name} are alive, but get no gradient"
            yield window.finding(Flag.IGNORED_CHANNELS, index, message, detail=count, severity=Severity.NOTE)


def leakage(window: Window) -> Iterator[Finding]:
    """Two groups of channels that were declared separate carry the same information.

    Their linear CKA is at least `leakage_cka` in the last four samples. Only declared groups are compared:
    any two halves of a healthy layer are alike.
    """
    measured = [sample.similarity for sample in window.deep if sample.similarity][-4:]
    if len(measured) < 4:
        raise Skip("no groups of channels were measured; declare them with groups=, or in [tool.curry.groups]")
    for pair in measured[-1]:
        if (least := min(values.get(pair, 0) for values in measured)) >= window.limits.leakage_cka:
            name, _, groups = pair.rpartition(": ")
            index = next((i for i, layer in enumerate(window.layers) if layer.name == name), None)
            yield window.finding(
                Flag.LEAKAGE,
                index,
                f"in {name}, {groups} carry the same information",
                f"linear CKA {least:.2f}",
                detail=groups,
            )


def narrowing(window: Window) -> Iterator[Finding]:
    """The update has collapsed into few directions, compared with earlier in this run.

    In most matrices, its effective rank is under `narrowing_share` of its earlier peak. It is a note: the one
    sick run that it was tried on is made up, and says little about real ones. docs/watching.md has the figures.
    """
    ranks = window.column("update_rank", window.deep)
    now = median(window.measured(np.where(ranks > 0, ranks, np.nan), "updates", "no update could be measured"))
    peak = window.best("update rank", np.where(len(window.deep) >= 4, now, np.nan))
    if window.step < FEWEST_STEPS:
        raise Skip(f"it takes {FEWEST_STEPS} steps to tell")
    wide = np.flatnonzero(peak >= 3)
    narrowed = wide[now[wide] < window.limits.narrowing_share * peak[wide]]
    if len(narrowed) > len(wide) / 2:
        index = int(narrowed[0])
        evidence = f"its effective rank fell from {peak[index]:.1f} to {now[index]:.1f}"
        yield window.finding(
            Flag.NARROWING, index, "the updates have collapsed into few directions", evidence, severity=Severity.NOTE
        )


def losing_plasticity(window: Window) -> Iterator[Finding]:
    """A layer's weights grow, its representation's rank falls and its units go quiet, all at once.

    Against the first window: weights by `plasticity_weight_growth`, rank to `plasticity_rank_share`, and the
    share of silent channels up by `plasticity_quiet_gain`. It is a note: a network that has solved an easy
    task can show the same three trends. docs/watching.md has the figures.
    """
    window.measured(window.column("quiet"), "activations", NO_ACTIVATIONS)
    if window.step < FEWEST_STEPS or not window.deep:
        raise Skip(f"it takes {FEWEST_STEPS} steps to tell")
    growth = np.sqrt(median(window.column("weight_sq")) / median(window.column("weight_sq", window.first)))
    ranks = [median(window.column("output_rank", samples)) for samples in (window.first, window.deep)]
    then, now = window.always("silent", window.first), window.always("silent", window.recent)
    for index in sorted(then.keys() & now.keys()):
        quieter = (now[index][0].bit_count() - then[index][0].bit_count()) / max(1, window.layers[index].channels)
        limits = window.limits
        if (
            growth[index] > limits.plasticity_weight_growth
            and ranks[1][index] < limits.plasticity_rank_share * ranks[0][index]
            and quieter > limits.plasticity_quiet_gain
        ):
            evidence = (
                f"weights {growth[index]:.1f} times larger, rank {ranks[0][index]:.1f} to "
                f"{ranks[1][index]:.1f}, {quieter:.0%} more channels silent"
            )
            yield window.finding(
                Flag.LOSING_PLASTICITY,
                index,
                f"layer {window.layers[index].name} is losing its ability to learn",
                evidence,
                severity=Severity.NOTE,
            )
            return
