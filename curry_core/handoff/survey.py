"""The survey: a row for each handoff upstream of a crash, declared ones and module boundaries."""

import traceback
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from curry_core.config import CRASH_CODES
from curry_core.finding import Finding, Severity
from curry_core.handoff.crash import Crash
from curry_core.handoff.triple import Triple, triple_of
from curry_core.handoff.walk import explain
from curry_core.nested import arrays
from curry_core.source import Location, is_user_file, user_line
from curry_core.trace import clock

if TYPE_CHECKING:
    from curry_core.script.observation import Observation

MAX_ROWS = 1000


def add_row(rows: list[dict], tag: str, t: Any, expected: Triple, error: Exception | None, once: bool = False) -> None:
    at = user_line()
    declared = any(part is not None for part in expected)
    row = {
        "tag": tag,
        "triple": "; ".join(str(triple_of(array)) for array in arrays(t)),
        "status": "diverged" if error else "matching" if declared else "UNKNOWN",
        "at": str(at or ""),
        "declared": True,
        "expects": repr(tuple(expected)) if declared else None,
        "order": next(clock),
    }
    rows[:] = [old for old in rows if not once or (old["tag"], old["at"]) != (tag, row["at"])][1 - MAX_ROWS :] + [row]


def observe(observation: "Observation") -> None:
    """Under `curry check`, the latest call of each of the script's handoffs is a row."""
    from curry_core.handoff.pin import listening

    observation.patches.enter_context(listening(partial(add_row, observation.handoffs, once=True)))


def diagnose_crash(error: BaseException | None, crash: Crash | None, declared: list[dict]) -> Finding | None:
    """The finding for an error that a tensor operation, a handoff or a checked signature raised."""
    if hypothesis := getattr(error, "hypothesis", None):
        assert error
        places = [Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        at = next((place for place in reversed(places) if is_user_file(place.file)), None)
        headline, *details = str(error).splitlines()
        fix = "look between the last handoff that matches and this one"
        code = CRASH_CODES[hypothesis == "H2"]
        return Finding(
            headline,
            fix,
            at,
            getattr(error, "tag", None),
            tuple(map(str.strip, details)),
            code,
            Severity.ERROR,
            hypothesis,
            survey=tuple(declared),
        )
    if crash is None:
        return None
    finding = explain(crash)
    # A declared handoff that holds vouches for what ran before it.
    vouched = max((row["order"] for row in declared if row["status"] == "matching"), default=-1)
    found = [row | {"status": "matching"} if row["order"] < vouched else row for row in finding.survey]
    return replace(
        finding, survey=tuple(sorted([*declared, *found], key=lambda row: row["order"])), noticed_at=crash.op.at
    )
