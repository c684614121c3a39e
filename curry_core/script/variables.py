"""The arrays in the script's own variables: the data before it was split and batched."""

import ast
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np

from curry_core.nested import is_array
from curry_core.preflight.facts import Fit
from curry_core.preflight.fitting import normalised_exactly
from curry_core.preflight.passes import INDEX_WORDS
from curry_core.preflight.pipelines import as_numpy
from curry_core.preflight.samples import row_digests
from curry_core.source import location_of, user_frames
from curry_core.syntax import callee, loops_around, search, words_in

MAX_ELEMENTS = 5_000_000
Variables = list[tuple[str, Any]]


def on_stack() -> Variables:
    scopes = [scope for frame in user_frames() for scope in (frame.f_locals, frame.f_globals)]
    found = {
        id(value): (name, value) for scope in [*scopes, vars(sys.modules["__main__"])] for name, value in scope.items()
    }
    return [(name, value) for name, value in found.values() if _is_table(name, value)][:64]


def planned_rounds() -> int | None:
    """How often the outermost loop will run, where it is over a range of plain names and numbers."""
    for frame in reversed(list(user_frames())):
        for loop in loops_around(location_of(frame))[:1]:
            calls = [node for node in ast.walk(getattr(loop, "iter", ast.Pass())) if isinstance(node, ast.Call)]
            if not calls or callee(calls[-1]) not in ("range", "trange"):
                return None
            code = compile(ast.Expression(ast.Tuple(calls[-1].args, ast.Load(), lineno=1, col_offset=0)), "", "eval")
            return len(range(*eval(code, frame.f_globals, frame.f_locals)))
    return None


def _is_table(name: str, value: Any) -> bool:
    if type(value).__name__ != "DataFrame" and (
        isinstance(value, type) or not hasattr(type(value), "shape") or not is_array(value)
    ):
        return False
    rank = 1 if words_in(name) & INDEX_WORDS or _is_series(value) else 2
    return len(value.shape) >= rank and value.shape[0] >= 16 and np.prod(value.shape) <= MAX_ELEMENTS


def _is_series(value: Any) -> bool:
    return len(value.shape) == 1 and "float" in str(value.dtype) and value.shape[0] >= 128


def tables(variables: Variables) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in variables:
        try:
            table = as_numpy(value)
        except Exception:
            continue  # donated, traced or sharded since
        if table.dtype.kind in "fiub":
            yield name, table[:, None] if _is_series(table) and not words_in(name) & INDEX_WORDS else table


def normalised_tables(variables: Variables) -> Iterator[Fit]:
    for name, table in tables(variables):
        if normalised_exactly(table):
            lines = list(
                search(rf"\b{re.escape(name)}\b[\w, ]*[-/]?=.*[-/]|\b{re.escape(name)}\b.*=.*(norm|standard|scale)")
            )
            at = next(
                (line for line in lines if re.search(r"mean|std|min|max|mu\b", line.text)), lines[-1] if lines else None
            )
            at = at or next(search(r"\.fit(_transform)?\("), None)
            yield Fit(f"the normalisation of `{name}`", at, frozenset(row_digests(table)), rows=len(table))


def without_curry(traceback: TracebackType | None) -> TracebackType | None:
    """The script's traceback as it would have been, without the frames of curry's hooks."""
    kept = []
    while traceback:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("curry_"):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback
