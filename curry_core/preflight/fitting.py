"""Evidence that a transformation was fitted on a whole table."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from curry_core.nested import is_array
from curry_core.preflight.facts import Fit
from curry_core.preflight.pipelines import as_numpy, attributes_of

EXACT = 2e-5


def normalised_exactly(table: np.ndarray) -> str | None:
    """How a table is normalised, if that holds to rounding error: no sample of a population does so by chance."""
    if table.dtype.kind != "f" or table.ndim < 2 or len(table) < 16 or not np.isfinite(table).all():
        return None
    rank = table.ndim
    for axes in ((0,), tuple(range(rank - 1)), (0, *range(2, rank)), tuple(range(rank))):
        mean, spread = table.mean(axes, dtype=np.float64), table.std(axes, dtype=np.float64)
        varying = np.atleast_1d(spread) > 0
        unit = np.abs(np.atleast_1d(spread)[varying] - 1) < 1 / len(table) + 1e-3
        if varying.any() and np.all(np.abs(mean) < EXACT) and unit.all():
            # Where each sample is standardised on its own, so is any set of them.
            half = table[: len(table) // 2].mean(axes, dtype=np.float64)
            return "mean 0 and variance 1" if np.abs(half).max() > 10 * EXACT else None
    low, high = table.min(0), table.max(0)
    extremes = ((table == low) | (table == high)).mean()
    if rank == 2 and np.all(np.abs(low) < 1e-7) and np.all(np.abs(high - 1) < 1e-6) and extremes <= 3 / len(table):
        return "minimum 0 and maximum 1"
    return None


def refitted(train: Any, validation: Any) -> Iterator[Fit]:
    """Transformers that the pipelines hold, and that equal a copy fitted on both splits but not on training alone."""
    held = [[value for _, value in attributes_of([pipeline], depth=3)] for pipeline in (train, validation)]
    tables = [[value for value in values if _is_table(value)] for values in held]
    for fitted in {
        id(v): v for v in held[0] + held[1] if hasattr(v, "get_params") and hasattr(v, "transform")
    }.values():
        for rows, held_out in zip(*tables):
            labels = [[t for t in group if len(t) == len(own) and np.ndim(t) == 1 and t is not own][:1]
                      for group, own in zip(tables, (rows, held_out))]  # fmt: skip
            pooled = [
                np.concatenate([_plain(a), _plain(b)]) for a, b in zip([rows, *labels[0]], [held_out, *labels[1]])
            ]
            if _same_fit(fitted, pooled) and not _same_fit(fitted, [_plain(t) for t in (rows, *labels[0])]):
                yield Fit(type(fitted).__name__, None, frozenset(), split_later=True)
                break


def _is_table(value: Any) -> bool:
    texts = isinstance(value, list) and value and isinstance(value[0], str)
    return bool(texts) or (is_array(value) and len(value.shape) > 0 and len(value) > 1)


def _plain(table: Any) -> np.ndarray:
    return np.array(table, dtype=object) if isinstance(table, list) else as_numpy(table)


def _same_fit(fitted: Any, data: list[np.ndarray]) -> bool:
    try:
        copy = type(fitted)(**fitted.get_params(deep=False)).fit(*data)
    except (ValueError, TypeError, AttributeError):
        return False  # not the table that it was made for
    learned = [(v, getattr(copy, k, ())) for k, v in vars(fitted).items() if k.endswith("_") and k[0] != "_"]
    return bool(learned) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-4, equal_nan=True)
        if np.asarray(a).dtype.kind in "fiu"
        else np.array_equal(a, b)
        for a, b in learned
    )
