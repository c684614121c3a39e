"""Holds a call's values against their contracts."""

from collections.abc import Mapping
from typing import Any

from curry_contracts.annotations import AnyOf, ArrayContract, Contract, Members
from curry_core.handoff.pin import HandoffError
from curry_core.handoff.spec import Bindings, match_shape
from curry_core.handoff.triple import Triple, device_of, dtype_name
from curry_core.nested import is_array

Problem = tuple[str, str, Any, Any, int | None, str]  # hypothesis, text, value, what was expected, axis, name


def verify(
    function: str, entries: list[tuple[str, Contract, Any]], arguments: Mapping[str, Any], same_device: bool
) -> None:
    bindings: Bindings = {}
    for name, contract, value in entries:
        problem = _match(contract, value, name, bindings, arguments, same_device)
        if problem is not None:
            hypothesis, text, culprit, expected, axis, where = problem
            bound = [f"{key} = {size} from {by}" for key, (size, by) in bindings.items() if key != "@"]
            actual = (
                Triple(tuple(culprit.shape), dtype_name(culprit.dtype), device_of(culprit))
                if is_array(culprit)
                else None
            )
            text += f"; bound so far: {', '.join(bound)}" if bound else ""
            raise HandoffError(f"{function}, {where}", Triple(expected, None, None), actual, hypothesis, text, axis)  # type: ignore[arg-type]


def _match(
    contract: Contract, value: Any, name: str, bindings: Bindings, arguments: Any, same_device: bool
) -> Problem | None:
    if isinstance(contract, ArrayContract):
        return _match_array(contract, value, name, bindings, arguments, same_device)
    if isinstance(contract, AnyOf):
        problems = []
        for option in contract.options:
            trial = dict(bindings)
            problem = _match(option, value, name, trial, arguments, same_device)
            if problem is None:
                bindings.update(trial)
                return None
            problems.append(problem)
        if isinstance(value, contract.others):
            return None
        return ([problem for problem in problems if problem[0] == "H1"] or problems)[0]
    if isinstance(contract, Members):
        if not isinstance(value, tuple) or len(value) != len(contract.each):
            return "H1", f"it is not a tuple of {len(contract.each)}", value, "a tuple", None, name
        members = [(f"{name}[{i}]", part, value[i]) for i, part in enumerate(contract.each) if part is not None]
    elif isinstance(value, Mapping | list | tuple):
        keys = list(value) if isinstance(value, Mapping) else list(range(len(value)))
        nested = isinstance(contract.member, ArrayContract)
        members = [
            (
                f"{name}[{k!r}]",
                contract if nested and isinstance(value[k], Mapping | list | tuple) else contract.member,
                value[k],
            )
            for k in keys
        ]
    else:
        members = [(name, contract.member, value)]
    for own_name, part, member in members:
        problem = _match(part, member, own_name, bindings, arguments, same_device)
        if problem is not None:
            return problem
    return None


def _match_array(
    contract: ArrayContract, value: Any, name: str, bindings: Bindings, arguments: Any, same_device: bool
) -> Problem | None:
    if not is_array(value) or not (contract.array_type is Any or isinstance(value, contract.array_type)):
        return "H2", f"it is a {type(value).__name__}", value, contract.text, None, name
    dtype = dtype_name(value.dtype)
    dtype = "prng_key" if dtype.startswith("key<") else dtype
    if contract.dtypes is not None and not any(
        [d == dtype if isinstance(d, str) else d.match(dtype) for d in contract.dtypes]
    ):
        return "H2", f"the dtype is {dtype}", value, contract.text, None, name
    mismatch = match_shape(contract.axes, tuple(value.shape), bindings, name, arguments)
    if mismatch is not None:
        return "H1", mismatch.text, value, contract.text, mismatch.axis, name
    # NumPy arrays and scalars go along with any device.
    device = (
        device_of(value) if same_device and len(value.shape) and not hasattr(value, "__array_interface__") else None
    )
    if device is not None:
        if "@" not in bindings:
            bindings["@"] = (device, name)
        if (bindings["@"][0] != device and ":" in device + bindings["@"][0]) or bindings["@"][0].partition(":")[
            0
        ] != device.partition(":")[0]:
            return (
                "H2",
                f"it is on {device}, but {bindings['@'][1]} is on {bindings['@'][0]}",
                value,
                contract.text,
                None,
                name,
            )
    return None
