"""Notices what scikit-learn's transformers are fitted on, and what is split afterwards."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from curry_core.patching import Patches, when_imported
from curry_core.preflight.facts import Fit
from curry_core.preflight.fitting import normalised_exactly
from curry_core.preflight.pipelines import as_numpy
from curry_core.preflight.samples import row_digests
from curry_core.source import Location, user_line
from curry_core.syntax import search

# Encoders of labels and categories are left out: what they learn is not a statistic.
TRANSFORMERS = {
    "sklearn.preprocessing": (
        "StandardScaler",
        "MinMaxScaler",
        "MaxAbsScaler",
        "RobustScaler",
        "QuantileTransformer",
        "PowerTransformer",
        "TargetEncoder",
    ),
    "sklearn.decomposition": ("PCA", "TruncatedSVD"),
    "sklearn.impute": ("SimpleImputer", "KNNImputer"),
    "sklearn.feature_selection": ("SelectKBest", "SelectPercentile", "VarianceThreshold", "RFE"),
    "sklearn.feature_extraction.text": ("TfidfVectorizer",),
}
MAX_ROWS = 20_000


@dataclass
class Fitted:
    transformer: Any  # None for a table that was normalised by hand
    rows: Any
    at: Location | None
    split_inputs: list[Any] = field(default_factory=list)  # what train_test_split was given after the fit


def watch_sklearn(seen: list[Fitted]) -> None:
    def on_fit(original: Callable, transformer: Any, /, X: Any, *args: Any, **kwargs: Any) -> Any:
        if len(seen) < 32 and not any(fit.transformer is transformer for fit in seen):
            seen.append(Fitted(transformer, X.copy() if hasattr(X, "copy") else X, user_line()))
        return original(transformer, X, *args, **kwargs)

    def on_split(table: Any = None, *_: Any, **__: Any) -> None:
        if len(seen) < 32:
            seen.append(Fitted(None, table, user_line()))
        for fit in seen:
            fit.split_inputs.append(table)

    def hook(names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            for method in ("fit", "fit_transform"):
                Patches().around(getattr(module, name), method, on_fit)

    for module, names in TRANSFORMERS.items():
        when_imported(module, partial(hook, names))
    when_imported("sklearn.model_selection", lambda module: Patches().after(module, "train_test_split", on_split))


def as_facts(seen: list[Fitted]) -> Iterator[Fit]:
    for fit in sorted(seen, key=lambda fit: fit.transformer is None):
        if fit.transformer is None:
            if (table := _numbers(fit.rows)) is not None and normalised_exactly(table):
                at = next(search(r"[-/].*\b(mean|std|min|max)\b"), fit.at)
                yield Fit("the normalisation", at, frozenset(), split_later=True)
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                table = _numbers(fit.transformer.transform(fit.rows[:MAX_ROWS]))
        except (ValueError, TypeError, AttributeError):
            continue  # refitted on other columns since
        digests = frozenset(row_digests(table)) if table is not None else frozenset()
        splits = [numbers for split in fit.split_inputs if (numbers := _numbers(split)) is not None]
        split_later = table is not None and any(_holds(split, table) for split in splits)
        yield Fit(type(fit.transformer).__name__, fit.at, digests, split_later, 0 if table is None else len(table))


def _holds(table: np.ndarray, transformed: np.ndarray) -> bool:
    """Whether a table has the transformed columns, perhaps among others."""
    part = table[: len(transformed)]
    if len(part) != len(transformed) or part.ndim != 2:
        return False
    return set(row_digests(transformed.T)) <= set(row_digests(part.T))


def _numbers(table: Any) -> np.ndarray | None:
    if not hasattr(table, "shape"):
        return None
    table = table.select_dtypes("number") if hasattr(table, "select_dtypes") else table
    array = table[:1000].toarray() if hasattr(table, "toarray") else as_numpy(table)
    return array if array.dtype.kind in "fiu" and array.ndim else None
