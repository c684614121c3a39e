"""Appending to a record. Each line is one write, so `kill -9` tears at most the last."""

import itertools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from curry_core.record.schema import FORMAT, Sample, spell


class Writer:
    def __init__(self, folder: Path, rank: int, run: str) -> None:
        self._file: BinaryIO | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                try:
                    self._file = (folder / f"attempt{attempt}-rank{rank}.jsonl").open("xb", buffering=0)
                except FileExistsError:
                    continue
                self.write({"curry_record": FORMAT, "attempt": attempt, "rank": rank, "run": run})
                break
        except OSError as error:
            self._give_up(error)

    def write(self, line: dict[str, Any]) -> None:
        data = orjson.dumps(line, default=asdict, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        try:
            if self._file and self._file.write(data) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            self._give_up(error)

    def write_sample(self, sample: Sample) -> None:
        columns = {
            name: [None if np.isnan(x) else spell(x) for x in values.tolist()]
            if np.isinf(values).any()
            else values.astype(np.float32)
            for name, values in sample.columns.items()
        }
        line = {
            "step": sample.step,
            "loss": spell(sample.loss),
            "peak_loss": spell(sample.peak_loss),
            "columns": columns,
        }
        masks = {
            name: {str(layer): f"{bits:x}" for layer, bits in by_layer.items()}
            for name, by_layer in sample.masks.items()
        }
        self.write(line | {"masks": masks, "similarity": sample.similarity, "input_costs": sample.input_costs})

    def _give_up(self, error: OSError) -> None:
        print(f"curry: the record stops here, and training goes on: {error}", file=sys.stderr)
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
