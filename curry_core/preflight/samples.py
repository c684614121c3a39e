"""Small summaries of arrays: enough to recognise a row again, and to judge its scale."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_ELEMENTS = 1 << 21
MAX_ROWS = 4096
SUBSAMPLE = 256


@dataclass(frozen=True)
class Sample:
    values: np.ndarray | None  # the whole array, unless it is large
    digests: tuple[bytes, ...]  # one a row
    rms: float
    low: float
    high: float
    finite: bool


def canonical(array: np.ndarray) -> np.ndarray:
    """The form that is hashed, so that a row is the same row after a cast."""
    return np.ascontiguousarray(array, dtype=np.float32 if array.dtype.kind not in "iub" else np.int64)


def digest(data: Any) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).digest()[:10]


def row_digests(array: np.ndarray) -> tuple[bytes, ...]:
    rows = np.atleast_1d(array)
    return tuple(map(digest, canonical(rows).reshape(len(rows), -1))) if rows.size else ()


def rows_that_fit(shape: tuple[int, ...]) -> int:
    return max(8, MAX_ELEMENTS // max(1, math.prod(shape[1:])))


def summarise(head: np.ndarray, whole: bool) -> Sample:
    """Summarise an array's first rows, which may be the `whole` of it."""
    values = canonical(head).reshape(head.shape)
    finite = np.isfinite(values)
    usable = values.ravel() if finite.all() else values[finite]
    numbers = usable.astype(np.float64) if usable.size else np.zeros(1)
    return Sample(
        values.copy() if whole and (values.dtype == np.int64 or values.size <= MAX_ELEMENTS // 8) else None,
        row_digests(np.atleast_1d(values)[:MAX_ROWS]),
        math.sqrt(np.square(numbers).mean()),
        float(numbers.min()),
        float(numbers.max()),
        bool(finite.all()),
    )


def subsample(array: Any, count: int = SUBSAMPLE) -> Any:
    """A fixed spread of any framework's array. The stride shares no factor with the row length."""
    flat = array.reshape(-1)
    stride = max(1, flat.shape[0] // count)
    while array.shape and math.gcd(stride, array.shape[-1]) > 1:
        stride += 1
    return flat[::stride]


def identical_axes(matrix: Any) -> frozenset[int]:
    """The axes, of the first and the last, along which every slice of any framework's array is the same."""
    if len(matrix.shape) < 2:
        return frozenset()
    views = {0: matrix.reshape(matrix.shape[0], -1), -1: matrix.reshape(-1, matrix.shape[-1]).T}

    def same(rows: Any) -> bool:
        return bool(abs(rows - rows[:1]).max() <= 1e-5 * abs(rows[:1]).max())

    return frozenset(
        axis for axis, rows in views.items() if min(rows.shape) and rows.shape[0] > 1 and same(rows[:2]) and same(rows)
    )
