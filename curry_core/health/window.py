"""What a health rule sees: the latest samples, the first ones, and a few running extremes."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.health.flags import Flag
from curry_core.health.thresholds import Thresholds
from curry_core.record.schema import Layer, Sample
from curry_core.source import Location

NO_ACTIVATIONS = "no activation of this kind could be seen"


def table(samples: Iterable[Sample], column: str, width: int) -> np.ndarray:
    """Samples by layers. A layer that a sample doesn't know yet is NaN."""
    rows = [sample.columns[column] for sample in samples]
    return np.array(
        [row if len(row) == width else np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in rows]
    ).reshape(len(rows), width)


def median(values: np.ndarray) -> np.ndarray:
    """Over the first axis, ignoring NaN; much quicker than `np.nanmedian` on small tables."""
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(0)
    return np.take_along_axis(ordered, np.expand_dims(np.maximum(counts - 1, 0) // 2, 0), 0)[0]


@dataclass
class Window:
    layers: list[Layer]
    limits: Thresholds
    unseen: dict[str, str]
    recent: deque[Sample]
    deep: deque[Sample]  # the latest that have the costlier statistics
    first: list[Sample] = field(default_factory=list)
    probes: deque[Sample] = field(default_factory=lambda: deque(maxlen=3))
    memory: dict[str, np.ndarray] = field(default_factory=dict)  # rules' running maxima, by layer
    _always: dict[tuple, dict] = field(default_factory=dict)  # several rules ask the same

    @property
    def step(self) -> int:
        return self.recent[-1].step

    def column(self, name: str, samples: Iterable[Sample] | None = None) -> np.ndarray:
        return table(self.recent if samples is None else samples, name, len(self.layers))

    def update_ratios(self) -> np.ndarray:
        """Weights that start at zero have no meaningful ratio."""
        from_zero = self.column("block_sq", self.first[:1])[0] == 0
        return np.where(from_zero, np.nan, np.sqrt(self.column("update_sq") / self.column("block_sq")))

    def losses(self, samples: Iterable[Sample]) -> list[float]:
        return [sample.loss for sample in samples if sample.loss is not None]

    def need_samples(self, count: int) -> None:
        if len(self.recent) < min(count, self.recent.maxlen or count):
            raise Skip(f"it takes {count} samples to tell")

    def measured(self, values: np.ndarray, what: str, reason: str) -> np.ndarray:
        if np.isnan(values).all():
            raise Skip(self.unseen.get(what, reason))
        return values

    def always(self, mask: str, samples: Sequence[Sample] | deque[Sample]) -> dict[int, tuple[int, float]]:
        """By layer: the channels whose bit is set in every sample that has it, and how many rows that covers."""
        if (key := (mask, *(sample.step for sample in samples))) not in self._always:
            if len(self._always) > 8:
                self._always.clear()
            bits: dict[int, int] = {}
            for sample in samples:
                bits |= {layer: own & bits.get(layer, own) for layer, own in sample.masks.get(mask, {}).items()}
            rows = np.nansum(self.column("rows", samples), 0).tolist()
            self._always[key] = {layer: (own, rows[layer]) for layer, own in bits.items()}
        return self._always[key]

    def best(self, name: str, values: np.ndarray) -> np.ndarray:
        earlier = self.memory.get(name, values[:0])
        self.memory[name] = np.fmax(np.pad(earlier, (0, len(values) - len(earlier)), constant_values=np.nan), values)
        return self.memory[name]

    def finding(
        self,
        flag: Flag,
        layer: int | None,
        message: str,
        *evidence: str,
        detail: int | str | None = None,
        severity: Severity = Severity.WARNING,
        shown_by: np.ndarray | None = None,
    ) -> Finding:
        """`shown_by` marks the window's samples that show it, where not all do."""
        own = None if layer is None else self.layers[layer]
        at = Location(own.file, own.line) if own and own.file and own.line else None
        steps = (self.recent[0 if shown_by is None else int(shown_by.argmax())].step, self.step)
        where = own.name if own else None
        return Finding(
            message,
            flag.about,
            at,
            where,
            (*evidence, f"steps {steps[0]} to {steps[1]}"),
            flag.name,
            severity,
            detail,
            steps,
        )


HealthRule = Callable[[Window], Iterable[Finding]]
