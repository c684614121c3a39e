"""Reads jaxtyping's annotations into contracts over the core's shape matcher."""

import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import AbstractArray

from curry_core.handoff.spec import Axis, parse_shape, prepare


@dataclass(frozen=True)
class ArrayContract:
    text: str
    array_type: Any
    dtypes: tuple | None  # names and patterns; None for any
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class AnyOf:
    options: tuple["Contract", ...]
    others: tuple[type, ...]  # the union's members that hold no array


@dataclass(frozen=True)
class Members:
    each: tuple["Contract | None", ...]  # of a tuple with a fixed length


@dataclass(frozen=True)
class Every:
    member: "Contract"  # of a list, a dict's values, a tuple of any length, or a pytree


Contract = ArrayContract | AnyOf | Members | Every


def contract_of(annotation: Any) -> Contract | None:
    """None for an annotation that says nothing about an array."""
    annotation = getattr(annotation, "__value__", annotation)  # a `type` alias
    if AbstractArray in getattr(annotation, "__mro__", ()):
        axes = parse_shape(annotation.dim_str)
        for axis in axes:
            if axis.expression:
                prepare(axis.expression)
        dtypes = annotation.dtypes if isinstance(annotation.dtypes, tuple) else None
        return ArrayContract(annotation.__name__, annotation.array_type, dtypes, axes)
    if isinstance(annotation, type) and hasattr(annotation, "leaftype"):
        return Every(leaf) if (leaf := contract_of(annotation.leaftype)) else None
    kind, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if kind is typing.Annotated:
        return contract_of(parts[0])
    inner = [contract_of(part) for part in parts]
    if not any(inner):
        return None
    if kind in (typing.Union, types.UnionType):
        plain = [typing.get_origin(part) or part for part, contract in zip(parts, inner) if contract is None]
        return AnyOf(
            tuple(filter(None, inner)), tuple(p if isinstance(p, type) and p is not Any else object for p in plain)
        )
    if kind is tuple and parts[-1] is not Ellipsis:
        return Members(tuple(inner))
    if isinstance(kind, type) and issubclass(kind, Sequence | Mapping):
        return Every(next(filter(None, inner)))
    return None  # a callable or an iterator: nothing to look at yet


def arrays_in(contract: Contract | None) -> list[ArrayContract]:
    match contract:
        case ArrayContract():
            return [contract]
        case AnyOf(parts) | Members(parts):
            return [array for part in parts for array in arrays_in(part)]
        case Every(member):
            return arrays_in(member)
    return []
