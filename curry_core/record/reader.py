"""Reading a record, finished or live, and merging its ranks. Memory doesn't grow with their number."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

if TYPE_CHECKING:
    from curry_core.record.schema import Attempt

MAX_LINE = 64 << 20


class RecordError(ValueError):
    """The folder holds no record that this version can read."""


def read_record(folder: Path | str, run: str | None = None) -> list[Attempt]:
    """Every attempt in a folder, in order; or only those of one `run`."""
    from curry_core.record.merging import Merger
    from curry_core.record.schema import FORMAT

    files = sorted(Path(folder).glob("attempt*-rank*.jsonl"))
    if not files:
        raise RecordError(f"{folder} holds no health record; make one with `curry watch --record {folder} train.py`")
    mergers: dict[tuple, Merger] = {}
    for file in files:
        merger = None
        for number, text in enumerate(_whole_lines(file), 1):
            try:
                line: Any = orjson.loads(text)
                if merger:
                    merger.add(line)
                    continue
                if line["curry_record"] > FORMAT:
                    raise RecordError(
                        f"{file} has format {line['curry_record']}, from a newer curry; upgrade curry-train to read it"
                    )
                if run is not None and line["run"] != run:
                    break
                key = (str(line["run"]),) if line["run"] else ("", int(line["attempt"]))
                merger = mergers.setdefault(key, Merger(int(line["attempt"]), str(line["run"])))
                if int(line["rank"]) in merger.attempt.ranks:  # one launch that trained twice
                    merger = mergers.setdefault((*key, line["attempt"]), Merger(int(line["attempt"]), str(line["run"])))
                merger.begin(int(line["rank"]))
            except RecordError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                raise RecordError(f"{file} is damaged at line {number} ({type(error).__name__}: {error})") from None
    return sorted((merger.finish() for merger in mergers.values()), key=lambda attempt: attempt.number)


def _whole_lines(file: Path) -> Iterator[bytes]:
    with file.open("rb") as lines:
        while text := lines.readline(MAX_LINE):
            if text.endswith(b"\n"):
                yield text
            elif len(text) == MAX_LINE:
                raise RecordError(f"{file} has a line longer than the limit of 64 MiB")
