"""Adds up the ranks' lines into one attempt."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from curry_core.record.schema import ACTIVATION_SUMS, COLUMNS, MASKS, WEIGHT_SUMS, Attempt, Layer, NonFinite, Sample


@dataclass
class _Total:
    sums: np.ndarray  # columns by layers
    counts: np.ndarray
    losses: list[tuple[float, float]] = field(default_factory=list)
    masks: dict[str, dict[int, int]] = field(default_factory=dict)
    similarity: dict[str, float] = field(default_factory=dict)
    input_costs: dict[str, float] = field(default_factory=dict)


def _typed(kind: Any, entries: dict[str, Any]) -> Any:
    made = kind(**entries)
    for own in fields(kind):
        if not isinstance(getattr(made, own.name), own.type):  # type: ignore[arg-type]
            raise TypeError(f"{own.name} is {getattr(made, own.name)!r}")
    return made


class Merger:
    def __init__(self, number: int, run: str) -> None:
        self.attempt = Attempt(number, run)
        self._totals: dict[int, _Total] = {}
        self._places: dict[str, int] = {}  # by name, as ranks may hold different layers
        self._own: list[int] = []
        self._rank = 0

    def begin(self, rank: int) -> None:
        self.attempt.ranks.append(rank)
        self._rank, self._own = rank, []

    def add(self, line: dict[str, Any]) -> None:
        if "layers" in line:
            self._add_layers([_typed(Layer, entry) for entry in line["layers"]])
        elif "non_finite" in line:
            self.attempt.non_finite.setdefault(self._rank, _typed(NonFinite, line["non_finite"]))
        elif "unseen" in line:
            self.attempt.unseen |= {str(key): str(reason) for key, reason in line["unseen"].items()}
        else:
            self._add_sample(line)

    def _add_layers(self, layers: list[Layer]) -> None:
        self._own = [self._places.setdefault(layer.name, len(self._places)) for layer in layers]
        known = dict(enumerate(self.attempt.layers)) | dict(zip(self._own, layers))
        for layer in layers:
            layer.upstream = None if layer.upstream is None else self._own[layer.upstream]
        self.attempt.layers = [known[place] for place in range(len(known))]

    def _add_sample(self, line: dict[str, Any]) -> None:
        empty = np.zeros((len(COLUMNS), 0))
        total = self._totals.setdefault(int(line["step"]), _Total(empty, empty.astype(np.int32)))
        self._widen(total)
        for name, column in line["columns"].items():
            values = np.array(column, np.float64).reshape(len(self._own))
            row, measured = COLUMNS.index(name), ~np.isnan(values)
            total.sums[row, self._own] += np.where(measured, values, 0)
            total.counts[row, self._own] += measured
        if line["loss"] is not None:
            total.losses.append((float(line["loss"]), float(line["peak_loss"])))
        for name in MASKS:
            for layer, text in line["masks"].get(name, {}).items():
                merged, bits = total.masks.setdefault(name, {}), abs(int(text, 16))
                merged[self._own[int(layer)]] = merged.get(self._own[int(layer)], bits) & bits
        total.similarity |= {key: float(value) for key, value in line["similarity"].items() if value is not None}
        total.input_costs |= {key: float(value) for key, value in line["input_costs"].items() if value is not None}

    def _widen(self, total: _Total) -> None:
        if missing := len(self._places) - total.sums.shape[1]:
            total.sums, total.counts = (np.pad(table, ((0, 0), (0, missing))) for table in (total.sums, total.counts))

    def finish(self) -> Attempt:
        sharded = np.array([layer.sharded for layer in self.attempt.layers], bool)
        for step in sorted(self._totals):
            self._widen(total := self._totals.pop(step))
            columns = {}
            for name, sums, counts in zip(COLUMNS, total.sums, total.counts):
                adds_up = name in ACTIVATION_SUMS or (sharded if name in WEIGHT_SUMS else False)
                columns[name] = np.where(counts > 0, sums / np.where(adds_up, 1, np.maximum(counts, 1)), np.nan)
            loss = sum(mean for mean, _ in total.losses) / len(total.losses) if total.losses else None
            peak = max((peak for _, peak in total.losses), default=None)
            self.attempt.samples.append(
                Sample(step, loss, peak, columns, total.masks, total.similarity, total.input_costs)
            )
        return self.attempt
