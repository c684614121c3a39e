"""A watched run: backends feed it statistics, and it records them, judges them and raises flags."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from curry_core.config import Config
from curry_core.finding import Finding, Report
from curry_core.health.judge import Judge
from curry_core.health.schedule import next_sample
from curry_core.record.schema import COLUMNS, Layer, NonFinite, Sample, spell
from curry_core.record.writer import Writer
from curry_core.source import Location

Listener = Callable[[Finding], Any]


class FlagRaised(RuntimeError):
    """Ends a run at a flag that it was asked to stop on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding}: {self.finding.message}"


class Run:
    def __init__(
        self,
        folder: Path | None,
        config: Config,
        on_flag: Iterable[Listener] = (),
        stop_on: Iterable[str] = (),
        name: str = "",
    ) -> None:
        self.folder, self.config, self.name = folder, config, name
        self.on_flag, self.stop_on = list(on_flag), frozenset(stop_on)
        self.on_sample: list[Callable[[int, dict[str, float]], Any]] = []
        self.step = 0  # steps finished
        self.rank: int | None = None
        self.process: int | None = None  # the one that trains
        self.layers: list[Layer] = []
        self.broken = False
        self.wrappers: list[Callable[[Callable], Callable]] = []
        self._judge = Judge(config, self.layers)
        self._places: dict[str, int] = {}
        self._writer: Writer | None = None
        self._written_layers: list[dict] = []
        self._next_deep = 1
        self._losses: list[float] = []
        self._due: list[Finding] = []
        self._sampled: list[Sample] = []

    @property
    def flags(self) -> list[Finding]:
        return list(self._judge.raised.values())

    def report(self) -> Report:
        return self._judge.report()

    def wrap(self, step: Callable) -> Callable:
        """For a JAX step that was jitted before the watch began. Any other function comes back as it is."""
        for wrapper in self.wrappers:
            step = wrapper(step)
        return step

    def is_deep(self, step: int) -> bool:
        """Whether a step takes the costlier statistics too. Steps are asked about in order."""
        while self._next_deep < step:
            self._next_deep = next_sample(self._next_deep)
        return step == self._next_deep

    def is_sampled(self, step: int) -> bool:
        every = self.config.every
        return not self.broken and ((step - 1) % every == 0 if every else self.is_deep(step))

    def next_sampled(self, step: int) -> int:
        """The first sampled step from `step` on."""
        self.is_deep(step)
        return step + (1 - step) % self.config.every if self.config.every else self._next_deep

    def layer(self, name: str, at: Location | None = None, **details: Any) -> int:
        if name not in self._places:
            self._places[name] = len(self.layers)
            self.layers.append(Layer(name, at.file if at else None, at.line if at else None, depth=len(self.layers)))
        vars(self.layers[self._places[name]]).update(details)
        return self._places[name]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure inside curry ends the watching, never the run."""
        try:
            yield
        except Exception as error:
            self.broken = True
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"curry failed at step {self.step}: {error!r} ({Path(place.filename).name}:{place.lineno})"
            print(f"{reason}. Training goes on unwatched.", file=sys.stderr)
            self.cannot_see("anything", reason)

    def _write(self, line: dict[str, Any]) -> None:
        if self._writer is None and self.folder is not None:
            self._writer = Writer(self.folder, self.rank or 0, self.name)
        if self._writer:
            self._writer.write(line)

    def cannot_see(self, what: str, reason: str) -> None:
        if what not in self._judge.unseen:
            self._judge.unseen[what] = reason
            self._write({"unseen": {what: reason}})

    def add_steps(
        self,
        last: int,
        losses: Sequence[float | None],
        sentinels: Sequence[float],
        at: Location | None,
        what: str = "gradients",
    ) -> None:
        """The losses of the steps up to `last`, and for each a number that is finite if its gradients were."""
        self.process = os.getpid()
        values = np.array([losses, sentinels], np.float64).reshape(2, -1)
        bad = ~np.isfinite(values)
        self._losses += values[0, ~bad[0]].tolist()
        if bad[0].any():
            bad[0] &= [loss is not None for loss in losses]
        if bad.any() and not self._judge.non_finite:
            index = int(bad.any(0).argmax())
            row = 0 if bad[0, index] else 1
            place = "the loss" if row == 0 else f"the {what}"
            event = NonFinite(last - values.shape[1] + index + 1, spell(abs(values[row, index])), place, *(at or ()))
            self._write({"non_finite": event})
            self._due += self._judge.add_non_finite(event)

    def add_sample(self, step: int, statistics: dict[tuple[str, Any], Any]) -> None:
        if self._judge.non_finite:
            return  # all that follows is a consequence
        sample = _as_sample(step, statistics, self.layers, self._losses)
        self._losses = []
        if self._written_layers != [vars(layer) for layer in self.layers]:
            self._written_layers = [asdict(layer) for layer in self.layers]
            self._write({"layers": self._written_layers})
        if self._writer:
            self._writer.write_sample(sample)
        self._due += self._judge.add(sample)
        self._sampled += [sample] * bool(self.on_sample)

    def announce(self) -> None:
        """Call the user's functions. Outside `guarded`: what they raise is theirs."""
        due, sampled, self._due, self._sampled = self._due, self._sampled, [], []
        for sample in sampled:
            for logger in self.on_sample:
                logger(sample.step, _headline(sample))
        due = [finding if self.rank is None else replace(finding, ranks=(self.rank,)) for finding in due]
        for finding in due:
            for listener in self.on_flag:
                listener(finding)
        for finding in due:
            if finding.code in self.stop_on:
                raise FlagRaised(finding)

    def close(self) -> None:
        with self.guarded():
            self._due += self._judge.judge()
        if self._writer:
            self._writer.close()
        self.stop_on = frozenset()
        self.announce()


def _bits(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _as_sample(step: int, statistics: dict[tuple[str, Any], Any], layers: list[Layer], losses: list[float]) -> Sample:
    columns = {name: np.full(len(layers), np.nan) for name in COLUMNS}
    sample = Sample(step, sum(losses) / len(losses) if losses else None, max(losses, default=None), columns)
    for (name, key), value in statistics.items():
        if name in columns:
            columns[name][list(key) if isinstance(key, tuple) else key] = value
        elif name == "quiet_by_channel":
            columns["quiet"][key] = value.sum() / len(value)
            layers[key].channels = len(value)
            sample.masks.setdefault("silent", {})[key] = _bits(value == statistics["rows", key])
        elif name == "gradient_by_channel" and value.any():
            layers[key].channels = len(value)
            sample.masks.setdefault("unheard", {})[key] = _bits(value == 0)
        elif key in ("similarity", "input_costs"):
            getattr(sample, key)[name] = float(value)
    return sample


def _headline(sample: Sample) -> dict[str, float]:
    """A few numbers for a logger."""
    c = sample.columns
    with np.errstate(all="ignore"):
        series = {
            "update_ratio": np.sqrt(c["update_sq"] / c["block_sq"]),
            "quiet_share": c["quiet"] / c["rows"],
            "saturated_share": c["saturated"] / c["rows"],
        }
    found = {
        f"max_{name}": float(values[np.isfinite(values)].max())
        for name, values in series.items()
        if np.isfinite(values).any()
    }
    return found | {
        "gradient_norm": float(np.nansum(c["gradient_sq"]) ** 0.5),
        "weight_norm": float(np.nansum(c["weight_sq"]) ** 0.5),
    }
