"""Reading a data pipeline without disturbing it."""

import itertools
import pickle
import random
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curry_core.backend import DataReader
from curry_core.finding import Skip
from curry_core.nested import is_array, leaves, map_leaves
from curry_core.plugins import backend_of, backends
from curry_core.preflight.samples import MAX_ELEMENTS, canonical, digest
from curry_core.source import Location

MAX_SAMPLES = 200_000


@dataclass
class Split:
    digests: list[bytes] = field(default_factory=list)
    complete: bool = False
    features: np.ndarray | None = None  # each sample's first field, where all of them fit
    head: np.ndarray | None = None  # the same of the first few samples
    at: Location | None = None
    is_held_out: bool = True  # False where the script may be scoring its training set on purpose


def as_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    backend = backend_of(array)
    return backend.to_numpy(array) if backend else np.asarray(array)


@contextmanager
def keep_random_state(*holders: Any) -> Iterator[None]:
    """Put back every global random stream, and the generators that the holders keep in their attributes."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for backend in backends():
            if isinstance(backend, DataReader):
                stack.enter_context(backend.keep_random_state())
        for _, generator in generators_in(holders):
            if isinstance(generator, np.random.Generator):
                stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield


def generators_in(holders: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes_of(holders):
        if isinstance(value, random.SystemRandom):
            continue
        if isinstance(value, random.Random | np.random.RandomState) or type(value).__name__ == "Generator":
            yield name, value


def attributes_of(holders: Iterable[Any], depth: int = 4) -> Iterator[tuple[str, Any]]:
    """What some objects hold, a few levels down, with the globals that their own methods name."""
    seen: set[int] = set()
    level = [("", holder) for holder in holders]
    for _ in range(depth + 1):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) in seen or isinstance(value, type | str | int | float | type(random)):
                continue
            seen.add(id(value))
            yield name, value
            if isinstance(value, list | tuple):
                deeper += [(name, item) for item in value[:16]]
            elif not is_array(value):
                deeper += list(getattr(value, "__dict__", {}).items())[:64]
                deeper += _named_globals(value)
        level = deeper


def _named_globals(value: Any) -> Iterator[tuple[str, Any]]:
    for function in (value, *(getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__"))):
        if isinstance(function, type(_named_globals)):
            scope = function.__globals__
            yield from ((name, scope[name]) for name in function.__code__.co_names if name in scope)


def read_split(pipeline: Any, seconds: float, consume: bool = False) -> Split:
    """Hash whole samples, until the pipeline, the time or `MAX_SAMPLES` runs out."""
    split = Split()
    features: list[np.ndarray] = []
    fits = True
    deadline = time.monotonic() + seconds
    with keep_random_state(pipeline):
        for sample in _samples(pipeline, consume):
            if len(split.digests) >= MAX_SAMPLES or (time.monotonic() > deadline and split.digests):
                break
            fields = [_field(leaf) for _, leaf in leaves(_lists_as_arrays(sample))]
            # The first field alone names a sample, unless it is a bare number: labels and ids may differ between
            # copies.
            rich = fields and isinstance(fields[0], np.ndarray) and fields[0].dtype == np.float32 and fields[0].size > 3
            split.digests.append(digest(b"".join(map(_as_bytes, fields[:1] if rich else fields))))
            first = fields[0] if fields else None
            if fits and isinstance(first, np.ndarray) and len(features) * first.size < 4 * MAX_ELEMENTS:
                features.append(first)
            else:
                fits = False
        else:
            split.complete = True
    if len({row.shape for row in features}) == 1:
        split.head = np.stack(features[:64])
        split.features = np.stack(features) if fits and split.complete else None
    return split


def _lists_as_arrays(sample: Any) -> Any:
    def is_numbers(value: Any) -> bool:
        return isinstance(value, list) and len(value) > 3 and all(isinstance(item, int | float) for item in value)

    return map_leaves(np.asarray, sample, is_numbers)


def _field(leaf: Any) -> np.ndarray | bytes:
    if isinstance(leaf, int | float) or is_array(leaf) or hasattr(leaf, "__array_interface__"):
        array = as_numpy(leaf)
        return repr(array.tolist()).encode() if array.dtype.kind in "OUS" else canonical(array)
    return leaf.encode(errors="replace") if isinstance(leaf, str) else pickle.dumps(leaf)


def _as_bytes(value: np.ndarray | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.tobytes()


def _samples(pipeline: Any, consume: bool) -> Iterator[Any]:
    for backend in backends():
        if isinstance(backend, DataReader) and (samples := backend.read_pipeline(pipeline)) is not None:
            return samples
    if hasattr(pipeline, "to_numpy"):
        pipeline = pipeline.to_numpy()
    if is_array(pipeline) or (isinstance(pipeline, tuple | Mapping) and _is_batch(pipeline, rank=1)):
        return unbatch(pipeline)
    if isinstance(pipeline, Iterator) and not consume:
        raise Skip("reading a one-shot iterator would use it up; pass a function that makes one, or consume=True")
    indexed = hasattr(pipeline, "__getitem__") and hasattr(pipeline, "__len__")
    if indexed:
        items: Iterable[Any] = map(pipeline.__getitem__, range(len(pipeline)))
    else:
        items = pipeline() if callable(pipeline) and not isinstance(pipeline, Iterable) else pipeline

    def is_batch(item: Any) -> bool:
        return _is_batch(item, rank=2) and not (indexed and is_array(item))

    return itertools.chain.from_iterable(unbatch(item) if is_batch(item) else [item] for item in items)


def _is_batch(item: Any, rank: int) -> bool:
    parts = [leaf for _, leaf in leaves(item)]
    if not parts or not all(is_array(part) and len(part.shape) for part in parts):
        return False
    return len({part.shape[0] for part in parts}) == 1 and max(len(part.shape) for part in parts) >= rank


def unbatch(batch: Any) -> Iterator[tuple]:
    return zip(*(as_numpy(leaf) for _, leaf in leaves(batch) if is_array(leaf) and len(leaf.shape)))
