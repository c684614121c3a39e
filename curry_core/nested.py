"""Walking the dicts, lists and tuples that batches and outputs come in."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(nest: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(nest, Mapping):
        items: Any = nest.items()
    elif isinstance(nest, list | tuple):
        items = enumerate(nest)
    else:
        yield path, nest
        return
    for key, item in items:
        yield from leaves(item, f"{path}.{key}" if path else str(key))


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def arrays(nest: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(nest) if is_array(leaf)]


def map_leaves(change: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] = is_array) -> Any:
    """A copy of the nest with `change` applied wherever `is_leaf` holds."""
    if is_leaf(nest):
        return change(nest)
    if isinstance(nest, Mapping):
        changed: Any = copy.copy(nest) if hasattr(nest, "__setitem__") else {}
        for key, item in nest.items():
            changed[key] = map_leaves(change, item, is_leaf)
        return changed
    if type(nest) in (list, tuple) or hasattr(nest, "_make"):
        return getattr(nest, "_make", type(nest))([map_leaves(change, item, is_leaf) for item in nest])
    return nest
