"""A function's annotations, resolved into contracts."""

import inspect
import linecache
import typing
from collections.abc import Callable, Mapping
from typing import Any

from curry_contracts.annotations import Contract, Every, arrays_in, contract_of
from curry_contracts.matching import verify
from curry_core.handoff.spec import reads_arguments

RETURN = "the return value"


class AnnotationError(TypeError):
    """An annotation can't be resolved, so it can't be checked."""


def _hints_of(function: Callable, scope: dict[str, Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, localns=scope, include_extras=True)
    except NameError as error:
        # A library's alias may name itself, as `optax.Params` does. Such a name isn't in the user's file.
        source = "".join(linecache.getlines(inspect.unwrap(function).__code__.co_filename))
        if not (source and error.name) or error.name in source or error.name in scope:
            raise
        return _hints_of(function, scope | {error.name: Any})


class Signature:
    def __init__(self, function: Callable, same_device: bool, scope: dict[str, Any] | None = None) -> None:
        self.name, self.same_device = function.__qualname__, same_device
        self.parameters = inspect.signature(function).parameters
        try:
            hints = _hints_of(function, scope or {})
        except Exception as error:
            raise AnnotationError(f"the annotations of {self.name} can't be resolved: {error}") from error
        self.result = contract_of(hints.get("return"))
        self.contracts: dict[str, Contract] = {}
        for name, parameter in self.parameters.items():
            if contract := contract_of(hints.get(name)):
                many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                self.contracts[name] = Every(contract) if many else contract
        arrays = [array for contract in (*self.contracts.values(), self.result) for array in arrays_in(contract)]
        self.expressions = list(dict.fromkeys(part for array in arrays for part in reads_arguments(array.axes)))

    def check(self, arguments: dict[str, Any], *result: Any, mappings: bool = True) -> None:
        """Check the arguments and, if one is given, the result. Without `mappings`, dicts are passed over."""
        entries = [
            (name, contract, arguments[name])
            for name, contract in self.contracts.items()
            if not (arguments[name] is None and self.parameters[name].default is None)
        ]
        if result and self.result is not None:
            entries.append((RETURN, self.result, result[0]))
        if not mappings:
            entries = [entry for entry in entries if not isinstance(entry[2], Mapping)]
        verify(self.name, entries, arguments, self.same_device)
