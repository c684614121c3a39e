"""Where each flag's line is drawn. docs/flags.md says what each number is held against."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    window: int = 8  # samples
    vanishing_ratio: float = 1e-4
    exploding_growth: float = 1e3
    signal_gain: float = 100.0
    dead_share: float = 0.85
    saturated_share: float = 0.7
    stalled_ratio: float = 5e-6
    overstepping_ratio: float = 1.5
    dead_channel_share: float = 0.1
    dead_channel_warning_share: float = 0.6
    ignored_channel_share: float = 0.2
    leakage_cka: float = 0.9
    narrowing_share: float = 0.25
    plasticity_weight_growth: float = 1.5
    plasticity_rank_share: float = 0.6
    plasticity_quiet_gain: float = 0.15
    ignored_input_share: float = 0.005
    sole_reliance_share: float = 0.97
