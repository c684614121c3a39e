"""One function a flag, a file a family. A function's docstring is the flag's page. NAN and INF need no rule."""

from curry_core.health.flags import Flag
from curry_core.health.rules import activation, capacity, data, signal, step
from curry_core.health.window import HealthRule

# Causes come before their symptoms.
RULES: dict[Flag, HealthRule] = {
    Flag.MISSING_NORMALISATION: signal.missing_normalisation,
    Flag.OVERSTEPPING: step.overstepping,
    Flag.EXPLODING: signal.exploding,
    Flag.DEAD: activation.dead,
    Flag.SATURATED: activation.saturated,
    Flag.VANISHING: signal.vanishing,
    Flag.STALLED: step.stalled,
    Flag.DEAD_CHANNELS: capacity.dead_channels,
    Flag.IGNORED_CHANNELS: capacity.ignored_channels,
    Flag.LEAKAGE: capacity.leakage,
    Flag.NARROWING: capacity.narrowing,
    Flag.LOSING_PLASTICITY: capacity.losing_plasticity,
    Flag.IGNORED_INPUT: data.ignored_input,
    Flag.SOLE_RELIANCE: data.sole_reliance,
}

EXPLAINS = {
    "DEAD": ("DEAD_CHANNELS", "IGNORED_CHANNELS", "VANISHING", "STALLED", "NARROWING"),
    "OVERSTEPPING": ("DEAD_CHANNELS", "IGNORED_CHANNELS", "MISSING_NORMALISATION", "NARROWING", "LOSING_PLASTICITY"),
    "EXPLODING": ("DEAD_CHANNELS", "IGNORED_CHANNELS", "MISSING_NORMALISATION", "NARROWING", "LOSING_PLASTICITY"),
}
