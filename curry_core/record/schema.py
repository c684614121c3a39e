"""What a record holds. docs/record.md describes the same, line by line."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

FORMAT = 1

# One value a layer. Sums and counts add up across ranks; NaN in memory, and null on disk, mean "not measured".
WEIGHT_SUMS = ("weight_sq", "gradient_sq", "block_sq", "update_sq")
ACTIVATION_SUMS = ("input_sq", "input_count", "rows", "quiet", "saturated")
AVERAGES = ("output_rank", "update_rank")
COLUMNS = WEIGHT_SUMS + ACTIVATION_SUMS + AVERAGES
MASKS = ("silent", "unheard")  # one bit a channel: never active in this sample; given no gradient


@dataclass
class Layer:
    """A weight matrix, and the activation that follows it."""

    name: str
    file: str | None = None
    line: int | None = None
    model: str = ""
    depth: int = 0  # its place in the forward pass
    upstream: int | None = None  # the layer that feeds it, unless a normalisation lies between
    activation: str | None = None  # relu, smooth_relu, tanh or sigmoid
    hidden: bool = False  # a later layer of the same model reads it
    channels: int = 0
    sharded: bool = False


@dataclass
class Sample:
    step: int
    loss: float | None  # the mean since the last sample
    peak_loss: float | None
    columns: dict[str, np.ndarray]
    masks: dict[str, dict[int, int]] = field(default_factory=dict)  # by name, then layer
    similarity: dict[str, float] = field(default_factory=dict)  # linear CKA, by "layer: group and group"
    input_costs: dict[str, float] = field(default_factory=dict)  # what shuffling each input adds to the loss


@dataclass(frozen=True)
class NonFinite:
    step: int
    value: str  # "NaN" or "Infinity"
    place: str
    file: str | None = None
    line: int | None = None


@dataclass
class Attempt:
    """One run, its ranks merged."""

    number: int
    run: str
    ranks: list[int] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    non_finite: dict[int, NonFinite] = field(default_factory=dict)  # by rank
    unseen: dict[str, str] = field(default_factory=dict)  # what couldn't be measured, and why


def spell(value: float | None) -> Any:
    if value is None or np.isfinite(value):
        return value
    return "NaN" if np.isnan(value) else "Infinity" if value > 0 else "-Infinity"
